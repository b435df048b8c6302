//! The thread that watches the models, starts each job that the plan asks for, and records its outcome.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow};
use rustix::process::WaitOptions;

use super::deadlines;
use super::instance::{Instance, ObservedState};
use super::jobs::JobRunner;
use super::metrics::ServeMetrics;
use super::model_state::ModelState;
use super::model_table::PastJob;
use super::outcome::MustEnd;
use super::plan::{self, Eagerness, Job, Stage, View};
use super::room::Room;
use super::{moving, placement, watch};
use crate::abi::cuda::GpuPair;
use crate::ops::options::Amount;
use crate::snapshot::reaper::exit_code;

/// How often the supervisor checks for dead models and expired timers. A request notifies it at once.
const POLL_PERIOD: Duration = Duration::from_millis(100);
/// glibc would keep every page that a burst of requests has touched.
const TRIM_PERIOD: Duration = Duration::from_secs(10);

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
    let mut known = supervisor.views().len();
    (0..known).try_for_each(|model| supervisor.adopt(model))?;
    let thread = thread::Builder::new().name("supervisor".to_owned()).spawn(move || {
        let table = &supervisor.runner.table;
        // A panic exits serve, because no model could wake without this thread. The next serve adopts the models.
        let work = AssertUnwindSafe(|| {
            let mut trimmed_at = Instant::now();
            while !table.is_closed() {
                if trimmed_at.elapsed() > TRIM_PERIOD {
                    // SAFETY: it only gives free pages back.
                    unsafe { libc::malloc_trim(0) };
                    trimmed_at = Instant::now();
                }
                let count = supervisor.views().len();
                // After an error its start fails in the same way, and reports it.
                (std::mem::replace(&mut known, count)..count).for_each(|added| _ = supervisor.adopt(added));
                supervisor.observe_models();
                supervisor.place_models(count);
                supervisor.follow_plan();
                table.wait_for_change(POLL_PERIOD);
            }
        });
        catch_unwind(work).unwrap_or_else(|_| std::process::exit(1));
        if table.config().keep_models { Ok(()) } else { supervisor.end_all() }
    });
    Ok(thread?)
}

fn catch_panic(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("an internal error; please report it")))
}

impl Supervisor {
    fn views(&self) -> Vec<View> {
        self.runner.table.states().iter().map(ModelState::view).collect()
    }

    fn adopt(&self, model: usize) -> anyhow::Result<()> {
        if let Some(instance) = self.runner.find_adoptable(model)? {
            let state = &mut self.runner.table.states()[model];
            state.log(format_args!("adopting pid {}", instance.session));
            state.instance = Some(Arc::new(instance));
            self.begin(state, model, Job::Start);
        }
        Ok(())
    }

