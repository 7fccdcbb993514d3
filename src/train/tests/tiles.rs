//! Residual blocks that work a few images at a time.

use super::*;
use crate::layers::{Conv2d, ImageStem, Residual};
use crate::solver::Keep;
use crate::tape::Probing;

/// The stem halves this. A residual block's tile is then 8 images, or 32 once the side is halved again.
const SIDE: usize = 64;

fn backend() -> Backend {
    cpu().with_tile_elements(1 << 12)
}

/// Two blocks that keep the shape, a bottleneck that widens it, and a branch of one layer.
fn network(images: usize) -> Subject {
    network_with(images, |norm| norm)
}

fn network_with(images: usize, change: fn(BatchNorm) -> BatchNorm) -> Subject {
    let mut parameters = Parameters::new();
    let p = &mut parameters;
    let mut unit = |name: &str, inputs, outputs, size| {
        let conv = Conv2d::new(p, &format!("{name}.conv"), inputs, outputs, size).unwrap();
        (conv, change(BatchNorm::new(p, &format!("{name}.norm"), outputs).unwrap()))
    };
    let (conv, norm) = unit("stem", 3, 4, 1);
    let stem = ImageStem::new(conv, norm);
    let mut blocks = vec![Block::new("stem", ["images"], ["x"], move |cx, [x]| Ok([stem.forward(cx, x)?]))];
    let bottleneck = [unit("c.0", 4, 2, 1), unit("c.1", 2, 2, 3), unit("c.2", 2, 6, 1)];
    blocks.extend([
        Residual::new([unit("a.0", 4, 4, 3), unit("a.1", 4, 4, 1)]).block("a", "x"),
        Residual::new([unit("b.0", 4, 4, 1), unit("b.1", 4, 4, 1)]).block("b", "x"),
        Residual::new(bottleneck).shortcut(unit("c.shortcut", 4, 6, 1)).block("c", "x"),
        Residual::new([unit("d.0", 6, 6, 1)]).block("d", "x"),
    ]);
    let output = Linear::new(p, "output", 6, 3).unwrap();
    blocks.push(Block::new("loss", ["x", "labels"], [], move |cx, [x, labels]| {
        let x = cx.mean_pool(x)?;
        output.cross_entropy(cx, x, labels, None).map(|()| [])
    }));
    let batch = super::images(1, [images, SIDE, SIDE]);
    subject(Model::new(parameters, ["images", "labels"], blocks).unwrap(), vec![batch])
}

/// Records every stage in tiles. If it `recomputes`, each runs ahead from the images until its own turn.
fn in_tiles(count: usize, recomputes: bool) -> Vec<Action> {
    let record = |stage| Action::Record { stage, way: Way::keeping(Keep::Least) };
    if !recomputes {
        let backwards = (0..count).rev().map(|stage| Action::Backward { stage });
        return (0..count).map(record).chain(backwards).collect();
    }
    let turn = |stage| {
        let ahead = (stage > 0).then_some(Action::Advance { from: 0, to: stage, offloaded: false });
        ahead.into_iter().chain([record(stage), Action::Backward { stage }])
    };
    (0..count).rev().flat_map(turn).collect()
}

#[test]
fn tiles_change_no_bit_whatever_is_frozen() {
    let cases: [(Subject, &[&str], Mode); 4] = [
        (network(17), &[], Mode::Amp),
        (network(17), &["stem", "a.0", "c.1.conv", "c.shortcut.norm"], Mode::Baseline),
        (network(17), &["stem", "a", "b", "c.[012]*"], Mode::Baseline),
        (network_with(17, |norm| norm.measuring(false)), &[], Mode::Baseline),
    ];
    for ((builder, batches), frozen, mode) in cases {
        let builder = frozen.iter().fold(builder.clone().mode(mode), |builder, name| builder.freeze(*name));
        let outcome = |recomputes: Option<bool>| {
            let mut trainer = builder.clone().build_on(backend()).unwrap();
            let schedule = &mut trainer.guard.plan.schedule;
            if let Some(recomputes) = recomputes {
                schedule.actions = in_tiles(schedule.stages.len(), recomputes);
            }
            (losses(&mut trainer, &batches, 1), state(&trainer))
        };
        let whole = outcome(None);
        assert!(whole.0[0].is_finite());
        assert!(outcome(Some(false)) == whole && outcome(Some(true)) == whole, "{frozen:?}");
    }
}

#[test]
fn sums_over_tiles_are_the_whole_batchs() {
    let (builder, batches) = network(17);
    let [tiled, whole] = [backend(), cpu()].map(|backend| {
        let mut trainer = builder.clone().build_on(backend).unwrap();
        let step = trainer.step(&batches[0]).unwrap();
        [step.loss, step.gradient_norm, trainer.evaluate(&batches[0]).unwrap().loss()]
    });
    assert!(are_near_in_ratio(&tiled, &whole, 1e-4), "{tiled:?} {whole:?}");
}

#[test]
fn the_solvers_figures_hold_when_forwards_skip_work() {
    let (builder, batches) = network(128);
    let model = &builder.settings.model;
    let sizer = Sizer::new(model, &backend(), &batches[0], Probing::default()).unwrap();
    let precisions = vec![crate::engine::Precision::F32; model.links.len()];
    let (costs, _) = sizer.costs(&sizer.empty_schedule(&precisions), &Way::RESIDENT).unwrap();
    let solver = Solver::new(&costs, true);
    for point in solver.points() {
        let mut schedule = sizer.empty_schedule(&precisions);
        schedule.actions = solver.schedule(point.bytes).unwrap();
        let (peak, time) = replayed(&sizer, &schedule);
        assert!(peak <= point.bytes + costs.remembered, "{peak} for {point:?}");
        assert!(time.abs_diff(point.nanoseconds) < time / 50, "{time} for {point:?}");
    }
}

#[test]
fn a_stem_pools_first_and_gives_what_its_layers_give_with_gains_of_either_sign() {
    let outcome = |is_fused: bool| {
        let mut parameters = Parameters::new();
        let p = &mut parameters;
        let (conv, norm) =
            (Conv2d::new(p, "conv", 3, 21, 3).unwrap(), BatchNorm::new(p, "norm", 21).unwrap());
        for name in ["norm.weight", "norm.bias"] {
            p.start_normal(name, 1.0).unwrap();
        }
        let output = Linear::new(p, "output", 21, 3).unwrap();
        let block = Block::new("all", ["images", "labels"], [], move |cx, [x, labels]| {
            let x = match is_fused {
                true => ImageStem::new(conv, norm).forward(cx, x)?,
                false => {
                    let x = cx.pixels(x, [0.0; 3], [1.0; 3]).and_then(|x| conv.forward(cx, x))?;
                    norm.forward_relu(cx, x).and_then(|x| cx.max_pool(x, 3, 2, 1))?
                }
            };
            let x = cx.mean_pool(x)?;
            output.cross_entropy(cx, x, labels, None).map(|()| [])
        });
        let model = Model::new(parameters, ["images", "labels"], vec![block]).unwrap();
        let (builder, batches) = subject(model, vec![super::images(1, [5, 11, 14])]);
        let mut trainer = builder.mode(Mode::Baseline).build_on(backend()).unwrap();
        let steps = [(); 2].map(|()| trainer.step(&batches[0]).unwrap());
        steps.map(|step| [step.loss, step.gradient_norm]).concat()
    };
    let [fused, apart] = [true, false].map(outcome);
    assert!(are_near_in_ratio(&fused, &apart, 1e-5), "{fused:?} {apart:?}");
}
