//! What flows through a block.

use std::rc::Rc;

use candle_core::DType;

use super::SlotId;
use crate::Result;
use crate::ops::{Array, Backend};

/// Gives an array that a backward needs: either one that was kept, or one made again cheaply.
pub(super) type Recipe = Rc<dyn Fn(&Backend) -> Result<Array>>;

/// A tensor inside a block. While the planner sizes the block, it is only a shape and a type.
///
/// Clones share memory. Operations take values by move, so that each is freed, or overwritten in
/// place, as soon as nothing else holds it: clone only what you use twice.
#[derive(Clone)]
pub struct Value {
    pub(crate) array: Array,
    /// Where its gradient gathers. `None` if no trained parameter lies behind it.
    pub(crate) slot: Option<SlotId>,
    pub(super) redo: Option<Recipe>,
}

impl Value {
    /// The size of each dimension.
    pub fn dims(&self) -> &[usize] {
        self.array.dims()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.array.dtype()
    }

    /// A value with no gradient.
    pub(crate) fn constant(array: Array) -> Self {
        Self { array, slot: None, redo: None }
    }

    /// Lets later operations run `recipe` in their backward instead of keeping this value.
    pub(crate) fn redone_by(self, recipe: impl Fn(&Backend) -> Result<Array> + 'static) -> Self {
        Self { redo: Some(Rc::new(recipe)), ..self }
    }

    /// Whether [`Self::saved`] holds something other than this value.
    pub(crate) fn is_redone(&self) -> bool {
        self.redo.is_some()
    }

    /// What a backward holds in order to have this value's elements.
    pub(crate) fn saved(&self) -> impl FnOnce(&Backend) -> Result<Array> + Clone + use<> {
        let source = self.redo.clone().ok_or_else(|| self.array.clone());
        move |backend| source.map_or_else(Ok, |recipe| recipe(backend))
    }
}

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Value({:?}, {})", self.dims(), self.dtype().as_str())
    }
}
