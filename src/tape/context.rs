//! What a block's code runs in.

use std::ops::Range;

use candle_core::DType;

use super::matrix::{WeightCopies, WeightMatrix};
use super::recording::STALE;
use super::{Backward, BatchStatistics, Constraint, Position, Scaling, Session, Tape, Use, Value};
use crate::backend::Padding;
use crate::error::require;
use crate::ops::{Array, Backend};
use crate::params::{Parameter, Staged};
use crate::random::Key;
use crate::solver::Keep;
use crate::{Error, Result};

/// Why a block is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    /// Training, for its outputs alone. It will run again.
    Ahead,
    /// Training, for its backward. This happens once a step, so losses and statistics count here.
    Record(Keep),
    Evaluate,
}

/// How many of each a pass has met. A repeat tells them apart by their turns.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Turns {
    pub losses: u64,
    batch_norms: u64,
    draws: u64,
    module_calls: u64,
}

impl Turns {
    pub(super) fn has_only_drawn_since(self, earlier: Self) -> bool {
        self == Self { draws: self.draws, ..earlier }
    }
}

/// One pass over one block: its precision, its random numbers and its tape.
///
/// A block's code must do the same for the same shapes every time, since it is sized before it
/// runs and may run more than once in a step.
pub struct Context<'a> {
    pub(crate) session: &'a Session<'a>,
    pub(crate) backend: &'a Backend,
    pub(crate) phase: Phase,
    dtype: DType,
    pub(crate) block: usize,
    /// Whether the block's outputs go straight to its backward. A layer that is a whole block need not compute them.
    pub(crate) outputs_are_unread: bool,
    /// The weight whose product nothing will read.
    pub(crate) unread_product: Option<Parameter>,
    /// Whether a loss has been taken whose targets count by their values.
    pub(crate) weighs_targets: bool,
    /// The most tokens in a tile, if the schedule has tiles.
    pub(crate) tile: Option<usize>,
    /// If this pass is one tile's, where that lies among the tokens of the whole batch.
    pub(super) tokens: Option<Range<usize>>,
    pub(super) padding: Option<Padding>,
    pub(super) turns: Turns,
    pub(super) scaling: Option<Scaling>,
    /// In a traced step, the layer that was called last, and whether its output is still to come.
    layer: Option<usize>,
    awaits_output: bool,
    tape: Tape,
    pub(super) copies: WeightCopies,
}

impl<'a> Context<'a> {
    pub(crate) fn new(session: &'a Session<'a>, block: usize, phase: Phase, dtype: DType) -> Self {
        Self {
            session,
            backend: session.backend,
            phase,
            dtype,
            block,
            outputs_are_unread: false,
            unread_product: None,
            weighs_targets: false,
            tile: None,
            tokens: None,
            padding: None,
            turns: Turns::default(),
            scaling: None,
            layer: None,
            awaits_output: false,
            tape: Tape::default(),
            copies: WeightCopies::default(),
        }
    }

    pub(crate) fn into_tape(self) -> Tape {
        self.tape
    }

    /// The type of this block's activations, as the planner chose it.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Runs `work` as if the block had this type.
    pub(crate) fn in_type<T>(&mut self, dtype: DType, work: impl FnOnce(&mut Self) -> T) -> T {
        let own = std::mem::replace(&mut self.dtype, dtype);
        let result = work(self);
        self.dtype = own;
        result
    }

    /// False during evaluation.
    pub fn is_training(&self) -> bool {
        self.phase != Phase::Evaluate
    }

    /// Lets the block's linear layers, from here on, skip each token whose element of `marks`, u32 `[B,T]`, is `mark`.
    /// The first of a row is never skipped.
    ///
    /// ```
    /// let mut parameters = Parameters::new();
    /// let linear = Linear::new(&mut parameters, "fc", 8, 4)?;
    #[doc = in_block!(parameters; x: [2, 5, 8], mask: u32 [2, 5])]
    /// cx.skip_tokens(&mask, 0)?;
    /// assert_eq!(linear.forward(cx, x)?.dims(), [2, 5, 4]);
    #[doc = end_block!()]
    /// ```
    ///
    /// It applies to inputs of `[B,T,width]`, and saves time on the CPU. The results for those tokens are finite but
    /// unspecified, so no loss may depend on them.
    pub fn skip_tokens(&mut self, marks: &Value, mark: u32) -> Result<()> {
        self.check_own(marks)?;
        let (DType::U32, &[_, length]) = (marks.dtype(), marks.dims()) else {
            return Err(Error::Model(format!("the tokens to skip are marked by u32 [B,T], not {marks:?}")));
        };
        self.padding = (length > 0).then(|| Padding { marks: marks.array.clone(), mark, length, before: 0 });
        Ok(())
    }

