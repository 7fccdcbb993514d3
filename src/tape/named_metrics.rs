//! The figures that a model's own blocks report.

use std::collections::BTreeMap;

/// The mean of all that was given to [`Context::metric`](crate::Context::metric) under each name.
/// Adding two pools their elements.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamedMetrics(BTreeMap<String, (f64, usize)>);

impl NamedMetrics {
    /// `None` if no block reported it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(own, _)| *own == name).map(|(_, mean)| mean)
    }

    /// Each name with its mean, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.sums().map(|(name, sum, count)| (name, sum / count.max(1) as f64))
    }

    /// Each name with its sum and its count.
    pub(crate) fn sums(&self) -> impl Iterator<Item = (&str, f64, usize)> {
        self.0.iter().map(|(name, &(sum, count))| (name.as_str(), sum, count))
    }

    pub(crate) fn add(&mut self, name: &str, sum: f64, count: usize) {
        let both = self.0.entry(name.into()).or_default();
        *both = (both.0 + sum, both.1 + count);
    }
}

impl std::ops::AddAssign<&Self> for NamedMetrics {
    fn add_assign(&mut self, other: &Self) {
        other.sums().for_each(|(name, sum, count)| self.add(name, sum, count));
    }
}
