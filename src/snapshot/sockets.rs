//! The Unix sockets that a tree has bound. CRIU removes whatever is at such a path, even a live process's socket.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::bail;

use crate::os::failure::refused;
use crate::os::links;
use crate::os::process::Process;

/// Each with its inode.
fn bound() -> anyhow::Result<impl Iterator<Item = (u64, String)>> {
    let sockets = procfs::net::unix()?
        .into_iter()
        .filter_map(|socket| Some((socket.inode, socket.path?.to_str()?.to_owned())));
    Ok(sockets.filter(|(_, path)| path.starts_with('/')))
}

/// The descriptor and the inode of each socket, of any family.
pub fn held_by(process: &Process) -> anyhow::Result<Vec<(i32, u64)>> {
    let socket = |(link, target): (PathBuf, PathBuf)| {
        let inode = target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
        Some((link.file_name()?.to_str()?.parse().ok()?, inode))
    };
    Ok(links::all_in(&process.dir().join("fd"))?.into_iter().filter_map(socket).collect())
}

/// The directories that a copy must have to itself, so that it can bind these paths.
pub fn dirs_of(paths: &[String]) -> anyhow::Result<BTreeSet<PathBuf>> {
    let dir = |path: &String| {
        let dir = Path::new(path).parent().filter(|dir| dir.parent().is_some()).map(Path::to_owned);
        dir.ok_or_else(|| {
            refused(format!("a copy cannot have its own {path}; put that socket in a directory"))
        })
    };
    paths.iter().map(dir).collect()
}

/// Less those in the directories that a started tree has to itself.
pub fn paths_of(tree: &[Process], private_dirs: &BTreeSet<String>) -> anyhow::Result<Vec<String>> {
    let mut inodes = HashSet::<u64>::new();
    for process in tree {
        // A standard stream may have the path of a log's socket, and is replaced.
        inodes.extend(
            held_by(process)?.into_iter().filter(|(descriptor, _)| *descriptor > 2).map(|(_, inode)| inode),
        );
    }
    let is_private = |path: &str| path.rsplit_once('/').is_some_and(|(dir, _)| private_dirs.contains(dir));
    let paths: BTreeSet<_> = bound()?
        .filter(|(inode, path)| inodes.contains(inode) && !is_private(path))
        .map(|(_, path)| path)
        .collect();
    Ok(paths.into_iter().collect())
}

pub fn check(paths: &[String]) -> anyhow::Result<()> {
    match bound()?.find(|(_, path)| paths.contains(path)) {
        Some((_, path)) => bail!(refused(format!(
            "it needs the socket {path}, which is in use; end the copy that has it, or give --port"
        ))),
        None => Ok(()),
    }
}
