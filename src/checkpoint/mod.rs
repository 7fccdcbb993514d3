//! Saved runs on disk, and weights from anywhere. Tensors move a piece at a time, so no second copy exists.
//!
//! `docs/checkpoints.md` describes the format. What one release writes, every later one must read.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod adapter;
mod best;
mod entry;
mod folder;
mod lease;
#[cfg(test)]
mod matching_tests;
mod names;
mod pins;
mod pth;
mod recognise;
mod rows;
mod run;
mod source;
mod steps;
mod stored;
#[cfg(test)]
mod tests;
mod token_indices;
mod weights;
mod write;

pub(crate) use adapter::{AdapterFile, FrozenWeights, adapter_config};
pub(crate) use best::{late_validation, next_choice, run_of_best};
pub(crate) use folder::{Checkpoint, Digest, Draft};
pub(crate) use pins::{adapters_of, check_unpinned};
pub(crate) use rows::RowMap;
pub(crate) use run::RunFolder;
pub(crate) use source::{Source, USUAL_FILES};
pub(crate) use steps::saved_steps;
pub(crate) use stored::{StoredTensors, shard_names};
pub use weights::partial::LoadReport;
pub(crate) use weights::{Conventions, Weights};
pub(crate) use write::{
    Content, adapter_contents, contents, merged_contents, save_adapter, save_weights, write_tensors,
};

/// The version of the format that is written. It rises when an older release would misread a new checkpoint.
pub(crate) const FORMAT: u64 = 2;

pub(crate) const MODEL: &str = "model.safetensors";
/// A LoRA checkpoint has these two in its place, as PEFT names them.
pub(crate) const ADAPTER_MODEL: &str = "adapter_model.safetensors";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const OPTIMIZER: &str = "optimizer.safetensors";
pub(crate) const STATE: &str = "checkpoint.json";
pub(crate) const LABELS: &str = "labels.json";
/// Added when a run resumes and makes the validation that was due at this checkpoint. It has no checksum.
pub(crate) const LATE_VALIDATION: &str = "validation.json";
/// The folders of the adapters that were trained on this checkpoint, one on each line. It has no checksum.
const PINS: &str = "adapters.txt";
/// A Transformers model's sizes, and the files that are copied beside it, all as Transformers names them.
pub(crate) const ARCHITECTURE: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const GENERATION: &str = "generation_config.json";
pub(crate) const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// A WordPiece vocabulary, a token on each line. Older BERTs have no other tokenizer.
pub(crate) const WORD_PIECES: &str = "vocab.txt";
pub(crate) const PREPROCESSOR: &str = "preprocessor_config.json";
pub(crate) const COMPANIONS: [&str; 11] = [
    TOKENIZER,
    TOKENIZER_SETTINGS,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    WORD_PIECES,
    PREPROCESSOR,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    CHAT_TEMPLATE,
    GENERATION,
];
/// Lists the files of sharded weights.
pub(crate) const INDEX: &str = "model.safetensors.index.json";
const CHECKSUMS: &str = "checksums.txt";
/// Nothing but these, an adapter and a Transformers model's own files is ever deleted.
const FILES: [&str; 5] = [MODEL, OPTIMIZER, STATE, LABELS, CHECKSUMS];
