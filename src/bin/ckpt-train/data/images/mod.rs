//! A folder with one subfolder of images per class. Images are decoded one at a time, when a batch
//! needs them.

mod decode;
mod listing;
mod portion;
#[cfg(test)]
mod tests;
pub(crate) mod view;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ckpt_train::{Batch, Bytes, Error, Result};

use self::decode::{Fault, decode, probe};
use self::listing::{Listing, NAMED_SKIPS};
pub(crate) use self::listing::{is_hidden, is_meant_as_image};
pub(crate) use self::portion::Portion;
use self::view::View;
use super::batch;
use super::footprint::{Footprint, Need};
use super::labels::{Ceiling, Labels, only_one_class};
use super::reader::{DEFAULT_IMAGE_SIZE, Draw, Opened, Opening, Reader, Task};
use crate::config::{Config, Framing};
use crate::terminal::output::note_once;
use crate::text::{counted, shown};

/// One image file as `[height, width, 3]`, exactly as a validation batch would hold it. It is refused if its
/// temporaries would pass `room`.
pub(crate) fn load_image_within(
    path: &Path,
    size: [usize; 2],
    framing: Framing,
    room: Bytes,
) -> Result<Vec<u8>> {
    let picture = decode(path, size, room.get()).map_err(|fault| Error::in_file(path, fault))?;
    let mut pixels = vec![0; size[0] * size[1] * 3];
    View::whole(framing).render(&picture, &mut pixels, size)?;
    Ok(pixels)
}

/// An upper bound on the temporaries of [`load_image_within`], from the file's header alone.
pub(crate) fn image_loading_bytes(path: &Path, size: [usize; 2]) -> Result<Bytes> {
    let cost = probe(path, size).map_err(|fault| Error::in_file(path, fault))?;
    Ok(Bytes::new(cost.whole))
}

struct Images {
    root: PathBuf,
    rows: u64,
    /// Each image's path below `root`, and its class.
    files: Vec<(Box<Path>, u32)>,
    size: [usize; 2],
    framing: Framing,
    augment: bool,
    /// What the plan sets aside for decoding one image.
    decoding_bytes: u64,
    /// Whether each row has failed to decode, so that it is reported once.
    failed: Vec<AtomicBool>,
    failures: AtomicU64,
}

fn footprint<'a>(listings: impl Iterator<Item = &'a Listing>) -> Footprint {
    let mut total = Footprint::default();
    let mut gathering = 0;
    for listing in listings {
        total.held += listing.held_bytes;
        total.reading = total.reading.max(listing.cost.whole);
        total.opening += listing.gathering_bytes + listing.cost.header;
        gathering += listing.gathering_bytes;
    }
    total.named_opening = vec![Need::FileList.of(total.held + gathering)];
    total.named_reading = vec![Need::FileList.of(total.held), Need::ImageDecoding.of(total.reading)];
    total
}

/// Refuses subfolders that would teach nothing, or would teach one class as two.
fn check_classes(train: &Listing) -> Result<()> {
    let mut by_lower_case = BTreeMap::new();
    // Single letters are classes in both cases, in data sets of characters.
    for name in train.classes.keys().filter(|name| name.chars().nth(1).is_some()) {
        if let Some(other) = by_lower_case.insert(name.to_lowercase(), name) {
            let cause = format!("`{other}` and `{name}` differ only in case; merge them, or rename one");
            return Err(Error::in_file(&train.root, cause));
        }
    }
    match train.classes.keys().next() {
        Some(only) if train.class_count == 1 => {
            Err(Error::in_file(&train.root, format!("{}; give each class a subfolder", only_one_class(only))))
        }
        _ => Ok(()),
    }
}

/// The checkpoint's classes, or else the training folder's.
fn labels(config: &Config, train: &Listing, saved: Option<Labels>, is_listed: bool) -> Result<Labels> {
    let ceiling = Ceiling::of_classes(config, saved.as_ref());
    let is_named = matches!(&saved, Some(Labels::Classes { names, .. }) if !names.is_empty());
    if !is_named && train.class_count > ceiling.size {
        let cause = format!("it has {} classes, which is more than {ceiling}", train.class_count);
        return Err(Error::in_file(&train.root, cause));
    }
    if saved.is_none() {
        check_classes(train)?;
    }
    let count = config.model.classes.unwrap_or(train.class_count);
    Ok(match saved {
        Some(saved) if is_listed => saved,
        Some(saved) => saved.unread(),
        None if is_listed => Labels::Classes { count, names: train.classes.keys().cloned().collect() },
        None => Labels::Unread { sizes: [count; 2], are_classes: true, bytes: train.name_bytes },
    })
}

