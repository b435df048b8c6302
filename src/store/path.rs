//! A store's or a cache's path: how it is remembered, and whether it is in memory.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

use crate::os::deadline;

/// Absolute and without `..`, so that it outlasts the working directory. The directory need not exist yet. Other
/// links stay, since their owner may point them elsewhere later.
pub fn lasting(given: &Path) -> anyhow::Result<PathBuf> {
    let absolute = std::path::absolute(given).with_context(|| {
        format!("cannot tell where {} is without a working directory; give an absolute path", given.display())
    })?;
    let mut path = PathBuf::new();
    for part in absolute.components() {
        if part != Component::ParentDir {
            path.push(part);
            continue;
        }
        // After a link, `..` is the parent of where it leads.
        if path.is_symlink() {
            path = path.canonicalize().with_context(|| format!("cannot follow {}", path.display()))?;
        }
        path.pop();
    }
    Ok(path)
}

/// False too if that cannot be told at once.
pub fn is_in_memory(path: &Path) -> bool {
    let path = path.to_owned();
    let system = deadline::within(Duration::from_secs(1), move || rustix::fs::statfs(path));
    system.is_ok_and(|system| system.is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_are_resolved_as_the_kernel_would_and_other_links_stay() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("deep/down")).unwrap();
        std::os::unix::fs::symlink("deep/down", top.join("link")).unwrap();
        for (given, expected) in [("new/../a/./b/", "a/b"), ("link/../a", "deep/a"), ("link/a", "link/a")] {
            assert_eq!(lasting(&top.join(given)).unwrap(), top.join(expected));
        }
    }
}
