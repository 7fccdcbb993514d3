//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{Rule, Slot, SumSquares, Update};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::{Array, total};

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
