//! `cuwake checkpoint` and `cuwake restore`, and what they report.

use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;

use super::args::{Arrival, Move, Options};
use super::store::Store;
use super::tally::{Copying, Tally};
use super::target::{Member, Target, registry};
use super::transaction::{Handle, Transaction};
use super::{descriptors, gpus, output, parking, trace};
use crate::common::cuda::State;
use crate::common::page::{Field, Page};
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
    stored: Option<Stored>,
}

/// What `--to` did.
#[derive(Serialize)]
struct Stored {
    store: String,
    name: String,
    /// Of new chunks.
    written_bytes: u64,
    seconds: f64,
}

#[derive(Serialize)]
pub struct Moved {
    pid: i32,
    command: Option<String>,
    pub path: &'static str,
    #[serde(flatten)]
    pub tally: Tally,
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
        let way = if goal == State::Checkpointed { Copying::out } else { Copying::back };
        let copying = counted.map(way);
        Self {
            pid: member.pid,
            command: member.command(),
            path: member
                .path(member.field(if copied { Field::DirectImageBytes } else { Field::DirectEngine }) > 0),
            tally: counted.map(Tally::of).unwrap_or_default(),
            copy_seconds: copying.as_ref().map(Copying::seconds),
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
        let bytes = processes.iter().map(|process| process.tally.bytes).sum::<Option<u64>>();
        Self {
            target: transaction.target.label.clone(),
            state: goal.word(),
            changed: transaction.handles.iter().any(|handle| handle.initial != goal),
            bytes,
            seconds,
            gb_per_second: bytes.map(|bytes| gb_per_second(bytes, seconds)),
            processes,
            unchecked: transaction.checks.unchecked(),
            stored: None,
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
        output::line(self.closing_line())?;
        self.stored.iter().try_for_each(|Stored { store, name, written_bytes, seconds }| {
            output::line(format_args!(
                "parked it in {store} as {name}: wrote {} in {seconds:.2} s",
                Bytes(*written_bytes)
            ))
        })
    }
}

/// Finds the targets, and clears up after any process that dies during `work`.
pub fn on_targets<T>(
    labels: &[&str],
    options: Options,
    settings: &Settings,
    work: impl FnOnce(&[Target]) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    descriptors::ensure_spare()?;
    let find =
        || labels.iter().map(|label| Target::find(label, settings)).collect::<anyhow::Result<Vec<_>>>();
    let targets = gpus::opened_during(options.timeout, || trace::span("find the target", find))?;
    targets.iter().for_each(|target| trace::follow(&target.label, &target.members));
    work(&targets).inspect_err(|error| {
        for target in &targets {
            target.count_if_refused(error);
            registry::clear_away(target, settings);
        }
    })
}

pub fn checkpoint(label: &str, options: Options, settings: &Settings) -> anyhow::Result<Report> {
    let started = Instant::now();
    on_targets(&[label], options, settings, |targets| {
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
    on_targets(&[label], options, settings, |targets| {
        let mut transaction = Transaction::begin(
            &targets[0],
            Options { needs_images: true, ..options },
            arrival.wait,
            settings,
        )?;
        transaction.restore(arrival)?;
        Ok(Report::of(&transaction, State::Running, started))
    })
}

pub fn checkpoint_to(
    store: &Store,
    label: &str,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<Report> {
    let started = Instant::now();
    on_targets(&[label], options, settings, |targets| {
        let members = &targets[0].members;
        parking::check_members(members)?;
        let save = store.begin_save()?;
        let mut transaction = Transaction::begin(&targets[0], options, Duration::ZERO, settings)?;
        transaction.checkpoint()?;
        let (mut report, halfway) = (Report::of(&transaction, State::Checkpointed, started), Instant::now());
        let place = |member: &Member| {
            parking::place_of(member)
                .filter(|(location, _)| parking::is_parked(member) && *location == store.location)
        };
        let places: Option<Vec<_>> =
            members.iter().filter(|member| member.may_have_context()).map(place).collect();
        let name = match places {
            Some(mut places) => places.pop().map(|(_, name)| name),
            None => {
                let park =
                    || trace::span("write to the store", || parking::park(label, members, store, &save));
                let parked = parking::bring_back(members, options.force).and_then(|()| park());
                Some(
                    parked
                        .with_context(|| {
                            format!("{label} is checkpointed and nothing is lost, but it cannot be parked")
                        })?
                        .0,
                )
            }
        };
        let (written_bytes, seconds) = (save.written(), halfway.elapsed().as_secs_f64());
        report.stored =
            name.map(|name| Stored { store: store.location.clone(), name, written_bytes, seconds });
        drop(transaction);
        save.finish();
        Ok(report)
    })
}

pub fn checkpoint_command(
    Move { target, options, tracing, json }: Move,
    to: Option<Option<String>>,
) -> anyhow::Result<()> {
    let settings = super::settings()?;
    let work = || match to {
        Some(location) => checkpoint_to(&Store::chosen(location.as_deref())?, &target, options, &settings),
        None => checkpoint(&target, options, &settings),
    };
    trace::to_file(tracing.trace.as_deref(), work)?.print(json)
}

pub fn restore_command(arguments: Move, arrival: &Arrival) -> anyhow::Result<()> {
    let work = || restore(&arguments.target, arrival, arguments.options, &super::settings()?);
    trace::to_file(arguments.tracing.trace.as_deref(), work)?.print(arguments.json)
}
