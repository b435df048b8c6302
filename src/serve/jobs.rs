//! Runs the jobs that start, checkpoint, wake, store, fetch and end a model, and checks whether one fits on its GPUs.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::instance::Instance;
use super::lock_file::LockFile;
use super::model_table::ModelTable;
use super::plan::{self, Job, Stage, View};
use super::upstream::Upstream;
use crate::abi::cuda::State;
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::gpu::{self, Gpus};
use crate::ops::checks::{Checks, Requirements};
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::swap::{self, SwapOptions};
use crate::ops::transaction::{ProcessLocks, Transaction};
use crate::ops::{cache, cycle, helper, stored};
use crate::os::failure::is_refusal;
use crate::store::Store;
use crate::target::Member;

const HEALTH_PERIOD: Duration = Duration::from_millis(100);
/// Once a start has taken this long, /health and each 503 say what it is waiting for.
const SLOW_START: Duration = Duration::from_secs(1);

pub struct JobRunner {
    pub table: Arc<ModelTable>,
    /// One for each model.
    pub lock_files: Vec<LockFile>,
    pub settings: Settings,
    pub upstream: Upstream,
    pub runtime: tokio::runtime::Handle,
}

impl JobRunner {
    /// Finds the launch that the model's lock file records, if any of its processes is alive.
    pub fn find_adoptable(&self, model: usize) -> anyhow::Result<Option<Instance>> {
        let Some((port, session)) = self.lock_files[model].last_launch()? else { return Ok(None) };
        Instance::adopt(&self.table.config.models[model].name, port, session)
    }

    /// `amount` is for a checkpoint.
    pub fn run(
        &self,
        job: Job,
        amount: Amount,
        model: usize,
        instance: Option<Arc<Instance>>,
    ) -> anyhow::Result<()> {
        let Some(instance) = instance else {
            return if job == Job::Start { self.start(model) } else { Ok(()) };
        };
        let (label, options, settings) = (instance.session.to_string(), Options::default(), &self.settings);
        let store = self.table.config.store.as_deref();
        instance.wakes_from_store.store(job == Job::Fetch, SeqCst);
        match job {
            Job::Start => self.adopt(model, &instance),
            Job::Checkpoint => {
                self.drop_cache(model, &label);
                cycle::checkpoint(&label, amount, store, options, settings)
                    .and_then(|_| instance.refresh_processes(settings))
            }
            Job::Wake => {
                let woken = cycle::restore(&label, &RestoreOptions::default(), options, settings).map(drop);
                // It may have lacked room on one GPU of several, which the checks can tell once it has left them all.
                if woken.as_ref().is_err_and(|error| !is_refusal(error)) && instance.kept().is_some() {
                    let _ = cycle::checkpoint(&label, Amount::Everything, store, options, settings);
                }
                woken
            }
            Job::Store => {
                let store = Store::chosen(store)?;
                cycle::checkpoint_to(&store, &label, options, settings).map(drop)
            }
            Job::Fetch => cycle::on_targets(&[&label], options, settings, |targets| {
                let _locks = ProcessLocks::take(&targets[0], options)?;
                let members = &targets[0].members;
                if stored::must_stream(members) { Ok(()) } else { stored::fetch(members, None) }
            }),
            Job::End => {
                instance.end(self.table.is_closed(), settings).map(|()| self.lock_files[model].clear())
            }
        }
    }

    /// Checkpoints the first model and wakes the second, which has kept its context. Both copy at once.
    pub fn swap(&self, leaving: usize, instances: [&Instance; 2]) -> anyhow::Result<()> {
        let [out, back] = instances.map(|instance| instance.session.to_string());
        self.drop_cache(leaving, &out);
        let store = self.table.config.store.as_deref();
        let swap_options = SwapOptions { frees_all: false, store, restore: RestoreOptions::default() };
        swap::swap([&out, &back], &swap_options, Options::default(), &self.settings).map(drop)
    }

    /// Keeping the cache is only slower.
    fn drop_cache(&self, model: usize, label: &str) {
        let config = &self.table.config.models[model];
        let drop_it = || cache::drop_cache(label, Options::default(), &self.settings);
        if let Some(Err(error)) = config.drop_cache.then(drop_it) {
            tracing::warn!("{}: it keeps its cache: {error:#}", config.name);
        }
    }

    /// A GPU may have a helper already, of this serve's or another's, and a wake without one is only slower.
    fn start_helpers(&self, instance: &Instance) {
        if instance.members().iter().any(|member| member.field(Field::DirectBytes) > 0) {
            instance.gpus().into_iter().for_each(|gpu| _ = helper::start(gpu, &self.settings));
        }
    }

    fn start(&self, model: usize) -> anyhow::Result<()> {
        // Ends any process that an earlier `Job::End` failed to kill.
        self.find_adoptable(model)?.map_or(Ok(()), |leftover| leftover.end(false, &self.settings))?;
        let config = &self.table.config;
        let instance = Arc::new(Instance::launch(&config.models[model], config, &self.lock_files[model])?);
        self.table.states()[model].instance = Some(instance.clone());
        self.wait_until_ready(model, &instance, || self.check_health(model, &instance))
    }

