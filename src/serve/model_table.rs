//! Every model's state, and the admission of requests. No caller holds the table's lock for long.
//!
//! A model keeps its index for as long as serve runs, even after a reload has removed it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use tokio::sync::oneshot;

use super::config::Config;
use super::instance::Instance;
use super::model_state::{ModelState, Waiter};
use super::plan;
use super::rejection::Rejection;

const JOBS_KEPT: usize = 200;

pub struct ModelTable {
    config: Mutex<Arc<Config>>,
    states: Mutex<Vec<ModelState>>,
    history: Mutex<VecDeque<PastJob>>,
    has_changed: Mutex<bool>,
    changed: Condvar,
    next_request_id: AtomicU64,
    is_closed: AtomicBool,
}

#[derive(Clone, Serialize)]
pub struct PastJob {
    pub model: String,
    pub kind: &'static str,
    /// In seconds since 1970.
    pub ended: f64,
    pub seconds: f64,
    pub failed: bool,
}

/// Decides whether and how a request waits for its model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    Normal,
    /// It was admitted once and never reached the model, so `max_queue` does not apply.
    Retry,
    /// The model died while it had this one. It may be the cause, so it goes again with no other in flight.
    Suspect,
    /// A request that neither wakes the model nor resets its idle timer.
    Probe,
}

/// How long a request has waited for its model, and first for what.
#[derive(Default)]
pub struct Wait {
    earlier: Duration,
    since: Option<Instant>,
    pub reason: Option<&'static str>,
}

