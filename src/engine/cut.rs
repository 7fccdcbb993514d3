//! Whether micro-batches give the whole batch's loss, from what a pass does at each of the two sizes.

use crate::Result;
use crate::ops::{Array, Backend};
use crate::tape::{Cut, Probing, Split, Use};

/// One sizing pass over some number of rows.
pub(crate) struct Uses {
    pub rows: usize,
    pub all: Vec<Use>,
}

/// Each loss must have terms in proportion to the rows, or be a module's sum over them. A sum may go nowhere else.
pub(crate) fn is_exact(whole: &Uses, piece: &Uses, probing: &Probing, backend: &Backend) -> Result<bool> {
    if whole.all.len() != piece.all.len() {
        return Ok(false);
    }
    let identity = |array: &Array| array.allocation().0;
    let mut sums = Vec::new();
    let mut unused_sums = Vec::new();
    for pair in whole.all.iter().zip(&piece.all) {
        match pair {
            (Use::Loss(terms), Use::Loss(piece_terms)) => {
                let proportional =
                    terms.len().saturating_mul(piece.rows) == piece_terms.len().saturating_mul(whole.rows);
                if !proportional && !sums.contains(&identity(terms)) {
                    return Ok(false);
                }
                unused_sums.retain(|&sum| sum != identity(terms));
            }
            (&Use::Mean(count), &Use::Mean(piece_count)) => {
                if count.saturating_mul(piece.rows) != piece_count.saturating_mul(whole.rows) {
                    return Ok(false);
                }
            }
            (Use::Module(call), Use::Module(piece_call)) => {
                if call.inputs.iter().any(|input| sums.contains(&identity(input))) {
                    return Ok(false);
                }
                let input_dims = piece_call.inputs.iter().map(|input| input.dims().to_vec()).collect();
                let cut = Cut { rows: whole.rows, piece_rows: piece.rows, input_dims, probing, backend };
                let Some(splits) = (call.splits)(&cut)? else { return Ok(false) };
                for (output, _) in call.outputs.iter().zip(splits).filter(|(_, split)| *split == Split::Sum) {
                    sums.push(identity(output));
                    unused_sums.push(identity(output));
                }
            }
            (Use::Random(dims), Use::Random(piece_dims)) => {
                let by_rows = dims.first() == Some(&whole.rows) && piece_dims.first() == Some(&piece.rows);
                if !by_rows || dims[1..] != piece_dims[1..] {
                    return Ok(false);
                }
            }
            _ => return Ok(false),
        }
    }
    Ok(unused_sums.is_empty())
}
