//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{Gru, GruGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("GRU", gru)];

fn gru(d: &mut Draw) -> Result<Vec<Array>> {
    let rows = d.size(7, 90);
    let width = d.size(40, 700);
    let [one, three, four] = [1, 3, 4].map(|times| [rows, times * width]);
    let input = &d.activation(&three)?;
    let hidden = &d.activation(&three)?;
    let state = &d.activation(&one)?;
    let mask = Some(d.integers(&[rows], DType::U32, 3)?).filter(|_| d.flip());
    let mask = mask.as_ref();
    let gates = &d.output(&four)?;
    let next = d.output(&one)?;
    d.backend.run(Gru { input, hidden, state, mask, gates, next: &next })?;
    let dnext = &d.activation(&one)?;
    let dinput = d.output(&three)?;
    let dhidden = d.output(&three)?;
    let dstate = d.over(dnext)?;
    d.backend.run(GruGradient {
        gates,
        state,
        mask,
        dnext,
        dinput: &dinput,
        dhidden: &dhidden,
        dstate: &dstate,
    })?;
    Ok(vec![next, dinput, dhidden, dstate])
}
