//! Refuses a restore onto a GPU that is too full, which would lose the process for good.

use std::collections::BTreeSet;
use std::fmt;

use super::Checks;
use super::needs::{MARGIN, Need};
use crate::cli::failure::refused;
use crate::cli::gpus::{self, Gpu};
use crate::cli::target::{Member, Process, registry};
use crate::common::cuda::{GpuPair, State, Uuid, mapped};
use crate::common::page::Field;
use crate::common::units::{Bytes, MIB};

const DEVICE_MAPS_SINCE: u32 = 580;
/// A GPU with less than this in use is empty but for processes that have only called `cuInit`.
const NEXT_TO_NOTHING: u64 = 16 * MIB;

/// What a restore needs, on the GPUs that it goes to.
pub struct Room(Vec<Need>);

impl Room {
    pub fn gpus(&self) -> BTreeSet<Uuid> {
        self.0.iter().flat_map(|need| &need.gpus).copied().collect()
    }
}

pub struct Shortage {
    place: String,
    needed: u64,
    free: u64,
    holders: Vec<(i32, u64)>,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place, needed, free, .. } = self;
        write!(
            f,
            "{place} is {} short: the restore needs {} and {} is free",
            Bytes(needed - free),
            Bytes(*needed),
            Bytes(*free)
        )?;
        for (index, (pid, bytes)) in self.holders.iter().take(5).enumerate() {
            let command =
                Process::find(*pid).map_or(String::new(), |process| format!(" ({})", process.command));
            write!(f, "{} pid {pid}{command} holds {}", if index == 0 { ";" } else { "," }, Bytes(*bytes))?;
        }
        Ok(())
    }
}

