//! CRIU's directory of images, to and from a store.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::Context;
use tempfile::TempDir;

use crate::os::process::pid_namespace;
use crate::os::runtime_dir::user_id;
use crate::store::manifest::{self, Content};
use crate::store::{Buffer, CHUNK, Save, Scratch, Store, in_parallel, liveness};

/// A private directory for about this many bytes: in `TMPDIR` if that is set, else in memory if there is room.
pub fn scratch_dir(bytes: u64) -> anyhow::Result<TempDir> {
    let has_room = |dir: &PathBuf| {
        rustix::fs::statvfs(dir).is_ok_and(|system| system.f_bavail * system.f_frsize > 2 * bytes)
    };
    let in_memory =
        Some("/dev/shm".into()).filter(|dir| std::env::var_os("TMPDIR").is_none() && has_room(dir));
    let parent = std::path::absolute(in_memory.unwrap_or_else(std::env::temp_dir))?;
    let prefix = format!("cuwake-criu-{}-", pid_namespace()?);
    // What a command that was killed has left.
    for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner =
            name.to_str().and_then(|name| name.strip_prefix(&prefix)?.split_once('-')?.0.parse().ok());
        if owner.is_some_and(liveness::is_pid_free)
            && entry.metadata().is_ok_and(|about| about.uid() == user_id())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    let mut builder = tempfile::Builder::new();
    let made = builder
        .prefix(&format!("{prefix}{}-", std::process::id()))
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(&parent);
    made.with_context(|| format!("cannot make a directory for CRIU in {}; set TMPDIR", parent.display()))
}

pub fn save(dir: &TempDir, save: &Save) -> anyhow::Result<Vec<manifest::File>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let content = Content { length: entry.metadata()?.len(), chunks: Vec::new() };
        files.push(manifest::File { name: entry.file_name().to_string_lossy().into_owned(), content });
    }
    let pieces = files.iter().enumerate().flat_map(|(number, file)| {
        (0..)
            .step_by(CHUNK)
            .zip(Content::lengths(file.content.length))
            .map(move |(offset, length)| (number, offset, length))
    });
    let pieces: Vec<_> = pieces.collect();
    let start = || Ok((Buffer::new(CHUNK)?, Scratch::new()?));
    let hashes = in_parallel(&pieces, start, |(buffer, scratch), (number, offset, length)| {
        File::open(dir.path().join(&files[*number].name))?.read_exact_at(buffer.resized(*length), *offset)?;
        save.add(buffer, scratch)
    })?;
    pieces.iter().zip(hashes).for_each(|((number, ..), hash)| files[*number].content.chunks.push(hash));
    Ok(files)
}

pub fn unpack(files: &[manifest::File], store: &Store) -> anyhow::Result<TempDir> {
    let dir = scratch_dir(files.iter().map(|file| file.content.data_bytes()).sum())?;
    let no_room =
        || format!("cannot write to {}; set TMPDIR to a directory with more room", dir.path().display());
    let mut pieces = Vec::new();
    for manifest::File { name, content } in files {
        File::create_new(dir.path().join(name))
            .and_then(|file| file.set_len(content.length))
            .with_context(no_room)?;
        pieces.extend(
            (0..)
                .step_by(CHUNK)
                .zip(content.pieces())
                .filter_map(|(offset, (hash, length))| Some((name, offset, hash?, length))),
        );
    }
    // Writers to one file block each other, so each thread gets to work on another.
    pieces.sort_by_key(|(_, offset, ..)| *offset);
    in_parallel(
        &pieces,
        || Ok(Scratch::new()?),
        |scratch, (name, offset, hash, length)| {
            store.read(*hash, *length, scratch)?;
            File::options()
                .write(true)
                .open(dir.path().join(name))
                .and_then(|file| file.write_all_at(&scratch.plain, *offset))
                .with_context(no_room)
        },
    )?;
    Ok(dir)
}
