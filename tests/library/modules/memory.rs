//! A stock module cannot pass the budget, however its memory grows.

use super::*;

type Terms = fn(&Tensor) -> candle_core::Result<Tensor>;

/// A trained layer, and then `terms` as the loss.
fn with_loss(terms: Terms, dims: &[usize]) -> Result<(TrainerBuilder, Batch)> {
    let mut p = Parameters::new();
    let width = dims[dims.len() - 1];
    let layer = Foreign::new(&mut p, "layer", move |vb| candle_nn::linear(width, width, vb))?;
    let terms = Foreign::new(&mut p, "terms", move |_| Ok(terms))?;
    let batch = Batch::new([values(dims)?]);
    let model = Model::new(p, ["x"], [layer.block(["x"], ["x"]), loss(terms)])?;
    Ok((Trainer::builder(model, batch.clone()).mode(Mode::Checkpoint), batch))
}

const PAIRS: Terms = |x| (x.matmul(&x.t()?)? * 0.01)?.log_sum_exp(1);
const TRIPLETS: Terms = |x| {
    let similarity = (x.matmul(&x.t()?)? * 0.1)?;
    similarity.unsqueeze(1)?.broadcast_sub(&similarity.unsqueeze(2)?)?.tanh()?.sqr()?.sum((1, 2))
};
const WIDE_PAIRS: Terms = |x| {
    let wide = x.to_dtype(DType::F64)?;
    (wide.matmul(&wide.t()?)? * 0.01)?.log_sum_exp(1)?.to_dtype(x.dtype())
};

/// Its steps differ from one batch size to the next, so that no two samples match.
const ROW_BY_ROW: Terms = |x| {
    let wide = x.repeat((1, 256))?.tanh()?;
    let rows = (0..x.dim(0)?).step_by(2).map(|row| wide.get(row)?.sqr()?.sum_keepdim(0));
    Tensor::cat(&rows.collect::<Result<Vec<_>, _>>()?, 0)?.sum_all()
};

#[test]
fn a_module_that_loops_over_its_rows_meets_its_minimum() {
    alone(|| {
        let (builder, batch) = with_loss(ROW_BY_ROW, &[96, 8])?;
        let mut trainer = builder.budget(Budget::Minimum).build()?;
        trainer.step(&batch)?;
        assert_within(trainer.plan().minimum_budget());
        Ok(())
    });
}

#[test]
fn a_recurrent_module_over_its_first_dimension_is_not_overestimated() {
    alone(|| {
        let mut p = Parameters::new();
        let recurrent = Foreign::new(&mut p, "recurrent", |vb| {
            let cell = candle_nn::linear(128, 128, vb)?;
            Ok(move |x: &Tensor| {
                (1..x.dim(0)?).try_fold(x.get(0)?, |state, step| (state.apply(&cell)? + x.get(step)?)?.tanh())
            })
        })?;
        let blocks = [recurrent.block(["x"], ["x"]), classifier(&mut p, "head", 128)?];
        let batch = Batch::new([values(&[256, 128])?.broadcast_left(60)?, labels(256)?]).with_count(256);
        let builder = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone()).audit(false);
        let mut trainer = builder.budget(Budget::Minimum).build()?;
        trainer.step(&batch)?;
        let minimum = trainer.plan().minimum_budget();
        assert_within(minimum);
        assert!(minimum.get() < trainer.peak().get() * 3 / 2, "{minimum} for {}", trainer.peak());
        Ok(())
    });
}

#[test]
fn memory_that_grows_faster_than_the_batch_is_foreseen() {
    each_alone(0..3, |case| {
        let (terms, rows) = [(PAIRS, 1200), (TRIPLETS, 110), (WIDE_PAIRS, 800)][case as usize];
        let (builder, batch) = with_loss(terms, &[rows, 8])?;
        let refusal = builder.clone().budget(Bytes::mib(48)).build().unwrap_err();
        assert!(refusal.to_string().contains("the minimum is"), "{refusal}");
        assert_within(Bytes::mib(48));

        let mut trainer = builder.budget(Budget::Minimum).build()?;
        trainer.step(&batch)?;
        let minimum = trainer.plan().minimum_budget();
        assert_within(minimum);
        // Tensors of 64 bits are only bounded.
        let slack = if case == 2 { 2.0 } else { 1.4 };
        assert!(
            (minimum.get() as f64) < slack * trainer.peak().get() as f64,
            "{minimum} for {}",
            trainer.peak()
        );
        Ok(())
    });
}

