//! The files in `/dev/shm` that a tree uses. CRIU opens them again by name, and they go when the tree ends.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::os::links;
use crate::os::process::Process;
use crate::store::manifest::is_plain_file_name;

pub const DIR: &str = "/dev/shm";
const LIST: &str = "cuwake-shm.json";

/// The Nth one's content is in `cuwake-shm-N`.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// A semaphore has two, one of them CRIU's.
    names: Vec<String>,
    mode: u32,
    user: u32,
    group: u32,
}

/// Copies them to `dir`, while the dump is done and the tree is still frozen.
pub fn save(tree: &[Process], dir: &Path) -> anyhow::Result<()> {
    let mut used = BTreeSet::new();
    for process in tree {
        let [open, mapped] = ["fd", "map_files"].map(|dir| links::all_in(&process.dir().join(dir)));
        for (entry, link) in open?.into_iter().chain(mapped?) {
            let Some(about) = links::unless_gone(&entry, Path::metadata)? else { continue };
            // CRIU has made a link to such a file, and is about to remove it.
            let is_relinked =
                about.is_file() && about.nlink() > 0 && link.to_string_lossy().ends_with(" (deleted)");
            ensure!(
                !is_relinked || link.starts_with(DIR),
                "pid {} uses {}, which could not be opened again; restart it",
                process.pid,
                link.display()
            );
            used.extend(link.starts_with(DIR).then(|| (about.dev(), about.ino())));
        }
    }
    let mut files = BTreeMap::new();
    for entry in links::unless_gone(DIR.as_ref(), Path::read_dir)?.into_iter().flatten() {
        let entry = entry?;
        if let Some(about) = links::unless_gone(&entry.path(), Path::symlink_metadata)?
            .filter(|about| about.is_file() && used.contains(&(about.dev(), about.ino())))
        {
            let saved = Saved {
                names: Vec::new(),
                mode: about.mode() & 0o7777,
                user: about.uid(),
                group: about.gid(),
            };
            files
                .entry(about.ino())
                .or_insert(saved)
                .names
                .push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    for (number, (inode, saved)) in files.iter().enumerate() {
        let path = Path::new(DIR).join(&saved.names[0]);
        copy_if_same(&path, *inode, &dir.join(format!("cuwake-shm-{number}")))
            .with_context(|| format!("cannot save {}", path.display()))?;
    }
    Ok(fs::write(dir.join(LIST), serde_json::to_vec(&Vec::from_iter(files.values()))?)?)
}

/// The file's owner may have put a link or a pipe in its place.
fn copy_if_same(from: &Path, inode: u64, to: &Path) -> anyhow::Result<()> {
    let mut file =
        fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(from)?;
    ensure!(file.metadata()?.ino() == inode, "it was replaced during the dump; try again");
    std::io::copy(&mut file, &mut fs::File::create(to)?)?;
    Ok(())
}

/// Into the started tree's own, empty `/dev/shm`.
pub fn put_back(dir: &Path) -> anyhow::Result<()> {
    let files: Vec<Saved> = serde_json::from_slice(&fs::read(dir.join(LIST))?)?;
    for (number, Saved { names, mode, user, group }) in files.into_iter().enumerate() {
        ensure!(
            !names.is_empty() && names.iter().all(|name| is_plain_file_name(name)),
            "{LIST} is malformed"
        );
        let first = Path::new(DIR).join(&names[0]);
        fs::copy(dir.join(format!("cuwake-shm-{number}")), &first)?;
        std::os::unix::fs::chown(&first, Some(user), Some(group))?;
        fs::set_permissions(&first, PermissionsExt::from_mode(mode))?;
        names[1..].iter().try_for_each(|name| fs::hard_link(&first, Path::new(DIR).join(name)))?;
    }
    Ok(())
}
