//! A contiguous tensor, or just its shape and type.

use std::ops::Range;
use std::rc::{Rc, Weak};

use candle_core::{DType, Device, Tensor, WithDType};

use super::buffer::{Buffer, Ownership};
use super::meter::Account;
use crate::error::require;
use crate::{Error, Result};

/// A row-major view of a buffer. Cloning shares the buffer, and kernels write through shared references.
#[derive(Clone)]
pub(crate) struct Array {
    buffer: Rc<Buffer>,
    /// The elements of the whole buffer.
    room: usize,
    offset: usize,
    dims: Vec<usize>,
    dtype: DType,
}

/// Saturates, so that an absurd shape is refused for its size.
pub(super) fn element_count(dims: &[usize]) -> usize {
    dims.iter().fold(1, |count, &dim| count.saturating_mul(dim))
}

/// `tensor`'s elements, flat, on `device`.
///
/// Candle moves a view's whole storage between devices, which for a slice of a data set or of a
/// large weight is far more than was planned for. So a view is copied out first.
pub(super) fn transfer(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let flat = tensor.detach().contiguous()?.flatten_all()?;
    if flat.device().same_device(device) {
        return Ok(flat);
    }
    let is_whole = super::storage::inspect(&flat).is_ok_and(|(_, storage)| storage.len == flat.elem_count());
    Ok(if is_whole { flat } else { flat.force_contiguous()? }.to_device(device)?)
}

impl Array {
    pub(super) fn new(buffer: Rc<Buffer>, dims: &[usize], dtype: DType) -> Self {
        Self { buffer, room: element_count(dims), offset: 0, dims: dims.to_vec(), dtype }
    }

    /// All of its buffer, flat.
    pub(crate) fn whole(&self) -> Self {
        Self::new(self.buffer.clone(), &[self.room], self.dtype)
    }

    pub(crate) fn dims(&self) -> &[usize] {
        &self.dims
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn len(&self) -> usize {
        element_count(&self.dims)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len().saturating_mul(self.dtype.size_in_bytes())
    }

    /// The last dimension.
    pub(crate) fn width(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }

    /// All dimensions but the last, multiplied.
    pub(crate) fn height(&self) -> usize {
        element_count(&self.dims[..self.dims.len().saturating_sub(1)])
    }

    /// The dimensions, when there must be `N`. `what` opens the error.
    pub(crate) fn shape<const N: usize>(&self, what: &str) -> Result<[usize; N]> {
        self.dims[..].try_into().map_err(|_| {
            Error::Model(format!("{what} must have {N} dimensions, but its shape is {:?}", self.dims))
        })
    }

    /// Of the first element, in the memory of the array's device. Panics unless a call holds the array.
    pub(crate) fn address(&self) -> usize {
        self.buffer.address() + self.offset * self.dtype.size_in_bytes()
    }

    /// As [`Self::address`], for as long as the array lives, unless other code has seen its tensor.
    pub(super) fn fixed_address(&self) -> Option<usize> {
        Some(self.buffer.fixed_address()? + self.offset * self.dtype.size_in_bytes())
    }

    /// Whether other code may hold its tensor.
    pub(crate) fn is_exposed(&self) -> bool {
        self.buffer.is_exposed()
    }

    pub(super) fn is_held_for_writing(&self) -> bool {
        self.buffer.is_held_for_writing()
    }

    pub(super) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Tells buffers apart, and gives what this one takes.
    pub(crate) fn allocation(&self) -> (u64, u64) {
        (self.buffer.lease.serial, self.buffer.lease.bytes())
    }

    /// The elements of its buffer that it views.
    pub(crate) fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.len()
    }

    pub(crate) fn account(&self) -> Account {
        self.buffer.lease.account()
    }

    /// Whether nothing else can see the buffer, so that its holder may overwrite it.
    pub(crate) fn is_sole(&self) -> bool {
        Rc::strong_count(&self.buffer) == 1 && self.buffer.ownership == Ownership::Temporary
    }

    pub(crate) fn reshape(&self, dims: &[usize]) -> Result<Self> {
        require!(element_count(dims) == self.len(), "cannot reshape {:?} to {dims:?}", self.dims);
        Ok(Self { dims: dims.to_vec(), ..self.clone() })
    }

    /// A range of the first dimension.
    pub(crate) fn narrow(&self, range: Range<usize>) -> Result<Self> {
        require!(
            self.dims.first().is_some_and(|&first| range.start <= range.end && range.end <= first),
            "cannot take rows {range:?} of shape {:?}",
            self.dims
        );
        let mut view = self.clone();
        view.offset += range.start * element_count(&self.dims[1..]);
        view.dims[0] = range.len();
        Ok(view)
    }

