//! A residual block's layers, with their statistics, on one tile.

use std::ops::Range;

use super::Unit;
use crate::layers::norm::Constants;
use crate::layers::tiles;
use crate::ops::Array;
use crate::ops::batch_norm::{Moments, Normalize};
use crate::ops::conv::Conv;
use crate::tape::Session;
use crate::{Context, Result};

/// A unit's convolution, in one pass.
#[derive(Clone, Copy)]
pub(super) struct Convolution {
    pub unit: Unit,
    /// Its row in a trace, and its batch norm's.
    pub trace_rows: [Option<usize>; 2],
    /// Whether anything wants the gradient of its output.
    pub is_tracked: bool,
}

/// A convolution whose batch norm has its statistics.
pub(super) struct Normalised {
    pub convolution: Convolution,
    pub constants: Constants,
}

/// All that gives a tile of the output from one of the input.
pub(super) struct Network {
    pub inner: Vec<Normalised>,
    pub last: Normalised,
    pub shortcut: Option<Normalised>,
    pub step: usize,
}

impl Convolution {
    pub(super) fn new(cx: &mut Context, unit: Unit, norm_kind: &'static str, input_is_tracked: bool) -> Self {
        let trace_rows =
            [("conv", unit.conv.weight), (norm_kind, unit.norm.affine[0])].map(|(kind, weight)| {
                let row = cx.layer(kind, Some(weight));
                cx.gives(&unit.output, cx.dtype());
                row
            });
        Self { unit, trace_rows, is_tracked: input_is_tracked || cx.trains([unit.conv.weight]) }
    }

    fn write(&self, session: &Session, x: &Array, y: &Array) -> Result<()> {
        session.enter(self.trace_rows[0]);
        let weight = &session.store.whole(self.unit.conv.weight)?;
        session.backend.run(Conv { window: self.unit.conv.window, x, weight, y })
    }

    pub(super) fn of(&self, session: &Session, x: &Array) -> Result<Array> {
        let [_, height, width, channels] = self.unit.output;
        session.enter(self.trace_rows[0]);
        let y = session.backend.empty(&[x.dims()[0], height, width, channels], x.dtype())?;
        self.write(session, x, &y).map(|()| y)
    }

    /// Gets its statistics. If they have to be measured, that leaves its whole output, which is given too.
    pub(super) fn measure(
        self,
        cx: &mut Context,
        step: usize,
        input: impl Fn(Range<usize>) -> Result<Array>,
    ) -> Result<(Normalised, Option<Array>)> {
        let session = cx.session;
        let dtype = cx.dtype();
        let mut whole = None;
        let constants = self.unit.norm.constants(cx, &self.unit.output, |sums| {
            session.enter(self.trace_rows[0]);
            let whole = whole.insert(session.backend.empty(&self.unit.output, dtype)?);
            tiles(self.unit.output[0], step).try_for_each(|range| {
                let y = &whole.narrow(range.clone())?;
                self.write(session, &input(range)?, y)?;
                session.enter(self.trace_rows[1]);
                session.backend.run(Moments { x: y, sums })
            })
        })?;
        Ok((Normalised { convolution: self, constants }, whole))
    }
}

impl Normalised {
    /// Normalises its convolution's output `x`, in place if nothing else holds that.
    pub(super) fn of(
        &self,
        session: &Session,
        x: Array,
        residual: Option<&Array>,
        relu: bool,
    ) -> Result<Array> {
        session.enter(self.convolution.trace_rows[1]);
        self.constants.normalise(session.backend, &x, residual, relu)
    }

    /// Whether anything wants the gradient of its output.
    pub(super) fn is_tracked(&self, cx: &Context) -> bool {
        self.convolution.is_tracked || cx.trains(self.convolution.unit.norm.affine)
    }
}

/// A tile of the output of the last of `inner`. `whole` is that one's convolution, if it is held.
pub(super) fn through(
    session: &Session,
    inner: &[Normalised],
    x: &Array,
    whole: Option<&Array>,
    range: Range<usize>,
) -> Result<Array> {
    let Some((last, before)) = inner.split_last() else { return x.narrow(range) };
    let y = match whole {
        Some(whole) => whole.narrow(range)?,
        None => last.convolution.of(session, &through(session, before, x, None, range)?)?,
    };
    last.of(session, y, None, true)
}

impl Network {
    /// `wholes` are the last convolution's output and the shortcut's, if they are held.
    pub(super) fn output(
        &self,
        session: &Session,
        x: &Array,
        may_overwrite: bool,
        wholes: [Option<Array>; 2],
    ) -> Result<Array> {
        let Self { inner, last, .. } = self;
        let [whole, whole_shortcut] = wholes;
        let dims = last.convolution.unit.output;
        session.enter(last.convolution.trace_rows[1]);
        let out = match &whole {
            Some(whole) => whole.clone(),
            None if may_overwrite && x.dims() == dims => session.backend.reuse(x)?,
            None => session.backend.empty(&dims, x.dtype())?,
        };
        for range in tiles(dims[0], self.step) {
            let to = &out.narrow(range.clone())?;
            let y = match whole {
                Some(_) => to.clone(),
                None => last.convolution.of(session, &through(session, inner, x, None, range.clone())?)?,
            };
            let mut residual = x.narrow(range.clone())?;
            if let Some(shortcut) = &self.shortcut {
                let y = match &whole_shortcut {
                    Some(whole) => whole.narrow(range)?,
                    None => shortcut.convolution.of(session, &residual)?,
                };
                residual = shortcut.of(session, y, None, false)?;
            }
            // By way of `y`, since `to` may be the residual.
            session.enter(last.convolution.trace_rows[1]);
            let norm = last.constants.norm();
            session.backend.run(Normalize { x: &y, norm, residual: Some(&residual), relu: true, y: &y })?;
            if whole.is_none() {
                session.backend.overwrite(to, &y)?;
            }
        }
        Ok(out)
    }
}
