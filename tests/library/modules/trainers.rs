//! Several trainers in one process, and one that resumes another's checkpoint.

use super::*;

/// 16 MiB of weights, and as much again of gradients.
fn builder() -> Result<(TrainerBuilder, Batch)> {
    let mut p = Parameters::new();
    let layer = Linear::without_bias(&mut p, "layer", 2048, 2048)?;
    let blocks = [
        Block::new("layer", ["x"], ["x"], move |cx, [x]| Ok([layer.forward(cx, x)?])),
        classifier(&mut p, "head", 2048)?,
    ];
    let batch = Batch::new([values(&[2, 2048])?, labels(2)?]);
    Ok((Trainer::builder(Model::new(p, ["x", "y"], blocks)?, batch.clone()).mode(Mode::Checkpoint), batch))
}

#[test]
fn a_second_trainer_that_would_pass_the_first_ones_budget_is_refused() {
    alone(|| {
        let (builder, batch) = builder()?;
        let mut first = builder.clone().budget(Budget::Minimum).build()?;
        let budget = first.plan().budget();
        for second in [Budget::Free, Budget::Minimum, Bytes::gib(1).into()] {
            let refusal = builder.clone().budget(second).build().unwrap_err();
            assert!(
                matches!(&refusal, Error::Budget(cause) if cause.message.contains("another trainer")),
                "{refusal}"
            );
        }
        first.step(&batch)?;
        assert_within(budget);
        drop(first);
        builder.budget(Bytes::gib(1)).build().map(drop)
    });
}

#[test]
fn trainers_on_several_threads_share_a_budget() {
    each_alone(0..2, |case| {
        let budget = Bytes::mib([100, 260][case as usize]);
        let all_built = std::sync::Barrier::new(3);
        let train = || {
            let (builder, batch) = builder().unwrap();
            let built = builder.budget(budget).build();
            all_built.wait();
            match built {
                Ok(mut trainer) => (0..2).all(|_| trainer.step(&batch).unwrap().loss.is_finite()),
                Err(Error::Budget(_)) => false,
                Err(other) => panic!("{other}"),
            }
        };
        let trained =
            std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(train)).map(|one| one.join().unwrap()));
        assert_within(budget);
        let count = trained.into_iter().filter(|&trained| trained).count();
        assert!(if case == 1 { count == 3 } else { (1..3).contains(&count) }, "{count} trained");
        Ok(())
    });
}

#[test]
fn only_the_optimizer_that_saved_a_checkpoint_resumes_it() {
    alone(|| {
        use OptimizerKind::*;
        let batch = Batch::new([values(&[8, 8])?, labels(8)?]);
        let builder = |optimizer| {
            let mut p = Parameters::new();
            let head = classifier(&mut p, "head", 8)?;
            Ok::<_, Error>(
                Trainer::builder(Model::new(p, ["x", "y"], [head])?, batch.clone()).optimizer(optimizer),
            )
        };
        let plain = [Sgd, Adam, AdamW, RmsProp].map(Optimizer::new);
        let all = [&plain[..], &[Sgd, RmsProp].map(|kind| Optimizer::new(kind).momentum(0.9))].concat();
        for (saving, &saver) in all.iter().enumerate() {
            let run = tempfile::tempdir().unwrap();
            let mut trainer = builder(saver)?.build()?;
            trainer.step(&batch)?;
            trainer.save_checkpoint(run.path())?;
            for (resuming, resumer) in all.iter().enumerate() {
                match builder(resumer.learning_rate(0.5))?.resume(run.path()).build() {
                    Ok(_) => assert_eq!(saving, resuming),
                    Err(error) => {
                        assert!(saving != resuming && error.to_string().contains("optimizer"), "{error}")
                    }
                }
            }
        }
        Ok(())
    });
}
