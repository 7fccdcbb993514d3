//! Work that treats each token alone, done a tile of tokens at a time.
//!
//! Each tile is a pass with a tape of its own. The block keeps those tapes, or under [`Keep::Least`] only the
//! inputs, from which backward makes each tape again. A schedule has one size of tile, so both give the same bits.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use candle_core::DType;

use super::context::Turns;
use super::matrix::WeightCopies;
use super::{Backward, Context, Phase, Session, SlotId, Tape, Value};
use crate::backend::Padding;
use crate::error::require;
use crate::ops::Array;
use crate::ops::copy::Zero;
use crate::solver::Keep;
use crate::{Error, Result};

/// What is done to a tile.
pub(crate) type Part = Rc<dyn Fn(&mut Context, Vec<Value>) -> Result<Vec<Value>>>;

/// All that it takes to run any tile of one call.
struct Tiles {
    part: Part,
    block: usize,
    dtype: DType,
    turns: Turns,
    /// Where its tokens start among those of the whole batch.
    first_token: usize,
    padding: Option<Padding>,
    /// Each is `[tokens, width]`, with whether it has a gradient.
    inputs: Vec<(Array, bool)>,
}

/// A tile that waits for its backward.
struct Recorded {
    tape: Tape,
    inputs: Vec<Option<SlotId>>,
    outputs: Vec<Option<SlotId>>,
}

/// How many tokens there are, and the most in a tile.
#[derive(Clone, Copy)]
struct Cut {
    tokens: usize,
    step: usize,
}

impl Cut {
    /// Visits the tiles in order. If they are `alike`, and none keeps anything, a sizer may walk just a few.
    fn each(self, session: &Session, alike: bool, visit: impl Fn(Range<usize>) -> Result<()>) -> Result<()> {
        let Self { tokens, step } = self;
        let mut ranges = (0..tokens).step_by(step).map(|start| start..tokens.min(start + step));
        if alike && session.observers.tracer.is_none() {
            session.backend.each_tile(ranges, visit)
        } else {
            ranges.try_for_each(visit)
        }
    }
}

fn flat(array: &Array) -> Result<Array> {
    array.reshape(&[array.height(), array.width()])
}

fn fixed<const N: usize>(values: Vec<Value>) -> Result<[Value; N]> {
    values.try_into().map_err(|_| Error::Model("a tile has the wrong number of values".into()))
}

