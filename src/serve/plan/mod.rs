//! Decides which jobs to run next. It has no side effects, so the policy can be tested without processes.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::abi::cuda::Uuid;

/// A checkpoint, wake or end holds up the wakes on its GPUs for this long. Then those that fit go ahead.
const PATIENCE: Duration = Duration::from_secs(3);
/// After this long it holds up nothing, and other models leave in its place.
const STUCK: Duration = Duration::from_secs(30);
/// A first start that no one has asked for displaces a model in use after this many of its own `min_stay`.
const STAYS_UNTIL_OVERDUE: u32 = 5;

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
    /// Until then it starts only into free room, whoever asks. A failed start moves it into the future.
    pub displace_after: Instant,
    /// Empty if they are not known.
    pub gpus: BTreeSet<Uuid>,
    /// The host memory that the model's images take. For a stored model, what they would take once fetched.
    pub host_bytes: u64,
    /// For a checkpointed model that has kept its context: the memory that it could free without losing that.
    pub kept: Option<u64>,
    pub idle: Option<Duration>,
    pub min_stay: Duration,
    /// False for a server that is known to take nothing of this host's GPUs.
    pub uses_gpu: bool,
    pub is_pinned: bool,
    pub priority: i32,
    pub eagerness: Eagerness,
    /// A checkpoint or an end that an operator or a reload has asked for.
    pub order: Option<Job>,
}

/// When a model that is down starts with no request for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eagerness {
    Never,
    /// After a start that failed: only if no other model has to leave for it.
    IntoFreeRoom,
    /// In a quiet moment.
    WhenQuiet,
    /// Its first start, which `/ready` waits for: in a quiet moment, or once it is overdue.
    Soon,
}

impl View {
    /// Of a model that has never run.
    pub fn new(now: Instant) -> Self {
        Self {
            stage: Stage::Down,
            since: now,
            waiting_since: None,
            in_flight: 0,
            last_used: now,
            is_draining: false,
            load_after: now,
            unload_after: now,
            displace_after: now,
            gpus: BTreeSet::new(),
            host_bytes: 0,
            kept: None,
            idle: None,
            min_stay: Duration::ZERO,
            uses_gpu: true,
            is_pinned: false,
            priority: 0,
            eagerness: Eagerness::Soon,
            order: None,
        }
    }

    fn holds_gpu(&self) -> bool {
        self.uses_gpu
            && (self.stage == Stage::Awake || (self.stage == Stage::Checkpointed && self.kept.is_some()))
    }

    /// For a checkpointed model.
    pub fn is_due_to_wake(&self, now: Instant) -> bool {
        (self.waiting_since.is_some() || self.is_pinned) && self.may_load(now)
    }

    /// Its start has failed, and the next must not cost another model anything.
    pub fn must_not_displace(&self, now: Instant) -> bool {
        now < self.displace_after
            || (self.waiting_since.is_none() && self.eagerness == Eagerness::IntoFreeRoom)
    }

    /// An order follows the requests in flight, which a parked model must wake to finish.
    fn may_load(&self, now: Instant) -> bool {
        self.load_after <= now && (self.order.is_none() || self.in_flight > 0)
    }

