//! The CUDA back end on the emulator.

use candle_core::DType;

use super::{ACTIVATION_TYPES, array, assert_matches_portable};
use crate::backend::check::{Pair, ROUNDS};
use crate::backend::cuda::emulator::Emulator;
use crate::backend::{Backend, Operation, Window, total};
use crate::ops::CASES;
use crate::ops::batch_norm::Moments;
use crate::ops::conv::{self, Conv};
use crate::ops::cross_entropy::CrossEntropy;
use crate::ops::matmul::Gemm;
use crate::ops::update::SumSquares;
use crate::testing::cpu;

#[test]
fn every_kernel_matches_its_portable_form() {
    assert_matches_portable(CASES, &Backend::emulated_cuda(), 12);
}

#[test]
fn a_gpu_that_computes_as_the_emulator_does_passes_the_users_check() {
    let gpu = Emulator::new(Some(i32::MAX)).backend();
    Pair { subject: &gpu, reference: &cpu() }.assert_agree(CASES, ACTIVATION_TYPES, ROUNDS);
}

#[test]
fn convolutions_are_right_one_image_at_a_time() {
    assert_matches_portable(&[conv::check::CASES], &Emulator::new(None).patch_elements(0).backend(), 4);
}

#[test]
fn convolutions_are_right_when_the_library_takes_only_part_of_a_batch_or_none() {
    for batch in [1, 0] {
        assert_matches_portable(&[conv::check::CASES], &Emulator::new(Some(batch)).backend(), 4);
    }
}

#[test]
fn sixteen_bit_values_round_as_on_the_cpu() {
    let backend = Backend::emulated_cuda();
    // Every bf16 and f16 exponent, at ties and on both sides of them.
    let low_bits = [0, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000];
    let values: Vec<f32> =
        (0..1 << 16).flat_map(|high| low_bits.map(|low| f32::from_bits(high << 16 | low))).collect();
    let wide = array(&backend, &[values.len()], DType::F32, &values);
    for dtype in [DType::BF16, DType::F16] {
        let narrow = backend.copy(&wide, dtype).unwrap();
        let got = backend.copy(&narrow, DType::F32).unwrap().read::<f32>().unwrap();
        let expected = array(&backend, wide.dims(), dtype, &values).read::<f32>().unwrap();
        for ((got, expected), value) in got.iter().zip(expected).zip(&values) {
            let same = got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan());
            assert!(same, "{value:e} as {dtype:?} gave {got:e}, not {expected:e}");
        }
    }
}

#[test]
fn more_arrays_than_one_launch_takes_are_stacked_in_order() {
    let backend = Backend::emulated_cuda();
    for (dtype, width) in [(DType::U8, 1), (DType::U32, 1), (DType::F16, 8)] {
        let value = |index: usize| (index / width % 251) as f32;
        let parts: Vec<_> = (0..300)
            .map(|row| array(&backend, &[1, width], dtype, &vec![value(row * width); width]))
            .collect();
        let expected: Vec<f32> = (0..300 * width).map(value).collect();
        assert_eq!(backend.stack(&parts).unwrap().read::<f32>().unwrap(), expected);
    }
}

#[test]
fn a_product_over_nothing_is_its_bias_or_zero() {
    let backend = Backend::emulated_cuda();
    let [a, b] = [[2, 0], [0, 2]].map(|dims| backend.empty(&dims, DType::F32).unwrap());
    let row = array(&backend, &[2], DType::F32, &[1.0, 2.0]);
    for (bias, expected) in [(None, [0.0; 4]), (Some(&row), [1.0, 2.0, 1.0, 2.0])] {
        let out = array(&backend, &[2, 2], DType::F32, &[f32::NAN; 4]);
        backend.run(Gemm { a: a.matrix(), b: b.matrix(), bias, out: &out, accumulate: false }).unwrap();
        assert_eq!(out.read::<f32>().unwrap(), expected);
    }
}

#[test]
fn an_overflow_reaches_the_totals_and_a_masked_logit_does_not() {
    let backend = Backend::emulated_cuda();
    let loss = |odd: f32| {
        // Two threads share the row, and one of them sees only the odd values.
        let values: Vec<f32> = (0..64).map(|class| if class % 2 == 1 { odd } else { 0.0 }).collect();
        let logits = &array(&backend, &[1, 64], DType::F32, &values);
        let totals = &backend.zeros(&[total::COUNT], DType::F64).unwrap();
        let targets = &array(&backend, &[1], DType::U32, &[0.0]);
        backend.run(CrossEntropy::plain(logits, targets, Some(1.0), totals)).unwrap();
        backend.run(SumSquares { arrays: std::slice::from_ref(logits), scale: 1.0, totals }).unwrap();
        let totals = totals.read::<f64>().unwrap();
        (totals[total::LOSS], totals[total::SQUARES])
    };
    let (masked, squares) = loss(f32::NEG_INFINITY);
    assert!((masked - 32f64.ln()).abs() < 1e-6 && (squares - 31.0 / 32.0).abs() < 1e-6);
    for overflow in [f32::INFINITY, f32::NAN] {
        let (loss, squares) = loss(overflow);
        assert!(!loss.is_finite() && !squares.is_finite());
    }
}

#[test]
fn workspaces_never_fall_as_a_batch_grows_and_stay_bounded() {
    for library_batch in [None, Some(i32::MAX)] {
        let sizer = Emulator::new(library_batch).backend().sizer();
        let window = Window { size: 3, stride: 1, padding: 1 };
        let weight = &sizer.empty(&[64, 64, 3, 3], DType::F32).unwrap();
        let mut last = [0; 2];
        for images in 1..600 {
            let x = &sizer.empty(&[images, 56, 56, 64], DType::BF16).unwrap();
            let calls: [&dyn Operation; 2] =
                [&Conv { window, x, weight, y: x }, &Moments { x, sums: weight }];
            let sizes = calls.map(|call| sizer.kernels().workspace(call));
            assert!(sizes[0] >= last[0] && sizes[1] >= last[1], "{sizes:?} after {last:?}");
            last = sizes;
        }
        assert!(last[0] < 161 << 20 && last[1] < 3 << 20, "{last:?}");
    }
}
