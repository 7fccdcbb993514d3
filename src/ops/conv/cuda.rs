//! On a GPU: by cuDNN where it accepts, and else as products of patches.

use crate::Result;
use crate::backend::cuda::driver::{Convolution, Target, Verdict, int};
use crate::backend::cuda::product::{RowMajor, multiply};
use crate::backend::cuda::sliding::Sliding;
use crate::backend::cuda::{CudaForm, Hardware, Kind, Numbers, Queue, Span, lanes, room, twins};
use crate::backend::{Array, Window, Work};

twins! {
    PackFilters { weight: Span, filters: Span, cells: usize, channels: usize }
    AddFilters { filters: Span, weight: Span, cells: usize, channels: usize }
    Unfold { x: Span, patches: Span, depth: usize, window: Sliding }
    Fold { patches: Span, dx: Span, depth: usize, window: Sliding, accumulate: bool }
}

/// The most workspace that the library gets.
const LIBRARY_BYTES: usize = 64 << 20;
/// How often a batch that the library declines is halved, for the smaller workspace that then serves.
const HALVINGS: u32 = 3;
/// What the library gets however small the tensors are, for its tables of offsets.
const LIBRARY_TABLES: usize = 1 << 20;
/// The library may split a sum over the batch into about this many f32 copies of the filters.
const LIBRARY_COPIES: usize = 8;

/// One pass, where each tensor stands for itself or for its gradient.
#[derive(Clone)]
struct Job {
    target: Target,
    window: Window,
    x: Array,
    weight: Array,
    y: Array,
    /// For the input's gradient.
    accumulate: bool,
}

impl Job {
    fn new(target: Target, window: Window, arrays: [&Array; 3]) -> Self {
        let [x, weight, y] = arrays.map(Array::clone);
        Self { target, window, x, weight, y, accumulate: false }
    }

    fn images(&self) -> usize {
        self.x.dims().first().copied().unwrap_or(0)
    }

    fn cells(&self) -> usize {
        self.window.size * self.window.size
    }

    /// Whether the images are their own patches.
    fn is_pointwise(&self) -> bool {
        self.window == Window { size: 1, stride: 1, padding: 0 }
    }

    /// Of the whole batch.
    fn patch_bytes(&self) -> usize {
        let patch = if self.is_pointwise() { 0 } else { self.cells().saturating_mul(self.x.width()) };
        self.y.height().saturating_mul(patch).saturating_mul(self.x.dtype().size_in_bytes())
    }

    /// The bytes of the channels-last filters and of the scratch. They follow from the shapes and not
    /// from the library's answers, which may fall as a batch grows. One image's patches always fit.
    fn pieces(&self, hardware: Hardware) -> [usize; 2] {
        let element = self.x.dtype().size_in_bytes();
        let wanted = if hardware.convolves {
            let copies = self.weight.bytes().saturating_mul(LIBRARY_COPIES);
            room(&[self.x.bytes(), self.y.bytes(), copies, LIBRARY_TABLES]).min(LIBRARY_BYTES)
        } else {
            self.patch_bytes().min(hardware.patch_elements * element)
        };
        let filters =
            self.weight.len().saturating_mul(if self.target == Target::Filters { 4 } else { element });
        [filters, wanted.max(self.patch_bytes() / self.images().max(1))]
    }

    /// The same pass over `size` images at a time.
    fn tiles(&self, size: usize) -> impl Iterator<Item = Result<Self>> {
        (0..self.images()).step_by(size.max(1)).map(move |first| {
            let range = first..self.images().min(first + size.max(1));
            Ok(Self { x: self.x.narrow(range.clone())?, y: self.y.narrow(range)?, ..self.clone() })
        })
    }

    fn run(&self, queue: Queue) -> Result<()> {
        let [filters, scratch] = queue.split(self.pieces(queue.hardware()))?;
        if self.target != Target::Filters {
            let cells = self.cells();
            let channels = self.x.width();
            let kernel = PackFilters { weight: (&self.weight).into(), filters, cells, channels };
            queue.typed(Kind::of(&self.x)?, self.weight.len(), kernel)?;
        }
        if queue.hardware().convolves {
            self.by_library(queue, filters, scratch, HALVINGS)
        } else {
            self.by_patches(queue, filters, scratch)
        }
    }

    fn add_filters(&self, queue: Queue, filters: Span, kind: Kind) -> Result<()> {
        if self.target != Target::Filters {
            return Ok(());
        }
        let cells = self.cells();
        let channels = self.x.width();
        let kernel = AddFilters { filters, weight: (&self.weight).into(), cells, channels };
        queue.typed(kind, self.weight.len(), kernel)
    }

