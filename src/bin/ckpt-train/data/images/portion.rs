//! One process's rows of a batch of images.

use ckpt_train::{Batch, Error, Result, Share};

use crate::data::reader::{Draw, Reader};

/// How much of a batch to read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Portion {
    Whole,
    /// It fails if one of these images cannot be decoded.
    Own(Share),
    /// Tries every image of the batch first, and then deals out those that the whole batch would have.
    OwnAmongReadable(Share),
}

impl Portion {
    pub(in crate::data) fn read(self, reader: &dyn Reader, draw: Draw<'_>) -> Result<Batch> {
        let key = draw.key;
        let (share, all) = match self {
            Self::Whole => return reader.batch(draw),
            Self::Own(share) => (share, draw.rows.to_vec()),
            Self::OwnAmongReadable(share) => (share, readable(reader, draw)?),
        };
        let own = share.of(all.len());
        // A row is augmented by its place in the whole batch.
        let key = key.map(|key| key.skip(own.start as u64));
        let rows = &all[own];
        let batch = reader.batch(Draw { rows, spares: &mut std::iter::empty(), least: 0, key })?;
        if count_images(&batch) < rows.len() {
            return Err(Error::Input("an image could be decoded one moment and not the next".into()));
        }
        Ok(if rows.is_empty() { Batch::new([]) } else { batch }.dealt())
    }
}

fn count_images(batch: &Batch) -> usize {
    batch.tensors()[0].dims()[0]
}

/// The rows that a whole batch would be made of.
fn readable(reader: &dyn Reader, Draw { rows, spares, least, .. }: Draw<'_>) -> Result<Vec<u64>> {
    let read =
        |rows: &[u64], least| reader.batch(Draw { rows, spares: &mut std::iter::empty(), least, key: None });
    let mut found = Vec::with_capacity(rows.len());
    let mut drawn = rows.iter().copied();
    while let Some(row) = drawn.next().or_else(|| (found.len() < least).then(|| spares.next()).flatten()) {
        if count_images(&read(&[row], 0)?) > 0 {
            found.push(row);
        }
    }
    if found.len() < least.min(2) {
        // The reader says that these are too few.
        read(&found, least)?;
    }
    Ok(found)
}
