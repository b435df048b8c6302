//! The directories that a started tree has to itself, in a mount namespace of its own.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::Context;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;

use crate::os::runtime_dir;
use crate::target::registry::STARTED;

const HARMLESS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub fn unshare(flags: UnshareFlags) -> anyhow::Result<()> {
    // SAFETY: descriptors are not unshared, which is what could be unsound.
    unsafe { rustix::thread::unshare_unsafe(flags) }
        .context("cannot make a namespace; this needs CAP_SYS_ADMIN")
}

/// Moves this process to a new mount namespace, with the `/proc` of its own pid namespace.
pub fn enter() -> anyhow::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount::mount("proc", "/proc", "proc", HARMLESS, None).context("cannot mount /proc")
}

/// Shows `ours` in place of the runtime directory `theirs`.
pub fn replace_runtime_dir(theirs: &Path, ours: &Path) -> anyhow::Result<()> {
    make_runtime_dir(theirs)?;
    cover(theirs, &[FileType::Directory], |dir| mount::mount_bind(ours, dir))
}

/// Hides all of `dir` but its subdirectories: the shim, a model or CRIU's images may be in one.
pub fn empty(dir: &Path) -> anyhow::Result<()> {
    cover(dir, &[FileType::Directory], |dir| mount::mount("cuwake", dir, "tmpfs", HARMLESS, None))
}

/// Hides the sockets in `dir`, and keeps what is made there from now on to this tree.
pub fn hide_sockets(dir: &Path) -> anyhow::Result<()> {
    let about = fs::metadata(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    let options = std::ffi::CString::new(format!(
        "mode={:o},uid={},gid={}",
        about.mode() & 0o7777,
        about.uid(),
        about.gid()
    ))?;
    let kinds = [FileType::Directory, FileType::RegularFile, FileType::Symlink, FileType::Fifo];
    cover(dir, &kinds, |dir| mount::mount("cuwake", dir, "tmpfs", HARMLESS, &*options))
}

/// It outlasts us, so a user's default one must be that user's.
fn make_runtime_dir(dir: &Path) -> anyhow::Result<()> {
    if dir.try_exists()? {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let user = dir.to_string_lossy().rsplit('-').next().and_then(|user| user.parse().ok());
    Ok(std::os::unix::fs::chown(dir, user.filter(|user| runtime_dir::default_for(*user) == dir), None)?)
}

/// Mounts over `dir`, and leaves its entries of these kinds in view.
fn cover(
    dir: &Path,
    kinds: &[FileType],
    mount: impl FnOnce(&Path) -> rustix::io::Result<()>,
) -> anyhow::Result<()> {
    // The entries are reached through this once they are covered.
    let below = File::open(dir)?;
    let names =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>()?;
    mount(dir).with_context(|| format!("cannot mount over {}", dir.display()))?;
    for name in names.iter().filter(|name| !name.to_string_lossy().starts_with(STARTED)) {
        // Another user's link or pipe is not opened.
        let old = rustix::fs::openat(
            &below,
            name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let path = dir.join(name);
        match old.and_then(|old| Ok((FileType::from_raw_mode(rustix::fs::fstat(&old)?.st_mode), old))) {
            Ok((kind, old)) if kinds.contains(&kind) => show(&old, kind, &path)?,
            // The last two are for FUSE mounts, of another user or of a server that has gone.
            Ok(_) | Err(Errno::NOENT | Errno::ACCESS | Errno::NOTCONN) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }
    Ok(())
}

fn show(old: &OwnedFd, kind: FileType, path: &Path) -> anyhow::Result<()> {
    match kind {
        FileType::Symlink => {
            // The kernel would follow one of root's where it refuses another user's.
            let about = rustix::fs::fstat(old)?;
            rustix::fs::symlink(rustix::fs::readlinkat(old, "", Vec::new())?, path)?;
            return Ok(std::os::unix::fs::lchown(path, Some(about.st_uid), Some(about.st_gid))?);
        }
        FileType::Directory => fs::create_dir(path)?,
        _ => drop(File::create_new(path)?),
    }
    match mount::mount_bind_recursive(format!("/proc/self/fd/{}", old.as_raw_fd()), path) {
        // Its owner has removed it meanwhile.
        Err(Errno::NOENT) => Ok(fs::remove_dir(path).or_else(|_| fs::remove_file(path))?),
        bound => bound.with_context(|| format!("cannot keep {} in view", path.display())),
    }
}
