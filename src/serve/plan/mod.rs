//! Decides which jobs to run next. It has no side effects, so the policy can be tested without processes.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::abi::cuda::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Start,
    Checkpoint,
    Wake,
    Store,
    Fetch,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Down,
    Awake,
    Checkpointed,
    Stored,
    Busy(Job),
}

impl Stage {
    pub const ALL: [(Self, &str); 10] = [
        (Self::Down, "down"),
        (Self::Busy(Job::Start), "starting"),
        (Self::Awake, "awake"),
        (Self::Busy(Job::Checkpoint), "parking"),
        (Self::Checkpointed, "parked"),
        (Self::Busy(Job::Wake), "waking"),
        (Self::Busy(Job::Store), "storing"),
        (Self::Stored, "stored"),
        (Self::Busy(Job::Fetch), "fetching"),
        (Self::Busy(Job::End), "ending"),
    ];

    /// The state as users see it, in /health, the metrics and the log.
    pub fn word(self) -> &'static str {
        Self::ALL.into_iter().find(|(stage, _)| *stage == self).map_or("", |(_, word)| word)
    }

    pub fn is_up(self) -> bool {
        !matches!(self, Self::Down | Self::Busy(Job::Start | Job::End))
    }
}

/// What the policy knows of a model.
#[derive(Clone, Debug)]
pub struct View {
    pub stage: Stage,
    /// When the model reached that stage.
    pub since: Instant,
    /// When the oldest request that waits for the model arrived.
    pub waiting_since: Option<Instant>,
    pub in_flight: usize,
    pub last_used: Instant,
    pub is_draining: bool,
    /// The earliest time for a start, a wake or a fetch. A failure moves it into the future.
    pub load_after: Instant,
    /// The same for a checkpoint or a move to the store.
    pub unload_after: Instant,
    /// Empty until the model has run.
    pub gpus: BTreeSet<Uuid>,
    /// The host memory that the model's images take. For a stored model, what they would take once fetched.
    pub host_bytes: u64,
    /// For a checkpointed model that has kept its context: the memory that it could free without losing that.
    pub kept: Option<u64>,
    pub idle: Option<Duration>,
    pub min_stay: Duration,
}

