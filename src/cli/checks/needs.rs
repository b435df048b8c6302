//! What a checkpointed process will need on each GPU. Only NVML knows, and only until the checkpoint, so it is
//! written down in the runtime directory as `needs-NAMESPACE-PID-STARTTIME`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Checks;
use super::footprint::{Footprint, pid_namespace};
use crate::cli::gpus;
use crate::cli::target::{Member, Process};
use crate::common::cuda::Uuid;
use crate::common::page::Field;
use crate::common::runtime_dir;
use crate::common::settings::Settings;
use crate::common::units::MIB;

/// Asked for on top of what the process held, since a restore that falls short is never forgiven.
pub(super) const MARGIN: u64 = 64 * MIB;

/// Fields may be added, and none may change.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The status page's count before this checkpoint.
    checkpoints: u64,
    gpus: Vec<Share>,
}

#[derive(Serialize, Deserialize)]
struct Share {
    uuid: String,
    bytes: u64,
}

fn path(process: &Process, settings: &Settings) -> PathBuf {
    runtime_dir::path(settings).join(format!("needs-{}-{}-{}", pid_namespace(), process.pid, process.started))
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
        self.forget_needs(member);
        let (Some(process), Footprint::Exact(shares)) = (&member.process, self.footprint(member)) else {
            return;
        };
        if shares.is_empty() && member.page().is_some() {
            return;
        }
        // A process that filled its GPU must be let back onto the same free space.
        let margin = |uuid| {
            gpus::find(&self.gpus, uuid)
                .and_then(|gpu| gpu.memory())
                .map_or(MARGIN, |memory| memory.free.min(MARGIN))
        };
        let gpus = shares
            .into_iter()
            .map(|(uuid, bytes)| Share { uuid: uuid.to_string(), bytes: bytes + margin(uuid) })
            .collect();
        let record = Record { checkpoints: member.field(Field::Checkpoints), gpus };
        let write = || -> anyhow::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(runtime_dir::prepare(self.settings)?)?;
            file.write_all(&serde_json::to_vec(&record)?)?;
            file.persist(path(process, self.settings))?;
            Ok(())
        };
        if let (Err(error), "driver") = (write(), member.path()) {
            self.cannot_check(format!("free GPU memory when {member} is restored: {error}"));
        }
    }

    pub fn forget_needs(&self, member: &Member) {
        if let Some(process) = &member.process {
            let _ = fs::remove_file(path(process, self.settings));
        }
    }

    /// `None` too if another tool has taken the process through a cycle since.
    pub(super) fn recorded_needs(&self, member: &Member) -> Option<Vec<(Uuid, u64)>> {
        let record: Record =
            serde_json::from_slice(&fs::read(path(member.process.as_ref()?, self.settings)).ok()?).ok()?;
        let is_current =
            matches!(member.field(Field::Checkpoints).checked_sub(record.checkpoints), Some(0 | 1));
        record
            .gpus
            .iter()
            .map(|share| Some((share.uuid.parse().ok().filter(|_| is_current)?, share.bytes)))
            .collect()
    }
}
