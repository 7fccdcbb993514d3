//! In Candle's own operations.

use candle_core::Tensor;

use super::{Gru, GruGradient};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{choose, rows, sigmoid};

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
        let gates = rows(gates)?.chunk(4, 1)?;
        let state = rows(state)?;
        let dnext = rows(dnext)?;
        let reset = &gates[0];
        let update = &gates[1];
        let new = &gates[2];
        let hidden = &gates[3];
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
