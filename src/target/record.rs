//! What a process held on each GPU when cuwake checkpointed it, as `needs-NAMESPACE-PID-STARTTIME` in the runtime
//! directory. Without a record the checks use a safe upper bound, so one that cannot be read or written counts as absent.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Member;
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::os::process::{Process, pid_namespace};
use crate::os::runtime_dir::{self, user_id};

const MOST_BYTES: u64 = 1 << 20;

/// Fields may be added, and none may change.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// The status page's count before this checkpoint.
    pub checkpoints: u64,
    pub gpus: Vec<Share>,
    /// For a process whose checkpoints no shim counts: the start and end of its image. If it has none,
    /// those of every mapping that could be taken for one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mappings: Option<Vec<(u64, u64)>>,
    /// For a process without the shim: a restore has failed for good.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_lost: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub uuid: String,
    pub bytes: u64,
    /// What was free on that GPU beside it.
    pub free: u64,
    /// The N of `/dev/nvidiaN`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub minor: Option<u32>,
}

fn file_name(process: &Process) -> Option<String> {
    Some(format!("needs-{}-{}-{}", pid_namespace().ok()?, process.pid, process.started))
}

/// Root also looks where the process's own user would have left the record.
fn places(member: &Member, settings: &Settings) -> Vec<PathBuf> {
    let Some(name) = member.process.as_ref().and_then(file_name) else { return Vec::new() };
    let theirs = (member.user != user_id()).then(|| runtime_dir::default_for(member.user));
    [runtime_dir::path(settings)].into_iter().chain(theirs).map(|dir| dir.join(&name)).collect()
}

pub fn read(member: &Member, settings: &Settings) -> Option<Record> {
    let read = |path: &Path| {
        let file =
            File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
        // A third user could claim a size that is too small.
        let about = file.metadata().ok().filter(|about| about.is_file() && about.nlink() == 1)?;
        [0, user_id(), member.user].contains(&about.uid()).then_some(())?;
        let mut text = Vec::new();
        file.take(MOST_BYTES).read_to_end(&mut text).ok()?;
        serde_json::from_slice(&text).ok()
    };
    places(member, settings).iter().find_map(|path| read(path))
}

pub fn write(member: &Member, record: &Record, settings: &Settings) {
    let Some(name) = member.process.as_ref().and_then(file_name) else { return };
    let write = || -> anyhow::Result<()> {
        let dir = runtime_dir::prepare(settings)?;
        let mut file = tempfile::NamedTempFile::new_in(&dir)?;
        file.write_all(&serde_json::to_vec(record)?)?;
        file.persist(dir.join(name))?;
        Ok(())
    };
    if write().is_err() {
        remove(member, settings);
    }
}

pub fn remove(member: &Member, settings: &Settings) {
    places(member, settings).into_iter().for_each(|path| _ = fs::remove_file(path));
}

/// The driver goes on calling such a process checkpointed.
pub fn is_lost(member: &Member, settings: &Settings) -> bool {
    match member.page() {
        Some(page) => page.get(Field::Lost) != 0,
        None => read(member, settings).is_some_and(|record| record.is_lost),
    }
}

/// A shim notes this itself for a step that it takes.
pub fn mark_lost(member: &Member, settings: &Settings) {
    match member.page() {
        Some(page) => page.set(Field::Lost, 1),
        None => write(member, &Record { is_lost: true, ..Record::default() }, settings),
    }
}

/// Removes the records of processes that are known to have gone. Those of other pid namespaces are not ours to judge.
pub(super) fn sweep(entries: &[fs::DirEntry]) {
    let Ok(namespace) = pid_namespace() else { return };
    let is_left_over = |name: &str| {
        let (pid, started) = name.strip_prefix(&format!("needs-{namespace}-"))?.split_once('-')?;
        let process = Process::find(pid.parse().ok()?).ok()?;
        Some(process.is_none_or(|process| process.started.to_string() != started))
    };
    let left_over =
        entries.iter().filter(|entry| entry.file_name().to_str().and_then(is_left_over) == Some(true));
    // Another user's process may only be hidden from this one.
    let is_ours =
        |entry: &&fs::DirEntry| user_id() == 0 || entry.metadata().is_ok_and(|file| file.uid() == user_id());
    left_over.filter(is_ours).for_each(|entry| _ = fs::remove_file(entry.path()));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process may be checkpointed by one release and restored by the next.
    #[test]
    fn the_first_release_s_record_still_reads() {
        let text = r#"{"checkpoints":3,"gpus":[{"uuid":"GPU-1","bytes":7,"free":9}]}"#;
        let record: Record = serde_json::from_str(text).unwrap();
        assert_eq!((record.checkpoints, record.gpus[0].bytes, record.gpus[0].free), (3, 7, 9));
        assert_eq!(serde_json::to_string(&record).unwrap(), text);
    }
}
