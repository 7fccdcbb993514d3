//! The largest values that a config or a data file may ask for. They lie far above real use, and
//! keep a slip of the finger from overflowing a size.

use std::io::Read;
use std::path::Path;

pub(crate) const CONFIG_BYTES: u64 = 1 << 20;
pub(crate) const BATCH_SIZE: usize = 1 << 20;
pub(crate) const CLASSES: usize = 1 << 20;
pub(crate) const VOCAB: usize = 1 << 24;
/// Of `embedding`, `hidden` and `attention`.
pub(crate) const WIDTH: usize = 1 << 16;
pub(crate) const LAYERS: usize = 256;
pub(crate) const HEADS: usize = 1024;
pub(crate) const HEAD_WIDTH: usize = 512;
/// Of the images that the model sees.
pub(crate) const IMAGE_SIDE: usize = 1 << 14;
pub(crate) const SEQUENCE_LENGTH: usize = 100_000;
/// Of every count of steps or epochs.
pub(crate) const STEPS: u64 = 1_000_000_000;

/// A whole file, or one byte more than [`CONFIG_BYTES`] if it is too large.
pub(super) fn read_start(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
