//! What all the blocks of one step share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use candle_core::DType;

use super::{BatchShard, Guesses, Means, NamedMetrics, Probing, Use};
use crate::ops::{Array, Backend, total};
use crate::params::{Staged, Store};
use crate::random::Key;
use crate::trace::Tracer;
use crate::{Bytes, Result};

/// Something that would change a block's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Constraint {
    /// Running it again.
    Unrepeatable,
    /// Cutting the batch: it has batch statistics, state, or a module's own random numbers.
    WholeBatch,
    /// Offloading what it keeps: Candle holds that too.
    KeptOnDevice,
}

/// What a batch norm has measured.
#[derive(Clone)]
pub(crate) struct BatchStatistics {
    pub mean: Array,
    pub variance: Array,
    /// The values of a channel that they are over, in all the processes.
    pub count: usize,
}

impl BatchStatistics {
    /// Those of a small input are quickly measured again, and a long chain's would add up. Every process agrees on it.
    pub(super) fn are_worth_holding(&self) -> bool {
        self.count >= 4096
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.mean.allocation().1 + self.variance.allocation().1
    }
}

pub(crate) struct Session<'a> {
    pub backend: &'a Backend,
    pub store: &'a Store,
    /// See [`total`].
    pub totals: Array,
    /// What the gradients are multiplied by, so that f16 can hold them.
    pub loss_scale: f32,
    /// What they are divided by in place of the batch's own count, if they join an earlier batch's.
    pub divisor: Option<f64>,
    pub means: RefCell<Means>,
    pub key: Key,
    /// Among several processes, this one's rows.
    pub shard: Cell<Option<BatchShard>>,
    /// Where the running micro-batch starts in the whole batch.
    pub first_row: Cell<usize>,
    /// How many rows it has, if the model says where they are.
    pub piece_rows: Cell<usize>,
    /// Its rows' share of the batch's count.
    pub piece_count: Cell<f64>,
    pub is_last_piece: Cell<bool>,
    /// Of the blocks that have run ahead and are yet to be recorded, by block and by batch norm's turn in it.
    pub statistics: RefCell<BTreeMap<(usize, u64), BatchStatistics>>,
    pub named: RefCell<NamedMetrics>,
    /// Changes to buffers, each with its block.
    pub staged: RefCell<Vec<(usize, Staged)>>,
    pub tracer: Option<&'a RefCell<Tracer>>,
    /// See [`Batch::most_ids`](crate::Batch::most_ids).
    pub most_ids: Cell<Option<usize>>,
    /// Where a user's module is stopped.
    pub budget: Option<Bytes>,
    /// Called after each forward and each backward of a block.
    pub after_block: &'a dyn Fn(),
    /// Where cross-entropies note the likeliest class of each target, if that is wanted.
    pub guesses: Option<&'a Guesses>,
    /// The rest are for sizing only.
    pub uses: Option<RefCell<Vec<Use>>>,
    pub probing: Option<Probing>,
    pub constraints: RefCell<BTreeSet<(usize, Constraint)>>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(backend: &'a Backend, store: &'a Store, loss_scale: f32, key: Key) -> Result<Self> {
        Ok(Self {
            backend,
            store,
            totals: backend.zeros(&[total::COUNT], DType::F64)?,
            loss_scale,
            divisor: None,
            means: RefCell::new(Means::new(1, true, 1)),
            key,
            shard: Cell::new(backend.processes().map(|_| BatchShard::default())),
            first_row: Cell::new(0),
            piece_rows: Cell::new(1),
            piece_count: Cell::new(1.0),
            is_last_piece: Cell::new(false),
            statistics: RefCell::default(),
            named: RefCell::default(),
            staged: RefCell::default(),
            tracer: None,
            most_ids: Cell::new(None),
            budget: None,
            after_block: &|| (),
            guesses: None,
            uses: None,
            probing: None,
            constraints: RefCell::default(),
        })
    }

    /// Notes a use of the batch's rows, if this pass is to list them.
    pub(crate) fn note_use(&self, describe: impl FnOnce() -> Use) {
        if let Some(uses) = &self.uses {
            uses.borrow_mut().push(describe());
        }
    }

    /// Tells the tracer, if the step has one.
    pub(crate) fn trace<T>(&self, event: impl FnOnce(&mut Tracer) -> T) -> Option<T> {
        self.tracer.map(|tracer| event(&mut tracer.borrow_mut()))
    }

    /// Tells the tracer that work goes on in a layer that [`Context::layer`](crate::Context::layer) gave.
    pub(crate) fn enter(&self, layer: Option<usize>) {
        self.trace(|tracer| tracer.enter(layer));
    }
}
