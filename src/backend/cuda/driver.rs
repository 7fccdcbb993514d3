//! The little that is asked of a GPU. A real one and the tests' emulator both provide it.

use candle_core::{DType, Device};

use super::bus::Bus;
use crate::backend::array::Array;
use crate::backend::window::Window;
use crate::memory::Gauge;
use crate::{Error, Result};

/// Device memory. The default is an argument that is absent.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Span {
    pub address: usize,
    pub bytes: usize,
}

impl Span {
    /// What follows the first `bytes`.
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { address: self.address + bytes, bytes: self.bytes.saturating_sub(bytes) }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn pointer(self) -> *mut std::ffi::c_void {
        self.address as *mut std::ffi::c_void
    }
}

impl From<&Array> for Span {
    fn from(array: &Array) -> Self {
        Self { address: array.address(), bytes: array.bytes() }
    }
}

impl From<Option<&Array>> for Span {
    fn from(array: Option<&Array>) -> Self {
        array.map(Self::from).unwrap_or_default()
    }
}

/// A float type, as the kernels number them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u32)]
pub(crate) enum Kind {
    #[default]
    F32,
    Bf16,
    F16,
    F64,
}

impl Kind {
    pub(crate) fn of(array: &Array) -> Result<Self> {
        match array.dtype() {
            DType::F32 => Ok(Self::F32),
            DType::BF16 => Ok(Self::Bf16),
            DType::F16 => Ok(Self::F16),
            DType::F64 => Ok(Self::F64),
            other => Err(Error::Model(format!("expected floats, but a tensor is {other:?}"))),
        }
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

/// The sizes of a team of several, as in `entry.cuh`.
pub(crate) const WARP: usize = 32;
pub(super) const BLOCK: usize = 256;

/// How many threads run a kernel, and which of its forms.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Grid {
    pub threads: usize,
    /// Of the activations.
    pub kind: Kind,
    /// Neighbouring elements that a thread takes at once: 1 or 4.
    pub lanes: u32,
    /// Threads that work together: 1, a [`WARP`] or a [`BLOCK`].
    pub team: u32,
}

/// A kernel's arguments, laid out as the struct of the same name in its `.cuh` file.
pub(crate) trait Kernel {
    /// The name of its entry point.
    fn entry(&self) -> &'static str;
}

/// A column-major matrix, as cuBLAS takes it.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub span: Span,
    pub kind: Kind,
    /// Elements from one stored column to the next.
    pub lead: i32,
    /// Elements from one matrix of a batch to the next.
    pub step: usize,
    pub transposed: bool,
}

/// `cublasGemmStridedBatchedEx`'s arguments: `batch` times `c = a b` or `c += a b`, where `a` is `m` by `k`
/// and `b` is `k` by `n`.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub batch: i32,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub accumulate: bool,
    pub tf32: bool,
}

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Output,
    Input,
    Filters,
}

/// All that decides how a library runs a convolution. Dimensions are in cuDNN's order, `[N,C,H,W]`,
/// while all three tensors lie channels-last and have one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub target: Target,
    pub kind: Kind,
    pub window: Window,
    pub x: [i32; 4],
    pub filters: [i32; 4],
    pub y: [i32; 4],
    pub tf32: bool,
}

/// What the convolution library made of a call.
pub(crate) enum Verdict {
    #[cfg_attr(
        not(feature = "cudnn"),
        allow(dead_code, reason = "only cuDNN and the emulator accept a call")
    )]
    Done,
    /// Why not. Nothing has been written.
    Declined(String),
}

/// What the kernels need to know of a GPU.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    /// The compute capability's major number.
    pub generation: u32,
    pub multiprocessors: u32,
    /// Whether [`Driver::convolve`] ever accepts.
    pub convolves: bool,
    /// The most elements in a tile of patches, which stands in for that library.
    pub patch_elements: usize,
}

impl Hardware {
    pub(super) const fn new(generation: u32, multiprocessors: u32, convolves: bool) -> Self {
        Self { generation, multiprocessors, convolves, patch_elements: 80 << 20 }
    }
}

/// Work runs in the order in which it is given.
///
/// The unsafe methods need spans that are live memory of [`Self::device`], and work that stays inside them.
pub(in crate::backend) trait Driver {
    fn device(&self) -> &Device;

    fn gauge(&self) -> &dyn Gauge;

    fn hardware(&self) -> Hardware;

    fn bus(&self) -> &dyn Bus;

    /// What its user should hear once.
    fn notice(&self) -> Option<String> {
        None
    }

    unsafe fn fill(&self, span: Span, byte: u8) -> Result<()>;

    /// There is at least one thread.
    unsafe fn launch(&self, grid: Grid, kernel: &dyn Kernel) -> Result<()>;

    /// No size is zero.
    unsafe fn multiply(&self, product: &Product) -> Result<()>;

    /// Runs a convolution on `[x, filters, y]`, or declines if it has no deterministic way to do so within `workspace`.
    unsafe fn convolve(
        &self,
        convolution: &Convolution,
        tensors: [Span; 3],
        accumulate: bool,
        workspace: Span,
    ) -> Result<Verdict>;
}

/// A size as the libraries take it.
pub(crate) fn int(size: usize) -> Result<i32> {
    size.try_into().map_err(|_| {
        Error::Model(format!(
            "a dimension of {size} is beyond CUDA's libraries; use a smaller batch or layer"
        ))
    })
}
