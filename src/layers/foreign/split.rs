//! Whether a module gives the same result when its batch goes through in pieces.
//!
//! Whatever cannot be shown is taken as no: cutting a batch only saves memory, and a wrong cut changes the loss.

use std::collections::HashMap;

use candle_core::{DType, Tensor};

use super::bench::{Bench, Draw, differ, elements};
use super::cost::CostModel;
use super::module::Instance;
use super::probe::{CHECKED_ROWS, WeightBytes, attempt, require_room};
use super::signature::{Family, Signature};
use crate::Result;
use crate::ops::Backend;
use crate::tape::{Probing, Split};

/// Products of other sizes round differently. As a share of an output's largest element.
const ROUNDING: f32 = 1e-4;
/// Tried in turn, until the module's outputs are finite: a logarithm or a probability needs the positive ones.
const DRAWS: [Draw; 4] = [
    Draw { mixed_integers: true, ..Draw::USUAL },
    Draw { mixed_integers: true, ..Draw::POSITIVE },
    Draw::USUAL,
    Draw::POSITIVE,
];

/// How one output of a small batch follows from those of its first row and of its other rows. `other_company` is that
/// of a batch with the same first row, and other rows beside it.
fn split_of(whole: &Tensor, [first_row, other_rows, other_company]: [&Tensor; 3]) -> Result<Option<Split>> {
    if whole.rank() != first_row.rank() || whole.rank() != other_rows.rank() {
        return Ok(None);
    }
    let axes: Vec<usize> =
        (0..whole.rank()).filter(|&axis| whole.dims()[axis] != first_row.dims()[axis]).collect();
    match axes[..] {
        [axis] => {
            let joined = Tensor::cat(&[first_row, other_rows], axis)?;
            let first = |output: &Tensor| output.narrow(axis, 0, first_row.dim(axis)?);
            // At one shape rounding is the same, so this shows even a faint dependence on other rows.
            let mixes =
                differ(&first(whole)?, &first(other_company)?, 0.0)? || differ(whole, &joined, ROUNDING)?;
            Ok((!mixes).then_some(Split::Rows))
        }
        // A zero may be a hinge that no pair of these rows sets off.
        [] if elements(whole)?.iter().all(|&value| value == 0.0) => Ok(None),
        [] if !differ(whole, other_company, 0.0)? && !differ(whole, first_row, 0.0)? => {
            Ok(Some(Split::Constant))
        }
        [] => Ok((!differ(whole, &(first_row + other_rows)?, ROUNDING)?).then_some(Split::Sum)),
        _ => Ok(None),
    }
}

/// The outer `None` is for inputs that the module cannot take.
fn try_draw(bench: &mut Bench, rows: usize, draw: Draw) -> Result<Option<Option<Vec<Split>>>> {
    let inputs = bench.inputs(rows, draw)?;
    bench.rows = 0..rows;
    let whole = bench.outputs(&inputs, true)?;
    for output in &whole {
        if elements(output)?.iter().any(|value| value.is_nan()) {
            return Ok(None);
        }
    }
    let first = bench.narrow(&inputs, rows, 0..1)?;
    let strangers = bench.inputs(rows - 1, Draw { seed: 1, ..draw })?;
    let other_company = bench.outputs(&bench.join(&[&first, &strangers])?, true)?;
    bench.rows = 0..1;
    let first_row = bench.outputs(&first, true)?;
    bench.rows = 1..rows;
    let other_rows = bench.outputs(&bench.narrow(&inputs, rows, 1..rows)?, true)?;

    let mut splits = Vec::new();
    for (index, whole) in whole.iter().enumerate() {
        let related = [&first_row[index], &other_rows[index], &other_company[index]];
        let Some(split) = split_of(whole, related)? else { return Ok(Some(None)) };
        splits.push(split);
    }
    Ok(Some(Some(splits)))
}

/// What earlier checks found, by the small batch that they ran.
pub(super) type Verdicts = HashMap<[Signature; 2], Option<Vec<Split>>>;

/// How each output of the whole batch follows from the pieces', if they all do. `cut` shrinks as the pieces do.
pub(super) fn check(
    instance: &Instance,
    model: &CostModel,
    cut: &Family,
    probing: &Probing,
    backend: &Backend,
    verdicts: &mut Verdicts,
) -> Result<Option<Vec<Split>>> {
    let cost = model.at(cut.full.rows());
    if cut.is_fixed() {
        return Ok(Some(vec![Split::Constant; cost.outputs.len()]));
    }
    let shrinks_as_probed = cut.axis(0) == Some(0) && !model.family.is_fixed();
    if shrinks_as_probed && !model.is_linear() {
        return Ok(None);
    }

    let rows = cut.rows.min(CHECKED_ROWS);
    let share = (cost.running + 8 * cut.full.input_bytes()) / cut.rows as u64 * rows as u64;
    let needed = 2 * WeightBytes::of(instance).all + share;
    probing.run(backend, |room| {
        probing.note_held(needed);
        require_room(instance.name(), needed, room)?;
        // One row tells apart two ways to shrink that meet at `rows`.
        let tried = [cut.at(rows), cut.at(1)];
        if let Some(verdict) = verdicts.get(&tried) {
            return Ok(verdict.clone());
        }
        probing.report(|| format!("checking whether the batch may be cut for {}", instance.title()));
        let mut bench = Bench::new(instance, cut, DType::F32, room)?;
        for draw in DRAWS {
            if let Some(verdict) = attempt(|| try_draw(&mut bench, rows, draw))? {
                verdicts.insert(tried, verdict.clone());
                return Ok(verdict);
            }
        }
        Ok(None)
    })
}
