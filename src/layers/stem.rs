//! A batch of images to `[N, H/4, W/4, outputs]`.

use std::ops::Range;

use candle_core::DType;

use super::pool::slide;
use super::{BatchNorm, Conv2d};
use crate::ops::batch_norm::{Gate, Moments, NormBackward, NormGradient, NormGradientSums, Normalize};
use crate::ops::conv::{Conv, ConvWeightGradient};
use crate::ops::pixels::Pixels;
use crate::ops::pool::{MaxPool, MaxPoolGradient};
use crate::ops::{Array, Backend, Window};
use crate::plan::Keep;
use crate::{Context, Error, Result, Value};

const POOL: Window = Window { size: 3, stride: 2, padding: 1 };

/// ResNet's first layers: a convolution, batch norm, ReLU, and a 3x3 max-pool with stride 2.
///
/// The convolution's output is a network's largest tensor, so this works on a few images at a time.
/// Under a tight budget that output never exists whole: it is computed again for each pass over it,
/// and batch norm still uses the whole batch's statistics. Every option gives the same bits.
#[derive(Clone, Copy, Debug)]
pub struct ImageStem {
    conv: Conv2d,
    norm: BatchNorm,
    scale: [f32; 3],
    shift: [f32; 3],
}

/// The convolution of a batch of images, a tile at a time.
struct Tiles {
    stem: ImageStem,
    images: Array,
    weight: Array,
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
        super::tiles(self.input[0], self.step)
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
        let (from, to) = (&self.images.narrow(range.clone())?, self.empty(backend, self.input, range)?);
        backend.run(Pixels { from, scale: self.stem.scale, shift: self.stem.shift, to: &to }).map(|()| to)
    }

    fn convolve(&self, backend: &Backend, range: &Range<usize>) -> Result<Array> {
        let y = match &self.whole {
            Some(whole) => whole.narrow(range.clone())?,
            None => self.empty(backend, self.output, range)?,
        };
        let (window, x) = (self.stem.conv.window, &self.pixels(backend, range)?);
        backend.run(Conv { window, x, weight: &self.weight, y: &y }).map(|()| y)
    }

    /// A tile that has been convolved before.
    fn again(&self, backend: &Backend, range: &Range<usize>) -> Result<Array> {
        self.whole.as_ref().map_or_else(|| self.convolve(backend, range), |whole| whole.narrow(range.clone()))
    }
}

impl ImageStem {
    /// A stem of these layers, which scales bytes to `[0, 1]`.
    pub fn new(conv: Conv2d, norm: BatchNorm) -> Self {
        Self { conv, norm, scale: [1.0 / 255.0; 3], shift: [0.0; 3] }
    }

    /// The same stem, which turns a byte into `(byte / 255 - mean) / deviation`.
    #[must_use]
    pub fn normalized(self, mean: [f32; 3], deviation: [f32; 3]) -> Self {
        let shift = std::array::from_fn(|channel| -mean[channel] / deviation[channel]);
        Self { scale: deviation.map(|deviation| 1.0 / (255.0 * deviation)), shift, ..self }
    }

    /// Takes one of the batch's inputs: u8 `[N,H,W,3]`, or f32 `[N,3,H,W]`, which is used as it is.
    pub fn forward(&self, cx: &mut Context, images: Value) -> Result<Value> {
        let input = match (images.dtype(), images.dims(), images.slot) {
            (DType::U8, &[n, h, w, 3], None) | (DType::F32, &[n, 3, h, w], None) => [n, h, w, 3],
            _ => {
                return Err(Error::Model(format!(
                    "a stem takes input images, u8 [N,H,W,3] or f32 [N,3,H,W], not {images:?}"
                )));
            }
        };
        let (stem, backend, dtype) = (*self, cx.backend, cx.dtype());
        let output = self.conv.output(cx, input)?;
        let step = backend.kernels().tile_elements() / output[1..].iter().product::<usize>();
        cx.session.store.parameters.check_owns(self.norm.affine)?;
        let tracked = cx.trains([self.conv.weight].into_iter().chain(self.norm.affine));
        let keeps = cx.records(tracked) && cx.keep() != Some(Keep::Least);
        let [conv, norm] =
            [("conv", self.conv.weight), ("batch norm + relu", self.norm.affine[0])].map(|(kind, weight)| {
                let layer = cx.layer(kind, Some(weight));
                cx.gives(&output, dtype);
                layer
            });
        let (pool, session) = (cx.layer("max-pool", None), cx.session);
        session.enter(conv);
        let whole = keeps.then(|| backend.empty(&output, dtype)).transpose()?;
        let weight = cx.parameter(self.conv.weight).clone();
        let tiles = Tiles { stem, images: images.array, weight, dtype, input, output, step, whole };

        let constants = self.norm.constants(cx, &output, |sums| {
            tiles.ranges().try_for_each(|range| {
                session.enter(conv);
                let x = &tiles.convolve(backend, &range)?;
                session.enter(norm);
                backend.run(Moments { x, sums })
            })
        })?;
        session.enter(pool);
        let pooled = backend.empty(&slide(POOL, output)?, dtype)?;
        let choices = cx.records(tracked).then(|| backend.empty(pooled.dims(), DType::U8)).transpose()?;
        for range in tiles.ranges() {
            session.enter(conv);
            let x = tiles.again(backend, &range)?;
            session.enter(norm);
            let (normal, y) = (backend.reuse(&x)?, &pooled.narrow(range.clone())?);
            backend.run(Normalize {
                x: &x,
                norm: constants.norm(),
                residual: None,
                relu: true,
                y: &normal,
            })?;
            session.enter(pool);
            let choice = &choices
                .as_ref()
                .map_or_else(|| backend.empty(y.dims(), DType::U8), |all| all.narrow(range))?;
            backend.run(MaxPool { window: POOL, x: &normal, y, choice })?;
        }
        let Some(choices) = choices else { return Ok(cx.output(pooled, tracked)) };

        Ok(cx.result(pooled, tracked, move |b, dpooled| {
            let (backend, sums) = (b.backend, &b.backend.zeros(&[2, output[3]], DType::F64)?);
            let each_tile = |then: &dyn Fn(&Range<usize>, NormBackward) -> Result<()>| {
                tiles.ranges().try_for_each(|range| {
                    b.session.enter(conv);
                    let x = &tiles.again(backend, &range)?;
                    b.session.enter(pool);
                    let dy = &tiles.empty(backend, output, &range)?;
                    let (from, choice) = (&dpooled.narrow(range.clone())?, &choices.narrow(range.clone())?);
                    backend.run(MaxPoolGradient { window: POOL, dy: from, choice, dx: dy })?;
                    b.session.enter(norm);
                    then(&range, NormBackward { x, dy, norm: constants.norm(), gate: Gate::Recomputed, sums })
                })
            };
            each_tile(&|_, of| backend.run(NormGradientSums(of)))?;
            stem.norm.add_gradients(b, sums)?;
            b.session.enter(conv);
            let Some(dweight) = &b.session.store.gradient(stem.conv.weight)? else { return Ok(()) };
            each_tile(&|range, of| {
                backend.run(NormGradient {
                    of,
                    count: output[..3].iter().product(),
                    dx: of.dy,
                    dresidual: None,
                })?;
                b.session.enter(conv);
                let (window, x) = (stem.conv.window, &tiles.pixels(backend, range)?);
                backend.run(ConvWeightGradient { window, x, dy: of.dy, dweight })
            })
        }))
    }
}
