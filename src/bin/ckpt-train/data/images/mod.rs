//! A folder with one subfolder of images per class, or Parquet. Images are decoded when a batch needs them, on as
//! many threads as there is room for.

mod decode;
mod linking;
mod listing;
mod portion;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod view;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;

use ckpt_train::random::Key;
use ckpt_train::{Batch, Bytes, Error, Result};

use self::decode::{Fault, Source, decode, probe};
use self::linking::Links;
pub(crate) use self::listing::is_meant_as_image;
use self::listing::{Listing, NAMED_SKIPS};
pub(crate) use self::portion::Portion;
use self::table::ImageTable;
use self::view::View;
use super::batch;
use super::footprint::{Allowance, Footprint, Need};
use super::labels::{Ceiling, Labels, only_one_class};
use super::reader::{DEFAULT_IMAGE_SIZE, Draw, Opened, Opening, Reader, Task};
use crate::config::{Config, Framing};
use crate::terminal::output::note_once;
use crate::text::{counted, excerpt, shown};

/// One image file as `[height, width, 3]`, exactly as a validation batch would hold it. It is refused if its
/// temporaries would pass `room`.
pub(crate) fn load_image_within(
    path: &Path,
    size: [usize; 2],
    framing: Framing,
    room: Bytes,
) -> Result<Vec<u8>> {
    let picture =
        decode(Source::File(path), size, room.get()).map_err(|fault| Error::in_file(path, fault))?;
    let mut pixels = vec![0; size[0] * size[1] * 3];
    View::whole(framing).render(&picture, &mut pixels, size)?;
    Ok(pixels)
}

/// An upper bound on the temporaries of [`load_image_within`], from the file's header alone.
pub(crate) fn image_loading_bytes(path: &Path, size: [usize; 2]) -> Result<Bytes> {
    let cost = probe(Source::File(path), size).map_err(|fault| Error::in_file(path, fault))?;
    Ok(Bytes::new(cost.whole))
}

enum Catalogue {
    /// Each image's path below the root, and its class.
    Folder(Vec<(Box<Path>, u32)>),
    /// With the class of each provisional number.
    Table(Box<ImageTable>, Vec<u32>),
}

/// An image's class, or why it cannot be decoded, unless reading it failed.
type Drawn = Result<Result<u32, Fault>>;

struct Images {
    root: PathBuf,
    rows: u64,
    catalogue: Catalogue,
    size: [usize; 2],
    framing: Framing,
    augment: bool,
    /// What the plan sets aside for decoding one image.
    decoding_bytes: u64,
    /// How many are decoded at a time.
    decoders: usize,
    /// Whether each row has failed to decode, so that it is reported once.
    failed: Vec<AtomicBool>,
    failures: AtomicU64,
}

/// A further thread's stack and heap.
const THREAD_BYTES: u64 = 512 << 10;

/// How many images of `bytes` are decoded at a time. Those beyond the first add little to a budget for the host.
fn decoders(bytes: u64, allowance: Allowance) -> usize {
    let spare = Bytes::mib(if allowance.is_on_host { 8 } else { 512 });
    rayon::current_num_threads().min(1 + (spare.get() / (bytes + THREAD_BYTES)) as usize)
}

