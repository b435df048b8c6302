//! The files that a tree has open for writing. A start would go on from what it knew of them at the save.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use procfs::process::{MMPermissions, MMapPath};

use super::{identity, shared_memory};
use crate::os::links;
use crate::os::process::Process;
use crate::store::manifest::{NeededFile, Stream};

/// Those that it may write anywhere, and those that it only appends to. The tree must be stopped.
pub fn of(tree: &[Process], streams: &[Stream]) -> anyhow::Result<(Vec<NeededFile>, Vec<NeededFile>)> {
    let mut only_appends = BTreeMap::new();
    let mut add = |path: &Path, appends: bool| {
        // CRIU and `shared_memory` save the first two kinds, and a start replaces the last.
        let about =
            links::unless_gone(path, Path::metadata)?.filter(|about| about.is_file() && about.nlink() > 0);
        let is_saved = about.is_none() || path.parent() == Some(shared_memory::DIR.as_ref());
        let is_stream = streams.iter().any(|stream| Path::new("/").join(&stream.resource) == path);
        if !is_saved && !is_stream && !["/proc", "/sys"].iter().any(|dir| path.starts_with(dir)) {
            let path = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
            *only_appends.entry(path.to_owned()).or_insert(true) &= appends;
        }
        anyhow::Ok(())
    };
    for process in tree {
        for (link, path) in
            links::all_in(&process.dir().join("fd"))?.iter().filter(|(_, path)| path.is_absolute())
        {
            let info =
                fs::read_to_string(process.dir().join("fdinfo").join(link.file_name().unwrap_or_default()))?;
            let flags =
                info.lines().find_map(|line| line.strip_prefix("flags:")).context("a file has no flags")?;
            let flags = i32::from_str_radix(flags.trim(), 8)?;
            if flags & libc::O_ACCMODE != libc::O_RDONLY {
                add(path, flags & libc::O_APPEND != 0)?;
            }
        }
        for map in process.mappings("maps")? {
            if let MMapPath::Path(path) = &map.pathname
                && map.perms.contains(MMPermissions::SHARED | MMPermissions::WRITE)
            {
                add(path, false)?;
            }
        }
    }
    let identify = |wanted: bool| {
        identity::of_each(only_appends.iter().filter(|(_, it)| **it == wanted).map(|(path, _)| path.clone()))
    };
    Ok((identify(false)?, identify(true)?))
}
