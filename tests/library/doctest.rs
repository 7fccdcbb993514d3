// What the layers' documented examples run in. Each of them includes this file.

pub use candle_core::{DType, Device, Tensor};
pub use ckpt_train::layers::*;
pub use ckpt_train::*;

pub fn floats(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap()
}

pub fn ids(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::U32, &Device::Cpu).unwrap()
}

pub fn bytes(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::U8, &Device::Cpu).unwrap()
}

/// Takes one training step of a model that has `example` as a block, on `inputs`.
pub fn run<const N: usize>(
    mut parameters: Parameters,
    inputs: [Tensor; N],
    example: impl Fn(&mut Context, [Value; N]) -> Result<()> + 'static,
) -> Result<()> {
    let names: [String; N] = std::array::from_fn(|index| format!("input {index}"));
    let reads = names.each_ref().map(String::as_str);
    let example = Block::new("example", reads, [], move |cx, inputs| example(cx, inputs).map(|()| []));
    // A model needs something to train, whether or not the example has it.
    let extra = Linear::new(&mut parameters, "extra", 1, 1)?;
    let loss = Block::new("loss", [], [], move |cx, []| {
        let zero = cx.zeros(&[1, 1])?;
        let terms = extra.forward(cx, zero)?;
        cx.add_loss(terms).map(|()| [])
    });
    let model = Model::new(parameters, reads, [example, loss])?;
    let batch = Batch::new(inputs);
    let step = Trainer::builder(model, batch.clone()).mode(Mode::Baseline).build()?.step(&batch)?;
    assert!(!step.skipped);
    Ok(())
}
