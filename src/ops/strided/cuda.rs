//! On a GPU, with the kernels of `kernels.cuh`.

use super::{Operator, Strides};
use crate::Result;
use crate::backend::Array;
use crate::backend::cuda::{CudaForm, Hardware, Kind, Numbers, Queue, Span, lanes, reduce, room, twins};

twins! {
    Rearrange { from: Span, to: Span, view: Strides, unit: usize }
    Combine { x: Span, other: Numbers, y: Span, view: Strides, multiply: bool }
    SumMiddle { x: Span, partials: Span, results: usize, count: usize, inner: usize, parts: usize }
}

// SAFETY: the contract keeps the view inside `from`, and makes it as long as `to`.
unsafe impl CudaForm for super::Rearrange<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let size = self.from.dtype().size_in_bytes();
        let spans @ [from, to] = [self.from, self.to].map(Span::from);
        let kernel = match self.view.packed(16 / size) {
            Some(view) if lanes(&[], &spans) > 1 => Rearrange { from, to, view, unit: 16 },
            _ => Rearrange { from, to, view: self.view, unit: size },
        };
        queue.untyped(kernel.view.len(), kernel)
    }
}

// SAFETY: the contract keeps the view inside `other`, and makes it as long as `x` and `y`.
unsafe impl CudaForm for super::Combine<'_> {
    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { operator, x, other, view, y } = *self;
        let lanes = lanes(&[], &[x, other, y].map(Span::from));
        let (lanes, view) = view.packed(lanes).map_or((1, view), |packs| (lanes, packs));
        let multiply = operator == Operator::Multiply;
        let kernel = Combine { x: x.into(), other: Numbers::of(other)?, y: y.into(), view, multiply };
        queue.packed(Kind::of(y)?, lanes, y.len(), kernel)
    }
}

/// Threads for each sum.
fn parts(x: &Array) -> usize {
    (x.dims()[1] / 64).clamp(1, 1024)
}

impl super::SumMiddle<'_> {
    fn partial_bytes(&self) -> usize {
        self.out.len().saturating_mul(parts(self.x) * size_of::<f64>())
    }
}

// SAFETY: the threads walk the shape of `x`, and the contract gives `out` a place for each sum.
unsafe impl CudaForm for super::SumMiddle<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&[self.partial_bytes()])
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { x, out } = *self;
        let parts = parts(x);
        let results = out.len();
        let [partials] = queue.split([self.partial_bytes()])?;
        let kernel =
            SumMiddle { x: x.into(), partials, results, count: x.dims()[1], inner: x.width(), parts };
        queue.typed(Kind::of(x)?, parts * results, kernel)?;
        reduce::sum(queue, partials, [parts, results], Numbers::of(out)?, false)
    }
}
