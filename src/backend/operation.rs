//! What an operation is: a struct of arguments with a contract and three forms.
//!
//! Images are channels-last, `[N,H,W,C]`, and sequences time-major. *Activations* are f32, bf16 or
//! f16, all of one type within a call unless it says otherwise; arithmetic is f32 whatever they are.
//! Parameters and their gradients are f32 in PyTorch's layout, and ids are u32. Given the same
//! arguments, a form gives the same bits.

use super::cpu::Machine;
use super::cuda::{Hardware, Queue};
use super::operands::Operands;
use super::work::Work;
use crate::Result;

/// Anything that has all four parts.
pub(crate) trait Operation: Contract + PortableForm + CpuForm + CudaForm {}

impl<T: Contract + PortableForm + CpuForm + CudaForm> Operation for T {}

/// What holds of an operation whichever form runs it. None of this may look at elements.
pub(crate) trait Contract {
    /// Lists every array that it touches, with the type and size that it must have, and gives its work.
    ///
    /// A form runs only if all of that holds, and cannot reach an array that is not listed. This must not panic
    /// on arguments that disagree.
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work;

    /// For messages.
    fn name(&self) -> &'static str {
        let path = std::any::type_name::<Self>();
        path.trim_end_matches("<'_>").rsplit("::").next().unwrap_or(path)
    }
}

/// The operation as Candle's own tensor operations, in f32: the reference for the other forms.
///
/// It is written to be plainly right. Its temporaries are not counted, so no budget rests on it.
pub(crate) trait PortableForm {
    fn run_portable(&self) -> Result<()>;
}

/// The operation on the CPU. It allocates nothing that the budget would count.
pub(crate) trait CpuForm {
    /// The f32 elements of scratch that it needs. They never fall as a size grows.
    fn cpu_workspace(&self, _cpu: Machine) -> usize {
        0
    }

    /// What the cost table should charge for, given the contract's `work`.
    fn cpu_work(&self, work: Work) -> Work {
        work
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]);
}

/// The operation on a GPU.
///
/// # Safety
/// Only the emulator checks a kernel's accesses. For any arguments that pass [`Contract::declare`],
/// what [`Self::run_cuda`] launches must stay inside the operands and the workspace, write only to the
/// outputs and the workspace, and keep no span for a later call.
pub(crate) unsafe trait CudaForm {
    /// The bytes of scratch that it needs. They never fall as a size grows.
    fn cuda_workspace(&self, _hardware: Hardware) -> usize {
        0
    }

    /// What the cost table should charge for, given the contract's `work`.
    fn cuda_work(&self, work: Work, _hardware: Hardware) -> Work {
        work
    }

    fn run_cuda(&self, queue: Queue) -> Result<()>;
}
