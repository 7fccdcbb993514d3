//! Layers that keep little for their backward, with PyTorch's parameter names, shapes and initial values.
//!
//! A layer is declared once, on a model's [`Parameters`](crate::Parameters), and is a cheap handle:
//! copy it into as many blocks as share its weights. Images are channels-last, `[N,H,W,C]`, and
//! sequences time-major, `[T,B,..]`, except in multi-head attention, where they are `[B,T,..]`.
//! Ids and targets are u32.

mod attention;
pub mod custom;
mod embedding;
mod foreign;
mod general;
mod image;
mod learned;
mod linear;
mod loss;
mod norm;
mod recurrent;
mod residual;

pub use attention::{AdditiveAttention, Attention, CachedAttention, Rotary};
pub use embedding::Embedding;
pub use foreign::Foreign;
pub use image::{Conv2d, ImageStem};
pub use learned::Learned;
pub use linear::Linear;
pub use loss::CrossEntropy;
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::{Carry, GatedDeltaRule, GruCell, LstmCell};
pub use residual::Residual;

use std::ops::Range;

use candle_core::DType;

use crate::error::require;
use crate::{Result, Value};

/// Ranges of about `step` of `count` rows. There are never so many that sizing them would take long.
fn tiles(count: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let step = step.max(count.div_ceil(1024)).max(1);
    (0..count).step_by(step).map(move |start| start..count.min(start + step))
}

/// Checks that `ids` are u32, and have the shape `dims`.
fn check_ids(ids: &Value, dims: &[usize], what: &str) -> Result<()> {
    require!(
        ids.dtype() == DType::U32 && ids.dims() == dims,
        "{what} must be u32 of shape {dims:?}, not {ids:?}"
    );
    Ok(())
}
