//! An open folder of a store. Other users may be able to plant links there, so every change goes through a
//! descriptor and follows none.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;

use super::backend::DRAFT;
use crate::os::runtime_dir::user_id;

const AS_FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Folder(OwnedFd);

impl Folder {
    pub fn root(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, AS_FOLDER, Mode::empty())?))
    }

    pub fn enter(&self, name: &str) -> io::Result<Self> {
        match rustix::fs::openat(&self.0, name, AS_FOLDER | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => Err(io::Error::other(format!(
                "{name} is a link or a file, and nothing is changed through one; put a directory or a mount there"
            ))),
            opened => Ok(Self(opened?)),
        }
    }

    pub fn enter_or_make(&self, name: &str) -> io::Result<Self> {
        match self.enter(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entered => return entered,
        }
        match rustix::fs::mkdirat(&self.0, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.enter(name),
            Err(error) => Err(error.into()),
        }
    }

    /// Has `fill` write a draft, which then takes the place of whatever has that name.
    pub fn replace(&self, name: &str, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let draft = format!("{DRAFT}{}", super::manifest::new_token().map_err(io::Error::other)?);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&self.0, &draft, flags, Mode::RUSR | Mode::WUSR)?);
        fill(&file)
            .and_then(|()| Ok(rustix::fs::renameat(&self.0, &draft, &self.0, name)?))
            .inspect_err(|_| _ = self.remove(&draft))
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    pub fn touch(&self, name: &str) -> io::Result<()> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        Ok(rustix::fs::utimensat(&self.0, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// The folder's owner counts as us, since a network file system may show all that we write as another user's.
    pub fn has_own_file(&self, name: &str) -> io::Result<bool> {
        let about = rustix::fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(FileType::from_raw_mode(about.st_mode).is_file()
            && [user_id(), rustix::fs::fstat(&self.0)?.st_uid].contains(&about.st_uid))
    }
}
