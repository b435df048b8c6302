//! The directory that holds the control sockets, and who may use them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use crate::abi::settings::Settings;

pub fn user_id() -> u32 {
    // SAFETY: geteuid takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// The process at the other end. Its pid is 0 if it lies outside our pid namespace.
pub fn peer_of(stream: &UnixStream) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let (descriptor, out) = (stream.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `length` bytes to `peer`.
    match unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut length) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Lets a whole piece of an image be on its way at once, as far as this process may.
pub fn widen(stream: &UnixStream) {
    let bytes = crate::abi::protocol::PIECE as libc::c_int;
    // SAFETY: the kernel reads one int.
    let set = |option| unsafe { libc::setsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, option, (&raw const bytes).cast(), 4) } == 0;
    let _ = set(libc::SO_SNDBUFFORCE) || set(libc::SO_SNDBUF);
}

/// The default ignores `XDG_RUNTIME_DIR`, which differs between a service and the shell that controls it.
pub fn path(settings: &Settings) -> PathBuf {
    settings.runtime_dir.clone().unwrap_or_else(|| default_for(user_id()))
}

pub fn default_for(user: u32) -> PathBuf {
    format!("/tmp/cuwake-{user}").into()
}

/// Creates the directory. One that the user named may be shared, say between containers; the default one
/// must be the user's own, since anyone can make it first.
pub fn prepare(settings: &Settings) -> io::Result<PathBuf> {
    let path = path(settings);
    let explain = |cause: &dyn std::fmt::Display| {
        io::Error::other(format!(
            "cannot use {}: {cause}; set CUWAKE_RUNTIME_DIR to a directory of yours",
            path.display()
        ))
    };
    DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(|error| explain(&error))?;
    if settings.runtime_dir.is_none() {
        let found = fs::symlink_metadata(&path)?;
        if !found.is_dir() || found.uid() != user_id() || found.mode() & 0o022 != 0 {
            return Err(explain(&"another user controls it"));
        }
    }
    Ok(path)
}

/// The random part keeps apart processes that have the same pid in different containers.
pub fn socket_name(pid: u32, random: u64) -> String {
    format!("{pid}-{:012x}.sock", random >> 16)
}

pub fn pid_in_socket_name(name: &str) -> Option<i32> {
    name.strip_suffix(".sock")?.split_once('-')?.0.parse().ok()
}
