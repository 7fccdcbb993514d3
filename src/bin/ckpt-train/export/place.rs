//! Where an export goes. It is written as a draft, which takes its place when it is whole.
//!
//! A failure or a signal removes the draft. After a kill, the next export to the same place does.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ckpt_train::checkpoint::{ARCHITECTURE, COMPANIONS, MODEL};
use ckpt_train::fs::{Lock, rename, sync};
use ckpt_train::{Error, Result};

use crate::run::interrupt;
use crate::text::shown;

/// What the name of a draft starts with.
const DRAFT: &str = ".partial-";

/// Adds bytes to a file.
pub(super) type Sink<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// A hidden folder, locked against other exports. It is removed when it is dropped.
struct Draft {
    path: PathBuf,
    lock: Lock,
}

impl Draft {
    /// Makes the folder, or takes over the one that a killed export left.
    fn take(path: &Path) -> std::io::Result<Self> {
        fs::create_dir_all(path)?;
        let lock = Lock::try_take(path)?.ok_or_else(|| std::io::Error::other("another export is at work"))?;
        Ok(Self { path: path.into(), lock })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.lock.allow_removal();
        // The next export removes what this cannot.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// The draft in `folder` for an export to `place`, which lies somewhere under it.
fn draft_path(folder: &Path, place: &Path) -> PathBuf {
    let rest: PathBuf = place.strip_prefix(folder).unwrap_or(place).components().collect();
    folder.join(format!("{DRAFT}{:08x}", crc32fast::hash(rest.as_os_str().as_encoded_bytes())))
}

/// Shared with the thread that answers a signal. Whoever adds or moves a file holds it.
type Shared = Arc<Mutex<Option<Draft>>>;

fn hold(draft: &Shared) -> MutexGuard<'_, Option<Draft>> {
    draft.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes the draft and ends the process. With no draft, the command is about to end of itself.
fn abandon(draft: &Shared) {
    let mut held = hold(draft);
    if held.take().is_some() {
        interrupt::exit();
    }
}

pub(super) struct Place {
    pub path: PathBuf,
    is_folder: bool,
    pub draft_path: PathBuf,
    draft: Shared,
    is_stopped: Arc<AtomicBool>,
    written: Vec<&'static str>,
    pub bytes: u64,
}

/// The files of an earlier export at `path`, and the drafts of any. Anything else there is an error.
fn earlier_files(path: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut drafts) = (Vec::new(), Vec::new());
    for entry in path.read_dir().map_err(|cause| Error::in_file(path, cause))? {
        let name = entry.map_err(|cause| Error::in_file(path, cause))?.file_name();
        if name.as_encoded_bytes().starts_with(DRAFT.as_bytes()) {
            drafts.push(path.join(name));
        } else if COMPANIONS.iter().chain(&[ARCHITECTURE, MODEL]).any(|known| name == *known) {
            files.push(path.join(name));
        } else {
            let cause =
                format!("this folder holds `{}`, which is no part of an export; name another", shown(&name));
            return Err(Error::in_file(path, cause));
        }
    }
    Ok((files, drafts))
}

impl Place {
    /// `sources` are what the export is made from, which it may never replace.
    pub(super) fn claim(path: &Path, is_folder: bool, overwrites: bool, sources: &[&Path]) -> Result<Self> {
        let mut leftovers = Vec::new();
        if let Ok(real) = path.canonicalize() {
            if sources.iter().flat_map(|source| source.canonicalize()).any(|source| source.starts_with(&real))
            {
                return Err(Error::in_file(path, "the export is made from what is here; name another place"));
            }
            if path.is_dir() != is_folder {
                let found = if is_folder { "a file, and the export is a folder" } else { "a folder" };
                return Err(Error::in_file(path, format!("this is {found}; name another place")));
            }
            let (files, drafts) = if is_folder { earlier_files(path)? } else { (vec![real], Vec::new()) };
            if !files.is_empty() && !overwrites {
                return Err(Error::in_file(path, "this exists already; pass --overwrite to replace it"));
            }
            leftovers = drafts;
        }
        let fault = |cause| Error::in_file(path, format!("cannot write here: {cause}"));
        let absolute = std::path::absolute(path).map_err(fault)?;
        // The nearest folder that exists is on the place's own disk, and no other is made until the export is whole.
        let nearest =
            absolute.ancestors().find(|folder| folder.exists() && (is_folder || *folder != absolute));
        let draft_path = draft_path(nearest.unwrap_or(&absolute), &absolute);
        leftovers.extend(absolute.ancestors().map(|folder| self::draft_path(folder, &absolute)));

        let draft = Shared::default();
        let mut held = hold(&draft);
        let shared = draft.clone();
        let is_stopped = interrupt::on_request(move || abandon(&shared))?;
        for leftover in leftovers.iter().filter(|leftover| leftover.exists()) {
            Draft::take(leftover).map_err(fault)?;
        }
        *held = Some(Draft::take(&draft_path).map_err(fault)?);
        drop(held);
        Ok(Self {
            path: path.into(),
            is_folder,
            draft_path,
            draft,
            is_stopped,
            written: Vec::new(),
            bytes: 0,
        })
    }

    pub(super) fn add(
        &mut self,
        name: &'static str,
        fill: &mut dyn FnMut(&mut Sink) -> Result<()>,
    ) -> Result<()> {
        let fault = || Error::io(&self.path);
        let held = hold(&self.draft);
        let file = File::create(self.draft_path.join(name)).map_err(fault())?;
        drop(held);
        let mut out = BufWriter::with_capacity(256 << 10, &file);
        fill(&mut |bytes| {
            self.bytes += bytes.len() as u64;
            out.write_all(bytes).map_err(fault())
        })?;
        out.flush().and_then(|()| file.sync_all()).map_err(fault())?;
        self.written.push(name);
        Ok(())
    }

    /// A signal that comes meanwhile is too late.
    pub(super) fn commit(self) -> Result<()> {
        // On a busy machine, the thread that answers an earlier one may not have run yet.
        if self.is_stopped.load(Ordering::SeqCst) {
            abandon(&self.draft);
        }
        let mut held = hold(&self.draft);
        let draft = held.take();
        draft.map_or(Ok(()), |draft| self.move_in(draft)).map_err(Error::io(&self.path))
    }

    fn move_in(&self, mut draft: Draft) -> std::io::Result<()> {
        let path = std::path::absolute(&self.path)?;
        let parent = path.parent().unwrap_or(&path);
        fs::create_dir_all(parent)?;
        if !self.is_folder {
            self.written.iter().try_for_each(|name| rename(&draft.path.join(name), &path))?;
            return sync(parent);
        }
        if !path.exists() {
            draft.lock.allow_removal();
            return rename(&draft.path, &path).and_then(|()| sync(parent));
        }
        // `config.json` goes first and comes last, so that a mixture of two exports never loads.
        for name in [ARCHITECTURE].iter().chain(&COMPANIONS) {
            match fs::remove_file(path.join(name)) {
                Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => return Err(cause),
                _ => {}
            }
        }
        self.written.iter().try_for_each(|name| rename(&draft.path.join(name), &path.join(name)))?;
        sync(&path)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        hold(&self.draft).take();
    }
}
