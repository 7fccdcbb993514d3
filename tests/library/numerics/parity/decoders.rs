//! Decoders against Transformers and PEFT, whose figures `chat.py` and `adapters.py` recorded.

use ckpt_train::models::llama::{Llama, Sliding};
use ckpt_train::{Lora, Predictor};

use super::*;

/// What the family's `config.json` describes.
fn network(family: &str) -> Llama {
    let waves =
        |theta: f32, slowed: f32| [0.0, 1.0, 2.0].map(|pair| theta.powf(-pair / 3.0) / slowed).to_vec();
    let mut network = Llama::new(23, 16, 4, 2);
    network.intermediate = 17;
    network.key_heads = 2;
    network.head_norms = family != "mistral";
    match family {
        "qwen3" => network.frequencies = waves(100.0, 1.0),
        "mistral" => network.sliding = Some(Sliding::new(4, vec![true; 2], network.frequencies.clone())),
        _ => {
            network.layers = 3;
            network.key_heads = 1;
            network.frequencies = waves(100.0, 2.0);
            network.sliding = Some(Sliding::new(4, vec![true, false, true], waves(10.0, 1.0)));
            network.score_scale = Some(1.0 / 3.0);
            network.output_norms = true;
            network.zero_centred_norms = true;
            network.scaled_embedding = true;
            network.gelu_gate = true;
            network.tied = true;
        }
    }
    network
}

#[test]
fn each_family_has_the_logits_of_transformers() -> Result<()> {
    for family in FAMILIES {
        let folder = tempfile::tempdir().unwrap();
        RECORDED.cases[family].start(folder.path());
        let Prediction { logits, tokens } = &RECORDED.predictions[family];
        let prompt = &tokens[..9];

        let batch = Batch::new([Tensor::from_slice(prompt, (1, 9), &Device::Cpu)?]);
        let model = network(family).predictor(false)?.with_outputs(["logits"])?;
        let predictor = Predictor::builder(model, batch.clone())
            .weights(folder.path().join("weights.safetensors"))
            .build()?;
        let found = predictor.predict(&batch)?[0].flatten_all()?.to_vec1::<f32>()?;
        assert!(found.iter().zip(logits).all(|(a, b)| (a - b).abs() < 1e-4), "{family}: {found:?}");
    }
    Ok(())
}

#[test]
fn from_its_adapter_a_llama_takes_a_step_and_merges_as_peft_does() -> Result<()> {
    for name in LLAMA_ADAPTERS {
        let (case, folder) = (AdapterCase::named(name), tempfile::tempdir().unwrap());
        let [base, _] = case.start(folder.path());

        let batch = Batch::new(llama_batch()).with_count(21);
        let mut trainer = Trainer::builder(Llama::new(23, 12, 3, 2).model()?, batch.clone())
            .optimizer(Optimizer::new(OptimizerKind::Sgd).learning_rate(1.0))
            .weights(folder.path().join("weights.safetensors"))
            .lora(Lora::new().weights(folder.path().join("adapter")))
            .mode(Mode::Baseline)
            .build()?;
        let loss = trainer.step(&batch)?.loss;
        trainer.save_weights(folder.path().join("merged"))?;
        case.merged.check(&[loss], &base, &load(folder.path().join("merged")), 1e-4);
    }
    Ok(())
}
