//! Against the portable form, at sizes that take Winograd's method and cross each of its blocks.

use candle_core::DType;

use super::pays;
use crate::Result;
use crate::backend::check::{Case, Draw, Pair};
use crate::backend::{Array, Backend, Window};
use crate::ops::conv::{Conv, ConvInputGradient, ConvWeightGradient};

/// Values with every bit of an f32, so that rounding in the transforms shows.
fn values(d: &mut Draw, dims: &[usize], dtype: DType) -> Result<Array> {
    d.filled(dims, dtype, |key, index| key.uniform(index) - 0.5)
}

fn passes(d: &mut Draw, x_dims: [usize; 4], filters: usize, padding: usize) -> Result<Vec<Array>> {
    let [images, height, width, channels] = x_dims;
    let window = Window { size: 3, stride: 1, padding };
    let y_dims = [images, window.positions(height), window.positions(width), filters];
    assert!(pays(y_dims, channels) && pays(x_dims, filters));
    let x = &values(d, &x_dims, d.dtype)?;
    let dy = &values(d, &y_dims, d.dtype)?;
    let weight = &values(d, &[filters, channels, 3, 3], DType::F32)?;
    let y = d.output(&y_dims)?;
    let accumulate = padding != 1;
    let dx = if accumulate { values(d, &x_dims, d.dtype)? } else { d.output(&x_dims)? };
    let dweight = values(d, weight.dims(), DType::F32)?;
    d.backend.run(Conv { window, x, weight, y: &y })?;
    d.backend.run(ConvInputGradient { window, dy, weight, dx: &dx, accumulate })?;
    d.backend.run(ConvWeightGradient { window, x, dy, dweight: &dweight })?;
    Ok(vec![y, dx, dweight])
}

fn assert_right(backend: &Backend, cases: &[Case], dtypes: &[DType]) {
    Pair { subject: backend, reference: &Backend::portable() }.assert_agree(&[cases], dtypes, 1);
}

#[test]
fn every_pass_is_right_with_ragged_tiles_and_any_padding() {
    let cases: &[Case] = &[
        ("no padding", |d| passes(d, [6, 11, 13, 32], 48, 0)),
        ("the usual padding", |d| passes(d, [5, 14, 9, 64], 64, 1)),
        ("full padding", |d| passes(d, [45, 3, 4, 80], 32, 2)),
    ];
    for backend in Backend::each_cpu_level([1, 70, 3]) {
        assert_right(&backend, cases, &[DType::F32]);
    }
    assert_right(&Backend::two_cores(), cases, &[DType::BF16, DType::F16]);
}

#[test]
fn every_pass_is_right_in_pairs_of_bf16() {
    let cases: &[Case] = &[
        ("odd sides, and an odd number of tiles", |d| passes(d, [7, 11, 11, 160], 128, 0)),
        ("several blocks of channels", |d| passes(d, [11, 7, 7, 128], 224, 1)),
    ];
    assert_right(&Backend::in_pairs(3), cases, &[DType::BF16]);
}

#[test]
fn many_channels_are_taken_a_block_at_a_time() {
    let case: Case = ("wide", |d| passes(d, [8, 8, 8, 272], 208, 1));
    assert_right(&Backend::two_cores(), &[case], &[DType::F32]);
}
