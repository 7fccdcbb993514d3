//! The CPU kernels at the reference workloads' sizes, for `benches/kernels.rs`. Not part of the API.

use candle_core::{DType, Device, Tensor};

use super::activation::{Activate, Function};
use super::attention::{Attend, AttendGradient, Attention};
use super::batch_norm::{Gate, Moments, Norm, NormBackward, NormGradient, NormGradientSums, Normalize};
use super::conv::{Conv, ConvInputGradient, ConvWeightGradient};
use super::cross_entropy::CrossEntropy;
use super::gru::Gru;
use super::layer_norm::LayerNorm;
use super::matmul::Gemm;
use super::multi_head::{Dropping, Forward, Heads, MultiHead, MultiHeadGradient, Pattern};
use super::pool::{MaxPool, MaxPoolGradient};
use super::row_norm::RowNorm;
use super::update::{Rule, Slot, Update};
use crate::backend::{Array, Backend, Operands, Operation, Window, total};
use crate::random::Key;
use crate::{Bytes, Result};

/// One call, ready to be timed.
pub struct Kernel<'a> {
    /// What it does, and at which size.
    pub name: &'a str,
    /// In matrix products.
    pub flops: f64,
    /// Read and written.
    pub bytes: f64,
    /// Makes the call once.
    pub run: &'a dyn Fn() -> Result<()>,
}

