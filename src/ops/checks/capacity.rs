//! Refuses a restore onto a GPU that is too full, which would lose the process for good.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::device_map::has_followed;
use super::requirement::{GpuRequirement, MARGIN};
use super::{Checks, or_refuse};
use crate::abi::cuda::{GpuPair, State, Uuid, mapped};
use crate::abi::page::{Field, Note};
use crate::abi::units::{Bytes, GIB};
use crate::gpu::{Gpu, NEXT_TO_NOTHING};
use crate::os::process::Process;
use crate::os::{helper_socket, runtime_dir};
use crate::target::{Member, registry};

/// A program may allocate more once it runs again, so a target that makes way leaves it this part of the GPU too.
const HEADROOM_DIVISOR: u64 = 20;
/// Its context takes 262 MiB on an H200.
const HELPER_AT_MOST: u64 = GIB / 2;

/// What a restore needs, on the GPUs that it goes to.
#[derive(Default)]
pub struct Requirements(Vec<GpuRequirement>);

impl Requirements {
    pub fn gpus(&self) -> BTreeSet<Uuid> {
        self.0.iter().flat_map(|requirement| &requirement.gpus).copied().collect()
    }
}

pub struct Shortage {
    place: String,
    needed: u64,
    /// `None` without NVML.
    free: Option<u64>,
    holders: Vec<(i32, u64)>,
    /// It is so small that the helper's context may be all that is in the way.
    may_be_helper_s: bool,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place, needed, .. } = self;
        let Some(free) = self.free else {
            return write!(f, "{place} is short of the {} that the restore needs", Bytes(*needed));
        };
        let (lacking, needed, free) = (Bytes(needed - free), Bytes(*needed), Bytes(free));
        write!(f, "{place} is {lacking} short: the restore needs {needed} and {free} is free")?;
        for (index, (pid, bytes)) in self.holders.iter().take(5).enumerate() {
            let process = Process::find(*pid).ok().flatten();
            let command = process.map_or(String::new(), |process| format!(" ({})", process.command));
            write!(f, "{} pid {pid}{command} holds {}", if index == 0 { ";" } else { "," }, Bytes(*bytes))?;
        }
        Ok(())
    }
}

/// Memory that looks free, but that a direct engine may take back at any moment and without the GPU's lock.
struct Returning {
    gpus: Vec<Uuid>,
    pid: i32,
    bytes: u64,
}