#[test]
fn a_module_that_is_too_large_at_any_batch_is_stopped_while_it_is_measured() {
    alone(|| {
        let (builder, _) = with_loss(|x| attend(x, 2, None)?.sqr()?.sum((1, 2)), &[8, 1500, 4])?;
        let refusal = builder.budget(Bytes::mib(100)).build().unwrap_err();
        assert!(
            matches!(&refusal, Error::Budget(cause) if cause.message.contains("`terms` was stopped")),
            "{refusal}"
        );
        assert_within(Bytes::mib(100));
        Ok(())
    });
}

#[test]
fn memory_that_no_small_batch_shows_is_stopped_in_the_warm_up() {
    alone(|| {
        let sudden: Terms = |x| if x.dim(0)? > 100 { PAIRS(x) } else { x.sqr()?.sum(1) };
        let refusal = with_loss(sudden, &[3000, 8])?.0.budget(Bytes::mib(100)).build().unwrap_err();
        assert!(matches!(&refusal, Error::Budget(cause) if cause.message.contains("`terms`")), "{refusal}");
        assert_within(Bytes::mib(100));
        Ok(())
    });
}

#[test]
fn a_step_that_is_stopped_leaves_a_trainer_that_can_still_save() {
    alone(|| {
        let greedy: Terms = |x| {
            let is_odd = x.abs()?.max_all()?.to_dtype(DType::F32)?.to_scalar::<f32>()? > 100.0;
            let extra = Tensor::ones(if is_odd { 50 << 20 } else { 1 }, x.dtype(), x.device())?;
            x.sqr()?.sum(1)?.broadcast_mul(&extra.narrow(0, 0, 1)?)
        };
        let (builder, batch) = with_loss(greedy, &[64, 8])?;
        let mut trainer = builder.budget(Bytes::mib(100)).build()?;
        trainer.step(&batch)?;
        let before = trainer.tensor("layer.bias")?.to_vec1::<f32>()?;
        let odd = Batch::new([(values(&[64, 8])? * 1e4)?]);
        assert!(matches!(trainer.step(&odd), Err(Error::Budget(_))));
        assert!(matches!(trainer.step(&batch), Err(Error::Budget(_))));
        assert_within(Bytes::mib(100));

        let run = tempfile::tempdir().unwrap();
        trainer.save_checkpoint(run.path())?;
        drop(trainer);
        let resumed = with_loss(greedy, &[64, 8])?.0.resume(run.path()).build()?;
        assert_eq!(resumed.tensor("layer.bias")?.to_vec1::<f32>()?, before);
        Ok(())
    });
}

#[test]
fn a_deep_module_whose_weights_fill_a_small_batch_meets_its_minimum() {
    alone(|| {
        let mut p = Parameters::new();
        let deep = Foreign::new(&mut p, "deep", |vb| {
            let layers = (0..6).map(|index| candle_nn::linear(192, 192, vb.pp(index)));
            let layers = layers.collect::<Result<Vec<_>, _>>()?;
            Ok(move |x: &Tensor| layers.iter().try_fold(x.clone(), |x, layer| &x + x.apply(layer)?.tanh()?))
        })?;
        let blocks = [deep.block(["x"], ["x"]), classifier(&mut p, "head", 192)?];
        let batch = Batch::new([values(&[2000, 192])?, labels(2000)?]);
        let builder = Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone()).audit(false);
        let minimum = builder.clone().budget(Budget::Minimum).plan()?.minimum_budget();
        builder.budget(minimum).build()?.step(&batch)?;
        assert_within(minimum);
        Ok(())
    });
}

#[test]
fn a_budget_just_under_the_stated_minimum_is_met_from_the_overheads_slack() {
    each_alone(0..6, |case| {
        let (builder, batch) = with_loss(|x| x.tanh()?.sqr()?.sum(1), &[4096, 64])?;
        let minimum = builder.clone().budget(Budget::Minimum).plan()?.minimum_budget();
        let budget = minimum - Bytes::mib(3 + 2 * case);
        match builder.budget(budget).build().and_then(|mut trainer| trainer.step(&batch)) {
            Ok(_) => {}
            Err(Error::Budget(cause)) => assert!(case > 0, "{cause}"),
            Err(other) => panic!("{other}"),
        }
        assert_within(budget);
        Ok(())
    });
}

#[test]
fn another_threads_memory_is_not_taken_for_a_modules() {
    alone(|| {
        let minimum = || with_loss(|x| x.sqr()?.sum(1), &[4096, 64])?.0.budget(Budget::Minimum).plan();
        let quiet = minimum()?.minimum_budget();
        start_loader();
        let busy = minimum()?.minimum_budget();
        assert!(busy <= quiet + Bytes::mib(1), "{busy} against {quiet}");
        Ok(())
    });
}