/// Shows `time` each kernel in turn. The first is a large matrix product: the machine's rate.
pub fn each_kernel(time: &mut dyn FnMut(Kernel)) -> Result<()> {
    let backend = Backend::tuned(&Device::Cpu)?;
    // As in training, freed workspaces are kept for reuse.
    backend.kernels().gauge().settle(Bytes::gib(2), Bytes::gib(2))?;
    let mut show = |name: &str, call: &dyn Operation| {
        let work = call.declare(&mut Operands::default());
        time(Kernel { name, flops: work.flops, bytes: work.bytes, run: &|| backend.run_dyn(call) });
    };
    let filled = |dims: &[usize], dtype, low: f32| -> Result<Array> {
        let out = backend.empty(dims, dtype)?;
        let values = (0..out.len() as u64).map(|index| low + Key::new(0).uniform(index));
        out.store(&Tensor::from_iter(values, &Device::Cpu)?).map(|()| out)
    };
    let array = |dims: &[usize]| filled(dims, DType::F32, 0.0);
    let ones = |dims: &[usize]| filled(dims, DType::U32, 1.0);

    for (name, [m, n, k]) in [("product", [2016, 2048, 2048]), ("recurrent product", [80, 3000, 2000])] {
        let a = array(&[m, k])?;
        let b = array(&[n, k])?;
        let out = &array(&[m, n])?;
        show(name, &Gemm { a: a.matrix(), b: b.matrix().t(), bias: None, out, accumulate: false });
    }
    for (name, side, [inputs, outputs], size, stride) in [
        ("7x7 stem", 224, [3, 64], 7, 2),
        ("3x3, 64 channels", 56, [64, 64], 3, 1),
        ("3x3 by 2, 64 to 128 channels", 56, [64, 128], 3, 2),
        ("3x3, 512 channels", 7, [512, 512], 3, 1),
    ] {
        let window = Window { size, stride, padding: size / 2 };
        let rows = 128 * 7 / side;
        let x = &array(&[rows, side, side, inputs])?;
        let weight = &array(&[outputs, inputs, size, size])?;
        let y = &array(&[rows, side / stride, side / stride, outputs])?;
        let dx = &array(x.dims())?;
        let dweight = &array(weight.dims())?;
        show(&format!("{name}: forward"), &Conv { window, x, weight, y });
        show(&format!("{name}: weight gradient"), &ConvWeightGradient { window, x, dy: y, dweight });
        if inputs > 3 {
            let gradient = ConvInputGradient { window, dy: y, weight, dx, accumulate: false };
            show(&format!("{name}: input gradient"), &gradient);
        }
    }

    let x = &array(&[64, 56, 56, 64])?;
    let y = &array(&[64, 56, 56, 64])?;
    let out = &array(&[64, 56, 56, 64])?;
    let row = &array(&[64])?;
    let norm = Norm { mean: row, variance: row, weight: row, bias: row, epsilon: 1e-5 };
    let sums = &backend.zeros(&[2, 64], DType::F64)?;
    let of = NormBackward { x, dy: y, norm, gate: Gate::Recomputed, sums };
    show("batch statistics", &Moments { x, sums });
    show("batch norm and ReLU", &Normalize { x, norm, residual: None, relu: true, y: out });
    show("batch norm: sums", &NormGradientSums(of));
    show("batch norm: gradient", &NormGradient { of, count: x.height(), dx: out, dresidual: None });
    let window = Window { size: 3, stride: 2, padding: 1 };
    let pooled = &array(&[64, 28, 28, 64])?;
    let choice = &backend.empty(pooled.dims(), DType::U8)?;
    show("max-pool", &MaxPool { window, x, signs: None, y: pooled, choice });
    show("max-pool: gradient", &MaxPoolGradient { window, dy: pooled, choice, dx: out });

    let state = &array(&[80, 1000])?;
    let next = &array(&[80, 1000])?;
    let three = &array(&[80, 3000])?;
    let gates = &array(&[80, 4000])?;
    show("GRU gates", &Gru { input: three, hidden: three, state, mask: None, gates, next });
    let keys = &array(&[50, 80, 1000])?;
    let values = &array(&[50, 80, 2000])?;
    let context = &array(&[80, 2000])?;
    let score = &filled(&[1000], DType::F32, -0.5)?;
    let mask = &ones(&[50, 80])?;
    let weights = &array(&[80, 50])?;
    let of = Attention { query: state, keys, values, score, mask, weights };
    show("attention", &Attend { of, context });
    let dscore = &array(state.dims())?;
    let dkeys = array(keys.dims())?;
    let dvalues = array(values.dims())?;
    let dkeys = Some(&dkeys);
    let dvalues = Some(&dvalues);
    let gradient = AttendGradient { of, dcontext: context, dquery: next, dscore, dkeys, dvalues };
    show("attention: gradient", &gradient);
    let logits = &array(&[400, 30000])?;
    let targets = &ones(&[400])?;
    let totals = &backend.zeros(&[total::COUNT], DType::F64)?;
    show("cross-entropy", &CrossEntropy::plain(logits, targets, Some(1.0), totals));
    let tokens = &array(&[16, 128, 768])?;
    let dout = &array(tokens.dims())?;
    let dqueries = &array(tokens.dims())?;
    let dkeys = &array(tokens.dims())?;
    let dvalues = &array(tokens.dims())?;
    let pattern = Pattern { dropping: Dropping::new(Key::new(0), 0.1), ..Pattern::plain(64, Pattern::ALL) };
    let of = Heads { queries: tokens, keys: tokens, values: tokens, mask: None, bias: None, pattern };
    let forward =
        Forward { out: &array(tokens.dims())?, totals: &backend.empty(&of.totals_dims(), DType::F32)? };
    show("multi-head attention", &MultiHead { of, out: forward.out, totals: Some(forward.totals) });
    let forward = Some(forward);
    show(
        "multi-head attention: gradient",
        &MultiHeadGradient { of, forward, dout, dqueries, dkeys, dvalues },
    );
    show("GELU", &Activate { function: Function::Gelu, x, y: out });
    let of = RowNorm { x: tokens, weight: &array(&[768])?, epsilon: 1e-5 };
    show("layer norm", &LayerNorm { of, bias: of.weight, y: dqueries });
    let second = array(x.dims())?;
    let slots = &[Slot { weight: out, gradient: x, first: Some(y), second: Some(&second) }];
    show("Adam", &Update { rule: Rule::NO_CHANGE, slots });
    Ok(())
}
