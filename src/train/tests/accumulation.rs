//! The open loop over offloaded state, on the CPU and on the emulated GPU.

use super::*;
use crate::ParameterGroup;

fn bits(tensor: &Tensor) -> Vec<u32> {
    values(tensor).into_iter().map(f32::to_bits).collect()
}

/// Two steps of two batches each, and all that a user can see of them.
fn observed(trainer: &mut Trainer, batches: &[Batch]) -> Vec<Vec<u32>> {
    let mut seen = Vec::new();
    let trained: Vec<_> = trainer.parameters().into_iter().filter(|one| one.trained).collect();
    for _ in 0..2 {
        for batch in batches {
            trainer.backward(batch).unwrap();
            seen.push(bits(&trainer.predict(batch, ["x"]).unwrap()[0]));
        }
        seen.extend(trained.iter().map(|one| bits(&trainer.gradient(&one.name).unwrap().unwrap())));
        assert!(!trainer.update().unwrap().skipped);
    }
    let variables = candle_nn::VarMap::new();
    trainer.copy_to(&variables).unwrap();
    let variables: std::collections::BTreeMap<_, _> = variables.data().lock().unwrap().drain().collect();
    seen.extend(variables.values().map(|variable| bits(variable)));
    seen
}

fn check(backend: &dyn Fn() -> Backend, lora: Option<Lora>) {
    let sizes = Llama { vocab: 100, hidden: 64, intermediate: 70, layers: 1, ..language::llama() };
    let (builder, batches) = subject(sizes.model().unwrap(), [[2, 5], [1, 4]].map(language::batch).into());
    let folder = on_disk();
    let builder = if let Some(lora) = lora { builder.lora(lora) } else { builder };
    let builder = builder.accumulate(true).offload_dir(folder.path()).quiet(true);
    let builder = builder.group(ParameterGroup::containing(["mlp"]).learning_rate(0.1));
    let [mut offloading, mut resident] =
        [(); 2].map(|()| builder.clone().build_on(backend().with_slab_elements(4096)).unwrap());

    let least = offloading.plan().exact_minimum;
    plan_for(&mut offloading, least);
    let plan = offloading.plan();
    assert!(plan.fits() && plan.read_bytes().get() > 0, "{plan:?}");
    resident.guard.plan.schedule = resident_schedule(plan);
    let planned = (plan.peak.total() - plan.peak.overhead).get();
    assert!(observed(&mut offloading, &batches) == observed(&mut resident, &batches));

    take_peak(&offloading);
    for batch in [0, 1, 0] {
        offloading.backward(&batches[batch]).unwrap();
    }
    offloading.update().unwrap();
    let held = take_peak(&offloading);
    assert!(held <= planned + 4096, "{held} held and {planned} planned");
}

#[test]
fn offloading_changes_no_bit_of_accumulated_gradients_predictions_or_copies() {
    check(&cpu, None);
    check(&cpu, Some(Lora::new()));
}

#[test]
fn the_emulated_gpu_accumulates_with_its_state_on_the_host() {
    check(&Backend::emulated_cuda, None);
}

#[test]
fn each_batch_of_a_step_has_its_own_dropout_and_updates_the_statistics() {
    let (builder, batches) = tangle(1);
    let mut trainer = builder.accumulate(true).build().unwrap();
    let [first, second] = [(); 2].map(|()| trainer.backward(&batches[0]).unwrap().loss());
    assert_ne!(first, second);
    trainer.step(&batches[0]).unwrap();
    assert_eq!(trainer.steps(), 1);
    assert_eq!(trainer.tensor("norm.num_batches_tracked").unwrap().to_scalar::<i64>().unwrap(), 3);
}

#[test]
fn gradients_that_a_new_plan_may_have_moved_are_dropped_with_an_error() {
    let (builder, batches) = tangle(1);
    let mut trainer = builder.accumulate(true).build().unwrap();
    trainer.backward(&batches[0]).unwrap();
    trainer.guard.replans += 1;
    assert!(trainer.backward(&batches[0]).unwrap_err().to_string().contains("give those batches again"));
    assert!(trainer.update().is_err() && !trainer.step(&batches[0]).unwrap().skipped);
}
