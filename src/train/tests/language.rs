//! The same promises, for the language models.

use super::*;
use crate::models::char_rnn::{Cell, CharRnn};
use crate::models::llama::{Biases, Llama};

pub(super) fn batch([outer, inner]: [usize; 2]) -> Batch {
    let tensor =
        |seed| Tensor::from_vec(ids(seed, 0..11, outer * inner), (outer, inner), &Device::Cpu).unwrap();
    Batch::new([tensor(6), tensor(7)]).with_count(outer * inner)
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
    for ((builder, batches), mode) in
        subjects().iter().flat_map(|one| [(one, Mode::Baseline), (one, Mode::Amp)])
    {
        let outcome = |seed: Option<u64>| {
            let mut trainer = builder.clone().mode(mode).build().unwrap();
            let schedule = &mut trainer.guard.plan.schedule;
            if let Some(seed) = seed {
                schedule.actions = random_actions(Key::new(seed), 0..schedule.stages.len());
            }
            (losses(&mut trainer, batches, 3), state(&trainer))
        };
        let plain = outcome(None);
        assert!(plain.0.iter().all(|loss| loss.is_finite()));
        assert!((0..8).all(|seed| outcome(Some(seed)) == plain), "{mode}");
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
                assert!(cpu.iter().zip(&other).all(|(a, b)| (a - b).abs() < tolerance), "{cpu:?} {other:?}");
            }
            assert!(cpu[4] < cpu[0], "{cpu:?}");
        }
    }
}

#[test]
fn attention_takes_memory_in_proportion_to_the_length_and_not_to_its_square() {
    let [short, long] = [4000, 16_000].map(|length| {
        let plan = Trainer::builder(llama().model().unwrap(), batch([1, length]))
            .mode(Mode::Baseline)
            .plan()
            .unwrap();
        (plan.peak.activations + plan.peak.temporaries).get()
    });
    assert!(long > 2 * short && long <= 4 * short, "{long} after {short}");
}
