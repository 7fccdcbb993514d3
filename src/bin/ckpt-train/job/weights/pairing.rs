//! Pairs the ids of this run with the ids that the starting weights were trained with, by name.

use std::hash::{DefaultHasher, Hasher};

use ckpt_train::Result;
use ckpt_train::weights::RowMap;

use super::naming::Naming;
use crate::config::limits;

/// The most that pairing holds for each of the run's ids, and the part of that which stays until the weights are loaded.
pub(super) const PEAK_BYTES_PER_ID: u64 = 24;
pub(super) const HELD_BYTES_PER_ID: u64 = 4;

/// 96 bits that stand for a name, so that no vocabulary's text is held a second time.
type Fingerprint = [u32; 3];

fn fingerprint(name: &str) -> Fingerprint {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    let hash = hasher.finish();
    [hash as u32, (hash >> 32) as u32, crc32fast::hash(name.as_bytes())]
}

pub(super) struct Pairing {
    /// For each of the run's ids, the stored id with the same name, or [`RowMap::FRESH`].
    pub origins: Vec<u32>,
    pub stored_ids: usize,
    /// Whether any of the run's ids has a name, and whether any of the stored ones has.
    pub named: [bool; 2],
    /// How many ids among named ones have no name on either side, as padding's has not, and so keep their number.
    unnamed: usize,
}

impl Pairing {
    /// Pairs the `ids` of the run. The weights have `stored_ids`, unless `then` says how many.
    pub(super) fn of(now: Naming, ids: usize, then: Naming, stored_ids: usize) -> Result<Self> {
        // Another's `POSITIVE` is this data's `positive`.
        let ignores_case = matches!(then, Naming::Architecture(_));
        let fingerprint =
            |name: &str| if ignores_case { fingerprint(&name.to_lowercase()) } else { fingerprint(name) };
        let mut by_name = Vec::with_capacity(ids);
        let mut has_name = vec![false; ids];
        let mut had_name = vec![false; ids];
        now.for_each(|id, name| {
            // A tokenizer lists its added tokens twice, and may have more tokens than the model has rows.
            if let Some(flag @ false) = has_name.get_mut(id as usize) {
                *flag = true;
                by_name.push((fingerprint(name), id));
            }
        })?;
        by_name.sort_unstable();
        let id_of = |name: &str, stored: u32| {
            let print = fingerprint(name);
            // A tokenizer may give one name to two ids. Then each keeps its own row.
            let found = by_name
                .binary_search(&(print, stored))
                .or_else(|_| by_name.binary_search_by_key(&print, |entry| entry.0));
            found.ok().map(|place| by_name[place].1 as usize)
        };

        let mut origins = vec![RowMap::FRESH; ids];
        let mut any_stored_name = false;
        let counted = then.for_each(|stored, name| {
            any_stored_name = true;
            if let Some(flag) = had_name.get_mut(stored as usize) {
                *flag = true;
            }
            // A class with no name goes by its number.
            let by_number = || name.parse().ok().filter(|&id: &usize| id < ids && by_name.is_empty());
            if let Some(id) = id_of(name, stored).or_else(by_number) {
                origins[id] = stored;
            }
        })?;
        let stored_ids = counted.unwrap_or(stored_ids);
        if !any_stored_name && !by_name.is_empty() {
            for stored in 0..stored_ids.min(limits::VOCAB) {
                if let Some(id) = id_of(&stored.to_string(), stored as u32) {
                    origins[id] = stored as u32;
                }
            }
        }

        let named = [!by_name.is_empty(), any_stored_name];
        let mut unnamed = 0;
        for (id, origin) in origins.iter_mut().enumerate() {
            if named[0] == named[1] && id < stored_ids && !has_name[id] && !had_name[id] {
                *origin = id as u32;
                unnamed += usize::from(named[0]);
            } else if *origin as usize >= stored_ids {
                *origin = RowMap::FRESH;
            }
        }
        Ok(Self { origins, stored_ids, named, unnamed })
    }

    /// How many of the run's ids have a stored row.
    pub(super) fn kept(&self) -> usize {
        self.origins.iter().filter(|&&origin| origin != RowMap::FRESH).count()
    }

    pub(super) fn changes_nothing(&self) -> bool {
        self.origins.iter().map(|&origin| origin as usize).eq(0..self.stored_ids)
    }

    /// What becomes of the `things`, such as "classes".
    pub(super) fn notice(&self, things: &str) -> String {
        let kept = self.kept();
        let by = if self.named == [false; 2] { "number" } else { "name" };
        format!(
            "{things} are matched to the weights' by {by}: {} kept with their rows, {} new with fresh rows, {} dropped",
            kept - self.unnamed,
            self.origins.len() - kept,
            self.stored_ids.saturating_sub(kept)
        )
    }
}
