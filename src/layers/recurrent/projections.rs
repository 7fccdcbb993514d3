//! What every recurrent cell has: one linear map of its input and one of its state, each to all of its gates.

use crate::layers::{Linear, check_ids};
use crate::ops::Array;
use crate::params::{Init, Usage};
use crate::{Parameters, Result, Value};

#[derive(Clone, Copy, Debug)]
pub(super) struct Projections<const GATES: usize> {
    pub input: Linear,
    pub hidden: Linear,
}

impl<const GATES: usize> Projections<GATES> {
    /// Declares them under PyTorch's names. LoRA does not adapt them.
    pub(super) fn new(
        parameters: &mut Parameters,
        [name, suffix]: [&str; 2],
        inputs: usize,
        hidden: usize,
    ) -> Result<Self> {
        let outputs = hidden.saturating_mul(GATES);
        let init = Init::for_fan(hidden);
        let mut declare = |which: &str, width| -> Result<Linear> {
            let [weight, bias] = ["weight", "bias"].map(|kind| format!("{name}.{kind}_{which}{suffix}"));
            let weight = parameters.matrix(weight, &[outputs, width], init, Usage::Product)?;
            Ok(Linear { weight, bias: Some(parameters.weight(bias, &[outputs], init)?) })
        };
        Ok(Self { input: declare("ih", inputs)?, hidden: declare("hh", hidden)? })
    }
}

/// The ids of a `mask`, if there is one. It must have one for each of the `rows`.
pub(super) fn row_mask(mask: Option<Value>, rows: usize, what: &str) -> Result<Option<Array>> {
    mask.map(|mask| check_ids(&mask, &[rows], what).map(|()| mask.array)).transpose()
}
