//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use super::{SiluGate, SiluGateGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, load, sigmoid};

impl PortableForm for SiluGate<'_> {
    fn run_portable(&self) -> Result<()> {
        self.y.store(&(load(self.gate)?.silu()? * load(self.up)?)?)
    }
}

impl PortableForm for SiluGateGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { gate, up, dy, dgate, dup } = *self;
        let gate = load(gate)?;
        let up = load(up)?;
        let dy = load(dy)?;
        let open = sigmoid(&gate)?;
        let silu = gate.silu()?;
        dgate.store(&((&dy * up)? * (&open + (&silu * (1.0 - &open)?)?)?)?)?;
        dup.store(&(dy * silu)?)
    }
}

pub(crate) const CASES: &[Case] = &[("SiLU gate", silu_gate)];

fn silu_gate(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 100), d.size(70, 900)];
    let gate = &d.filled(&dims, d.dtype, |key, index| key.normal(index).powi(3))?;
    let up = &d.activation(&dims)?;
    let dy = &d.activation(&dims)?;
    let y = d.output(&dims)?;
    d.backend.run(SiluGate { gate, up, y: &y })?;
    let dgate = d.over(gate)?;
    let dup = d.over(up)?;
    d.backend.run(SiluGateGradient { gate, up, dy, dgate: &dgate, dup: &dup })?;
    Ok(vec![y, dgate, dup])
}