impl Context<'_> {
    /// Runs `part`, which treats each token alone, so that a plan for long sequences may cut it into tiles.
    /// Its temporaries are then a tile's, and it can keep nothing but its inputs.
    ///
    /// All inputs and outputs are `[.., width]`, and differ only in their widths. A tile's are `[tokens, width]`.
    ///
    /// ```
    #[doc = in_block!(x: [2, 5, 8])]
    /// let [y] = cx.in_tiles([x], |cx, [x]| Ok([cx.gelu(x)?]))?;
    /// assert_eq!(y.dims(), [2, 5, 8]);
    #[doc = end_block!()]
    /// ```
    ///
    /// Linear layers, norms of a token, activations and dropout belong in it. Attention and rotary embeddings do
    /// not, since they need positions. Batch norm, [`Foreign`](crate::layers::Foreign) modules and losses are refused.
    pub fn in_tiles<const R: usize, const W: usize>(
        &mut self,
        inputs: [Value; R],
        part: impl Fn(&mut Context, [Value; R]) -> Result<[Value; W]> + 'static,
    ) -> Result<[Value; W]> {
        let part = move |cx: &mut Context, inputs| part(cx, fixed(inputs)?).map(Vec::from);
        fixed(self.tiled(inputs.into(), Rc::new(part), false)?)
    }

    /// As [`Self::in_tiles`], for the end of a block, whose result has the first input's shape and the block's type.
    ///
    /// The block must return the result as it is. A recomputation that only serves the backward then leaves it out.
    pub fn finish_in_tiles<const R: usize>(
        &mut self,
        inputs: [Value; R],
        part: impl Fn(&mut Context, [Value; R]) -> Result<Value> + 'static,
    ) -> Result<Value> {
        let part = move |cx: &mut Context, inputs| Ok(vec![part(cx, fixed(inputs)?)?]);
        fixed(self.tiled(inputs.into(), Rc::new(part), true)?).map(|[result]| result)
    }

    /// Tells the planner that this block could take so many `tokens` in tiles.
    pub(crate) fn offer_tiles(&self, tokens: usize, finishes: bool) {
        self.session.sizing.note_tiles(self.block, tokens, finishes);
    }

    /// [`Self::in_tiles`], or if it `finishes` the block [`Self::finish_in_tiles`], for any number of values.
    pub(crate) fn tiled(&mut self, inputs: Vec<Value>, part: Part, finishes: bool) -> Result<Vec<Value>> {
        let dims = inputs.first().map(|first| first.dims().to_vec()).unwrap_or_default();
        let leading = &dims[..dims.len().saturating_sub(1)];
        let agrees = |value: &Value| value.dims().split_last().is_some_and(|(_, own)| own == leading);
        require!(
            !leading.is_empty() && inputs.iter().all(agrees),
            "tiles need inputs of at least 2 dimensions that differ only in the last, not {inputs:?}"
        );
        let tokens = inputs[0].array.height();
        self.offer_tiles(tokens, finishes);
        let before = self.turns;
        let is_unread = self.outputs_are_unread && finishes;
        let results = match self.tile.filter(|_| tokens > 0) {
            Some(step) => self.cut(inputs, part, Cut { tokens, step }, is_unread)?,
            None => {
                let of_block = std::mem::replace(&mut self.outputs_are_unread, is_unread);
                let results = part(self, inputs);
                self.outputs_are_unread = of_block;
                results?
            }
        };
        require!(
            self.turns.has_only_drawn_since(before),
            "tiles cannot hold a loss, a batch norm or a Foreign module"
        );
        require!(
            results.iter().all(|result| agrees(result)
                && (!finishes || (result.dims(), result.dtype()) == (&dims, self.dtype()))),
            "tiles of shape {dims:?} cannot give {results:?}"
        );
        Ok(results)
    }

    fn cut(&mut self, inputs: Vec<Value>, part: Part, cut: Cut, is_unread: bool) -> Result<Vec<Value>> {
        inputs.iter().try_for_each(|input| self.check_own(input))?;
        let dims = inputs[0].dims().to_vec();
        let slots: Vec<_> = inputs.iter().map(|input| input.slot).collect();
        let of_input = |input: Value| Ok((flat(&input.array)?, input.slot.is_some()));
        let tiles = Tiles {
            part,
            block: self.block,
            dtype: self.dtype(),
            turns: self.turns,
            first_token: self.session.position.get().first_row * (cut.tokens / dims[0]),
            padding: self.padding_of(&inputs[0]),
            inputs: inputs.into_iter().map(of_input).collect::<Result<_>>()?,
        };
        let is_redone = self.keep() == Some(Keep::Least);
        let mut kept = Vec::new();
        let mut results = Vec::new();
        if !(is_redone && is_unread) {
            let phase = if is_redone { Phase::Ahead } else { self.phase };
            let (wholes, turns) = tiles.forward(self.session, phase, cut, is_unread, &mut kept)?;
            self.turns = turns;
            for (whole, tracked) in wholes {
                let shaped = whole.reshape(&[&dims[..dims.len() - 1], &[whole.width()]].concat())?;
                results.push(self.input(shaped, tracked, false));
            }
        }
        if is_unread {
            results.push(self.input(self.backend.sizer().empty(&dims, self.dtype())?, true, false));
        }
        let outputs: Vec<_> = results.iter().map(|result| result.slot).collect();
        if outputs.iter().all(Option::is_none) {
            return Ok(results);
        }
        let like = |(slot, (input, _)): (Option<SlotId>, &(Array, bool))| {
            slot.map(|slot| (slot, input.width(), input.dtype()))
        };
        let inputs: Vec<_> = slots.into_iter().zip(&tiles.inputs).map(like).collect();
        let tiles = is_redone.then_some(tiles);
        self.record(move |b| {
            let Some(gradients) = Gradients::take(b, cut.tokens, &inputs, &outputs)? else { return Ok(()) };
            let (session, copies) = (b.session, WeightCopies::default());
            let kept = RefCell::new(kept.into_iter());
            cut.each(session, is_redone, |range| {
                let redo =
                    |tiles: &Tiles| tiles.run(session, Phase::Record(Keep::All), &copies, &range, true);
                let redone = tiles.as_ref().map(redo).transpose()?.map(|(recorded, ..)| recorded);
                let recorded = redone.or_else(|| kept.borrow_mut().next());
                recorded.map_or(Ok(()), |recorded| gradients.through(session, recorded, &copies, range))
            })?;
            drop(tiles);
            gradients.finish(b)
        });
        Ok(results)
    }
}

impl Tiles {
    /// One tile's pass, its results, and the turns that it has taken.
    fn run(
        &self,
        session: &Session,
        phase: Phase,
        copies: &WeightCopies,
        range: &Range<usize>,
        is_unread: bool,
    ) -> Result<(Recorded, Vec<Value>, Turns)> {
        let mut cx = Context::new(session, self.block, phase, self.dtype);
        cx.turns = self.turns;
        cx.copies = copies.clone();
        cx.outputs_are_unread = is_unread;
        cx.tokens = Some(self.first_token + range.start..self.first_token + range.end);
        if let Some(whole) = &self.padding {
            let marks = whole.marks.reshape(&[whole.marks.len()])?.narrow(range.clone())?;
            cx.padding = Some(Padding { marks, before: range.start, ..*whole });
        }
        let input =
            |(whole, tracked): &(Array, bool)| Ok(cx.input(whole.narrow(range.clone())?, *tracked, false));
        let values = self.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        let inputs = values.iter().map(|value| value.slot).collect();
        let results = (self.part)(&mut cx, values)?;
        for result in &results {
            require!(
                matches!(*result.dims(), [tokens, _] if tokens == range.len()),
                "a tile of {} tokens cannot give {result:?}",
                range.len()
            );
            if !is_unread {
                cx.check_own(result)?;
            }
        }
        let outputs = results.iter().map(|result| result.slot).collect();
        let turns = cx.turns;
        Ok((Recorded { tape: cx.into_tape(), inputs, outputs }, results, turns))
    }

