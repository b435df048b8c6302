//! The shim travels in a snapshot, since a host with a later cuwake would lack it.
//!
//! Root does this at a path that the target's user chose and may still change, so it reads only the very file that is
//! mapped, and writes through no link of that user's.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::{files, identity};
use crate::ops::embedded::SHIM_FILE;
use crate::os::links;
use crate::os::process::Process;
use crate::store::Store;
use crate::store::manifest::{NeededFile, Snapshot};

/// Copies them among CRIU's files in `dir`.
pub fn include(tree: &[Process], needed: &mut [NeededFile], dir: &Path) -> anyhow::Result<()> {
    let mut mapped = BTreeSet::new();
    for process in tree {
        for (link, path) in links::all_in(&process.dir().join("map_files"))? {
            if path.ends_with(SHIM_FILE) {
                let about = links::unless_gone(&link, Path::metadata)?;
                mapped.extend(about.map(|about| (path, about.dev(), about.ino())));
            }
        }
    }
    let shims = needed.iter_mut().filter(|file| Path::new(&file.path).ends_with(SHIM_FILE));
    for (number, shim) in shims.enumerate() {
        let (mut file, about) = identity::open_plain(&shim.path).with_context(|| shim.path.clone())?;
        ensure!(
            mapped.contains(&(shim.path.clone().into(), about.dev(), about.ino())),
            "{} is not the file that the target has mapped; restart the target",
            shim.path
        );
        shim.owner = Some((about.uid(), about.gid()));
        let name = shim.saved_as.insert(format!("cuwake-shim-{number}"));
        io::copy(&mut file, &mut File::create(dir.join(name))?)?;
    }
    Ok(())
}

/// Puts them back where this host has none.
pub fn install_missing(snapshot: &Snapshot, store: &Store) -> anyhow::Result<()> {
    for needed in &snapshot.needed_files {
        let Some(saved) = snapshot.files.iter().find(|file| Some(&file.name) == needed.saved_as.as_ref())
        else {
            continue;
        };
        if fs::exists(&needed.path).with_context(|| format!("cannot read {}", needed.path))? {
            continue;
        }
        let unpacked = files::scratch_dir(saved.content.length)?;
        files::write(unpacked.path(), [(saved, files::whole(saved))], store)?;
        install(&unpacked.path().join(&saved.name), needed.path.as_ref(), needed.owner)
            .with_context(|| format!("cannot write {}", needed.path))?;
    }
    Ok(())
}

fn install(source: &Path, path: &Path, owner: Option<(u32, u32)>) -> anyhow::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).context("it has no directory")?;
    let dir = make_dirs(parent, owner)?;
    let through_dir = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string());
    let mut draft = tempfile::NamedTempFile::new_in(&through_dir)?;
    io::copy(&mut File::open(source)?, &mut draft)?;
    draft.as_file().set_permissions(PermissionsExt::from_mode(0o755))?;
    fchown(draft.as_file(), owner.map(|(user, _)| user), owner.map(|(_, group)| group))?;
    draft.persist(through_dir.join(name))?;
    Ok(())
}

/// Opens `path`, and gives `owner` each directory that it has to make on the way.
fn make_dirs(path: &Path, owner: Option<(u32, u32)>) -> anyhow::Result<OwnedFd> {
    const AS_DIR: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
    let mut dir = rustix::fs::open("/", AS_DIR, Mode::empty())?;
    for name in path.iter().skip(1) {
        let is_new = match rustix::fs::mkdirat(&dir, name, 0o755.into()) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        let above = rustix::fs::fstat(&dir)?;
        // Only here can no one else have put a link, or swap one for a directory.
        let is_roots = above.st_uid == 0 && above.st_mode & 0o022 == 0;
        let entry = rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        ensure!(
            is_roots || rustix::fs::FileType::from_raw_mode(entry.st_mode).is_dir(),
            "{} is a link or a file that another user may have put there; put a directory in its place",
            name.display()
        );
        let flags = if is_roots { AS_DIR } else { AS_DIR | OFlags::NOFOLLOW };
        dir = rustix::fs::openat(&dir, name, flags, Mode::empty())?;
        if let Some((user, group)) = owner.filter(|_| is_new) {
            fchown(&dir, Some(user), Some(group))?;
        }
    }
    Ok(dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shim_goes_back_to_its_owner_and_through_no_link_of_a_user_s() {
        let top = tempfile::tempdir().unwrap();
        let [source, home, system] = ["source", "home", "system"].map(|name| top.path().join(name));
        fs::write(&source, "shim").unwrap();
        [&home, &system].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        // Only root can give a file away.
        let _ = std::os::unix::fs::chown(&home, Some(54321), Some(54321));
        let owner = |path: &Path| path.metadata().map(|about| (about.uid(), about.gid())).ok();

        let shim = home.join("new/folder").join(SHIM_FILE);
        install(&source, &shim, owner(&home)).unwrap();
        assert_eq!(fs::read(&shim).unwrap(), b"shim");
        assert!(shim.ancestors().take(3).all(|made| owner(made) == owner(&home)));

        std::os::unix::fs::symlink(&system, home.join("link")).unwrap();
        let error = install(&source, &home.join("link/folder").join(SHIM_FILE), owner(&home)).unwrap_err();
        assert!(error.to_string().contains("link is a link"), "{error}");
        assert_eq!(fs::read_dir(system).unwrap().count(), 0);
    }

    #[test]
    fn a_file_that_only_has_the_shim_s_name_is_not_saved() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(SHIM_FILE).to_str().unwrap().to_owned();
        fs::write(&path, "someone's secret").unwrap();
        let mut needed = [NeededFile {
            path,
            bytes: 0,
            modified: 0,
            changed: None,
            hash: String::new(),
            saved_as: None,
            owner: None,
        }];
        let this = Process::find(std::process::id() as i32).unwrap().unwrap();
        assert!(include(&[this], &mut needed, dir.path()).is_err());
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
}