fn total(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

impl Checks<'_> {
    /// What these checkpointed members need, on the GPUs that `device_map` sends them to.
    pub fn requirements_of(
        &self,
        members: &[&Member],
        device_map: &[GpuPair],
    ) -> anyhow::Result<Requirements> {
        or_refuse("free GPU memory", "--force", || {
            let is_guarded = |member: &&Member| {
                member.field(Field::GuardedBytes) > 0 || !member.may_have_context() || member.keeps_context()
            };
            if !members.is_empty() && members.iter().all(is_guarded) && self.opened()?.are_absent() {
                self.note_unchecked(
                    "free GPU memory, since this command sees no GPU; the restore would wait for it"
                        .to_owned(),
                );
                return Ok(Requirements::default());
            }
            let requirements =
                members.iter().map(|member| self.requirements(member)).collect::<anyhow::Result<Vec<_>>>()?;
            if !self.are_skipped() && !members.is_empty() && !device_map.is_empty() {
                let moving =
                    requirements.iter().filter(|requirements| !has_followed(requirements, device_map));
                // Several upper bounds list the GPUs that it may be on.
                let known = moving.filter(|requirements| {
                    requirements.len() == 1
                        || requirements.iter().all(|requirement| !requirement.is_upper_bound)
                });
                self.check_device_map(
                    device_map,
                    &known.flatten().flat_map(|requirement| requirement.gpus.clone()).collect(),
                )?;
            }
            let mut required = Requirements::default();
            for (member, requirements) in members.iter().zip(requirements) {
                let whole_map = self.device_map_for(member, device_map)?;
                for requirement in requirements {
                    let destination = |uuid: &Uuid| Ok(self.gpus()?.find(mapped(*uuid, &whole_map))?.uuid);
                    required.0.push(GpuRequirement {
                        gpus: requirement.gpus.iter().map(destination).collect::<anyhow::Result<_>>()?,
                        ..requirement
                    });
                }
            }
            Ok(required)
        })
    }

    /// What `required` lacks just now, if `leaving` were off the GPU.
    pub fn shortage(&self, required: &Requirements, leaving: &[&Member]) -> anyhow::Result<Option<Shortage>> {
        if required.0.is_empty() {
            return Ok(None);
        }
        or_refuse("free GPU memory", "--force", || {
            let returning = self.returning_besides(leaving)?;
            let places: BTreeSet<_> = required.0.iter().map(|requirement| &requirement.gpus).collect();
            let shortage_on =
                |uuids: &Vec<Uuid>| match self.shortage_on(uuids, required, leaving, &returning)? {
                    Some(shortage) if shortage.may_be_helper_s && self.sends_helpers_away(uuids) => {
                        self.shortage_on(uuids, required, leaving, &returning)
                    }
                    shortage => Ok(shortage),
                };
            places.into_iter().find_map(|uuids| shortage_on(uuids).transpose()).transpose()
        })
    }

    /// Returns true if any has left.
    fn sends_helpers_away(&self, gpus: &[Uuid]) -> bool {
        let dir = runtime_dir::path(self.settings);
        gpus.iter().filter(|gpu| helper_socket::ask_to_leave(&dir, **gpu)).count() > 0
    }

    fn shortage_on(
        &self,
        uuids: &[Uuid],
        required: &Requirements,
        leaving: &[&Member],
        returning: &[Returning],
    ) -> anyhow::Result<Option<Shortage>> {
        let gpus: Vec<&Gpu> = self.gpus()?.all().iter().filter(|gpu| uuids.contains(&gpu.uuid)).collect();
        let place = gpus.iter().map(ToString::to_string).collect::<Vec<_>>().join(" + ");
        let within = || {
            required.0.iter().filter(|requirement| requirement.gpus.iter().all(|uuid| uuids.contains(uuid)))
        };
        let needed = total(
            within()
                .map(|requirement| requirement.bytes)
                .chain(within().map(|requirement| requirement.margin).min()),
        );
        let returning = returning.iter().filter(|claim| claim.gpus.iter().any(|gpu| uuids.contains(gpu)));
        let claimed = total(returning.clone().map(|claim| claim.bytes));
        let mut freed =
            total(self.freed_by_restore.iter().filter(|(gpu, _)| uuids.contains(gpu)).map(|it| it.1));
        for member in leaving {
            for (gpu, bytes) in
                self.footprint(member)?.shares.into_iter().filter(|(gpu, _)| uuids.contains(&gpu.uuid))
            {
                freed += bytes.map_or_else(|| gpu.used_at_most(false), Ok)?;
            }
        }
        if gpus.iter().any(|gpu| !gpu.has_nvml()) {
            // What `leaving` frees is known only once it has left, and the restore is checked again then.
            for gpu in gpus.iter().filter(|_| freed == 0) {
                if !gpu.can_allocate(needed.saturating_add(claimed) / gpus.len() as u64)? {
                    return Ok(Some(Shortage {
                        place,
                        needed,
                        free: None,
                        holders: Vec::new(),
                        may_be_helper_s: true,
                    }));
                }
            }
            return Ok(None);
        }

        let memories = gpus.iter().map(|gpu| gpu.memory()).collect::<anyhow::Result<Vec<_>>>()?;
        let used =
            total(memories.iter().map(|memory| memory.used)).saturating_sub(freed).saturating_add(claimed);
        let free = (total(memories.iter().map(|memory| memory.free)) + freed).saturating_sub(claimed);
        // On an empty GPU the margin and a mere bound are waived, since waiting could not help.
        let is_waived = used < NEXT_TO_NOTHING
            && (needed <= free + used + MARGIN || within().any(|requirement| requirement.is_upper_bound));
        if needed <= free || is_waived {
            return Ok(None);
        }
        let mut holders: Vec<_> =
            gpus.iter().flat_map(|gpu| gpu.processes().unwrap_or_default().holders).collect();
        holders.retain(|(pid, _)| leaving.iter().all(|member| member.pid != *pid));
        for Returning { pid, bytes, .. } in returning {
            let held = total(holders.extract_if(.., |(holder, _)| holder == pid).map(|(_, held)| held));
            holders.push((*pid, held.saturating_add(*bytes)));
        }
        holders.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let may_be_helper_s = used.min(needed - free) <= HELPER_AT_MOST * gpus.len() as u64;
        Ok(Some(Shortage { place, needed, free: Some(free), holders, may_be_helper_s }))
    }

    /// The most that any GPU lacks for `required` and some room to grow. `None` if that cannot be told.
    pub fn lacking_with_headroom(&self, required: &Requirements) -> Option<u64> {
        let lacking = |uuid: Uuid| {
            let memory = self.gpus().ok()?.find(uuid).ok()?.memory().ok()?;
            let here = required.0.iter().filter(|requirement| requirement.gpus.contains(&uuid));
            let needed = total(here.map(|it| it.bytes.saturating_add(it.margin) / it.gpus.len() as u64));
            let headroom = (memory.free + memory.used) / HEADROOM_DIVISOR;
            Some(needed.saturating_add(headroom).saturating_sub(memory.free))
        };
        required.gpus().into_iter().map(lacking).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// For each GPU of these checkpointed members: the free memory that another must have to take its place, with what
    /// they have kept there and some room to grow. `None` if that cannot be told.
    pub fn room_for_all_of(&self, members: &[Member]) -> Option<BTreeMap<Uuid, u64>> {
        let mut sizes = BTreeMap::new();
        for member in members.iter().filter(|member| member.is_alive()) {
            for GpuRequirement { gpus, bytes, margin, .. } in self.requirements(member).ok()? {
                let [gpu] = gpus[..] else { return None };
                let memory = self.gpus().ok()?.find(gpu).ok()?.memory().ok()?;
                let spare = margin.max((memory.free + memory.used) / HEADROOM_DIVISOR);
                *sizes.entry(gpu).or_insert(spare) += bytes;
            }
            if member.keeps_context() {
                for (gpu, held) in self.footprint(member).ok()?.shares {
                    *sizes.get_mut(&gpu.uuid)? += held?;
                }
            }
        }
        Some(sizes)
    }

    /// A process whose restore holds part of that memory, and waits for the rest.
    pub fn waiter_in(&self, required: &Requirements) -> anyhow::Result<Option<Member>> {
        let gpus = required.gpus();
        let waits = |member: &Member| {
            member.has_note(Note::WaitsForMemory)
                && member.page().is_some_and(|page| page.gpus().iter().any(|gpu| gpus.contains(gpu)))
        };
        Ok(if gpus.is_empty() { None } else { registry::members(self.settings)?.into_iter().find(waits) })
    }

    fn returning_besides(&self, leaving: &[&Member]) -> anyhow::Result<Vec<Returning>> {
        let all = self.gpus()?;
        let claim = |member: &Member| {
            let page = member.page().filter(|page| page.state() != State::Checkpointed)?;
            let gpus = page.gpus().into_iter().filter_map(|uuid| Some(all.find(uuid).ok()?.uuid)).collect();
            Some(Returning { gpus, pid: member.pid, bytes: page.get(Field::DirectOffloaded) })
                .filter(|claim| claim.bytes > 0)
        };
        let stays = |member: &&Member| leaving.iter().all(|other| other.lock_order() != member.lock_order());
        Ok(registry::members(self.settings)?.iter().filter(stays).filter_map(claim).collect())
    }

    /// The GPUs that these running members are on.
    pub fn gpus_of(&self, members: &[&Member]) -> anyhow::Result<BTreeSet<Uuid>> {
        or_refuse("free GPU memory", "--force", || {
            let footprints =
                members.iter().map(|member| self.footprint(member)).collect::<anyhow::Result<Vec<_>>>()?;
            Ok(footprints
                .into_iter()
                .flat_map(|footprint| footprint.shares)
                .map(|(gpu, _)| gpu.uuid)
                .collect())
        })
    }
}
