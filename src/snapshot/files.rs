//! CRIU's directory of images, to and from a store.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::TempDir;

use crate::os::process::pid_namespace;
use crate::os::runtime_dir::user_id;
use crate::store::manifest::{self, Content};
use crate::store::{Buffer, CHUNK, Hash, Save, Scratch, Store, in_parallel, liveness};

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

/// Bytes of a stored file, and where the first of them goes.
#[derive(Clone)]
pub struct Run {
    pub from: Range<u64>,
    pub to: u64,
}

/// A chunk, with the runs of it that are wanted.
pub struct Piece {
    pub hash: Hash,
    pub length: usize,
    runs: Vec<Run>,
}

impl Piece {
    /// Each with where it goes.
    pub fn parts_of<'a>(&self, chunk: &'a [u8]) -> impl Iterator<Item = (u64, &'a [u8])> {
        self.runs.iter().map(|Run { from, to }| (*to, &chunk[from.start as usize..from.end as usize]))
    }
}

pub fn whole(file: &manifest::File) -> Vec<Run> {
    vec![Run { from: 0..file.content.length, to: 0 }]
}

/// Cuts `runs`, which are in order and within `content`, at the ends of its chunks. Chunks of zeros are left out.
pub fn pieces(content: &Content, runs: &[Run]) -> Vec<Piece> {
    let piece = |(start, (hash, length)): (u64, (Option<Hash>, usize))| {
        let end = start + length as u64;
        let inside = runs[runs.partition_point(|run| run.from.end <= start)..]
            .iter()
            .take_while(|run| run.from.start < end);
        let cut = |Run { from, to }: &Run| {
            let first = from.start.max(start);
            Run { from: first - start..from.end.min(end) - start, to: to + (first - from.start) }
        };
        Some(Piece { hash: hash?, length, runs: inside.map(cut).collect() })
            .filter(|piece| !piece.runs.is_empty())
    };
    (0..).step_by(CHUNK).zip(content.pieces()).filter_map(piece).collect()
}

/// Makes each file in `dir`, from those runs of it.
pub fn write<'a>(
    dir: &Path,
    files: impl IntoIterator<Item = (&'a manifest::File, Vec<Run>)>,
    store: &Store,
) -> anyhow::Result<()> {
    let no_room = || format!("cannot write to {}; set TMPDIR to a directory with more room", dir.display());
    let mut all = Vec::new();
    for (manifest::File { name, content }, runs) in files {
        let length = runs.last().map_or(0, |run| run.to + (run.from.end - run.from.start));
        File::create_new(dir.join(name)).and_then(|file| file.set_len(length)).with_context(no_room)?;
        all.extend(
            pieces(content, &runs).into_iter().enumerate().map(|(number, piece)| (number, name, piece)),
        );
    }
    // Writers to one file block each other, so each thread gets to work on another.
    all.sort_by_key(|(number, ..)| *number);
    store.read_in_parallel(&all, |scratch, (_, name, piece)| {
        store.read(piece.hash, piece.length, scratch)?;
        let file = File::options().write(true).open(dir.join(name))?;
        piece
            .parts_of(&scratch.plain)
            .try_for_each(|(at, bytes)| file.write_all_at(bytes, at))
            .with_context(no_room)
    })
}
