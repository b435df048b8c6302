//! The slow work: each job on a model, and the question of whether one fits on its GPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::claim::Claim;
use super::fleet::Fleet;
use super::instance::Instance;
use super::plan::{self, Job, Stage, View};
use super::upstream::Upstream;
use crate::abi::cuda::State;
use crate::abi::settings::Settings;
use crate::gpu::{self, Gpus};
use crate::ops::checks::Checks;
use crate::ops::options::{Options, RestoreOptions};
use crate::ops::transaction::{ProcessLocks, Transaction};
use crate::ops::{cycle, stored};
use crate::store::Store;
use crate::target::Member;

const HEALTH_PERIOD: Duration = Duration::from_millis(100);
/// From then on, /health and a 503 say what a start is waiting for.
const SLOW_START: Duration = Duration::from_secs(1);

pub struct Workshop {
    pub fleet: Arc<Fleet>,
    /// One for each model.
    pub claims: Vec<Claim>,
    pub settings: Settings,
    pub upstream: Upstream,
    pub runtime: tokio::runtime::Handle,
}

impl Workshop {
    /// What an earlier serve started as this model, if any of it lives.
    pub fn left_behind(&self, model: usize) -> anyhow::Result<Option<Instance>> {
        let Some((port, session)) = self.claims[model].last_launch()? else { return Ok(None) };
        Instance::adopt(&self.fleet.config.models[model].name, port, session)
    }

    pub fn run(&self, job: Job, model: usize, instance: Option<Arc<Instance>>) -> anyhow::Result<()> {
        let Some(instance) = instance else {
            return if job == Job::Start { self.start(model) } else { Ok(()) };
        };
        let (label, options, settings) = (instance.session.to_string(), Options::default(), &self.settings);
        match job {
            Job::Start => self.adopt(model, &instance),
            Job::Park => {
                cycle::checkpoint(&label, options, settings).and_then(|_| instance.take_stock(settings))
            }
            Job::Wake => cycle::restore(&label, &RestoreOptions::default(), options, settings).map(drop),
            Job::Store => {
                let store = Store::chosen(self.fleet.config.store.as_deref())?;
                cycle::checkpoint_to(&store, &label, options, settings).map(drop)
            }
            Job::Fetch => cycle::on_targets(&[&label], options, settings, |targets| {
                let _turns = ProcessLocks::take(&targets[0], options)?;
                stored::fetch(&targets[0].members, None)
            }),
            Job::End => instance.end(self.fleet.is_closed(), settings).map(|()| self.claims[model].clear()),
        }
    }

    fn start(&self, model: usize) -> anyhow::Result<()> {
        // An earlier ending may have given up on something.
        self.left_behind(model)?.map_or(Ok(()), |remains| remains.end(false, &self.settings))?;
        let config = &self.fleet.config;
        let instance = Arc::new(Instance::launch(&config.models[model], config, &self.claims[model])?);
        self.fleet.seats()[model].instance = Some(instance.clone());
        self.wait_until_ready(model, &instance, || self.check_health(model, &instance))
    }

    /// The last serve may have been killed at any moment: of a start, or between two steps.
    fn adopt(&self, model: usize, instance: &Instance) -> anyhow::Result<()> {
        let label = instance.session.to_string();
        let mut is_running = false;
        // So that one that is lost shows as that. One that has no CUDA yet is counted once it is ready.
        let _ = instance.take_stock(&self.settings);
        self.wait_until_ready(model, instance, || {
            is_running = is_running
                || cycle::on_targets(&[&label], Options::default(), &self.settings, |targets| {
                    let mut transaction =
                        Transaction::begin(&targets[0], Options::default(), Duration::ZERO, &self.settings)?;
                    let is_running = transaction.handles.iter().all(|handle| handle.is(State::Running));
                    if is_running { Ok(true) } else { transaction.checkpoint().map(|()| false) }
                })?;
            if is_running { self.check_health(model, instance) } else { Ok(()) }
        })
    }

    fn check_health(&self, model: usize, instance: &Instance) -> anyhow::Result<()> {
        self.runtime
            .block_on(self.upstream.check_health(instance.port, &self.fleet.config.models[model].health))
    }

    fn wait_until_ready(
        &self,
        model: usize,
        instance: &Instance,
        mut check: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (config, began) = (&self.fleet.config, Instant::now());
        let limit = config.models[model].start_timeout;
        let mut check = || {
            // vLLM's health check passes while a snapshot's images are still on their way.
            ensure!(!instance.is_being_restored(), "its snapshot is still being restored");
            check().and_then(|()| instance.take_stock(&self.settings))
        };
        while let Err(why_not) = check() {
            ensure!(instance.has_root(), "its process has exited; its own output says why");
            ensure!(instance.lost_member().is_none(), "{why_not:#}");
            ensure!(!self.fleet.is_closed() || config.keep_models, "serve is stopping");
            ensure!(began.elapsed() < limit, "it was not ready within {limit:?}: {why_not:#}");
            if began.elapsed() > SLOW_START {
                self.fleet.seats()[model].trouble = Some(format!("{why_not:#}"));
            }
            std::thread::sleep(HEALTH_PERIOD);
        }
        instance.is_up_now();
        Ok(())
    }

    pub fn shortage(
        &self,
        model: usize,
        leaving: &[usize],
        views: &[View],
        instances: &[Option<Arc<Instance>>],
    ) -> Option<String> {
        if views[model].stage == Stage::Down {
            // Its size is at best a guess, so with nothing more to park it may try.
            let has_neighbour = plan::neighbours(views, model).iter().any(|other| !leaving.contains(other));
            return (has_neighbour && !self.has_room_to_start(model, &views[model])).then(String::new);
        }
        let members_of = |model: &usize| Some(instances[*model].as_ref()?.members());
        let (arriving, leaving) =
            (members_of(&model)?, leaving.iter().filter_map(members_of).collect::<Vec<_>>());
        let checks = Checks::new(None, gpu::BRIEFLY, &self.settings);
        let is_away = |member: &&Member| member.is_alive() && stored::is_off_gpu(member);
        // If the check cannot be made here, the wake makes it again, and refuses with the cause.
        let room = checks.requirements_of(&arriving.iter().filter(is_away).collect::<Vec<_>>(), &[]).ok()?;
        let leaving: Vec<_> = leaving.iter().flat_map(|members| members.iter()).collect();
        Some(checks.shortage(&room, &leaving).ok()??.to_string())
    }

    fn has_room_to_start(&self, model: usize, view: &View) -> bool {
        let gpus = Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default();
        let its_gpus = gpus.all().iter().filter(|gpu| view.gpus.is_empty() || view.gpus.contains(&gpu.uuid));
        let free = its_gpus.filter_map(|gpu| Some(gpu.memory().ok()?.free)).min();
        free.zip(self.fleet.config.models[model].gpu_memory).is_some_and(|(free, needed)| free >= needed)
    }
}
