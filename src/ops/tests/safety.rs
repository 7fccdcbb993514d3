//! What safe code can do to a kernel's arguments, and what comes of it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Tensor};

use super::{array, tuned_backends};
use crate::Result;
use crate::backend::cpu::{CpuForm, Machine};
use crate::backend::cuda::{CudaForm, Queue};
use crate::backend::portable::PortableForm;
use crate::backend::{Array, Backend, Contract, Operands, Work};
use crate::ops::activation::{Activate, Function};
use crate::ops::column_sum::ColumnSum;
use crate::ops::matmul::Gemm;
use crate::ops::update::{Rule, Slot, Update};
use crate::testing::{assert_refused, cpu};

/// Gives a tensor another storage.
struct Replace(CpuStorage);

impl InplaceOp1 for Replace {
    fn name(&self) -> &'static str {
        "replace"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        *storage = self.0.clone();
        Ok(())
    }
}

fn relu(backend: &Backend, x: &Array, y: &Array) -> Result<()> {
    backend.run(Activate { function: Function::Relu, x, y })
}

#[test]
fn a_storage_that_has_moved_is_read_and_written_where_it_now_is() -> Result<()> {
    for backend in tuned_backends() {
        let weight = backend.variable(&[2])?;
        let shared = weight.tensor()?;
        shared.inplace_op1(&Replace(CpuStorage::F32(vec![-1.0, 2.0])))?;
        relu(&backend, &weight, &weight)?;
        assert_eq!(shared.to_vec1::<f32>()?, [0.0, 2.0]);
    }
    Ok(())
}

#[test]
fn a_storage_of_another_size_or_type_is_refused() -> Result<()> {
    for backend in tuned_backends() {
        for other in [CpuStorage::F32(vec![1.0]), CpuStorage::F32(vec![1.0; 3]), CpuStorage::U8(vec![1; 2])] {
            let tensor = Tensor::new(&[1f32, 2.0], &Device::Cpu)?;
            let x = backend.adopt(&tensor)?;
            let own = backend.zeros(&[2], DType::F32)?;
            tensor.inplace_op1(&Replace(other))?;
            assert_refused(relu(&backend, &x, &own), &["was replaced"]);
            assert_refused(relu(&backend, &own, &x), &["was replaced"]);
            assert_refused(x.read::<f32>(), &["was replaced"]);
            // The refused calls let go of what they held.
            relu(&backend, &own, &own)?;
        }
        let short = Tensor::new(&[1f32, 2.0], &Device::Cpu)?;
        short.inplace_op1(&Replace(CpuStorage::F32(Vec::new())))?;
        assert_refused(backend.adopt(&short), &["was replaced"]);
    }
    Ok(())
}

#[test]
fn one_storage_may_be_both_an_input_and_an_output() -> Result<()> {
    for backend in tuned_backends() {
        let tensor = Tensor::new(&[-1f32, 2.0, 3.0, 4.0], &Device::Cpu)?;
        let x = backend.adopt(&tensor.narrow(0, 0, 2)?)?;
        relu(&backend, &x, &backend.adopt(&tensor.narrow(0, 2, 2)?)?)?;
        assert_eq!(tensor.to_vec1::<f32>()?, [-1.0, 2.0, 0.0, 2.0]);
        assert_refused(relu(&backend, &x, &backend.adopt(&tensor.narrow(0, 1, 2)?)?), &["share memory"]);
    }
    Ok(())
}

#[test]
fn another_thread_never_sees_half_an_update_and_never_blocks_one() -> Result<()> {
    let backend = cpu();
    let len = 1 << 17;
    let weights = [backend.variable(&[len])?, backend.variable(&[len])?];
    let shared = [weights[0].tensor()?, weights[1].tensor()?];
    let gradient = &array(&backend, &[len], DType::F32, &vec![1.0; len]);
    let slots = weights.each_ref().map(|weight| Slot { weight, gradient, first: None, second: None });
    let rule = Rule { scale: 1.0, rate: 1.0, ..Rule::NO_CHANGE };
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            // In both orders, each of which holds one weight's lock while it waits for the other's.
            for (a, b) in [(0, 1), (1, 0)].into_iter().cycle().take_while(|_| !done.load(Relaxed)) {
                let sums = (&shared[a] + &shared[b]).unwrap().to_vec1::<f32>().unwrap();
                assert!(sums.iter().all(|&sum| sum == sums[0]));
                shared[a].inplace_op1(&Replace(CpuStorage::F32(vec![0.0; len]))).unwrap();
            }
        });
        let outcome = (0..500).try_for_each(|_| backend.run_on_each(&slots, |slots| Update { rule, slots }));
        done.store(true, Relaxed);
        reader.join().unwrap();
        outcome
    })
}

#[test]
fn operands_that_disagree_or_overlap_never_reach_a_kernel() -> Result<()> {
    for backend in tuned_backends() {
        let square = &backend.zeros(&[2, 2], DType::F32)?;
        let short = &backend.zeros(&[1], DType::F32)?;
        let sum = backend.run(ColumnSum { x: square, out: short });
        assert_refused(sum, &["ColumnSum cannot take f32 [2, 2], f32 [1]"]);
        assert_refused(relu(&backend, square, &backend.zeros(&[2, 2], DType::F16)?), &["disagree"]);
        let product = |a, out| Gemm { a, b: square.matrix(), bias: None, out, accumulate: false };
        let other = &backend.empty_like(square)?;
        assert_refused(backend.run(product(square.matrix().columns(1..3), other)), &["disagree"]);
        assert_refused(backend.run(product(square.matrix(), square)), &["share memory"]);
    }
    Ok(())
}

#[test]
fn an_array_of_another_back_end_is_refused() -> Result<()> {
    let backend = cpu();
    let sizer = backend.sizer();
    let sized = sizer.zeros(&[2], DType::F32)?;
    assert_refused(backend.copy(&sized, DType::F32), &["earlier pass"]);
    assert_refused(backend.sizer().copy(&sized, DType::F32), &["earlier pass"]);
    Ok(())
}

/// Reads an array that its contract leaves out.
struct Forgetful<'a>(&'a Array);

impl Contract for Forgetful<'_> {
    fn declare<'a>(&'a self, _: &mut Operands<'a>) -> Work {
        Work::default()
    }
}

impl PortableForm for Forgetful<'_> {
    fn run_portable(&self) -> Result<()> {
        Ok(())
    }
}

impl CpuForm for Forgetful<'_> {
    fn run_cpu(&self, cpu: Machine, _: &mut [f32]) {
        cpu.view(self.0);
    }
}

// SAFETY: it launches nothing.
unsafe impl CudaForm for Forgetful<'_> {
    fn run_cuda(&self, _: Queue) -> Result<()> {
        Ok(())
    }
}

#[test]
#[should_panic(expected = "only the arrays that its contract lists")]
fn a_kernel_cannot_reach_an_array_that_its_contract_leaves_out() {
    let backend = cpu();
    backend.run(Forgetful(&backend.zeros(&[2], DType::F32).unwrap())).unwrap();
}
