//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::DType;

use super::{Rule, Slot, SumSquares, Update};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add_total, load, times};
use crate::backend::{Array, total};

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

pub(crate) const CASES: &[Case] = &[("optimizer", optimizer)];

fn optimizer(d: &mut Draw) -> Result<Vec<Array>> {
    let rule = Rule {
        scale: 0.5,
        l2: 0.1,
        second_keep: 0.99,
        second_gain: 0.01,
        root_scale: 1.5,
        epsilon: 1e-3,
        first_keep: 0.9,
        first_gain: 0.2,
        shrink: 0.97,
        rate: 0.3,
        divide_first: d.flip(),
    };
    let has_first = d.flip();
    let has_second = d.flip();
    let mut arrays = Vec::new();
    for index in 0..d.size(3, 70) {
        let dims = [d.size(50, if index < 2 { 150_000 } else { 50 })];
        arrays.extend([d.wide(&dims)?, d.wide(&dims)?, d.wide(&dims)?, d.positive(&dims)?]);
    }
    let totals = d.backend.zeros(&[total::COUNT], DType::F64)?;
    d.backend.run(SumSquares { arrays: &arrays, scale: 0.25, totals: &totals })?;
    let slots = arrays.chunks(4).map(|four| Slot {
        weight: &four[0],
        gradient: &four[1],
        first: has_first.then_some(&four[2]),
        second: has_second.then_some(&four[3]),
    });
    d.backend.run(Update { rule, slots: &slots.collect::<Vec<_>>() })?;
    arrays.push(totals);
    Ok(arrays)
}
