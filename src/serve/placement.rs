//! Chooses the GPUs on which a model starts.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::ensure;

use super::config::Model;
use super::plan::{Stage, View};
use crate::abi::cuda::Uuid;
use crate::gpu::{self, Gpu, Gpus};
use crate::os::failure::Failure;

#[derive(Clone, Default)]
pub struct Placement {
    /// By NVML's numbers, if serve chooses them.
    pub chosen: Option<Vec<u32>>,
    /// Empty if it may use any.
    pub gpus: BTreeSet<Uuid>,
}

/// Refuses models that name GPUs which this host lacks.
pub fn check(models: &[Model]) -> anyhow::Result<()> {
    let check = |model: &Model| {
        let has_choice = model.may_use_gpus() && (model.gpus.is_some() || model.gpu_count.is_some());
        if has_choice { allowed(model, &Gpus::open(gpu::PATIENCE)?).map(drop) } else { Ok(()) }
    };
    Ok(models.iter().try_for_each(check).map_err(|error| Failure::Usage(format!("{error:#}")))?)
}

pub fn allowed<'a>(model: &Model, gpus: &'a Gpus) -> anyhow::Result<Vec<&'a Gpu>> {
    let (name, all) = (&model.name, gpus.all());
    let find = |index: &u32| {
        let gpu = all.iter().find(|gpu| gpu.index == *index);
        gpu.ok_or_else(|| anyhow::anyhow!("{name} names GPU {index}, which this host lacks"))
    };
    let allowed: Vec<_> = match &model.gpus {
        Some(named) => named.iter().map(find).collect::<anyhow::Result<_>>()?,
        None => {
            let visible = gpus.visible_with(std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref());
            all.iter().filter(|gpu| visible.contains(&gpu.uuid)).collect()
        }
    };
    let (count, distinct) =
        (model.gpu_count.unwrap_or(0), BTreeSet::from_iter(allowed.iter().map(|gpu| gpu.index)));
    ensure!(distinct.len() == allowed.len(), "{name} names a GPU twice");
    ensure!(count <= allowed.len(), "{name} needs {count} GPUs, and may use only {}", allowed.len());
    Ok(allowed)
}

/// With a `gpu_count`: first those with room now, then those with the fewest models, then the emptiest.
pub fn place(model: &Model, others: &[View]) -> anyhow::Result<Placement> {
    if !model.may_use_gpus() {
        return Ok(Placement { chosen: model.gpus.clone(), gpus: BTreeSet::new() });
    }
    if model.gpus.is_none() && model.gpu_count.is_none() {
        let narrowed = model.env.get("CUDA_VISIBLE_DEVICES").zip(Gpus::through_nvml(gpu::BRIEFLY).ok());
        let gpus = narrowed.into_iter().flat_map(|(list, gpus)| gpus.visible_with(Some(list))).collect();
        return Ok(Placement { chosen: None, gpus });
    }
    let gpus = Gpus::open(gpu::BRIEFLY)?;
    let mut chosen = allowed(model, &gpus)?;
    if let Some(count) = model.gpu_count {
        chosen.sort_by_cached_key(|gpu| {
            let here = Vec::from_iter(others.iter().filter(|view| view.gpus.contains(&gpu.uuid)));
            let free = gpu.memory().map_or(0, |memory| memory.free);
            let is_claimed = here.iter().any(|view| matches!(view.stage, Stage::Down | Stage::Busy(_)));
            let has_room = match model.gpu_memory {
                Some(needed) => needed <= free,
                None => !here.iter().any(|view| view.stage == Stage::Awake),
            };
            (is_claimed || !has_room, here.iter().any(|view| view.is_pinned), here.len(), Reverse(free))
        });
        chosen.truncate(count);
    }
    let (numbers, gpus) = chosen.into_iter().map(|gpu| (gpu.index, gpu.uuid)).unzip();
    Ok(Placement { chosen: Some(numbers), gpus })
}
