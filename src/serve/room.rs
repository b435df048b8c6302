//! Whether a model fits on its GPUs, as the plan asks.

use std::sync::Arc;

use super::config::Model;
use super::instance::Instance;
use super::plan::{self, Stage, View};
use crate::abi::settings::Settings;
use crate::gpu::{self, Gpus};
use crate::ops::checks::{Checks, Requirements};
use crate::ops::stored;
use crate::target::Member;

/// The table at one moment.
pub struct Room<'a> {
    pub views: Vec<View>,
    pub instances: Vec<Option<Arc<Instance>>>,
    pub models: Vec<Arc<Model>>,
    pub settings: &'a Settings,
}

impl Room<'_> {
    /// Says why `model` would not fit on its GPUs if the models in `leaving` were checkpointed, or `None`.
    pub fn shortage(&self, model: usize, leaving: &[usize]) -> Option<String> {
        let members_of = |model: &usize| Some(self.instances[*model].as_ref()?.members());
        let mut staying = plan::neighbours(&self.views, model);
        staying.retain(|other| !leaving.contains(other));
        // One that is yet to start CUDA would do so at its next request, into the room that this one has taken.
        if staying.iter().any(|other| members_of(other).is_some_and(|members| members.is_empty())) {
            return Some(String::new());
        }
        let Some(arriving) = members_of(&model).filter(|members| !members.is_empty()) else {
            // The size of a model that has not started CUDA is only an estimate, so it may go on once no other is left
            // to checkpoint.
            return (!staying.is_empty() && !self.has_memory_to_start(model)).then(String::new);
        };
        let leaving = Vec::from_iter(leaving.iter().filter_map(members_of));
        let checks = Checks::new(None, gpu::BRIEFLY, self.settings);
        // If the check cannot be made here, the wake makes it again, and refuses with the cause.
        let required = requirements(&checks, &arriving)?;
        let leaving: Vec<_> = leaving.iter().flat_map(|members| members.iter()).collect();
        Some(checks.shortage(&required, &leaving).ok()??.to_string())
    }

    /// The most that any GPU lacks for a checkpointed model to wake and grow. `None` for any other, or if that cannot
    /// be told.
    pub fn lacking(&self, model: usize) -> Option<u64> {
        let checks = Checks::new(None, gpu::BRIEFLY, self.settings);
        let instance =
            self.instances[model].as_ref().filter(|_| self.views[model].stage == Stage::Checkpointed)?;
        checks.lacking_with_headroom(&requirements(&checks, &instance.members())?)
    }

    /// True if one model's memory covers what the other is `lacking`, and both keep their contexts.
    pub fn can_swap(&self, leaving: usize, arriving: usize, lacking: u64) -> bool {
        let (out, back) = (&self.views[leaving], &self.views[arriving]);
        let members = self.instances[leaving].as_ref().map(|instance| instance.members()).unwrap_or_default();
        let held: u64 = members.iter().map(Member::direct_bytes_on_gpu).sum();
        out.stage == Stage::Awake
            && back.kept.is_some()
            && out.gpus == back.gpus
            && held >= lacking.saturating_mul(out.gpus.len() as u64)
    }

    fn has_memory_to_start(&self, model: usize) -> bool {
        let (gpus, own) = (Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default(), &self.views[model].gpus);
        let its_gpus = gpus.all().iter().filter(|gpu| own.is_empty() || own.contains(&gpu.uuid));
        let free = its_gpus.filter_map(|gpu| Some(gpu.memory().ok()?.free)).min();
        free.zip(self.models[model].gpu_memory).is_some_and(|(free, needed)| free >= needed)
    }
}

fn requirements(checks: &Checks, members: &[Member]) -> Option<Requirements> {
    let is_away =
        |member: &&Member| member.is_alive() && (stored::is_off_gpu(member) || member.keeps_context());
    checks.requirements_of(&members.iter().filter(is_away).collect::<Vec<_>>(), &[]).ok()
}
