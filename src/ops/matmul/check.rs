//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::Gemm;
use crate::Result;
use crate::backend::Array;
use crate::backend::check::{Case, Draw};

pub(crate) const CASES: &[Case] = &[("matrix product", gemm)];

fn gemm(d: &mut Draw) -> Result<Vec<Array>> {
    let m = d.size(20, 700);
    let n = d.size(80, 640);
    let k = d.size(40, 600);
    let flip_a = d.flip();
    let flip_b = d.flip();
    let accumulate = d.flip();
    let a = d.activation(&if flip_a { [k, m] } else { [m, k] })?;
    let b_type = if d.flip() && d.backend.kernels().mixes_types() { DType::F32 } else { d.dtype };
    let b = d.typed(&if flip_b { [n, k] } else { [k, n] }, b_type)?;
    let out = match (accumulate, d.flip()) {
        (_, true) => d.wide(&[m, n])?,
        (true, false) => d.activation(&[m, n])?,
        (false, false) => d.output(&[m, n])?,
    };
    let bias = Some(d.wide(&[n])?).filter(|_| d.flip() && !accumulate);
    let [a, b] = [(&a, flip_a), (&b, flip_b)].map(|(x, flip)| if flip { x.matrix().t() } else { x.matrix() });
    d.backend.run(Gemm { a, b, bias: bias.as_ref(), out: &out, accumulate })?;
    Ok(vec![out])
}
