//! Linear layers skip the tokens that no loss depends on.

use super::*;

const SHAPE: [usize; 2] = [4, 9];
const IGNORED: u32 = u32::MAX;

/// One layer is used twice, so its weight's gradient is deferred.
fn model(skips: bool) -> Model {
    let mut p = Parameters::new();
    let embedding = Embedding::new(&mut p, "embedding", 50, 6, None).unwrap();
    let [up, twice, head] = [("up", 6, 10), ("twice", 10, 10), ("head", 10, 7)]
        .map(|(name, inputs, outputs)| Linear::new(&mut p, name, inputs, outputs).unwrap());
    let body = Block::new("body", ["ids", "targets"], ["x"], move |cx, [ids, targets]| {
        if skips {
            cx.skip_tokens(&targets, IGNORED)?;
        }
        let x = embedding.forward(cx, ids)?;
        cx.in_tiles([x], move |cx, [x]| {
            let x = up.forward(cx, x).and_then(|x| cx.tanh(x)).and_then(|x| cx.dropout(x, 0.2))?;
            Ok([twice.forward(cx, x).and_then(|x| twice.forward(cx, x))?])
        })
    });
    let loss = Block::new("loss", ["x", "targets"], [], move |cx, [x, targets]| {
        head.cross_entropy(cx, x, targets, Some(IGNORED)).map(|()| [])
    });
    Model::new(p, ["ids", "targets"], [body, loss]).unwrap().micro_batches(0)
}

fn batch(has_target: fn(usize) -> bool) -> Batch {
    let targets = ids(2, 0..7, SHAPE[0] * SHAPE[1]).into_iter().enumerate();
    let targets = targets.map(|(token, id)| if has_target(token) { id } else { IGNORED });
    let targets = Tensor::from_iter(targets, &Device::Cpu).unwrap().reshape(&SHAPE).unwrap();
    Batch::new([tensor(1, 0..50, &SHAPE), targets])
}

/// Ragged ends, scattered tokens, all, and one.
const PATTERNS: [fn(usize) -> bool; 4] =
    [|token| token % 9 < 2 + token / 9, |token| token % 4 == 1, |_| true, |token| token == 22];

fn trainer(skips: bool, lora: bool, (tile, micro_rows): (Option<usize>, Option<usize>)) -> Trainer {
    let mut builder = Trainer::builder(model(skips), batch(|_| true)).mode(Mode::Baseline);
    if lora {
        builder = builder.lora(Lora::new().rank(2).dropout(0.2));
    }
    let sgd = Optimizer::new(OptimizerKind::Sgd).learning_rate(0.5);
    let mut trainer = builder.optimizer(sgd).build_on(cpu()).unwrap();
    let schedule = &mut trainer.guard.plan.schedule;
    (schedule.tile, schedule.micro_rows) = (tile, micro_rows);
    trainer
}

#[test]
fn skipping_gives_the_same_losses_and_weights() {
    for (lora, cut) in [(false, (None, None)), (false, (Some(5), Some(3))), (true, (Some(7), None))] {
        let [skipped, whole] = [true, false].map(|skips| {
            let mut trainer = trainer(skips, lora, cut);
            let mut figures = losses(&mut trainer, &PATTERNS.map(batch), PATTERNS.len());
            figures.extend(state(&trainer).into_iter().flatten().map(|bits| f64::from(f32::from_bits(bits))));
            figures
        });
        assert!(are_near(&skipped, &whole, 1e-5), "{cut:?}");
    }
}

#[test]
fn just_the_marked_tokens_are_skipped_and_never_the_first_of_a_row() {
    for tile in [None, Some(5)] {
        let x = trainer(true, false, (tile, None)).predict(&batch(PATTERNS[1]), ["x"]).unwrap().remove(0);
        for (token, values) in x.flatten_to(1).unwrap().to_vec2::<f32>().unwrap().into_iter().enumerate() {
            let is_needed = PATTERNS[1](token) || token % SHAPE[1] == 0;
            assert_eq!(
                values.iter().any(|&value| value != 0.0),
                is_needed,
                "token {token} in tiles of {tile:?}"
            );
        }
    }
}
