//! The files that a launch has read, from the list that its shims keep.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::identity;
use crate::abi::opens::{self, Record, Use};
use crate::abi::settings::Settings;
use crate::os::process::Process;
use crate::os::{links, runtime_dir};
use crate::store::manifest::Automatic;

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

#[derive(Default)]
struct Uses {
    /// The latest ctime that it may have had at its first use, and whether that is its very ctime.
    changed: Option<(i64, bool)>,
    was_read: bool,
    was_written: bool,
}

fn uses_in(list: &Path) -> anyhow::Result<BTreeMap<PathBuf, Uses>> {
    let list = fs::read(list)
        .context("the list of the files that it has read is gone; is the runtime directory full?")?;
    let records = opens::records(&list).context("the list of the files that it has read is damaged")?;
    let mut all = BTreeMap::<PathBuf, Uses>::new();
    for Record { used_to, time, changed, path } in records {
        let path = Path::new(OsStr::from_bytes(path));
        let (path, used_to, changed) = match source_of(path) {
            Some(_) if used_to == Use::Overwrite => continue,
            Some(source) => (source, Use::Read, (time, false)),
            None => (path.to_owned(), used_to, (changed, true)),
        };
        let uses = all.entry(path).or_default();
        uses.changed = uses.changed.or((used_to != Use::Overwrite).then_some(changed));
        uses.was_read |= matches!(used_to, Use::Read | Use::Update);
        uses.was_written |= matches!(used_to, Use::Update | Use::Overwrite);
    }
    Ok(all)
}

/// `known`, with the files and links that the list has now. Fails if another program has changed a file since it was
/// read. One that is `known` and unchanged is not hashed again.
pub fn identify(list: &Path, known: &Automatic) -> anyhow::Result<Automatic> {
    let (key, mut links) = (known.key.clone(), BTreeMap::new());
    let known = BTreeMap::from_iter(known.read_files.iter().map(|file| (&*file.path, file)));
    let (mut files, mut paths) = (Vec::new(), Vec::new());
    for (path, Uses { changed, was_read, was_written }) in uses_in(list)? {
        let is_own_scratch =
            was_written && [std::env::temp_dir(), "/dev/shm".into()].iter().any(|it| path.starts_with(it));
        let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
        let is_ignored = is_own_scratch
            || is_device
            || is_in_driver_cache(&path)
            || IGNORED.iter().any(|ignored| path.starts_with(ignored));
        let Some((changed, is_exact)) = changed.filter(|_| !is_ignored) else { continue };
        let Some(about) = links::unless_gone(&path, Path::metadata)?.filter(fs::Metadata::is_file) else {
            continue;
        };
        let now = identity::changed(&about);
        ensure!(
            was_written || now == changed || (!is_exact && now < changed),
            "{} has changed since it was read",
            path.display()
        );
        let path = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
        if !was_read {
            // Its bytes are checked with the mapped files', but those go by the path that the link led to.
            let place = place_of(path)?;
            links.extend((place != path).then(|| (path.to_owned(), place)));
        } else if let Some(file) = known.get(path).filter(|file| file.changed == Some(now)) {
            files.push((*file).clone());
        } else {
            paths.push(path.to_owned());
        }
    }
    files.extend(identity::of_each(paths)?);
    Ok(Automatic { key, read_files: files, links })
}

fn place_of(path: &str) -> std::io::Result<String> {
    Ok(fs::canonicalize(path)?.display().to_string())
}

/// A line for each file and link that is not as it was.
pub fn differences(automatic: &Automatic) -> anyhow::Result<Vec<String>> {
    let moved = automatic.links.iter().filter_map(|(path, old)| match place_of(path) {
        Ok(new) => (new != *old).then(|| format!("{path} led to {old}, and leads to {new}")),
        Err(error) => Some(format!("{path}: {error}")),
    });
    Ok(moved.chain(identity::differences(&automatic.read_files, false)?).collect())
}
