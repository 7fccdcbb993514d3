//! One block's record, and its backward.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::DType;

use super::Session;
use super::matrix::{WeightCopies, WeightMatrix};
use crate::Result;
use crate::error::require;
use crate::ops::{Array, Backend};
use crate::params::Parameter;

pub(super) const STALE: &str =
    "a value was kept from an earlier pass; a block must make its values anew each time it runs";

/// A value's place on the tape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotId {
    tape: TapeId,
    index: usize,
}

/// Tells a pass's tape from every other, since a user's code can keep a value for a later pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct TapeId(u64);

impl Default for TapeId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

struct Slot {
    dims: Vec<usize>,
    dtype: DType,
    /// Whether the gradient gathers in f32 whatever the value's type, because it is a long sum.
    wide: bool,
    gradient: Option<Array>,
}

impl Slot {
    fn gradient_type(&self) -> DType {
        if self.wide { DType::F32 } else { self.dtype }
    }
}

/// A linear layer's weight and bias.
type Product = (Parameter, Option<Parameter>);

/// The uses of one linear layer whose weight gradient is still to be taken.
#[derive(Default)]
struct Deferred {
    uses_left: usize,
    inputs: Vec<Array>,
    gradients: Vec<Array>,
}

type Node = Box<dyn FnOnce(&mut Backward) -> Result<()>>;

/// What a block's forward leaves for its backward.
#[derive(Default)]
pub(crate) struct Tape {
    id: TapeId,
    slots: Vec<Slot>,
    /// Each with its layer in the trace.
    nodes: Vec<(Node, Option<usize>)>,
    deferred: HashMap<Product, Deferred>,
}

impl Tape {
    pub(super) fn slot(&mut self, like: &Array, wide: bool) -> SlotId {
        self.slots.push(Slot { dims: like.dims().to_vec(), dtype: like.dtype(), wide, gradient: None });
        SlotId { tape: self.id, index: self.slots.len() - 1 }
    }

    /// Refuses a slot of another pass's.
    pub(crate) fn check_owns(&self, id: SlotId) -> Result<()> {
        require!(id.tape == self.id, "{}", STALE);
        Ok(())
    }

    fn get(&mut self, id: SlotId) -> Result<&mut Slot> {
        self.check_owns(id)?;
        Ok(&mut self.slots[id.index])
    }

    pub(crate) fn push(&mut self, node: Node, layer: Option<usize>) {
        self.nodes.push((node, layer));
    }

    /// Announces one [`Backward::defer`] to come.
    pub(super) fn expect(&mut self, product: Product) {
        self.deferred.entry(product).or_default().uses_left += 1;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn backward<'a>(self, session: &'a Session<'a>) -> Backward<'a> {
        Backward { session, backend: session.backend, tape: self, copies: WeightCopies::default() }
    }
}

/// `sum += term` as `dtype`, in place in whichever of the two nothing else holds.
pub(crate) fn add_gradient(
    backend: &Backend,
    sum: &mut Option<Array>,
    term: Array,
    dtype: DType,
) -> Result<()> {
    let writable = |array: &Array| array.is_sole() && array.dtype() == dtype;
    let (to, from) = match sum.take() {
        None => {
            *sum = Some(backend.cast(term, dtype)?);
            return Ok(());
        }
        Some(old) if writable(&old) => (old, term),
        Some(old) if writable(&term) => (term, old),
        Some(old) => (backend.copy(&old, dtype)?, term),
    };
    backend.add_into(&to, &from)?;
    *sum = Some(to);
    Ok(())
}

/// A tape while it unwinds.
pub(crate) struct Backward<'a> {
    pub session: &'a Session<'a>,
    pub backend: &'a Backend,
    tape: Tape,
    pub(super) copies: WeightCopies,
}

impl<'a> Backward<'a> {
    /// Rows of deferred products that are worth a matrix product of their own.
    const ENOUGH_ROWS: usize = 1024;

    pub(crate) fn unwind(&mut self) -> Result<()> {
        while let Some((node, layer)) = self.tape.nodes.pop() {
            self.session.enter(layer);
            node(self)?;
        }
        Ok(())
    }

    pub(super) fn has_gradient(&mut self, slot: SlotId) -> bool {
        self.tape.get(slot).is_ok_and(|slot| slot.gradient.is_some())
    }

    /// A value's finished gradient, in the type it gathered in. `None` if no loss depends on the value.
    pub(crate) fn take_as_is(&mut self, slot: Option<SlotId>) -> Option<Array> {
        self.tape.get(slot?).ok()?.gradient.take()
    }

