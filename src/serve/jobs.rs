//! Runs the jobs that start, checkpoint, wake, store, fetch and end a model.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::config::Model;
use super::instance::Instance;
use super::launch::Launch;
use super::lock_file::LockFile;
use super::model_state::ModelState;
use super::model_table::ModelTable;
use super::outcome::GaveWay;
use super::plan::{self, Job};
use super::upstream::Upstream;
use crate::abi::cuda::{GpuPair, State};
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::swap::{self, SwapOptions};
use crate::ops::transaction::{ProcessLocks, Transaction};
use crate::ops::{cache, cycle, helper, stored};
use crate::os::failure::is_refusal;
use crate::store::Store;

const HEALTH_PERIOD: Duration = Duration::from_millis(100);
/// Once a start has taken this long, /health and each 503 say what it is waiting for.
const SLOW_START: Duration = Duration::from_secs(1);

pub struct JobRunner {
    pub table: Arc<ModelTable>,
    pub settings: Settings,
    pub upstream: Upstream,
    pub runtime: tokio::runtime::Handle,
    /// Held while a port is chosen and taken.
    pub launching: Mutex<()>,
}

impl JobRunner {
    fn model(&self, model: usize) -> Arc<Model> {
        self.table.states()[model].model.clone()
    }

    fn lock_file(&self, model: usize) -> anyhow::Result<Arc<LockFile>> {
        self.table.states()[model].lock_file.clone().context("it is no longer in the file")
    }

