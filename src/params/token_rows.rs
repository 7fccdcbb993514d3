//! Rows of a frozen table that train under LoRA, as PEFT's `trainable_token_indices` do.

use super::parameters::{Run, TokenRows};
use super::{Init, Parameter, Parameters, Role, Usage};
use crate::{Error, Result};

/// The ending of their name, after that of their layer. In spite of it, they hold whole rows.
pub(crate) const TOKEN_ROWS: &str = ".token_adapter.trainable_tokens_delta";

impl Parameters {
    /// The embeddings and the output layer, whose rows stand for tokens, unless LoRA changes them in another way.
    pub(crate) fn token_tables(&self) -> impl Iterator<Item = Parameter> {
        let tables = self.iter().filter(|&(parameter, declared)| {
            (declared.usages.contains(&Usage::Lookup) || Some(parameter) == self.output())
                && declared.role == Role::Frozen
                && declared.adapter.is_none()
        });
        tables.map(|entry| entry.0)
    }

    /// Declares rows that train in the place of those with these `ids` in `layer`.
    pub(crate) fn train_rows(&mut self, layer: &str, ids: Vec<u32>) -> Result<()> {
        let fault =
            |cause: &str| Error::Input(format!("LoRA's `trainable_token_indices` for `{layer}`: {cause}"));
        let table = self.token_tables().find(|&table| self.layer_name(table) == layer);
        let table =
            table.ok_or_else(|| fault("the model has no frozen embedding or output layer of that name"))?;
        let [words, width] = crate::params::rows_and_width(&self[table].dims);
        let mut order: Vec<(usize, usize)> = ids.iter().map(|&id| id as usize).zip(0..).collect();
        order.sort_unstable();
        if !order.is_sorted_by(|a, b| a.0 < b.0) || order.last().is_none_or(|last| last.0 >= words) {
            return Err(fault(&format!("they must be distinct ids below {words}")));
        }
        let runs = order.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b);
        let runs =
            runs.map(|run| Run { rows: run[0].0..run[0].0 + run.len(), first_slot: run[0].1 }).collect();
        let values = self.weight(format!("{layer}{TOKEN_ROWS}"), &[ids.len(), width], Init::Constant(0.0))?;
        self[values].is_in_adapter = true;
        self[table].token_rows = Some(TokenRows { values, ids, runs });
        Ok(())
    }
}
