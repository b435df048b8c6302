//! What a checkpointed process will need on each GPU. Only NVML knows, and only until the checkpoint, so it is
//! written down in the runtime directory as `needs-NAMESPACE-PID-STARTTIME`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Checks;
use super::footprint::Footprint;
use crate::cli::gpus;
use crate::cli::target::{Member, Process, pid_namespace};
use crate::common::cuda::{GpuPair, Uuid, mapped};
use crate::common::page::Field;
use crate::common::runtime_dir;
use crate::common::settings::Settings;
use crate::common::units::MIB;

/// Asked for on each GPU on top of the images, since a restore that falls short is never forgiven.
pub(super) const MARGIN: u64 = 64 * MIB;

/// Fields may be added, and none may change.
#[derive(Serialize, Deserialize)]
pub struct Record {
    /// The status page's count before this checkpoint.
    checkpoints: u64,
    gpus: Vec<Share>,
}

#[derive(Serialize, Deserialize)]
struct Share {
    uuid: String,
    bytes: u64,
    /// What was free on that GPU beside it.
    free: u64,
}

/// Bytes needed on one GPU, or across several in unknown shares.
pub(super) struct Need {
    pub gpus: Vec<Uuid>,
    pub bytes: u64,
    pub margin: u64,
}

fn file_name(process: &Process) -> String {
    format!("needs-{}-{}-{}", pid_namespace(), process.pid, process.started)
}

fn path(process: &Process, settings: &Settings) -> PathBuf {
    runtime_dir::path(settings).join(file_name(process))
}

/// Removes the records of processes that are gone. Those of other pid namespaces are not ours to judge.
pub fn sweep(settings: &Settings) {
    let prefix = format!("needs-{}-", pid_namespace());
    for entry in fs::read_dir(runtime_dir::path(settings)).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some((pid, _)) = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.split_once('-'))
        else {
            continue;
        };
        if pid
            .parse()
            .ok()
            .and_then(Process::find)
            .is_none_or(|process| path(&process, settings) != entry.path())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

impl Checks<'_> {
    /// For a member that is locked and about to be checkpointed.
    pub fn record_needs(&self, member: &Member) {
        let earlier = self.record_of(member);
        self.remove_record(member);
        // NVML does not show what the direct engine has yet to bring back.
        if member.field(Field::DirectAway) > 0 {
            let checkpoints = member.field(Field::Checkpoints);
            return earlier.map_or((), |record| self.write(member, &Record { checkpoints, ..record }));
        }
        let Footprint::Exact(shares) = self.footprint(member) else { return };
        if shares.is_empty() && member.page().is_some() {
            return;
        }
        let free = |uuid| {
            gpus::find(self.gpus, uuid).and_then(|gpu| gpu.memory()).map_or(u64::MAX, |memory| memory.free)
        };
        let gpus = shares
            .into_iter()
            .map(|(uuid, bytes)| Share { uuid: uuid.to_string(), bytes, free: free(uuid) })
            .collect();
        self.write(member, &Record { checkpoints: member.field(Field::Checkpoints), gpus });
    }

    /// The driver has restored the member along `device_map`, but the direct engine's memory is still away.
    pub fn carry_needs_over(&self, member: &Member, mut record: Record, device_map: &[GpuPair]) {
        record.checkpoints = member.field(Field::Checkpoints).saturating_sub(1);
        for share in &mut record.gpus {
            share.uuid =
                share.uuid.parse().map_or(String::new(), |uuid| mapped(uuid, device_map).to_string());
        }
        self.write(member, &record);
    }

    fn write(&self, member: &Member, record: &Record) {
        let Some(process) = &member.process else { return };
        let write = || -> anyhow::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(runtime_dir::prepare(self.settings)?)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            file.persist(path(process, self.settings))?;
            Ok(())
        };
        if let Err(error) = write()
            && !member.is_staged()
        {
            self.cannot_check(format!("free GPU memory when {member} is restored: {error}"));
        }
    }

    /// For a member that the driver has on the GPU.
    pub fn forget_needs(&self, member: &Member) {
        if member.field(Field::DirectAway) == 0 {
            self.remove_record(member);
        }
    }

    fn remove_record(&self, member: &Member) {
        self.places(member).for_each(|path| _ = fs::remove_file(path));
    }

    /// Root also looks where the process's own user would have left the record.
    fn places(&self, member: &Member) -> impl Iterator<Item = PathBuf> {
        let places = member.process.iter().flat_map(|process| {
            let theirs =
                process.user().filter(|user| *user != runtime_dir::user_id()).map(runtime_dir::default_for);
            [Some(path(process, self.settings)), theirs.map(|dir| dir.join(file_name(process)))]
        });
        places.flatten()
    }

    /// `None` if the member's size is unknown.
    pub(super) fn needs(&self, member: &Member) -> Option<Vec<Need>> {
        let image = if member.is_staged() {
            member.field(Field::ImageBytes) + member.field(Field::DirectAway)
        } else {
            0
        };
        if let Some(mut needs) = self.recorded_needs(member) {
            // The shim's own count is exact, where NVML may have shown another container's pid.
            if let ([need], 1..) = (&mut needs[..], image) {
                need.bytes = image;
            }
            return Some(needs);
        }
        if !member.may_have_context() {
            return Some(Vec::new());
        }
        let mut gpus = member.page().filter(|_| image > 0)?.gpus();
        match gpus.len() {
            // The shim did not see the context made, but a host's only GPU can stand in.
            0 => gpus.push(Uuid::default()),
            1 => {}
            _ => self.cannot_check(format!("free memory on each GPU of {member}; only their total is known")),
        }
        Some(vec![Need { gpus, bytes: image, margin: MARGIN }])
    }

    /// `None` too if the shim has seen another tool take the process through a cycle since.
    pub fn record_of(&self, member: &Member) -> Option<Record> {
        let record: Record =
            self.places(member).find_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok())?;
        member
            .field(Field::Checkpoints)
            .checked_sub(record.checkpoints)
            .filter(|since| *since <= 1)
            .map(|_| record)
    }

    fn recorded_needs(&self, member: &Member) -> Option<Vec<Need>> {
        let record = self.record_of(member)?;
        // A process that all but filled its GPU must be let back into the same space.
        let need = |share: &Share| {
            let margin = share.free.saturating_sub(2 * MIB).min(MARGIN);
            Some(Need { gpus: vec![share.uuid.parse().ok()?], bytes: share.bytes, margin })
        };
        record.gpus.iter().map(need).collect()
    }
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
