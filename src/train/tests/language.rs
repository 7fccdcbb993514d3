//! The same promises, for the language models.

use super::*;
use crate::models::llama::Biases;

pub(super) fn batch([outer, inner]: [usize; 2]) -> Batch {
    Batch::new([6, 7].map(|seed| tensor(seed, 0..11, &[outer, inner]))).with_count(outer * inner)
}

pub(super) fn llama() -> Llama {
    Llama {
        intermediate: 10,
        key_heads: 2,
        frequencies: vec![1.0, 0.1, 0.01],
        epsilon: 1e-5,
        tied: true,
        biases: Biases { heads: true, attention_output: true, feed_forward: true },
        deviation: 0.3,
        ..Llama::new(11, 12, 4, 2)
    }
}

fn subjects() -> [Subject; 2] {
    let rnn = CharRnn { vocab: 11, embedding: 5, hidden: 7, layers: 2, cell: Cell::Lstm, dropout: 0.1 };
    [
        subject(llama().model().unwrap(), [[3, 9], [2, 4]].map(batch).into()),
        subject(rnn.model(9, Some(3)).unwrap(), [[9, 3], [2, 2]].map(batch).into()),
    ]
}

#[test]
fn recomputation_changes_no_bit_of_a_language_model_or_its_carried_state() {
    for (builder, batches) in subjects() {
        for mode in [Mode::Baseline, Mode::Amp] {
            assert_recomputation_changes_no_bit(&builder.clone().mode(mode), &batches, 8, 3);
        }
    }
}

#[test]
#[cfg(unix)]
fn every_back_end_trains_the_language_models_alike() {
    let sgd = Optimizer::new(OptimizerKind::Sgd).learning_rate(0.3);
    for (builder, batches) in subjects() {
        for (mode, tolerance) in [(Mode::Checkpoint, 1e-4), (Mode::Both, 0.05)] {
            let builder = builder.clone().mode(mode).optimizer(sgd);
            let cpu = losses(&mut builder.clone().build().unwrap(), &batches, 5);
            for backend in [Backend::portable(), Backend::emulated_cuda()] {
                let other = losses(&mut builder.clone().build_on(backend).unwrap(), &batches, 5);
                assert!(are_near(&cpu, &other, tolerance), "{cpu:?} {other:?}");
            }
            assert!(cpu[4] < cpu[0], "{cpu:?}");
        }
    }
}

#[test]
fn attention_takes_memory_in_proportion_to_the_length_and_not_to_its_square() {
    let [short, long] = [4000, 16_000].map(|length| {
        let builder = Trainer::builder(llama().model().unwrap(), batch([1, length]));
        let plan = builder.mode(Mode::Baseline).plan().unwrap();
        (plan.peak.activations + plan.peak.temporaries).get()
    });
    assert!(long > 2 * short && long <= 4 * short, "{long} after {short}");
}
