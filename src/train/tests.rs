//! The promises of a step, on small versions of the built-in models.

mod accumulation;
mod captured;
#[cfg(unix)]
mod cuda;
mod helpers;
mod language;
mod layers;
mod long;
mod offloading;
mod padding;
mod preferences;
mod processes;
mod targets;
mod tiles;

use candle_core::{DType, Device, Tensor};

use self::helpers::*;
use super::*;
use crate::engine::{Schedule, Sizer};
use crate::layers::{BatchNorm, Embedding, Linear};
use crate::models::bert::Bert;
use crate::models::char_rnn::{Cell, CharRnn};
use crate::models::encoder::Encoder;
use crate::models::llama::Llama;
use crate::models::resnet::RESNET18;
use crate::models::seq2seq::{self, Seq2Seq};
use crate::models::vit::Vit;
use crate::ops::Backend;
use crate::plan::Settings;
use crate::random::Key;
use crate::solver::{Action, Solver, Way};
use crate::testing::{assert_refused, cpu};
use crate::{
    Batch, Block, Budget, Bytes, Decay, Error, Half, Lora, Mode, Model, Optimizer, OptimizerKind,
    OptimizerState, Parameters, Plan,
};

fn resnet() -> Subject {
    subject(RESNET18.model(3, [0.5; 3], [0.25; 3]).unwrap(), vec![images(1, [4, 33, 19])])
}

const TRANSLATOR: Seq2Seq =
    Seq2Seq { vocabularies: [13, 11], lengths: [10, 9], embedding: 6, hidden: 8, attention: 5, dropout: 0.2 };

/// Sources and targets of these lengths. The last source ends in padding.
fn pairs((source, target, rows): (usize, usize, usize)) -> Batch {
    let mut source = ids(3, 2..13, rows * source);
    *source.last_mut().unwrap() = 0;
    seq2seq::batch(source, ids(4, 0..11, rows * target), rows).unwrap()
}

fn translator() -> Subject {
    subject(TRANSLATOR.model().unwrap(), [(10, 9, 3), (2, 5, 2), (7, 1, 3)].map(pairs).into())
}

/// Tied weights, a norm and a layer that all blocks share, dropout, and a value that spans the chain.
fn tangle(depth: usize) -> Subject {
    let mut p = Parameters::new();
    let first = Embedding::new(&mut p, "first", 9, 8, None).unwrap();
    let norm = BatchNorm::new(&mut p, "norm", 8).unwrap();
    let table = Embedding::new(&mut p, "table", 9, 8, None).unwrap();
    let tied = Linear::without_bias(&mut p, "table", 8, 9).unwrap();
    let shared = Linear::new(&mut p, "shared", 8, 8).unwrap();
    let mut blocks = vec![
        Block::new("first", ["ids"], ["x"], move |cx, [ids]| Ok([first.forward(cx, ids)?])),
        Block::new("table", ["ids"], ["skip"], move |cx, [ids]| Ok([table.forward(cx, ids)?])),
        Block::new("twice", ["skip", "skip"], ["skip", "unused"], |cx, [a, b]| {
            Ok([cx.add(a.clone(), b)?, a])
        }),
    ];
    blocks.extend((0..depth).map(|index| {
        Block::new(format!("middle.{index}"), ["x", "skip"], ["x"], move |cx, [x, skip]| {
            let x = shared.forward(cx, x).and_then(|x| norm.forward_relu(cx, x))?;
            let x = shared.forward(cx, x).and_then(|x| cx.dropout(x, 0.3))?;
            Ok([cx.add(x, skip)?])
        })
    }));
    blocks.push(Block::new("loss", ["x", "ids"], [], move |cx, [x, ids]| {
        tied.cross_entropy(cx, x, ids, None).map(|()| [])
    }));
    let batch = Batch::new([tensor(5, 0..9, &[12])]);
    let (builder, batches) = subject(Model::new(p, ["ids"], blocks).unwrap(), vec![batch]);
    (builder.freeze("first"), batches)
}

