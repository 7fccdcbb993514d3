//! One thing for the training data, and one for the validation data.

use ckpt_train::Result;

pub(super) struct Splits<T> {
    pub train: T,
    /// Absent too when validation rows are held out of `train`.
    pub validation: Option<T>,
}

impl<T> Splits<T> {
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.train).chain(&self.validation)
    }

    pub(super) fn as_ref(&self) -> Splits<&T> {
        Splits { train: &self.train, validation: self.validation.as_ref() }
    }

    pub(super) fn map<U>(self, mut change: impl FnMut(T) -> U) -> Splits<U> {
        Splits { train: change(self.train), validation: self.validation.map(change) }
    }

    /// The training data's comes first.
    pub(super) fn try_map<U>(self, mut change: impl FnMut(T) -> Result<U>) -> Result<Splits<U>> {
        Ok(Splits { train: change(self.train)?, validation: self.validation.map(change).transpose()? })
    }
}
