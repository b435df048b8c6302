//! The processes that have a socket in the runtime directory. Reading it also clears away those that died.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Member, Process};
use crate::cli::checks::needs;
use crate::common::runtime_dir;
use crate::common::settings::Settings;

/// How the directories start that hold the sockets of started snapshots.
pub const STARTED: &str = "started-";

pub fn members(settings: &Settings) -> Vec<Member> {
    needs::sweep(settings);
    let is_started = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(STARTED);
    let (started, own): (Vec<_>, Vec<_>) = entries_of(&runtime_dir::path(settings)).partition(is_started);
    started.iter().for_each(remove_if_deserted);
    let entries = started.iter().flat_map(|dir| entries_of(&dir.path())).chain(own);
    let sockets = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()));
    let mut members: Vec<_> = sockets.filter_map(|entry| owner_of(entry.path())).collect();
    members.sort_by(|a, b| a.turn_order().cmp(&b.turn_order()));
    members
}

fn entries_of(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

/// It has no socket until CRIU has restored the tree, so it gets time for that.
fn remove_if_deserted(dir: &fs::DirEntry) {
    let age =
        dir.metadata().and_then(|about| about.modified()).ok().and_then(|modified| modified.elapsed().ok());
    if age > Some(Duration::from_secs(3600)) && entries_of(&dir.path()).all(|entry| entry.path().is_dir()) {
        entries_of(&dir.path()).for_each(|mount_point| _ = fs::remove_dir(mount_point.path()));
        let _ = fs::remove_dir(dir.path());
    }
}

fn owner_of(socket: PathBuf) -> Option<Member> {
    let named = Process::find(runtime_dir::pid_in_socket_name(socket.file_name()?.to_str()?)?);
    // Without connecting where possible: a connection that a frozen process cannot accept stops a CRIU dump.
    let is_owner = |member: &Member| member.socket.as_deref().is_some_and(|own| is_same_file(own, &socket));
    if let Some(member) = named.as_ref().and_then(Member::with_shim).filter(is_owner) {
        return Some(member);
    }
    let error = match Member::behind(socket.clone()) {
        Ok(member) => return Some(member),
        Err(error) => error,
    };
    // A new socket refuses for an instant, between bind and listen.
    let is_refused =
        || super::Connection::open(&socket).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    if error.kind() == ErrorKind::ConnectionRefused {
        let is_new = fs::metadata(&socket)
            .ok()?
            .modified()
            .ok()?
            .elapsed()
            .is_ok_and(|age| age < Duration::from_secs(1));
        if is_new {
            std::thread::sleep(Duration::from_millis(50));
        }
        if is_refused() {
            let _ = fs::remove_file(&socket);
        }
    }
    None
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// Removes the sockets of members that have just died. Theirs may still accept while their memory is freed.
pub fn clear_away(target: &super::Target, settings: &Settings) {
    let dead = target.members.iter().filter(|member| !member.is_alive());
    let paths = dead
        .filter_map(|member| Some(runtime_dir::path(settings).join(member.socket.as_ref()?.file_name()?)));
    // A copy from a snapshot has its original's name for it, in another directory.
    let is_served = |path: &Path| {
        let peer = super::Connection::open(path).map(|connection| connection.peer_pid);
        peer.is_ok_and(|pid| pid.is_none_or(|pid| Process::find(pid).is_some()))
    };
    paths.filter(|path| !is_served(path)).for_each(|path| _ = fs::remove_file(path));
    needs::sweep(settings);
}
