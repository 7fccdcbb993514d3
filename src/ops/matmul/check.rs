//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::DType;

use super::{Gemm, SlabProduct};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add, load, matrix, rows};
use crate::backend::{Array, Matrix, Padding};
use crate::ops::quantise::check::values;
use crate::ops::quantise::{Code, Slab};

impl PortableForm for Gemm<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { a, b, bias, out, accumulate } = *self;
        let mut product = matrix(a)?.matmul(&matrix(b)?)?;
        if let Some(bias) = bias {
            product = product.broadcast_add(&load(bias)?)?;
        }
        if accumulate { add(out, &product) } else { out.store(&product) }
    }
}

impl PortableForm for SlabProduct<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { a, slab, transposed, bias, further, out, accumulate } = *self;
        let weight = if transposed { values(slab)?.t()?.contiguous()? } else { values(slab)? };
        let mut product = matrix(a)?.matmul(&weight)?;
        if let Some(bias) = bias {
            product = product.broadcast_add(&load(bias)?)?;
        }
        if let Some([left, right]) = further {
            product = (product + matrix(left)?.matmul(&matrix(right)?)?)?;
        }
        if accumulate {
            product = (product + matrix(out)?)?;
        }
        let whole = rows(out.array)?;
        whole.slice_set(&product, 1, out.first_column)?;
        out.array.store(&whole)
    }
}

pub(crate) const CASES: &[Case] = &[
    ("matrix product", gemm),
    ("product with a weight", |d| {
        let sizes = [d.size(20, 400), d.size(150, 640), d.size(150, 600)];
        slab_product(d, sizes)
    }),
    // The CPU packs such a weight once.
    ("product of many rows with a weight", |d| {
        let sizes = [1000 + d.below(200), d.size(80, 200), 250 + d.below(50)];
        slab_product(d, sizes)
    }),
    ("products that skip padding", with_padding),
    ("product of a few rows", super::thin::case),
];

pub(crate) const LAYERS: &[Case] = &[
    ("linear, 2,048 rows of 576 to 1,536", |d| linear(d, [2048, 576, 1536])),
    ("linear, 80 rows of 500 to 3,000", |d| linear(d, [80, 500, 3000])),
    ("linear, 2,048 rows of 576 to 8", |d| linear(d, [2048, 576, 8])),
    ("linear, 128 rows of 256 to 50,257", |d| linear(d, [128, 256, 50_257])),
];

/// A layer's three products.
fn linear(d: &mut Draw, [rows, inputs, outputs]: [usize; 3]) -> Result<Vec<Array>> {
    let x = d.activation(&[rows, inputs])?;
    let weight = d.activation(&[outputs, inputs])?;
    let bias = d.wide(&[outputs])?;
    let dy = d.activation(&[rows, outputs])?;
    let y = d.output(dy.dims())?;
    let dx = d.output(x.dims())?;
    let dweight = d.wide(weight.dims())?;
    let [x, weight, dy] = [&x, &weight, &dy].map(Array::matrix);
    d.backend.run(Gemm { a: x, b: weight.t(), bias: Some(&bias), out: &y, accumulate: false })?;
    d.backend.run(Gemm { a: dy, b: weight, bias: None, out: &dx, accumulate: false })?;
    d.backend.run(Gemm { a: dy.t(), b: x, bias: None, out: &dweight, accumulate: true })?;
    Ok(vec![y, dx, dweight])
}

