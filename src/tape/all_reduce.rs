//! A step's sums over the processes: the gradients, in place, and whatever a layer needs of the whole batch.

use super::Session;
use crate::Result;
use crate::ops::Array;
use crate::ops::copy::Zero;
use crate::params::{Gradient, Parameter, Placed, Store};

impl Session<'_> {
    /// Turns `sums` over `count` of this process's values into those of the whole batch, and gives its count.
    pub(crate) fn sum_over_processes(&self, sums: &Array, count: usize) -> Result<usize> {
        match self.shard() {
            None => Ok(count),
            Some(shard) if shard.is_idle => {
                self.backend.run(Zero { out: sums })?;
                self.backend.sum_across(sums, 0)
            }
            Some(_) => self.backend.sum_across(sums, count),
        }
    }

    /// Calls `backward`, after which the store's gradients are the sums of every process's.
    pub(crate) fn summing_gradients(&self, backward: impl FnOnce() -> Result<()>) -> Result<()> {
        let Self { store, backend, .. } = self;
        let Some(processes) = backend.processes() else { return backward() };
        // A backward that ended in a panic of the user's may have left some.
        store.end_sums(false)?;
        // The gradients of earlier batches are sums already, and must count once.
        if !processes.is_first() {
            store.drop_gradients();
        }
        store.finishing.borrow_mut().begin();
        let outcome = backward().and_then(|()| store.sum_remaining_gradients(self.is_idle()));
        let ended = store.end_sums(outcome.is_ok());
        outcome.and(ended)
    }

    /// Starts to sum the gradients that the backward of `block` has finished.
    pub(crate) fn after_backward(&self, block: usize) -> Result<()> {
        if self.shard().is_none() || !self.position.get().is_last {
            return Ok(());
        }
        let mut finished = self.store.finishing.borrow_mut().after(block);
        // One that is offloaded would have to stay in memory until its sum has ended.
        finished.retain(|&parameter| self.store.away_gradient(parameter).is_none());
        self.store.sum_gradients(&finished, self.is_idle())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.shard().is_some_and(|shard| shard.is_idle)
    }
}

impl Store {
    fn end_sums(&self, succeeded: bool) -> Result<()> {
        self.backend().finish_sums()?;
        self.finishing.borrow_mut().end(succeeded);
        Ok(())
    }

    /// For a sizer, whose backward sums nothing as it goes: counts what a step's sums take.
    pub(crate) fn size_sums(&self) -> Result<()> {
        if self.backend().is_sizing() { self.sum_remaining_gradients(false) } else { Ok(()) }
    }

    fn sum_remaining_gradients(&self, is_idle: bool) -> Result<()> {
        let all = self.parameters.iter().map(|entry| entry.0);
        let remains = |&parameter: &Parameter| {
            self.is_trained(parameter) && !self.finishing.borrow().is_sent(parameter)
        };
        self.sum_gradients(&all.filter(remains).collect::<Vec<_>>(), is_idle)
    }

    /// A gradient that no process reached stays unreached, so that its weight is left alone as one process leaves it.
    fn sum_gradients(&self, parameters: &[Parameter], is_idle: bool) -> Result<()> {
        let backend = self.backend();
        let Some(processes) = backend.processes().filter(|_| !parameters.is_empty()) else { return Ok(()) };
        let mut reached = Vec::new();
        for parameter in parameters {
            let gradient = &mut self.gradients.borrow_mut()[parameter.0];
            if is_idle {
                *gradient = Gradient::Unreached;
            }
            reached.push(f64::from(!matches!(gradient, Gradient::Unreached)));
        }
        if !backend.is_sizing() {
            processes.sum(&mut reached)?;
        }

        let mut resident = Vec::new();
        for (&parameter, reached) in parameters.iter().zip(reached) {
            match self.away_gradient(parameter) {
                _ if reached == 0.0 => {}
                Some(away) => self.sum_by_slabs(parameter, &away)?,
                None => resident.extend(self.gradient(parameter)?),
            }
            self.finishing.borrow_mut().send(parameter);
        }
        // SAFETY: a gradient that has been sent is refused to every layer until the sums have ended.
        unsafe { backend.start_sums(resident) }
    }

    fn sum_by_slabs(&self, parameter: Parameter, away: &Placed) -> Result<()> {
        let so_far = std::mem::replace(&mut self.gradients.borrow_mut()[parameter.0], Gradient::Away);
        away.slabs().try_for_each(|rows| {
            let slab = self.slab_so_far(away, &so_far, rows.clone())?;
            self.backend().sum_across(&slab, 0)?;
            away.put_back(rows, slab)
        })
    }
}
