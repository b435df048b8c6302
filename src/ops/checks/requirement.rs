//! What a checkpointed process will need on each GPU. NVML knows only until the checkpoint, so it is recorded then.
//! Without a record, the size of the image bounds it.

use anyhow::Context;
use procfs::process::{MMPermissions, MMapPath};

use super::Checks;
use crate::abi::cuda::{GpuPair, Uuid, mapped};
use crate::abi::page::Field;
use crate::abi::units::MIB;
use crate::target::Member;
use crate::target::record::{self, Record, Share};

/// Asked for on each GPU on top of the images, since a restore that falls short is never forgiven.
pub(super) const MARGIN: u64 = 64 * MIB;
/// An image holds at least a context.
const SMALLEST_IMAGE: u64 = 8 * MIB;

/// Bytes needed on one GPU, or across several in unknown shares.
pub(super) struct GpuRequirement {
    pub gpus: Vec<Uuid>,
    pub bytes: u64,
    pub margin: u64,
    /// It may need far less, or nothing, on these GPUs.
    pub is_upper_bound: bool,
}

/// A neighbour that has merged with the image's mapping may add this much. A context on a new GPU would add more.
const MOST_GROWTH: u64 = 256 * MIB;

/// The start and end of each mapping that could be the driver's staging buffer.
fn possible_images(member: &Member) -> anyhow::Result<Vec<(u64, u64)>> {
    let process = member.process.as_ref().context("its size is unknown, and it is in another container")?;
    let is_possible = |map: &procfs::process::MemoryMap| {
        matches!(&map.pathname, MMapPath::Anonymous | MMapPath::Other(_))
            && map.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
            && length(&map.address) >= SMALLEST_IMAGE
    };
    Ok(process.mappings("maps")?.into_iter().filter(is_possible).map(|map| map.address).collect())
}

fn length((start, end): &(u64, u64)) -> u64 {
    end - start
}

/// How much the image of a process without the shim may have grown since `record`. `None` if it is another image.
fn growth(record: &Record, mappings: &[(u64, u64)]) -> Option<u64> {
    let recorded = record.gpus.iter().map(|share| share.bytes).fold(0, u64::saturating_add);
    match (&record.mappings, record.gpus.is_empty()) {
        (Some(before), true) => mappings.iter().all(|mapping| before.contains(mapping)).then_some(0),
        (Some(images), false) => {
            let image = images.first()?;
            let holder = mappings.iter().find(|(start, end)| *start <= image.0 && image.1 <= *end)?;
            length(holder).checked_sub(image.1.checked_sub(image.0)?).filter(|growth| *growth <= MOST_GROWTH)
        }
        // It was written by the first release, or by a command that was killed during the checkpoint.
        (None, _) => mappings
            .iter()
            .filter_map(|mapping| length(mapping).checked_sub(recorded))
            .filter(|growth| *growth <= MARGIN)
            .max(),
    }
}

/// A record whose checkpoint is under way, for a process whose size no shim can tell.
pub struct Draft {
    record: Record,
    mappings_before: Vec<(u64, u64)>,
    is_exact: bool,
}