    /// Takes over a model from an earlier serve, which may have been killed during a start, a checkpoint or a wake. A
    /// running model must pass its health check. Any other is checkpointed fully, so that a wake can restore it.
    fn adopt(&self, model: usize, instance: &Instance) -> anyhow::Result<()> {
        let label = instance.session.to_string();
        let mut is_running = false;
        // Lists the processes now, so that one that the driver has lost is noticed. This fails if the model has not
        // started CUDA yet, and `wait_until_ready` then lists them.
        let _ = instance.refresh_processes(&self.settings);
        self.wait_until_ready(model, instance, || {
            is_running = is_running
                || cycle::on_targets(&[&label], Options::default(), &self.settings, |targets| {
                    let mut transaction =
                        Transaction::begin(&targets[0], Options::default(), Duration::ZERO, &self.settings)?;
                    let is_running = transaction.handles.iter().all(|handle| handle.is(State::Running));
                    if is_running {
                        Ok(true)
                    } else {
                        transaction.checkpoint(Amount::Everything).map(|()| false)
                    }
                })?;
            if is_running { self.check_health(model, instance) } else { Ok(()) }
        })
    }

    fn check_health(&self, model: usize, instance: &Instance) -> anyhow::Result<()> {
        self.runtime
            .block_on(self.upstream.check_health(instance.port, &self.table.config.models[model].health))
    }

    fn wait_until_ready(
        &self,
        model: usize,
        instance: &Instance,
        mut check: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (config, began) = (&self.table.config, Instant::now());
        let limit = config.models[model].start_timeout;
        let mut check = || {
            // vLLM's health check passes before a snapshot's images have been restored, so it is not enough.
            ensure!(!instance.is_being_restored(), "its snapshot is still being restored");
            check().and_then(|()| instance.refresh_processes(&self.settings))
        };
        while let Err(why_not) = check() {
            ensure!(instance.has_root(), "its process has exited; its own output says why");
            ensure!(instance.lost_member().is_none(), "{why_not:#}");
            ensure!(!self.table.is_closed() || config.keep_models, "serve is stopping");
            ensure!(began.elapsed() < limit, "it was not ready within {limit:?}: {why_not:#}");
            if began.elapsed() > SLOW_START {
                self.table.states()[model].last_error = Some(format!("{why_not:#}"));
            }
            std::thread::sleep(HEALTH_PERIOD);
        }
        self.start_helpers(instance);
        instance.mark_ready();
        Ok(())
    }

    /// Says why `model` would not fit on its GPUs if the models in `leaving` were checkpointed, or `None`.
    pub fn shortage(
        &self,
        model: usize,
        leaving: &[usize],
        views: &[View],
        instances: &[Option<Arc<Instance>>],
    ) -> Option<String> {
        if views[model].stage == Stage::Down {
            // The size of a model that is down is only an estimate, so it may start once no other is left to checkpoint.
            let has_neighbour = plan::neighbours(views, model).iter().any(|other| !leaving.contains(other));
            return (has_neighbour && !self.has_memory_to_start(model, &views[model])).then(String::new);
        }
        let members_of = |model: &usize| Some(instances[*model].as_ref()?.members());
        let (arriving, leaving) =
            (members_of(&model)?, leaving.iter().filter_map(members_of).collect::<Vec<_>>());
        let checks = Checks::new(None, gpu::BRIEFLY, &self.settings);
        // If the check cannot be made here, the wake makes it again, and refuses with the cause.
        let required = requirements(&checks, &arriving)?;
        let leaving: Vec<_> = leaving.iter().flat_map(|members| members.iter()).collect();
        Some(checks.shortage(&required, &leaving).ok()??.to_string())
    }

    /// The most that any GPU lacks for a checkpointed model to wake and grow. `None` for any other, or if that cannot
    /// be told.
    pub fn lacking(&self, view: &View, instance: Option<&Instance>) -> Option<u64> {
        let checks = Checks::new(None, gpu::BRIEFLY, &self.settings);
        let members = instance.filter(|_| view.stage == Stage::Checkpointed)?.members();
        checks.lacking_with_headroom(&requirements(&checks, &members)?)
    }

    fn has_memory_to_start(&self, model: usize, view: &View) -> bool {
        let gpus = Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default();
        let its_gpus = gpus.all().iter().filter(|gpu| view.gpus.is_empty() || view.gpus.contains(&gpu.uuid));
        let free = its_gpus.filter_map(|gpu| Some(gpu.memory().ok()?.free)).min();
        free.zip(self.table.config.models[model].gpu_memory).is_some_and(|(free, needed)| free >= needed)
    }
}

fn requirements(checks: &Checks, members: &[Member]) -> Option<Requirements> {
    let is_away =
        |member: &&Member| member.is_alive() && (stored::is_off_gpu(member) || member.keeps_context());
    checks.requirements_of(&members.iter().filter(is_away).collect::<Vec<_>>(), &[]).ok()
}
