//! Looks at a model that has no job, or whose job may have frozen, and finds out what has become of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::instance::{Instance, ObservedState};
use super::jobs::JobRunner;
use super::plan::{self, Job, Stage, View};

/// A server with no CUDA process is searched for one during its requests, and for this long after.
const AFTER_A_REQUEST: Duration = Duration::from_secs(1);

/// Updates the table for a model that another command has checkpointed or restored. Returns why it must be ended, if it
/// must. The lock can be released meanwhile, because only this thread changes the stage of a model that has no job.
pub fn look_at(runner: &Arc<JobRunner>, model: usize, views: &[View]) -> Option<String> {
    let (table, timeout) = (&runner.table, runner.table.config().health_timeout);
    let (instance, view, needs_check, would_not_leave) = {
        let state = &table.states()[model];
        (state.instance.clone()?, state.view(), state.needs_check, state.failed_unloads > 0)
    };
    let oldest_wait = plan::waiting_neighbours(views, model).filter_map(|other| other.waiting_since).min();
    let is_awaited = oldest_wait.is_some();
    let is_urgent = oldest_wait.is_some_and(|since| since.elapsed() > table.config().max_wait / 2);
    if let Stage::Busy(job) = view.stage {
        let is_swapping = matches!(job, Job::Checkpoint | Job::Wake);
        kill_if_frozen(runner, model, &instance, is_swapping && (is_awaited || view.waiting_since.is_some()));
        return None;
    }
    let holds_up = view.in_flight > 0 || view.waiting_since.is_some() || (is_awaited && would_not_leave);
    if let Some(why) = stopped_for_too_long(&instance, holds_up, timeout) {
        return Some(why);
    }
    let uses_gpu = uses_gpu(runner, &instance, &view);
    let observed = if needs_check { instance.observe_with_port_check() } else { instance.observe() };
    let state = &mut table.states()[model];
    state.needs_check &= !needs_check;
    state.view.gpus = Some(instance.gpus()).filter(|gpus| !gpus.is_empty()).unwrap_or(view.gpus);
    (state.view.host_bytes, state.view.kept, state.view.uses_gpu) =
        (instance.host_bytes(), instance.kept(), uses_gpu);
    match observed {
        ObservedState::Dead(why) => return Some(why),
        ObservedState::Stable(stage) if stage != state.view.stage => {
            state.log(format_args!("another command has left it {}", stage.word()));
            state.enter(stage);
        }
        ObservedState::Stable(Stage::Awake) => {
            state.admit_waiting();
            let (answers, is_busy) = (instance.answered.load(SeqCst), state.view.in_flight > 0);
            if state.health.begin_check(Instant::now()) {
                let may_have_stalled = state.stall.is_silent(answers, is_busy);
                check_health(
                    runner.clone(),
                    model,
                    instance.clone(),
                    state.model.health.clone(),
                    may_have_stalled,
                );
            }
            let is_in_the_way = if is_busy { view.is_draining && is_urgent } else { is_awaited };
            let verdict = state.health.verdict(answers, is_busy, is_in_the_way, timeout, Instant::now());
            return verdict.or_else(|| state.stall.verdict(timeout));
        }
        ObservedState::Stable(_) | ObservedState::InTransition => state.admit_waiting(),
    }
    None
}

/// For a model in a job, which then fails. Only a job that `holds_up` a request counts as frozen.
fn kill_if_frozen(runner: &JobRunner, model: usize, instance: &Instance, holds_up: bool) {
    let timeout = runner.table.config().health_timeout;
    let progress = holds_up.then(|| instance.progress()).flatten();
    let stopped = stopped_for_too_long(instance, holds_up, timeout);
    let state = &mut runner.table.states()[model];
    if let Some(why) = stopped.or(state.health.freeze(progress, timeout, Instant::now())) {
        state.record_error(why);
        instance.kill();
    }
}

fn stopped_for_too_long(instance: &Instance, is_wanted: bool, timeout: Duration) -> Option<String> {
    (instance.time_stopped(is_wanted) >= timeout)
        .then(|| format!("a signal has kept it stopped for {timeout:?}"))
}

/// A server may start CUDA at its first request. One that has answered without doing so is taken to need no GPU.
fn uses_gpu(runner: &JobRunner, instance: &Instance, view: &View) -> bool {
    let has_answered = instance.answered.load(SeqCst) > 0 && view.in_flight == 0;
    let may_have_started = view.in_flight > 0 || view.last_used.elapsed() < AFTER_A_REQUEST;
    if instance.members().is_empty()
        && may_have_started
        && instance.refresh_processes(&runner.settings).is_err()
    {
        return view.uses_gpu;
    }
    !instance.members().is_empty() || (view.uses_gpu && !has_answered)
}

fn check_health(
    runner: Arc<JobRunner>,
    model: usize,
    instance: Arc<Instance>,
    path: String,
    may_have_stalled: bool,
) {
    runner.runtime.clone().spawn(async move {
        let failure = runner.upstream.check_health(&instance, &path).await.err();
        if may_have_stalled && failure.is_none() {
            let tokens = runner.upstream.count_tokens(&instance).await;
            runner.table.states()[model].stall.record(tokens, Instant::now());
        }
        runner.table.states()[model].health.record(failure);
    });
}
