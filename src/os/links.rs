//! What a process has open, by its links in `/proc`. A file that is missed makes a snapshot that cannot start, so
//! only what has gone meanwhile is left out.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;

pub fn unless_gone<T>(path: &Path, read: impl FnOnce(&Path) -> io::Result<T>) -> anyhow::Result<Option<T>> {
    match read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH) => {
            Ok(None)
        }
        result => result.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Each link in `dir`, with where it leads.
pub fn all_in(dir: &Path) -> anyhow::Result<Vec<(PathBuf, PathBuf)>> {
    let entries = unless_gone(dir, |dir| fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>())?;
    let mut links = Vec::new();
    for link in entries.iter().flatten().map(fs::DirEntry::path) {
        links.extend(unless_gone(&link, |link| fs::read_link(link))?.map(|target| (link, target)));
    }
    Ok(links)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_gone_is_left_out_and_what_cannot_be_read_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let [link, plain] = ["3", "4"].map(|name| dir.path().join(name));
        std::os::unix::fs::symlink("socket:[7]", &link).unwrap();
        assert_eq!(all_in(dir.path()).unwrap(), [(link, "socket:[7]".into())]);
        assert!(all_in(&plain).unwrap().is_empty());
        fs::write(&plain, "").unwrap();
        for unreadable in [dir.path(), &plain] {
            assert!(all_in(unreadable).unwrap_err().to_string().contains("cannot read"));
        }
    }
}
