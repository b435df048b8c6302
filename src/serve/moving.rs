//! Finds other GPUs for a checkpointed model whose own are taken.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::placement;
use super::plan::{self, Job, Stage, View};
use super::room::Room;
use crate::abi::cuda::{GpuPair, Uuid};
use crate::gpu::{self, Gpu};
use crate::ops::checks::Checks;

/// The device map with which a model can wake now, if on its own GPUs it would have to wait or displace another.
pub fn destination(room: &Room, model: usize) -> Option<Vec<GpuPair>> {
    let (view, config) = (&room.views[model], &room.models[model]);
    let may_move = config.gpu_count.is_some() && view.stage == Stage::Checkpointed;
    let instance = room.instances[model].as_ref().filter(|it| may_move && !it.cannot_move.load(SeqCst))?;
    if !view.is_due_to_wake(Instant::now()) {
        return None;
    }
    let others = || room.views.iter().enumerate().filter(|(other, _)| *other != model).map(|(_, it)| it);
    let is_on =
        |other: &View, gpu: &Uuid| other.uses_gpu && (other.gpus.is_empty() || other.gpus.contains(gpu));
    let is_beside_a_start = others()
        .any(|other| other.stage == Stage::Busy(Job::Start) && view.gpus.iter().any(|gpu| is_on(other, gpu)));
    // It would have to free its context first, and a start fails if free memory changes.
    if is_beside_a_start && view.kept.is_some() {
        return None;
    }

    let checks = Checks::new(None, gpu::BRIEFLY, room.settings);
    let (gpus, sizes) = (checks.gpus().ok()?, checks.room_for_all_of(&instance.members())?);
    let is_claimed = |gpu: &Gpu| {
        others().any(|other| {
            is_on(other, &gpu.uuid)
                && (matches!(other.stage, Stage::Busy(_))
                    || (other.stage != Stage::Awake && other.waiting_since.is_some()))
        })
    };
    let free = |gpu: &Gpu| gpu.memory().map_or(0, |memory| memory.free);
    let mut open = placement::allowed(config, gpus).ok()?;
    open.retain(|gpu| !is_claimed(gpu));
    open.sort_by_cached_key(|gpu| Reverse(free(gpu)));
    let mut map = Vec::new();
    for (old, needed) in &sizes {
        let kind = &gpus.get(*old)?.model;
        let fits = |gpu: &&Gpu| gpu.model == *kind && free(gpu) >= *needed;
        let at = (open.iter().position(|gpu| gpu.uuid == *old && fits(gpu)))
            .or_else(|| open.iter().position(|gpu| !sizes.contains_key(&gpu.uuid) && fits(gpu)))?;
        map.push(GpuPair { old: *old, new: open.remove(at).uuid });
    }

    let mut checkpointed = plan::neighbours(&room.views, model);
    checkpointed.retain(|other| room.views[*other].stage != Stage::Awake);
    let must_move = is_beside_a_start || room.shortage(model, &checkpointed).is_some();
    (must_move && map.iter().any(|pair| pair.old != pair.new)).then_some(map)
}

/// The GPUs that the move takes memory on, or frees it on.
pub fn gpus_touched(view: &View, map: &[GpuPair]) -> BTreeSet<Uuid> {
    map.iter().map(|pair| pair.new).chain(view.gpus.iter().copied().filter(|_| view.kept.is_some())).collect()
}