    /// When its oldest request arrived, or else when its first start became overdue.
    fn wanted_since(&self, now: Instant) -> Option<Instant> {
        let wait = self.min_stay.saturating_mul(STAYS_UNTIL_OVERDUE).max(PATIENCE);
        let is_first_start = self.stage == Stage::Down && self.eagerness == Eagerness::Soon;
        self.waiting_since.or(self.since.checked_add(wait).filter(|due| is_first_start && *due <= now))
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
    let is_free = |model: &usize| jobs_beside(views, *model, now).next().is_none();
    let ordered = models_where(views, |view| view.order.is_some() && !matches!(view.stage, Stage::Busy(_)));
    plan.draining.extend(ordered.iter().filter(|model| views[**model].in_flight > 0));
    let order = ordered.into_iter().filter(|model| views[*model].in_flight == 0).find(is_free);
    // One at a time, since each changes what fits. The next plan follows at once.
    let job = order.and_then(|model| Some((model, views[model].order?)));
    let job = job.or_else(|| next_gpu_job(views, now, shortage, is_crowded, &mut plan)).or_else(|| {
        let idle = models_where(views, |view| is_idle(view, now));
        Some((to_be_stored.map(|(model, _)| model).into_iter().chain(idle).find(is_free)?, Job::Checkpoint))
    });
    if let Some((model, job)) = job {
        plan.jobs.retain(|(other, _)| *other != model);
        plan.jobs.push((model, job));
    }
    plan
}

/// The other models that are starting, parking, waking or ending on a model's GPUs. A start has them to itself, because
/// vLLM fails if free GPU memory changes meanwhile.
fn jobs_beside(views: &[View], model: usize, now: Instant) -> impl Iterator<Item = &View> {
    let uses_gpu = move |view: &View| match view.stage {
        Stage::Busy(Job::Checkpoint | Job::Wake | Job::End) => now < view.since + STUCK,
        stage => stage == Stage::Busy(Job::Start),
    };
    views.iter().filter(move |other| uses_gpu(other) && may_share_a_gpu(other, &views[model]))
}

/// The other models on this one's GPUs that have a request waiting for them to come up.
pub fn waiting_neighbours(views: &[View], model: usize) -> impl Iterator<Item = &View> {
    let waits = move |(other, view): &(usize, &View)| {
        *other != model && view.stage != Stage::Awake && view.waiting_since.is_some()
    };
    let waiting = views.iter().enumerate().filter(waits).map(|(_, view)| view);
    waiting.filter(move |view| may_share_a_gpu(view, &views[model]))
}

/// Whether a request has waited for `time` for a model on this one's GPUs that is up.
pub fn delays_a_wake(views: &[View], model: usize, time: Duration, now: Instant) -> bool {
    let mut wakes = waiting_neighbours(views, model).filter(|view| view.stage != Stage::Down);
    wakes.any(|view| view.waiting_since.is_some_and(|since| since + time <= now))
}

/// The model whose job, or else whose stay, this one most likely waits for.
pub fn in_the_way(views: &[View], model: usize) -> Option<usize> {
    let is_in_the_way = |other: &View| {
        (other.holds_gpu()
            || matches!(other.stage, Stage::Busy(Job::Start | Job::Checkpoint | Job::Wake | Job::End)))
            && matches!(views[model].stage, Stage::Down | Stage::Checkpointed)
            && may_share_a_gpu(other, &views[model])
    };
    let others = models_where(views, is_in_the_way).into_iter().filter(|other| *other != model);
    others.min_by_key(|other| {
        let other = &views[*other];
        (other.holds_gpu(), other.stage != Stage::Awake, !other.is_draining)
    })
}

fn models_where(views: &[View], matches: impl Fn(&View) -> bool) -> Vec<usize> {
    (0..views.len()).filter(|model| matches(&views[*model])).collect()
}

/// The other models that hold memory on a model's GPUs, and may be made to leave.
pub fn neighbours(views: &[View], model: usize) -> Vec<usize> {
    let mut holders = models_where(views, |other| {
        other.holds_gpu() && !other.is_pinned && may_share_a_gpu(other, &views[model])
    });
    holders.retain(|other| *other != model);
    holders
}

fn may_share_a_gpu(a: &View, b: &View) -> bool {
    a.uses_gpu && b.uses_gpu && (a.gpus.is_empty() || b.gpus.is_empty() || !a.gpus.is_disjoint(&b.gpus))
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
            view.stage == Stage::Checkpointed
                && view.host_bytes > 0
                && view.waiting_since.is_none()
                && view.unload_after <= now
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
    let mut ahead: Vec<&View> = Vec::new();
    for model in candidates(views, now) {
        let view = &views[model];
        if ahead.iter().any(|earlier| may_share_a_gpu(earlier, view)) {
            continue;
        }
        let neighbours = neighbours(views, model);
        if jobs_beside(views, model, now).next().is_some() {
            let is_start = |other: &View| other.stage == Stage::Busy(Job::Start);
            let holds_up = |other: &View| is_start(other) || now < other.since + PATIENCE;
            if view.stage != Stage::Down
                && !jobs_beside(views, model, now).any(holds_up)
                && shortage(model, &[]).is_none()
            {
                return Some((model, Job::Wake));
            }
            // A busy model would otherwise admit new requests during each short job, and never reach zero.
            if !jobs_beside(views, model, now).any(is_start) {
                plan.draining.extend(neighbours.into_iter().filter(|other| views[*other].is_draining));
            }
            continue;
        }
        let is_free = |other: &usize| jobs_beside(views, *other, now).next().is_none();
        let is_checkpointed = |other: &usize| {
            views[*other].stage != Stage::Awake && views[*other].unload_after <= now && is_free(other)
        };
        let kept: Vec<_> = neighbours.iter().copied().filter(is_checkpointed).collect();
        // Memory goes before any context does.
        let first_kept =
            kept.iter().copied().min_by_key(|other| (views[*other].kept == Some(0), views[*other].last_used));
        let why = shortage(model, &[]);
        if why.is_some() && view.stage == Stage::Down && view.must_not_displace(now) {
            continue;
        }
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
        let is_unused = |other: &View| other.in_flight == 0 && other.last_used + other.min_stay <= now;
        let outranks =
            |other: &View| other.stage == Stage::Awake && other.priority > view.priority && !is_unused(other);
        let lesser = Vec::from_iter(neighbours.iter().copied().filter(|other| !outranks(&views[*other])));
        // One that may wait for good displaces no other meanwhile, and keeps none from room that is free.
        if lesser.len() < neighbours.len() && shortage(model, &lesser).is_some() {
            continue;
        }
        let can_evict = |other: &usize| {
            let (is_free, other) = (is_free(other), &views[*other]);
            let is_wanted = view.wanted_since(now).is_some() || view.is_pinned;
            other.stage == Stage::Awake
                && other.since + other.min_stay <= now
                && other.unload_after <= now
                && is_free
                && (is_wanted || is_unused(other))
        };
        let eviction_order = |other: &usize| {
            let other = &views[*other];
            (!other.is_draining, other.priority, other.in_flight > 0, other.last_used)
        };
        match lesser.into_iter().filter(can_evict).min_by_key(eviction_order) {
            Some(evicted) if views[evicted].in_flight == 0 => {
                plan.makes_room_for = Some(model);
                return Some((evicted, Job::Checkpoint));
            }
            evicted => plan.draining.extend(evicted),
        }
        ahead.extend(view.wanted_since(now).map(|_| view));
    }
    None
}

/// The models to start or wake, in that order: by priority, and then those with the oldest requests.
fn candidates(views: &[View], now: Instant) -> Vec<usize> {
    let is_due = |(model, view): &(usize, &View)| {
        // A start delays the wakes on its GPUs.
        let is_quiet =
            || waiting_neighbours(views, *model).next().is_none() || view.wanted_since(now).is_some();
        let is_wanted = || view.waiting_since.is_some() || (view.eagerness != Eagerness::Never && is_quiet());
        match view.stage {
            Stage::Checkpointed => view.is_due_to_wake(now),
            Stage::Down
                if view.must_not_displace(now) && delays_a_wake(views, *model, Duration::ZERO, now) =>
            {
                false
            }
            Stage::Down => is_wanted() && view.may_load(now),
            _ => false,
        }
    };
    let mut due = Vec::from_iter(views.iter().enumerate().filter(is_due));
    due.sort_by_key(|(_, view)| {
        (view.wanted_since(now).is_none(), Reverse(view.priority), view.wanted_since(now))
    });
    due.into_iter().map(|(model, _)| model).collect()
}

fn is_idle(view: &View, now: Instant) -> bool {
    let quiet_since =
        if view.stage == Stage::Awake { view.last_used.max(view.since) } else { view.last_used };
    view.holds_gpu()
        && !view.is_pinned
        && view.in_flight == 0
        && view.waiting_since.is_none()
        && view.unload_after <= now
        && view.idle.is_some_and(|idle| quiet_since + idle <= now)
}