    /// The pass in the library's terms, unless it is empty, misaligned or beyond 32-bit indices.
    fn convolution(&self, tf32: bool) -> Result<Option<Convolution>> {
        let suits = |array: &Array| int(array.len()).is_ok_and(|len| len > 0);
        let aligned = (self.x.address() | self.y.address()).is_multiple_of(16);
        if !(aligned && [&self.x, &self.weight, &self.y].into_iter().all(suits)) {
            return Ok(None);
        }
        let dims =
            |array: &Array| array.shape::<4>("a convolution's tensor").map(|dims| dims.map(|d| d as i32));
        let [x, y] = [dims(&self.x)?, dims(&self.y)?].map(|[n, h, w, c]| [n, c, h, w]);
        let kind = Kind::of(&self.x)?;
        let filters = dims(&self.weight)?;
        Ok(Some(Convolution { target: self.target, kind, window: self.window, x, filters, y, tf32 }))
    }

    fn by_library(&self, queue: Queue, filters: Span, scratch: Span, halvings: u32) -> Result<()> {
        let tensors = [(&self.x).into(), filters, (&self.y).into()];
        let verdict = match self.convolution(queue.tf32)? {
            Some(convolution) => queue.convolve(&convolution, tensors, self.accumulate, scratch)?,
            None => Verdict::Declined("it is empty, misaligned or beyond 32-bit indices".into()),
        };
        let Verdict::Declined(reason) = verdict else {
            return self.add_filters(queue, filters, Kind::of(&self.x)?);
        };
        if halvings == 0 || self.images() <= 1 {
            let pass = match self.target {
                Target::Output => "the convolution",
                Target::Input => "the input's gradient in the convolution",
                Target::Filters => "the filters' gradient in the convolution",
            };
            queue.fall_back(format!(
                "cuDNN declined {pass} of {} by {:?} ({reason})",
                self.x,
                self.weight.dims()
            ));
            return self.by_patches(queue, filters, scratch);
        }
        let mut halves = self.tiles(self.images().div_ceil(2));
        halves.try_for_each(|half| half?.by_library(queue, filters, scratch, halvings - 1))
    }

    fn by_patches(&self, queue: Queue, filters: Span, scratch: Span) -> Result<()> {
        let each = self.patch_bytes() / self.images().max(1);
        let size = scratch.bytes.checked_div(each).unwrap_or(self.images());
        for (index, tile) in self.tiles(size).enumerate() {
            tile?.product(queue, filters, scratch, index > 0)?;
        }
        self.add_filters(queue, filters, Kind::F32)
    }

    /// One tile. The filters' gradient is summed in f32 over tiles, of which some came `before`.
    fn product(&self, queue: Queue, filters: Span, scratch: Span, before: bool) -> Result<()> {
        let x = Numbers::of(&self.x)?;
        let y = Numbers::of(&self.y)?;
        let direct = self.is_pointwise();
        let positions = self.y.height();
        let outputs = self.y.width();
        let width = self.cells() * self.x.width();
        let patches = if direct { x } else { Numbers { span: scratch, ..x } };
        let lanes = lanes(&[self.x.width()], &[x.span, patches.span]);
        let depth = self.x.width() / lanes;
        let window = Sliding::over(self.window, &self.x)?;
        let packed = RowMajor::dense(Numbers { span: filters, ..x }, width);
        let dy = RowMajor::dense(y, outputs);
        if self.target == Target::Input {
            multiply(queue, [positions, width, outputs], dy, packed, patches, direct && self.accumulate)?;
            let fold = Fold { patches: scratch, dx: x.span, depth, window, accumulate: self.accumulate };
            return if direct { Ok(()) } else { queue.packed(x.kind, lanes, self.x.len(), fold) };
        }
        if !direct {
            let unfold = Unfold { x: x.span, patches: scratch, depth, window };
            queue.packed(x.kind, lanes, positions * self.window.size * self.x.width(), unfold)?;
        }
        let patches = RowMajor::dense(patches, width);
        if self.target == Target::Output {
            return multiply(queue, [positions, outputs, width], patches, packed.t(), y, false);
        }
        let sums = Numbers { span: filters, kind: Kind::F32 };
        multiply(queue, [outputs, width, positions], dy.t(), patches, sums, before)
    }
}

/// One of a convolution's three passes.
trait Pass {
    fn job(&self) -> Job;
}

impl Pass for super::Conv<'_> {
    fn job(&self) -> Job {
        Job::new(Target::Output, self.window, [self.x, self.weight, self.y])
    }
}

impl Pass for super::ConvInputGradient<'_> {
    fn job(&self) -> Job {
        let job = Job::new(Target::Input, self.window, [self.dx, self.weight, self.dy]);
        Job { accumulate: self.accumulate, ..job }
    }
}

impl Pass for super::ConvWeightGradient<'_> {
    fn job(&self) -> Job {
        Job::new(Target::Filters, self.window, [self.x, self.dweight, self.dy])
    }
}

// SAFETY: each pass's contract makes the three shapes agree with the window, and a tile fits the workspace.
unsafe impl<P: Pass> CudaForm for P {
    fn cuda_workspace(&self, hardware: Hardware) -> usize {
        room(&self.job().pieces(hardware))
    }

    /// Without the library, patches are written and read back.
    fn cuda_work(&self, work: Work, hardware: Hardware) -> Work {
        let patches = if hardware.convolves { 0 } else { self.job().patch_bytes() };
        Work { bytes: work.bytes + 2.0 * patches as f64, ..work }
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        self.job().run(queue)
    }
}
