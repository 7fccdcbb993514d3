//! In Candle's own operations.

use super::Gemm;
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{add, load, matrix};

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
