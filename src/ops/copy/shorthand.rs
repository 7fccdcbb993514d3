//! The copies that every layer makes, as methods of the back end.

use candle_core::DType;

use super::{Blend, BlendAll, CopyInto, Stack, Zero};
use crate::backend::{Array, Backend};
use crate::{Error, Result};

impl Backend {
    /// An array of zeros.
    pub(crate) fn zeros(&self, dims: &[usize], dtype: DType) -> Result<Array> {
        let out = self.empty(dims, dtype)?;
        self.run(Zero { out: &out })?;
        Ok(out)
    }

    /// A new array with `x`'s values as `dtype`.
    pub(crate) fn copy(&self, x: &Array, dtype: DType) -> Result<Array> {
        let out = self.empty(x.dims(), dtype)?;
        self.run(CopyInto { from: x.matrix(), to: out.matrix(), accumulate: false })?;
        Ok(out)
    }

    /// `x` as `dtype`, copied only if it is another type.
    pub(crate) fn cast(&self, x: Array, dtype: DType) -> Result<Array> {
        if x.dtype() == dtype { Ok(x) } else { self.copy(&x, dtype) }
    }

    /// `to += from`, for arrays of one shape.
    pub(crate) fn add_into(&self, to: &Array, from: &Array) -> Result<()> {
        self.run(CopyInto { from: from.reshape(to.dims())?.matrix(), to: to.matrix(), accumulate: true })
    }

    /// `to = from`, for arrays of one shape.
    pub(crate) fn overwrite(&self, to: &Array, from: &Array) -> Result<()> {
        self.run(CopyInto { from: from.matrix(), to: to.matrix(), accumulate: false })
    }

    /// Makes each of `blends`, in order.
    pub(crate) fn blend(&self, blends: &[Blend]) -> Result<()> {
        self.run_on_each(blends, BlendAll)
    }

    /// Arrays of one type and width, one below the other, as a matrix.
    pub(crate) fn stack(&self, parts: &[Array]) -> Result<Array> {
        let first = parts.first().ok_or_else(|| Error::Model("nothing to concatenate".into()))?;
        let dims = [parts.iter().map(Array::height).sum(), first.width()];
        if parts.len() == 1 {
            return first.reshape(&dims);
        }
        let out = self.empty(&dims, first.dtype())?;
        self.run(Stack { parts, out: &out })?;
        Ok(out)
    }
}
