//! The Unix sockets that a tree has bound. CRIU removes whatever is at such a path, even a live process's socket.

use std::collections::{BTreeSet, HashSet};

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

/// Less those in the directories that a started tree has to itself.
pub fn paths_of(tree: &[Process], private_dirs: &BTreeSet<String>) -> anyhow::Result<Vec<String>> {
    let mut inodes = HashSet::<u64>::new();
    for process in tree {
        let links = links::all_in(&process.dir().join("fd"))?;
        // A standard stream may have the path of a log's socket, and is replaced.
        let others = links.iter().filter(|(link, _)| !["0", "1", "2"].iter().any(|it| link.ends_with(it)));
        inodes.extend(others.filter_map(|(_, target)| {
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok()
        }));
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
            "it needs the socket {path}, which is in use; end the copy that has it first"
        ))),
        None => Ok(()),
    }
}
