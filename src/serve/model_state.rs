//! One model's state, with its queued and in-flight requests.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::config::Model;
use super::health::{Health, Stall};
use super::instance::Instance;
use super::lock_file::LockFile;
use super::placement::Placement;
use super::plan::{Eagerness, Job, Stage, View};

/// A drain counts on across a break this short, as when the client that waits gives up and asks again.
const DRAIN_GAP: Duration = Duration::from_secs(10);

pub struct ModelState {
    pub model: Arc<Model>,
    /// `None` once a model that is no longer in the file has ended.
    pub lock_file: Option<Arc<LockFile>>,
    pub is_removed: bool,
    /// `view.waiting_since` is always `None` here. `ModelState::view` fills it in from the queue.
    pub view: View,
    /// When the view's order was given.
    pub ordered_at: Instant,
    pub instance: Option<Arc<Instance>>,
    /// From when a start is due until its instance has ended.
    pub placement: Option<Placement>,
    pub health: Health,
    pub stall: Stall,
    /// From when its open requests first held something up, to when they last did.
    drain: Option<Range<Instant>>,
    /// The entries of its server's own `/v1/models`, when last seen.
    pub served: Vec<Map<String, Value>>,
    /// The aliases that its server has ever listed as adapters.
    pub adapters: BTreeSet<String>,
    /// A request to the model failed. It gets no more until the supervisor has checked that it is alive.
    pub needs_check: bool,
    /// How many starts in a row failed, or died soon after.
    pub crashes: u32,
    /// How many wakes and fetches in a row failed.
    pub failed_loads: u32,
    /// How many checkpoints and moves to the store in a row failed.
    pub failed_unloads: u32,
    /// How many of those were checkpoints that no check had refused.
    pub failed_parkings: u32,
    /// Its next wake is a job of its own, which shows whose the failure is.
    pub swap_has_failed: bool,
    pub last_error: Option<String>,
    pub waiting: BTreeMap<u64, Waiter>,
    /// When a request last stopped waiting without having been admitted.
    pub last_left_queue: Option<Instant>,
    /// The request in flight must stay the only one.
    is_exclusive: bool,
}

pub struct Waiter {
    pub since: Instant,
    pub is_exclusive: bool,
    /// Of its body.
    pub bytes: u64,
    pub sender: oneshot::Sender<Arc<Instance>>,
}

impl ModelState {
    pub fn new(model: Model, lock_file: Arc<LockFile>) -> Self {
        let now = Instant::now();
        let mut state = Self {
            model: Arc::new(model.clone()),
            lock_file: Some(lock_file),
            is_removed: false,
            view: View { is_pinned: model.is_pinned, uses_gpu: model.may_use_gpus(), ..View::new(now) },
            ordered_at: now,
            instance: None,
            placement: None,
            health: Health::default(),
            stall: Stall::default(),
            drain: None,
            served: Vec::new(),
            adapters: BTreeSet::new(),
            needs_check: false,
            crashes: 0,
            failed_loads: 0,
            failed_unloads: 0,
            failed_parkings: 0,
            swap_has_failed: false,
            last_error: None,
            waiting: BTreeMap::new(),
            last_left_queue: None,
            is_exclusive: false,
        };
        state.follow(model);
        state
    }

    /// Takes up settings that need no new start. A pin that a route has changed stays, unless the file's changes too.
    pub fn follow(&mut self, model: Model) {
        let view = &mut self.view;
        (view.idle, view.min_stay, view.priority) = (model.idle, model.min_stay, model.priority);
        if model.is_pinned != self.model.is_pinned {
            view.is_pinned = model.is_pinned;
        }
        self.model = Arc::new(model);
    }

    pub fn eagerness_unless_lazy(&self, eagerness: Eagerness) -> Eagerness {
        if self.is_removed || (self.model.is_lazy && !self.view.is_pinned) {
            Eagerness::Never
        } else {
            eagerness
        }
    }

    pub fn view(&self) -> View {
        let oldest = self.waiting.values().next().map(|waiter| waiter.since);
        View { waiting_since: self.is_paused().then_some(self.view.since).or(oldest), ..self.view.clone() }
    }

    pub fn enter(&mut self, stage: Stage) {
        (self.view.stage, self.view.since, self.view.is_draining) = (stage, Instant::now(), false);
        self.health = Health::default();
        self.drop_order_if_met();
        self.admit_waiting();
    }

