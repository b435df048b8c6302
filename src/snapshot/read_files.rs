//! The files that a launch has read, from the list that its shims keep.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::identity;
use crate::abi::opens::{self, Use};
use crate::abi::settings::Settings;
use crate::os::process::Process;
use crate::os::{links, runtime_dir};
use crate::store::manifest::NeededFile;

/// They describe the host or the container, and differ in each.
const IGNORED: [&str; 6] =
    ["/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/machine-id"];

pub fn list_of(root: &Process, settings: &Settings) -> PathBuf {
    runtime_dir::path(settings).join(format!("opens-{}-{}", root.pid, root.started))
}

/// The shims add to it for as long as the result is open, in any process.
pub fn begin(list: &Path) -> anyhow::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(list);
    let file = file.with_context(|| format!("cannot make {}", list.display()))?;
    file.lock()?;
    Ok(file)
}

/// True until the launch's saver has ended.
pub fn is_kept(list: &Path) -> bool {
    File::open(list).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// Python only looks at the time of a source whose compiled copy it has, and opens that copy instead.
fn source_of(path: &Path) -> Option<PathBuf> {
    let dir = path.parent().filter(|dir| dir.ends_with("__pycache__"))?.parent()?;
    Some(dir.join(format!("{}.py", path.file_name()?.to_str()?.split_once('.')?.0)))
}

/// The driver keeps compiled kernels there by their hashes, and every CUDA program of the user's rewrites its index.
fn is_in_driver_cache(path: &Path) -> bool {
    path.ancestors().any(|dir| dir.ends_with(".nv/ComputeCache"))
        || std::env::var_os("CUDA_CACHE_PATH").is_some_and(|dir| !dir.is_empty() && path.starts_with(dir))
}

/// Fails if another program has changed one since it was read. One that is `known` and unchanged is not hashed again.
pub fn identify(list: &Path, known: &[NeededFile]) -> anyhow::Result<Vec<NeededFile>> {
    let list = fs::read(list).context("the list of the files that it has read is gone")?;
    // When each was first read, and whether it was ever written.
    let mut uses = BTreeMap::<PathBuf, (Option<i64>, bool)>::new();
    for record in opens::records(&list).context("the list of the files that it has read is damaged")? {
        let path = Path::new(OsStr::from_bytes(record.path));
        let (path, is_written) =
            source_of(path).map_or((path.to_owned(), record.used_to != Use::Read), |it| (it, false));
        let (read_at, was_written) = uses.entry(path).or_default();
        *was_written |= is_written;
        *read_at = read_at.or((record.used_to != Use::Overwrite).then_some(record.time));
    }
    let known = BTreeMap::from_iter(known.iter().map(|file| (&*file.path, file)));
    let (mut files, mut paths) = (Vec::new(), Vec::new());
    for (path, (read_at, was_written)) in uses {
        let is_own_scratch =
            was_written && [std::env::temp_dir(), "/dev/shm".into()].iter().any(|it| path.starts_with(it));
        let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
        let is_ignored = is_own_scratch
            || is_device
            || is_in_driver_cache(&path)
            || IGNORED.iter().any(|ignored| path.starts_with(ignored));
        let Some(read_at) = read_at.filter(|_| !is_ignored) else { continue };
        let Some(about) = links::unless_gone(&path, Path::metadata)?.filter(fs::Metadata::is_file) else {
            continue;
        };
        ensure!(
            was_written || identity::changed(&about) <= read_at,
            "{} has changed since it was read",
            path.display()
        );
        let path = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
        match known.get(path).filter(|file| file.changed == Some(identity::changed(&about))) {
            Some(file) => files.push((*file).clone()),
            None => paths.push(path.to_owned()),
        }
    }
    files.extend(identity::of_each(paths)?);
    Ok(files)
}
