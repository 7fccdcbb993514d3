//! Counts distinct strings in a fixed amount of memory, by keeping those with the smallest hashes.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use super::vocabulary::Vocabulary;

/// The sample's size. A count's standard error is one over its square root: 1.1%.
const SAMPLE: usize = 8192;
/// Over four standard errors.
const COUNT_MARGIN: f64 = 1.05;
const LENGTH_MARGIN: f64 = 1.1;
/// Longer strings are too rare for a sample to stand for them, so each occurrence is counted.
const LONG: usize = 256;

/// Its figures are upper bounds but for a rare accident, and exact for fewer than [`SAMPLE`] short strings.
#[derive(Default)]
pub(super) struct Distinct {
    /// The length of each sampled string, by its hash.
    sample: BTreeMap<u64, u32>,
    /// Once the sample is full, its highest hash.
    threshold: Option<u64>,
    long_bytes: u64,
}

impl Distinct {
    pub(super) fn of(list: &Vocabulary) -> Self {
        let mut distinct = Self::default();
        list.iter().for_each(|text| distinct.add(text));
        distinct
    }

    pub(super) fn add(&mut self, text: &str) {
        // Its keys are fixed, so the same input always gives the same figures.
        let mut hasher = DefaultHasher::new();
        hasher.write(text.as_bytes());
        self.add_hash(hasher.finish(), text.len().min(LONG));
        self.long_bytes += text.len().saturating_sub(LONG) as u64;
    }

    /// Adds each start of `text` but the whole: the inner nodes of a trie of bytes.
    pub(super) fn add_prefixes(&mut self, text: &str) {
        let mut hasher = DefaultHasher::new();
        for byte in text.bytes() {
            self.add_hash(hasher.finish(), 0);
            hasher.write_u8(byte);
        }
    }

    fn add_hash(&mut self, hash: u64, length: usize) {
        if self.threshold.is_some_and(|threshold| hash >= threshold) {
            return;
        }
        self.sample.insert(hash, length as u32);
        if self.sample.len() > SAMPLE {
            self.sample.pop_last();
            self.threshold = self.sample.keys().next_back().copied();
        }
    }

    /// How many strings each one in the sample stands for, with `margin` to spare if that is an estimate.
    fn weight(&self, margin: f64) -> f64 {
        self.threshold.map_or(1.0, |threshold| margin * u64::MAX as f64 / threshold as f64)
    }

    pub(super) fn count(&self) -> u64 {
        (self.sample.len() as f64 * self.weight(COUNT_MARGIN)) as u64
    }

    /// Of all the distinct strings together.
    pub(super) fn bytes(&self) -> u64 {
        let sampled: f64 = self.sample.values().copied().map(f64::from).sum();
        (sampled * self.weight(LENGTH_MARGIN)) as u64 + self.long_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_exact_for_few_strings_and_a_little_high_for_many() {
        for (count, most) in [(5000, 5000), (20_000, 22_000), (300_000, 330_000)] {
            let mut distinct = Distinct::default();
            for number in (0..count).chain(0..count / 2) {
                distinct.add(&format!("{number:07}"));
            }
            assert!((count..=most).contains(&distinct.count()), "{} for {count}", distinct.count());
            assert!((7 * count..8 * most).contains(&distinct.bytes()));
        }
    }

    #[test]
    fn shared_prefixes_count_once() {
        let mut distinct = Distinct::default();
        ["cat", "car", "cart", "do"].into_iter().for_each(|word| distinct.add_prefixes(word));
        assert_eq!(distinct.count(), ["", "c", "ca", "car", "d"].len() as u64);
    }
}
