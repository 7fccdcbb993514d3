//! A batch of images to `[N, H/4, W/4, outputs]`.

use std::ops::Range;

use candle_core::DType;

use super::pixels::{image_dims, scale_and_shift};
use super::pool::slide;
use crate::error::require;
use crate::layers::norm::Constants;
use crate::layers::{BatchNorm, Conv2d};
use crate::ops::batch_norm::{Gate, Moments, NormBackward, NormGradient, NormGradientSums};
use crate::ops::conv::{Conv, ConvWeightGradient};
use crate::ops::pixels::Pixels;
use crate::ops::pool::{MaxPool, MaxPoolGradient};
use crate::ops::{Array, Backend, Window};
use crate::solver::Keep;
use crate::tape::{Backward, Session};
use crate::{Context, Result, Value};

/// ResNet's first layers: a convolution, batch norm, ReLU, and a 3x3 max-pool with stride 2.
///
/// u8 `[N,H,W,3]` or f32 `[N,3,H,W]` to `[N, H/4, W/4, outputs]`, if the convolution has stride 2.
///
/// ```
/// let mut parameters = Parameters::new();
/// let conv = Conv2d::new(&mut parameters, "conv1", 3, 8, 7)?.stride(2);
/// let stem = ImageStem::new(conv, BatchNorm::new(&mut parameters, "bn1", 8)?);
#[doc = in_block!(parameters; images: u8 [2, 16, 16, 3])]
/// let y = stem.forward(cx, images)?;
/// assert_eq!(y.dims(), [2, 4, 4, 8]);
#[doc = end_block!()]
/// ```
///
/// The convolution's output is a network's largest tensor, so this works on a few images at a time.
/// Under a tight budget that output never exists whole: it is computed again for each pass over it,
/// and batch norm still uses the whole batch's statistics. Every option gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageStem {
    pub(crate) conv: Conv2d,
    norm: BatchNorm,
    scale: [f32; 3],
    shift: [f32; 3],
}

/// The three layers' rows in a trace, between which the work on each tile moves.
#[derive(Clone, Copy)]
struct TraceRows {
    conv: Option<usize>,
    norm: Option<usize>,
    pool: Option<usize>,
}

/// The convolution of a batch of images, a tile at a time.
///
/// Batch norm and ReLU keep a channel's order, or turn it round where its gain is below zero. So the convolution is
/// pooled first, in the pass that measures it, and only a quarter of it is normalised.
struct Tiles {
    stem: ImageStem,
    rows: TraceRows,
    images: Array,
    weight: Array,
    /// The batch norm's.
    gains: Array,
    dtype: DType,
    /// Of the images as activations, and of their convolution.
    input: [usize; 4],
    output: [usize; 4],
    /// Images in a tile.
    step: usize,
    /// The whole convolution, where it is kept.
    whole: Option<Array>,
}

impl Tiles {
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        crate::layers::tiles(self.input[0], self.step)
    }

    fn empty(
        &self,
        backend: &Backend,
        [_, height, width, channels]: [usize; 4],
        range: &Range<usize>,
    ) -> Result<Array> {
        backend.empty(&[range.len(), height, width, channels], self.dtype)
    }

    fn pixels(&self, backend: &Backend, range: &Range<usize>) -> Result<Array> {
        let from = &self.images.narrow(range.clone())?;
        let to = self.empty(backend, self.input, range)?;
        backend.run(Pixels { from, scale: self.stem.scale, shift: self.stem.shift, to: &to }).map(|()| to)
    }

    fn convolve(&self, backend: &Backend, range: &Range<usize>) -> Result<Array> {
        let y = match &self.whole {
            Some(whole) => whole.narrow(range.clone())?,
            None => self.empty(backend, self.output, range)?,
        };
        let window = self.stem.conv.window;
        let x = &self.pixels(backend, range)?;
        backend.run(Conv { window, x, weight: &self.weight, y: &y }).map(|()| y)
    }

    /// A tile of the convolution, from where it is kept if it is.
    fn again(&self, session: &Session, range: &Range<usize>) -> Result<Array> {
        session.enter(self.rows.conv);
        match &self.whole {
            Some(whole) => whole.narrow(range.clone()),
            None => self.convolve(session.backend, range),
        }
    }

    fn pool_tile(&self, session: &Session, x: &Array, [y, choice]: [&Array; 2]) -> Result<()> {
        session.enter(self.rows.pool);
        session.backend.run(MaxPool { window: ImageStem::POOL, x, signs: Some(&self.gains), y, choice })
    }

    /// Convolves and pools each tile, and adds its moments to any `sums`.
    fn pool(&self, session: &Session, sums: Option<&Array>) -> Result<Array> {
        let backend = session.backend;
        session.enter(self.rows.pool);
        let pooled = backend.empty(&slide(ImageStem::POOL, self.output)?, self.dtype)?;
        for range in self.ranges() {
            session.enter(self.rows.conv);
            let x = &self.convolve(backend, &range)?;
            session.enter(self.rows.norm);
            sums.map_or(Ok(()), |sums| backend.run(Moments { x, sums }))?;
            session.enter(self.rows.pool);
            let y = &pooled.narrow(range)?;
            self.pool_tile(session, x, [y, &backend.empty(y.dims(), DType::U8)?])?;
        }
        Ok(pooled)
    }
}