    /// A value's gradient so far, if it has the value's type and nothing else holds it. [`Self::add`] puts it back.
    pub(crate) fn take_to_add_to(&mut self, slot: Option<SlotId>) -> Option<Array> {
        let Slot { dtype, gradient, .. } = self.tape.get(slot?).ok()?;
        gradient.take_if(|sum| sum.is_sole() && sum.dtype() == *dtype)
    }

    /// A value's finished gradient, in the value's type.
    pub(crate) fn take(&mut self, slot: Option<SlotId>) -> Result<Option<Array>> {
        let Some((id, gradient)) = slot.zip(self.take_as_is(slot)) else { return Ok(None) };
        self.backend.cast(gradient, self.tape.get(id)?.dtype).map(Some)
    }

    /// Adds `term`, which has the value's number of elements, to its gradient.
    pub(crate) fn add(&mut self, slot: Option<SlotId>, term: Array) -> Result<()> {
        let Some(id) = slot else { return Ok(()) };
        let slot = self.tape.get(id)?;
        let dtype = slot.gradient_type();
        // The old view must go, or the new one would not be the buffer's only holder.
        let reshaped = term.reshape(&slot.dims)?;
        drop(term);
        add_gradient(self.backend, &mut slot.gradient, reshaped, dtype)
    }

    /// Lets `write(to, accumulate)` put its term straight into a gradient, in the value's type.
    pub(crate) fn write(
        &mut self,
        slot: Option<SlotId>,
        write: impl FnOnce(&Array, bool) -> Result<()>,
    ) -> Result<()> {
        let Some(id) = slot else { return Ok(()) };
        let slot = self.tape.get(id)?;
        if slot.gradient.is_some() && slot.gradient_type() == slot.dtype {
            return write(&self.accumulator(id)?, true);
        }
        let term = self.backend.empty(&slot.dims, slot.dtype)?;
        write(&term, false)?;
        self.add(Some(id), term)
    }

    /// A value's gradient so far as f32, for a kernel to add to.
    pub(crate) fn wide_accumulator(&mut self, slot: SlotId) -> Result<Array> {
        self.tape.get(slot)?.wide = true;
        self.accumulator(slot)
    }

    /// A value's gradient so far, for a kernel to add to.
    pub(super) fn accumulator(&mut self, slot: SlotId) -> Result<Array> {
        let slot = self.tape.get(slot)?;
        let sum = match slot.gradient.take() {
            None => self.backend.zeros(&slot.dims, slot.gradient_type())?,
            Some(sum) if sum.is_sole() && sum.dtype() == slot.gradient_type() => sum,
            Some(shared) => self.backend.copy(&shared, slot.gradient_type())?,
        };
        Ok(slot.gradient.insert(sum).clone())
    }

    /// Starts an input's gradient from what later blocks have already added to it.
    pub(crate) fn resume(&mut self, slot: SlotId, gradient: Array) -> Result<()> {
        self.tape.get(slot)?.wide |= gradient.dtype() == DType::F32;
        self.add(Some(slot), gradient)
    }

    pub(crate) fn matrix(&self, parameter: Parameter) -> WeightMatrix<'a> {
        WeightMatrix {
            session: self.session,
            copies: self.copies.clone(),
            parameter,
            is_unread: false,
            padding: None,
            further: None,
        }
    }

    /// Puts off one use's weight gradient, so that a recurrent layer's steps make one large product.
    /// When the time has come, gives the stacked inputs and output gradients of the uses so far.
    pub(crate) fn defer(
        &mut self,
        product: Product,
        terms: Option<[Array; 2]>,
    ) -> Result<Option<[Array; 2]>> {
        let deferred = self.tape.deferred.entry(product).or_default();
        deferred.uses_left = deferred.uses_left.saturating_sub(1);
        if let Some([input, gradient]) = terms {
            deferred.inputs.push(input);
            deferred.gradients.push(gradient);
        }
        let rows: usize = deferred.inputs.iter().map(Array::height).sum();
        if deferred.inputs.is_empty() || (deferred.uses_left > 0 && rows < Self::ENOUGH_ROWS) {
            return Ok(None);
        }
        let inputs = self.backend.stack(&std::mem::take(&mut deferred.inputs))?;
        Ok(Some([inputs, self.backend.stack(&std::mem::take(&mut deferred.gradients))?]))
    }
}