    /// Those of the tokens of `x` that may be skipped.
    pub(crate) fn padding_of(&self, x: &Value) -> Option<Padding> {
        let tokens = x.dims().split_last()?.1;
        self.padding.clone().filter(|padding| padding.marks.dims() == tokens)
    }

    /// How much to keep for backward; `None` if there will be no backward from this pass.
    pub(crate) fn keep(&self) -> Option<Keep> {
        if let Phase::Record(keep) = self.phase { Some(keep) } else { None }
    }

    /// See [`Store::array`](crate::params::Store::array).
    pub(crate) fn parameter(&self, parameter: Parameter) -> &'a Array {
        self.session.sizing.note_parameter(parameter);
        self.session.store.array(parameter)
    }

    pub(crate) fn trains(&self, parameters: impl IntoIterator<Item = Parameter>) -> bool {
        let store = self.session.store;
        parameters.into_iter().any(|parameter| {
            let rows = store.parameters[parameter].token_rows.as_ref();
            let parameter = rows.map_or(parameter, |rows| rows.values);
            self.session.sizing.note_parameter(parameter);
            store.is_trained(parameter)
        })
    }

    pub(crate) fn matrix(&self, parameter: Parameter) -> WeightMatrix<'a> {
        self.session.sizing.note_parameter(parameter);
        let is_unread = self.unread_product == Some(parameter);
        WeightMatrix {
            session: self.session,
            copies: self.copies.clone(),
            parameter,
            is_unread,
            padding: None,
            further: None,
        }
    }

    /// Random numbers for the elements of `dims`, which are the same in every pass of this step.
    ///
    /// A micro-batch gets its rows' part of the whole batch's numbers. So the batch is cut only if its
    /// rows are the first of `dims`.
    pub(crate) fn next_key(&mut self, dims: &[usize]) -> Key {
        self.next_keys_along(dims, 0)[0]
    }

    /// As [`Self::next_key`], but a process finds its rows wherever they lie. Each key is for an equal run of the
    /// elements, and there is one unless dimensions come before the rows.
    pub(crate) fn next_keys(&mut self, dims: &[usize]) -> Vec<Key> {
        let Position { shard, rows, .. } = self.session.position.get();
        let shard = shard.filter(|_| !self.backend.is_sizing() && !dims.contains(&0));
        self.next_keys_along(dims, shard.map_or(0, |shard| shard.row_axis(dims, rows)))
    }

    fn next_keys_along(&mut self, dims: &[usize], row_axis: usize) -> Vec<Key> {
        self.session.note_use(|| Use::Random(dims.to_vec()));
        self.turns.draws += 1;
        let key = self.session.key.child(self.block as u64).child(self.turns.draws);
        if let Some(tokens) = &self.tokens {
            let of_token = dims.iter().product::<usize>() / tokens.len();
            return vec![key.skip((of_token as u64).wrapping_mul(tokens.start as u64))];
        }
        let Position { shard, first_row, .. } = self.session.position.get();
        let whole_rows = shard.map_or(0, |shard| shard.whole_rows);
        let row_length = dims.iter().skip(row_axis + 1).fold(1_u64, |all, &dim| all.wrapping_mul(dim as u64));
        let of_run = |run: usize| key.skip(row_length.wrapping_mul((run * whole_rows + first_row) as u64));
        (0..dims[..row_axis].iter().product()).map(of_run).collect()
    }

    /// A stream for one call of a user's module, which is the same in every pass of this step.
    pub(crate) fn next_module_key(&mut self) -> Key {
        self.turns.module_calls += 1;
        self.session.key.child(self.block as u64).named("module").child(self.turns.module_calls)
    }

    /// The next batch norm's statistics. Those of a large input are measured in the block's first pass alone.
    pub(crate) fn statistics(
        &mut self,
        measure: impl FnOnce(&Self) -> Result<BatchStatistics>,
    ) -> Result<BatchStatistics> {
        self.turns.batch_norms += 1;
        let key = (self.block, self.turns.batch_norms);
        let known = self.session.statistics.borrow_mut().remove(&key);
        let statistics = known.map_or_else(|| measure(self), Ok)?;
        if self.phase == Phase::Ahead && statistics.are_worth_holding() {
            self.session.statistics.borrow_mut().insert(key, statistics.clone());
        }
        Ok(statistics)
    }

    /// Tells the planner what it may not do to this block.
    pub(crate) fn constrain(&self, constraint: Constraint) {
        if self.backend.is_sizing() {
            self.session.sizing.findings.constraints.borrow_mut().insert((self.block, constraint));
        }
    }

    pub(crate) fn stage(&self, change: Staged) {
        self.constrain(Constraint::WholeBatch);
        if self.keep().is_some() {
            self.session.staged.borrow_mut().push((self.block, change));
        }
    }

    /// Starts a row of the trace, which takes all the work until the next one. It is named after `weight`.
    pub(crate) fn layer(&mut self, kind: &'static str, weight: Option<Parameter>) -> Option<usize> {
        self.session.sizing.note_call(kind);
        weight.into_iter().for_each(|weight| self.session.sizing.note_parameter(weight));
        self.session.observers.tracer?;
        self.named_layer(kind, weight.map_or("", |weight| self.session.store.parameters.layer_name(weight)))
    }

    pub(crate) fn named_layer(&mut self, kind: &'static str, name: &str) -> Option<usize> {
        self.layer = self.session.trace(|tracer| tracer.call(kind, name)).flatten();
        self.awaits_output = self.layer.is_some();
        self.layer
    }

    /// Gives the trace the newest layer's output, unless it has one.
    pub(crate) fn gives(&mut self, dims: &[usize], dtype: DType) {
        if std::mem::take(&mut self.awaits_output) {
            self.session.trace(|tracer| tracer.output(self.layer, dims, dtype));
        }
    }

    /// A block's input. The gradient of one that several blocks read gathers in f32.
    pub(crate) fn input(&mut self, array: Array, tracked: bool, shared: bool) -> Value {
        Value { slot: tracked.then(|| self.tape.slot(&array, shared)), ..Value::constant(array) }
    }

    /// An operation's result, which has a gradient if `tracked`.
    pub(crate) fn output(&mut self, array: Array, tracked: bool) -> Value {
        self.gives(array.dims(), array.dtype());
        self.input(array, tracked, false)
    }

    /// Whether an operation with a `tracked` result has to save anything.
    pub(crate) fn records(&self, tracked: bool) -> bool {
        tracked && self.keep().is_some()
    }

    /// Adds a step to the backward, if this pass has one.
    pub(crate) fn record(&mut self, node: impl FnOnce(&mut Backward) -> Result<()> + 'static) {
        if self.keep().is_some() {
            self.tape.push(Box::new(node), self.layer);
        }
    }

    /// An operation's one result, with the step that takes its gradient on.
    pub(crate) fn result(
        &mut self,
        array: Array,
        tracked: bool,
        node: impl FnOnce(&mut Backward, Array) -> Result<()> + 'static,
    ) -> Value {
        let value = self.output(array, tracked);
        if let slot @ Some(_) = value.slot {
            self.record(move |b| b.take(slot)?.map_or(Ok(()), |gradient| node(b, gradient)));
        }
        value
    }

    /// Unless the block keeps everything, lets later operations run `recipe` in their backward in place of keeping `y`.
    pub(crate) fn lean(&self, y: Value, recipe: impl Fn(&Backend) -> Result<Array> + 'static) -> Value {
        if self.records(y.slot.is_some()) && self.keep() != Some(Keep::All) { y.redone_by(recipe) } else { y }
    }

    /// Room for a result in the shape of `x`, which it may overwrite unless the backward of a `tracked` result reads it.
    pub(crate) fn room_like(&self, x: &Array, tracked: bool) -> Result<Array> {
        if self.records(tracked) { self.backend.empty_like(x) } else { self.backend.reuse(x) }
    }

    /// Announces that the backward will [`Backward::defer`] this product once.
    pub(crate) fn expect(&mut self, weight: Parameter, bias: Option<Parameter>) {
        self.tape.expect((weight, bias));
    }

    /// Refuses a value that an earlier pass made.
    pub(crate) fn check_own(&self, x: &Value) -> Result<()> {
        require!(self.backend.owns(&x.array), "{STALE}");
        x.slot.map_or(Ok(()), |slot| self.tape.check_owns(slot))
    }

    pub(crate) fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.check_own(&x)?;
        require!(x.dtype().is_float(), "expected floating-point values, not {x:?}");
        if x.dtype() == dtype {
            return Ok(x);
        }
        let y = self.input(self.backend.copy(&x.array, dtype)?, x.slot.is_some(), false);
        if let (from @ Some(_), to) = (y.slot, x.slot) {
            self.record(move |b| b.take_as_is(from).map_or(Ok(()), |gradient| b.add(to, gradient)));
        }
        Ok(y)
    }

    /// `x` in this block's type.
    pub(crate) fn activation(&mut self, x: Value) -> Result<Value> {
        self.cast(x, self.dtype)
    }
}
