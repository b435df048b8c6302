//! Tells whether a file still has the bytes that it had at a save.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use anyhow::Context;

use crate::store::in_parallel;
use crate::store::manifest::NeededFile;

const NANOSECONDS: i64 = 1_000_000_000;

fn modified(about: &Metadata) -> i64 {
    about.mtime().saturating_mul(NANOSECONDS).saturating_add(about.mtime_nsec())
}

pub fn changed(about: &Metadata) -> i64 {
    about.ctime().saturating_mul(NANOSECONDS).saturating_add(about.ctime_nsec())
}

/// The path's owner may have put a pipe or a link to a device there.
pub fn open_plain(path: &str) -> io::Result<(File, Metadata)> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    match place.metadata()? {
        about if about.is_file() => Ok((File::open(format!("/proc/self/fd/{}", place.as_raw_fd()))?, about)),
        _ => Err(io::Error::other("it is not a plain file")),
    }
}

fn hash_of(file: File, bytes: u64) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(file.take(bytes))?.finalize().to_hex().to_string())
}

pub fn of_each(paths: impl IntoIterator<Item = String>) -> anyhow::Result<Vec<NeededFile>> {
    let identify = |(): &mut (), path: &String| {
        let read = open_plain(path).and_then(|(file, about)| Ok((hash_of(file, about.len())?, about)));
        let (hash, about) = read.with_context(|| format!("cannot read {path}"))?;
        let (modified, changed) = (modified(&about), Some(changed(&about)));
        Ok(NeededFile {
            path: path.clone(),
            bytes: about.len(),
            modified,
            changed,
            hash,
            saved_as: None,
            owner: None,
        })
    };
    in_parallel(&Vec::from_iter(paths), || Ok(()), identify)
}

fn is_same(needed: &NeededFile, may_grow: bool) -> io::Result<bool> {
    let (file, about) = open_plain(&needed.path)?;
    let is_untouched =
        modified(&about) == needed.modified && needed.changed.is_none_or(|time| time == changed(&about));
    let has_length = about.len() == needed.bytes || (may_grow && about.len() > needed.bytes);
    Ok(has_length && (is_untouched || hash_of(file, needed.bytes)? == needed.hash))
}

/// A line for each of `files` that is not as it was.
pub fn differences(files: &[NeededFile], may_grow: bool) -> anyhow::Result<Vec<String>> {
    let compare = |(): &mut (), needed: &NeededFile| {
        Ok(match is_same(needed, may_grow) {
            Ok(is_same) => (!is_same).then(|| format!("{} has changed", needed.path)),
            Err(error) => Some(format!("{}: {error}", needed.path)),
        })
    };
    Ok(in_parallel(files, || Ok(()), compare)?.into_iter().flatten().collect())
}

/// The first few, each on a line of its own.
pub fn listed(mut differences: Vec<String>) -> String {
    let more = differences.split_off(differences.len().min(8)).len();
    differences.extend((more > 0).then(|| format!("and {more} more")));
    differences.iter().map(|line| format!("\n  {}", line.replace(char::is_control, "?"))).collect()
}