    /// Runs every tile, and adds its tape to `kept` if the `phase` records. Gives each whole result, with whether it
    /// has a gradient, unless they are unread.
    fn forward(
        &self,
        session: &Session,
        phase: Phase,
        cut: Cut,
        is_unread: bool,
        kept: &mut Vec<Recorded>,
    ) -> Result<(Vec<(Array, bool)>, Turns)> {
        let backend = session.backend;
        let records = matches!(phase, Phase::Record(_));
        let (copies, kept, first) = (WeightCopies::default(), RefCell::new(kept), OnceCell::new());
        cut.each(session, !records, |range| {
            let (recorded, mut results, turns) = self.run(session, phase, &copies, &range, is_unread)?;
            kept.borrow_mut().extend(records.then_some(recorded));
            results.retain(|_| !is_unread);
            let room = |result: &Value| {
                Ok((
                    backend.empty(&[cut.tokens, result.array.width()], result.dtype())?,
                    result.slot.is_some(),
                ))
            };
            let made = first.get().is_none().then(|| results.iter().map(room).collect::<Result<Vec<_>>>());
            let made = made.transpose()?;
            let (wholes, _) = first.get_or_init(|| (made.unwrap_or_default(), turns));
            let mut pairs = wholes.iter().zip(&results);
            pairs.try_for_each(|((whole, _), part)| {
                backend.overwrite(&whole.narrow(range.clone())?, &part.array)
            })
        })?;
        Ok(first.into_inner().unwrap_or((Vec::new(), self.turns)))
    }
}

/// Where the tiles put an input's gradient.
struct Target {
    slot: SlotId,
    whole: Array,
    /// Whether it is the gradient so far, which they add to.
    is_sum: bool,
}

/// The whole gradients on both sides of the tiles, as `[tokens, width]`.
struct Gradients {
    of_inputs: Vec<Option<Target>>,
    of_outputs: Vec<Option<Array>>,
}

impl Gradients {
    /// Each of `inputs` has its width and its type. `None` if no loss depends on the `outputs`.
    fn take(
        b: &mut Backward,
        tokens: usize,
        inputs: &[Option<(SlotId, usize, DType)>],
        outputs: &[Option<SlotId>],
    ) -> Result<Option<Self>> {
        let of_output = |&slot| b.take(slot)?.map(|gradient| flat(&gradient)).transpose();
        let of_outputs = outputs.iter().map(of_output).collect::<Result<Vec<_>>>()?;
        if of_outputs.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut of_inputs = Vec::new();
        for &input in inputs {
            let Some((slot, width, dtype)) = input else {
                of_inputs.push(None);
                continue;
            };
            let is_sum = b.has_gradient(slot);
            // The first input's may take the place of the first output's, a tile at a time.
            let fits = |dy: &&Array| {
                of_inputs.is_empty() && dy.is_sole() && (dy.width(), dy.dtype()) == (width, dtype)
            };
            let whole = match of_outputs[0].as_ref().filter(fits) {
                _ if is_sum => flat(&b.accumulator(slot)?)?,
                Some(dy) => dy.clone(),
                None => b.backend.empty(&[tokens, width], dtype)?,
            };
            of_inputs.push(Some(Target { slot, whole, is_sum }));
        }
        Ok(Some(Self { of_inputs, of_outputs }))
    }

    /// The backward of one tile.
    fn through(
        &self,
        session: &Session,
        tile: Recorded,
        copies: &WeightCopies,
        range: Range<usize>,
    ) -> Result<()> {
        let backend = session.backend;
        let mut b = tile.tape.backward(session);
        b.copies = copies.clone();
        for (slot, whole) in tile.outputs.into_iter().zip(&self.of_outputs) {
            whole.as_ref().map_or(Ok(()), |whole| b.add(slot, whole.narrow(range.clone())?))?;
        }
        b.unwind()?;
        // The first comes last, since another's may be a view of what it overwrites.
        for (slot, target) in tile.inputs.into_iter().zip(&self.of_inputs).rev() {
            let Some(Target { whole, is_sum, .. }) = target else { continue };
            let to = &whole.narrow(range.clone())?;
            match b.take_as_is(slot) {
                Some(term) if *is_sum => backend.add_into(to, &term)?,
                Some(term) if (term.allocation(), term.span()) == (to.allocation(), to.span()) => {}
                Some(term) => backend.overwrite(to, &term)?,
                None if *is_sum => {}
                None => backend.run(Zero { out: to })?,
            }
        }
        Ok(())
    }

    fn finish(self, b: &mut Backward) -> Result<()> {
        drop(self.of_outputs);
        let mut new = self.of_inputs.into_iter().flatten().filter(|target| !target.is_sum);
        new.try_for_each(|Target { slot, whole, .. }| b.add(Some(slot), whole))
    }
}
