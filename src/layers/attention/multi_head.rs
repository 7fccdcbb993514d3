//! Queries `[B,T,..]`, and keys and values `[B,S,..]`, to the shape of the queries.

use crate::error::require;
use crate::layers::check_ids;
use crate::ops::Array;
use crate::ops::multi_head::{Dropping, Heads, MultiHead, MultiHeadGradient, Pattern};
use crate::tape::{Backward, SlotId};
use crate::{Context, Result, Value};

/// Scaled dot-product attention over several heads, as PyTorch's `scaled_dot_product_attention`.
///
/// Queries `[B, T, heads * head_width]`, and keys and values `[B, S, key_heads * head_width]`, to the
/// shape of the queries: as linear layers give and take them. `heads` is a multiple of `key_heads`.
///
/// ```no_run
/// let attention = Attention::new(4).dropout(0.1);
#[doc = in_block!(x: [2, 5, 16], mask: u32 [2, 5])]
/// let y = attention.forward(cx, x.clone(), x.clone(), x, Some(mask))?;
/// assert_eq!(y.dims(), [2, 5, 16]);
#[doc = end_block!()]
/// ```
///
/// It has no parameters. Only its inputs are kept for the backward, and scores exist a tile at a time,
/// so its memory grows with the length and not with its square.
///
/// Where positions matter and `S` is more than `T`, the queries are those of the last positions.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention {
    head_width: usize,
    scale: f32,
    causal: bool,
    window: Option<usize>,
    packed: bool,
    dropout: f32,
}

impl Attention {
    /// Attention in which every query sees every key, with scores divided by `sqrt(head_width)`.
    pub fn new(head_width: usize) -> Self {
        let scale = (head_width as f32).sqrt().recip();
        Self { head_width, scale, causal: false, window: None, packed: false, dropout: 0.0 }
    }

    /// The same attention, in which no position sees a later one.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// The same attention, in which a position sees only those less than `size` away: if it is causal,
    /// the last `size`, with itself.
    pub fn window(self, size: usize) -> Self {
        Self { window: Some(size), ..self }
    }

    /// The same attention for rows that each hold several sequences. A position sees only those that have
    /// its own id in the mask, and padding sees nothing.
    pub fn packed(self) -> Self {
        Self { packed: true, ..self }
    }

    /// The same attention, with scores multiplied by `scale` instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The same attention, with dropout of its weights in training. The mask takes no memory.
    pub fn dropout(self, rate: f32) -> Self {
        Self { dropout: rate, ..self }
    }

    /// No query sees a key whose id in `mask`, u32 `[B,S]`, is 0. A query that sees no key gives zeros.
    pub fn forward(
        &self,
        cx: &mut Context,
        queries: Value,
        keys: Value,
        values: Value,
        mask: Option<Value>,
    ) -> Result<Value> {
        let mut pattern = self.pattern()?;
        let [examples, steps, heads] = self.check(pattern, &queries, &keys, &values, mask.as_ref())?;
        cx.layer(if self.causal { "causal attention" } else { "attention" }, None);
        if self.dropout > 0.0 && cx.is_training() {
            pattern.dropping = Dropping::new(cx.next_key(&[examples, steps, heads]), self.dropout);
        }
        let inputs = [cx.activation(queries)?, cx.activation(keys)?, cx.activation(values)?];
        let slots = inputs.each_ref().map(|input| input.slot);
        let [queries, keys, values] = inputs.map(|input| input.array);
        let tracked = slots.iter().any(Option::is_some);
        let out = cx.room_like(&queries, tracked)?;
        let saved = Saved { slots, queries, keys, values, mask: mask.map(|mask| mask.array), pattern };
        cx.backend.run(MultiHead { of: saved.heads(), out: &out })?;
        Ok(cx.result(out, tracked, move |b, dout| saved.backward(b, dout)))
    }