impl View {
    fn holds_gpu(&self) -> bool {
        self.stage == Stage::Awake || (self.stage == Stage::Checkpointed && self.kept.is_some())
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub jobs: Vec<(usize, Job)>,
    /// The model that a checkpoint among `jobs` makes room for. Without one, it frees everything.
    pub makes_room_for: Option<usize>,
    /// Awake models that get no new requests, and are checkpointed once their open ones have ended.
    pub draining: Vec<usize>,
    /// Models that would not fit even with every other one checkpointed, and why.
    pub blocked: Vec<(usize, String)>,
}

/// Says why a model would not fit on its GPUs if the listed models were checkpointed. `None` if it would fit.
pub trait Shortage: Fn(usize, &[usize]) -> Option<String> {}
impl<F: Fn(usize, &[usize]) -> Option<String>> Shortage for F {}

/// `is_crowded` says whether a checkpointed model would have too little room to grow if it woke now.
pub fn plan(
    views: &[View],
    now: Instant,
    host_memory: Option<u64>,
    shortage: impl Shortage,
    is_crowded: impl Fn(usize) -> bool,
) -> Plan {
    let mut plan = Plan { jobs: moves_in_host_memory(views, now, host_memory), ..Plan::default() };
    // A model leaves the GPU wholly before it is stored.
    let to_be_stored = plan.jobs.pop_if(|(model, job)| *job == Job::Store && views[*model].kept.is_some());
    // Only one job uses the GPUs at a time, because vLLM fails if free GPU memory changes while it starts.
    let uses_gpu =
        |view: &View| matches!(view.stage, Stage::Busy(Job::Start | Job::Checkpoint | Job::Wake | Job::End));
    if !views.iter().any(uses_gpu) {
        let job = next_gpu_job(views, now, shortage, is_crowded, &mut plan).or_else(|| {
            Some((to_be_stored.map(|(model, _)| model).or_else(|| first_idle(views, now))?, Job::Checkpoint))
        });
        plan.jobs.extend(job);
    }
    // A model keeps draining during a short job on another GPU. Otherwise a busy one would admit new requests during
    // each such job, and never reach zero.
    let mut running =
        views.iter().map(|view| view.stage).chain(plan.jobs.iter().map(|(_, job)| Stage::Busy(*job)));
    if running.any(|stage| matches!(stage, Stage::Busy(Job::Checkpoint | Job::Wake | Job::End))) {
        let is_awaited = |view: &View| {
            let waits = |other: &&View| {
                matches!(other.stage, Stage::Checkpointed | Stage::Down) && other.waiting_since.is_some()
            };
            view.is_draining && views.iter().filter(waits).any(|other| may_share_a_gpu(view, other))
        };
        plan.draining.extend(models_where(views, is_awaited));
    }
    plan
}

fn models_where(views: &[View], matches: impl Fn(&View) -> bool) -> Vec<usize> {
    (0..views.len()).filter(|model| matches(&views[*model])).collect()
}

/// The other models that hold memory on a model's GPUs.
pub fn neighbours(views: &[View], model: usize) -> Vec<usize> {
    let mut holders = models_where(views, |other| other.holds_gpu() && may_share_a_gpu(other, &views[model]));
    holders.retain(|other| *other != model);
    holders
}

fn may_share_a_gpu(a: &View, b: &View) -> bool {
    a.gpus.is_empty() || b.gpus.is_empty() || !a.gpus.is_disjoint(&b.gpus)
}

/// Plans the moves to and from the store. Over the budget, a fetch waits until no more models can be stored.
fn moves_in_host_memory(views: &[View], now: Instant, budget: Option<u64>) -> Vec<(usize, Job)> {
    let needs_memory = |view: &&View| view.stage != Stage::Stored || view.waiting_since.is_some();
    let needed: u64 = views.iter().filter(needs_memory).map(|view| view.host_bytes).sum();
    if budget.is_some_and(|budget| needed > budget) {
        if views.iter().any(|view| view.stage == Stage::Busy(Job::Store)) {
            return Vec::new();
        }
        let can_store = |view: &View| {
            view.stage == Stage::Checkpointed && view.waiting_since.is_none() && view.unload_after <= now
        };
        if let Some(model) =
            models_where(views, can_store).into_iter().min_by_key(|model| views[*model].last_used)
        {
            return vec![(model, Job::Store)];
        }
    }
    let is_due =
        |view: &View| view.stage == Stage::Stored && view.waiting_since.is_some() && view.load_after <= now;
    models_where(views, is_due).into_iter().map(|model| (model, Job::Fetch)).collect()
}

/// Picks the next job for the model that has waited longest: its start or wake if it fits, or else the checkpoint of
/// another model on its GPUs.
fn next_gpu_job(
    views: &[View],
    now: Instant,
    shortage: impl Shortage,
    is_crowded: impl Fn(usize) -> bool,
    plan: &mut Plan,
) -> Option<(usize, Job)> {
    // A start delays every wake. So a model with no queued request starts only when no request waits for a wake.
    let is_quiet = views.iter().all(|view| view.waiting_since.is_none() || view.stage == Stage::Down);
    let mut candidates = models_where(views, |view| {
        view.load_after <= now
            && match view.stage {
                Stage::Checkpointed => view.waiting_since.is_some(),
                Stage::Down => view.waiting_since.is_some() || is_quiet,
                _ => false,
            }
    });
    candidates.sort_by_key(|model| (views[*model].waiting_since.is_none(), views[*model].waiting_since));
    let mut ahead: Vec<&View> = Vec::new();
    for model in candidates {
        let view = &views[model];
        if ahead.iter().any(|earlier| may_share_a_gpu(earlier, view)) {
            continue;
        }
        let neighbours = neighbours(views, model);
        let is_checkpointed =
            |other: &usize| views[*other].stage != Stage::Awake && views[*other].unload_after <= now;
        let kept: Vec<_> = neighbours.iter().copied().filter(is_checkpointed).collect();
        // Memory goes before any context does.
        let first_kept =
            kept.iter().copied().min_by_key(|other| (views[*other].kept == Some(0), views[*other].last_used));
        let why = shortage(model, &[]);
        let are_in_the_way =
            || if why.is_some() { shortage(model, &kept).is_none() } else { is_crowded(model) };
        if let Some(other) = first_kept.filter(|_| are_in_the_way()) {
            plan.makes_room_for = Some(model);
            return Some((other, Job::Checkpoint));
        }
        let Some(why) = why else {
            return Some((model, if view.stage == Stage::Down { Job::Start } else { Job::Wake }));
        };
        if let Some(why) = if neighbours.is_empty() { Some(why) } else { shortage(model, &neighbours) } {
            plan.blocked.push((model, why));
            continue;
        }
        let can_evict = |other: &usize| {
            let other = &views[*other];
            let is_unused = other.in_flight == 0 && other.last_used + other.min_stay <= now;
            other.stage == Stage::Awake
                && other.since + other.min_stay <= now
                && other.unload_after <= now
                && (view.waiting_since.is_some() || is_unused)
        };
        let eviction_order = |other: &usize| {
            (!views[*other].is_draining, views[*other].in_flight > 0, views[*other].last_used)
        };
        match neighbours.into_iter().filter(can_evict).min_by_key(eviction_order) {
            Some(evicted) if views[evicted].in_flight == 0 => {
                plan.makes_room_for = Some(model);
                return Some((evicted, Job::Checkpoint));
            }
            evicted => plan.draining.extend(evicted),
        }
        ahead.push(view);
    }
    None
}

fn first_idle(views: &[View], now: Instant) -> Option<usize> {
    views.iter().position(|view| {
        let quiet_since =
            if view.stage == Stage::Awake { view.last_used.max(view.since) } else { view.last_used };
        view.holds_gpu()
            && view.in_flight == 0
            && view.waiting_since.is_none()
            && view.unload_after <= now
            && view.idle.is_some_and(|idle| quiet_since + idle <= now)
    })
}
