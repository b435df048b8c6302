//! What a checkpoint or a restore has done. These are the fields of the commands' JSON.

use std::time::Instant;

use serde::Serialize;

use super::stored::Stored;
use super::transaction::{Handle, Transaction};
use crate::abi::cuda::State;
use crate::abi::page::{Field, Page};
use crate::abi::units::gb_per_second;
use crate::target::Member;
use crate::target::stats::{CopyStats, CycleStats};

#[derive(Serialize)]
pub struct Report {
    pub target: String,
    pub state: &'static str,
    /// False if the target was in that state already.
    pub changed: bool,
    /// `None` if the driver copied some of it alone, which cannot be counted.
    pub bytes: Option<u64>,
    pub seconds: f64,
    pub gb_per_second: Option<f64>,
    /// If contexts stay on the GPU: the direct engine's memory that stays with them.
    pub kept_bytes: Option<u64>,
    pub processes: Vec<Moved>,
    /// The checks that could not be made.
    pub unchecked: Vec<String>,
    pub stored: Option<Stored>,
}

#[derive(Serialize)]
pub struct Moved {
    pub pid: i32,
    pub command: Option<String>,
    pub path: &'static str,
    #[serde(flatten)]
    pub stats: CycleStats,
    /// From each engine's first copy to its last.
    pub copy_seconds: Option<f64>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub copy_gb_per_second: Option<f64>,
}

impl Moved {
    fn of(member: &Member, goal: State, copied: bool) -> Self {
        let page = member.page();
        let nothing = Page::blank();
        let counted = page.filter(|_| member.is_staged()).map(|page| if copied { page } else { &nothing });
        let way = if goal == State::Checkpointed { CopyStats::out } else { CopyStats::back };
        let copying = counted.map(way);
        Self {
            pid: member.pid,
            command: member.command(),
            path: member
                .path(member.field(if copied { Field::DirectImageBytes } else { Field::DirectEngine }) > 0),
            stats: counted.map(CycleStats::of).unwrap_or_default(),
            copy_seconds: copying.as_ref().map(CopyStats::seconds),
            notes: member.notes(),
            copy_gb_per_second: copying.and_then(|copying| copying.gb_per_second()),
        }
    }
}

impl Report {
    /// For a transaction that has reached `goal`.
    pub fn of(transaction: &Transaction, goal: State, started: Instant) -> Self {
        let seconds = started.elapsed().as_secs_f64();
        let moved = |handle: &Handle| {
            Moved::of(
                handle.member,
                goal,
                (handle.initial == State::Checkpointed) != (goal == State::Checkpointed),
            )
        };
        let processes: Vec<_> = transaction.handles.iter().map(moved).collect();
        let bytes = processes.iter().map(|process| process.stats.bytes).sum::<Option<u64>>();
        Self {
            target: transaction.target.label.clone(),
            state: goal.word(),
            changed: transaction.handles.iter().any(|handle| handle.initial != goal),
            bytes,
            seconds,
            gb_per_second: bytes.map(|bytes| gb_per_second(bytes, seconds)),
            kept_bytes: Member::kept_bytes(&transaction.target.members),
            processes,
            unchecked: transaction.checks.unchecked(),
            stored: None,
        }
    }
}
