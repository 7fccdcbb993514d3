//! Each twin gives Candle's result, and the gradient of a finite difference of Candle's own forward in f64.

use candle_core::{DType, Device, Module, Result, Tensor, Var};

use super::{Masks, ops, rotary_emb};
use crate::random::Key;

fn values(seed: u64, dims: &[usize]) -> Tensor {
    let count = dims.iter().product::<usize>() as u64;
    let all = (0..count).map(|index| f64::from(Key::new(seed).normal(index)));
    Tensor::from_iter(all, &Device::Cpu).unwrap().reshape(dims).unwrap()
}

fn elements(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    let largest = expected.iter().fold(1.0, |top: f64, x| top.max(x.abs()));
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance * largest, "{found} is not {expected}");
    }
}

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

#[track_caller]
fn check(shapes: &[&[usize]], twin: Function, reference: Function) {
    let inputs: Vec<Tensor> = (0..).zip(shapes).map(|(seed, dims)| values(seed, dims)).collect();
    let expected = reference(&inputs).unwrap();
    let seed = values(9, expected.dims());
    let slopes = |place: usize| -> Vec<f64> {
        let objective = |index: usize, step: f64| {
            let mut moved = elements(&inputs[place]);
            moved[index] += step;
            let mut inputs = inputs.clone();
            inputs[place] = Tensor::from_vec(moved, shapes[place], &Device::Cpu).unwrap();
            elements(&(reference(&inputs).unwrap() * &seed).unwrap()).iter().sum::<f64>()
        };
        (0..inputs[place].elem_count()).map(|i| (objective(i, 1e-6) - objective(i, -1e-6)) / 2e-6).collect()
    };
    let slopes: Vec<Vec<f64>> = (0..inputs.len()).map(slopes).collect();

    for (dtype, tolerance) in [(DType::F64, 1e-6), (DType::F32, 1e-4)] {
        // All the inputs at once, and then each alone, as when the others are frozen.
        for only in std::iter::once(None).chain((0..inputs.len()).map(Some)) {
            let is_trained = |place: usize| only.is_none_or(|only| only == place);
            let mut leaves: Vec<Tensor> = inputs.iter().map(|x| x.to_dtype(dtype).unwrap()).collect();
            for (_, leaf) in leaves.iter_mut().enumerate().filter(|(place, _)| is_trained(*place)) {
                *leaf = Var::from_tensor(leaf).unwrap().into_inner();
            }
            let y = twin(&leaves).unwrap();
            assert_eq!(y.dims(), expected.dims());
            assert_close(&elements(&y), &elements(&expected), tolerance);
            let gradients =
                (y * seed.to_dtype(dtype).unwrap()).unwrap().sum_all().unwrap().backward().unwrap();
            for place in (0..inputs.len()).filter(|&place| is_trained(place)) {
                assert_close(&elements(gradients.get(&leaves[place]).unwrap()), &slopes[place], tolerance);
            }
        }
    }
}

#[test]
fn the_norms_have_their_true_gradients() {
    check(&[&[2, 3, 5], &[5], &[5]], &|x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-2), &|x| {
        candle_nn::ops::layer_norm_slow(&x[0], &x[1], &x[2], 1e-2)
    });
    check(&[&[2, 5, 3], &[5]], &|x| super::RmsNorm::new(x[1].clone(), 1e-2).forward(&x[0].t()?), &|x| {
        candle_nn::ops::rms_norm_slow(&x[0].t()?, &x[1], 1e-2)
    });
    // With no bias, Candle's own layer takes a weight of any shape that broadcasts.
    let twin = |x: &[Tensor]| super::LayerNorm::new_no_bias(x[1].clone(), 1e-2).forward(&x[0]);
    let stock = |x: &[Tensor]| candle_nn::LayerNorm::new_no_bias(x[1].clone(), 1e-2).forward(&x[0]);
    check(&[&[2, 3, 5], &[3, 1]], &twin, &stock);
}

#[test]
fn softmax_has_its_true_gradient() {
    check(&[&[2, 5, 3]], &|x| ops::softmax_last_dim(&x[0].t()?), &|x| candle_nn::ops::softmax(&x[0].t()?, 2));
}

#[test]
fn each_rotation_has_its_true_gradient_with_shared_tables_or_a_rows_own() {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let forms: [(Rope, Rope, [usize; 4]); 3] = [
        (rotary_emb::rope, candle_nn::rotary_emb::rope, [2, 2, 3, 4]),
        (rotary_emb::rope_i, candle_nn::rotary_emb::rope_i, [2, 2, 3, 4]),
        (rotary_emb::rope_thd, candle_nn::rotary_emb::rope_thd, [2, 3, 2, 4]),
    ];
    for (twin, stock, dims) in forms {
        for table in [&[5, 2][..], &[2, 3, 2]] {
            check(&[&dims, table, table], &|x| twin(&x[0], &x[1], &x[2]), &|x| stock(&x[0], &x[1], &x[2]));
        }
    }
}

