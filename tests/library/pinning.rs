//! An adapter keeps the weights that it was trained on.

use candle_core::{DType, Device, Tensor};
use ckpt_train::models::llama::Llama;
use ckpt_train::{Batch, Lora, Optimizer, OptimizerKind, Result, Trainer};

use crate::alone::alone;

#[test]
fn the_library_pins_a_base_and_does_not_save_over_it() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let [run, adapter] = ["run", "adapter"].map(|name| folder.path().join(name));
        let ids = Tensor::ones((2, 5), DType::U32, &Device::Cpu)?;
        let batch = Batch::new([ids.clone(), ids]).with_count(10);
        let builder = || -> Result<_> {
            let optimizer = Optimizer::new(OptimizerKind::Sgd).learning_rate(0.1);
            Ok(Trainer::builder(Llama::new(7, 8, 2, 1).model()?, batch.clone()).optimizer(optimizer))
        };
        let mut base = builder()?.build()?;
        base.save_checkpoint(&run)?;
        let mut lora = builder()?.weights(&run).lora(Lora::new()).build()?;
        lora.save_checkpoint(&adapter)?;
        assert!(lora.save_checkpoint(&run).unwrap_err().to_string().contains("needs these weights"));
        let expected = lora.step(&batch)?.loss;
        drop(lora);

        base.step(&batch)?;
        base.save_checkpoint(&run)?;
        for resuming in [builder()?, builder()?.weights(&run)] {
            assert_eq!(resuming.lora(Lora::new()).resume(&adapter).build()?.step(&batch)?.loss, expected);
        }
        Ok(())
    });
}