    /// Without dropout.
    fn pattern(&self) -> Result<Pattern> {
        let Self { head_width, scale, causal, window, packed, dropout } = *self;
        require!(
            head_width > 0,
            "attention with heads of 0 cannot take anything; they must be at least 1 wide"
        );
        require!(scale > 0.0 && scale.is_finite(), "attention's scale must be above 0, not {scale}");
        require!(window != Some(0), "attention's window must hold at least 1 position");
        require!(
            (0.0..1.0).contains(&dropout),
            "a dropout rate must be at least 0 and below 1, not {dropout}"
        );
        let before = window.map_or(Pattern::ALL, |size| Pattern::ALL.min(size - 1));
        let after = if causal { 0 } else { before };
        Ok(Pattern { head_width, scale, before, after, packed, dropping: Dropping::none() })
    }

    /// Gives the numbers of examples, steps and query heads.
    fn check(
        &self,
        pattern: Pattern,
        queries: &Value,
        keys: &Value,
        values: &Value,
        mask: Option<&Value>,
    ) -> Result<[usize; 3]> {
        let head_width = self.head_width;
        let [examples, steps, width] = queries.array.shape("attention's queries")?;
        let [key_examples, length, key_width] = keys.array.shape("attention's keys")?;
        require!(
            keys.dims() == values.dims()
                && key_examples == examples
                && [steps, length, width, key_width].iter().all(|&size| size > 0)
                && (steps <= length || !pattern.places_queries())
                && key_width.is_multiple_of(head_width)
                && width.is_multiple_of(key_width),
            "attention with heads of {head_width} cannot take queries {:?}, keys {:?} and values {:?}",
            queries.dims(),
            keys.dims(),
            values.dims()
        );
        require!(mask.is_some() || !self.packed, "packed attention needs a mask that numbers the sequences");
        mask.map_or(Ok(()), |mask| check_ids(mask, &[examples, length], "attention's mask"))?;
        Ok([examples, steps, width / head_width])
    }
}

impl Context<'_> {
    /// Scaled dot-product attention in which each position sees itself and those before it.
    ///
    /// Queries `[B, T, heads * head_width]`, and keys and values `[B, S, key_heads * head_width]`, to the
    /// shape of the queries.
    ///
    /// ```
    #[doc = in_block!(queries: [2, 5, 16], keys: [2, 5, 8], values: [2, 5, 8])]
    /// let y = cx.causal_attention(queries, keys, values, 4)?;
    /// assert_eq!(y.dims(), [2, 5, 16]);
    #[doc = end_block!()]
    /// ```
    ///
    /// `heads` is a multiple of `key_heads`. If `S` is more than `T`, the queries are those of the last
    /// positions. No scores are kept for the backward. [`Attention`] has more options.
    pub fn causal_attention(
        &mut self,
        queries: Value,
        keys: Value,
        values: Value,
        head_width: usize,
    ) -> Result<Value> {
        Attention::new(head_width).causal().forward(self, queries, keys, values, None)
    }
}

/// What the backward needs.
struct Saved {
    /// Of the queries, the keys and the values.
    slots: [Option<SlotId>; 3],
    queries: Array,
    keys: Array,
    values: Array,
    mask: Option<Array>,
    pattern: Pattern,
}

impl Saved {
    fn heads(&self) -> Heads<'_> {
        let Self { queries, keys, values, mask, pattern, .. } = self;
        Heads { queries, keys, values, mask: mask.as_ref(), pattern: *pattern }
    }

    fn backward(self, b: &mut Backward, dout: Array) -> Result<()> {
        let backend = b.backend;
        let gradients = [backend.reuse(&dout)?, backend.reuse(&self.keys)?, backend.reuse(&self.values)?];
        let [dqueries, dkeys, dvalues] = &gradients;
        backend.run(MultiHeadGradient { of: self.heads(), dout: &dout, dqueries, dkeys, dvalues })?;
        let slots = self.slots;
        drop((self, dout));
        slots.into_iter().zip(gradients).try_for_each(|(slot, term)| b.add(slot, term))
    }
}
