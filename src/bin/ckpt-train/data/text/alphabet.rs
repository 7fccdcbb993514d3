//! The set of characters in a text, in the same memory however many there are.

/// A bit for each code point.
pub(super) struct Alphabet(Vec<u64>);

impl Alphabet {
    pub(super) const BYTES: u64 = (char::MAX as u64 + 1) / 8;

    pub(super) fn new() -> Self {
        Self(vec![0; Self::BYTES as usize / 8])
    }

    pub(super) fn add(&mut self, text: &str) {
        for character in text.chars() {
            self.0[character as usize / 64] |= 1 << (character as usize % 64);
        }
    }

    /// Sorted.
    pub(super) fn characters(&self) -> impl Iterator<Item = char> {
        ('\0'..=char::MAX)
            .filter(|&character| self.0[character as usize / 64] >> (character as usize % 64) & 1 == 1)
    }
}