    /// Flat views of at most `size` elements, each with the index of its first.
    pub(crate) fn pieces(&self, size: usize) -> impl Iterator<Item = Result<(usize, Self)>> {
        let len = self.len();
        (0..len)
            .step_by(size)
            .map(move |start| Ok((start, self.reshape(&[len])?.narrow(start..len.min(start + size))?)))
    }

    /// The array as `height` rows of `width`.
    pub(crate) fn matrix(&self) -> Matrix<'_> {
        Matrix { array: self, first_column: 0, columns: self.width(), transposed: false, padding: None }
    }

    /// A Candle view of the same memory.
    pub(crate) fn tensor(&self) -> Result<Tensor> {
        self.part_of(&self.flat()?)
    }

    fn part_of(&self, flat: &Tensor) -> Result<Tensor> {
        Ok(flat.detach().narrow(0, self.offset, self.len())?.reshape(&self.dims[..])?)
    }

    /// Overwrites the elements with `values`, converted to the array's type.
    pub(crate) fn store(&self, values: &Tensor) -> Result<()> {
        require!(values.elem_count() == self.len(), "cannot store {:?} in {:?}", values.dims(), self.dims);
        if self.is_empty() {
            return Ok(());
        }
        let flat = self.buffer.borrow()?;
        let values = values.to_dtype(self.dtype)?.flatten_all()?.contiguous()?;
        #[cfg(feature = "cuda")]
        if flat.device().is_cuda() && values.device().is_cpu() {
            // SAFETY: the values have this array's type and size, and it lies inside its buffer.
            return unsafe { super::storage::copy_to_gpu(&values, &flat, self.offset) };
        }
        Ok(flat.slice_set(&values.to_device(flat.device())?, 0, self.offset)?)
    }

    /// Copies the elements to the host.
    pub(crate) fn read<T: WithDType>(&self) -> Result<Vec<T>> {
        let tensor = self.part_of(&self.buffer.borrow()?)?;
        Ok(transfer(&tensor, &Device::Cpu)?.to_dtype(T::DTYPE)?.to_vec1()?)
    }

    /// The whole buffer's tensor. A parameter's is a Candle variable.
    pub(crate) fn flat(&self) -> Result<Tensor> {
        self.buffer.expose()
    }
}

/// An array that does not keep its memory alive.
pub(crate) struct Listed {
    buffer: Weak<Buffer>,
    len: usize,
    dtype: DType,
}

impl Listed {
    pub(super) fn of(array: &Array) -> Self {
        Self { buffer: Rc::downgrade(&array.buffer), len: array.len(), dtype: array.dtype() }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.buffer.strong_count() > 0
    }

    /// All its elements, flat, if anything still holds them.
    pub(crate) fn upgrade(&self) -> Option<Array> {
        Some(Array::new(self.buffer.upgrade()?, &[self.len], self.dtype))
    }
}

impl std::fmt::Display for Array {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.dtype.as_str(), self.dims)
    }
}

/// Some columns of an array seen as a matrix, possibly transposed.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub array: &'a Array,
    /// These two describe the stored matrix, before any transposition.
    pub first_column: usize,
    pub columns: usize,
    pub transposed: bool,
    /// Of the stored rows. Only a product's left operand may have it, and a form is free to ignore it.
    pub padding: Option<&'a Padding>,
}

/// The tokens that a product may skip. Their results are unspecified, and their terms of a sum must be zeros.
#[derive(Clone)]
pub(crate) struct Padding {
    /// u32, with one for each token.
    pub marks: Array,
    /// The mark of a token that may be skipped, unless it is the first of its text.
    pub mark: u32,
    /// The tokens in a text, and how many of them come before `marks`.
    pub length: usize,
    pub before: usize,
}

impl Matrix<'_> {
    pub(crate) fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub(crate) fn columns(self, range: Range<usize>) -> Self {
        Self { first_column: self.first_column + range.start, columns: range.len(), ..self }
    }

    /// Rows and columns, after any transposition.
    pub(crate) fn size(&self) -> (usize, usize) {
        let rows = self.array.height();
        if self.transposed { (self.columns, rows) } else { (rows, self.columns) }
    }

    /// Elements from one stored row to the next.
    pub(crate) fn stride(&self) -> usize {
        self.array.width()
    }
}
