//! How a tensor's elements are held.

use candle_core::DType;

use crate::ops::quantise::Code;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Float(DType),
    Quantised(Code),
}

/// A tensor as a matrix: its first dimension, and the rest multiplied.
pub(crate) fn rows_and_width(dims: &[usize]) -> [usize; 2] {
    let width = dims.iter().skip(1).fold(1_usize, |width, &dim| width.saturating_mul(dim));
    [dims.first().copied().unwrap_or(1), width]
}

impl Form {
    pub(crate) const F32: Self = Self::Float(DType::F32);

    pub(crate) fn code(self) -> Option<Code> {
        if let Self::Quantised(code) = self { Some(code) } else { None }
    }

    /// Of the array that holds the elements.
    pub(crate) fn dtype(self) -> DType {
        if let Self::Float(dtype) = self { dtype } else { DType::U8 }
    }

    /// Of the array that holds a tensor of `dims`.
    pub(crate) fn held_dims(self, dims: &[usize]) -> Vec<usize> {
        let [rows, width] = rows_and_width(dims);
        self.code().map_or_else(|| dims.to_vec(), |code| vec![rows, code.row_bytes(width)])
    }

    /// Of `width` elements, which are a whole row if they are quantised.
    pub(crate) fn row_bytes(self, width: usize) -> u64 {
        match self {
            Self::Float(dtype) => (width as u64).saturating_mul(dtype.size_in_bytes() as u64),
            Self::Quantised(code) => code.row_bytes(width) as u64,
        }
    }

    pub(crate) fn bytes(self, dims: &[usize]) -> u64 {
        let [rows, width] = rows_and_width(dims);
        self.row_bytes(width).saturating_mul(rows as u64)
    }

    /// `values`, which are whole rows of `width` if they are to be quantised, as bytes.
    pub(super) fn encode(self, values: &[f32], width: usize) -> Vec<u8> {
        use rayon::prelude::*;
        fn each<const N: usize>(values: &[f32], bytes: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
            values.iter().map(|&value| bytes(value)).collect::<Vec<_>>().into_flattened()
        }
        match self {
            Self::Float(DType::BF16) => each(values, |value| half::bf16::from_f32(value).to_ne_bytes()),
            Self::Float(DType::F16) => each(values, |value| half::f16::from_f32(value).to_ne_bytes()),
            Self::Float(_) => each(values, f32::to_ne_bytes),
            Self::Quantised(code) => {
                let mut bytes = vec![0; values.len() / width * code.row_bytes(width)];
                let rows = values.par_chunks(width).zip(bytes.par_chunks_mut(code.row_bytes(width)));
                rows.for_each(|(values, row)| code.encode_row(values, 0, row));
                bytes
            }
        }
    }

    /// The reverse of [`Self::encode`].
    pub(crate) fn decode(self, bytes: &[u8], width: usize) -> Vec<f32> {
        fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(value).collect()
        }
        match self {
            Self::Float(DType::BF16) => each(bytes, |bytes| half::bf16::from_ne_bytes(bytes).to_f32()),
            Self::Float(DType::F16) => each(bytes, |bytes| half::f16::from_ne_bytes(bytes).to_f32()),
            Self::Float(_) => each(bytes, f32::from_ne_bytes),
            Self::Quantised(code) => {
                let rows = bytes.chunks(code.row_bytes(width));
                let mut values = vec![0.0; rows.len() * width];
                rows.zip(values.chunks_mut(width)).for_each(|(row, values)| code.decode_row(row, 0, values));
                values
            }
        }
    }
}
