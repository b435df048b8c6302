//! The thread that watches the models, starts each job that the plan asks for, and records its outcome.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use rustix::process::WaitOptions;

use super::instance::{Instance, ObservedState};
use super::jobs::JobRunner;
use super::metrics::ServeMetrics;
use super::model_table::ModelState;
use super::plan::{self, Job, Stage, View};
use crate::ops::options::Amount;
use crate::os::failure::is_refusal;
use crate::snapshot::reaper::exit_code;
use crate::target::Member;

/// How often the supervisor checks for dead models and expired timers. A request notifies it at once.
const POLL_PERIOD: Duration = Duration::from_millis(100);
/// After this many failed wakes or fetches in a row, the model is started afresh.
const MAX_FAILED_LOADS: u32 = 3;
/// If a model dies after running this long, its back-off starts again from the shortest delay.
const STABLE_UPTIME: Duration = Duration::from_secs(60);
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

#[derive(Clone)]
struct Supervisor {
    runner: Arc<JobRunner>,
    metrics: Arc<ServeMetrics>,
}

/// Adopts the models of an earlier serve, and starts the thread. Once the table is closed, the thread ends the
/// models, unless `keep_models` is set, and returns.
pub fn start(
    runner: JobRunner,
    metrics: Arc<ServeMetrics>,
) -> anyhow::Result<JoinHandle<anyhow::Result<()>>> {
    let supervisor = Supervisor { runner: Arc::new(runner), metrics };
    for model in 0..supervisor.runner.lock_files.len() {
        if let Some(instance) = supervisor.runner.find_adoptable(model)? {
            supervisor.log(model, format_args!("adopting pid {}", instance.session));
            let state = &mut supervisor.runner.table.states()[model];
            state.instance = Some(Arc::new(instance));
            supervisor.begin(state, model, Job::Start);
        }
    }
    let thread = thread::Builder::new().name("supervisor".to_owned()).spawn(move || {
        let table = &supervisor.runner.table;
        // A panic exits serve, because no model could wake without this thread. The next serve adopts the models.
        let work = AssertUnwindSafe(|| {
            while !table.is_closed() {
                supervisor.observe_models();
                supervisor.follow_plan();
                table.wait_for_change(POLL_PERIOD);
            }
        });
        catch_unwind(work).unwrap_or_else(|_| std::process::exit(1));
        if table.config.keep_models { Ok(()) } else { supervisor.end_all() }
    });
    Ok(thread?)
}

fn back_off(failures: u32) -> Instant {
    Instant::now() + LONGEST_BACK_OFF.min(FIRST_BACK_OFF * (1 << failures.saturating_sub(1).min(16)))
}

fn catch_panic(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("an internal error; please report it")))
}

impl Supervisor {
    fn log(&self, model: usize, text: impl std::fmt::Display) {
        tracing::info!("{}: {text}", self.runner.table.config.models[model].name);
    }

    fn record_error(&self, state: &mut ModelState, model: usize, error: String) {
        if state.last_error.as_ref() != Some(&error) {
            self.log(model, &error);
        }
        state.last_error = Some(error);
    }

