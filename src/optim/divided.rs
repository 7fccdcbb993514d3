//! The optimizer's state, divided among processes.
//!
//! Each holds the moments of a run of a parameter's rows, updates those rows of the weight, and sends them to the
//! others. All have the whole gradient and the update is element by element, so dividing changes no bit.

use std::ops::Range;

use crate::Result;
use crate::params::{Form, Piece, Store, rows_and_width};
use crate::processes::Share;

/// A smaller parameter's state is not worth the messages.
const LEAST_DIVIDED: usize = 4096;

/// Whether a moment of `dims` can be divided among `count` processes. A quantised one is rounded by whole slabs,
/// and so stays whole.
pub(super) fn is_divisible(dims: &[usize], form: Form, count: usize) -> bool {
    let [rows, width] = rows_and_width(dims);
    form == Form::F32 && count > 1 && rows >= count && rows.saturating_mul(width) >= LEAST_DIVIDED
}

/// The shape of one process's rows.
pub(super) fn own_dims(dims: &[usize], share: Share) -> Vec<usize> {
    [&[share.of(dims[0]).len()], &dims[1..]].concat()
}

/// Those of `piece`'s rows that `share` updates, if there are any.
fn rows_in(piece: &Piece, share: Share, store: &Store) -> Option<Range<usize>> {
    let own = share.of(store.parameters[piece.parameter].dims[0]);
    Some(own.start.max(piece.rows.start)..own.end.min(piece.rows.end)).filter(|rows| !rows.is_empty())
}

/// The part of `piece` that `share` updates.
pub(super) fn own_part(piece: &Piece, share: Share, store: &Store) -> Result<Option<Piece>> {
    let Some(rows) = rows_in(piece, share, store) else { return Ok(None) };
    let gradient = piece.gradient.narrow(rows.start - piece.rows.start..rows.end - piece.rows.start)?;
    Ok(Some(Piece { parameter: piece.parameter, rows, gradient }))
}

/// Gives every process the weights of `piece` as their owners have updated them. Unless that `is_kept`, an
/// offloaded weight is not written.
pub(super) fn spread(piece: &Piece, share: Share, store: &Store, is_kept: bool) -> Result<()> {
    let weight = store.weight(piece.parameter);
    let mut parts = Vec::new();
    let mut arrays = Vec::new();
    for owner in share.all() {
        let Some(rows) = rows_in(piece, owner, store) else { continue };
        arrays.push((owner.rank, weight.fetch(rows.clone())?.array));
        parts.push(rows);
    }
    store.backend().copy_across(&arrays)?;
    for (rows, (owner, array)) in parts.into_iter().zip(arrays) {
        if is_kept && owner != share.rank {
            weight.put_back(rows, array)?;
        }
    }
    Ok(())
}
