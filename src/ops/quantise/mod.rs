//! Matrices in 8 or 4 bits an element: frozen weights, and the optimizer's state.

pub(super) mod check;
mod code;
pub(super) mod cpu;
mod cuda;

use candle_core::DType;

pub(crate) use self::code::{BLOCK, Code};
use crate::Result;
use crate::backend::{Array, Backend, Contract, Operands, Work};

/// Some rows of a matrix, as they are held.
#[derive(Clone)]
pub(crate) struct Slab {
    /// `[rows, width]` floats, or with a code, `[rows, bytes of a row]`.
    pub array: Array,
    pub code: Option<Code>,
    pub width: usize,
}

impl Slab {
    pub(crate) fn dense(array: Array) -> Self {
        Self { width: array.width(), array, code: None }
    }

    /// Lists it as an input.
    pub(super) fn declare<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { array, code, width } = self;
        let dtype = if code.is_some() { DType::U8 } else { list.activation_type(array) };
        list.require(array.width() == code.map_or(*width, |code| code.row_bytes(*width)));
        list.reads(array, dtype, array.len());
    }
}

/// Quantises the f32 matrix `from` into the bytes `to`. `noise` decides how moments are rounded.
pub(crate) struct Encode<'a> {
    pub code: Code,
    pub noise: u32,
    pub from: &'a Array,
    pub to: &'a Array,
}

impl Contract for Encode<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { code, from, to, .. } = *self;
        list.void_if(from.is_empty());
        list.reads(from, DType::F32, from.len());
        list.writes(to, DType::U8, from.height().saturating_mul(code.row_bytes(from.width())));
        Work::over([from, to]).functions(2 * from.len())
    }
}

/// Fills the matrix `to`, of any float type, from the bytes `from`.
pub(crate) struct Decode<'a> {
    pub code: Code,
    pub from: &'a Array,
    pub to: &'a Array,
}

impl Contract for Decode<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let Self { code, from, to } = *self;
        list.void_if(to.is_empty());
        let dtype = list.activation_type(to);
        list.reads(from, DType::U8, to.height().saturating_mul(code.row_bytes(to.width())));
        list.writes(to, dtype, to.len());
        Work::over([from, to])
    }
}

impl Backend {
    /// A quantised copy of an f32 matrix.
    pub(super) fn encode(&self, from: &Array, code: Code, noise: u32) -> Result<Slab> {
        let array = self.empty(&[from.height(), code.row_bytes(from.width())], DType::U8)?;
        self.run(Encode { code, noise, from, to: &array })?;
        Ok(Slab { array, code: Some(code), width: from.width() })
    }

    /// `slab`'s values as `dtype`, copied only if they are held otherwise.
    pub(crate) fn decode(&self, slab: Slab, dtype: DType) -> Result<Array> {
        let Some(code) = slab.code else { return self.cast(slab.array, dtype) };
        let to = self.empty(&[slab.array.height(), slab.width], dtype)?;
        self.run(Decode { code, from: &slab.array, to: &to })?;
        Ok(to)
    }
}
