//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use candle_core::{Device, Tensor};

use super::{Activate, ActivateGradient, Dropout, Function, TANH_CUBIC, TANH_SCALE};
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, keep_where, load, relu, sigmoid, times};
use crate::random::Key;

/// The distribution function that SiLU or a GELU multiplies `x` by, and its derivative.
fn distribution(function: Function, x: &Tensor) -> Result<[Tensor; 2]> {
    Ok(match function {
        Function::Gelu => {
            let below = ((x * FRAC_1_SQRT_2)?.erf()? + 1.0)? / 2.0;
            [below?, ((x.sqr()? / -2.0)?.exp()? / TAU.sqrt())?]
        }
        Function::GeluTanh => {
            let square = times(&x.sqr()?, TANH_CUBIC)?;
            let tanh = times(&(x * (&square + 1.0)?)?, TANH_SCALE)?.tanh()?;
            let inner_slope = times(&square.affine(3.0, 1.0)?, TANH_SCALE)?;
            [tanh.affine(0.5, 0.5)?, (tanh.sqr()?.affine(-0.5, 0.5)? * inner_slope)?]
        }
        _ => [sigmoid(x)?, (sigmoid(x)? * sigmoid(&x.neg()?)?)?],
    })
}

impl PortableForm for Activate<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { function, x, y } = *self;
        let x = &load(x)?;
        y.store(&match function {
            Function::Relu => relu(x)?,
            Function::Tanh => x.tanh()?,
            Function::Sigmoid => sigmoid(x)?,
            Function::Silu | Function::Gelu | Function::GeluTanh => (x * &distribution(function, x)?[0])?,
        })
    }
}

impl PortableForm for ActivateGradient<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { function, saved, dy, dx } = *self;
        let saved = &load(saved)?;
        let dy = &load(dy)?;
        dx.store(&match function {
            Function::Relu => keep_where(&saved.gt(0.0)?, dy)?,
            Function::Tanh => (dy * (1.0 - saved.sqr()?)?)?,
            Function::Sigmoid => (dy * (saved - saved.sqr()?)?)?,
            Function::Silu | Function::Gelu | Function::GeluTanh => {
                let [below, density] = distribution(function, saved)?;
                (dy * (below + (saved * density)?)?)?
            }
        })
    }
}

impl PortableForm for Dropout<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { key, rate, x, y } = *self;
        let kept = (0..x.len() as u64).map(|index| u8::from(key.uniform(index) >= rate));
        let kept = Tensor::from_iter(kept, &Device::Cpu)?.reshape(x.dims())?;
        y.store(&keep_where(&kept, &times(&load(x)?, 1.0 / (1.0 - rate))?)?)
    }
}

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
