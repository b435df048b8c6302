//! A store in a directory, local or shared.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::backend::{Backend, Object};
use super::buffer::{Buffer, Unfit};
use super::folder::Folder;
use super::manifest;

const SECTOR: usize = 4096;
/// Below this, the page cache costs nothing worth saving.
const SMALLEST_DIRECT: usize = 256 << 10;
const TMPFS: u64 = 0x0102_1994;
/// ext4, XFS, Btrfs and ZFS, by their numbers in `statfs`.
const LOCAL_DISKS: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1];

pub struct Directory {
    root: PathBuf,
    /// Goes before each key.
    prefix: &'static str,
    /// A cache need not survive a crash, since every read is checked.
    is_durable: bool,
    /// The folders whose entries have changed since the last flush.
    changed: Mutex<BTreeSet<PathBuf>>,
    /// Noted at the read, since the folder may be another by the time it is looked at.
    has_read_foreign_manifest: AtomicBool,
}

impl Directory {
    pub fn new(root: PathBuf) -> Self {
        let (changed, has_read_foreign_manifest) = Default::default();
        Self { root, prefix: "", is_durable: true, changed, has_read_foreign_manifest }
    }

    /// In a folder of its own, so that naming a store as the cache cannot evict the store's chunks.
    pub fn for_cache(root: PathBuf) -> Self {
        Self { prefix: "cache", is_durable: false, ..Self::new(root) }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.root.join(self.prefix).join(key)
    }

    /// The folder that holds `key`, and its name in there.
    fn locate<'a>(
        &self,
        key: &'a str,
        step: fn(&Folder, &str) -> io::Result<Folder>,
    ) -> io::Result<(Folder, &'a str)> {
        let (folders, name) = key.rsplit_once('/').unwrap_or(("", key));
        let mut parts = [self.prefix].into_iter().chain(folders.split('/')).filter(|part| !part.is_empty());
        Ok((parts.try_fold(Folder::root(&self.root)?, |folder, part| step(&folder, part))?, name))
    }

    pub fn touch(&self, key: &str) -> io::Result<()> {
        self.locate(key, Folder::enter).and_then(|(folder, name)| folder.touch(name))
    }

    /// A new folder's own entry must reach the disk too, so this covers each one up to the root's parent.
    fn note_change(&self, path: &Path) {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| self.root.parent().is_none_or(|top| folder.starts_with(top)));
        self.changed.lock().extend(folders.map(Path::to_owned));
    }

    fn make_root(&self) -> io::Result<()> {
        let missing = self.root.ancestors().take_while(|folder| !folder.exists());
        let parents: Vec<_> = missing.filter_map(Path::parent).map(Path::to_owned).collect();
        if !parents.is_empty() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.root)?;
            self.changed.lock().extend(parents);
        }
        Ok(())
    }

    fn write(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.make_root()?;
        let (folder, name) = self.locate(key, Folder::enter_or_make)?;
        let is_aligned = (bytes.as_ptr() as usize | bytes.len()).is_multiple_of(SECTOR);
        folder.replace(name, |draft| {
            directly_if(is_aligned && bytes.len() >= SMALLEST_DIRECT, draft, |file| {
                file.write_all_at(bytes, 0)
            })?;
            if self.is_durable { draft.sync_all() } else { Ok(()) }
        })
    }

    fn walk(&self, folder: &Path, prefix: &str, found: &mut Vec<Object>) -> io::Result<()> {
        let Some(entries) = unless_missing(fs::read_dir(folder))? else {
            let is_link = unless_missing(fs::symlink_metadata(folder))?.is_some_and(|it| it.is_symlink());
            return if is_link { Err(io::Error::other("it is a link that leads nowhere")) } else { Ok(()) };
        };
        for entry in entries {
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

/// `None` only if nothing has that name. A link to a plain file is read, since its bytes are checked like any others.
fn open_plain(path: &Path) -> anyhow::Result<Option<(File, Metadata)>> {
    let Some(entry) = unless_missing(fs::symlink_metadata(path))? else { return Ok(None) };
    // Before the open, which a device may act on.
    ensure!(
        entry.is_file() || unless_missing(fs::metadata(path))?.is_some_and(|it| it.is_file()),
        Unfit::Kind
    );
    // Without waiting, should someone have put a pipe there since.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let Some(file) = unless_missing(opened)? else { return Ok(None) };
    let about = file.metadata()?;
    ensure!(about.is_file(), Unfit::Kind);
    Ok(Some((file, about)))
}

fn is_ours(about: &Metadata) -> bool {
    about.uid() == crate::os::runtime_dir::user_id()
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
        let Some((file, about)) = open_plain(&path).with_context(named)? else { return Ok(false) };
        if key.starts_with(manifest::FOLDER) && !is_ours(&about) {
            self.has_read_foreign_manifest.store(true, Relaxed);
        }
        let length = about.len();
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
        self.write(key, bytes).map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                anyhow::anyhow!("the disk is full; free some of it, or use `cuwake snapshot remove`")
            }
            _ => anyhow::Error::from(error).context(path.display().to_string()),
        })?;
        self.note_change(&path);
        Ok(())
    }

    fn rely_on(&self, key: &str) -> anyhow::Result<bool> {
        let path = self.path(key);
        let is_own = self.locate(key, Folder::enter).and_then(|(folder, name)| folder.has_own_file(name));
        self.note_change(&path);
        is_own.with_context(|| path.display().to_string())
    }

    fn exists(&self) -> anyhow::Result<bool> {
        Ok(self.root.try_exists()?)
    }

    fn is_own(&self) -> bool {
        let about = fs::symlink_metadata(self.path(manifest::FOLDER));
        about.is_ok_and(|about| is_ours(&about) && about.mode() & 0o022 == 0)
            && !self.has_read_foreign_manifest.load(Relaxed)
    }

    fn is_local(&self) -> bool {
        rustix::fs::statfs(&self.root).is_ok_and(|system| LOCAL_DISKS.contains(&(system.f_type as u32)))
    }

    fn flush(&self) -> anyhow::Result<()> {
        let mut changed = self.changed.lock();
        for folder in changed.iter() {
            match File::options().read(true).custom_flags(libc::O_DIRECTORY).open(folder) {
                // The root's parent may be someone else's, and closed to us.
                Err(error)
                    if error.kind() == ErrorKind::PermissionDenied && !folder.starts_with(&self.root) => {}
                opened => opened
                    .and_then(|folder| folder.sync_all())
                    .with_context(|| folder.display().to_string())?,
            }
        }
        changed.clear();
        Ok(())
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        let path = self.path(key);
        let removed = self.locate(key, Folder::enter).and_then(|(folder, name)| folder.remove(name));
        if unless_missing(removed).with_context(|| path.display().to_string())?.is_some() {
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