impl Checks<'_> {
    /// For a member that is locked and about to be checkpointed.
    pub fn record_requirements(&self, member: &Member) -> Option<Draft> {
        let (earlier, checkpoints) = (self.record_of(member), member.field(Field::Checkpoints));
        record::remove(member, self.settings);
        // NVML does not show what the direct engine has yet to bring back.
        if member.field(Field::DirectOffloaded) > 0 {
            record::write(member, &Record { checkpoints, ..earlier? }, self.settings);
            return None;
        }
        let shares = self.footprint(member).ok()?.shares;
        let is_exact = shares.iter().all(|(_, bytes)| bytes.is_some());
        if member.page().is_some() && (shares.is_empty() || !is_exact) {
            return None;
        }
        let mut record = Record { checkpoints, ..Record::default() };
        for (gpu, bytes) in shares {
            let bytes = bytes.or_else(|| gpu.used_at_most(false).ok())?;
            let free = gpu.memory().map_or(u64::MAX, |memory| memory.free);
            record.gpus.push(Share {
                uuid: gpu.uuid.to_string(),
                bytes,
                free,
                minor: gpu.minor().ok().flatten(),
            });
        }
        record::write(member, &record, self.settings);
        let mappings_before = (!member.is_staged()).then(|| possible_images(member).ok())??;
        Some(Draft { record, mappings_before, is_exact })
    }

    /// Notes where the image is, so that a later one, which another tool has asked for, is not taken for it.
    pub fn finish_record(&self, member: &Member, Draft { mut record, mappings_before, is_exact }: Draft) {
        let Ok(mappings) = possible_images(member) else { return };
        let image =
            mappings.iter().copied().filter(|mapping| !mappings_before.contains(mapping)).max_by_key(length);
        if !is_exact {
            self.narrow(&mut record.gpus, image.as_ref().map_or(0, length));
        }
        record.mappings =
            Some(if record.gpus.is_empty() && image.is_none() { mappings } else { Vec::from_iter(image) });
        record::write(member, &record, self.settings);
    }

    /// Each share is all that was in use on a GPU. Where less is in use now by as much as the image, that is where it was.
    fn narrow(&self, shares: &mut Vec<Share>, image: u64) {
        let freed = |share: &Share| {
            let used = self.gpus().ok()?.get(share.uuid.parse().ok()?)?.memory().ok()?.used;
            Some(share.bytes.saturating_sub(used))
        };
        let freed: Vec<_> = shares.iter().map(|share| freed(share).unwrap_or(0)).collect();
        let is_accounted_for = freed.iter().sum::<u64>() >= image - image / 10;
        for (share, freed) in shares.iter_mut().zip(freed) {
            share.bytes = if is_accounted_for && freed < SMALLEST_IMAGE { 0 } else { share.bytes.min(image) };
        }
        shares.retain(|share| share.bytes >= SMALLEST_IMAGE);
    }

    /// The driver has restored the member along `device_map`, but the direct engine's memory is still offloaded.
    pub fn move_record(&self, member: &Member, mut record: Record, device_map: &[GpuPair]) {
        record.checkpoints = member.field(Field::Checkpoints).saturating_sub(1);
        for share in &mut record.gpus {
            share.uuid =
                share.uuid.parse().map_or(String::new(), |uuid| mapped(uuid, device_map).to_string());
        }
        record::write(member, &record, self.settings);
    }

    /// For a member that the driver has on the GPU.
    pub fn remove_record(&self, member: &Member) {
        if member.field(Field::DirectOffloaded) == 0 {
            record::remove(member, self.settings);
        }
    }

    /// `None` too if another tool has taken the process through a cycle since.
    pub fn record_of(&self, member: &Member) -> Option<Record> {
        let mut record = record::read(member, self.settings)?;
        if member.is_staged() {
            let cycles = member.field(Field::Checkpoints).checked_sub(record.checkpoints)?;
            return (cycles <= 1).then_some(record);
        }
        let growth = growth(&record, &possible_images(member).ok()?)?;
        record.gpus.iter_mut().for_each(|share| share.bytes = share.bytes.saturating_add(growth));
        Some(record)
    }

    pub(super) fn requirements(&self, member: &Member) -> anyhow::Result<Vec<GpuRequirement>> {
        member.refresh()?;
        let staging = member.field(if member.is_staged() { Field::ImageBytes } else { Field::GuardedBytes });
        let away = member.field(Field::DirectOffloaded);
        if member.keeps_context() {
            return Ok(self.requirements_beside_contexts(member, away));
        }
        if let Some(mut requirements) = self.recorded_requirements(member) {
            // The shim's own count is exact, where NVML may have shown another container's pid.
            if let ([requirement], 1..) = (&mut requirements[..], staging) {
                requirement.bytes = staging.saturating_add(away);
            }
            return Ok(requirements);
        }
        if !member.may_have_context() {
            return Ok(Vec::new());
        }
        let bytes = if staging > 0 {
            staging
        } else {
            possible_images(member)?.iter().map(length).max().unwrap_or(0)
        }
        .saturating_add(away);
        let requirement =
            |gpus, is_upper_bound| GpuRequirement { gpus, bytes, margin: MARGIN, is_upper_bound };
        let gpus = member.page().map(|page| page.gpus()).unwrap_or_default();
        // If the total fits and one GPU's share does not, a guarded restore only waits.
        if gpus.len() == 1 || (gpus.len() > 1 && member.field(Field::GuardedBytes) > 0) {
            return Ok(vec![requirement(gpus, staging == 0)]);
        }
        let gpus = if gpus.is_empty() { self.possible_gpus(member)? } else { gpus };
        Ok(gpus.into_iter().filter(|_| bytes > 0).map(|gpu| requirement(vec![gpu], true)).collect())
    }

    /// A shortage loses nothing then, so there is no margin.
    fn requirements_beside_contexts(&self, member: &Member, away: u64) -> Vec<GpuRequirement> {
        let requirement = |gpus, bytes| GpuRequirement { gpus, bytes, margin: 0, is_upper_bound: false };
        let gpus = member.page().map(|page| page.gpus()).unwrap_or_default();
        let on_each = || {
            let (record, held) = (self.record_of(member)?, self.footprint(member).ok()?.shares);
            let lacking = |share: &Share| {
                let uuid = share.uuid.parse().ok()?;
                let (_, held) = held.iter().find(|(gpu, _)| gpu.uuid == uuid)?;
                Some(requirement(vec![uuid], share.bytes.saturating_sub((*held)?)))
            };
            record.gpus.iter().map(lacking).collect()
        };
        (gpus.len() > 1).then(on_each).flatten().unwrap_or_else(|| vec![requirement(gpus, away)])
    }

    fn recorded_requirements(&self, member: &Member) -> Option<Vec<GpuRequirement>> {
        let record = self.record_of(member)?;
        // A process that all but filled its GPU must be let back into the same space.
        let requirement = |share: &Share| {
            let margin = share.free.saturating_sub(2 * MIB).min(MARGIN);
            let is_upper_bound = member.page().is_none();
            Some(GpuRequirement {
                gpus: vec![share.uuid.parse().ok()?],
                bytes: share.bytes,
                margin,
                is_upper_bound,
            })
        };
        record.gpus.iter().map(requirement).collect()
    }
}
