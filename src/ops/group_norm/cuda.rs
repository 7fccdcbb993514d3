//! On a GPU, with the kernels of `kernels.cuh`.

use super::{COEFFICIENTS, Groups};
use crate::Result;
use crate::backend::Array;
use crate::backend::cuda::{CudaForm, Hardware, Kind, Numbers, Queue, Span, lanes, reduce, room, twins};

#[derive(Clone, Copy)]
#[repr(C)]
struct Planes {
    sums: Span,
    coefficients: Span,
    statistics: Span,
    weight: Span,
    count: usize,
    positions: usize,
    channels: usize,
    size: usize,
}

twins! {
    GroupSums { planes: Planes, x: Span, factor: Span, partials: Span, parts: usize }
    GroupForward { planes: Planes, bias: Span, epsilon: f32 }
    GroupBackward { planes: Planes }
    GroupParameterGradients { planes: Planes, dweight: Span, dbias: Span }
    GroupApply { planes: Planes, x: Span, factor: Span, out: Span }
}

/// Threads for each channel of each image.
fn parts(of: Groups) -> usize {
    (of.positions() / 64).clamp(1, 256)
}

/// The partial sums, the sums, and the coefficients.
fn pieces(of: Groups) -> [usize; 3] {
    let sums = of.planes() * 2 * size_of::<f64>();
    [sums.saturating_mul(parts(of)), sums, of.planes() * COEFFICIENTS * size_of::<f32>()]
}

fn add_up(queue: Queue, of: Groups, factor: &Array) -> Result<Planes> {
    let [partials, sums, coefficients] = queue.split(pieces(of))?;
    let planes = Planes {
        sums,
        coefficients,
        statistics: of.statistics.into(),
        weight: of.weight.into(),
        count: of.planes(),
        positions: of.positions(),
        channels: of.x.width(),
        size: of.size(),
    };
    let parts = parts(of);
    let kernel = GroupSums { planes, x: of.x.into(), factor: factor.into(), partials, parts };
    queue.typed(Kind::of(of.x)?, parts * planes.count, kernel)?;
    reduce::sum(queue, partials, [parts, 2 * planes.count], Numbers { span: sums, kind: Kind::F64 }, false)?;
    Ok(planes)
}

fn apply(queue: Queue, planes: Planes, arrays: [&Array; 3]) -> Result<()> {
    let spans @ [x, factor, out] = arrays.map(Span::from);
    let kernel = GroupApply { planes, x, factor, out };
    queue.packed(Kind::of(arrays[0])?, lanes(&[planes.channels], &spans), arrays[0].len(), kernel)
}

// SAFETY: the contract gives every tensor one size, the parameters its channels, and each group its statistics.
unsafe impl CudaForm for super::GroupNorm<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.of))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { of, bias, epsilon, y } = *self;
        let planes = add_up(queue, of, of.x)?;
        queue.untyped(planes.count, GroupForward { planes, bias: bias.into(), epsilon })?;
        apply(queue, planes, [of.x, of.x, y])
    }
}

// SAFETY: the contract gives every tensor one size, the parameters its channels, and each group its statistics.
unsafe impl CudaForm for super::GroupNormGradient<'_> {
    fn cuda_workspace(&self, _: Hardware) -> usize {
        room(&pieces(self.of))
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        let Self { of, dy, dx, dweight, dbias } = *self;
        let planes = add_up(queue, of, dy)?;
        queue.untyped(planes.count, GroupBackward { planes })?;
        let kernel = GroupParameterGradients { planes, dweight: dweight.into(), dbias: dbias.into() };
        queue.untyped(planes.channels, kernel)?;
        apply(queue, planes, [of.x, dy, dx])
    }
}
