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

pub fn members(settings: &Settings) -> Vec<Member> {
    needs::sweep(settings);
    let entries = fs::read_dir(runtime_dir::path(settings)).into_iter().flatten().flatten();
    let sockets = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()));
    let mut members: Vec<_> = sockets.filter_map(|entry| owner_of(entry.path())).collect();
    members.sort_by(|a, b| a.turn_order().cmp(&b.turn_order()));
    members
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
    needs::sweep(settings);
    for member in target.members.iter().filter(|member| !member.is_alive()) {
        if let Some(name) = member.socket.as_deref().and_then(Path::file_name) {
            let _ = fs::remove_file(runtime_dir::path(settings).join(name));
        }
    }
}
