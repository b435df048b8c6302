//! Refuses a checkpoint whose images would not fit in host memory, or under a cgroup's limit.

use std::collections::{BTreeMap, BTreeSet};

use super::Checks;
use super::footprint::Footprint;
use crate::cli::failure::refused;
use crate::cli::target::Member;
use crate::common::host_memory::{self, free_hugetlb};
use crate::common::page::Field;
use crate::common::units::{Bytes, MIB};

/// An image is about 10 MiB more than NVML counts for the process.
const UNCOUNTED: u64 = 16 * MIB;

impl Checks<'_> {
    pub(super) fn host_has_room(&self, members: &[&Member], going_direct: &[&Member]) -> anyhow::Result<()> {
        let mut hugetlb = free_hugetlb();
        let mut counted_whole = BTreeSet::new();
        // For each limit: the room under it, and what the processes under it need.
        let mut limits = BTreeMap::new();
        for member in members {
            let on_gpu: u64 = match self.footprint(member) {
                Footprint::Exact(shares) => shares.iter().map(|(_, bytes)| bytes + UNCOUNTED).sum(),
                Footprint::AtMost(shares) => {
                    shares.iter().filter(|(gpu, _)| counted_whole.insert(*gpu)).map(|(_, bytes)| bytes).sum()
                }
                Footprint::Unknown => {
                    self.cannot_check(format!("host memory for {member}, since {}", self.blind_spot()));
                    continue;
                }
            };
            let staged = member.is_staged();
            let pool = member.field(Field::PoolBytes).saturating_sub(member.field(Field::ShelfBytes));
            let (direct, for_direct) = if member.field(Field::DirectHeld) != 0 {
                (member.field(Field::DirectBytes), member.field(Field::DirectNeeds))
            } else if going_direct.iter().any(|other| std::ptr::eq(*other, *member)) {
                (member.field(Field::DirectBytes), 0)
            } else {
                (0, 0)
            };
            let needed = on_gpu.saturating_sub(direct + if staged { pool } else { 0 }) + for_direct;
            if staged && member.field(Field::TakesHugetlb) != 0 && needed <= hugetlb {
                hugetlb -= needed;
                continue;
            }
            if member.process.is_none() {
                self.cannot_check(format!("the cgroup's memory limit for {member}"));
            }
            let proc_dir = member.process.as_ref().map(|process| process.dir());
            for bound in proc_dir
                .map_or_else(|| host_memory::on_host().into_iter().collect(), |dir| host_memory::bounds(&dir))
            {
                limits.entry(bound.limit).or_insert((bound.bytes, 0)).1 += needed;
            }
        }
        let Some((limit, (room, needed))) = limits.into_iter().find(|(_, (room, needed))| needed > room)
        else {
            return Ok(());
        };
        let (place, fix) = match limit {
            Some(file) => (format!("under the cgroup's limit ({})", file.display()), "Raise the limit"),
            None => ("on this host".to_owned(), "Free some memory"),
        };
        Err(refused(format!(
            "the checkpoint may need {} more of host memory, and {} is free {place}.\n  \
             {fix}. With the shim, zeros take no memory: if enough of the GPU's bytes are zeros, \
             use --force=host-memory.",
            Bytes(needed),
            Bytes(room)
        )))
    }
}
