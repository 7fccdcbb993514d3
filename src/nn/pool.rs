//! Candle's pools, with the right gradient for any window and stride.
//!
//! Candle's are methods of `Tensor`, which no `use` line can replace. These take the tensor first instead.

use candle_core::{Result, Tensor, ToUsize2, bail};

use super::attach::attach;

/// `xs.max_pool2d(size)`, on `[N,C,H,W]`.
pub fn max_pool2d<T: ToUsize2>(xs: &Tensor, size: T) -> Result<Tensor> {
    let size = size.to_usize2();
    max_pool2d_with_stride(xs, size, size)
}

/// `xs.max_pool2d_with_stride(kernel_size, stride)`. As in PyTorch, the first of equal maxima gets the gradient.
pub fn max_pool2d_with_stride<T: ToUsize2>(xs: &Tensor, kernel_size: T, stride: T) -> Result<Tensor> {
    let window = Window::new(kernel_size, stride)?;
    let result = xs.detach().max_pool2d_with_stride(window.size, window.stride)?;
    attach("max pool", &[xs], result, move |at| {
        let x = &at.inputs[0];
        let planes = x.flatten_from(2)?.contiguous()?;
        let zeros = at.dy.zeros_like()?;
        let mut unclaimed = at.dy.clone();
        let dx = window.spread(x, at.dy, |places| {
            let is_maximum = planes.index_select(places, 2)?.reshape(at.y.shape())?.eq(&at.y)?;
            let share = is_maximum.where_cond(&unclaimed, &zeros)?;
            unclaimed = is_maximum.where_cond(&zeros, &unclaimed)?;
            Ok(share)
        })?;
        Ok([Some(dx), None, None])
    })
}

/// `xs.avg_pool2d(size)`, on `[N,C,H,W]`.
pub fn avg_pool2d<T: ToUsize2>(xs: &Tensor, size: T) -> Result<Tensor> {
    let size = size.to_usize2();
    avg_pool2d_with_stride(xs, size, size)
}

/// `xs.avg_pool2d_with_stride(kernel_size, stride)`.
pub fn avg_pool2d_with_stride<T: ToUsize2>(xs: &Tensor, kernel_size: T, stride: T) -> Result<Tensor> {
    let window = Window::new(kernel_size, stride)?;
    let result = xs.detach().avg_pool2d_with_stride(window.size, window.stride)?;
    attach("average pool", &[xs], result, move |at| {
        let share = (at.dy / (window.size.0 * window.size.1) as f64)?;
        Ok([Some(window.spread(&at.inputs[0], at.dy, |_| Ok(share.clone()))?), None, None])
    })
}

/// Each is down, then across.
#[derive(Clone, Copy)]
struct Window {
    size: (usize, usize),
    stride: (usize, usize),
}

impl Window {
    fn new<T: ToUsize2>(size: T, stride: T) -> Result<Self> {
        let size = size.to_usize2();
        let stride = stride.to_usize2();
        if [size.0, size.1, stride.0, stride.1].contains(&0) {
            bail!("a pool's size and stride must be at least 1, not {size:?} and {stride:?}");
        }
        Ok(Self { size, stride })
    }

    /// The gradient of `x`. For each cell of the window in turn, `share` is told where that cell lies in a
    /// plane of `x` for every output, and gives the part of `dy` that goes there.
    fn spread(
        self,
        x: &Tensor,
        dy: &Tensor,
        mut share: impl FnMut(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (images, channels, height, width) = x.dims4()?;
        let (_, _, rows, columns) = dy.dims4()?;
        let corner =
            |output: usize| output / columns * self.stride.0 * width + output % columns * self.stride.1;
        let mut dx = Tensor::zeros((images, channels, height * width), x.dtype(), x.device())?;
        for cell in 0..self.size.0 * self.size.1 {
            let offset = cell / self.size.1 * width + cell % self.size.1;
            let places = (0..rows * columns).map(|output| (corner(output) + offset) as u32);
            let places = Tensor::from_iter(places, x.device())?;
            dx = dx.index_add(&places, &share(&places)?.flatten_from(2)?.contiguous()?, 2)?;
        }
        dx.reshape(x.shape())
    }
}
