//! A copy of a parameter's gradient on the host, wherever and however it is held.

use super::lookup::{Gradient, Lookup};
use super::parameters::Parameter;
use super::placed::PIECE;
use super::store::Store;
use crate::Result;

impl Store {
    /// What the backwards so far have added up. `None` if none has reached it.
    pub(crate) fn read_gradient(&self, parameter: Parameter) -> Result<Option<Vec<f32>>> {
        let dims = &self.parameters[parameter].dims;
        match &self.gradients.borrow()[parameter.0] {
            Gradient::Unreached => Ok(None),
            Gradient::Away => {
                self.transfers.flush()?;
                self.away_gradient(parameter).map(|away| away.all_values()).transpose()
            }
            Gradient::Whole(whole) => {
                let mut values = Vec::with_capacity(whole.len());
                for piece in whole.pieces(PIECE) {
                    values.extend(piece?.1.read::<f32>()?);
                }
                Ok(Some(values))
            }
            Gradient::Lookups(lookups) => {
                let mut values = vec![0.0; dims.iter().product()];
                lookups.iter().try_for_each(|lookup| add_rows(&mut values, dims[1], lookup))?;
                Ok(Some(values))
            }
        }
    }
}

fn add_rows(table: &mut [f32], width: usize, lookup: &Lookup) -> Result<()> {
    let ids = lookup.ids.read::<u32>()?;
    for (id, terms) in ids.into_iter().zip(lookup.dy.read::<f32>()?.chunks(width)) {
        if let Some(row) = table.chunks_mut(width).nth(id as usize).filter(|_| Some(id) != lookup.padding) {
            row.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
    Ok(())
}