    /// Reaps every child that has exited. That includes orphans, which serve inherits as pid 1 of a container.
    fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let has_pid = |state: &ModelState| {
                state.instance.as_ref().is_some_and(|known| known.session == pid.as_raw_pid())
            };
            let model = self.runner.table.states().iter().position(has_pid);
            model
                .inspect(|model| self.log(*model, format_args!("it exited with code {}", exit_code(status))));
        }
    }

    /// Updates the table for models that died, or that another command checkpointed or restored. The lock can be
    /// released meanwhile, because only this thread changes the stage of a model that has no job.
    fn observe_models(&self) {
        self.reap();
        for model in 0..self.runner.lock_files.len() {
            // If this fails, the next poll tries again.
            let _ = self.runner.lock_files[model].renew(&self.runner.settings);
            let (instance, needs_check) = match &self.runner.table.states()[model] {
                ModelState { view: View { stage: Stage::Busy(_), .. }, .. }
                | ModelState { instance: None, .. } => {
                    continue;
                }
                ModelState { instance: Some(instance), needs_check, .. } => (instance.clone(), *needs_check),
            };
            let observed = if needs_check { instance.observe_with_port_check() } else { instance.observe() };
            let state = &mut self.runner.table.states()[model];
            state.needs_check &= !needs_check;
            (state.view.gpus, state.view.host_bytes) = (instance.gpus(), instance.host_bytes());
            state.view.kept = instance.kept();
            match observed {
                ObservedState::Dead(why) => self.end_after_failure(state, model, why),
                ObservedState::Stable(stage) if stage != state.view.stage => {
                    self.log(model, format_args!("another command has left it {}", stage.word()));
                    state.enter(stage);
                }
                ObservedState::Stable(_) | ObservedState::InTransition => state.admit_waiting(),
            }
        }
    }

    fn follow_plan(&self) {
        let table = &self.runner.table;
        let (views, instances): (Vec<_>, Vec<_>) =
            table.states().iter().map(|state| (state.view(), state.instance.clone())).unzip();
        let shortage = |model, leaving: &[usize]| self.runner.shortage(model, leaving, &views, &instances);
        let lacking = |model: usize| self.runner.lacking(&views[model], instances[model].as_deref());
        let is_crowded = |model| lacking(model).is_some_and(|bytes| bytes > 0);
        let plan = plan::plan(&views, Instant::now(), table.config.host_memory, shortage, is_crowded);
        // With 0 lacking, the shortage is one that this figure misses.
        let lacking = plan.makes_room_for.and_then(lacking).filter(|bytes| *bytes > 0);
        // If one model's memory is all that the other lacks, the two can copy at once.
        let swaps_with = |leaving: usize| {
            let (arriving, instance) = (plan.makes_room_for?, instances[leaving].as_ref()?);
            let held: u64 = instance.members().iter().map(Member::direct_bytes_on_gpu).sum();
            let is_enough = held >= lacking?.saturating_mul(views[leaving].gpus.len() as u64);
            let are_ready = views[leaving].stage == Stage::Awake && views[arriving].kept.is_some();
            (are_ready && is_enough && views[leaving].gpus == views[arriving].gpus).then_some(arriving)
        };

        let mut states = table.states();
        let mut swap = None;
        let may_swap = plan.makes_room_for.is_some_and(|arriving| !states[arriving].swap_has_failed);
        for (model, why) in plan.blocked {
            self.record_error(&mut states[model], model, why);
        }
        for (model, state) in states.iter_mut().enumerate() {
            let job = plan.jobs.iter().find(|(chosen, _)| *chosen == model).map(|(_, job)| *job);
            // A request may have been admitted since the plan was made. The checkpoint then waits for it.
            let got_request = job == Some(Job::Checkpoint) && state.view.in_flight > 0;
            state.view.is_draining = plan.draining.contains(&model) || got_request;
            match job.filter(|_| !got_request) {
                Some(Job::Checkpoint) if may_swap && swaps_with(model).is_some() => {
                    swap = Some(model).zip(swaps_with(model))
                }
                Some(job) => {
                    let on_each_gpu =
                        |bytes: u64| Amount::UpTo(bytes.saturating_mul(state.view.gpus.len() as u64));
                    self.begin_freeing(lacking.map_or(Amount::Everything, on_each_gpu), state, model, job)
                }
                None => state.admit_waiting(),
            }
            if got_request || (state.view.is_draining && state.view.in_flight == 0) {
                table.notify_supervisor();
            }
        }
        swap.inspect(|&(leaving, arriving)| self.begin_swap(&mut states, leaving, arriving));
    }

    fn begin(&self, state: &mut ModelState, model: usize, job: Job) {
        self.begin_freeing(Amount::Everything, state, model, job);
    }

    fn begin_freeing(&self, amount: Amount, state: &mut ModelState, model: usize, job: Job) {
        state.enter(Stage::Busy(job));
        let (this, instance) = (self.clone(), state.instance.clone());
        thread::spawn(move || {
            this.finish(model, job, catch_panic(|| this.runner.run(job, amount, model, instance)));
            this.runner.table.notify_supervisor();
        });
    }

    fn begin_swap(&self, states: &mut [ModelState], leaving: usize, arriving: usize) {
        let [Some(out), Some(back)] = [leaving, arriving].map(|model| states[model].instance.clone()) else {
            return;
        };
        states[leaving].enter(Stage::Busy(Job::Checkpoint));
        states[arriving].enter(Stage::Busy(Job::Wake));
        let this = self.clone();
        thread::spawn(move || {
            match catch_panic(|| this.runner.swap(leaving, [&out, &back])) {
                Ok(()) => {
                    this.finish(leaving, Job::Checkpoint, Ok(()));
                    this.finish(arriving, Job::Wake, Ok(()));
                    // Last, since a request is waiting. After a failure the earlier list stays.
                    let _ = out.refresh_processes(&this.runner.settings);
                }
                Err(error) => {
                    this.log(arriving, format_args!("the switch to it failed: {error:#}"));
                    this.runner.table.states()[arriving].swap_has_failed = true;
                    for (model, instance) in [(leaving, &out), (arriving, &back)] {
                        let stage = if let ObservedState::Stable(stage) = instance.observe() {
                            stage
                        } else {
                            Stage::Checkpointed
                        };
                        this.runner.table.states()[model].enter(stage);
                    }
                }
            }
            this.runner.table.notify_supervisor();
        });
    }

    fn finish(&self, model: usize, job: Job, outcome: anyhow::Result<()>) {
        let instance = self.runner.table.states()[model].instance.clone();
        let observed = instance.as_deref().map(Instance::observe);
        self.record_outcome(&mut self.runner.table.states()[model], model, job, outcome, observed);
    }

    fn record_outcome(
        &self,
        state: &mut ModelState,
        model: usize,
        job: Job,
        outcome: anyhow::Result<()>,
        observed: Option<ObservedState>,
    ) {
        state.view.kept = state.instance.as_ref().and_then(|instance| instance.kept());
        let took = state.view.since.elapsed().as_secs_f64();
        self.metrics.count_job(model, job, outcome.is_ok());
        let is_refused = outcome.as_ref().is_err_and(is_refusal);
        let failure = outcome.err().map(|error| format!("{} failed: {error:#}", Stage::Busy(job).word()));
        if job == Job::End {
            failure.into_iter().for_each(|failure| self.record_error(state, model, failure));
            (state.instance, state.view.host_bytes, state.needs_check) = (None, 0, false);
            (state.view.load_after, state.first_start_ended) = (back_off(state.crashes), true);
            return state.enter(Stage::Down);
        }
        let stage = match observed {
            Some(ObservedState::Stable(stage)) => stage,
            // The model is between states. Treat it as checkpointed, so the next wake restores it.
            Some(ObservedState::InTransition) => Stage::Checkpointed,
            Some(ObservedState::Dead(why)) => {
                return self.end_after_failure(state, model, failure.unwrap_or(why));
            }
            None => return self.end_after_failure(state, model, failure.unwrap_or_default()),
        };
        let Some(failure) = failure else {
            if let (Job::Wake, Some(since)) = (job, state.view().waiting_since) {
                self.metrics.time_wake(model, since.elapsed());
            }
            self.log(model, format_args!("{} after {took:.2} s", stage.word()));
            (state.last_error, state.first_start_ended, state.needs_check) = (None, true, false);
            (state.failed_loads, state.failed_unloads, state.view.unload_after) = (0, 0, Instant::now());
            state.swap_has_failed &= job != Job::Wake;
            return state.enter(stage);
        };
        match job {
            Job::Checkpoint | Job::Store => {
                state.failed_unloads += 1;
                state.view.unload_after = back_off(state.failed_unloads + 2);
            }
            // A refusal does not count towards a restart: its cause is outside the model, so a restart would not help.
            Job::Wake | Job::Fetch if is_refused => state.view.load_after = back_off(2),
            Job::Wake | Job::Fetch if state.failed_loads + 1 < MAX_FAILED_LOADS => {
                state.failed_loads += 1;
                state.view.load_after = back_off(2 * state.failed_loads - 1);
            }
            _ => return self.end_after_failure(state, model, failure),
        }
        self.record_error(state, model, failure);
        state.enter(stage);
    }

    fn end_after_failure(&self, state: &mut ModelState, model: usize, why: String) {
        let was_stable = state
            .instance
            .as_ref()
            .and_then(|instance| instance.uptime())
            .is_some_and(|time| time > STABLE_UPTIME);
        state.crashes = if was_stable { 1 } else { state.crashes + 1 };
        state.last_error = None;
        self.record_error(state, model, why);
        self.begin(state, model, Job::End);
    }

    fn end_all(&self) -> anyhow::Result<()> {
        let table = &self.runner.table;
        while table.states().iter().any(|state| matches!(state.view.stage, Stage::Busy(_))) {
            table.wait_for_change(POLL_PERIOD);
        }
        let instances: Vec<_> = table.states().iter().map(|state| state.instance.clone()).collect();
        thread::scope(|scope| {
            let end = |(model, instance)| {
                scope.spawn(move || self.runner.run(Job::End, Amount::Everything, model, instance))
            };
            let threads: Vec<_> = instances.into_iter().enumerate().map(end).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("ending does not panic"))
        })
    }
}
