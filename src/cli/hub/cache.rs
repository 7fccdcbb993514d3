//! One model's folder in the Hub's usual cache, which Python's `huggingface_hub` shares.
//!
//! | Path | Holds |
//! |---|---|
//! | `refs/REVISION` | The commit that a branch or tag stood for |
//! | `snapshots/COMMIT/FILE` | A link to the file's blob |
//! | `.no_exist/COMMIT/FILE` | Nothing: the commit has no such file |
//! | `blobs/ETAG` | A file's content |

use std::env;
use std::fs;
#[cfg(feature = "hub")]
use std::path::Path;
use std::path::PathBuf;

use crate::{Error, Result};

/// What is known of one of a commit's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Known {
    Present(PathBuf),
    Absent,
    Nothing,
}

/// An environment variable that is set and not empty.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder of the cache and the user's token.
pub(super) fn home() -> PathBuf {
    let user = || env::home_dir().unwrap_or_default().join(".cache");
    let shared = || variable("XDG_CACHE_HOME").map_or_else(user, PathBuf::from).join("huggingface");
    variable("HF_HOME").map_or_else(shared, PathBuf::from)
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub(super) struct Cache {
    pub folder: PathBuf,
}

impl Cache {
    pub(super) fn of(owner: &str, name: &str) -> Result<Self> {
        let named = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let root = named.map_or_else(|| home().join("hub"), PathBuf::from);
        let root = std::path::absolute(&root).map_err(Error::io(&root))?;
        Ok(Self { folder: root.join(format!("models--{owner}--{name}")) })
    }

    /// The commit that `revision` stood for when it was last fetched.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    pub(super) fn look_up(&self, commit: &str, file: &str) -> Known {
        let path = self.snapshot(commit, file);
        if path.is_file() {
            Known::Present(path)
        } else if self.absence(commit, file).exists() {
            Known::Absent
        } else {
            Known::Nothing
        }
    }

    fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

#[cfg(feature = "hub")]
impl Cache {
    pub(super) fn note_commit(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.folder.join("refs").join(revision);
        make_folder_for(&path)?;
        fs::write(&path, commit).map_err(Error::io(&path))
    }

    pub(super) fn note_absent(&self, commit: &str, file: &str) -> Result<()> {
        let path = self.absence(commit, file);
        make_folder_for(&path)?;
        fs::write(&path, "").map_err(Error::io(&path))
    }

    /// Adds a file whose content has `etag`. Unless the cache has that content, `fill` must complete it
    /// in the file that it is given, which holds what an earlier download left.
    pub(super) fn add(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        fill: impl FnOnce(&mut fs::File, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let link = self.snapshot(commit, file);
        let blob = self.folder.join("blobs").join(etag);
        make_folder_for(&link)?;
        make_folder_for(&blob)?;
        let _lock = self.lock(etag)?;
        // Another process may have fetched it while this one waited.
        if link.is_file() {
            return Ok(link);
        }
        if !blob.is_file() {
            let partial = blob.with_added_extension("incomplete");
            let mut options = fs::File::options();
            options.create(true).write(true).truncate(false);
            let mut out = options.open(&partial).map_err(Error::io(&partial))?;
            fill(&mut out, &partial)?;
            out.sync_all().map_err(Error::io(&partial))?;
            drop(out);
            fs::rename(&partial, &blob).map_err(Error::io(&blob))?;
        }
        // A link whose blob was deleted would be in the way.
        let _ = fs::remove_file(&link);
        let target: PathBuf = ["..", "..", "blobs", etag].iter().collect();
        // Where links are not allowed, the snapshot holds the file itself.
        let linked = crate::sys::file::symlink(&target, &link).or_else(|_| fs::rename(&blob, &link));
        linked.map_err(Error::io(&link))?;
        Ok(link)
    }

    /// Waits for any other download of this content, Python's included.
    fn lock(&self, etag: &str) -> Result<fs::File> {
        let model = self.folder.file_name().unwrap_or_default();
        let path = self.folder.with_file_name(".locks").join(model).join(format!("{etag}.lock"));
        make_folder_for(&path)?;
        let file = fs::File::create(&path).map_err(Error::io(&path))?;
        // Some network file systems have no locks, and a download must work there too.
        let _ = file.lock();
        Ok(file)
    }
}

#[cfg(feature = "hub")]
fn make_folder_for(file: &Path) -> Result<()> {
    let folder = file.parent().unwrap_or(file);
    fs::create_dir_all(folder).map_err(Error::io(folder))
}
