//! Dividing and offloading state change no bit, and a checkpoint does not show how many processes wrote it.

use std::path::Path;

use super::*;

/// Plans again, as if the budget had needed the optimizer's state divided.
fn divide(trainer: &mut Trainer) {
    let planner = &mut trainer.guard.planner;
    planner.stays_divided = true;
    trainer.guard.plan = planner.adopt(planner.plan().unwrap()).unwrap();
    assert!(trainer.plan().optimizer_state_divided);
}

fn optimizer_file(checkpoint: &Path) -> Vec<u8> {
    std::fs::read(checkpoint.join("optimizer.safetensors")).unwrap()
}

#[test]
fn dividing_the_state_in_mid_run_changes_no_bit_and_no_checkpoint() {
    let [whole, divided] = [false, true].map(|divides| {
        let folder = tempfile::tempdir().unwrap();
        on(3, |processes| {
            let (mut trainer, batches) = start(llama, processes);
            assert!(!trainer.plan().optimizer_state_divided);
            trainer.step(&batches[0]).unwrap();
            let held = |trainer: &Trainer| trainer.backend().balance(crate::ops::Account::OPTIMIZER_STATE);
            let before = held(&trainer);
            if divides {
                divide(&mut trainer);
            }
            let outcome = Outcome::of(&mut trainer, &batches);
            assert!(held(&trainer) <= trainer.plan().peak.optimizer_state);
            // Two thirds of two moments, of the embedding and the three feed-forward matrices.
            let spared = if divides { 2 * 4 * (67 + 3 * 70) * 64 * 2 / 3 } else { 0 };
            assert!((before - held(&trainer)).get().abs_diff(spared) <= spared / 4);
            (outcome, optimizer_file(&trainer.save_checkpoint(folder.path()).unwrap()))
        })
    });
    assert!(whole == divided);
}

#[test]
fn the_planner_divides_the_state_only_once_the_budget_needs_it() {
    on(2, |processes| {
        let mut trainer = plain(llama().0).processes(processes).build().unwrap();
        let whole = trainer.plan().clone();
        plan_for(&mut trainer, whole.predicted_peak() + Bytes::new(4096));
        assert!(!trainer.plan().optimizer_state_divided);
        let least = trainer.plan().exact_minimum;
        plan_for(&mut trainer, least);
        assert!(trainer.plan().fits() && trainer.plan().optimizer_state_divided);
        assert!(trainer.plan().wire_bytes() > whole.wire_bytes());
    });
}

#[test]
fn a_checkpoint_resumes_on_any_number_of_processes() {
    for subject in [llama, recurrent] {
        let folder = tempfile::tempdir().unwrap();
        let unbroken = on(4, |processes| {
            let (mut trainer, batches) = start(subject, processes);
            trainer.step(&batches[0]).unwrap();
            trainer.save_checkpoint(folder.path()).unwrap();
            Outcome::of(&mut trainer, &batches)
        });
        let resumed = |processes: &Processes| {
            let (builder, batches) = subject();
            let mut trainer = plain(builder).resume(folder.path()).processes(processes).build().unwrap();
            Outcome::of(&mut trainer, &batches)
        };
        assert_eq!(on(4, resumed), unbroken);
        [1, 3].into_iter().for_each(|count| on(count, resumed).assert_near(&unbroken, 2e-5));
    }
}

#[test]
fn offloading_changes_no_bit() {
    let folder = on_disk();
    for state in [OptimizerState::F32, OptimizerState::Int8] {
        on(3, |processes| {
            let (builder, batches) = llama();
            let optimizer = builder.settings.optimizer.state(state);
            let builder = builder.optimizer(optimizer).offload_dir(folder.path()).processes(processes);
            let backend = || cpu().with_slab_elements(2048);
            let [mut offloading, mut resident] =
                [(); 2].map(|()| builder.clone().build_on(backend()).unwrap());
            let least = offloading.plan().exact_minimum;
            plan_for(&mut offloading, least);
            assert!(offloading.plan().offload.gradients.disk.get() > 0, "{:?}", offloading.plan().offload);
            let schedule = &mut resident.guard.plan.schedule;
            schedule.precisions.clone_from(&offloading.plan().schedule.precisions);
            schedule.micro_rows = offloading.plan().schedule.micro_rows;
            let outcome = Outcome::of(&mut offloading, &batches);
            assert!(outcome == Outcome::of(&mut resident, &batches));
            outcome
        });
    }
}

/// What NCCL is asked to do, on the arrays of the emulated GPU.
#[test]
#[cfg(unix)]
fn the_emulated_gpu_gives_the_result_of_one_process() {
    for (subject, divides) in [(convolutions as fn() -> Subject, false), (llama, true)] {
        let emulated = on(3, |processes| {
            let (builder, batches) = subject();
            let mut trainer = plain(builder).processes(processes).build_on(Backend::emulated_cuda()).unwrap();
            if divides {
                divide(&mut trainer);
            }
            Outcome::of(&mut trainer, &batches)
        });
        emulated.assert_near(&train(subject, 1, plain), 1e-4);
    }
}
