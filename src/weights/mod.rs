//! Files of weights, and the one way from them into a model. Tensors move a piece at a time.

mod adapter;
mod entry;
mod loader;
mod matching;
mod names;
mod pth;
mod recognise;
mod rows;
mod source;
mod starting;
mod stored;
mod tensor_file;
#[cfg(test)]
mod tests;
mod token_indices;
mod tuning;
mod write;

pub use adapter::FrozenWeights;
pub(crate) use adapter::adapter_config;
pub use entry::Entry;
pub(crate) use loader::Loader;
pub use matching::{Conventions, LoadReport};
pub use rows::RowMap;
pub use source::USUAL_FILES;
pub use starting::Weights;
pub use stored::{StoredTensors, shard_names};
pub use tensor_file::{MAX_HEADER_BYTES, TensorFile};
pub(crate) use tuning::Tuning;
pub use write::Content;
pub(crate) use write::{
    Held, adapter_contents, contents, merged_contents, save_adapter, save_weights, write_tensors,
};
