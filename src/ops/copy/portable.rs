//! In Candle's own operations.

use candle_core::{Device, Tensor};

use super::{Blend, BlendAll, CopyInto, Stack, Zero};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{load, matrix, rows, times};

impl PortableForm for Zero<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { out } = *self;
        out.store(&Tensor::zeros(out.len(), out.dtype(), &Device::Cpu)?)
    }
}

impl PortableForm for CopyInto<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { from, to, accumulate } = *self;
        let values = if accumulate { (matrix(from)? + matrix(to)?)? } else { matrix(from)? };
        let whole = rows(to.array)?;
        whole.slice_set(&values.force_contiguous()?, 1, to.first_column)?;
        to.array.store(&whole)
    }
}

impl PortableForm for BlendAll<'_> {
    fn run_portable(&self) -> Result<()> {
        for &Blend { from, to, keep, gain } in self.0 {
            to.store(&(times(&load(to)?, keep)? + times(&load(from)?, gain)?)?)?;
        }
        Ok(())
    }
}

impl PortableForm for Stack<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { parts, out } = *self;
        let flat = parts.iter().filter(|part| !part.is_empty()).map(|part| Ok(load(part)?.flatten_all()?));
        out.store(&Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)?)
    }
}
