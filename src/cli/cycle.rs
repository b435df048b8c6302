//! `cuwake checkpoint` and `cuwake restore`, and what they report.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::args::{Arrival, Move, Options};
use super::target::{Member, Target, registry};
use super::transaction::{Handle, Transaction};
use super::{gpus, output};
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
    /// The checks that could not be made.
    unchecked: Vec<String>,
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
        let counted = |field| (member.is_staged()).then(|| if copied { member.field(field) } else { 0 });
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
        let bytes = processes.iter().map(|process| process.bytes).sum::<Option<u64>>();
        Self {
            target: transaction.target.label.clone(),
            state: goal.word(),
            changed: transaction.handles.iter().any(|handle| handle.initial != goal),
            bytes,
            seconds,
            gb_per_second: bytes.map(|bytes| gb_per_second(bytes, seconds)),
            processes,
            unchecked: transaction.checks.unchecked(),
        }
    }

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

    pub fn print(&self, json: bool) -> anyhow::Result<()> {
        if json {
            return output::json(self);
        }
        for process in self.processes.iter().filter(|_| self.changed) {
            process
                .notes
                .iter()
                .for_each(|note| output::remark(format_args!("note: pid {}: {note}", process.pid)));
        }
        self.unchecked.iter().for_each(|check| output::remark(format_args!("not checked: {check}")));
        output::line(self.closing_line())
    }
}

/// Finds the targets, and clears up after any process that dies during `work`.
pub fn on_targets<T>(
    labels: &[&str],
    settings: &Settings,
    work: impl FnOnce(&[Target]) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let find =
        || labels.iter().map(|label| Target::find(label, settings)).collect::<anyhow::Result<Vec<_>>>();
    let targets = gpus::opened_during(find)?;
    work(&targets).inspect_err(|_| targets.iter().for_each(|target| registry::clear_away(target, settings)))
}

pub fn checkpoint(label: &str, options: Options, settings: &Settings) -> anyhow::Result<Report> {
    let started = Instant::now();
    on_targets(&[label], settings, |targets| {
        let mut transaction = Transaction::begin(&targets[0], options, Duration::ZERO, settings)?;
        transaction.checkpoint()?;
        Ok(Report::of(&transaction, State::Checkpointed, started))
    })
}

pub fn restore(
    label: &str,
    arrival: &Arrival,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<Report> {
    let started = Instant::now();
    on_targets(&[label], settings, |targets| {
        let mut transaction = Transaction::begin(&targets[0], options, arrival.wait, settings)?;
        transaction.restore(arrival)?;
        Ok(Report::of(&transaction, State::Running, started))
    })
}

pub fn checkpoint_command(arguments: Move) -> anyhow::Result<()> {
    checkpoint(&arguments.target, arguments.options, &super::settings()?)?.print(arguments.json)
}

pub fn restore_command(arguments: Move, arrival: &Arrival) -> anyhow::Result<()> {
    restore(&arguments.target, arrival, arguments.options, &super::settings()?)?.print(arguments.json)
}
