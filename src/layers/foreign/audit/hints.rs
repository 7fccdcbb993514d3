//! Says what is wrong with a gradient, and names only the causes that fit.

use candle_core::Tensor;

use super::differences::{Audit, Subject};
use crate::Result;
use crate::layers::foreign::bench::differ;
use crate::layers::foreign::module::Instance;
use crate::params::{Init, Role};

const NORMS: &str = "Candle's LayerNorm and RmsNorm pass no gradient back: use their twins, \
                     ckpt_train::nn::{LayerNorm, layer_norm, RmsNorm, rms_norm}, or ops::layer_norm_slow";
const FUSED: &str = "Candle's softmax_last_dim and rope pass no gradient back: use their twins, \
                     ckpt_train::nn::ops::softmax_last_dim and ckpt_train::nn::rotary_emb::rope";
const MAX_POOL: &str = "Candle's max_pool2d mis-scales its gradient: use its twin, ckpt_train::nn::max_pool2d, or Context::max_pool";
const AVERAGE_POOL: &str = "Candle's avg_pool2d has a wrong gradient where its windows leave a remainder: \
                            use its twin, ckpt_train::nn::avg_pool2d";
const CONV: &str =
    "Candle's conv1d gives its weight a wrong gradient: use its twin, ckpt_train::nn::{Conv1d, conv1d}";
const SKIP: &str = "pass this block's name to TrainerBuilder::skip_audit";

#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// It affects the output, and has no gradient.
    Cut,
    /// It has no gradient, and is not read.
    Unused,
    /// The slope by its gradient, and the true one.
    Wrong([f64; 2]),
}

/// Whether the tensor at `place` is declared as Candle's norms declare their scale, and not as a batch norm's.
pub(super) fn is_norm(instance: &Instance, place: usize) -> bool {
    let Some((_, declared)) = instance.tensors().nth(place) else { return false };
    let Some(layer) = ["weight", "gamma"].iter().find_map(|last| declared.name.strip_suffix(last)) else {
        return false;
    };
    let has_statistics = instance.parameters.find(&format!("{layer}running_mean")).is_some();
    declared.dims.len() == 1 && matches!(declared.init, Init::Constant(1.0)) && !has_statistics
}

/// What to use instead, if `y` is one of Candle's pools of `x` that has a wrong gradient.
fn pool_between(x: &Tensor, y: &Tensor) -> Result<Option<&'static str>> {
    let (&[images, channels, height, width], &[_, _, rows, columns]) = (x.dims(), y.dims()) else {
        return Ok(None);
    };
    if y.dims()[..2] != [images, channels] || rows * columns >= height * width {
        return Ok(None);
    }
    // Its backward has run, so the window is the stride. Only the commonest few that give this size are tried.
    let sizes =
        |whole: usize, pooled: usize| (1..=whole).filter(move |size| whole / size == pooled).rev().take(4);
    for window in sizes(height, rows).flat_map(|down| sizes(width, columns).map(move |across| (down, across)))
    {
        if !differ(y, &x.detach().max_pool2d(window)?, 0.0)? {
            return Ok(Some(MAX_POOL));
        }
        let has_remainder = height % window.0 != 0 || width % window.1 != 0;
        if has_remainder && !differ(y, &x.detach().avg_pool2d(window)?, 0.0)? {
            return Ok(Some(AVERAGE_POOL));
        }
    }
    Ok(None)
}

/// Candle does not show a graph's operations, so a pool is known by its result.
fn faulty_pool(audit: &Audit) -> Result<Option<&'static str>> {
    for output in &audit.record()?.outputs {
        // A tensor comes before those that it was made of.
        let images: Vec<&Tensor> =
            output.sorted_nodes().into_iter().filter(|node| node.rank() == 4).collect();
        for (index, y) in images.iter().enumerate() {
            for x in &images[index + 1..] {
                if let Some(advice) = pool_between(x, y)? {
                    return Ok(Some(advice));
                }
            }
        }
    }
    Ok(None)
}

/// For a path that passes no gradient. A trained norm would have shown itself, but a frozen one cannot.
fn cut_causes(instance: &Instance) -> String {
    let has_frozen_norm = instance.with_role(Role::Frozen).any(|(place, _)| is_norm(instance, place));
    let norms = if has_frozen_norm { format!("{NORMS}. ") } else { String::new() };
    format!("{norms}{FUSED}. If this is meant, as with detach, {SKIP}")
}

pub(super) fn explain(audit: &Audit, subject: &Subject, fault: Fault) -> Result<String> {
    let instance = audit.bench.instance;
    let (name, call) = match instance.binding.tensors.get(subject.place) {
        Some((full, _)) => (format!("`{full}`"), format!("parameter(\"{}\", ..)", instance.own_name(full))),
        None => {
            let index = subject.place - instance.binding.tensors.len();
            (format!("input {index} of `{}`", instance.name()), format!("input({index}, ..)"))
        }
    };
    let symptom = match fault {
        Fault::Cut => format!("{name} affects the output but gets no gradient"),
        Fault::Unused => format!("{name} gets no gradient, and does not seem to affect the output"),
        Fault::Wrong([claimed, actual]) => format!(
            "the gradient of {name} is wrong: along one direction it is {claimed:.3e}, \
             but a finite difference gives {actual:.3e}"
        ),
    };
    let has_backward = instance.module.has_backward;
    let is_kernel =
        instance.tensors().nth(subject.place).is_some_and(|(_, declared)| declared.dims.len() == 3);
    let advice = match fault {
        Fault::Unused => format!("If it is unused, freeze it. If only some inputs use it, {SKIP}"),
        Fault::Cut if has_backward => format!("Its backward must call {call}"),
        Fault::Wrong(_) if has_backward => format!(
            "Check what its backward gives to {call}. If this is meant, as with a straight-through estimate, {SKIP}"
        ),
        Fault::Cut if is_norm(instance, subject.place) => NORMS.into(),
        Fault::Cut => cut_causes(instance),
        Fault::Wrong(_) => match faulty_pool(audit)? {
            Some(advice) => advice.into(),
            None if is_kernel => {
                format!("{CONV}. If it is no such weight, a part of it is cut off. {}", cut_causes(instance))
            }
            None => {
                format!("A part of it may be cut off, or a CustomOp's bwd be wrong. {}", cut_causes(instance))
            }
        },
    };
    Ok(format!("{symptom}. {advice}"))
}
