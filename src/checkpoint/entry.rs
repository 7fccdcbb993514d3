//! One entry in a file's list of tensors, whatever the file's format.

use safetensors::Dtype;

/// Where one tensor lies. All its elements are inside the file.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Which of the files holds it.
    pub(super) shard: usize,
    pub(super) start: u64,
    /// In elements. `None` is row-major.
    pub(super) strides: Option<Vec<usize>>,
}
