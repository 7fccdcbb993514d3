//! Where a step's memory and time go, as [`Trainer::profile`](crate::Trainer::profile) measures it.
//!
//! Every type here serialises to what `ckpt-train profile --json` prints.

mod chrome;
mod thinned;
mod tracer;

use serde::Serialize;

pub use chrome::Chrome;
pub use thinned::{Merge, Thinned};
pub(crate) use tracer::{LOSS, Tracer};

use crate::Bytes;
use crate::ops::Account;

/// One training step, layer by layer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trace {
    /// The slice in which the most was allocated.
    pub peak: Slice,
    /// One for each [`Phase`], in order.
    pub phases: Vec<PhaseMemory>,
    /// In the model's order.
    pub blocks: Vec<Block>,
    /// The whole step, with no gaps. Beyond 4,096 slices, neighbours are merged under the higher one's name.
    pub timeline: Vec<Slice>,
}

/// A part of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// Putting the batch on the device; for a trainer's first step, the model too.
    #[default]
    Loading,
    /// The first pass over each block.
    Forward,
    /// Each loss, which is taken together with its gradient when backward reaches it.
    Loss,
    /// The other gradients, and all recomputation.
    Backward,
    /// The gradients' norm, and the update.
    Optimizer,
}

impl Phase {
    const ALL: [Self; 5] = [Self::Loading, Self::Forward, Self::Loss, Self::Backward, Self::Optimizer];
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The counters of the [`Allocator`](crate::Allocator), or of a GPU's memory pool, over one phase.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct PhaseMemory {
    /// Which one.
    pub phase: Phase,
    /// In use when it ends.
    pub allocated_bytes: Bytes,
    /// The most in use during it.
    pub peak_allocated_bytes: Bytes,
    /// In use or kept for reuse when it ends.
    pub reserved_bytes: Bytes,
    /// The most of that during it.
    pub peak_reserved_bytes: Bytes,
}

/// A stretch of time in one layer, and the most that was allocated in it.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Slice {
    /// From the start of the step.
    pub start_seconds: f64,
    /// How long it lasts.
    pub seconds: f64,
    /// What the step was doing.
    pub phase: Phase,
    /// Whether this is a forward that has run before.
    pub recomputed: bool,
    /// An index into [`Trace::blocks`].
    pub block: Option<usize>,
    /// An index into that block's [`layers`](Block::layers).
    pub layer: Option<usize>,
    /// The allocator's own peak, which `categories` add up to.
    pub total_bytes: Bytes,
    /// What fills it.
    pub categories: Categories,
    /// What the budget counts beyond the allocator: code and stacks, or a GPU's reserve.
    pub program_bytes: Bytes,
    /// What the plan expects of `total_bytes` and `program_bytes` together, for this batch.
    pub predicted_bytes: Option<Bytes>,
}

/// Allocated bytes, by what they are for.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Categories {
    /// With buffers.
    pub weights: Bytes,
    /// Momentum, and Adam's moments.
    pub optimizer_state: Bytes,
    /// Of parameters.
    pub gradients: Bytes,
    /// With their own gradients.
    pub activations: Bytes,
    /// What the peak has beyond the fuller end of its slice.
    pub temporaries: Bytes,
    /// This step's inputs.
    pub batch: Bytes,
    /// The rest of the program's heap, such as the next batch.
    pub other: Bytes,
}

impl Categories {
    /// Each with its name in words.
    pub fn parts(&self) -> [(&'static str, Bytes); 7] {
        [
            ("weights", self.weights),
            ("optimizer state", self.optimizer_state),
            ("gradients", self.gradients),
            ("activations", self.activations),
            ("temporaries", self.temporaries),
            ("batch", self.batch),
            ("other", self.other),
        ]
    }
}

/// One block of the model.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Block {
    /// As the model named it.
    pub name: String,
    /// Its layers included. The output is the block's largest.
    #[serde(flatten)]
    pub cost: Cost,
    /// In the order of their first use.
    pub layers: Vec<Layer>,
    #[serde(skip)]
    account: Account,
}

/// All of a block's calls of one layer, or of one operation that has no parameters.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// Its weight's name, less `.weight`. Empty if it has none.
    pub name: String,
    /// Such as `conv` or `batch norm + relu`.
    pub kind: &'static str,
    /// In one pass over the block.
    pub calls: usize,
    /// The output is that of one call.
    #[serde(flatten)]
    pub cost: Cost,
    #[serde(skip)]
    account: Account,
}

/// What a block or a layer takes. With micro-batches, the bytes are the first one's, and the times are of all.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// Of its output, even if that is only ever made a tile at a time.
    pub shape: Vec<usize>,
    /// Of its output: `f32`, `bf16` or `f16`. Empty if it has none.
    pub dtype: &'static str,
    /// Of its whole output.
    pub output_bytes: Bytes,
    /// What it allocated that is still held when its block's last forward ends.
    pub kept_bytes: Bytes,
    /// What that forward adds to the live tensors.
    pub forward_change_bytes: i64,
    /// What its backward adds: its gradients, less all that it frees.
    pub backward_change_bytes: i64,
    /// Of its first pass.
    pub forward_seconds: f64,
    /// Of its later passes.
    pub recompute_seconds: f64,
    /// Of its backward, a loss included.
    pub backward_seconds: f64,
}

impl Layer {
    /// Its name and its kind.
    pub fn label(&self) -> String {
        if self.name.is_empty() { self.kind.into() } else { format!("{} ({})", self.name, self.kind) }
    }
}

impl Trace {
    /// The block and the layer that `slice` is in.
    pub fn place(&self, slice: &Slice) -> (Option<&Block>, Option<&Layer>) {
        let block = slice.block.and_then(|index| self.blocks.get(index));
        (block, block.zip(slice.layer).and_then(|(block, index)| block.layers.get(index)))
    }
}
