//! In Candle's own operations.

use super::{SiluGate, SiluGateGradient};
use crate::Result;
use crate::backend::PortableForm;
use crate::backend::portable::{load, sigmoid};

impl PortableForm for SiluGate<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { gate, up, y } = *self;
        y.store(&(load(gate)?.silu()? * load(up)?)?)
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
