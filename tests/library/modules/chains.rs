//! Random chains of stock modules never pass their budget, and their loss does not depend on it.

use candle_nn::{Module, VarBuilder};

use super::*;

/// `CKPT_TRAIN_CHAINS=200` tries more.
const CHAINS: u64 = 12;

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        choices[((bits ^ bits >> 31) % choices.len() as u64) as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layer {
    Mlp,
    Attention,
    /// With a `[T,T]` input.
    CausalAttention,
    /// With a `[B,T]` input of bytes.
    Padding,
    Encoder,
    Centre,
    Convolution,
}

#[derive(Clone, Copy, Debug)]
enum Loss {
    CrossEntropy,
    SquaresByRow,
    SumOfSquares,
    RootOfSum,
    ContrastiveByRow,
    ContrastiveSum,
}

#[derive(Debug)]
struct Chain {
    rows: usize,
    steps: usize,
    width: usize,
    layers: Vec<Layer>,
    loss: Loss,
    busy: bool,
}

fn mlp(width: usize, vb: VarBuilder) -> candle_core::Result<impl Module + use<>> {
    let up = candle_nn::linear(width, 4 * width, vb.pp("up"))?;
    let down = candle_nn::linear(4 * width, width, vb.pp("down"))?;
    Ok(move |x: &Tensor| x + x.apply(&up)?.tanh()?.apply(&down)?)
}

impl Chain {
    fn drawn(seed: u64) -> Self {
        use {Layer::*, Loss::*};
        let mut dice = Dice(seed);
        let (rows, steps) = dice.pick(&[(3, 96), (16, 16), (32, 32), (48, 24), (64, 16), (200, 8), (768, 2)]);
        let kinds = [Mlp, Attention, CausalAttention, Padding, Encoder, Centre, Convolution];
        Self {
            rows,
            steps,
            width: dice.pick(&[8, 16, 32]),
            layers: (0..dice.pick(&[1, 2, 3, 4])).map(|_| dice.pick(&kinds)).collect(),
            loss: dice.pick(&[
                CrossEntropy,
                SquaresByRow,
                SumOfSquares,
                RootOfSum,
                ContrastiveByRow,
                ContrastiveSum,
            ]),
            busy: dice.pick(&[false, true]),
        }
    }

    fn has_mask(&self) -> bool {
        self.layers.contains(&Layer::CausalAttention)
    }

    fn block(&self, p: &mut Parameters, name: &str, layer: Layer) -> Result<Block> {
        let width = self.width;
        let plain = |module: Result<Foreign>| Ok(module?.block(["x"], ["x"]));
        match layer {
            Layer::Mlp => plain(Foreign::new(p, name, move |vb| mlp(width, vb))),
            Layer::Attention => plain(Foreign::new(p, name, |_| Ok(|x: &Tensor| x + attend(x, 4, None)?))),
            Layer::Centre => {
                plain(Foreign::new(p, name, |_| Ok(|x: &Tensor| x.broadcast_sub(&x.mean_keepdim(0)?))))
            }
            Layer::Encoder => plain(Foreign::new(p, name, move |vb| {
                let layers = (0..3).map(|index| mlp(width, vb.pp(index))).collect::<Result<Vec<_>, _>>()?;
                Ok(move |x: &Tensor| {
                    layers
                        .iter()
                        .try_fold(x.clone(), |x, layer| ((&x + attend(&x, 2, None)?)? * 0.5)?.apply(layer))
                })
            })),
            Layer::Convolution => plain(Foreign::new(p, name, move |vb| {
                let config = candle_nn::Conv2dConfig { padding: 1, ..Default::default() };
                let conv = candle_nn::conv2d(1, 2, 3, config, vb)?;
                Ok(move |x: &Tensor| x.unsqueeze(1)?.apply(&conv)?.mean(1))
            })),
            Layer::CausalAttention => {
                let attention = |x: &[Tensor], _| Ok(vec![attend(&x[0], 2, Some(&x[1]))?]);
                Ok(Foreign::function(p, name, move |_| Ok(attention))?.block(["x", "mask"], ["x"]))
            }
            Layer::Padding => {
                let pad = |x: &[Tensor], _| {
                    Ok(vec![x[0].broadcast_mul(&x[1].to_dtype(x[0].dtype())?.unsqueeze(2)?)?])
                };
                Ok(Foreign::function(p, name, move |_| Ok(pad))?.block(["x", "padding"], ["x"]))
            }
        }
    }

    fn builder(&self) -> Result<(TrainerBuilder, Batch)> {
        let mut p = Parameters::new();
        let width = self.width;
        let mut blocks = vec![self.block(&mut p, "first", Layer::Mlp)?];
        for (index, &layer) in self.layers.iter().enumerate() {
            blocks.push(self.block(&mut p, &format!("layers.{index}"), layer)?);
        }
        blocks
            .push(Foreign::new(&mut p, "pool", |_| Ok(|x: &Tensor| x.mean(1)?.tanh()))?.block(["x"], ["x"]));
        let terms: fn(&Tensor) -> candle_core::Result<Tensor> = match self.loss {
            Loss::CrossEntropy | Loss::SquaresByRow => |x| x.sqr()?.sum(1),
            Loss::SumOfSquares => |x| x.sqr()?.sum_all(),
            Loss::RootOfSum => |x| x.sqr()?.sum_all()?.sqrt(),
            Loss::ContrastiveByRow => |x| (x.matmul(&x.t()?)? * 0.1)?.log_sum_exp(1),
            Loss::ContrastiveSum => |x| (x.matmul(&x.t()?)? * 0.1)?.log_sum_exp(1)?.sum_all(),
        };
        blocks.push(match self.loss {
            Loss::CrossEntropy => classifier(&mut p, "head", width)?,
            _ => loss(Foreign::new(&mut p, "terms", move |_| Ok(terms))?),
        });

        let padding = values(&[self.rows, self.steps])?.gt(-0.8)?;
        let mut tensors = vec![values(&[self.rows, self.steps, width])?, labels(self.rows)?, padding];
        let mut model = if self.has_mask() {
            tensors.push(causal_mask(self.steps)?);
            Model::new(p, ["x", "y", "padding", "mask"], blocks)?
        } else {
            Model::new(p, ["x", "y", "padding"], blocks)?
        };
        // A mask as long as the batch passes for one of its tensors, and must still not be cut.
        if !self.has_mask() || self.steps == self.rows {
            model = model.micro_batches(0);
        }
        let batch = Batch::new(tensors);
        let optimizer = Optimizer::new(OptimizerKind::Sgd).learning_rate(0.01);
        Ok((Trainer::builder(model, batch.clone()).mode(Mode::Checkpoint).optimizer(optimizer), batch))
    }

    /// Of two steps, from a model that is made anew, as another program's would be.
    fn losses(&self, budget: Bytes, audit: bool) -> Result<[f64; 2]> {
        let (builder, batch) = self.builder()?;
        let mut trainer = builder.budget(budget).audit(audit).build()?;
        let losses = [trainer.step(&batch)?.loss, trainer.step(&batch)?.loss];
        trainer.evaluate(&batch)?;
        Ok(losses)
    }
}

fn chains() -> std::ops::Range<u64> {
    0..std::env::var("CKPT_TRAIN_CHAINS").map_or(CHAINS, |count| count.parse().unwrap())
}

fn start(seed: u64) -> Chain {
    let chain = Chain::drawn(seed);
    eprintln!("{chain:?}");
    if chain.busy {
        start_loader();
    }
    chain
}

#[test]
fn a_stated_minimum_is_met_and_the_loss_does_not_depend_on_the_budget() {
    each_alone(chains(), |seed| {
        let chain = start(seed);
        let minimum = chain.builder()?.0.budget(Budget::Minimum).plan()?.minimum_budget();
        let tight = chain.losses(minimum, true)?;
        assert_within(minimum);
        for budget in [minimum + Bytes::mib(Dice(seed).pick(&[2, 5, 12])), Bytes::gib(2)] {
            let roomier = chain.losses(budget, false)?;
            assert_within(budget);
            for (tight, roomier) in tight.into_iter().zip(roomier) {
                assert!(
                    (tight / roomier - 1.0).abs() < 1e-4,
                    "{tight} in {minimum}, but {roomier} in {budget}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn any_budget_is_met_or_refused_before_it_is_passed() {
    each_alone(chains(), |seed| {
        let budget = Bytes::mib(Dice(!seed).pick(&[28, 32, 36, 40, 48]));
        match start(seed + 1000).losses(budget, true) {
            Ok(_) | Err(Error::Budget(_)) => assert_within(budget),
            Err(other) => panic!("{other}"),
        }
        Ok(())
    });
}
