//! `--trace`: one timeline of the command and its targets. Without the flag, everything here only runs its work.

mod sampler;
mod timeline;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::OnceLock;

use self::sampler::Sampler;
use self::timeline::{Timeline, Track};
use super::failure::Failure;
use super::output;
use super::target::Member;
use crate::common::cuda::Step;
use crate::common::journal::now;
use crate::common::page::Field;

struct Trace {
    timeline: Timeline,
    sampler: Sampler,
}

static TRACE: OnceLock<Trace> = OnceLock::new();

/// Writes the timeline even if `work` fails, which is when it is most wanted.
pub fn to_file<T>(path: Option<&Path>, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let Some(path) = path else { return work() };
    let file = File::create(path).map_err(|error| {
        Failure::Usage(format!("--trace: cannot write {}: {error}; give another path", path.display()))
    })?;
    let trace = TRACE.get_or_init(|| Trace { timeline: Timeline::new(), sampler: Sampler::default() });
    let outcome = trace.sampler.during(&trace.timeline, work);
    let mut file = BufWriter::new(file);
    // The exit code stays that of the work, since scripts take it for the target's state.
    if let Err(error) = trace.timeline.write(&mut file).and_then(|()| file.flush()) {
        output::remark(format_args!("warning: the trace in {} is incomplete: {error}", path.display()));
    }
    outcome
}

/// A piece of the command's own work, which ends when this is dropped.
pub struct Span<'a> {
    title: &'a str,
    began: u64,
}

pub fn begin(title: &str) -> Span<'_> {
    Span { title, began: now() }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        TRACE.get().inspect(|trace| {
            trace.timeline.span(Track::of_this_thread(), self.title, self.began..now(), None)
        });
    }
}

pub fn span<T>(title: &str, work: impl FnOnce() -> T) -> T {
    let _span = begin(title);
    work()
}

/// Gives each member a track and counters. One that has them keeps its first label.
pub fn follow(label: &str, members: &[Member]) {
    let Some(trace) = TRACE.get() else { return };
    for member in members {
        if let Some(track) = trace.timeline.add_track(label, member) {
            member.process.iter().for_each(|process| trace.sampler.follow(track, process, &trace.timeline));
        }
    }
}

/// One step of a member, with the phases that its shim saw inside it.
pub fn step<E: ToString>(
    member: &Member,
    step: &Step,
    take: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    let followed = TRACE.get().and_then(|trace| Some((&trace.timeline, trace.timeline.track_of(member)?)));
    let Some((timeline, track)) = followed else { return take() };
    let (earlier, began) = (member.field(Field::Spans), now());
    let result = take();
    let whole = began..now();
    timeline.span(track, step.word(), whole.clone(), result.as_ref().err().map(E::to_string));
    for (phase, time) in member.page().iter().flat_map(|page| page.spans_since(earlier)) {
        if whole.contains(&time.start) {
            timeline.span(track, phase.title(), time.start..time.end.min(whole.end), None);
        }
    }
    result
}
