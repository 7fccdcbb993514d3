//! Causal attention with grouped queries, in one call.

use crate::layers::Attention;
use crate::{Context, Result, Value};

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