impl Wait {
    pub fn time(&self) -> Duration {
        self.earlier + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

/// Counts a request as queued, and then as in flight, until it is dropped.
pub struct RequestGuard {
    table: Arc<ModelTable>,
    model: usize,
    id: u64,
    kind: RequestKind,
}

impl ModelTable {
    /// It has no model until a reload has added them.
    pub fn new(config: Arc<Config>) -> Self {
        let (states, history, has_changed, changed, next_request_id, is_closed) = Default::default();
        Self { config: Mutex::new(config), states, history, has_changed, changed, next_request_id, is_closed }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    pub fn set_config(&self, config: Arc<Config>) {
        *self.config.lock() = config;
    }

    pub fn states(&self) -> MutexGuard<'_, Vec<ModelState>> {
        self.states.lock()
    }

    /// The file's names come before those that a server has listed, such as its LoRA adapters.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        let states = self.states();
        let find =
            |has_it: &dyn Fn(&ModelState) -> bool| states.iter().position(|it| !it.is_removed && has_it(it));
        find(&|state| state.model.names().any(|own| own == name))
            .or_else(|| find(&|state| state.served_names().any(|own| own == name)))
    }

    pub fn only_model(&self) -> Option<usize> {
        let states = self.states();
        let mut models = (0..states.len()).filter(|model| !states[*model].is_removed);
        models.next().filter(|_| models.next().is_none())
    }

    pub fn remember(&self, job: PastJob) {
        let mut history = self.history.lock();
        history.truncate(JOBS_KEPT - 1);
        history.push_front(job);
    }

    /// Newest first.
    pub fn history(&self) -> VecDeque<PastJob> {
        self.history.lock().clone()
    }

    pub fn notify_supervisor(&self) {
        *self.has_changed.lock() = true;
        self.changed.notify_all();
    }

    pub fn wait_for_change(&self, limit: Duration) {
        let mut has_changed = self.has_changed.lock();
        self.changed.wait_while_for(&mut has_changed, |has_changed| !*has_changed, limit);
        *has_changed = false;
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.notify_supervisor();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Waits until the model is awake, for at most `max_wait`, and counts the request as in flight. Its body has `bytes`.
    pub async fn admit(
        self: &Arc<Self>,
        model: usize,
        kind: RequestKind,
        bytes: u64,
        wait: &mut Wait,
    ) -> Result<(RequestGuard, Arc<Instance>), Rejection> {
        let (config, since, is_exclusive) = (self.config(), Instant::now(), kind == RequestKind::Suspect);
        let id = self.next_request_id.fetch_add(1, SeqCst);
        let guard = || RequestGuard { table: self.clone(), model, id, kind };
        let (sender, mut receiver) = oneshot::channel();
        {
            let mut states = self.states();
            let state = &mut states[model];
            if let Some(instance) = state.waiting.is_empty().then(|| state.admit(is_exclusive)).flatten() {
                return Ok((guard(), instance));
            }
            wait.reason = wait.reason.or(state.reason_to_wait()).or(Some("retrying"));
            check_wait(&states, model, kind, bytes, &config)?;
            states[model].waiting.insert(id, Waiter { since, is_exclusive, bytes, sender });
            if states[model].waiting.len() == 1 {
                self.notify_supervisor();
            }
        }
        let guard = guard();
        wait.since = Some(since);
        let admitted = loop {
            let admitted = tokio::time::timeout(config.max_wait, &mut receiver).await;
            // After a crash those that it caught go one at a time, which may take longer.
            let is_moving = |state: &ModelState| {
                matches!(state.reason_to_wait(), None | Some("retrying"))
                    && state.view.last_used.elapsed() < config.max_wait
            };
            if admitted.is_ok() || !is_exclusive || !is_moving(&self.states()[model]) {
                break admitted;
            }
        };
        (wait.earlier, wait.since) = (wait.time(), None);
        match admitted {
            Ok(Ok(instance)) => Ok((guard, instance)),
            _ => {
                let states = self.states();
                let why = format!("did not come up within {:?}{}", config.max_wait, holdup(&states, model));
                Err(unavailable(&states[model], &why))
            }
        }
    }
}

/// Names the model that this one waits for, if there is one.
fn holdup(states: &[ModelState], model: usize) -> String {
    let views = Vec::from_iter(states.iter().map(ModelState::view));
    plan::in_the_way(&views, model).map_or(String::new(), |other| {
        format!(", behind {}, which is {}", states[other].model.name, views[other].stage.word())
    })
}

fn check_wait(
    states: &[ModelState],
    model: usize,
    kind: RequestKind,
    bytes: u64,
    config: &Config,
) -> Result<(), Rejection> {
    let state = &states[model];
    // No more than all the queues leave over, so that models that do not come up leave room for those that do.
    let takes_too_much = || {
        let all: u64 = states.iter().map(ModelState::waiting_bytes).sum();
        !state.waiting.is_empty() && state.waiting_bytes() + all + 2 * bytes > config.max_buffered()
    };
    if state.is_removed {
        Err(Rejection::no_such_model(&state.model.name))
    } else if kind == RequestKind::Probe {
        Err(unavailable(state, "is not woken by a request like this"))
    } else if state.view.load_after > Instant::now() + config.max_wait {
        Err(unavailable(state, "keeps failing, and is not due for another try yet"))
    } else if kind == RequestKind::Normal && state.waiting.len() >= config.max_queue {
        Err(Rejection::queue_full(&state.model.name, config.max_queue))
    } else if kind == RequestKind::Normal && takes_too_much() {
        Err(Rejection::buffers_full(state.waiting_bytes()))
    } else {
        Ok(())
    }
}

pub fn unavailable(state: &ModelState, why: &str) -> Rejection {
    let (name, stage) = (&state.model.name, state.view.stage.word());
    let cause = state.last_error.as_ref().map_or(String::new(), |error| format!(": {error}"));
    let retry_after =
        state.view.load_after.max(state.view.displace_after).saturating_duration_since(Instant::now());
    Rejection::unavailable(format!("{name} {why}; it is {stage}{cause}"), retry_after)
}

impl RequestGuard {
    /// Asks the supervisor to check whether the model is alive, because it failed this request.
    pub fn report_failure(&self) {
        let state = &mut self.table.states()[self.model];
        state.needs_check = true;
        state.health.doubt();
        self.table.notify_supervisor();
    }

    /// For an answer with a 5xx status.
    pub fn doubt_health(&self) {
        self.table.states()[self.model].health.doubt();
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let state = &mut self.table.states()[self.model];
        let is_last = if state.waiting.remove(&self.id).is_some() {
            state.last_left_queue = Some(Instant::now());
            state.waiting.is_empty()
        } else {
            state.view.in_flight -= 1;
            if self.kind != RequestKind::Probe {
                state.view.last_used = Instant::now();
            }
            state.view.in_flight == 0 && state.view.is_draining
        };
        state.admit_waiting();
        if is_last {
            self.table.notify_supervisor();
        }
    }
}