#[test]
fn the_pools_have_their_true_gradients_for_any_window() {
    for (size, stride) in [((2, 2), (2, 2)), ((3, 3), (2, 2)), ((2, 1), (1, 3))] {
        check(&[&[1, 2, 5, 7]], &|x| super::max_pool2d_with_stride(&x[0], size, stride), &|x| {
            x[0].max_pool2d_with_stride(size, stride)
        });
        check(&[&[1, 2, 5, 7]], &|x| super::avg_pool2d_with_stride(&x[0], size, stride), &|x| {
            x[0].avg_pool2d_with_stride(size, stride)
        });
    }
    assert!(super::max_pool2d(&values(0, &[1, 1, 2, 2]), 0).is_err());
}

#[test]
fn the_first_of_equal_maxima_gets_the_gradient() -> Result<()> {
    let x = Var::new(&[[[[0f32, 3.0], [3.0, 3.0]]]], &Device::Cpu)?;
    let gradients = super::max_pool2d(&x, 2)?.sum_all()?.backward()?;
    assert_eq!(elements(gradients.get(&x).unwrap()), [0.0, 1.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn dropout_has_the_gradient_of_its_mask() {
    let masked = |x: &[Tensor]| Masks::new(Key::new(1), 0..4).during(|| ops::dropout(&x[0], 0.4));
    check(&[&[4, 6]], &masked, &masked);
}

#[test]
fn dropout_keeps_the_mean_and_gives_each_call_and_each_row_its_own_mask() -> Result<()> {
    let twice = |rows: std::ops::Range<usize>| {
        let ones = Tensor::ones((rows.len(), 1000), DType::F32, &Device::Cpu).unwrap();
        Masks::new(Key::new(1), rows)
            .during(|| [(); 2].map(|()| elements(&ops::dropout(&ones, 0.2).unwrap())))
    };
    let [first, second] = twice(0..10);
    assert!(first.iter().all(|&x| x == 0.0 || x == 1.25));
    assert!((first.iter().sum::<f64>() / 10_000.0 - 1.0).abs() < 0.02);
    assert!(first != second && first[..1000] != first[1000..2000]);
    assert_eq!(twice(7..10), [&first[7000..], &second[7000..]]);

    // Outside a trainer it is Candle's own.
    let ones = Tensor::ones(1000, DType::F32, &Device::Cpu)?;
    assert_ne!(elements(&ops::dropout(&ones, 0.5)?), elements(&ops::dropout(&ones, 0.5)?));
    assert_eq!(elements(&super::Dropout::new(0.5).forward(&ones, false)?), elements(&ones));
    assert!(ops::dropout(&ones, 1.0).is_err());
    Ok(())
}

/// PyTorch's definition, an element at a time.
fn convolved(x: &[Tensor], config: super::Conv1dConfig) -> Result<Tensor> {
    let super::Conv1dConfig { padding, stride, dilation, groups, .. } = config;
    let (rows, kernel) = (x[0].to_vec3::<f64>()?, x[1].to_vec3::<f64>()?);
    let (outputs, width, taps) = x[1].dims3()?;
    let steps = (x[0].dim(2)? + 2 * padding - dilation * (taps - 1) - 1) / stride + 1;
    let bias = elements(&x[2]);
    let element = |index: usize| {
        let (row, output, step) = (index / steps / outputs, index / steps % outputs, index % steps);
        let term = |at: usize| {
            let line = &rows[row][output / (outputs / groups) * width + at / taps];
            let input =
                (step * stride + at % taps * dilation).checked_sub(padding).and_then(|at| line.get(at));
            input.unwrap_or(&0.0) * kernel[output][at / taps][at % taps]
        };
        bias[output] + (0..width * taps).map(term).sum::<f64>()
    };
    let all = Tensor::from_iter((0..rows.len() * outputs * steps).map(element), &Device::Cpu)?;
    all.reshape((rows.len(), outputs, steps))
}

#[test]
fn conv1d_has_the_result_and_the_gradients_of_its_definition() {
    let forms = [[0, 1, 1, 1], [2, 2, 1, 1], [1, 3, 2, 2], [4, 5, 1, 4], [0, 1, 3, 1]];
    for [padding, stride, dilation, groups] in forms {
        let config = super::Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
        let twin = |x: &[Tensor]| super::Conv1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0]);
        check(&[&[3, 4, 7], &[8, 4 / groups, 3], &[8]], &twin, &|x| convolved(x, config));
    }
    // As a sequence model has them: channels last, and so transposed.
    let turned = |x: &[Tensor]| Ok::<_, candle_core::Error>([x[0].t()?, x[1].t()?, x[2].clone()]);
    let twin = |x: &[Tensor]| {
        let [x, kernel, bias] = turned(x)?;
        super::Conv1d::new(kernel, Some(bias), Default::default()).forward(&x)
    };
    check(&[&[2, 6, 3], &[4, 2, 3], &[4]], &twin, &|x| convolved(&turned(x)?, Default::default()));
}
