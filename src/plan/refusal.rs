//! The message for a budget that is too small: the minimum, what fills it, and what would lower it.

use std::cmp::Reverse;

use crate::memory::Part;
use crate::{Bytes, Error, Shortfall};

/// A moment outside a trainer's steps, which no schedule changes.
#[derive(Clone, Debug, Default)]
pub(super) struct OtherPeak {
    pub moment: &'static str,
    pub total: Bytes,
    /// Those that are worth a name.
    pub parts: Vec<Part>,
}

/// What [`Refusal::moment`] is when reading the input takes more than running the model.
pub(crate) const OPENING: &str = "reading the input";

pub(crate) struct Refusal<'a> {
    pub budget: Bytes,
    /// In whole MiB.
    pub minimum: Bytes,
    /// When the most is held.
    pub moment: &'a str,
    /// Whatever these leave of the minimum is called overhead.
    pub parts: Vec<Part>,
    /// They follow the remedy of the largest part, if that has one.
    pub remedies: Vec<&'a str>,
}

/// To the nearest tenth of a MiB, which is how a part is printed.
fn tenths(bytes: Bytes) -> u128 {
    (10 * u128::from(bytes.get()) + (1 << 19)) >> 20
}

impl Refusal<'_> {
    /// Largest first. The overhead takes up all rounding, so that the printed figures add up to the minimum.
    fn listed_parts(&self) -> String {
        let mut left = tenths(self.minimum);
        let mut sizes: Vec<(&str, u128)> = Vec::new();
        for part in &self.parts {
            let size = tenths(part.bytes).min(left);
            left -= size;
            match sizes.iter_mut().find(|(name, _)| *name == part.name) {
                Some((_, earlier)) => *earlier += size,
                None => sizes.push((part.name, size)),
            }
        }
        sizes.push(("overhead", left));
        sizes.retain(|&(_, size)| size > 0);
        sizes.sort_by_key(|&(_, size)| Reverse(size));
        let printed = |&(name, size): &(&str, u128)| format!("{name} {}.{} MiB", size / 10, size % 10);
        sizes.iter().map(printed).collect::<Vec<_>>().join(", ")
    }

    /// Those of the parts that fill a fifth of the minimum or are the largest above a MiB, and then the general ones.
    fn listed_remedies(&self) -> String {
        let largest = self.parts.iter().map(|part| part.bytes).fold(Bytes::mib(1), Bytes::max);
        let matters = |part: &&Part| part.bytes == largest || part.bytes.get() > self.minimum.get() / 5;
        let mut remedies: Vec<&str> =
            self.parts.iter().filter(matters).filter_map(|part| part.remedy).collect();
        remedies.dedup();
        remedies.extend(&self.remedies);
        remedies.join("; ")
    }
}

impl From<Refusal<'_>> for Error {
    fn from(refusal: Refusal<'_>) -> Self {
        let Refusal { budget, minimum, moment, .. } = refusal;
        let mut message = format!(
            "a budget of {budget} is too small: the minimum is {minimum} ({} bytes)\nmemory at the peak ({}): {}",
            minimum.get(),
            moment.trim_start_matches("the "),
            refusal.listed_parts(),
        );
        let remedies = refusal.listed_remedies();
        if !remedies.is_empty() {
            message += &format!("\nwhat would lower it: {remedies}");
        }
        Self::Budget(Shortfall { message, minimum: Some(minimum) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_printed_parts_add_up_to_the_minimum() {
        let tokenizer =
            Part { remedy: Some("a smaller one"), ..Part::new("tokenizer", Bytes::new(50_000_000)) };
        let parts = vec![
            Part::new("weights", Bytes::new(3_200_000)),
            Part::new("batch", Bytes::new(7000)),
            tokenizer,
        ];
        let refusal = Refusal {
            budget: Bytes::mib(30),
            minimum: Bytes::mib(79),
            moment: "the backward of fc",
            parts,
            remedies: vec!["a smaller batch"],
        };
        assert_eq!(
            Error::from(refusal).to_string(),
            "a budget of 30 MiB is too small: the minimum is 79 MiB (82837504 bytes)\n\
             memory at the peak (backward of fc): tokenizer 47.7 MiB, overhead 28.2 MiB, weights 3.1 MiB\n\
             what would lower it: a smaller one; a smaller batch"
        );
    }
}
