//! The built-in models need nothing that a user lacks: their sources compile here, outside the crate.

#[allow(dead_code, reason = "compiling all of it is the test")]
#[path = "../../../src/models/mod.rs"]
mod outside;

use candle_core::{DType, Device, Tensor};
use ckpt_train::{Batch, Model, Result, Trainer};

fn ones(dtype: DType, dims: &[usize]) -> Tensor {
    Tensor::ones(dims, dtype, &Device::Cpu).unwrap()
}

fn ids<const N: usize>(shapes: [&[usize]; N]) -> Batch {
    Batch::new(shapes.map(|dims| ones(DType::U32, dims)))
}

/// A tiny one of each kind from the module `$models`, with a batch.
macro_rules! tiny_models {
    ($($models:ident)::+) => {{
        use $($models)::+::{bert::Bert, char_rnn::CharRnn, llama::Llama, seq2seq, vit::Vit};
        let mut bert = Bert::distilled(3);
        bert.vocab = 7;
        bert.encoder.hidden = 8;
        bert.encoder.intermediate = 8;
        bert.encoder.layers = 1;
        bert.encoder.heads = 2;
        let mut vit = Vit::base(3);
        vit.encoder = bert.encoder;
        vit.image_size = [16, 32];
        let mut translator = seq2seq::Seq2Seq::new([7, 7], [3, 2]);
        translator.embedding = 4;
        translator.hidden = 4;
        translator.attention = 4;
        let mut rnn = CharRnn::new(7);
        rnn.hidden = 4;
        [
            (bert.model()?, ids([&[2, 5], &[2, 5], &[2]])),
            (vit.model()?, Batch::new([ones(DType::U8, &[2, 16, 32, 3]), ones(DType::U32, &[2])])),
            (Llama::new(7, 8, 2, 1).model()?, ids([&[2, 5], &[2, 5]]).with_count(10)),
            (rnn.model(5, None)?, ids([&[5, 2], &[5, 2]]).with_count(10)),
            (translator.model()?, seq2seq::batch(vec![3; 6], vec![4; 4], 2)?),
        ]
    }};
}

fn two_losses((model, batch): (Model, Batch)) -> Result<[f64; 2]> {
    let mut trainer = Trainer::builder(model, batch.clone()).build()?;
    Ok([trainer.step(&batch)?.loss, trainer.step(&batch)?.loss])
}

#[test]
fn a_model_built_outside_the_crate_trains_as_the_crates_own() -> Result<()> {
    for (own, copy) in tiny_models!(ckpt_train::models).into_iter().zip(tiny_models!(outside)) {
        let losses = two_losses(own)?;
        assert!(losses[1] < losses[0], "{losses:?}");
        assert_eq!(two_losses(copy)?, losses);
    }
    Ok(())
}

#[test]
fn sizes_that_cannot_work_are_errors() -> Result<()> {
    use ckpt_train::models::{bert::Bert, char_rnn::CharRnn, llama::Llama, vit::Vit};
    let mut bert = Bert::base(2);
    bert.encoder.heads = 0;
    let mut vit = Vit::base(2);
    vit.patch_size = 0;
    let mut rnn = CharRnn::new(7);
    rnn.layers = 0;
    for model in [bert.model(), vit.model(), rnn.predictor(), Llama::new(7, 8, 0, 1).model()] {
        assert!(model.is_err());
    }
    let too_long = two_losses((CharRnn::new(7).model(4, None)?, ids([&[5, 2], &[5, 2]])));
    assert!(too_long.unwrap_err().to_string().contains("T up to 4"));
    Ok(())
}
