//! What no operation owns: arrays, the meter, and the CPU and CUDA machinery that kernels run on.
//!
//! Nothing here names an operation. Callers allocate every output and an operation declares its
//! workspace, so the same code, run on shapes alone, gives a step's exact bytes and its estimated time.

mod across;
mod array;
mod buffer;
mod call;
pub(crate) mod check;
pub(crate) mod cpu;
#[cfg_attr(
    not(any(feature = "cuda", all(test, unix))),
    allow(dead_code, reason = "a CPU build only plans for a GPU")
)]
pub(crate) mod cuda;
mod eviction;
mod executor;
mod kernels;
mod loops;
mod meter;
mod operands;
mod operation;
mod peers;
pub(crate) mod portable;
mod select;
mod storage;
pub(crate) mod total;
pub(crate) mod transfer;
mod upload;
mod window;
mod work;

pub(crate) use array::{Array, Listed, Matrix, Padding};
pub(crate) use executor::Backend;
pub(crate) use meter::Account;
pub(crate) use operands::Operands;
pub(crate) use operation::{Contract, Operation};
pub(crate) use window::Window;
pub(crate) use work::Work;
