//! Finds the tokens that a model's weights were never trained on.

use super::Matched;
use crate::Result;
use crate::params::Parameter;

/// Unused tokens are reserved side by side, so a row is compared with this many on either side.
const NEIGHBOURS: usize = 16;
/// Of the rows that tell how long a trained one is.
const SAMPLES: usize = 64;
/// A row under this share of the usual length is next to zero.
const SHORT: f32 = 0.25;
/// Two rows are alike within this share of their length. SmolLM2-135M's markers are 0.02 from an unused token's
/// row, and 0.12 once it has been tuned for chat.
const ALIKE: f32 = 0.07;

fn length(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}

impl Matched {
    /// The stored row `id` of a `table` that is `width` wide.
    pub(crate) fn row(&self, table: Parameter, id: usize, width: usize) -> Result<Vec<f32>> {
        self.stored_for(table)
            .map_or(Ok(vec![0.0; width]), |stored| self.source.tensors.values(stored, id * width, width))
    }

    /// Those of `ids` whose rows in `table` are next to zero, or next to another's. Training leaves the rows of
    /// the tokens that it never meets so, and no change to the other layers can tell such tokens apart.
    pub(crate) fn untrained(
        &self,
        table: Parameter,
        [words, width]: [usize; 2],
        ids: &[u32],
    ) -> Result<Vec<u32>> {
        let row = |id| self.row(table, id, width);
        let samples = (0..words).step_by(words.div_ceil(SAMPLES)).map(|id| Ok(length(row(id)?.into_iter())));
        let mut lengths: Vec<f32> = samples.collect::<Result<_>>()?;
        lengths.sort_by(f32::total_cmp);
        let usual = lengths[lengths.len() / 2];
        let mut found = Vec::new();
        for id in ids.iter().map(|&id| id as usize).filter(|&id| id < words) {
            let own = row(id)?;
            let own_length = length(own.iter().copied());
            let mut is_untrained = own_length <= SHORT * usual;
            let near = id.saturating_sub(NEIGHBOURS)..words.min(id + NEIGHBOURS + 1);
            for other in near.chain(words.saturating_sub(NEIGHBOURS)..words).filter(|&other| other != id) {
                is_untrained = is_untrained
                    || length(own.iter().zip(row(other)?).map(|(a, b)| a - b)) <= ALIKE * own_length;
            }
            found.extend(is_untrained.then_some(id as u32));
        }
        Ok(found)
    }
}
