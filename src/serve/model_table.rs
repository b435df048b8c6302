//! Each model's state, with its queued and in-flight requests. No caller holds the table's lock for long.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::config::{Config, Model};
use super::instance::Instance;
use super::plan::{Stage, View};
use super::rejection::Rejection;

pub struct ModelTable {
    pub config: Config,
    states: Mutex<Vec<ModelState>>,
    has_changed: Mutex<bool>,
    changed: Condvar,
    next_request_id: AtomicU64,
    is_closed: AtomicBool,
}

pub struct ModelState {
    /// `view.waiting_since` is always `None` here. `ModelState::view` fills it in from the queue.
    pub view: View,
    pub instance: Option<Arc<Instance>>,
    /// A request to the model failed. It gets no more until the supervisor has checked that it is alive.
    pub needs_check: bool,
    /// How many starts in a row failed, or died soon after.
    pub crashes: u32,
    /// How many wakes and fetches in a row failed.
    pub failed_loads: u32,
    /// How many checkpoints and moves to the store in a row failed.
    pub failed_unloads: u32,
    /// Its next wake is a job of its own, which shows whose the failure is.
    pub swap_has_failed: bool,
    pub last_error: Option<String>,
    /// True once the model's first start has succeeded or failed.
    pub first_start_ended: bool,
    waiting: BTreeMap<u64, Waiter>,
}

struct Waiter {
    since: Instant,
    sender: oneshot::Sender<Arc<Instance>>,
}

impl ModelState {
    fn new(model: &Model) -> Self {
        let now = Instant::now();
        let view = View {
            stage: Stage::Down,
            since: now,
            waiting_since: None,
            in_flight: 0,
            last_used: now,
            is_draining: false,
            load_after: now,
            unload_after: now,
            gpus: BTreeSet::new(),
            host_bytes: 0,
            kept: None,
            idle: model.idle,
            min_stay: model.min_stay,
        };
        let waiting = BTreeMap::new();
        Self {
            view,
            instance: None,
            needs_check: false,
            crashes: 0,
            failed_loads: 0,
            failed_unloads: 0,
            swap_has_failed: false,
            last_error: None,
            first_start_ended: false,
            waiting,
        }
    }

    pub fn view(&self) -> View {
        // Another command may checkpoint the model during a request. That request then waits for a wake too.
        let is_interrupted =
            self.view.in_flight > 0 && matches!(self.view.stage, Stage::Checkpointed | Stage::Stored);
        let oldest = self.waiting.values().next().map(|waiter| waiter.since);
        View { waiting_since: is_interrupted.then_some(self.view.since).or(oldest), ..self.view.clone() }
    }

    pub fn queue_depth(&self) -> usize {
        self.waiting.len()
    }

    pub fn enter(&mut self, stage: Stage) {
        (self.view.stage, self.view.since, self.view.is_draining) = (stage, Instant::now(), false);
        self.admit_waiting();
    }

    fn accepting_instance(&self) -> Option<Arc<Instance>> {
        self.instance
            .clone()
            .filter(|_| self.view.stage == Stage::Awake && !self.view.is_draining && !self.needs_check)
    }

    /// Admits every queued request, if the model accepts requests. They all become in flight under the lock, so the
    /// model cannot be checkpointed again before it has served them.
    pub fn admit_waiting(&mut self) {
        let Some(instance) = self.accepting_instance() else { return };
        self.view.in_flight += self.waiting.len();
        std::mem::take(&mut self.waiting)
            .into_values()
            .for_each(|waiter| _ = waiter.sender.send(instance.clone()));
    }
}

/// Decides whether a request may wait for its model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    Normal,
    /// A request that is being sent again. It was admitted once, so `max_queue` does not apply.
    Retry,
    /// A request that neither wakes the model nor resets its idle timer.
    Probe,
}

/// Counts a request as queued, and then as in flight, until it is dropped. serve never checkpoints a model that has a
/// request in flight.
pub struct RequestGuard {
    table: Arc<ModelTable>,
    model: usize,
    id: u64,
    kind: RequestKind,
}

impl ModelTable {
    pub fn new(config: Config) -> Self {
        Self {
            states: Mutex::new(config.models.iter().map(ModelState::new).collect()),
            config,
            has_changed: Mutex::new(false),
            changed: Condvar::new(),
            next_request_id: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        }
    }

    pub fn states(&self) -> MutexGuard<'_, Vec<ModelState>> {
        self.states.lock()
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

    /// Waits until the model is awake, for at most `max_wait`, and counts the request as in flight.
    pub async fn admit(
        self: &Arc<Self>,
        model: usize,
        kind: RequestKind,
    ) -> Result<(RequestGuard, Arc<Instance>), Rejection> {
        let (id, (sender, receiver)) = (self.next_request_id.fetch_add(1, SeqCst), oneshot::channel());
        let guard = || RequestGuard { table: self.clone(), model, id, kind };
        {
            let state = &mut self.states()[model];
            if let Some(instance) = state.accepting_instance() {
                state.view.in_flight += 1;
                return Ok((guard(), instance));
            }
            self.check_wait(state, model, kind)?;
            state.waiting.insert(id, Waiter { since: Instant::now(), sender });
            if state.waiting.len() == 1 {
                self.notify_supervisor();
            }
        }
        let guard = guard();
        match tokio::time::timeout(self.config.max_wait, receiver).await {
            Ok(Ok(instance)) => Ok((guard, instance)),
            _ => {
                let why = format!("did not come up within {:?}", self.config.max_wait);
                Err(self.unavailable(&self.states()[model], model, &why))
            }
        }
    }

    fn check_wait(&self, state: &ModelState, model: usize, kind: RequestKind) -> Result<(), Rejection> {
        if kind == RequestKind::Probe {
            Err(self.unavailable(state, model, "is not woken by a request like this"))
        } else if state.view.load_after > Instant::now() + self.config.max_wait {
            Err(self.unavailable(state, model, "keeps failing, and is not due for another try yet"))
        } else if kind == RequestKind::Normal && state.waiting.len() >= self.config.max_queue {
            Err(Rejection::queue_full(&self.config.models[model].name, self.config.max_queue))
        } else {
            Ok(())
        }
    }

    fn unavailable(&self, state: &ModelState, model: usize, why: &str) -> Rejection {
        let (name, stage) = (&self.config.models[model].name, state.view.stage.word());
        let last_error =
            state.last_error.as_ref().map_or(String::new(), |last_error| format!(": {last_error}"));
        let retry_after = state.view.load_after.saturating_duration_since(Instant::now());
        Rejection::unavailable(format!("{name} {why}; it is {stage}{last_error}"), retry_after)
    }
}

impl RequestGuard {
    /// Asks the supervisor to check whether the model is alive, because it failed this request.
    pub fn report_failure(&self) {
        self.table.states()[self.model].needs_check = true;
        self.table.notify_supervisor();
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let state = &mut self.table.states()[self.model];
        let is_last = if state.waiting.remove(&self.id).is_some() {
            state.waiting.is_empty()
        } else {
            state.view.in_flight -= 1;
            if self.kind != RequestKind::Probe {
                state.view.last_used = Instant::now();
            }
            state.view.in_flight == 0 && state.view.is_draining
        };
        if is_last {
            self.table.notify_supervisor();
        }
    }
}
