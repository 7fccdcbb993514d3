//! Random cases, on which the forms must agree.

use super::{SiluGate, SiluGateGradient};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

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