    /// Finds the launch that the model's lock file records, if any of its processes is alive.
    pub fn find_adoptable(&self, model: usize) -> anyhow::Result<Option<Instance>> {
        let Some((port, session)) = self.lock_file(model)?.last_launch()? else { return Ok(None) };
        Instance::adopt(&self.model(model).name, port, session)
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
        let config = self.table.config();
        let store = config.store.as_deref();
        instance.wakes_from_store.store(job == Job::Fetch, SeqCst);
        if matches!(job, Job::Checkpoint | Job::Wake) && instance.members().is_empty() {
            instance.refresh_processes(settings)?;
            instance.is_set_aside.store(job == Job::Checkpoint, SeqCst);
            if instance.members().is_empty() {
                return Ok(());
            }
        }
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
                let is_graceful =
                    self.table.is_closed() || self.table.states()[model].view.order == Some(Job::End);
                instance
                    .end(is_graceful, settings)
                    .and_then(|()| self.lock_file(model))
                    .map(|file| file.clear())
            }
        }
    }

    /// Checkpoints the first model and wakes the second, which has kept its context. Both copy at once.
    pub fn swap(&self, leaving: usize, instances: [&Instance; 2]) -> anyhow::Result<()> {
        let ([out, back], config) =
            (instances.map(|instance| instance.session.to_string()), self.table.config());
        self.drop_cache(leaving, &out);
        let (store, restore) = (config.store.as_deref(), RestoreOptions::default());
        let swap_options = SwapOptions { frees_all: false, store, restore };
        swap::swap([&out, &back], &swap_options, Options::default(), &self.settings).map(drop)
    }

    /// Wakes a checkpointed model on other GPUs.
    pub fn wake_along(&self, device_map: Vec<GpuPair>, instance: &Instance) -> anyhow::Result<()> {
        let (label, options, settings) = (instance.session.to_string(), Options::default(), &self.settings);
        // A context cannot change GPUs.
        if instance.kept().is_some() {
            let config = self.table.config();
            cycle::checkpoint(&label, Amount::Everything, config.store.as_deref(), options, settings)?;
        }
        cycle::restore(&label, &RestoreOptions { device_map, wait: Duration::ZERO }, options, settings)?;
        Ok(())
    }

    /// A GPU may have a helper already, of this serve's or another's, and a wake without one is only slower.
    pub fn start_helpers(&self, instance: &Instance) {
        if instance.members().iter().any(|member| member.field(Field::DirectBytes) > 0) {
            instance.gpus().into_iter().for_each(|gpu| _ = helper::start(gpu, &self.settings));
        }
    }

    /// Keeping the cache is only slower.
    fn drop_cache(&self, model: usize, label: &str) {
        let model = self.model(model);
        let drop_it = || cache::drop_cache(label, Options::default(), &self.settings);
        if let Some(Err(error)) = model.drop_cache.then(drop_it) {
            tracing::warn!("{}: it keeps its cache: {error:#}", model.name);
        }
    }

    fn start(&self, model: usize) -> anyhow::Result<()> {
        // Ends any process that an earlier `Job::End` failed to kill.
        self.find_adoptable(model)?.map_or(Ok(()), |leftover| leftover.end(false, &self.settings))?;
        let instance = self.launch(model)?;
        self.wait_until_ready(model, &instance, true, || self.check_health(model, &instance))?;
        ensure!(
            !instance.members().is_empty() || instance.holds_its_port()?,
            "its server is not below its command, as with `docker run`, so serve can neither park nor end it; run serve \
             inside the container, or start the server yourself and give its `url`"
        );
        Ok(())
    }

    fn launch(&self, index: usize) -> anyhow::Result<Arc<Instance>> {
        let (_launching, model, config) = (self.launching.lock(), self.model(index), self.table.config());
        let instance = match &model.url {
            Some(authority) => Instance::external(authority),
            None => {
                let states = self.table.states();
                let others = states.iter().filter(|other| other.model.name != model.name);
                let port_of = |other: &ModelState| match &other.instance {
                    Some(instance) => Some(instance.port),
                    None => Some(other.model.port).filter(|_| !other.is_removed && model.takes_any_port),
                };
                let taken_ports = others.filter_map(port_of).collect();
                let placement = states[index].placement.clone().context("its GPUs could not be chosen")?;
                drop(states);
                let (store, gpus) = (config.store.as_deref(), placement.chosen.as_deref());
                Launch { model: &model, store, gpus, taken_ports }.run(&*self.lock_file(index)?)?
            }
        };
        Ok(self.table.states()[index].instance.insert(Arc::new(instance)).clone())
    }

    /// Takes over a model from an earlier serve, which may have been killed during a start, a checkpoint or a wake. A
    /// running model must pass its health check. Any other is checkpointed fully, so that a wake can restore it.
    fn adopt(&self, model: usize, instance: &Instance) -> anyhow::Result<()> {
        let label = instance.session.to_string();
        let mut is_running = false;
        self.wait_until_ready(model, instance, false, || {
            instance.refresh_processes(&self.settings)?;
            is_running = is_running
                || instance.members().is_empty()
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
        let checked = self.runtime.block_on(self.upstream.check_health(instance, &self.model(model).health));
        checked.map_err(|failure| anyhow::anyhow!(failure.cause))
    }

    fn wait_until_ready(
        &self,
        model: usize,
        instance: &Instance,
        may_give_way: bool,
        mut check: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let began = Instant::now();
        let mut check = || {
            // vLLM's health check passes before a snapshot's images have been restored, so it is not enough.
            ensure!(!instance.is_being_launched(), "it is still being launched, or its snapshot restored");
            // A request would spoil the save. But a save that is slow must not cost the model its start.
            let (limit, max_wait) = (self.model(model).start_timeout, self.table.config().max_wait);
            let may_wait = began.elapsed() < limit / 10 * 9
                && !holds_up_a_wake(&self.table.states(), model, max_wait / 4);
            ensure!(
                !(may_wait && instance.awaits_save(&self.settings)),
                "it is not healthy yet, or its snapshot is being saved"
            );
            check().and_then(|()| instance.refresh_processes(&self.settings))
        };
        while let Err(why_not) = check() {
            let (config, limit) = (self.table.config(), self.model(model).start_timeout);
            ensure!(instance.has_root(), "its process has exited; its own output says why");
            ensure!(instance.lost_member().is_none() && !instance.is_external(), "{why_not:#}");
            ensure!(!self.table.is_closed() || config.keep_models, "serve is stopping");
            ensure!(began.elapsed() < limit, "it was not ready within {limit:?}: {why_not:#}");
            let mut states = self.table.states();
            ensure!(states[model].view.order != Some(Job::End), "it has been told to end");
            if may_give_way && holds_up_a_wake(&states, model, config.max_wait / 2) {
                return Err(why_not.context(GaveWay));
            }
            if began.elapsed() > SLOW_START {
                states[model].last_error = Some(format!("{why_not:#}"));
            }
            drop(states);
            std::thread::sleep(HEALTH_PERIOD);
        }
        self.start_helpers(instance);
        self.table.states()[model].served.clear();
        self.runtime.block_on(self.upstream.learn_models(&self.table, model, instance, None));
        instance.mark_ready();
        Ok(())
    }
}

/// True if this start should make way for a parked model beside it. That one waits for `time` if the start may yet
/// succeed, and for as long as it takes if clients ask for this one too.
fn holds_up_a_wake(states: &[ModelState], model: usize, time: Duration) -> bool {
    let (views, now) = (Vec::from_iter(states.iter().map(ModelState::view)), Instant::now());
    let is_asked_for = states[model].is_asked_for(time);
    if now < views[model].displace_after || (!is_asked_for && views[model].must_not_displace(now)) {
        plan::delays_a_wake(&views, model, Duration::ZERO, now)
    } else {
        !is_asked_for && plan::delays_a_wake(&views, model, time, now)
    }
}
