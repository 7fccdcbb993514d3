//! One moment of one parameter.

use std::cell::OnceCell;

use super::divided::own_dims;
use crate::Result;
use crate::ops::transfer::Place;
use crate::params::{Form, Item, Placed, Store, rows_and_width};
use crate::processes::Share;

/// It starts as zeros, and may come to hold only one process's rows.
pub(super) struct Moment {
    first: Placed,
    /// In place of the first, if that was whole when a later plan divided it.
    later: OnceCell<Placed>,
    share: OnceCell<Share>,
}

impl Moment {
    /// With a `share`, it has only those rows from the start.
    pub(super) fn new(store: &Store, item: Item, form: Form, share: Option<Share>) -> Result<Self> {
        let whole = &store.parameters[item.0].dims;
        let dims = share.map_or_else(|| whole.clone(), |share| own_dims(whole, share));
        let first = Placed::new(&store.transfers, item, &dims, form, store.place_of(item))?;
        Ok(Self { first, later: OnceCell::new(), share: share.map(OnceCell::from).unwrap_or_default() })
    }

    pub(super) fn placed(&self) -> &Placed {
        self.later.get().unwrap_or(&self.first)
    }

    /// `None` if it is whole.
    pub(super) fn share(&self) -> Option<Share> {
        self.share.get().copied()
    }

    /// Keeps only the rows of `share`, in `place`, unless that has been done.
    pub(super) fn divide(&self, store: &Store, item: Item, share: Share, place: Place) -> Result<()> {
        if self.share().is_some() {
            return Ok(());
        }
        let whole = &self.first;
        let [rows, width] = rows_and_width(whole.dims());
        let start = share.of(rows).start * width;
        let own = Placed::new(&store.transfers, item, &own_dims(whole.dims(), share), Form::F32, place)?;
        for piece in own.pieces() {
            own.set_bytes(piece.start, &whole.bytes(start + piece.start..start + piece.end)?)?;
        }
        whole.release()?;
        self.later.get_or_init(|| own);
        self.share.get_or_init(|| share);
        Ok(())
    }
}