    /// For each plan.
    pub fn set_draining(&mut self, is_draining: bool) {
        let now = Instant::now();
        self.view.is_draining = is_draining;
        self.drain.take_if(|drain| self.view.in_flight == 0 || now > drain.end + DRAIN_GAP);
        if is_draining || (self.drain.is_some() && self.view.stage != Stage::Awake) {
            self.drain.get_or_insert(now..now).end = now;
        }
    }

    /// Its open requests have outlasted `limit`, and have had some time to go on since any earlier pause. One that is
    /// failing is restarted instead of paused.
    pub fn has_drained_for(&self, limit: Duration) -> bool {
        self.view.is_draining
            && self.view.order != Some(Job::End)
            && self.drain.as_ref().is_some_and(|drain| drain.start.elapsed() > limit)
            && self.view.since.elapsed() > limit / 8
            && !self.health.is_failing()
    }

    /// serve or another command has checkpointed it during a request, which then waits for a wake too.
    pub fn is_paused(&self) -> bool {
        self.view.in_flight > 0 && matches!(self.view.stage, Stage::Checkpointed | Stage::Stored)
    }

    /// A client that was turned away within `time` is likely to come back.
    pub fn is_asked_for(&self, time: Duration) -> bool {
        !self.waiting.is_empty() || self.last_left_queue.is_some_and(|left| left.elapsed() < time)
    }

    pub fn waiting_bytes(&self) -> u64 {
        self.waiting.values().map(|waiter| waiter.bytes).sum()
    }

    /// `job` is a checkpoint or an end. It follows the requests in flight, and new ones wait for it.
    pub fn order(&mut self, job: Job) {
        if self.view.order != Some(Job::End) {
            (self.view.order, self.ordered_at) = (Some(job), Instant::now());
        }
        self.drop_order_if_met();
    }

    fn drop_order_if_met(&mut self) {
        let is_off_gpu =
            matches!(self.view.stage, Stage::Checkpointed | Stage::Stored) && self.view.kept.is_none();
        let has_nothing_to_park = is_off_gpu || !self.view.uses_gpu;
        let is_down = self.view.stage == Stage::Down;
        self.view.order.take_if(|job| is_down || (*job == Job::Checkpoint && has_nothing_to_park));
        if is_down && self.is_removed {
            self.lock_file = None;
        }
    }

    pub fn log(&self, text: impl std::fmt::Display) {
        tracing::info!("{}: {text}", self.model.name);
    }

    pub fn record_error(&mut self, error: String) {
        if self.last_error.as_ref() != Some(&error) {
            self.log(&error);
        }
        self.last_error = Some(error);
    }

    /// The names that its server has listed.
    pub fn served_names(&self) -> impl Iterator<Item = &str> {
        self.served.iter().filter_map(|entry| entry.get("id")?.as_str())
    }

    /// Why a request that comes now has to wait, in a word.
    pub fn reason_to_wait(&self) -> Option<&'static str> {
        let is_alone = self.is_exclusive && self.view.in_flight > 0;
        match self.view.stage {
            Stage::Awake if self.view.is_draining || self.view.order.is_some() => Some("draining"),
            Stage::Awake if self.needs_check => Some("checking"),
            Stage::Awake => is_alone.then_some("retrying"),
            stage => Some(stage.word()),
        }
    }

    /// Counts a request as in flight, if it may go to the model now.
    pub fn admit(&mut self, is_exclusive: bool) -> Option<Arc<Instance>> {
        let may_go = self.reason_to_wait().is_none() && !(is_exclusive && self.view.in_flight > 0);
        let instance = self.instance.clone().filter(|_| may_go)?;
        (self.view.in_flight, self.is_exclusive) = (self.view.in_flight + 1, is_exclusive);
        Some(instance)
    }

    /// Admits the queued requests in their order, as far as it can. They become in flight under the lock, so the model
    /// cannot be checkpointed again before it has served them.
    pub fn admit_waiting(&mut self) {
        // After each request that went alone, those that need not get a turn.
        if self.is_exclusive && self.reason_to_wait().is_none() {
            let others =
                Vec::from_iter(self.waiting.iter().filter(|(_, it)| !it.is_exclusive).map(|(id, _)| *id));
            for id in others {
                if let Some(instance) = self.admit(false) {
                    self.waiting.remove(&id).map(|waiter| waiter.sender.send(instance));
                }
            }
        }
        while let Some(is_exclusive) = self.waiting.values().next().map(|waiter| waiter.is_exclusive)
            && let Some(instance) = self.admit(is_exclusive)
            && let Some((_, waiter)) = self.waiting.pop_first()
        {
            let _ = waiter.sender.send(instance);
        }
    }
}
