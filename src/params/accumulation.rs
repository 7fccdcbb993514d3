//! The parameters' gradients while backward adds to them.
//!
//! An offloaded gradient is read, added to and written back, so it sums in the same order as one that stays.

use std::ops::Range;

use candle_core::DType;

use super::lookup::{Gradient, Lookup};
use super::parameters::Parameter;
use super::placed::Placed;
use super::store::Store;
use crate::Result;
use crate::error::require;
use crate::ops::{Account, Array};

impl Store {
    fn zeros(&self, dims: &[usize]) -> Result<Array> {
        self.backend().charging(Account::GRADIENTS, || self.backend().zeros(dims, DType::F32))
    }

    /// To be called before a gradient is added to.
    fn reach(&self, parameter: Parameter) -> Result<()> {
        require!(
            self.finishing.borrow_mut().reach(parameter),
            "`{}` is used here, but not with the largest batch, so its gradient has been sent to the other processes",
            self.parameters[parameter].name
        );
        Ok(())
    }

    /// Where to add to a parameter's gradient; `None` if it is frozen. It lasts until the block's backward ends.
    pub(crate) fn gradient(&self, parameter: Parameter) -> Result<Option<Array>> {
        if self.is_trained(parameter) {
            self.reach(parameter)?;
        }
        let gradient = &mut self.gradients.borrow_mut()[parameter.0];
        let lookups = match gradient {
            _ if !self.is_trained(parameter) => return Ok(None),
            Gradient::Whole(whole) => return Ok(Some(whole.clone())),
            Gradient::Lookups(lookups) => &lookups[..],
            Gradient::Unreached | Gradient::Away => &[],
        };
        let whole = self.zeros(&self.parameters[parameter].dims)?;
        lookups.iter().try_for_each(|lookup| lookup.scatter(self.backend(), 0, &whole))?;
        if let Some(away) = self.away_gradient(parameter) {
            if matches!(gradient, Gradient::Away) {
                away.copy_into(&whole)?;
            }
            self.open_gradients.borrow_mut().push(parameter);
        }
        *gradient = Gradient::Whole(whole.clone());
        Ok(Some(whole))
    }

    /// Sends away the offloaded gradients that [`Self::gradient`] has given.
    pub(crate) fn close_gradients(&self) -> Result<()> {
        for parameter in self.open_gradients.take() {
            let open = std::mem::replace(&mut self.gradients.borrow_mut()[parameter.0], Gradient::Away);
            if let (Gradient::Whole(whole), Some(away)) = (open, self.away_gradient(parameter)) {
                away.put_back(0..whole.dims()[0], whole)?;
            }
        }
        Ok(())
    }

    /// Lets `add` add to each slab of a matrix's gradient, unless it is frozen.
    fn add_to_gradient(
        &self,
        parameter: Parameter,
        mut add: impl FnMut(Range<usize>, &Array) -> Result<()>,
    ) -> Result<()> {
        let mut slabs = self.weight(parameter).slabs();
        let is_whole = matches!(self.gradients.borrow()[parameter.0], Gradient::Whole(_));
        let Some(away) = self.away_gradient(parameter).filter(|_| !is_whole) else {
            let Some(whole) = self.gradient(parameter)? else { return Ok(()) };
            return slabs.try_for_each(|rows| add(rows.clone(), &whole.narrow(rows)?));
        };
        self.reach(parameter)?;
        let so_far = std::mem::replace(&mut self.gradients.borrow_mut()[parameter.0], Gradient::Away);
        slabs.try_for_each(|rows| {
            let slab = self.slab_so_far(&away, &so_far, rows.clone())?;
            add(rows.clone(), &slab)?;
            away.put_back(rows, slab)
        })
    }

    /// As [`Self::add_to_gradient`], but `put` is told whether to add. On a GPU a gradient's first term is
    /// written instead, which spares a call that zeroes it and a pass that reads the zeros.
    pub(crate) fn put_in_gradient(
        &self,
        parameter: Parameter,
        put: impl Fn(Range<usize>, &Array, bool) -> Result<()>,
    ) -> Result<()> {
        let backend = self.backend();
        let is_first = matches!(self.gradients.borrow()[parameter.0], Gradient::Unreached);
        if !(is_first && backend.has_host() && self.is_trained(parameter)) {
            return self.add_to_gradient(parameter, |rows, slab| put(rows, slab, true));
        }
        self.reach(parameter)?;
        let mut slabs = self.weight(parameter).slabs();
        let empty = |dims: &[usize]| backend.charging(Account::GRADIENTS, || backend.empty(dims, DType::F32));
        let Some(away) = self.away_gradient(parameter) else {
            let whole = empty(&self.parameters[parameter].dims)?;
            slabs.try_for_each(|rows| put(rows.clone(), &whole.narrow(rows)?, false))?;
            self.gradients.borrow_mut()[parameter.0] = Gradient::Whole(whole);
            return Ok(());
        };
        self.gradients.borrow_mut()[parameter.0] = Gradient::Away;
        slabs.try_for_each(|rows| {
            let slab = empty(&away.slab_dims(&rows))?;
            put(rows.clone(), &slab, false)?;
            away.put_back(rows, slab)
        })
    }

    pub(crate) fn slab_so_far(&self, away: &Placed, so_far: &Gradient, rows: Range<usize>) -> Result<Array> {
        if matches!(so_far, Gradient::Away) {
            return Ok(away.fetch(rows)?.array);
        }
        let slab = self.zeros(&away.slab_dims(&rows))?;
        if let Gradient::Lookups(lookups) = so_far {
            lookups.iter().try_for_each(|lookup| lookup.scatter(self.backend(), rows.start, &slab))?;
        }
        Ok(slab)
    }

    /// Adds to a trained table's gradient. If `by_rows`, this alone does not make the whole of it.
    pub(crate) fn add_lookup(&self, table: Parameter, lookup: Lookup, by_rows: bool) -> Result<()> {
        let backend = self.backend();
        if let Some(trained) = &self.parameters[table].token_rows {
            let Some(gradient) = self.gradient(trained.values)? else { return Ok(()) };
            let mut runs = trained.runs.iter();
            return runs
                .try_for_each(|run| lookup.scatter(backend, run.rows.start, &gradient.narrow(run.slots())?));
        }
        // Each process looks up other rows, and only whole gradients are summed.
        let by_rows = by_rows && backend.processes().is_none();
        if !by_rows || matches!(self.gradients.borrow()[table.0], Gradient::Whole(_) | Gradient::Away) {
            return self.add_to_gradient(table, |rows, slab| lookup.scatter(backend, rows.start, slab));
        }
        // `dy` may be a view, which would hold all of something larger.
        let dy = backend.charging(Account::GRADIENTS, || backend.copy(&lookup.dy, lookup.dy.dtype()))?;
        match &mut self.gradients.borrow_mut()[table.0] {
            Gradient::Lookups(lookups) => lookups.push(Lookup { dy, ..lookup }),
            unreached => *unreached = Gradient::Lookups(vec![Lookup { dy, ..lookup }]),
        }
        Ok(())
    }

    pub(crate) fn gradient_bytes(&self) -> u64 {
        self.backend().balance(Account::GRADIENTS).get()
    }

    /// Gives each parameter's gradient, and leaves none.
    pub(super) fn replace_gradients(&self) -> Vec<Gradient> {
        self.open_gradients.take();
        let count = self.gradients.borrow().len();
        self.gradients.replace(vec![Gradient::Unreached; count])
    }

    pub(crate) fn drop_gradients(&self) {
        self.replace_gradients();
    }
}
