//! One training step of a reference workload on stock Candle: its layers, its `backward()` and its
//! optimizers. `benches/curve.py` runs this; it prints the step's seconds as JSON.
//!
//! Candle cannot differentiate ResNet's overlapping max-pool, so a 2x2 one stands in, and its SGD has
//! no momentum. Both favour it.

use std::time::Instant;

use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor};
use candle_nn::rnn::GRUState;
use candle_nn::{Conv2dConfig, Optimizer, RNN, VarBuilder, VarMap};

/// A model's loss on its one batch.
type Loss = Box<dyn Fn() -> Result<Tensor>>;

fn ids(dims: &[usize], bound: f32) -> Result<Tensor> {
    Tensor::rand(0.0, bound - 1.0, dims, &Device::Cpu)?.to_dtype(DType::U32)
}

fn conv_norm(
    vb: VarBuilder,
    [inputs, outputs]: [usize; 2],
    size: usize,
    stride: usize,
) -> Result<impl Module + use<>> {
    let config = Conv2dConfig { padding: size / 2, stride, ..Default::default() };
    let conv = candle_nn::conv2d_no_bias(inputs, outputs, size, config, vb.pp("conv"))?;
    let norm = candle_nn::batch_norm(outputs, 1e-5, vb.pp("norm"))?;
    Ok(move |x: &Tensor| norm.forward_t(&conv.forward(x)?, true))
}

fn resnet18(vb: VarBuilder) -> Result<Loss> {
    let mut net =
        candle_nn::seq().add(conv_norm(vb.pp("stem"), [3, 64], 7, 2)?).add_fn(|x| x.relu()?.max_pool2d(2));
    for (index, channels) in [64, 64, 64, 128, 128, 256, 256, 512, 512].windows(2).enumerate() {
        let (vb, [inputs, outputs]) = (vb.pp(index), [channels[0], channels[1]]);
        let first = conv_norm(vb.pp(1), [inputs, outputs], 3, outputs / inputs)?;
        let second = conv_norm(vb.pp(2), [outputs; 2], 3, 1)?;
        let down = (inputs != outputs).then(|| conv_norm(vb.pp(3), [inputs, outputs], 1, 2)).transpose()?;
        net = net
            .add_fn(move |x| (x.apply(&first)?.relu()?.apply(&second)? + x.apply(&down.as_ref())?)?.relu());
    }
    let net = net.add_fn(|x| x.mean((2, 3))).add(candle_nn::linear(512, 1000, vb.pp("fc"))?);
    let images = Tensor::randn(0f32, 1.0, (128, 3, 224, 224), &Device::Cpu)?;
    let labels = ids(&[128], 1000.0)?;
    Ok(Box::new(move || candle_nn::loss::cross_entropy(&net.forward(&images)?, &labels)))
}

fn seq2seq(vb: VarBuilder) -> Result<Loss> {
    let gru = |name, inputs| candle_nn::gru(inputs, 1000, Default::default(), vb.pp(name));
    let linear = |name, inputs, outputs| candle_nn::linear(inputs, outputs, vb.pp(name));
    let table = |name| candle_nn::embedding(30000, 500, vb.pp(name));
    let sources = table("s")?;
    let targets = table("t")?;
    let forward = gru("forward", 500)?;
    let reverse = gru("reverse", 500)?;
    let key = linear("key", 2000, 1000)?;
    let initial = linear("initial", 1000, 1000)?;
    let query = linear("query", 1000, 1000)?;
    let score = linear("score", 1000, 1)?;
    let first = gru("first", 500)?;
    let second = gru("second", 2000)?;
    let readout = linear("readout", 3500, 500)?;
    let output = linear("output", 500, 30000)?;
    let source = ids(&[80, 50], 30000.0)?;
    let previous = ids(&[50, 80], 30000.0)?;
    let target = ids(&[4000], 30000.0)?;
    Ok(Box::new(move || {
        let x = sources.forward(&source)?;
        let ahead = forward.seq(&x)?;
        let back = reverse.seq(&x.flip(&[1])?)?;
        let pairs = ahead.iter().zip(back.iter().rev()).map(|(a, b)| Tensor::cat(&[a.h(), b.h()], 1));
        let values = Tensor::stack(&pairs.collect::<Result<Vec<_>>>()?, 1)?;
        let keys = key.forward(&values)?.tanh()?;
        let words = targets.forward(&previous)?;
        let mut state = GRUState { h: initial.forward(back[49].h())?.tanh()? };
        let mut rows = Vec::new();
        for step in 0..50 {
            let word = words.get(step)?;
            state = first.step(&word, &state)?;
            let energy =
                keys.broadcast_add(&query.forward(state.h())?.unsqueeze(1)?)?.tanh()?.apply(&score)?;
            let weights = candle_nn::ops::softmax(&energy.squeeze(2)?, D::Minus1)?;
            let context = weights.unsqueeze(1)?.matmul(&values)?.squeeze(1)?;
            state = second.step(&context, &state)?;
            rows.push(Tensor::cat(&[&word, state.h(), &context], 1)?);
        }
        candle_nn::loss::cross_entropy(
            &Tensor::cat(&rows, 0)?.apply(&readout)?.tanh()?.apply(&output)?,
            &target,
        )
    }))
}

fn time(loss: &Loss, mut optimizer: impl Optimizer) -> Result<()> {
    let started = Instant::now();
    optimizer.backward_step(&loss()?)?;
    println!("{{\"step_seconds\": {}}}", started.elapsed().as_secs_f64());
    Ok(())
}

fn main() -> Result<()> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    match std::env::args().nth(1).as_deref() {
        Some("resnet18") => time(&resnet18(vb)?, candle_nn::SGD::new(variables.all_vars(), 0.05)?),
        Some("seq2seq") => time(&seq2seq(vb)?, candle_nn::AdamW::new_lr(variables.all_vars(), 1e-3)?),
        _ => {
            eprintln!("name a workload: cargo bench --bench stock -- resnet18|seq2seq");
            Ok(())
        }
    }
}