fn footprint<'a>(listings: impl Iterator<Item = &'a Listing>, reading: u64) -> Footprint {
    let mut total = Footprint { reading, ..Footprint::default() };
    let mut gathering = 0;
    for listing in listings {
        total.held += listing.held_bytes;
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

/// The names of its classes, in their order. A table's whole numbers come in their own, as those of texts do.
fn class_names((listing, table): &(Listing, Option<ImageTable>)) -> Vec<String> {
    let mut names: Vec<String> = listing.classes.keys().cloned().collect();
    match table {
        Some(table) if table.is_numbered => return table.names.clone(),
        Some(_) => names.sort_by_cached_key(|name| name.parse::<i64>().unwrap_or(i64::MAX)),
        None => {}
    }
    names
}

/// The checkpoint's classes, or else the training data's, which are called `names`.
fn labels(
    config: &Config,
    train: &Listing,
    names: &[String],
    saved: Option<Labels>,
    is_listed: bool,
) -> Result<Labels> {
    let ceiling = Ceiling::of_classes(config, saved.as_ref());
    let is_named = matches!(&saved, Some(Labels::Classes { names, .. }) if !names.is_empty());
    if !is_named && train.class_count > ceiling.size {
        let cause = format!("it has {} classes, which is more than {ceiling}", train.class_count);
        return Err(Error::in_file(&train.root, cause));
    }
    let count = config.model.classes.unwrap_or(train.class_count);
    Ok(match saved {
        Some(saved) if is_listed => saved,
        Some(saved) => saved.unread(),
        None if is_listed => Labels::Classes { count, names: names.into() },
        None => Labels::Unread { sizes: [count; 2], are_classes: true, bytes: train.name_bytes },
    })
}

pub(super) fn open(
    Opening { config, inputs, saved, is_published, framing, allowance, .. }: Opening,
) -> Result<Opened> {
    let size @ [height, width] = config.data.image_size.unwrap_or(DEFAULT_IMAGE_SIZE);
    let mut rest = allowance;
    let listings = inputs.as_ref().try_map(|input| {
        let (listing, table) = match input.shards() {
            [folder] if !folder.is_parquet() => (Listing::read(&folder.path, size, rest)?, None),
            _ => {
                table::read(input, &config.data, size, rest).map(|(listing, table)| (listing, Some(table)))?
            }
        };
        rest = rest.less(listing.held_bytes + listing.gathering_bytes);
        Ok((listing, table))
    })?;
    let decoding_bytes = listings.iter().map(|(listing, _)| listing.cost.whole).max().unwrap_or(0);
    let decoders = decoders(decoding_bytes, allowance);
    let reading = decoding_bytes + (decoders as u64 - 1) * (decoding_bytes + THREAD_BYTES);
    let footprint = footprint(listings.iter().map(|(listing, _)| listing), reading);

    let (train, table) = &listings.train;
    let known_from = match (&saved, table) {
        _ if is_published => "the model",
        (Some(_), _) => "the checkpoint",
        (None, Some(_)) => "the training data",
        (None, None) => "the training folder",
    };
    let is_new = saved.is_none();
    let own_names = class_names(&listings.train);
    let labels =
        labels(config, train, &own_names, saved, listings.iter().all(|(listing, _)| listing.is_whole))?;
    match (table, &own_names[..]) {
        (None, _) if is_new => check_classes(train)?,
        (Some(_), [only]) if is_new => return Err(Error::in_file(&train.root, only_one_class(only))),
        _ => {}
    }
    let names = match &labels {
        Labels::Classes { names, .. } if is_published || !names.is_empty() => names,
        // A checkpoint that was trained on numbered classes has no names.
        _ => &own_names,
    };
    let readers = listings.try_map(|source| {
        let own = class_names(&source);
        let (Listing { root, classes, images: rows, .. }, table) = source;
        let Links { classes: links, is_guess } = linking::link(&own, names, labels.sizes()[0], is_published);
        if is_guess {
            let guess = "its classes do not have the model's names, so they are matched by their numbers or their order";
            note_once(format!("{}: {guess}", shown(&root)));
        }
        let places: BTreeMap<&String, usize> = own.iter().zip(0..).collect();
        let class_at = |place: usize| {
            let name = excerpt(&own[place]);
            links[place].ok_or_else(|| Error::in_file(&root, format!("{known_from} has no class called `{name}`")))
        };
        let class_of = |name: &String| class_at(places[name]);
        let catalogue = match table {
            _ if labels.is_unread() => Catalogue::Folder(Vec::new()),
            Some(table) => {
                let classes: Result<_> = match table.is_numbered {
                    true => (0..own.len()).map(class_at).collect(),
                    false => table.names.iter().map(class_of).collect(),
                };
                Catalogue::Table(Box::new(table), classes?)
            }
            None => {
                let mut files = Vec::with_capacity(rows as usize);
                for (name, paths) in classes {
                    let class = class_of(&name)?;
                    files.extend(paths.into_iter().map(|path| (path, class)));
                }
                Catalogue::Folder(files)
            }
        };
        let failed = (0..if labels.is_unread() { 0 } else { rows }).map(|_| AtomicBool::new(false)).collect();
        let augment = config.data.augment;
        Ok(Images {
            root,
            rows,
            catalogue,
            size,
            framing,
            augment,
            decoding_bytes,
            decoders,
            failed,
            failures: 0.into(),
        })
    })?;
    let task = Task::Images { classes: labels.sizes()[0], height, width, floats: false };
    Ok(Opened::new(readers, task, labels, footprint))
}

impl Images {
    /// Draws `row` as the image at `place` in a batch.
    fn draw(&self, row: u64, place: usize, key: Option<Key>, pixels: &mut [u8]) -> Drawn {
        let decode = |source: Source| decode(source, self.size, self.decoding_bytes);
        let (decoded, class) = match &self.catalogue {
            Catalogue::Folder(files) => {
                let (path, class) = &files[row as usize];
                let path = self.root.join(path);
                // A file that has gone is no damaged one: skipping it would hide an unplugged disk.
                path.metadata().map_err(Error::io(&path))?;
                (decode(Source::File(&path)), *class)
            }
            Catalogue::Table(table, classes) => {
                let (content, _, number) = table.get(row)?;
                (decode(Source::Memory(&content)), classes[number])
            }
        };
        match decoded {
            Ok(picture) => {
                View::of(key, place, self.framing).render(&picture, pixels, self.size).map(|()| Ok(class))
            }
            Err(fault) => Ok(Err(fault)),
        }
    }

    /// As [`Self::draw`], for `rows` that follow each other from the `first` place, on several threads.
    fn draw_all(&self, rows: &[u64], first: usize, key: Option<Key>, pixels: &mut [u8]) -> Vec<Drawn> {
        let mut outcomes: Vec<Drawn> = rows.iter().map(|_| Ok(Ok(0))).collect();
        let images = pixels.chunks_mut(self.size[0] * self.size[1] * 3).enumerate().skip(first);
        let queue = Mutex::new(rows.iter().zip(images).zip(&mut outcomes));
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some(((&row, (place, pixels)), outcome)) = next() {
                *outcome = self.draw(row, place, key, pixels);
            }
        };
        thread::scope(|scope| {
            // The others do the share of a thread that the system refuses.
            (1..self.decoders.min(rows.len()))
                .for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        outcomes
    }

    fn report(&self, row: u64, fault: &Fault) -> Result<()> {
        if self.failed[row as usize].swap(true, Relaxed) {
            return Ok(());
        }
        let count = self.failures.fetch_add(1, Relaxed) + 1;
        if count <= NAMED_SKIPS || count.is_power_of_two() {
            let cause = format!("skipped: {fault} ({} failed to decode so far)", counted(count, "image"));
            let blamed = match &self.catalogue {
                Catalogue::Folder(files) => Error::in_file(&self.root.join(&files[row as usize].0), cause),
                Catalogue::Table(table, _) => table.fault(table.get(row)?.1, cause),
            };
            note_once(blamed.to_string());
        }
        Ok(())
    }
}

impl Reader for Images {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn origin(&self, row: u64) -> Option<String> {
        match &self.catalogue {
            Catalogue::Folder(files) => Some(shown(self.root.join(&files[row as usize].0))),
            Catalogue::Table(table, _) => table.get(row).ok().map(|(_, line, _)| table.place(line)),
        }
    }

    fn batch(&self, Draw { rows, spares, least, key }: Draw<'_>) -> Result<Batch> {
        let [height, width] = self.size;
        let image_bytes = height * width * 3;
        let mut pixels = vec![0; rows.len() * image_bytes];
        let mut labels = Vec::with_capacity(rows.len());
        let mut waiting = rows.to_vec();
        while !waiting.is_empty() {
            let outcomes = self.draw_all(&waiting, labels.len(), key.filter(|_| self.augment), &mut pixels);
            let mut has_gap = false;
            for (row, outcome) in std::mem::take(&mut waiting).into_iter().zip(outcomes) {
                match outcome? {
                    // An image's view follows from its place, so those after a gap are drawn again.
                    Ok(_) if has_gap => waiting.push(row),
                    Ok(class) => labels.push(class),
                    Err(fault) => {
                        self.report(row, &fault)?;
                        has_gap = true;
                    }
                }
            }
            waiting.extend((&mut *spares).take(least.saturating_sub(labels.len() + waiting.len())));
        }
        if labels.len() < least.min(2) {
            return Err(Error::in_file(&self.root, "too few of its images can be decoded to fill a batch"));
        }
        pixels.truncate(labels.len() * image_bytes);
        batch::images(pixels, [height, width, 3], labels)
    }
}