pub(super) fn open(Opening { config, inputs, saved, framing, allowance, .. }: Opening) -> Result<Opened> {
    let size @ [height, width] = config.data.image_size.unwrap_or(DEFAULT_IMAGE_SIZE);
    let mut rest = allowance;
    let listings = inputs.as_ref().try_map(|input| {
        let listing = Listing::read(&input.path, size, rest)?;
        rest = rest.less(listing.held_bytes + listing.gathering_bytes);
        Ok(listing)
    })?;
    let footprint = footprint(listings.iter());

    let known_from = if saved.is_some() { "the checkpoint" } else { "the training folder" };
    let labels = labels(config, &listings.train, saved, listings.iter().all(|listing| listing.is_whole))?;
    let names = match &labels {
        Labels::Classes { names, .. } if !names.is_empty() => names,
        // A checkpoint that was trained on numbered classes has no names.
        _ => &listings.train.classes.keys().cloned().collect(),
    };
    let numbers: BTreeMap<&str, u32> = names.iter().map(String::as_str).zip(0..).collect();
    let readers = listings.try_map(|Listing { root, classes, images: rows, .. }| {
        let mut files = Vec::new();
        if !labels.is_unread() {
            files.reserve_exact(rows as usize);
            for (name, paths) in classes {
                let unknown = || Error::in_file(&root, format!("{known_from} has no class called `{name}`"));
                let class = *numbers.get(name.as_str()).ok_or_else(unknown)?;
                files.extend(paths.into_iter().map(|path| (path, class)));
            }
        }
        let failed = files.iter().map(|_| AtomicBool::new(false)).collect();
        let (augment, decoding_bytes) = (config.data.augment, footprint.reading);
        Ok(Images { root, rows, files, size, framing, augment, decoding_bytes, failed, failures: 0.into() })
    })?;
    let task = Task::Images { classes: labels.sizes()[0], height, width, floats: false };
    Ok(Opened::new(readers, task, labels, footprint))
}

impl Images {
    fn report(&self, row: u64, path: &Path, fault: &Fault) {
        if self.failed[row as usize].swap(true, Relaxed) {
            return;
        }
        let count = self.failures.fetch_add(1, Relaxed) + 1;
        if count <= NAMED_SKIPS || count.is_power_of_two() {
            let so_far = counted(count, "image");
            note_once(format!("{}: skipped: {fault} ({so_far} failed to decode so far)", shown(path)));
        }
    }
}

impl Reader for Images {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn batch(&self, Draw { rows, spares, least, key }: Draw<'_>) -> Result<Batch> {
        let [height, width] = self.size;
        let image_bytes = height * width * 3;
        let mut pixels = vec![0; rows.len() * image_bytes];
        let mut labels = Vec::with_capacity(rows.len());
        let mut drawn = rows.iter().copied();
        while let Some(row) = drawn.next().or_else(|| (labels.len() < least).then(|| spares.next()).flatten())
        {
            let (path, class) = &self.files[row as usize];
            let path = self.root.join(path);
            // A file that has gone is no damaged one: skipping it would hide an unplugged disk.
            path.metadata().map_err(Error::io(&path))?;
            match decode(&path, self.size, self.decoding_bytes) {
                Ok(picture) => {
                    let view = View::of(key.filter(|_| self.augment), labels.len(), self.framing);
                    let target = &mut pixels[labels.len() * image_bytes..][..image_bytes];
                    view.render(&picture, target, self.size)?;
                    labels.push(*class);
                }
                Err(fault) => self.report(row, &path, &fault),
            }
        }
        if labels.len() < least.min(2) {
            return Err(Error::in_file(&self.root, "too few of its images can be decoded to fill a batch"));
        }
        pixels.truncate(labels.len() * image_bytes);
        batch::images(pixels, [height, width, 3], labels)
    }
}
