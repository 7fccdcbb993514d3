//! In Candle's own operations.

use super::{Gemm, SlabProduct};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, load, matrix, rows};
use crate::ops::quantise::portable::values;

impl PortableForm for Gemm<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { a, b, bias, out, accumulate } = *self;
        let mut product = matrix(a)?.matmul(&matrix(b)?)?;
        if let Some(bias) = bias {
            product = product.broadcast_add(&load(bias)?)?;
        }
        if accumulate { add(out, &product) } else { out.store(&product) }
    }
}

impl PortableForm for SlabProduct<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { a, slab, transposed, bias, out, accumulate } = *self;
        let weight = if transposed { values(slab)?.t()?.contiguous()? } else { values(slab)? };
        let mut product = matrix(a)?.matmul(&weight)?;
        if let Some(bias) = bias {
            product = product.broadcast_add(&load(bias)?)?;
        }
        if accumulate {
            product = (product + matrix(out)?)?;
        }
        let whole = rows(out.array)?;
        whole.slice_set(&product, 1, out.first_column)?;
        out.array.store(&whole)
    }
}
