//! Random cases, on which the forms must agree.

use super::{Activate, ActivateGradient, Dropout, Function};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::random::Key;

pub(crate) const CASES: &[Case] =
    &[("activations and dropout", activations), ("GELU, SiLU and sigmoid", gates)];

fn activations(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 200), d.size(70, 900)];
    let mut outputs = Vec::new();
    for function in [Function::Relu, Function::Tanh] {
        let spread = |key: Key, index| match index {
            3 => f32::NAN,
            _ => key.normal(index).powi(5),
        };
        let x = d.filled(&dims, d.dtype, spread)?;
        let saved = d.activation(&dims)?;
        let dy = d.activation(&dims)?;
        let y = d.over(&x)?;
        let dx = d.over(&dy)?;
        d.backend.run(Activate { function, x: &x, y: &y })?;
        d.backend.run(ActivateGradient { function, saved: &saved, dy: &dy, dx: &dx })?;
        outputs.extend([y, dx]);
    }
    let x = d.activation(&dims)?;
    let y = d.over(&x)?;
    d.backend.run(Dropout { key: d.next(), rate: 0.3, x: &x, y: &y })?;
    outputs.push(y);
    Ok(outputs)
}

fn gates(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 30), d.size(70, 700)];
    let mut outputs = Vec::new();
    for function in [Function::Sigmoid, Function::Silu, Function::Gelu, Function::GeluTanh] {
        let spread = |key: Key, index| match index {
            3 => f32::NAN,
            4 => -200.0,
            _ => key.normal(index) * 4.0,
        };
        let x = d.filled(&dims, d.dtype, spread)?;
        let dy = d.activation(&dims)?;
        let dx = d.over(&dy)?;
        d.backend.run(ActivateGradient { function, saved: &x, dy: &dy, dx: &dx })?;
        let y = d.over(&x)?;
        d.backend.run(Activate { function, x: &x, y: &y })?;
        outputs.extend([y, dx]);
    }
    Ok(outputs)
}
