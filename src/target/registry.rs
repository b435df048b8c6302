//! The processes that have a socket in the runtime directory. Reading it also clears away those known to have died.
//!
//! Other users may be able to write there, so no link is followed, and a socket that misbehaves is passed over.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

use super::{Connection, Member, record};
use crate::abi::settings::Settings;
use crate::os::process::Process;
use crate::os::runtime_dir::{self, user_id};

/// How the directories start that hold the sockets of started snapshots.
pub const STARTED: &str = "started-";

/// An open directory. What is removed through it cannot lie elsewhere, whatever happens to its name.
struct Folder {
    path: PathBuf,
    handle: File,
    entries: Vec<fs::DirEntry>,
}

impl Folder {
    /// `None` if it is missing, or not this user's to read.
    fn open(path: PathBuf, flags: i32) -> io::Result<Option<Self>> {
        let open = || {
            let handle = File::options().read(true).custom_flags(libc::O_DIRECTORY | flags).open(&path)?;
            let entries =
                fs::read_dir(format!("/proc/self/fd/{}", handle.as_raw_fd()))?.collect::<io::Result<_>>()?;
            io::Result::Ok((handle, entries))
        };
        match open() {
            Ok((handle, entries)) => Ok(Some(Self { path, handle, entries })),
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::ENOENT | libc::EACCES | libc::ENOTDIR | libc::ELOOP)
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn members(&self) -> io::Result<Vec<Member>> {
        let mut members = Vec::new();
        for entry in &self.entries {
            match entry.file_type() {
                Ok(kind) if kind.is_socket() => {
                    members.extend(owner_of(self.path.join(entry.file_name()), entry)?)
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(members)
    }

    /// It has no socket until CRIU has restored the tree, so it gets time for that.
    fn remove_if_deserted(&self) {
        let is_mount_point = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
        if age(self.handle.metadata()) > Some(Duration::from_secs(3600))
            && self.entries.iter().all(is_mount_point)
        {
            self.entries.iter().for_each(|mount_point| _ = fs::remove_dir(mount_point.path()));
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn age(file: io::Result<fs::Metadata>) -> Option<Duration> {
    file.ok()?.modified().ok()?.elapsed().ok()
}

pub fn members(settings: &Settings) -> anyhow::Result<Vec<Member>> {
    let path = runtime_dir::path(settings);
    let read = || {
        // Anyone can make the default one first, as a link too.
        let flags = if settings.runtime_dir.is_some() { 0 } else { libc::O_NOFOLLOW };
        let Some(dir) = Folder::open(path.clone(), flags)? else { return Ok(Vec::new()) };
        record::sweep(&dir.entries);
        let mut members = dir.members()?;
        for entry in
            dir.entries.iter().filter(|entry| entry.file_name().to_string_lossy().starts_with(STARTED))
        {
            if let Some(started) = Folder::open(path.join(entry.file_name()), libc::O_NOFOLLOW)?
                && [0, user_id()].contains(&started.handle.metadata()?.uid())
            {
                members.extend(started.members()?);
                started.remove_if_deserted();
            }
        }
        members.sort_by(|a, b| a.lock_order().cmp(&b.lock_order()));
        io::Result::Ok(members)
    };
    read().with_context(|| format!("cannot list the processes in {}", path.display()))
}

fn owner_of(socket: PathBuf, entry: &fs::DirEntry) -> io::Result<Option<Member>> {
    let Some(pid) = entry.file_name().to_str().and_then(runtime_dir::pid_in_socket_name) else {
        return Ok(None);
    };
    // Without connecting where possible: a connection that a frozen process cannot accept stops a CRIU dump.
    if let Some(process) = Process::find(pid)?
        && let Some(member) = Member::with_shim(&process)?
        && member.socket.as_deref().is_some_and(|own| is_same_file(own, &socket))
    {
        return Ok(Some(member));
    }
    let error = match Member::behind(socket.clone()) {
        Ok(member) => return Ok(Some(member)),
        Err(error) => error,
    };
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => {
            // A new socket refuses for an instant, between bind and listen.
            if age(entry.metadata()).is_none_or(|age| age < Duration::from_secs(1)) {
                std::thread::sleep(Duration::from_millis(50));
            }
            if is_refused(&socket) {
                let _ = fs::remove_file(entry.path());
            }
            Ok(None)
        }
        NotFound | PermissionDenied | TimedOut | WouldBlock | UnexpectedEof | InvalidData | Unsupported
        | ConnectionReset | BrokenPipe => Ok(None),
        _ if error.raw_os_error() == Some(libc::EPROTOTYPE) => Ok(None),
        _ => Err(error),
    }
}

fn is_refused(socket: &Path) -> bool {
    Connection::open(socket).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// Removes what members that have just died have left. Their sockets may still accept while their memory is freed.
pub fn clear_away(members: &[Member], settings: &Settings) {
    for member in members.iter().filter(|member| !member.is_alive()) {
        record::remove(member, settings);
        let Some(name) = member.socket.as_deref().and_then(Path::file_name) else { continue };
        // A copy from a snapshot has its original's name for it, in another directory.
        let path = runtime_dir::path(settings).join(name);
        let is_gone = |pid| Process::find(pid).is_ok_and(|process| process.is_none());
        if is_refused(&path)
            || Connection::open(&path).is_ok_and(|connection| connection.peer_pid.is_some_and(is_gone))
        {
            let _ = fs::remove_file(path);
        }
    }
}
