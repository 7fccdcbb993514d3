//! Each row's target as text, in a temporary file. Its ids would not do to judge an answer by: they stop at
//! `data.max_length`, and have one id for all the tokens that the vocabulary lacks.

use ckpt_train::Result;

use crate::data::files::input::{Scratch, Store};

/// A bound on what a text takes while it is read and scored: as bytes, as characters and as sorted n-grams.
pub(crate) const SCORING_BYTES_PER_CHARACTER: u64 = 32;

/// Writes the texts end to end, and to the index the u64 offset of each one's end.
pub(super) struct ReferenceWriter {
    texts: Scratch,
    index: Scratch,
    /// In characters.
    pub longest: u64,
}

impl ReferenceWriter {
    pub(super) fn new() -> Result<Self> {
        let mut index = Scratch::new()?;
        index.write(&0_u64.to_le_bytes())?;
        Ok(Self { texts: Scratch::new()?, index, longest: 0 })
    }

    pub(super) fn push(&mut self, text: &str) -> Result<()> {
        self.longest = self.longest.max(text.chars().count() as u64);
        self.texts.write(text.as_bytes())?;
        self.index.write(&self.texts.len.to_le_bytes())
    }

    pub(super) fn finish(self) -> Result<References> {
        Ok(References { texts: self.texts.finish()?, index: self.index.finish()? })
    }
}

pub(super) struct References {
    texts: Store,
    index: Store,
}

impl References {
    pub(super) fn get(&self, row: u64) -> Result<String> {
        let mut bounds = [[0; 8]; 2];
        self.index.read(8 * row, bounds.as_flattened_mut())?;
        let [start, end] = bounds.map(u64::from_le_bytes);
        let mut text = vec![0; (end - start) as usize];
        self.texts.read(start, &mut text)?;
        Ok(String::from_utf8_lossy(&text).into())
    }
}
