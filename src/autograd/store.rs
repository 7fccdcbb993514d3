//! The memory behind a model's parameters.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::lookup::Gradient;
use super::{Lookup, Parameter, Parameters, Role};
use crate::Result;
use crate::ops::copy::{Blend, Zero};
use crate::ops::{Account, Array, Backend};
use crate::random::Key;

/// A change to a buffer, which waits until the step is known to be good.
pub(crate) enum Staged {
    /// `buffer = keep * buffer + gain * batch`
    Blend {
        buffer: Parameter,
        batch: Array,
        keep: f32,
        gain: f32,
    },
    Count(Parameter),
    /// `to = from`, and `clear` becomes zero.
    Carry {
        from: Array,
        to: Array,
        clear: Parameter,
    },
}

/// Weights and buffers, in f32.
pub(crate) struct Store {
    pub parameters: Rc<Parameters>,
    backend: Backend,
    arrays: Vec<Array>,
    counters: Vec<Cell<i64>>,
    /// Each is made when backward first reaches it, so the forward pass has the room.
    gradients: RefCell<Vec<Gradient>>,
}

impl Store {
    /// Elements that go between the host and a parameter at a time, so that no second copy of it exists.
    pub(crate) const PIECE: usize = 64 << 10;

    /// All zeros.
    pub(crate) fn new(parameters: Rc<Parameters>, backend: &Backend) -> Result<Self> {
        let arrays = parameters
            .iter()
            .map(|(_, declared)| backend.charging(Account::WEIGHTS, || backend.variable(&declared.dims)))
            .collect::<Result<Vec<_>>>()?;
        let counters = vec![Cell::new(0); arrays.len()];
        let gradients = RefCell::new(vec![Gradient::Unreached; arrays.len()]);
        Ok(Self { parameters, backend: backend.clone(), arrays, counters, gradients })
    }

    /// Draws a parameter's first values. They depend on its name, not on its neighbours or the device.
    pub(crate) fn initialise(&self, parameter: Parameter, key: Key) -> Result<()> {
        let declared = &self.parameters[parameter];
        let init = declared.init;
        let key = key.named(&declared.name);
        self.array(parameter).pieces(Self::PIECE).try_for_each(|piece| {
            let (start, piece) = piece?;
            let indices = (start..start + piece.len()).into_par_iter().with_min_len(8 << 10);
            let values: Vec<f32> = indices.map(|index| init.value(key, index)).collect();
            piece.store(&Tensor::from_vec(values, piece.len(), &Device::Cpu)?)
        })
    }

    pub(crate) fn array(&self, parameter: Parameter) -> &Array {
        &self.arrays[parameter.0]
    }

    pub(crate) fn counter(&self, parameter: Parameter) -> &Cell<i64> {
        &self.counters[parameter.0]
    }

    pub(crate) fn is_trained(&self, parameter: Parameter) -> bool {
        self.parameters[parameter].role == Role::Trained
    }

    /// Where to add to a parameter's gradient; `None` if it is frozen.
    pub(crate) fn gradient(&self, parameter: Parameter) -> Result<Option<Array>> {
        let gradient = &mut self.gradients.borrow_mut()[parameter.0];
        let lookups = match gradient {
            _ if !self.is_trained(parameter) => return Ok(None),
            Gradient::Whole(whole) => return Ok(Some(whole.clone())),
            Gradient::Lookups(lookups) => &lookups[..],
            Gradient::Unreached => &[],
        };
        let zeros = || self.backend.zeros(self.array(parameter).dims(), DType::F32);
        let whole = self.backend.charging(Account::GRADIENTS, zeros)?;
        lookups.iter().try_for_each(|lookup| lookup.scatter(&self.backend, 0, &whole))?;
        *gradient = Gradient::Whole(whole.clone());
        Ok(Some(whole))
    }

    /// Adds to a trained table's gradient. If `by_rows`, this alone does not make the whole of it.
    pub(crate) fn add_lookup(&self, table: Parameter, lookup: Lookup, by_rows: bool) -> Result<()> {
        if !by_rows || matches!(self.gradients.borrow()[table.0], Gradient::Whole(_)) {
            return self.gradient(table)?.map_or(Ok(()), |whole| lookup.scatter(&self.backend, 0, &whole));
        }
        // `dy` may be a view, which would hold all of something larger.
        let dy =
            self.backend.charging(Account::GRADIENTS, || self.backend.copy(&lookup.dy, lookup.dy.dtype()))?;
        match &mut self.gradients.borrow_mut()[table.0] {
            Gradient::Lookups(lookups) => lookups.push(Lookup { dy, ..lookup }),
            unreached => *unreached = Gradient::Lookups(vec![Lookup { dy, ..lookup }]),
        }
        Ok(())
    }

    pub(crate) fn gradient_bytes(&self) -> u64 {
        self.backend.balance(Account::GRADIENTS).get()
    }

    /// Gives each parameter's gradient, and leaves none.
    pub(super) fn replace_gradients(&self) -> Vec<Gradient> {
        self.gradients.replace(vec![Gradient::Unreached; self.arrays.len()])
    }

    pub(crate) fn drop_gradients(&self) {
        self.replace_gradients();
    }

    /// Makes `changes`, in order.
    pub(crate) fn commit<'a>(&self, changes: impl IntoIterator<Item = &'a Staged>) -> Result<()> {
        let mut blends = Vec::new();
        for change in changes {
            match *change {
                Staged::Blend { buffer, ref batch, keep, gain } => {
                    blends.push(Blend { from: batch, to: self.array(buffer), keep, gain });
                }
                Staged::Carry { ref from, ref to, clear } => {
                    self.backend.overwrite(to, from)?;
                    self.backend.run(Zero { out: self.array(clear) })?;
                }
                Staged::Count(counter) => self.counter(counter).update(|count| count.saturating_add(1)),
            }
        }
        self.backend.blend(&blends)
    }
}
