//! A tensor that lasts from step to step, in any form and any place.
//!
//! A step reaches it a slab at a time: some whole rows, the same wherever it lives. Loading and saving reach it
//! a piece at a time, so that no second copy exists.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;

use super::form::{Form, rows_and_width};
use super::placement::{Holding, Item};
use crate::ops::quantise::Slab;
use crate::ops::transfer::{Extent, OffloadFile, Place, Region, Transfers};
use crate::ops::{Array, Backend};
use crate::{Error, Result};

/// Elements that go between the host and a tensor at a time.
pub(crate) const PIECE: usize = 64 << 10;

/// Ranges of rows, of at most `elements` unless one row has more.
pub(super) fn row_ranges(
    dims: &[usize],
    elements: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
    let [rows, width] = rows_and_width(dims);
    let most = if rows.saturating_mul(width) <= elements { rows } else { elements / width };
    // Products like whole panels. There are never so many slabs that sizing them would take long.
    let step = if (64..rows).contains(&most) { most / 64 * 64 } else { most }.max(rows.div_ceil(1024));
    (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
}

#[derive(Clone)]
enum Home {
    Device(Array),
    Away(Rc<Region>),
}

pub(crate) struct Placed {
    transfers: Rc<Transfers>,
    item: Item,
    dims: Vec<usize>,
    form: Cell<Form>,
    home: RefCell<Home>,
    /// Its bytes in the file that it came from, if they can be used as they are.
    source: RefCell<Option<Rc<Region>>>,
}

impl Placed {
    /// Zeros, except for a weight that is not f32 or lives in its file, which must be loaded.
    pub(crate) fn new(
        transfers: &Rc<Transfers>,
        item: Item,
        dims: &[usize],
        form: Form,
        place: Place,
    ) -> Result<Self> {
        Ok(Self {
            home: RefCell::new(allocate(transfers, item, dims, form, place)?),
            transfers: transfers.clone(),
            item,
            dims: dims.to_vec(),
            form: Cell::new(form),
            source: RefCell::default(),
        })
    }

    pub(crate) fn dims(&self) -> &[usize] {
        &self.dims
    }

    pub(crate) fn form(&self) -> Form {
        self.form.get()
    }

    fn width(&self) -> usize {
        rows_and_width(&self.dims)[1]
    }

    fn backend(&self) -> &Backend {
        &self.transfers.backend
    }

    pub(crate) fn place(&self) -> Place {
        match &*self.home.borrow() {
            Home::Device(_) => Place::Device,
            Home::Away(region) => region.place,
        }
    }

    /// Its own memory, if that is an f32 array.
    pub(crate) fn plain(&self) -> Option<Array> {
        match &*self.home.borrow() {
            Home::Device(array) if self.form() == Form::F32 => Some(array.clone()),
            _ => None,
        }
    }

    pub(crate) fn slabs(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        row_ranges(&self.dims, self.backend().slab_elements_for(self.width()))
    }

    /// Of the array that holds these `rows`.
    pub(super) fn slab_dims(&self, rows: &Range<usize>) -> Vec<usize> {
        let mut dims = self.form().held_dims(&self.dims);
        dims.iter_mut().take(1).for_each(|first| *first = rows.len());
        dims
    }

    fn extent(&self, region: &Rc<Region>, rows: &Range<usize>) -> Extent {
        let dtype = self.form().dtype();
        let row_bytes = self.form().row_bytes(self.width());
        let len = (row_bytes as usize / dtype.size_in_bytes()).saturating_mul(rows.len());
        Extent { region: region.clone(), start: row_bytes.saturating_mul(rows.start as u64), len, dtype }
    }

    /// These rows as they are held: a view, or a copy that has just been read.
    pub(crate) fn fetch(&self, rows: Range<usize>) -> Result<Slab> {
        let array = match &*self.home.borrow() {
            Home::Device(array) if self.dims.is_empty() => array.clone(),
            Home::Device(array) => array.narrow(rows)?,
            Home::Away(region) => {
                self.transfers.read(&self.extent(region, &rows))?.reshape(&self.slab_dims(&rows))?
            }
        };
        Ok(match self.form().code() {
            None => Slab::dense(array),
            code => Slab { array, code, width: self.width() },
        })
    }

    /// Keeps the changes to an array from [`Self::fetch`].
    pub(crate) fn put_back(&self, rows: Range<usize>, array: Array) -> Result<()> {
        match &*self.home.borrow() {
            Home::Device(_) => Ok(()),
            Home::Away(region) => self.transfers.write(&self.extent(region, &rows), array),
        }
    }

    /// Fills the f32 array `whole`.
    pub(super) fn copy_into(&self, whole: &Array) -> Result<()> {
        self.slabs().try_for_each(|rows| {
            let to = whole.narrow(rows.clone())?;
            let slab = self.fetch(rows)?;
            let from =
                if slab.code.is_some() { self.backend().decode(slab, DType::F32)? } else { slab.array };
            self.backend().overwrite(&to, &from.reshape(to.dims())?)
        })
    }

    /// Ranges of elements, which are whole rows if it is quantised.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let [rows, width] = rows_and_width(&self.dims);
        let step = if self.form().code().is_some() { (PIECE / width).max(1) * width } else { PIECE };
        (0..rows * width).step_by(step).map(move |start| start..(rows * width).min(start + step))
    }

    /// Where the element with this `index` starts, if that is the first of a piece.
    fn byte_offset(&self, index: usize) -> usize {
        match self.form() {
            Form::Float(dtype) => index * dtype.size_in_bytes(),
            Form::Quantised(code) => index / self.width() * code.row_bytes(self.width()),
        }
    }

    /// A piece as it is held, in the host's byte order.
    pub(crate) fn bytes(&self, piece: Range<usize>) -> Result<Vec<u8>> {
        let start = self.byte_offset(piece.start);
        let mut bytes = vec![0; self.byte_offset(piece.end) - start];
        match &*self.home.borrow() {
            Home::Device(array) => self.backend().download(&part(array, start, bytes.len())?, &mut bytes)?,
            Home::Away(region) => self.transfers.load(region, start as u64, &mut bytes)?,
        }
        Ok(bytes)
    }

    /// Overwrites the piece that starts with the element `first`.
    pub(crate) fn set_bytes(&self, first: usize, bytes: &[u8]) -> Result<()> {
        let start = self.byte_offset(first);
        match &*self.home.borrow() {
            Home::Device(array) => self.backend().upload(&part(array, start, bytes.len())?, bytes),
            Home::Away(region) => self.transfers.store(region, start as u64, bytes),
        }
    }

    pub(crate) fn values(&self, piece: Range<usize>) -> Result<Vec<f32>> {
        Ok(self.form().decode(&self.bytes(piece)?, self.width()))
    }

    /// All of them, on the host.
    pub(crate) fn all_values(&self) -> Result<Vec<f32>> {
        let mut all = Vec::with_capacity(self.dims.iter().product());
        self.pieces().try_for_each(|piece| self.values(piece).map(|values| all.extend(values)))?;
        Ok(all)
    }

    /// As [`Self::set_bytes`].
    pub(crate) fn set_values(&self, first: usize, values: &[f32]) -> Result<()> {
        self.set_bytes(first, &self.form().encode(values, self.width()))
    }

    /// Says that it lies in `file` from `offset` on, in `form`.
    pub(crate) fn attach(&self, file: Arc<OffloadFile>, offset: u64, form: Form) {
        let region = Transfers::in_file(file, offset, self.item.owner(), form.bytes(&self.dims));
        if self.place() == Place::File {
            self.home.replace(Home::Away(region.clone()));
        }
        self.source.replace(Some(region));
    }

    /// Fills it at one go from `file`, which has it in its own form from `offset` on. False if that cannot be done.
    pub(crate) fn read_whole(&self, file: Arc<OffloadFile>, offset: u64) -> Result<bool> {
        let Home::Device(array) = &*self.home.borrow() else { return Ok(false) };
        self.transfers
            .read_into(Transfers::in_file(file, offset, self.item.owner(), array.bytes() as u64), array)
    }

    /// Gives up its memory for good.
    pub(crate) fn release(&self) -> Result<()> {
        // A place in a file that is never attached takes nothing, and refuses every use.
        self.home.replace(allocate(&self.transfers, self.item, &[0], Form::F32, Place::File)?);
        Ok(())
    }

    /// `form` must hold the same values. A tensor that other code has seen stays as it is.
    pub(crate) fn move_to(&self, place: Place, form: Form) -> Result<()> {
        if (place, form) == (self.place(), self.form())
            || self.plain().is_some_and(|array| array.is_exposed())
        {
            return Ok(());
        }
        let home = if place == Place::File {
            Home::Away(
                self.source.borrow().clone().ok_or_else(|| Error::Model("a weight has no file".into()))?,
            )
        } else {
            let moved = Self::new(&self.transfers, self.item, &self.dims, form, place)?;
            self.pieces().try_for_each(|piece| match form == self.form() {
                true => moved.set_bytes(piece.start, &self.bytes(piece)?),
                false => moved.set_values(piece.start, &self.values(piece)?),
            })?;
            moved.home.into_inner()
        };
        self.home.replace(home);
        self.form.set(form);
        Ok(())
    }
}

fn allocate(transfers: &Transfers, item: Item, dims: &[usize], form: Form, place: Place) -> Result<Home> {
    if place != Place::Device {
        return transfers.allocate(place, item.owner(), item.account(), form.bytes(dims)).map(Home::Away);
    }
    let backend = &transfers.backend;
    let array = backend.charging(item.account(), || match item.1 {
        Holding::Weight if form == Form::F32 => backend.variable(dims),
        Holding::Weight => backend.empty(&form.held_dims(dims), form.dtype()),
        _ => backend.zeros(&form.held_dims(dims), form.dtype()),
    });
    array.map(Home::Device)
}

/// `len` bytes of `array`, from the byte `start` on.
fn part(array: &Array, start: usize, len: usize) -> Result<Array> {
    let size = array.dtype().size_in_bytes();
    array.reshape(&[array.len()])?.narrow(start / size..(start + len) / size)
}
