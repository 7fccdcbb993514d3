//! In Candle's own operations.

use candle_core::DType;

use super::{Rule, Slot, SumSquares, Update};
use crate::Result;
use crate::backend::portable::{add_total, load, times};
use crate::backend::{PortableForm, total};

impl PortableForm for SumSquares<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { arrays, scale, totals } = *self;
        for array in arrays {
            let scaled = times(&load(array)?, scale)?.to_dtype(DType::F64)?;
            add_total(totals, total::SQUARES, &scaled.sqr()?)?;
        }
        Ok(())
    }
}

impl PortableForm for Update<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { rule, slots } = *self;
        slots.iter().try_for_each(|slot| update(rule, slot))
    }
}

fn update(rule: Rule, slot: &Slot) -> Result<()> {
    let weight = load(slot.weight)?;
    let mut step = (times(&load(slot.gradient)?, rule.scale)? + times(&weight, rule.l2)?)?;
    let mut root = step.ones_like()?;
    if let Some(second) = slot.second {
        let moment = (times(&load(second)?, rule.second_keep)? + times(&step.sqr()?, rule.second_gain)?)?;
        second.store(&moment)?;
        root = moment.sqrt()?.affine(rule.root_scale.into(), rule.epsilon.into())?;
    }
    if rule.divide_first {
        step = (step / &root)?;
        root = root.ones_like()?;
    }
    if let Some(first) = slot.first {
        step = (times(&load(first)?, rule.first_keep)? + times(&step, rule.first_gain)?)?;
        first.store(&step)?;
    }
    slot.weight.store(&(times(&weight, rule.shrink)? - times(&(step / root)?, rule.rate)?)?)
}
