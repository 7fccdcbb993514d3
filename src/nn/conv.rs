//! `candle_nn::conv`, with a twin of `Conv1d`, whose weight has a wrong gradient in a batch of several rows.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::conv::*;

use super::attach::{Unwinding, attach, widened};

/// As Candle's `Conv1d`, from `[B,inputs,L]` to `[B,outputs,L']`, with the right gradients.
#[derive(Clone, Debug)]
pub struct Conv1d(candle_nn::Conv1d);

impl Conv1d {
    /// `weight` is `[outputs, inputs / groups, size]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: Conv1dConfig) -> Self {
        Self(candle_nn::Conv1d::new(weight, bias, config))
    }

    /// Its padding, stride, dilation and groups.
    pub fn config(&self) -> &Conv1dConfig {
        self.0.config()
    }

    /// `[outputs, inputs / groups, size]`
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// `[outputs]`
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }
}

impl Module for Conv1d {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let config = *self.config();
        // Candle misreads a kernel that is not contiguous, which is also what breaks its backward.
        let kernel = self.weight().detach().contiguous()?;
        let result = candle_nn::Conv1d::new(kernel, None, config).forward(&xs.detach())?;
        let ys = attach("conv1d", &[xs, self.weight()], result, move |at| gradients(&at, config))?;
        match self.bias() {
            Some(bias) => ys.broadcast_add(&bias.reshape((1, bias.dims1()?, 1))?),
            None => Ok(ys),
        }
    }
}

/// As Candle's, with the same names and first values.
pub fn conv1d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv1dConfig,
    vb: VarBuilder,
) -> Result<Conv1d> {
    candle_nn::conv1d(in_channels, out_channels, kernel_size, config, vb).map(Conv1d)
}

/// As [`conv1d`], with no bias.
pub fn conv1d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv1dConfig,
    vb: VarBuilder,
) -> Result<Conv1d> {
    candle_nn::conv1d_no_bias(in_channels, out_channels, kernel_size, config, vb).map(Conv1d)
}

/// Of the input and the kernel. Each tap of the kernel is one matrix product for each group.
fn gradients(at: &Unwinding, config: Conv1dConfig) -> Result<[Option<Tensor>; 3]> {
    let Conv1dConfig { padding, stride, dilation, groups, .. } = config;
    let [x, kernel, _] = &at.inputs;
    let (rows, inputs, length) = x.dims3()?;
    let (outputs, group_inputs, taps) = kernel.dims3()?;
    let steps = at.dy.dim(2)?;
    let by_group = |channels_first: Tensor| channels_first.contiguous()?.reshape((groups, (), rows * steps));

    let dy = by_group(widened(at.dy)?.transpose(0, 1)?)?;
    // [inputs, rows, length + 2 * padding]
    let padded = widened(x)?.transpose(0, 1)?.pad_with_zeros(2, padding, padding)?.contiguous()?;
    let weights = widened(kernel)?.reshape((groups, outputs / groups, group_inputs, taps))?;
    let mut dx = at.wanted[0].then(|| padded.zeros_like()).transpose()?;
    let mut dtaps = Vec::new();
    for tap in 0..taps {
        let places = (0..steps).map(|step| (step * stride + tap * dilation) as u32);
        let places = Tensor::from_iter(places, x.device())?;
        if at.wanted[1] {
            dtaps.push(dy.matmul(&by_group(padded.index_select(&places, 2)?)?.t()?)?);
        }
        if let Some(dx) = &mut dx {
            let term = weights.get_on_dim(3, tap)?.t()?.contiguous()?.matmul(&dy)?;
            *dx = dx.index_add(&places, &term.reshape((inputs, rows, steps))?, 2)?;
        }
    }
    let dx = dx.map(|dx| dx.narrow(2, padding, length)?.transpose(0, 1)?.contiguous()?.to_dtype(x.dtype()));
    let dkernel =
        at.wanted[1].then(|| Tensor::stack(&dtaps, 3)?.reshape(kernel.shape())?.to_dtype(kernel.dtype()));
    Ok([dx.transpose()?, dkernel.transpose()?, None])
}
