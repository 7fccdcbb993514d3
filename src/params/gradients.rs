//! A step's finished gradients: whole, or for a large table, just the rows that were looked up.

use std::ops::Range;

use candle_core::DType;

use super::form::rows_and_width;
use super::lookup::{Gradient, Lookup};
use super::parameters::Parameter;
use super::placed::row_ranges;
use super::store::Store;
use crate::ops::copy::Zero;
use crate::ops::update::SumSquares;
use crate::ops::{Account, Array};
use crate::{Error, Result};

/// The gradient of some rows of a parameter.
#[derive(Clone)]
pub(crate) struct Piece {
    pub parameter: Parameter,
    pub rows: Range<usize>,
    pub gradient: Array,
}

/// The gradients that backward reached.
#[derive(Default)]
pub(crate) struct Gradients {
    /// With no array, it is offloaded.
    whole: Vec<(Parameter, Option<Array>)>,
    tables: Vec<(Parameter, Vec<Lookup>)>,
    /// Where tables are filled in. It is made beforehand, since an update must not stop half way.
    tile: Option<Array>,
}

impl Gradients {
    pub(crate) fn take(store: &Store) -> Result<Self> {
        let backend = store.backend();
        let mut all = Self::default();
        for ((parameter, _), gradient) in store.parameters.iter().zip(store.replace_gradients()) {
            match gradient {
                Gradient::Unreached => {}
                Gradient::Whole(gradient) => all.whole.push((parameter, Some(gradient))),
                Gradient::Away => all.whole.push((parameter, None)),
                Gradient::Lookups(lookups) => all.tables.push((parameter, lookups)),
            }
        }
        if let Some(width) = all.tables.iter().map(|table| store.parameters[table.0].dims[1]).max() {
            let elements = backend.tile_elements().min(backend.slab_elements());
            let tile = || backend.empty(&[elements.max(width)], DType::F32);
            all.tile = Some(backend.charging(Account::GRADIENTS, tile)?);
        }
        store.transfers.flush().map(|()| all)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.whole.is_empty() && self.tables.is_empty()
    }

    /// Shows `visit` every element once, the zeros of rows that nothing looked up included. It gets at most about
    /// `most` elements at a time, in the same pieces wherever they live.
    pub(crate) fn visit(
        &self,
        store: &Store,
        most: usize,
        visit: impl Fn(&[Piece]) -> Result<()>,
    ) -> Result<()> {
        let mut group = Vec::new();
        let mut elements = 0_usize;
        for &(parameter, ref whole) in &self.whole {
            let dims = &store.parameters[parameter].dims;
            for rows in row_ranges(dims, most) {
                let more = rows.len().saturating_mul(rows_and_width(dims)[1]);
                if elements.saturating_add(more) > most {
                    visit(&std::mem::take(&mut group))?;
                    elements = 0;
                }
                elements = elements.saturating_add(more);
                let gradient = match (whole, store.away_gradient(parameter)) {
                    (Some(whole), _) if dims.is_empty() => whole.clone(),
                    (Some(whole), _) => whole.narrow(rows.clone())?,
                    (None, Some(away)) => away.fetch(rows.clone())?.array,
                    (None, None) => return Err(Error::Model("a gradient was moved during its step".into())),
                };
                group.push(Piece { parameter, rows, gradient });
            }
        }
        visit(&std::mem::take(&mut group))?;
        self.visit_tables(store, visit)
    }

    fn visit_tables(&self, store: &Store, visit: impl Fn(&[Piece]) -> Result<()>) -> Result<()> {
        let backend = store.backend();
        let Some(tile) = &self.tile else { return Ok(()) };
        for &(parameter, ref lookups) in &self.tables {
            let [height, width] = rows_and_width(&store.parameters[parameter].dims);
            let step = tile.len() / width;
            for first in (0..height).step_by(step) {
                let rows = first..height.min(first + step);
                let gradient = tile.narrow(0..rows.len() * width)?.reshape(&[rows.len(), width])?;
                backend.run(Zero { out: &gradient })?;
                lookups.iter().try_for_each(|lookup| lookup.scatter(backend, first, &gradient))?;
                visit(&[Piece { parameter, rows, gradient }])?;
            }
        }
        Ok(())
    }

    /// Adds the sum of the squares of `scale` times each element to `totals`.
    pub(crate) fn sum_squares(&self, store: &Store, scale: f32, totals: &Array) -> Result<()> {
        self.visit(store, store.backend().slab_elements(), |pieces| {
            let arrays: Vec<Array> = pieces.iter().map(|piece| piece.gradient.clone()).collect();
            store.backend().run(SumSquares { arrays: &arrays, scale, totals })
        })
    }
}
