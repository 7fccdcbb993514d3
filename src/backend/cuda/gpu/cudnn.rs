//! Convolutions by cuDNN.
//!
//! Each pass has one algorithm: the implicit matrix product that is deterministic and can use tensor
//! cores. Nothing is timed, so the choice is the same in every run.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use candle_core::cuda::cudarc::cudnn::result::{self, CudnnError};
use candle_core::cuda::cudarc::cudnn::sys::{
    cudnnConvolutionBwdDataAlgo_t, cudnnConvolutionBwdFilterAlgo_t, cudnnConvolutionDescriptor_t,
    cudnnConvolutionFwdAlgo_t, cudnnConvolutionMode_t, cudnnDataType_t, cudnnFilterDescriptor_t,
    cudnnHandle_t, cudnnMathType_t, cudnnTensorDescriptor_t, cudnnTensorFormat_t,
};
use candle_core::cuda::cudarc::driver::CudaStream;

use crate::backend::cuda::driver::{Convolution, Kind, Span, Target};
use crate::{Error, Result};

const OUTPUT: cudnnConvolutionFwdAlgo_t =
    cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
const INPUT: cudnnConvolutionBwdDataAlgo_t = cudnnConvolutionBwdDataAlgo_t::CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
const FILTERS: cudnnConvolutionBwdFilterAlgo_t =
    cudnnConvolutionBwdFilterAlgo_t::CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;

/// One of cuDNN's objects, destroyed on drop.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), CudnnError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's one owner, and the function is its destructor.
        // A failure here leaves nothing to be done.
        let _ = unsafe { self.1(self.0) };
    }
}

struct Descriptors {
    x: Owned<cudnnTensorDescriptor_t>,
    filters: Owned<cudnnFilterDescriptor_t>,
    y: Owned<cudnnTensorDescriptor_t>,
    window: Owned<cudnnConvolutionDescriptor_t>,
    workspace: usize,
}

impl Descriptors {
    fn new(handle: cudnnHandle_t, convolution: &Convolution) -> Result<Self, CudnnError> {
        let mut new = Self {
            x: Owned(result::create_tensor_descriptor()?, result::destroy_tensor_descriptor),
            filters: Owned(result::create_filter_descriptor()?, result::destroy_filter_descriptor),
            y: Owned(result::create_tensor_descriptor()?, result::destroy_tensor_descriptor),
            window: Owned(result::create_convolution_descriptor()?, result::destroy_convolution_descriptor),
            workspace: 0,
        };
        let x = new.x.0;
        let w = new.filters.0;
        let y = new.y.0;
        let window = new.window.0;
        let (data, math) = match convolution.kind {
            // The default math allows TF32, and only FMA math forbids it.
            Kind::F32 if convolution.tf32 => {
                (cudnnDataType_t::CUDNN_DATA_FLOAT, cudnnMathType_t::CUDNN_DEFAULT_MATH)
            }
            Kind::F32 => (cudnnDataType_t::CUDNN_DATA_FLOAT, cudnnMathType_t::CUDNN_FMA_MATH),
            Kind::Bf16 => (cudnnDataType_t::CUDNN_DATA_BFLOAT16, cudnnMathType_t::CUDNN_TENSOR_OP_MATH),
            Kind::F16 => (cudnnDataType_t::CUDNN_DATA_HALF, cudnnMathType_t::CUDNN_TENSOR_OP_MATH),
            Kind::F64 => (cudnnDataType_t::CUDNN_DATA_DOUBLE, cudnnMathType_t::CUDNN_FMA_MATH),
        };
        let pad = convolution.window.padding as i32;
        let stride = convolution.window.stride as i32;
        let layout = cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;
        let mode = cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        let sums = cudnnDataType_t::CUDNN_DATA_FLOAT;
        // SAFETY: the handle and the four descriptors are live, and these calls touch nothing else.
        new.workspace = unsafe {
            result::set_tensor4d_descriptor(x, layout, data, convolution.x)?;
            result::set_filter4d_descriptor(w, data, layout, convolution.filters)?;
            result::set_tensor4d_descriptor(y, layout, data, convolution.y)?;
            result::set_convolution2d_descriptor(window, pad, pad, stride, stride, 1, 1, mode, sums)?;
            result::set_convolution_math_type(window, math)?;
            match convolution.target {
                Target::Output => {
                    result::get_convolution_forward_workspace_size(handle, x, w, window, y, OUTPUT)
                }
                Target::Input => {
                    result::get_convolution_backward_data_workspace_size(handle, w, y, window, x, INPUT)
                }
                Target::Filters => {
                    result::get_convolution_backward_filter_workspace_size(handle, x, y, window, w, FILTERS)
                }
            }?
        };
        Ok(new)
    }
}

