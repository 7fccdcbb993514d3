//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{LstmGradient, LstmMemory, LstmStep};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, choose, column_blocks, rows, sigmoid};

impl PortableForm for LstmStep<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, input, hidden, state, next, next_cell } = *self;
        let sums = (rows(input)? + rows(hidden)?)?.chunk(4, 1)?;
        let old = rows(of.cell)?;
        let gates = [sigmoid(&sums[0])?, sigmoid(&sums[1])?, sums[2].tanh()?, sigmoid(&sums[3])?];
        let cell = ((&gates[1] * &old)? + (&gates[0] * &gates[2])?)?;
        of.gates.store(&Tensor::cat(&gates, 1)?)?;
        next.store(&choose(of.mask, &(&gates[3] * cell.tanh()?)?, &rows(state)?)?)?;
        next_cell.store(&choose(of.mask, &cell, &old)?)
    }
}

impl PortableForm for LstmGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { of, dnext, dnext_cell, dgates, dstate, dcell } = *self;
        let old = rows(of.cell)?;
        let dnext = rows(dnext)?;
        let dnext_cell = rows(dnext_cell)?;
        let [input, forget, new, output] = &column_blocks(&rows(of.gates)?)?;
        let slope = |gate: &Tensor| gate * (1.0 - gate)?;
        let squashed = ((forget * &old)? + (input * new)?)?.tanh()?;
        let total = (&dnext_cell + ((&dnext * output)? * (1.0 - squashed.sqr()?)?)?)?;
        let parts = [
            ((&total * new)? * slope(input)?)?,
            ((&total * old)? * slope(forget)?)?,
            ((&total * input)? * (1.0 - new.sqr()?)?)?,
            ((&dnext * squashed)? * slope(output)?)?,
        ];
        let gradient = Tensor::cat(&parts, 1)?;
        dgates.store(&choose(of.mask, &gradient, &gradient.zeros_like()?)?)?;
        dstate.store(&choose(of.mask, &dnext.zeros_like()?, &dnext)?)?;
        dcell.store(&choose(of.mask, &(total * forget)?, &dnext_cell)?)
    }
}

pub(crate) const CASES: &[Case] = &[("LSTM", lstm)];

fn lstm(d: &mut Draw) -> Result<Vec<Array>> {
    let rows = d.size(7, 40);
    let width = d.size(40, 700);
    let [one, four] = [1, 4].map(|times| [rows, times * width]);
    let input = &d.activation(&four)?;
    let hidden = &d.activation(&four)?;
    let state = &d.activation(&one)?;
    let mask = Some(d.integers(&[rows], DType::U32, 3)?).filter(|_| d.flip());
    let of = LstmMemory { gates: &d.over(hidden)?, cell: &d.activation(&one)?, mask: mask.as_ref() };
    let next = d.output(&one)?;
    let next_cell = d.output(&one)?;
    d.backend.run(LstmStep { of, input, hidden, state, next: &next, next_cell: &next_cell })?;
    let dnext = &d.activation(&one)?;
    let dnext_cell = &d.activation(&one)?;
    let dgates = d.over(of.gates)?;
    let dstate = d.over(dnext)?;
    let dcell = d.over(dnext_cell)?;
    d.backend.run(LstmGradient { of, dnext, dnext_cell, dgates: &dgates, dstate: &dstate, dcell: &dcell })?;
    Ok(vec![next, next_cell, dgates, dstate, dcell])
}
