//! What the CPU kernels are made of: SIMD chosen at run time, loops on all cores, and the products' tiles.
//!
//! 16-bit data is widened a tile at a time, or multiplied in [`pairs`], and always summed in f32.
//! Sums are taken in an order that depends on the shapes, the instructions and the thread count alone,
//! so a run repeats bit for bit.

mod ahead;
mod amx;
mod costs;
pub(crate) mod dense;
pub(crate) mod elementwise;
pub(crate) mod gates;
pub(super) mod kernels;
pub(crate) mod level;
pub(super) mod machine;
pub(crate) mod math;
pub(crate) mod micro;
mod operand;
pub(crate) mod packed;
pub(crate) mod pairs;
mod simd;
pub(crate) mod sums;
pub(crate) mod thin;
pub(crate) mod tile;
mod view;

pub(crate) use ahead::Region;
pub(crate) use level::{Level, vectorised};
pub(crate) use machine::{Machine, cut};
pub(crate) use simd::vector::Plain;
pub(crate) use simd::{Element, Held, Lanes, Register, held, in_registers, transpose};
pub(crate) use view::{ArrayView, CHUNK, as_doubles, as_indices, chunks};

pub(crate) use super::operation::CpuForm;