pub(super) struct Library {
    /// `None` for what cuDNN does not support.
    known: RefCell<HashMap<Convolution, Option<Descriptors>>>,
    handle: Owned<cudnnHandle_t>,
    /// The handle uses it, so it is dropped last.
    _stream: Arc<CudaStream>,
}

fn failure(what: impl std::fmt::Debug, cause: CudnnError) -> Error {
    candle_core::Error::Msg(format!(
        "cuDNN failed with {:?} in {what:?}; a build with `--features cuda` alone does without it",
        cause.0
    ))
    .into()
}

/// `None` if cuDNN says that it does not support `convolution`.
fn supported<T>(outcome: Result<T, CudnnError>, convolution: &Convolution) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        // By name, because cuDNN 9 has a family of such codes and cuDNN 8 numbers its one differently.
        Err(cause) if format!("{:?}", cause.0).starts_with("CUDNN_STATUS_NOT_SUPPORTED") => Ok(None),
        Err(cause) => Err(failure(convolution, cause)),
    }
}

impl Library {
    /// The stream's context must be current.
    pub(super) fn open(stream: &Arc<CudaStream>) -> Result<Self> {
        let handle = result::create_handle().map_err(|cause| failure("cudnnCreate", cause))?;
        let handle = Owned(handle, result::destroy_handle);
        // SAFETY: the handle is live, and the library keeps the stream for longer than it.
        unsafe { result::set_stream(handle.0, stream.cu_stream().cast()) }
            .map_err(|cause| failure("cudnnSetStream", cause))?;
        Ok(Self { known: RefCell::default(), handle, _stream: stream.clone() })
    }

    /// # Safety
    /// As for `Driver::convolve`.
    pub(super) unsafe fn convolve(
        &self,
        convolution: &Convolution,
        tensors: [Span; 3],
        accumulate: bool,
        workspace: Span,
    ) -> Result<bool> {
        let handle = self.handle.0;
        let mut known = self.known.borrow_mut();
        let found = match known.entry(*convolution) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(supported(Descriptors::new(handle, convolution), convolution)?)
            }
        };
        let Some(of) = found.as_ref().filter(|of| of.workspace <= workspace.bytes) else { return Ok(false) };
        let xd = of.x.0;
        let wd = of.filters.0;
        let yd = of.y.0;
        let window = of.window.0;
        let size = of.workspace;
        let [x, w, y] = tensors.map(Span::pointer);
        let scratch = workspace.pointer();
        let factors = [1f32, f32::from(accumulate)];
        let [alpha, beta] = factors.each_ref().map(|factor| std::ptr::from_ref(factor).cast());
        // SAFETY: the spans hold the tensors that the descriptors describe, the workspace is as large
        // as cuDNN asked, and the factors are f32 as it wants for all three types.
        let outcome = unsafe {
            match convolution.target {
                Target::Output => result::convolution_forward(
                    handle, alpha, xd, x, wd, w, window, OUTPUT, scratch, size, beta, yd, y,
                ),
                Target::Input => result::convolution_backward_data(
                    handle, alpha, wd, w, yd, y, window, INPUT, scratch, size, beta, xd, x,
                ),
                Target::Filters => result::convolution_backward_filter(
                    handle, alpha, xd, x, yd, y, window, FILTERS, scratch, size, beta, wd, w,
                ),
            }
        };
        Ok(supported(outcome, convolution)?.is_some())
    }
}
