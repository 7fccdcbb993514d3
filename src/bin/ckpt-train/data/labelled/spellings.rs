//! The labels of a table, grouped by the class that they spell.

use unicode_normalization::UnicodeNormalization;

use crate::data::vocabulary::Vocabulary;

/// Each distinct spelling has a number, in the order of their first rows.
#[derive(Default)]
pub(super) struct Spellings {
    pub all: Vocabulary,
    /// How many rows have each spelling, and its place in `plain`.
    uses: Vec<(u32, u32)>,
    /// Each class, without its letter case, width or full stop.
    plain: Vocabulary,
    /// The number of each class's commonest spelling so far.
    commonest: Vec<u32>,
    /// Of the texts in both lists.
    pub text_bytes: u64,
}

fn plain(label: &str) -> String {
    let label = label.nfkc().collect::<String>().to_lowercase();
    label.strip_suffix('.').filter(|word| word.ends_with(char::is_alphabetic)).unwrap_or(&label).into()
}

impl Spellings {
    /// An upper bound on the lists of `count` spellings while they grow, and while they are sorted.
    pub(super) fn peak_bytes(count: u64, text_bytes: u64) -> u64 {
        3 * Vocabulary::bytes_for(2 * count, text_bytes) + 128 * count
    }

    /// The number of this very spelling, or else of another for the same class.
    pub(super) fn find(&self, label: &str) -> Option<u32> {
        self.all.find(label).or_else(|| Some(self.commonest[self.plain.find(&plain(label))? as usize]))
    }

    /// Counts a row that has this `label`, and gives its number.
    pub(super) fn add(&mut self, label: &str) -> u32 {
        let number = self.all.add(label);
        if number as usize == self.uses.len() {
            let plain = plain(label);
            self.text_bytes += (label.len() + plain.len()) as u64;
            let class = self.plain.add(&plain);
            self.uses.push((0, class));
            self.commonest.resize(self.plain.len(), number);
        }
        let (rows, class) = &mut self.uses[number as usize];
        *rows = rows.saturating_add(1);
        let class = *class as usize;
        // Of two that are as common, the one in lower case sorts last.
        let rank = |number: &u32| (self.uses[*number as usize].0, self.all.get(*number));
        self.commonest[class] = std::cmp::max_by_key(self.commonest[class], number, rank);
        number
    }

    /// The commonest spelling of each class.
    pub(super) fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.commonest.iter().map(|&number| self.all.get(number).unwrap_or_default())
    }

    /// For each spelling, the place of its class in [`Self::names`].
    pub(super) fn classes(&self) -> impl Iterator<Item = usize> {
        self.uses.iter().map(|&(_, class)| class as usize)
    }

    /// How many rows are of the first row's class.
    pub(super) fn rows_of_first(&self) -> u64 {
        self.uses.iter().filter(|&&(_, class)| class == 0).map(|&(rows, _)| u64::from(rows)).sum()
    }
}