impl ImageStem {
    pub(crate) const POOL: Window = Window { size: 3, stride: 2, padding: 1 };

    /// A stem of these layers, which scales bytes to `[0, 1]`.
    pub fn new(conv: Conv2d, norm: BatchNorm) -> Self {
        Self { conv, norm, scale: [1.0 / 255.0; 3], shift: [0.0; 3] }
    }

    /// The same stem, which turns a byte into `(byte / 255 - mean) / deviation`.
    #[must_use]
    pub fn normalized(self, mean: [f32; 3], deviation: [f32; 3]) -> Self {
        let [scale, shift] = scale_and_shift(mean, deviation);
        Self { scale, shift, ..self }
    }

    /// Takes one of the batch's inputs: u8 `[N,H,W,3]`, or f32 `[N,3,H,W]`, which is used as it is.
    pub fn forward(&self, cx: &mut Context, images: Value) -> Result<Value> {
        require!(
            self.conv.bias.is_none(),
            "a stem's batch norm would cancel its convolution's bias; make it with `Conv2d::new`"
        );
        let input = image_dims(&images, "a stem")?;
        let backend = cx.backend;
        let dtype = cx.dtype();
        let output = self.conv.output(cx, input)?;
        let step = backend.tile_elements() / output[1..].iter().product::<usize>();
        cx.session.store.parameters.check_owns(self.norm.affine)?;
        let tracked = cx.trains([self.conv.weight].into_iter().chain(self.norm.affine));
        let keeps = cx.records(tracked) && cx.keep() != Some(Keep::Least);
        let [conv, norm] =
            [("conv", self.conv.weight), ("batch norm + relu", self.norm.affine[0])].map(|(kind, weight)| {
                let layer = cx.layer(kind, Some(weight));
                cx.gives(&output, dtype);
                layer
            });
        let rows = TraceRows { conv, norm, pool: cx.layer("max-pool", None) };
        let session = cx.session;
        session.enter(rows.conv);
        let whole = keeps.then(|| backend.empty(&output, dtype)).transpose()?;
        let weight = session.store.whole(self.conv.weight)?;
        let tiles = Tiles {
            stem: *self,
            rows,
            images: images.array,
            weight,
            gains: cx.parameter(self.norm.affine[0]).clone(),
            dtype,
            input,
            output,
            step,
            whole,
        };

        let mut pooled = None;
        let constants = self.norm.constants(cx, &output, |sums| {
            pooled = Some(tiles.pool(session, Some(sums))?);
            Ok(())
        })?;
        let pooled = pooled.map_or_else(|| tiles.pool(session, None), Ok)?;
        session.enter(rows.norm);
        let y = constants.normalise(backend, &pooled, None, true)?;
        session.enter(rows.pool);
        Ok(cx.result(y, tracked, move |b, dy| tiles.backward(b, &constants, &dy)))
    }
}

impl Tiles {
    /// Two passes over the tiles, since batch norm's gradient needs its sums over them all.
    fn backward(self, b: &mut Backward, constants: &Constants, dpooled: &Array) -> Result<()> {
        let Self { stem, rows, output, .. } = self;
        let (session, backend) = (b.session, b.backend);
        let sums = &backend.zeros(&[2, output[3]], DType::F64)?;
        let of =
            NormBackward { x: dpooled, dy: dpooled, norm: constants.norm(), gate: Gate::Recomputed, sums };
        session.enter(rows.pool);
        let choices = backend.empty(dpooled.dims(), DType::U8)?;
        // Only the chosen cells have a gradient, so the sums need no others.
        for range in self.ranges() {
            let dy = &dpooled.narrow(range.clone())?;
            let x = &backend.empty_like(dy)?;
            self.pool_tile(session, &self.again(session, &range)?, [x, &choices.narrow(range)?])?;
            session.enter(rows.norm);
            backend.run(NormGradientSums(NormBackward { x, dy, ..of }))?;
            session.enter(rows.pool);
        }
        session.enter(rows.norm);
        stem.norm.add_gradients(b, sums)?;
        session.enter(rows.conv);
        let Some(dweight) = &session.store.gradient(stem.conv.weight)? else { return Ok(()) };
        stem.norm.close_sums(session, sums)?;
        for range in self.ranges() {
            let x = &self.again(session, &range)?;
            session.enter(rows.pool);
            let (from, choice) = (&dpooled.narrow(range.clone())?, &choices.narrow(range.clone())?);
            let dy = &self.empty(backend, output, &range)?;
            backend.run(MaxPoolGradient { window: ImageStem::POOL, dy: from, choice, dx: dy })?;
            session.enter(rows.norm);
            let of = NormBackward { x, dy, ..of };
            backend.run(NormGradient { of, count: constants.count, dx: dy, dresidual: None })?;
            session.enter(rows.conv);
            let x = &self.pixels(backend, &range)?;
            backend.run(ConvWeightGradient { window: stem.conv.window, x, dy, dweight })?;
        }
        Ok(())
    }
}
