//! The lean layers of transformers and U-Nets, under the least budget.

use ckpt_train::layers::{Attention, Conv2d, GroupNorm, LayerNorm};

use super::*;

#[test]
fn dropout_keeps_a_batch_whole_only_where_its_rows_do_not_come_first() {
    let pieces = |order: [usize; 3]| {
        let mut p = Parameters::new();
        let wide = Linear::new(&mut p, "wide", 1, 512)?;
        let block = Block::new("all", ["x"], [], move |cx, [x]| {
            let x = wide.forward(cx, x).and_then(|x| cx.permute(x, &order))?;
            cx.dropout(x, 0.1).and_then(|x| cx.add_loss(x)).map(|()| [])
        });
        let model = Model::new(p, ["x"], [block])?.micro_batches(0);
        let builder = Trainer::builder(model, Batch::new([values(&[256, 256, 1])?]));
        builder.budget(Budget::Minimum).plan().map(|plan| plan.micro_batches())
    };
    alone(|| {
        assert!(pieces([0, 1, 2])? > 1);
        assert_eq!(pieces([1, 0, 2])?, 1);
        Ok(())
    });
}

/// All the scores of its two examples and heads would take 256 MiB.
#[test]
fn attention_over_a_large_image_trains_in_less_memory_than_its_scores_would_take() {
    alone(|| {
        let mut p = Parameters::new();
        let conv = Conv2d::with_bias(&mut p, "conv", 1, 8, 3)?;
        let groups = GroupNorm::new(&mut p, "groups", 2, 8, 1e-5)?;
        let norm = LayerNorm::new(&mut p, "norm", 8, 1e-5)?;
        let blocks = [
            Block::new("image", ["x"], ["x"], move |cx, [x]| {
                let x = conv.forward(cx, x).and_then(|x| groups.forward(cx, x))?;
                let x = cx.gelu(x).and_then(|x| cx.upsample_nearest(x, 2))?;
                Ok([cx.reshape(x, &[2, 4096, 8])?])
            }),
            Block::new("attention", ["x", "y"], [], move |cx, [x, y]| {
                let x = norm.forward(cx, x)?;
                let x = Attention::new(4).dropout(0.1).forward(cx, x.clone(), x.clone(), x, None)?;
                cx.squared_error(x, y).map(|()| [])
            }),
        ];
        let batch = Batch::new([values(&[2, 32, 32, 1])?, values(&[2, 4096, 8])?]);
        let builder = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone());
        let mut trainer = builder.budget(Budget::Minimum).build()?;
        assert!(!trainer.step(&batch)?.skipped);
        assert!(trainer.plan().budget() < Bytes::mib(200), "{}", trainer.plan().budget());
        assert_within(trainer.plan().budget());
        Ok(())
    });
}
