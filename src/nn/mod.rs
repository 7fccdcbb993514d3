//! `candle_nn`, with twins in place of the parts that Candle gets wrong or cannot repeat.
//!
//! A twin has the signature and the result of Candle's own, so only a `use` line changes. All other
//! names here are `candle_nn`'s.
//!
//! ```
//! # use candle_core::{DType, Device, Tensor};
//! use ckpt_train::nn::{Dropout, Module, VarBuilder, layer_norm};   // was: use candle_nn::{..};
//!
//! let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
//! let x = Tensor::ones((2, 8), DType::F32, &Device::Cpu)?;
//! let normed = layer_norm(8, 1e-5, vb)?.forward(&x)?;
//! let y = Dropout::new(0.1).forward(&normed, true)?;
//! # assert_eq!(y.dims(), [2, 8]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! | Twin | Candle's own |
//! |---|---|
//! | [`Dropout`], [`ops::dropout`] | Cannot be seeded, so its block cannot be recomputed |
//! | [`LayerNorm`], [`RmsNorm`], [`ops::layer_norm`], [`ops::rms_norm`] | Passes no gradient back |
//! | [`ops::softmax_last_dim`], the functions of [`rotary_emb`] | Passes no gradient back |
//! | [`max_pool2d`], [`avg_pool2d`] and their `_with_stride` forms | Has a wrong gradient, or none |
//! | [`Conv1d`], [`conv1d`], [`conv1d_no_bias`] | Gives its weight a wrong gradient |

mod attach;
pub mod conv;
mod dropout;
pub mod layer_norm;
mod normalise;
mod pool;
pub mod rotary_emb;
mod softmax;
#[cfg(test)]
mod tests;

pub use candle_nn::*;

pub use self::conv::{Conv1d, conv1d, conv1d_no_bias};
pub use self::dropout::Dropout;
pub(crate) use self::dropout::Masks;
pub use self::layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use self::pool::{avg_pool2d, avg_pool2d_with_stride, max_pool2d, max_pool2d_with_stride};

/// `candle_nn::ops`, with twins of its dropout, norms and fused softmax.
pub mod ops {
    pub use candle_nn::ops::*;

    pub use super::dropout::{Dropout, dropout};
    pub use super::normalise::{layer_norm, rms_norm};
    pub use super::softmax::softmax_last_dim;
}
