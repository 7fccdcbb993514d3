//! Finds the matrix product that Candle gets wrong on the CPU, which a frozen block's audit would never show.
//!
//! Given a right operand that is broadcast over the batch, as in `Linear`, Candle stacks the left operand's
//! matrices into one without checking that their rows are adjacent. If it is transposed, every matrix but
//! the first is read from the wrong place.

use candle_core::{DType, Tensor};

use super::bench::{Bench, Draw, differ};
use super::cost::CostModel;
use super::module::Instance;
use super::probe::{CHECKED_ROWS, attempt};
use super::watching::watched;
use crate::{Bytes, Error, Result};

const ADVICE: &str =
    "Candle's matrix product is wrong for a transposed left operand: call `contiguous()` on it first";

/// Whether the matrices of `left` lie one after another, but not row by row.
fn is_misread(left: &Tensor) -> bool {
    let Some((batch, &[rows, columns])) = left.dims().split_last_chunk() else { return false };
    let strides = left.stride();
    let batch_stride =
        batch.iter().zip(strides).rev().find(|(size, _)| **size > 1).map(|(_, &stride)| stride);
    batch_stride == Some(rows * columns) && strides[batch.len()] != columns
}

/// Whether `right` is one matrix, repeated for each of `left`'s.
fn is_broadcast_for(right: &Tensor, left: &Tensor) -> bool {
    let batch = left.rank() - 2;
    right.rank() == left.rank()
        && right.dtype() == left.dtype()
        && right.dims()[..batch] == left.dims()[..batch]
        && right.dims()[batch] == left.dims()[batch + 1]
        && (0..batch).all(|axis| right.stride()[axis] == 0 || right.dims()[axis] == 1)
}

/// The shape of a left operand whose wrong product is in the graph of `output`.
fn wrong_product_in(output: &Tensor) -> Result<Option<Vec<usize>>> {
    let nodes = output.sorted_nodes();
    for left in nodes.iter().filter(|node| is_misread(node)) {
        for right in nodes.iter().filter(|node| is_broadcast_for(node, left)) {
            let Ok(given) = left.detach().matmul(&right.detach()) else { continue };
            if !differ(&left.detach().contiguous()?.matmul(&right.detach())?, &given, 1e-3)? {
                continue;
            }
            for node in &nodes {
                if !differ(&given, node, 0.0)? {
                    return Ok(Some(left.dims().to_vec()));
                }
            }
        }
    }
    Ok(None)
}

/// Proof, where Candle's graph reaches the product.
fn search_graph(bench: &Bench, rows: usize) -> Result<Option<Vec<usize>>> {
    let inputs = bench.inputs(rows, Draw::USUAL)?;
    let floats = inputs.iter().map(|input| input.dtype().is_float());
    let tracked = bench.weights.iter().map(|_| true).chain(floats).collect();
    let outputs = bench.run(&inputs, false, tracked)?.0.outputs;
    let search = move || outputs.iter().find_map(|output| wrong_product_in(output).transpose()).transpose();
    Ok(watched(bench.instance.name(), bench.limits, search)?.0)
}

/// The fault's mark, for a graph that a fused operation cuts. Equal rows give unequal outputs, and the last
/// row's output depends on the first row but not on the one before it, unlike a sequence's.
fn has_symptoms(bench: &Bench) -> Result<bool> {
    let row = |seed| bench.inputs(1, Draw { seed, mixed_integers: true, ..Draw::USUAL });
    let usual = row(0)?;
    let odd = row(1)?;
    let with_odd_row = |place: Option<usize>| {
        let rows: Vec<&[Tensor]> =
            (0..CHECKED_ROWS).map(|row| &if Some(row) == place { &odd } else { &usual }[..]).collect();
        let mut inputs = bench.join(&rows)?;
        // What does not shrink must stay the same too.
        for (index, input) in
            inputs.iter_mut().enumerate().filter(|(index, _)| bench.family.axis(*index).is_none())
        {
            *input = usual[index].clone();
        }
        bench.outputs(&inputs, false)
    };
    let equal = with_odd_row(None)?;
    let odd_first = with_odd_row(Some(0))?;
    let odd_before_last = with_odd_row(Some(CHECKED_ROWS - 2))?;
    for (index, output) in equal.iter().enumerate() {
        let Some(size) = output.dims().first().filter(|size| size.is_multiple_of(CHECKED_ROWS)) else {
            continue;
        };
        let per_row = size / CHECKED_ROWS;
        let last = |outputs: &[Tensor]| outputs[index].narrow(0, size - per_row, per_row);
        if differ(&output.narrow(0, 0, per_row)?, &last(&equal)?, 1e-3)?
            && differ(&last(&equal)?, &last(&odd_first)?, 1e-3)?
            && !differ(&last(&equal)?, &last(&odd_before_last)?, 0.0)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Takes no more than `room`. Symptoms alone count only if `by_symptoms`.
pub(super) fn check(instance: &Instance, model: &CostModel, by_symptoms: bool, room: Bytes) -> Result<()> {
    let name = instance.name();
    let rows = model.family.rows.min(CHECKED_ROWS);
    let bench = Bench::new(instance, &model.family, DType::F32, room)?;

    // A frozen module's graph was never planned for. It holds at most all that a forward ever allocates.
    let forward = attempt(|| Ok(Some(bench.run(&bench.inputs(rows, Draw::USUAL)?, false, Vec::new())?.1)))?;
    let has_room = forward.is_some_and(|usage| Bytes::new(model.probed + usage.turnover) <= room);
    if has_room && let Some(dims) = attempt(|| search_graph(&bench, rows))? {
        return Err(Error::Model(format!(
            "`{name}` multiplies a transposed tensor of shape {dims:?}. {ADVICE}"
        )));
    }
    if by_symptoms && !model.family.is_fixed() && attempt(|| has_symptoms(&bench).map(Some))? == Some(true) {
        return Err(Error::Model(format!(
            "in `{name}`, later rows of a batch are computed from the first row's input. {ADVICE}. \
             If this is meant, pass this block's name to TrainerBuilder::skip_audit"
        )));
    }
    Ok(())
}
