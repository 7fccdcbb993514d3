//! Zeroing, copying, blending and stacking arrays.

pub(super) mod check;
mod cpu;
pub(super) mod cuda;
mod portable;
mod shorthand;

use candle_core::DType;

use crate::backend::{Array, Contract, Matrix, Operands, Work};

/// Fills an array of any type with zeros.
pub(crate) struct Zero<'a> {
    pub out: &'a Array,
}

impl Contract for Zero<'_> {
    fn is_void(&self) -> bool {
        self.out.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { out } = *self;
        list.writes(out, out.dtype(), out.len());
    }

    fn work(&self) -> Work {
        let Self { out } = *self;
        Work::over([out])
    }
}

/// `to = from` or `to += from`, between any float types, f64 included. Neither is transposed.
pub(crate) struct CopyInto<'a> {
    pub from: Matrix<'a>,
    pub to: Matrix<'a>,
    pub accumulate: bool,
}

impl Contract for CopyInto<'_> {
    fn is_void(&self) -> bool {
        self.to.columns == 0 || self.to.array.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { from, to, .. } = *self;
        list.reads_matrix(from);
        list.writes_matrix(to);
        list.require(!from.transposed && !to.transposed && from.size() == to.size());
    }

    fn work(&self) -> Work {
        let Self { from, to, accumulate } = *self;
        let count = to.array.height() * to.columns;
        let passes = 1 + usize::from(accumulate);
        Work::default().and(count, from.array.dtype()).and(passes * count, to.array.dtype())
    }
}

/// `to = keep * to + gain * from`, for f32 arrays of one size.
#[derive(Clone, Copy)]
pub(crate) struct Blend<'a> {
    pub from: &'a Array,
    pub to: &'a Array,
    pub keep: f32,
    pub gain: f32,
}

/// In order: several may have the same `to`.
pub(crate) struct BlendAll<'a>(pub &'a [Blend<'a>]);

impl Contract for BlendAll<'_> {
    fn is_void(&self) -> bool {
        self.0.iter().all(|blend| blend.to.is_empty())
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        list.in_place(|list| {
            for blend in self.0 {
                list.reads(blend.from, DType::F32, blend.to.len());
                list.writes(blend.to, DType::F32, blend.to.len());
            }
        });
    }

    fn work(&self) -> Work {
        Work::over(self.0.iter().flat_map(|blend| [blend.from, blend.to, blend.to]))
    }
}

/// The elements of `parts`, end to end. Some parts may be empty.
pub(crate) struct Stack<'a> {
    pub parts: &'a [Array],
    pub out: &'a Array,
}

impl Contract for Stack<'_> {
    fn is_void(&self) -> bool {
        self.out.is_empty()
    }

    fn operands<'a>(&'a self, list: &mut Operands<'a>) {
        let Self { parts, out } = *self;
        for part in parts {
            list.reads(part, out.dtype(), part.len());
        }
        list.writes(out, out.dtype(), parts.iter().map(Array::len).fold(0, usize::saturating_add));
    }

    fn work(&self) -> Work {
        let Self { out, .. } = *self;
        Work::over([out, out])
    }
}