#[test]
fn recomputation_changes_no_bit() {
    for ((builder, batches), schedules, steps) in [(tangle(5), 12, 3), (translator(), 8, 3), (resnet(), 2, 1)]
    {
        for mode in [Mode::Baseline, Mode::Amp] {
            assert_recomputation_changes_no_bit(&builder.clone().mode(mode), &batches, schedules, steps);
        }
    }
}

#[test]
fn a_large_tables_gradient_is_held_by_rows_and_gives_the_whole_gradients_update() {
    // The table is looked up twice. An input with many ids, though unused, rules out holding rows.
    let outcome = |unused: usize, tied: bool| {
        let mut p = Parameters::new();
        let words = 70_000;
        let table = Embedding::new(&mut p, "table", words, 64, Some(0)).unwrap();
        let (name, outputs) = if tied { ("table", words) } else { ("inner", 64) };
        let inner = Linear::without_bias(&mut p, name, 64, outputs).unwrap();
        let first = Embedding::new(&mut p, "first", 3, 64, None).unwrap();
        let last = Linear::new(&mut p, "last", 64, 3).unwrap();
        let blocks = vec![
            // Backward reaches this after the lookups, so a tied table's rows must then be filled in.
            Block::new("inner", ["labels"], [], move |cx, [labels]| {
                let x = first.forward(cx, labels.clone())?;
                inner.cross_entropy(cx, x, labels, None).map(|()| [])
            }),
            Block::new("lookups", ["a", "b", "labels", "unused"], [], move |cx, [a, b, labels, _]| {
                let a = table.forward(cx, a)?;
                let b = table.forward(cx, b)?;
                let x = cx.add(a, b)?;
                last.cross_entropy(cx, x, labels, None).map(|()| [])
            }),
        ];
        let model = Model::new(p, ["a", "b", "labels", "unused"], blocks).unwrap();
        // Both ends, the padding, a repeat, and each side of a tile's edge.
        let inputs =
            [vec![0, 32_767, 32_768, 69_999], vec![5, 5, 32_768, 1], vec![0, 1, 2, 1], vec![0; unused]];
        let batches = [Batch::new(inputs.map(|ids: Vec<u32>| Tensor::new(ids, &Device::Cpu).unwrap()))];
        let builder = Trainer::builder(model, batches[0].clone());
        let mut trainer = builder.optimizer(Optimizer::new(OptimizerKind::AdamW)).build().unwrap();
        let norms = [(); 2].map(|()| trainer.step(&batches[0]).unwrap().gradient_norm);
        (trainer.plan().predicted_peak(), norms, state(&trainer))
    };
    for tied in [false, true] {
        let rows = outcome(1, tied);
        let whole = outcome(20_000, tied);
        assert!(rows.2 == whole.2, "tied: {tied}");
        assert!(are_near_in_ratio(&rows.1, &whole.1, 1e-6), "{:?} {:?}", rows.1, whole.1);
        assert!(tied || rows.0 + Bytes::mib(8) < whole.0, "{} and {}", rows.0, whole.0);
    }
}

#[test]
fn the_warm_up_leaves_no_trace_and_statistics_update_once_a_step() {
    let (builder, batches) = resnet();
    let mut trainer = builder.mode(Mode::Checkpoint).freeze("conv1").freeze("bn1").build().unwrap();
    let value = |trainer: &Trainer, name: &str| values(&trainer.tensor(name).unwrap());
    assert!(trainer.plan().blocks().iter().any(|block| block.forward_passes() > 1));
    assert_eq!(value(&trainer, "layer1.0.bn1.running_var"), [1.0; 64]);
    assert_eq!(value(&trainer, "layer1.0.bn1.weight"), [1.0; 64]);
    let frozen = value(&trainer, "conv1.weight");
    losses(&mut trainer, &batches, 2);
    for (_, declared) in
        trainer.model.store.parameters.iter().filter(|entry| entry.1.name.ends_with("tracked"))
    {
        assert_eq!(value(&trainer, &declared.name), [2.0], "{}", declared.name);
    }
    assert_eq!(value(&trainer, "conv1.weight"), frozen);
    assert_ne!(value(&trainer, "layer1.0.bn1.weight"), [1.0; 64]);
}