impl Checks<'_> {
    /// What these checkpointed members need, on the GPUs that `device_map` sends them to.
    pub fn room_for(&self, members: &[&Member], device_map: &[GpuPair]) -> anyhow::Result<Room> {
        let mut room = Room(Vec::new());
        let mut origins = BTreeSet::new();
        for member in members {
            let Some(needs) = self.needs(member) else {
                self.cannot_check(format!(
                    "free GPU memory for {member}, since its size was not seen at the checkpoint"
                ));
                continue;
            };
            let has_moved = is_only_on_destinations(&needs, device_map);
            for need in needs {
                origins.extend(need.gpus.iter().filter(|_| !has_moved));
                let destination = |uuid: &Uuid| Some(gpus::find(self.gpus, mapped(*uuid, device_map))?.uuid);
                match need.gpus.iter().map(destination).collect() {
                    Some(gpus) => room.0.push(Need { gpus, ..need }),
                    None => self.cannot_check(format!(
                        "free GPU memory for {member}, since NVML does not show its GPU"
                    )),
                }
            }
        }
        if !self.are_skipped() && !members.is_empty() && !device_map.is_empty() {
            self.check_device_map(device_map, &origins)
                .map_err(|why| refused(format!("--device-map: {why}")))?;
        }
        Ok(room)
    }

    /// True if the member is only on GPUs that the map leads to, as after a restore that was rolled back.
    pub fn has_followed(&self, member: &Member, device_map: &[GpuPair]) -> bool {
        !device_map.is_empty()
            && self.needs(member).is_some_and(|needs| is_only_on_destinations(&needs, device_map))
    }

    fn check_device_map(&self, device_map: &[GpuPair], origins: &BTreeSet<Uuid>) -> Result<(), String> {
        if gpus::driver_release().is_some_and(|release| release < DEVICE_MAPS_SINCE) {
            return Err(format!("it needs driver {DEVICE_MAPS_SINCE} or later"));
        }
        if let Some(missing) = origins.iter().find(|gpu| device_map.iter().all(|pair| pair.old != **gpu)) {
            return Err(format!("the target uses {missing}, which the map must name, even if it stays"));
        }
        let model = |uuid| {
            self.gpus.iter().find(|gpu| gpu.uuid == uuid).map(|gpu| gpu.device.name().unwrap_or_default())
        };
        for (index, GpuPair { old, new }) in device_map.iter().enumerate() {
            if device_map[..index].iter().any(|earlier| earlier.old == *old || earlier.new == *new) {
                return Err(format!("{old}={new} names a GPU for the second time"));
            }
            match (model(*old), model(*new)) {
                (_, None) if !self.gpus.is_empty() => {
                    return Err(format!("this host has no {new}; `nvidia-smi -L` lists its GPUs"));
                }
                (Some(from), Some(to)) if from != to => {
                    return Err(format!("a process cannot move from {from} to {to}"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// What `room` lacks just now, if `leaving` were off the GPU.
    pub fn shortage(&self, room: &Room, leaving: &[&Member]) -> Option<Shortage> {
        let (freed, returning) = (self.shares_of(leaving), self.returning_besides(leaving));
        room.0.iter().find_map(|Need { gpus: uuids, .. }| {
            let gpus: Vec<&Gpu> = self.gpus.iter().filter(|gpu| uuids.contains(&gpu.uuid)).collect();
            let Some(memories) = gpus.iter().map(|gpu| gpu.memory()).collect::<Option<Vec<_>>>() else {
                self.cannot_check("free GPU memory, since NVML does not give it".to_owned());
                return None;
            };
            let freed: u64 =
                freed.iter().filter(|(uuid, _)| uuids.contains(uuid)).map(|(_, bytes)| bytes).sum();
            let returning = returning.iter().filter(|(on, ..)| on.iter().any(|gpu| uuids.contains(gpu)));
            let claimed: u64 = returning.clone().map(|(.., bytes)| bytes).sum();
            let used = memories.iter().map(|memory| memory.used).sum::<u64>().saturating_sub(freed) + claimed;
            let free =
                (memories.iter().map(|memory| memory.free).sum::<u64>() + freed).saturating_sub(claimed);
            let within = || room.0.iter().filter(|need| need.gpus.iter().all(|uuid| uuids.contains(uuid)));
            let needed = within().map(|need| need.bytes).sum::<u64>()
                + within().map(|need| need.margin).min().unwrap_or(0);
            // On an empty GPU the margin is waived, since waiting could not help.
            if needed <= free || (used < NEXT_TO_NOTHING && needed <= free + used + MARGIN) {
                return None;
            }
            let mut holders: Vec<_> = gpus.iter().flat_map(|gpu| gpu.holders()).collect();
            holders.retain(|(pid, _)| leaving.iter().all(|member| member.pid != *pid));
            for (_, pid, bytes) in returning {
                let held: u64 =
                    holders.extract_if(.., |(holder, _)| holder == pid).map(|(_, held)| held).sum();
                holders.push((*pid, held + bytes));
            }
            holders.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
            let place = gpus.iter().map(ToString::to_string).collect::<Vec<_>>().join(" + ");
            Some(Shortage { place, needed, free, holders })
        })
    }

    /// Memory that looks free, but that a direct engine may take back at any moment and without a turn: the GPUs,
    /// the pid and the bytes.
    fn returning_besides(&self, leaving: &[&Member]) -> Vec<(Vec<Uuid>, i32, u64)> {
        let claim = |member: &Member| {
            let page = member.page().filter(|page| page.state() != State::Checkpointed)?;
            let gpus = page.gpus().into_iter().filter_map(|uuid| Some(gpus::find(self.gpus, uuid)?.uuid));
            Some((gpus.collect(), member.pid, page.get(Field::DirectAway))).filter(|(.., bytes)| *bytes > 0)
        };
        let stays = |member: &&Member| leaving.iter().all(|other| other.turn_order() != member.turn_order());
        registry::members(self.settings).iter().filter(stays).filter_map(claim).collect()
    }

    /// The GPUs that these running members are on.
    pub fn gpus_of(&self, members: &[&Member]) -> BTreeSet<Uuid> {
        self.shares_of(members).into_iter().map(|(uuid, _)| uuid).collect()
    }

    fn shares_of(&self, members: &[&Member]) -> Vec<(Uuid, u64)> {
        members.iter().flat_map(|member| self.footprint(member).shares().to_vec()).collect()
    }
}

fn is_only_on_destinations(needs: &[Need], device_map: &[GpuPair]) -> bool {
    let is_destination = |gpu: &Uuid| {
        device_map.iter().any(|pair| pair.new == *gpu) && device_map.iter().all(|pair| pair.old != *gpu)
    };
    !needs.is_empty() && needs.iter().flat_map(|need| &need.gpus).all(is_destination)
}
