//! Refuses a checkpoint whose images would not fit in host memory, or under a cgroup's limit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::Checks;
use crate::abi::page::Field;
use crate::abi::units::{Bytes, MIB};
use crate::os::failure::refused;
use crate::os::host_memory::Headroom;
use crate::target::Member;

/// An image is about 10 MiB more than NVML counts for the process.
const UNCOUNTED: u64 = 16 * MIB;

/// What a stream to a store needs at least.
const SMALLEST_WINDOW: u64 = 8 * MIB;

/// For each limit: the room under it, and what the processes under it need.
#[derive(Default)]
struct Budget(BTreeMap<Option<PathBuf>, (u64, u64)>);

impl Budget {
    fn add(&mut self, bounds: &[Headroom], bytes: u64) {
        for bound in bounds {
            let (_, needed) = self.0.entry(bound.limit.clone()).or_insert((bound.bytes, 0));
            *needed = needed.saturating_add(bytes);
        }
    }

    fn has_room(&self, bounds: &[Headroom], bytes: u64) -> bool {
        let taken = |bound: &Headroom| self.0.get(&bound.limit).map_or(0, |(_, needed)| *needed);
        bounds.iter().all(|bound| bytes <= bound.bytes.saturating_sub(taken(bound)))
    }

    fn overdrawn(self) -> Option<(Option<PathBuf>, (u64, u64))> {
        self.0.into_iter().find(|(_, (required, needed))| needed > required)
    }
}

impl Checks<'_> {
    /// True if the last check has refused for lack of host memory, some of which the direct engine wanted.
    pub fn could_stream(&self) -> bool {
        self.could_stream.take()
    }

    /// From here on the direct engine's memory counts as going to a store.
    pub fn count_on_streaming(&self) {
        self.streams.set(true);
    }

    pub(super) fn host_has_room(&self, members: &[&Member], going_direct: &[&Member]) -> anyhow::Result<()> {
        let mut overdrawn = self.budget(members, going_direct, false)?.overdrawn();
        if overdrawn.is_some() && self.opened()?.all().iter().any(|gpu| !gpu.has_nvml()) {
            overdrawn = self.budget(members, going_direct, true)?.overdrawn();
        }
        let Some((limit, (required, needed))) = overdrawn else { return Ok(()) };
        let needs_some =
            |member: &&Member| member.field(Field::DirectHeld) != 0 && member.field(Field::DirectNeeds) > 0;
        self.could_stream.set(!self.streams.get() && members.iter().any(needs_some));
        let or_store =
            if self.could_stream.get() { ", or name a store with --to or CUWAKE_STORE" } else { "" };
        let (place, fix) = match limit {
            Some(file) => (format!("under the cgroup's limit ({})", file.display()), "Raise the limit"),
            None => ("on this host".to_owned(), "Free some memory"),
        };
        Err(refused(format!(
            "the checkpoint may need {} more of host memory, and {} is free {place}.\n  \
             {fix}{or_store}. With the shim, zeros take no memory: if enough of the GPU's bytes are zeros, \
             use --force=host-memory.",
            Bytes(needed),
            Bytes(required)
        )))
    }

    fn budget(
        &self,
        members: &[&Member],
        going_direct: &[&Member],
        at_any_cost: bool,
    ) -> anyhow::Result<Budget> {
        let (mut ordinary, mut hugetlb) = (Budget::default(), Budget::default());
        let mut counted_whole = BTreeSet::new();
        for member in members {
            let mut on_gpu = if self.relies_on_shim(member)? { member.field(Field::GpuBytes) } else { 0 };
            for (gpu, bytes) in self.footprint(member)?.shares {
                on_gpu += match bytes {
                    Some(bytes) => bytes + UNCOUNTED,
                    None if counted_whole.insert(gpu.uuid) => gpu.used_at_most(at_any_cost)?,
                    None => 0,
                };
            }
            let staged = member.is_staged();
            let pool = member.field(Field::PoolBytes).saturating_sub(member.field(Field::BlockCacheBytes));
            let (direct, for_direct) = if member.field(Field::DirectHeld) != 0 {
                let most = if self.streams.get() { SMALLEST_WINDOW } else { u64::MAX };
                (member.direct_bytes_on_gpu(), member.field(Field::DirectNeeds).min(most))
            } else if going_direct.iter().any(|other| std::ptr::eq(*other, *member)) {
                (member.direct_bytes_on_gpu(), 0)
            } else {
                (0, 0)
            };
            let needed = on_gpu
                .saturating_sub(direct)
                .saturating_sub(if staged { pool } else { 0 })
                .saturating_add(for_direct);
            if needed == 0 {
                continue;
            }
            let limits = member.memory_limits()?;
            if !limits.sees_cgroups {
                self.note_unchecked("a cgroup's memory limit, since the cgroup is out of sight".to_owned());
            }
            if staged && member.field(Field::TakesHugetlb) != 0 && hugetlb.has_room(&limits.hugetlb, needed) {
                hugetlb.add(&limits.hugetlb, needed);
            } else {
                ordinary.add(&limits.ordinary, needed);
            }
        }
        Ok(ordinary)
    }
}
