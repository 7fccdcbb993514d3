//! What goes wrong in one process goes wrong in all, and leaves none waiting.

use std::rc::Rc;

use super::*;

/// The error that every one of three processes gets.
fn refusal<T>(work: impl Fn(&Processes) -> crate::Result<T> + Sync) -> String {
    on(3, |processes| work(processes).err().unwrap().to_string())
}

#[test]
fn a_setting_or_a_weight_that_differs_is_named_before_the_first_step() {
    let seeded =
        refusal(|processes| llama().0.seed(processes.rank() as u64 / 2).processes(processes).build());
    assert!(seeded.starts_with("process 2: the seed is 1 here, but 0 in process 0"), "{seeded}");

    let folder = tempfile::tempdir().unwrap();
    let file = |seed: usize| folder.path().join(format!("{seed}.safetensors"));
    (0..2)
        .for_each(|seed| regression().0.seed(seed as u64).build().unwrap().save_weights(file(seed)).unwrap());
    let loaded =
        refusal(|processes| regression().0.weights(file(processes.rank() % 2)).processes(processes).build());
    assert!(loaded.starts_with("process 1: the checksum of `always.weight`"), "{loaded}");
}

#[test]
fn different_whole_batches_are_refused() {
    let message = refusal(|processes| {
        let (builder, batches) = regression();
        let mut trainer = builder.processes(processes).build()?;
        trainer.step(&Batch::new([(&batches[0].tensors()[0] + processes.rank() as f64)?]))
    });
    assert!(message.contains("processes 0 and 1 were given different batches"), "{message}");
}

#[test]
fn rows_that_are_padded_to_different_lengths_are_refused_and_change_nothing() {
    let outcome = train_after(llama, 3, |trainer, processes| {
        let length = if processes.rank() == 2 { 4 } else { 3 };
        let ragged = language::batch([1, length]).dealt();
        let shapes = "[[1, 3], [1, 3]], and those of process 2 [[1, 4], [1, 4]]";
        assert_refused(trainer.step(&ragged), &[shapes]);
        assert_refused(trainer.evaluate(&ragged), &[shapes]);
    });
    assert_eq!(outcome, train(llama, 3, plain));
}

#[test]
fn a_model_that_cannot_be_sharded_is_refused() {
    let build = |processes: &Processes, says_where: bool| {
        let mut p = Parameters::new();
        let layer = Linear::new(&mut p, "layer", 4, 4)?;
        let block = Block::new("all", ["x"], [], move |cx, [x]| {
            // A term that is not of the rows would count once in each process.
            let constant = cx.zeros(&[1, 4])?;
            for input in [x, constant] {
                layer.forward(cx, input).and_then(|terms| cx.add_loss(terms))?;
            }
            Ok([])
        });
        let model = Model::new(p, ["x"], [block])?;
        let model = if says_where { model.rows_along(0) } else { model };
        Trainer::builder(model, regression().1.remove(0)).processes(processes).plan()
    };
    let refusal = |says_where| build(&Processes::imagined(2), says_where).unwrap_err().to_string();
    assert!(refusal(false).contains("Model::rows_along"));
    assert!(refusal(true).contains("a sum or a mean over the rows"));
}

#[test]
fn a_bad_id_in_one_process_fails_the_step_in_all_and_changes_nothing() {
    let outcome = train_after(llama, 3, |trainer, _| {
        let bad =
            Batch::new([[[1_u32], [1], [999]], [[1]; 3]].map(|ids| Tensor::new(&ids, &Device::Cpu).unwrap()));
        assert!(trainer.step(&bad).unwrap_err().to_string().contains("beyond the model's vocabulary"));
    });
    assert_eq!(outcome, train(llama, 3, plain));
}

/// In one process, a block runs out of memory once, while the others go on to batch norm's sums.
#[test]
fn all_plan_again_when_one_runs_out_of_memory() {
    let outcome = on(3, |processes| {
        let (mut builder, batches) = convolutions();
        let is_armed = Rc::new(std::cell::Cell::new(false));
        let trap = is_armed.clone();
        let block = &mut builder.settings.model.links[2].block;
        let forward = block.forward.clone();
        block.forward = Rc::new(move |cx, values| match trap.take() {
            true => Err(Error::OutOfMemory("no room".into())),
            false => forward(cx, values),
        });
        let mut trainer = plain(builder).processes(processes).build().unwrap();
        let before = trainer.plan().peak.overhead;
        is_armed.set(processes.rank() == 1);
        let outcome = Outcome::of(&mut trainer, &batches);
        assert_eq!(trainer.replans(), 1);
        (outcome, trainer.plan().peak.overhead - before)
    });
    assert_eq!(outcome.0, train(convolutions, 3, plain));
}

#[test]
fn one_process_can_predict_alone() {
    on(2, |processes| {
        let (builder, batches) = convolutions();
        let mut trainer = builder.processes(processes).build().unwrap();
        if processes.rank() == 1 {
            assert_eq!(trainer.predict(&batches[0], ["x"]).unwrap()[0].dims(), [5, 3, 3, 8]);
        }
        trainer.step(&batches[0]).unwrap().loss
    });
}
