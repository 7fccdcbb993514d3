//! A decoder's step in generating several texts at once.

use candle_core::DType;
use ckpt_train::layers::{CachedAttention, Rotary};
use ckpt_train::{Batch, Block, Context, Model, Result, Value};

use super::decoder::{SelfAttention, finish, gated};
use super::delta::LinearAttention;
use super::llama::{Llama, Trunk, feed_all};

impl Llama {
    /// For generation: one step of several texts, each of which gains one token or many. The outputs are `logits`,
    /// `[R, vocab]`, and the `cache`, which has gained the tokens' keys and values in place. The inputs are:
    ///
    /// - `ids`, `[N]`: the new tokens of all the texts.
    /// - `places`, `[N,2]`, and `cache`, as [`CachedAttention`] takes them. See also [`Self::memory_pages`].
    /// - `picks`, `[R]`: which of the `N` tokens get logits.
    ///
    /// On a CPU, a text's logits are the same to the bit whatever else is in the batch, and however it is cut.
    pub fn generator(&self) -> Result<Model> {
        let attend = |layer, name, weights: SelfAttention| {
            let attention = self.cached_attention(layer, weights.rotary.clone());
            Block::new(name, ["x", "cache", "places"], ["x"], move |cx, [x, cache, places]| {
                cx.decode();
                Ok([weights.step(cx, x, |cx, heads| attention.forward(cx, heads, &cache, &places))?])
            })
        };
        let recall = |layer, name, weights: LinearAttention| {
            let before = self.memory_of(layer + 1);
            Block::new(name, ["x", "cache", "places"], ["x"], move |cx, [x, cache, places]| {
                cx.decode();
                Ok([weights
                    .forward(cx, x, |cx, rule, inputs| rule.step(cx, inputs, [&cache, &places], before))?])
            })
        };
        let Trunk { parameters, mut blocks, norm, output } = self.trunk(&attend, &recall, &feed_all)?;
        // The other tokens were needed only for the last layer's keys and values.
        let pick =
            Block::new("picks", ["x", "picks"], ["x"], |cx, [x, picks]| Ok([cx.pick_rows(x, &picks)?]));
        blocks.insert(blocks.len() - self.layers.min(1), pick);
        blocks.push(Block::new("lm_head", ["x"], ["logits"], move |cx, [x]| {
            Ok([norm.forward(cx, x).and_then(|x| output.forward(cx, x))?])
        }));
        Model::new(parameters, ["ids", "places", "cache", "picks"], blocks)?.with_outputs(["logits", "cache"])
    }

    /// The shape of a [`Self::generator`]'s cache of so many `pages`.
    pub fn cache_dims(&self, pages: usize) -> Vec<usize> {
        CachedAttention::cache_dims(pages, self.attending(self.layers).max(1), self.key_width())
    }

    /// The largest batch of a [`Self::generator`] that takes so many `tokens` and `picks` at a time.
    pub fn generator_batch(&self, tokens: usize, picks: usize, pages: usize) -> Result<Batch> {
        let ids = |dims: &[usize]| (DType::U32, dims.to_vec());
        Batch::shaped(&[
            ids(&[tokens]),
            ids(&[tokens, 2]),
            (DType::F32, self.cache_dims(pages)),
            ids(&[picks]),
        ])
    }

    /// How many pages of the cache a text takes just before its first page, for the memory of any
    /// [`Delta`](super::llama::Delta) layers. No other text may use them.
    pub fn memory_pages(&self) -> usize {
        self.memory_of(self.layers).div_ceil(self.cache_dims(1).iter().product::<usize>().max(1))
    }

    /// How many elements the delta layers among the first so many `layers` remember of a text.
    fn memory_of(&self, layers: usize) -> usize {
        self.delta.as_ref().map_or(0, |delta| delta.count_among(layers).saturating_mul(delta.state_len()))
    }

    /// How many of the first so many `layers` have keys and values in the cache.
    fn attending(&self, layers: usize) -> usize {
        layers - self.delta.as_ref().map_or(0, |delta| delta.count_among(layers))
    }

    fn cached_attention(&self, layer: usize, rotary: Rotary) -> CachedAttention {
        let window = self.sliding_in(layer).map_or(usize::MAX, |sliding| sliding.window);
        let attention = CachedAttention::new(self.attending(layer), rotary).window(window);
        if let Some(scale) = self.score_scale { attention.scale(scale) } else { attention }
    }
}

impl SelfAttention {
    /// The next `x`, `[N,H]`. `attend` takes the queries, keys and values before their rotation.
    fn step(
        &self,
        cx: &mut Context,
        x: Value,
        attend: impl FnOnce(&mut Context, [Value; 3]) -> Result<Value>,
    ) -> Result<Value> {
        let (heads, gate) = self.project(cx, x.clone())?;
        let mixed = attend(cx, heads)?;
        let mixed = gated(cx, mixed, gate)?;
        finish(cx, self.output, mixed, self.output_norm, x)
    }
}
