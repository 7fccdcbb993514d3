//! What a pass does with its batch's rows, as far as it decides whether the batch may be cut.

use super::Probing;
use crate::Result;
use crate::ops::{Array, Backend};

/// How a module's output for a whole batch follows from its outputs for the pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    /// They are its rows.
    Rows,
    /// They add up to it.
    Sum,
    /// They all equal it.
    Constant,
}

/// A batch of `rows` in pieces of `piece_rows`, as one module meets it.
pub(crate) struct Cut<'a> {
    pub rows: usize,
    pub piece_rows: usize,
    /// The module's inputs in a piece.
    pub input_dims: Vec<Vec<usize>>,
    pub probing: &'a Probing,
    pub backend: &'a Backend,
}

/// Gives a [`Split`] for each output, or `None` if the module mixes rows.
type Splits = dyn Fn(&Cut) -> Result<Option<Vec<Split>>>;

pub(crate) struct ModuleCall {
    pub inputs: Vec<Array>,
    pub outputs: Vec<Array>,
    pub splits: Box<Splits>,
}

/// It holds its arrays, so that none is overwritten in place and then taken for the same value.
pub(crate) enum Use {
    Module(ModuleCall),
    /// The loss gains a term for each element.
    Loss(Array),
    /// The mean of this many elements is taken.
    Mean(usize),
    /// A random number is drawn for each element of this shape.
    Random(Vec<usize>),
}