#[test]
fn the_solver_and_the_engine_agree_on_every_schedules_bytes() {
    for (builder, _) in [tangle(5), tangle(150), translator(), resnet()] {
        for (mode, backend) in [(Mode::Baseline, cpu()), (Mode::Amp, Backend::portable())] {
            let mut schedule = builder.clone().mode(mode).plan().unwrap().schedule;
            let Settings { model, largest, .. } = &builder.settings;
            let sizer = Sizer::new(model, &backend, largest, Default::default()).unwrap();
            let (costs, _) = sizer.costs(&schedule, &Way::RESIDENT).unwrap();
            let solver = Solver::new(&costs, true);
            schedule.stages = sizer.stages.clone();
            for point in solver.points() {
                schedule.actions = solver.schedule(point.bytes).unwrap();
                let (peak, _) = replayed(&sizer, &schedule);
                let bounds = point.bytes / 100 * 95..=point.bytes + costs.remembered;
                assert!(bounds.contains(&peak), "{peak} replayed, {} solved", point.bytes);
            }
        }
    }
}

fn assert_trains_both_models_as_the_cpu_does(backend: fn() -> Backend) {
    let sgd = Optimizer::new(OptimizerKind::Sgd).momentum(0.9);
    for ((builder, batches), rate, steps) in [(translator(), 0.05, 7), (resnet(), 1e-4, 2)] {
        for (mode, tolerance) in [(Mode::Checkpoint, 2e-3), (Mode::Both, 0.15)] {
            let builder = builder.clone().mode(mode).optimizer(sgd.learning_rate(rate));
            let tuned = losses(&mut builder.clone().build().unwrap(), &batches, steps);
            let other = losses(&mut builder.build_on(backend()).unwrap(), &batches, steps);
            assert!(are_near(&tuned, &other, tolerance), "{tuned:?} {other:?}");
            assert!(other[steps - 1] < other[0], "{other:?}");
        }
    }
}

#[test]
fn the_portable_forms_train_both_models_as_the_tuned_ones_do() {
    assert_trains_both_models_as_the_cpu_does(Backend::portable);
}

#[test]
#[cfg(unix)]
fn the_cuda_kernels_train_both_models_on_the_emulator_as_the_cpu_ones_do() {
    assert_trains_both_models_as_the_cpu_does(Backend::emulated_cuda);
}

#[test]
fn sixteen_bit_gradients_are_close_to_the_f32_ones() {
    let (builder, batches) = translator();
    let norm = |builder: TrainerBuilder| builder.build().unwrap().step(&batches[0]).unwrap().gradient_norm;
    let exact = norm(builder.clone().mode(Mode::Baseline));
    for (half, tolerance) in [(Half::Bf16, 1e-2), (Half::F16, 2e-3)] {
        for builder in [builder.clone(), builder.clone().keep_f32("memory").keep_f32("decoder.1")] {
            let found = norm(builder.mode(Mode::Amp).half(half));
            let error = (found / exact - 1.0).abs();
            assert!(found != exact && error < tolerance, "{half}: {found}, not {exact}");
        }
    }
}

#[test]
fn an_f16_overflow_skips_the_step_and_changes_nothing() {
    let (builder, batches) = tangle(3);
    let mut trainer = builder.mode(Mode::Amp).half(Half::F16).build().unwrap();
    while trainer.model.progress.updates < 2 {
        trainer.step(&batches[0]).unwrap();
    }
    // A mean over one target instead of twelve makes the scaled gradients overflow.
    let before = state(&trainer);
    let steep = batches[0].clone().with_count(1);
    let step = trainer.step(&steep).unwrap();
    assert!(step.skipped && step.loss.is_finite());
    assert!(state(&trainer) == before && trainer.model.progress.updates == 2);
    let fits = (0..12).any(|_| !trainer.step(&steep).unwrap().skipped);
    assert!(fits, "the scale must fall until the step fits");
}

