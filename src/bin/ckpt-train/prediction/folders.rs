//! The images in a folder and its subfolders, in an order that does not depend on the file system.
//!
//! Memory does not grow with the files: a folder is listed again for each page of its names, and the subfolders wait
//! in a queue on the disk. So all of one depth come before the next.

use std::collections::BinaryHeap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use ckpt_train::{Error, Result};

use super::names::{HELD_NAME_BYTES, Names};
use crate::data::{is_hidden, is_meant_as_image};
use crate::terminal::output::{note, say};
use crate::text::{counted, shown};

const PAGE_NAMES: usize = 4096;

/// The first `most` names in `folder` that sort after `last`.
fn page(folder: &Path, last: &OsStr, most: usize) -> io::Result<Vec<OsString>> {
    let mut first = BinaryHeap::new();
    for entry in folder.read_dir()? {
        let name = entry?.file_name();
        if *name > *last && !is_hidden(&name) {
            first.push(name);
        }
        if first.len() > most {
            first.pop();
        }
    }
    Ok(first.into_sorted_vec())
}

fn links_to_a_folder_above(folder: &Path) -> bool {
    let Some(target) = folder.is_symlink().then(|| folder.canonicalize().ok()).flatten() else {
        return false;
    };
    let mut above = folder.ancestors().skip(1).filter_map(|above| above.canonicalize().ok());
    above.any(|above| above.starts_with(&target))
}

/// What a walk has met, beside the images that it has handed on.
#[derive(Default)]
pub(super) struct Walk {
    /// A bound on the memory that it has taken, which the process may keep.
    pub bytes: usize,
    /// Each has been reported: it cannot be listed, or was named and has no image.
    pub failed_folders: u64,
    images: u64,
    other_files: u64,
}

type Visit<'a> = &'a mut dyn FnMut(&Path) -> Result<()>;

impl Walk {
    pub(super) fn each_image(&mut self, root: &Path, visit: Visit) -> Result<()> {
        let failed_before = self.failed_folders;
        self.images = 0;
        self.other_files = 0;
        let mut level = Names::new();
        level.push(root)?;
        while level.count > 0 {
            let mut below = Names::new();
            for folder in level.read()? {
                self.list(&folder?, &mut below, visit)?;
            }
            level = below;
        }
        if self.other_files > 0 {
            note(format_args!(
                "{}: ignored {} of another kind",
                shown(root),
                counted(self.other_files, "file")
            ));
        }
        if self.images == 0 && self.failed_folders == failed_before {
            self.fail(root, &"there is no image in this folder or below it");
        }
        Ok(())
    }

    fn fail(&mut self, folder: &Path, cause: &dyn std::fmt::Display) {
        say(format_args!("error: {}", Error::in_file(folder, cause)));
        self.failed_folders += 1;
    }

    fn list(&mut self, folder: &Path, below: &mut Names, visit: Visit) -> Result<()> {
        let mut last = OsString::new();
        loop {
            let mut names = page(folder, &last, PAGE_NAMES).unwrap_or_else(|cause| {
                self.fail(folder, &cause);
                Vec::new()
            });
            // A name's place in a list that doubles, and the allocator's header.
            let held: usize = names.iter().map(|name| name.len() + 96).sum();
            self.bytes = self.bytes.max(held + 4 * HELD_NAME_BYTES);
            for name in &names {
                self.meet(&folder.join(name), below, visit)?;
            }
            if names.len() < PAGE_NAMES {
                return Ok(());
            }
            last = names.pop().unwrap_or_default();
        }
    }

    fn meet(&mut self, path: &Path, below: &mut Names, visit: Visit) -> Result<()> {
        if path.is_dir() && links_to_a_folder_above(path) {
            note(format_args!("{}: skipped: it links to a folder above it", shown(path)));
        } else if path.is_dir() {
            below.push(path)?;
        } else if is_meant_as_image(path) {
            self.images += 1;
            visit(path)?;
        } else {
            self.other_files += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_of_several_pages_gives_each_image_once_and_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let names: Vec<String> = (0..PAGE_NAMES + 2).map(|number| format!("{number:05}.png")).collect();
        for name in names.iter().rev() {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let mut found = Vec::new();
        let mut visit = |path: &Path| {
            found.push(path.file_name().unwrap().to_str().unwrap().to_owned());
            Ok(())
        };
        Walk::default().each_image(folder.path(), &mut visit).unwrap();
        assert!(found == names);
    }
}