    /// Reaps every child that has exited. That includes orphans, which serve inherits as pid 1 of a container.
    fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let has_pid = |state: &&ModelState| {
                state.instance.as_ref().is_some_and(|known| known.session == pid.as_raw_pid())
            };
            let log =
                |state: &&ModelState| state.log(format_args!("it exited with code {}", exit_code(status)));
            self.runner.table.states().iter().find(has_pid).inspect(log);
        }
    }

    fn observe_models(&self) {
        self.reap();
        let views = self.views();
        for model in 0..views.len() {
            let lock_file = self.runner.table.states()[model].lock_file.clone();
            // If this fails, the next poll tries again.
            let _ = lock_file.map(|file| file.renew(&self.runner.settings));
            if let Some(why) = watch::look_at(&self.runner, model, &views) {
                let state = &mut self.runner.table.states()[model];
                let MustEnd = state.fail(why);
                self.begin(state, model, Job::End);
            }
        }
    }

    /// Gives GPUs to each model whose start is due, one after another.
    fn place_models(&self, count: usize) {
        for index in 0..count {
            let is_due = |state: &ModelState| {
                let is_wanted = !state.waiting.is_empty() || state.view.eagerness != Eagerness::Never;
                state.view.stage == Stage::Down && state.placement.is_none() && is_wanted
            };
            let model =
                Some(&self.runner.table.states()[index]).filter(|it| is_due(it)).map(|it| it.model.clone());
            let Some(model) = model else { continue };
            let placed = placement::place(&model, &self.views());
            let state = &mut self.runner.table.states()[index];
            match placed {
                Ok(_) if !Arc::ptr_eq(&model, &state.model) => {}
                Ok(placement) => {
                    (state.view.gpus, state.placement) = (placement.gpus.clone(), Some(placement))
                }
                Err(error) => state.record_error(format!("cannot choose its GPUs: {error:#}")),
            }
        }
    }

    fn room(&self) -> Room<'_> {
        let (max_wait, states) = (self.runner.table.config().max_wait, self.runner.table.states());
        let mut views = deadlines::views_for_plan(&states, max_wait);
        for (view, state) in views.iter_mut().zip(states.iter()) {
            if view.stage == Stage::Down && state.placement.is_none() {
                view.load_after = Instant::now() + POLL_PERIOD;
            }
        }
        Room {
            views,
            instances: states.iter().map(|state| state.instance.clone()).collect(),
            models: states.iter().map(|state| state.model.clone()).collect(),
            settings: &self.runner.settings,
        }
    }

    fn follow_plan(&self) {
        let (table, room) = (&self.runner.table, self.room());
        let moves = |model| Some((model, moving::destination(&room, model)?));
        if let Some((model, device_map)) = (0..room.views.len()).find_map(moves) {
            self.begin_move(&mut table.states()[model], model, device_map);
            return table.notify_supervisor();
        }
        let shortage = |model, leaving: &[usize]| room.shortage(model, leaving);
        let is_crowded = |model| room.lacking(model).is_some_and(|bytes| bytes > 0);
        let plan = plan::plan(&room.views, Instant::now(), table.config().host_memory, shortage, is_crowded);
        // With 0 lacking, the shortage is one that this figure misses.
        let lacking = plan.makes_room_for.and_then(|model| room.lacking(model)).filter(|bytes| *bytes > 0);

        let (max_wait, mut states) = (table.config().max_wait, table.states());
        plan.blocked.into_iter().for_each(|(model, why)| states[model].record_error(why));
        for (model, view) in room.views.iter().enumerate() {
            let arriving = plan.makes_room_for.filter(|arriving| !states[*arriving].swap_has_failed);
            let state = &mut states[model];
            let job = plan.jobs.iter().find(|(chosen, _)| *chosen == model).map(|(_, job)| *job);
            // A request may have been admitted since the plan was made. The checkpoint then waits for it.
            let got_request = job == Some(Job::Checkpoint)
                && state.view.stage == Stage::Awake
                && state.view.in_flight > 0
                && !state.has_drained_for(max_wait / 2);
            state.set_draining(plan.draining.contains(&model) || got_request);
            if job.is_some() || (state.view.is_draining && state.view.in_flight < view.in_flight) {
                table.notify_supervisor();
            }
            // A reload may have come since, too.
            match (
                job.filter(|_| !got_request && Arc::ptr_eq(&state.model, &room.models[model])),
                arriving.zip(lacking),
            ) {
                (Some(Job::Checkpoint), _) if plan.makes_room_for.is_some() && state.cannot_be_parked() => {
                    state.log("it cannot be parked, and is ended for the model that waits");
                    state.view.eagerness = state.eagerness_unless_lazy(Eagerness::IntoFreeRoom);
                    state.order(Job::End);
                }
                (Some(Job::Checkpoint), Some((arriving, bytes))) if room.can_swap(model, arriving, bytes) => {
                    self.begin_swap(&mut states, model, arriving)
                }
                (Some(job), _) => {
                    let on_each_gpu = |bytes: u64| Amount::UpTo(bytes.saturating_mul(view.gpus.len() as u64));
                    self.begin_freeing(lacking.map_or(Amount::Everything, on_each_gpu), state, model, job)
                }
                (None, _) => state.admit_waiting(),
            }
        }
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

    fn begin_move(&self, state: &mut ModelState, model: usize, device_map: Vec<GpuPair>) {
        let Some(instance) = state.instance.clone() else { return };
        state.view.gpus = moving::gpus_touched(&state.view, &device_map);
        state.enter(Stage::Busy(Job::Wake));
        let this = self.clone();
        thread::spawn(move || {
            let outcome = catch_panic(|| this.runner.wake_along(device_map, &instance));
            // Even after a refusal, which may last, and would then keep it from the GPUs that it has.
            instance.cannot_move.store(outcome.is_err(), SeqCst);
            this.runner.table.states()[model].view.gpus = instance.gpus();
            this.finish(model, Job::Wake, outcome.context("on other GPUs"));
            this.runner.table.notify_supervisor();
            this.runner.start_helpers(&instance);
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
                    this.runner.table.states()[arriving]
                        .log(format_args!("the switch to it failed: {error:#}"));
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
        let table = &self.runner.table;
        let instance = table.states()[model].instance.clone();
        let observed = instance.as_deref().map(Instance::observe);
        let state = &mut table.states()[model];
        let (name, failed, seconds) =
            (state.model.name.clone(), outcome.is_err(), state.view.since.elapsed().as_secs_f64());
        self.metrics.count_job(&name, job, !failed);
        if let (Job::Wake, false, Some(since)) = (job, failed, state.view().waiting_since) {
            self.metrics.time_wake(&name, since.elapsed());
        }
        let ended = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        table.remember(PastJob { model: name, kind: Stage::Busy(job).word(), ended, seconds, failed });
        if let Some(MustEnd) = state.finish(job, outcome, observed) {
            self.begin(state, model, Job::End);
        }
    }

    fn end_all(&self) -> anyhow::Result<()> {
        let table = &self.runner.table;
        let closed_at = Instant::now();
        // A job that has frozen ends with its model.
        let is_busy = |state: &ModelState| match state.view.stage {
            Stage::Busy(Job::Start | Job::End) => true,
            stage => matches!(stage, Stage::Busy(_)) && closed_at.elapsed() < table.config().health_timeout,
        };
        while table.states().iter().any(is_busy) {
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
