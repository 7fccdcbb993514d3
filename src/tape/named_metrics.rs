//! The figures that a model's own blocks report.

/// The mean of all that was given to [`Context::metric`](crate::Context::metric) under each name.
/// Adding two pools their elements.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamedMetrics(Vec<Mean>);

#[derive(Clone, Debug, PartialEq)]
struct Mean {
    name: String,
    sum: f64,
    count: usize,
}

impl NamedMetrics {
    /// `None` if no block reported it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(own, _)| *own == name).map(|(_, mean)| mean)
    }

    /// Each name with its mean, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|mean| (&*mean.name, mean.sum / mean.count.max(1) as f64))
    }

    /// Each name with its sum and its count.
    pub(crate) fn sums(&self) -> impl Iterator<Item = (&str, f64, usize)> {
        self.0.iter().map(|mean| (&*mean.name, mean.sum, mean.count))
    }

    pub(crate) fn add(&mut self, name: &str, sum: f64, count: usize) {
        match self.0.binary_search_by(|mean| mean.name.as_str().cmp(name)) {
            Ok(place) => {
                self.0[place].sum += sum;
                self.0[place].count += count;
            }
            Err(place) => self.0.insert(place, Mean { name: name.into(), sum, count }),
        }
    }
}

impl std::ops::AddAssign<&Self> for NamedMetrics {
    fn add_assign(&mut self, other: &Self) {
        other.0.iter().for_each(|mean| self.add(&mean.name, mean.sum, mean.count));
    }
}
