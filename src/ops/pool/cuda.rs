//! On a GPU, with the kernels of `kernels.cuh`.

use crate::Result;
use crate::backend::cuda::sliding::Sliding;
use crate::backend::cuda::{CudaForm, Kind, Queue, Span, lanes, twins};

twins! {
    MaxPool { x: Span, signs: Span, y: Span, choice: Span, depth: usize, window: Sliding }
    MaxPoolGradient { dy: Span, choice: Span, dx: Span, depth: usize, window: Sliding }
    MeanPool { x: Span, y: Span, depth: usize, area: usize }
    MeanPoolGradient { dy: Span, dx: Span, depth: usize, area: usize }
}

// SAFETY: the shapes agree with the window, and a thread skips the cells outside its image.
unsafe impl CudaForm for super::MaxPool<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { window, x, signs, y, choice } = *self;
        let signs = signs.into();
        let spans @ [x, y, choice] = [x, y, choice].map(Span::from);
        let lanes = lanes(&[self.x.width()], &spans);
        let kernel = MaxPool {
            x,
            signs,
            y,
            choice,
            depth: self.x.width() / lanes,
            window: Sliding::over(window, self.x)?,
        };
        queue.packed(Kind::of(self.x)?, lanes, self.y.len(), kernel)
    }
}

// SAFETY: the shapes agree with the window, and a choice is only compared.
unsafe impl CudaForm for super::MaxPoolGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { window, dy, choice, dx } = *self;
        let spans @ [dy, choice, dx] = [dy, choice, dx].map(Span::from);
        let lanes = lanes(&[self.dx.width()], &spans);
        let window = Sliding::over(window, self.dx)?;
        let kernel = MaxPoolGradient { dy, choice, dx, depth: self.dx.width() / lanes, window };
        queue.packed(Kind::of(self.dx)?, lanes, self.dx.len(), kernel)
    }
}

// SAFETY: the contract gives each image and channel one mean.
unsafe impl CudaForm for super::MeanPool<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { x, y } = *self;
        let lanes = lanes(&[x.width()], &[x.into(), y.into()]);
        let kernel = MeanPool { x: x.into(), y: y.into(), depth: x.width() / lanes, area: x.len() / y.len() };
        queue.packed(Kind::of(x)?, lanes, y.len(), kernel)
    }
}

// SAFETY: the contract gives each image and channel one mean.
unsafe impl CudaForm for super::MeanPoolGradient<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { dy, dx } = *self;
        let lanes = lanes(&[dx.width()], &[dy.into(), dx.into()]);
        let area = dx.len() / dy.len();
        let kernel = MeanPoolGradient { dy: dy.into(), dx: dx.into(), depth: dx.width() / lanes, area };
        queue.packed(Kind::of(dx)?, lanes, dx.len(), kernel)
    }
}
