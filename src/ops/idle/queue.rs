//! Who goes first when groups wait for GPU memory. The one that has waited longest is never made to leave, so two that
//! wait for each other cannot both stay.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Arguments;
use std::time::{Duration, Instant};

use super::group::Group;
use crate::abi::cuda::Uuid;
use crate::abi::settings::Settings;
use crate::ops::stored;

pub const POLL: Duration = Duration::from_millis(50);
/// A group that has been idle for this long leaves for another.
const EARLY: Duration = Duration::from_millis(500);
/// A wake lets an earlier waiter go first for this long. That one may wait for something that never comes.
const COURTESY: Duration = Duration::from_secs(3);
/// A group that waits too, and has not left by then, is no longer counted on.
const STALEMATE: Duration = Duration::from_secs(10);
/// A shorter wait is not worth a line.
const SILENCE: Duration = Duration::from_secs(1);

pub struct Waiter {
    began: Instant,
    has_spoken: bool,
    /// The groups that cannot be checkpointed.
    refused: BTreeSet<u64>,
    /// When each wait of another group was first seen.
    waits: BTreeMap<(u64, u64), Instant>,
}

impl Default for Waiter {
    fn default() -> Self {
        Self { began: Instant::now(), has_spoken: false, refused: BTreeSet::new(), waits: BTreeMap::new() }
    }
}

fn is_before(other: &Group, own: &Group) -> bool {
    other
        .waiting_since
        .is_some_and(|since| (since, other.id) < (own.waiting_since.unwrap_or(u64::MAX), own.id))
}

impl Waiter {
    pub fn lets_another_go_first(&self, own: &Group, others: &[Group]) -> bool {
        self.began.elapsed() < COURTESY
            && others.iter().any(|other| is_before(other, own) && !other.gpus().is_disjoint(&own.gpus()))
    }

    /// Those that have memory on `gpus` and may yet leave, the longest idle first.
    pub fn holders(&mut self, mut others: Vec<Group>, gpus: &BTreeSet<Uuid>) -> Vec<Group> {
        others.retain(|other| {
            let seen = other
                .waiting_since
                .map(|since| *self.waits.entry((other.id, since)).or_insert_with(Instant::now));
            !other.target.members.iter().all(stored::is_off_gpu)
                && !other.gpus().is_disjoint(gpus)
                && !self.refused.contains(&other.id)
                && seen.is_none_or(|seen| seen.elapsed() < STALEMATE)
        });
        others.sort_by_key(|other| Reverse(other.time_idle));
        others
    }

    /// Returns true if one has left.
    pub fn have_one_leave(&mut self, own: &Group, holders: &[Group], settings: &Settings) -> bool {
        holders.iter().filter(|other| !is_before(other, own)).any(|other| {
            other.leave(EARLY, settings).unwrap_or_else(|error| {
                tracing::info!("{error:#}");
                self.refused.insert(other.id);
                false
            })
        })
    }

    pub fn say_once(&mut self, line: Arguments) {
        if self.began.elapsed() >= SILENCE && !std::mem::replace(&mut self.has_spoken, true) {
            tracing::info!("{line}");
        }
    }
}
