//! `cuwake checkpoint` and `cuwake restore`, and what they report.

use std::time::Instant;

use serde::Serialize;

use super::args::{self, Limits};
use super::target::{Member, Target, registry};
use super::transaction::Transaction;
use super::{output, progress};
use crate::common::cuda::State;
use crate::common::page::Field;
use crate::common::settings::Settings;
use crate::common::units::{Bytes, gb_per_second};

#[derive(Serialize)]
pub struct Report {
    target: String,
    state: &'static str,
    /// False if the target was in that state already.
    changed: bool,
    /// `None` if the driver copied some of it alone, which cannot be counted.
    pub bytes: Option<u64>,
    pub seconds: f64,
    gb_per_second: Option<f64>,
    pub processes: Vec<Moved>,
}

#[derive(Serialize)]
pub struct Moved {
    pid: i32,
    command: Option<String>,
    pub path: &'static str,
    pub bytes: Option<u64>,
    /// Of `bytes`, the zeros that take no host memory.
    zero_bytes: Option<u64>,
    /// From the driver's first copy to its last.
    pub copy_seconds: Option<f64>,
    pub notes: Vec<String>,
}

impl Moved {
    fn of(member: &Member, goal: State, copied: bool) -> Self {
        let counted =
            |field| (member.path() == "staged").then(|| if copied { member.field(field) } else { 0 });
        let nanos = if goal == State::Checkpointed { Field::OutNanos } else { Field::InNanos };
        Self {
            pid: member.pid,
            command: member.command(),
            path: member.path(),
            bytes: counted(Field::ImageBytes),
            zero_bytes: counted(Field::OutZeroBytes),
            copy_seconds: counted(nanos).map(|nanos| nanos as f64 / 1e9),
            notes: member.notes(),
        }
    }
}

impl Report {
    fn closing_line(&self) -> String {
        let Self { target, seconds, .. } = self;
        if !self.changed {
            return format!("{target} is already {}", self.state);
        }
        let verb = if self.state == State::Running.word() { "restored" } else { "checkpointed" };
        let processes = match self.processes.len() {
            1 => String::new(),
            count => format!(" ({count} processes)"),
        };
        match self.bytes.zip(self.gb_per_second) {
            Some((bytes, rate)) => {
                format!("{verb} {target}{processes}: {} in {seconds:.2} s, {rate:.1} GB/s", Bytes(bytes))
            }
            None => format!("{verb} {target}{processes} in {seconds:.2} s"),
        }
    }

    fn print(&self, json: bool) -> anyhow::Result<()> {
        if json {
            return output::json(self);
        }
        for process in self.processes.iter().filter(|_| self.changed) {
            process
                .notes
                .iter()
                .for_each(|note| output::remark(format_args!("note: pid {}: {note}", process.pid)));
        }
        output::line(self.closing_line())
    }
}

/// Brings a target to `goal`, which is checkpointed or running.
pub fn bring(label: &str, goal: State, limits: Limits, settings: &Settings) -> anyhow::Result<Report> {
    let started = Instant::now();
    let target = Target::find(label, settings)?;
    let result = Transaction::begin(&target, limits).and_then(|mut transaction| {
        let copies = |initial| (initial == State::Checkpointed) != (goal == State::Checkpointed);
        let copying = transaction.handles.iter().filter(|handle| copies(handle.initial));
        let copying: Vec<_> = copying.map(|handle| handle.member).collect();
        match goal {
            State::Checkpointed => {
                progress::showing("checkpointing", &copying, Field::OutBytes, || transaction.checkpoint())?
            }
            _ => progress::showing("restoring", &copying, Field::InBytes, || transaction.restore())?,
        }
        let seconds = started.elapsed().as_secs_f64();
        let handles = transaction.handles.iter();
        let processes: Vec<_> =
            handles.clone().map(|handle| Moved::of(handle.member, goal, copies(handle.initial))).collect();
        let bytes = processes.iter().map(|process| process.bytes).sum::<Option<u64>>();
        Ok(Report {
            target: target.label.clone(),
            state: goal.word(),
            changed: handles.into_iter().any(|handle| handle.initial != goal),
            bytes,
            seconds,
            gb_per_second: bytes.map(|bytes| gb_per_second(bytes, seconds)),
            processes,
        })
    });
    result.inspect_err(|_| registry::clear_away(&target, settings))
}

pub fn checkpoint_command(arguments: args::Checkpoint) -> anyhow::Result<()> {
    bring(&arguments.target, State::Checkpointed, arguments.limits, &super::settings()?)?
        .print(arguments.json)
}

pub fn restore_command(arguments: args::Restore) -> anyhow::Result<()> {
    bring(&arguments.target, State::Running, arguments.limits, &super::settings()?)?.print(arguments.json)
}
