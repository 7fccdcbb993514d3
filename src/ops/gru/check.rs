//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::{DType, Tensor};

use super::{Gru, GruGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, choose, column_blocks, rows, sigmoid};

impl PortableForm for Gru<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { input, hidden, state, mask, gates, next } = *self;
        let input = rows(input)?.chunk(3, 1)?;
        let hidden = rows(hidden)?.chunk(3, 1)?;
        let state = rows(state)?;
        let reset = sigmoid(&(&input[0] + &hidden[0])?)?;
        let update = sigmoid(&(&input[1] + &hidden[1])?)?;
        let new = (&input[2] + (&reset * &hidden[2])?)?.tanh()?;
        let mixed = (&new + (&update * (&state - &new)?)?)?;
        gates.store(&Tensor::cat(&[&reset, &update, &new, &hidden[2]], 1)?)?;
        next.store(&choose(mask, &mixed, &state)?)
    }
}

impl PortableForm for GruGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { gates, state, mask, dnext, dinput, dhidden, dstate } = *self;
        let state = rows(state)?;
        let dnext = rows(dnext)?;
        let [reset, update, new, hidden] = &column_blocks(&rows(gates)?)?;
        let slope = |gate: &Tensor| gate * (1.0 - gate)?;
        let dnew = ((&dnext * (1.0 - update)?)? * (1.0 - new.sqr()?)?)?;
        let dupdate = ((&dnext * (state - new)?)? * slope(update)?)?;
        let dreset = ((&dnew * hidden)? * slope(reset)?)?;
        for (out, last) in [(dinput, dnew.clone()), (dhidden, (&dnew * reset)?)] {
            let gradient = Tensor::cat(&[&dreset, &dupdate, &last], 1)?;
            out.store(&choose(mask, &gradient, &gradient.zeros_like()?)?)?;
        }
        dstate.store(&choose(mask, &(&dnext * update)?, &dnext)?)
    }
}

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
    let dinput = &d.output(&three)?;
    let dhidden = &d.output(&three)?;
    let dstate = &d.over(dnext)?;
    d.backend.run(GruGradient { gates, state, mask, dnext, dinput, dhidden, dstate })?;
    Ok(vec![next, dinput.clone(), dhidden.clone(), dstate.clone()])
}