#[test]
fn lasting_nans_stop_the_run_with_an_explanation() {
    let (builder, batches) = tangle(1);
    let mut trainer = builder.build().unwrap();
    let weight = trainer.model.store.array(trainer.model.store.parameters.find("shared.bias").unwrap());
    weight.store(&Tensor::full(f32::NAN, 8, &Device::Cpu).unwrap()).unwrap();
    assert!((0..9).all(|_| trainer.step(&batches[0]).unwrap().skipped));
    let Err(Error::Diverged(message)) = trainer.step(&batches[0]) else { panic!("the run went on") };
    assert!(message.contains("10 steps in a row") && message.contains("learning rate"), "{message}");
}

#[test]
fn fully_masked_rows_stay_finite() {
    for half in [Half::Bf16, Half::F16] {
        let mut trainer = translator().0.mode(Mode::Both).half(half).build().unwrap();
        let some =
            seq2seq::batch(vec![0, 0, 0, 4, 5, 6, 2, 3, 0], vec![3, 4, 1, 0, 0, 0, 5, 6, 1], 3).unwrap();
        let step = trainer.step(&some).unwrap();
        assert!(!step.skipped && step.loss > 0.0 && step.gradient_norm > 0.0, "{step:?}");
        let step = trainer.step(&seq2seq::batch(vec![0; 4], vec![0; 4], 2).unwrap()).unwrap();
        assert_eq!((step.skipped, step.loss, step.gradient_norm), (false, 0.0, 0.0));
    }
}

#[test]
fn a_batch_that_was_not_planned_for_is_refused_and_changes_nothing() {
    let mut trainer = translator().0.build().unwrap();
    let before = state(&trainer);
    let cases = [(vec![2; 11], "`source` is u32 [11, 1]"), (vec![13], "beyond the model's vocabulary")];
    for (source, cause) in cases {
        assert_refused(trainer.step(&seq2seq::batch(source, vec![1], 1).unwrap()), &[cause]);
    }
    assert!(state(&trainer) == before && trainer.model.progress.steps == 0);
}

#[test]
fn a_budget_on_cpu_asks_for_the_allocator() {
    assert_refused(tangle(1).0.budget(Bytes::gib(1)).build(), &["#[global_allocator]"]);
}

#[test]
fn a_chain_of_5000_blocks_trains_in_under_half_its_memory() {
    let (builder, batches) = tangle(5000);
    let activations = |plan: &Plan| (plan.peak.activations + plan.peak.temporaries).get();
    let whole = activations(&builder.clone().mode(Mode::Baseline).plan().unwrap());
    let mut trainer = builder.mode(Mode::Checkpoint).build().unwrap();
    assert!(activations(trainer.plan()) < whole / 2, "{} of {whole}", activations(trainer.plan()));
    assert!(trainer.step(&batches[0]).unwrap().loss.is_finite());
}

#[test]
fn micro_batches_of_very_unequal_token_counts_give_the_whole_batchs_update() {
    let sizes = Seq2Seq { lengths: [3, 9], dropout: 0.0, ..TRANSLATOR };
    // In pairs of rows: 18 tokens, none at all, 2, and a last row of 1.
    let rows = [9, 9, 0, 0, 1, 1, 1]
        .into_iter()
        .zip(0..)
        .map(|(length, seed)| [ids(seed, 1..11, length), vec![0; 9 - length]].concat());
    let batch = seq2seq::batch(ids(7, 2..13, 21), rows.flatten().collect(), 7).unwrap();
    let sgd = Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0);
    let builder = Trainer::builder(sizes.model().unwrap(), batch.clone()).optimizer(sgd);
    assert_cutting_changes_little(&builder, 2, 1e-6, |trainer| {
        vec![trainer.step(&batch).unwrap().loss, trainer.evaluate(&batch).unwrap().loss()]
    });
}
