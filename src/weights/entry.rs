//! One entry in a file's list of tensors, whatever the file's format.

use safetensors::Dtype;

/// Where one tensor lies. All its elements are inside the file.
#[derive(Clone, Debug)]
pub struct Entry {
    /// As the file has it.
    pub name: String,
    /// Its type in the file.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Which of the files holds it.
    pub(super) shard: usize,
    pub(super) start: u64,
    /// In elements. `None` is row-major.
    pub(super) strides: Option<Vec<usize>>,
}
