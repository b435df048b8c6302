//! A store in a directory, local or shared.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::{Backend, Buffer, Object};

const SECTOR: usize = 4096;
/// Below this, the page cache costs nothing worth saving.
const SMALLEST_DIRECT: usize = 256 << 10;
const TMPFS: u64 = 0x0102_1994;
/// Marks a file that is being written.
pub const DRAFT: &str = ".draft-";

pub struct Directory {
    root: PathBuf,
    /// A cache need not survive a crash, since every read is checked.
    is_durable: bool,
    /// The folders whose entries have changed since the last flush.
    changed: Mutex<BTreeSet<PathBuf>>,
}

impl Directory {
    pub fn new(root: PathBuf) -> Self {
        Self { root, is_durable: true, changed: Mutex::default() }
    }

    pub fn for_cache(root: PathBuf) -> Self {
        Self { is_durable: false, ..Self::new(root) }
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.root.join(key)
    }

    /// A new folder's own entry must reach the disk too, so this covers each one up to the root's parent.
    fn note_change(&self, path: &Path) {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| self.root.parent().is_none_or(|top| folder.starts_with(top)));
        self.changed.lock().extend(folders.map(Path::to_owned));
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let folder = path.parent().unwrap_or(&self.root);
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(folder)?;
        let is_aligned = (bytes.as_ptr() as usize | bytes.len()).is_multiple_of(SECTOR);
        directly_if(is_aligned && bytes.len() >= SMALLEST_DIRECT, draft.as_file(), |file| {
            file.write_all_at(bytes, 0)
        })?;
        draft.flush()?;
        if self.is_durable {
            draft.as_file().sync_all()?;
        }
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    }

    fn walk(&self, folder: &Path, prefix: &str, found: &mut Vec<Object>) -> io::Result<()> {
        for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            match unless_missing(entry.metadata())? {
                Some(about) if about.is_dir() => self.walk(&entry.path(), &format!("{name}/"), found)?,
                Some(about) => found.push(Object { name, bytes: about.len(), modified: about.modified()? }),
                None => {}
            }
        }
        Ok(())
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

/// Past the page cache where that is possible and there is a disk behind it: an image is read once, and would only
/// push out what else is cached.
fn directly_if(
    is_wanted: bool,
    file: &File,
    mut work: impl FnMut(&File) -> io::Result<()>,
) -> io::Result<()> {
    let has_disk = || rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type as u64 != TMPFS);
    if is_wanted && has_disk() && rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok() {
        match work(file) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                rustix::fs::fcntl_setfl(file, OFlags::empty())?
            }
            done => return done,
        }
    }
    work(file)
}

impl Backend for Directory {
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool> {
        let path = self.path(key);
        let named = || path.display().to_string();
        // Without waiting, should someone have put a pipe there.
        let opened = rustix::fs::open(&path, OFlags::NONBLOCK | OFlags::CLOEXEC, rustix::fs::Mode::empty());
        let Some(file) = unless_missing(opened.map(File::from).map_err(Into::into)).with_context(named)?
        else {
            return Ok(false);
        };
        let length = file.metadata()?.len();
        let (room, length) = (buffer.room_for(length)?, length as usize);
        let read = |file: &File| {
            let mut done = 0;
            while done < length {
                match file.read_at(&mut room[done..length.next_multiple_of(SECTOR)], done as u64)? {
                    0 => return Err(ErrorKind::UnexpectedEof.into()),
                    count => done += count,
                }
            }
            Ok(())
        };
        directly_if(length >= SMALLEST_DIRECT, &file, read).with_context(named).map(|()| true)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let path = self.path(key);
        self.write(&path, bytes).map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                anyhow::anyhow!("the disk is full; free some of it, or use `cuwake snapshot remove`")
            }
            _ => anyhow::Error::from(error).context(path.display().to_string()),
        })?;
        self.note_change(&path);
        Ok(())
    }

    fn rely_on(&self, key: &str) {
        self.note_change(&self.path(key));
    }

    fn is_own(&self) -> bool {
        let about = fs::symlink_metadata(self.path(super::manifest::FOLDER));
        about.is_ok_and(|about| {
            about.uid() == crate::common::runtime_dir::user_id() && about.mode() & 0o022 == 0
        })
    }

    fn flush(&self) -> anyhow::Result<()> {
        for folder in std::mem::take(&mut *self.changed.lock()) {
            // The root's parent may be someone else's, and closed to us.
            match File::open(&folder) {
                Err(_) if !folder.starts_with(&self.root) => {}
                opened => opened
                    .and_then(|folder| folder.sync_all())
                    .with_context(|| folder.display().to_string())?,
            }
        }
        Ok(())
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        let path = self.path(key);
        if unless_missing(fs::remove_file(&path)).with_context(|| path.display().to_string())?.is_some() {
            self.note_change(&path);
        }
        Ok(())
    }

    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>> {
        let mut found = Vec::new();
        self.walk(&self.path(folder), "", &mut found)
            .with_context(|| self.path(folder).display().to_string())?;
        Ok(found)
    }
}
