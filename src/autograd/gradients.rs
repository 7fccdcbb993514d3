//! A step's finished gradients: whole, or for a large table, just the rows that were looked up.

use std::ops::Range;

use candle_core::DType;

use super::lookup::{Gradient, Lookup};
use super::{Parameter, Store};
use crate::Result;
use crate::ops::copy::Zero;
use crate::ops::update::SumSquares;
use crate::ops::{Account, Array, Backend};

/// The gradient of a parameter, or of some of its rows.
pub(crate) struct Piece {
    pub parameter: Parameter,
    rows: Option<Range<usize>>,
    pub gradient: Array,
}

impl Piece {
    /// The same rows of an array in the parameter's shape.
    pub(crate) fn of(&self, array: &Array) -> Result<Array> {
        self.rows.clone().map_or_else(|| Ok(array.clone()), |rows| array.narrow(rows))
    }
}

/// The gradients that backward reached.
#[derive(Default)]
pub(crate) struct Gradients {
    whole: Vec<Piece>,
    tables: Vec<(Parameter, Vec<Lookup>)>,
    /// Where tables are filled in. It is made beforehand, since an update must not stop half way.
    tile: Option<Array>,
}

impl Gradients {
    pub(crate) fn take(store: &Store, backend: &Backend) -> Result<Self> {
        let mut all = Self::default();
        for ((parameter, _), gradient) in store.parameters.iter().zip(store.replace_gradients()) {
            match gradient {
                Gradient::Unreached => {}
                Gradient::Whole(gradient) => all.whole.push(Piece { parameter, rows: None, gradient }),
                Gradient::Lookups(lookups) => all.tables.push((parameter, lookups)),
            }
        }
        if let Some(width) = all.tables.iter().map(|table| store.array(table.0).width()).max() {
            let tile = || backend.empty(&[backend.kernels().tile_elements().max(width)], DType::F32);
            all.tile = Some(backend.charging(Account::GRADIENTS, tile)?);
        }
        Ok(all)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.whole.is_empty() && self.tables.is_empty()
    }

    /// Shows `visit` every element once, the zeros of rows that nothing looked up included.
    pub(crate) fn visit(
        &self,
        store: &Store,
        backend: &Backend,
        visit: impl Fn(&[Piece]) -> Result<()>,
    ) -> Result<()> {
        visit(&self.whole)?;
        let Some(tile) = &self.tile else { return Ok(()) };
        for &(parameter, ref lookups) in &self.tables {
            let height = store.array(parameter).height();
            let width = store.array(parameter).width();
            let step = tile.len() / width;
            for first in (0..height).step_by(step) {
                let rows = first..height.min(first + step);
                let gradient = tile.narrow(0..rows.len() * width)?.reshape(&[rows.len(), width])?;
                backend.run(Zero { out: &gradient })?;
                lookups.iter().try_for_each(|lookup| lookup.scatter(backend, first, &gradient))?;
                visit(&[Piece { parameter, rows: Some(rows), gradient }])?;
            }
        }
        Ok(())
    }

    /// Adds the sum of the squares of `scale` times each element to `totals`.
    pub(crate) fn sum_squares(
        &self,
        store: &Store,
        backend: &Backend,
        scale: f32,
        totals: &Array,
    ) -> Result<()> {
        self.visit(store, backend, |pieces| {
            let arrays: Vec<Array> = pieces.iter().map(|piece| piece.gradient.clone()).collect();
            backend.run(SumSquares { arrays: &arrays, scale, totals })
        })
    }
}