fn gemm(d: &mut Draw) -> Result<Vec<Array>> {
    let m = d.size(20, 700);
    let n = d.size(80, 640);
    let k = d.size(40, 600);
    let flip_a = d.flip();
    let flip_b = d.flip();
    let accumulate = d.flip();
    let a = d.activation(&if flip_a { [k, m] } else { [m, k] })?;
    let b_type = if d.flip() && d.backend.kernels().mixes_types() { DType::F32 } else { d.dtype };
    let b = d.precise(&if flip_b { [n, k] } else { [k, n] }, b_type)?;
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

fn slab_product(d: &mut Draw, [m, n, k]: [usize; 3]) -> Result<Vec<Array>> {
    let transposed = d.flip();
    let accumulate = d.flip();
    let [before, after] = [d.below(3) * 4, d.below(9)];
    let a = d.activation(&[m, before + k])?;
    let stored = if transposed { [n, k] } else { [k, n] };

    // A back end that takes no other form is given the same values, decoded.
    let code = [None, Some(Code::Int8), Some(Code::Nf4)][d.below(3)].filter(|_| d.dtype == DType::F32);
    let other_type = [DType::F32, DType::BF16, DType::F16][d.below(3)];
    let mixes = d.backend.kernels().mixes_types();
    let mut slab = Slab::dense(if code.is_none() && other_type != DType::F32 {
        d.typed(&stored, if mixes { other_type } else { d.dtype })?
    } else {
        d.precise(&stored, if mixes && code.is_none() { DType::F32 } else { d.dtype })?
    });
    if let Some(code) = code {
        slab = d.backend.encode(&slab.array, code, 0)?;
        if !mixes {
            slab = Slab::dense(d.backend.decode(slab, d.dtype)?);
        }
    }

    let dims = [m, before + n + after];
    let whole = if d.flip() { d.wide(&dims)? } else { d.activation(&dims)? };
    let bias = Some(d.wide(&[n])?).filter(|_| d.flip());
    let a = a.matrix().columns(before..before + k);
    let out = whole.matrix().columns(before..before + n);
    let rank = d.size(16, 300);
    let left = d.activation(&[m, rank])?;
    let right =
        d.precise(&if transposed { [n, rank] } else { [rank, n] }, if mixes { DType::F32 } else { d.dtype })?;
    let further = d.flip().then_some([left.matrix(), Matrix { transposed, ..right.matrix() }]);
    d.backend.run(SlabProduct {
        a,
        slab: &slab,
        transposed,
        bias: bias.as_ref(),
        further,
        out,
        accumulate,
    })?;
    Ok(vec![whole])
}

/// The skipped rows are zeros, so a form that does not skip them gives the same.
fn with_padding(d: &mut Draw) -> Result<Vec<Array>> {
    let [rows, inputs, outputs] = [d.size(30, 1400), d.size(40, 300), d.size(80, 600)];
    let (length, before, period) = (1 + d.below(9), d.below(20), 1 + d.below(4) as u64);
    let is_marked = |row: u64| (row * row / 7).is_multiple_of(period);
    let marks = d.filled(&[rows], DType::U32, |_, row| if is_marked(row) { 3.0 } else { 1.0 })?;
    let is_skipped = |row: u64| is_marked(row) && !(row as usize + before).is_multiple_of(length);
    let mut gradient = |width: usize| {
        d.filled(&[rows, width], d.dtype, |key, index| match is_skipped(index / width as u64) {
            true => 0.0,
            false => (key.uniform(index) * 16.0).floor() / 8.0 - 1.0,
        })
    };
    let (dy, dhidden) = (gradient(outputs)?, gradient(5)?);
    let down = d.activation(&[5, inputs])?;
    let further = d.flip().then_some([dhidden.matrix(), down.matrix()]);
    let a = Matrix { padding: Some(&Padding { marks, mark: 3, length, before }), ..dy.matrix() };
    let (x, weight) = (d.activation(&[rows, inputs])?, d.activation(&[outputs, inputs])?);
    let accumulate = d.flip();
    let dx = if accumulate { d.activation(x.dims())? } else { d.output(x.dims())? };
    let dweight = d.wide(weight.dims())?;
    let slab = &Slab::dense(weight);
    d.backend.run(SlabProduct {
        a,
        slab,
        transposed: false,
        bias: None,
        further,
        out: dx.matrix(),
        accumulate,
    })?;
    d.backend.run(Gemm { a: a.t(), b: x.matrix(), bias: None, out: &dweight, accumulate })?;
    Ok(vec![dx, dweight])
}
