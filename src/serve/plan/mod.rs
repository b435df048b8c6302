//! Decides what to do next. It only looks, so the policy can be tested without a process.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::abi::cuda::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Start,
    Park,
    Wake,
    Store,
    Fetch,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Down,
    Awake,
    Parked,
    Stored,
    Busy(Job),
}

impl Stage {
    pub const ALL: [(Self, &str); 10] = [
        (Self::Down, "down"),
        (Self::Busy(Job::Start), "starting"),
        (Self::Awake, "awake"),
        (Self::Busy(Job::Park), "parking"),
        (Self::Parked, "parked"),
        (Self::Busy(Job::Wake), "waking"),
        (Self::Busy(Job::Store), "storing"),
        (Self::Stored, "stored"),
        (Self::Busy(Job::Fetch), "fetching"),
        (Self::Busy(Job::End), "ending"),
    ];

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
    /// When it reached that stage.
    pub since: Instant,
    /// When the oldest request that it cannot serve yet came.
    pub wanted_since: Option<Instant>,
    pub in_flight: usize,
    pub last_used: Instant,
    pub is_draining: bool,
    /// The back-off after a failure: towards the GPU, and away from it.
    pub arrives_after: Instant,
    pub leaves_after: Instant,
    /// Empty until it has run.
    pub gpus: BTreeSet<Uuid>,
    /// What its images take in host memory, or would if it were fetched.
    pub host_bytes: u64,
    pub idle: Option<Duration>,
    pub min_stay: Duration,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub jobs: Vec<(usize, Job)>,
    /// Awake models that get no new request, since they are parked once their open ones have ended.
    pub draining: Vec<usize>,
    /// Models that would not fit even with every other one parked, and why.
    pub blocked: Vec<(usize, String)>,
}

/// Says why a model does not fit on its GPUs, if those listed were parked.
pub trait Shortage: Fn(usize, &[usize]) -> Option<String> {}
impl<F: Fn(usize, &[usize]) -> Option<String>> Shortage for F {}

pub fn plan(views: &[View], now: Instant, host_memory: Option<u64>, shortage: impl Shortage) -> Plan {
    let mut plan = Plan { jobs: moves_in_host_memory(views, now, host_memory), ..Plan::default() };
    // One at a time, since vLLM fails if free GPU memory changes while it starts.
    let uses_gpu =
        |view: &View| matches!(view.stage, Stage::Busy(Job::Start | Job::Park | Job::Wake | Job::End));
    if !views.iter().any(uses_gpu) {
        let job =
            make_way(views, now, shortage, &mut plan).or_else(|| Some((idle_one(views, now)?, Job::Park)));
        plan.jobs.extend(job);
    }
    // A drain outlasts a short job on another GPU, or a busy model would never run dry.
    let mut running =
        views.iter().map(|view| view.stage).chain(plan.jobs.iter().map(|(_, job)| Stage::Busy(*job)));
    if running.any(|stage| matches!(stage, Stage::Busy(Job::Park | Job::Wake | Job::End))) {
        let is_awaited = |view: &View| {
            let waits = |other: &&View| {
                matches!(other.stage, Stage::Parked | Stage::Down) && other.wanted_since.is_some()
            };
            view.is_draining && views.iter().filter(waits).any(|other| may_share_a_gpu(view, other))
        };
        plan.draining.extend(those(views, is_awaited));
    }
    plan
}

fn those(views: &[View], is_meant: impl Fn(&View) -> bool) -> Vec<usize> {
    (0..views.len()).filter(|model| is_meant(&views[*model])).collect()
}

/// The awake models on a model's GPUs.
pub fn neighbours(views: &[View], model: usize) -> Vec<usize> {
    those(views, |other| other.stage == Stage::Awake && may_share_a_gpu(other, &views[model]))
}

fn may_share_a_gpu(a: &View, b: &View) -> bool {
    a.gpus.is_empty() || b.gpus.is_empty() || !a.gpus.is_disjoint(&b.gpus)
}

/// An image is fetched only once all that can make room for it has gone to the store.
fn moves_in_host_memory(views: &[View], now: Instant, budget: Option<u64>) -> Vec<(usize, Job)> {
    let needs_memory = |view: &&View| view.stage != Stage::Stored || view.wanted_since.is_some();
    let needed: u64 = views.iter().filter(needs_memory).map(|view| view.host_bytes).sum();
    if budget.is_some_and(|budget| needed > budget) {
        if views.iter().any(|view| view.stage == Stage::Busy(Job::Store)) {
            return Vec::new();
        }
        let can_go = |view: &View| {
            view.stage == Stage::Parked && view.wanted_since.is_none() && view.leaves_after <= now
        };
        if let Some(model) = those(views, can_go).into_iter().min_by_key(|model| views[*model].last_used) {
            return vec![(model, Job::Store)];
        }
    }
    let is_due =
        |view: &View| view.stage == Stage::Stored && view.wanted_since.is_some() && view.arrives_after <= now;
    those(views, is_due).into_iter().map(|model| (model, Job::Fetch)).collect()
}

/// The next job towards giving the GPU to the model that has been wanted for longest.
fn make_way(views: &[View], now: Instant, shortage: impl Shortage, plan: &mut Plan) -> Option<(usize, Job)> {
    // A start holds every wake up, so one that no request asks for waits for a quiet moment.
    let is_quiet = views.iter().all(|view| view.wanted_since.is_none() || view.stage == Stage::Down);
    let mut claimants = those(views, |view| {
        view.arrives_after <= now
            && match view.stage {
                Stage::Parked => view.wanted_since.is_some(),
                Stage::Down => view.wanted_since.is_some() || is_quiet,
                _ => false,
            }
    });
    claimants.sort_by_key(|model| (views[*model].wanted_since.is_none(), views[*model].wanted_since));
    let mut ahead: Vec<&View> = Vec::new();
    for model in claimants {
        let view = &views[model];
        if ahead.iter().any(|earlier| may_share_a_gpu(earlier, view)) {
            continue;
        }
        let Some(why) = shortage(model, &[]) else {
            return Some((model, if view.stage == Stage::Down { Job::Start } else { Job::Wake }));
        };
        let neighbours = neighbours(views, model);
        if let Some(why) = if neighbours.is_empty() { Some(why) } else { shortage(model, &neighbours) } {
            plan.blocked.push((model, why));
            continue;
        }
        let may_leave = |other: &usize| {
            let other = &views[*other];
            let is_unused = other.in_flight == 0 && other.last_used + other.min_stay <= now;
            other.since + other.min_stay <= now
                && other.leaves_after <= now
                && (view.wanted_since.is_some() || is_unused)
        };
        let use_of = |other: &usize| {
            (!views[*other].is_draining, views[*other].in_flight > 0, views[*other].last_used)
        };
        match neighbours.into_iter().filter(may_leave).min_by_key(use_of) {
            Some(victim) if views[victim].in_flight == 0 => return Some((victim, Job::Park)),
            victim => plan.draining.extend(victim),
        }
        ahead.push(view);
    }
    None
}

fn idle_one(views: &[View], now: Instant) -> Option<usize> {
    views.iter().position(|view| {
        view.stage == Stage::Awake
            && view.in_flight == 0
            && view.wanted_since.is_none()
            && view.leaves_after <= now
            && view.idle.is_some_and(|idle| view.last_used.max(view.since) + idle <= now)
    })
}
