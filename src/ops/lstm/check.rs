//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{LstmGradient, LstmMemory, LstmStep};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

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
