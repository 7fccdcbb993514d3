//! What the user's check makes of GPUs that are sound, and of some that are not.

use candle_core::DType;

use crate::backend::Backend;
use crate::backend::check::{Case, Finding, Pair};
use crate::backend::cuda::emulator::{Defect, Emulator};
use crate::ops::{CASES, LAYERS};
use crate::testing::cpu;

fn named(families: &[&[Case]], start: &str) -> Case {
    *families.iter().copied().flatten().find(|(name, _)| name.starts_with(start)).unwrap()
}

fn check(gpu: &Backend, name: &str) -> Finding {
    Pair { subject: gpu, reference: &cpu() }.compare(named(CASES, name), DType::F32, 1)
}

fn assert_layers_pass(cases: impl IntoIterator<Item = Case>, dtypes: &[DType]) {
    let subject = &Emulator::new(Some(i32::MAX)).backend();
    let reference = &cpu();
    for case in cases {
        for &dtype in dtypes {
            let finding = Pair { subject, reference }.compare_layer(case, dtype);
            assert!(finding.passed(), "{} in {dtype:?}: {} {:?}", case.0, finding.error, finding.failure);
        }
    }
}

#[test]
fn products_that_round_to_tf32_unasked_fail() {
    let gpu = Emulator::new(None).with_defect(Defect::Tf32).backend();
    for name in ["matrix product", "product with a weight", "convolution", "multi-head"] {
        assert!(check(&Backend::emulated_cuda(), name).passed(), "{name}");
        assert!(!check(&gpu, name).passed(), "{name}");
    }
}

#[test]
fn a_librarys_error_fails_its_row_and_no_other() {
    let gpu = Emulator::new(None).with_defect(Defect::ProductsFail).backend();
    let product = check(&gpu, "matrix product");
    assert!(!product.passed() && product.failure.unwrap().contains("CUBLAS_STATUS_NOT_SUPPORTED"));
    assert!(check(&gpu, "RMS norm").passed());
}

#[test]
fn a_row_says_who_served_it_and_the_user_hears_once_of_a_fallback() {
    let willing = Emulator::new(Some(i32::MAX)).backend();
    let served = check(&willing, "convolution").served.unwrap();
    assert!(served.cudnn == 1 && served.cublas == 0 && served.fallback.is_none(), "{served:?}");
    assert!(willing.kernels().take_notices().is_empty());

    let unwilling = Emulator::new(Some(0)).backend();
    for notices in [1, 0] {
        let served = check(&unwilling, "convolution").served.unwrap();
        assert!(served.cudnn == 0 && served.cublas > 0, "{served:?}");
        assert!(served.fallback.unwrap().contains("cuDNN declined the convolution of f32"));
        assert_eq!(unwilling.kernels().take_notices().len(), notices);
    }
}

#[test]
fn rows_that_take_a_whole_block_are_right() {
    let cases = ["RMS norm, 16 rows", "layer norm, 16 rows"].map(|name| named(LAYERS, name));
    assert_layers_pass(cases, &[DType::F32, DType::BF16]);
}

#[test]
#[ignore = "it takes minutes"]
fn a_gpu_that_computes_as_the_emulator_does_passes_on_real_layers() {
    assert_layers_pass(LAYERS.iter().copied().flatten().copied(), &[DType::F32, DType::BF16, DType::F16]);
}
