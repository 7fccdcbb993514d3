//! The arrays that a call touches, checked against its contract.

use candle_core::DType;

use super::array::{Array, Matrix};
use super::buffer::Access;

#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub array: &'a Array,
    pub access: Access,
    /// Operands of one group may be the very same elements.
    pub group: Option<usize>,
}

/// An operation's arrays. An output shares no memory with another operand, except by [`Self::in_place`].
#[derive(Default)]
pub(crate) struct Operands<'a> {
    pub(super) all: Vec<Operand<'a>>,
    /// Whether some requirement has failed.
    pub(super) disagree: bool,
    pub(super) is_void: bool,
    group: Option<usize>,
}

impl<'a> Operands<'a> {
    /// Says whether there is nothing to do, as for the time steps beyond a short batch's end. No form then runs.
    pub(crate) fn void_if(&mut self, is_void: bool) {
        self.is_void = is_void;
    }

    /// An input of `len` elements. It may be `None`.
    pub(crate) fn reads(&mut self, array: impl Into<Option<&'a Array>>, dtype: DType, len: usize) {
        self.add(array.into(), Access::Read, dtype, len);
    }

    /// An output of `len` elements, which may be read as well. It may be `None`.
    pub(crate) fn writes(&mut self, array: impl Into<Option<&'a Array>>, dtype: DType, len: usize) {
        self.add(array.into(), Access::Write, dtype, len);
    }

    /// An input of any float type.
    pub(crate) fn reads_matrix(&mut self, matrix: Matrix<'a>) {
        self.add_matrix(matrix, Access::Read);
    }

    /// An output of any float type.
    pub(crate) fn writes_matrix(&mut self, matrix: Matrix<'a>) {
        self.add_matrix(matrix, Access::Write);
    }

    /// Lets the arrays that `declare` lists be one and the same, though never overlap in part.
    ///
    /// Every form must then be done with an element of the inputs before it writes that element.
    pub(crate) fn in_place(&mut self, declare: impl FnOnce(&mut Self)) {
        self.group = Some(self.all.len());
        declare(self);
        self.group = None;
    }

    /// An element-wise input and its output, of one type and size, which may be the same array.
    pub(crate) fn maps(&mut self, input: &'a Array, output: &'a Array, dtype: DType, len: usize) {
        self.in_place(|list| {
            list.reads(input, dtype, len);
            list.writes(output, dtype, len);
        });
    }

    /// An input of any size, in one of the activations' types, which it gives.
    pub(crate) fn reads_activations(&mut self, array: &'a Array) -> DType {
        self.reads(array, array.dtype(), array.len());
        self.activation_type(array)
    }

    /// As [`Self::maps`], for an input of any size, in one of the activations' types, which it gives.
    pub(crate) fn maps_activations(&mut self, input: &'a Array, output: &'a Array) -> DType {
        self.maps(input, output, input.dtype(), input.len());
        self.activation_type(input)
    }

    /// The type of `array`, which must be one that activations have.
    pub(crate) fn activation_type(&mut self, array: &Array) -> DType {
        self.require(matches!(array.dtype(), DType::F32 | DType::BF16 | DType::F16));
        array.dtype()
    }

    /// The dimensions of `array`, of which there must be `N`.
    pub(crate) fn shape<const N: usize>(&mut self, array: &Array) -> [usize; N] {
        self.require(array.dims().len() == N);
        array.dims().try_into().unwrap_or([0; N])
    }

    pub(crate) fn require(&mut self, condition: bool) {
        self.disagree |= !condition;
    }

    /// Whether every requirement so far holds.
    pub(crate) fn agree(&self) -> bool {
        !self.disagree
    }

    fn add_matrix(&mut self, matrix: Matrix<'a>, access: Access) {
        let array = matrix.array;
        self.require(array.dtype().is_float());
        self.require(matrix.first_column.saturating_add(matrix.columns) <= array.width());
        self.add(Some(array), access, array.dtype(), array.len());
        self.require(matrix.padding.is_none_or(|padding| padding.length > 0));
        self.reads(matrix.padding.map(|padding| &padding.marks), DType::U32, array.height());
    }

    fn add(&mut self, array: Option<&'a Array>, access: Access, dtype: DType, len: usize) {
        let Some(array) = array else { return };
        self.require(array.dtype() == dtype && array.len() == len);
        self.all.push(Operand { array, access, group: self.group });
    }
}
