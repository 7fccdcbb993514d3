//! `trainable_token_indices` in an adapter's config.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Parameters;
use crate::params::{TOKEN_ROWS, ends_in};

#[derive(Debug, Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = "`trainable_token_indices` must be a list of ids, or such a list for each layer"
)]
pub(super) enum TokenIndices {
    OfEmbedding(Vec<u32>),
    /// By the ending of a layer's name.
    ByLayer(BTreeMap<String, Vec<u32>>),
}

impl TokenIndices {
    /// `None` if no table has rows that train.
    pub(crate) fn of(parameters: &Parameters) -> Option<Self> {
        let layers = parameters.iter().filter_map(|(table, declared)| {
            Some((parameters.layer_name(table).to_owned(), declared.token_rows.as_ref()?.ids.clone()))
        });
        Some(layers.collect::<BTreeMap<_, _>>()).filter(|layers| !layers.is_empty()).map(Self::ByLayer)
    }

    /// Each layer that has rows among an adapter's `tensors`, with their ids.
    pub(super) fn among<'a>(&self, tensors: impl Iterator<Item = &'a str>) -> Vec<(String, Vec<u32>)> {
        let ids = |layer: &str| match self {
            Self::OfEmbedding(ids) => Some(ids.clone()),
            Self::ByLayer(all) => {
                all.iter().find(|(ending, _)| ends_in(layer, ending)).map(|found| found.1.clone())
            }
        };
        let layers = tensors.filter_map(|name| name.strip_suffix(TOKEN_ROWS));
        layers.filter_map(|layer| Some((layer.into(), ids(layer)?))).collect()
    }
}
