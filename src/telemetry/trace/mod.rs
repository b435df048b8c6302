//! `--trace`: one timeline of the command and its targets. Without the flag, everything here only runs its work.

mod sampler;
mod timeline;

use std::fmt::Debug;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::OnceLock;

use tracing::Subscriber;
use tracing::span::{Attributes, Id};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use self::sampler::Sampler;
use self::timeline::{Timeline, Track};
use crate::abi::journal::now;
use crate::ops::observer::StepRecord;
use crate::os::failure::Failure;
use crate::target::Member;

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
        tracing::warn!("the trace in {} is incomplete: {error}", path.display());
    }
    outcome
}

/// Puts the command's own `tracing` spans on the timeline. A span's title is its one field, or else its name.
pub struct Spans;

struct Begun {
    title: String,
    at: u64,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Spans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = TRACE.get().and_then(|_| context.span(id)) else { return };
        let mut title = span.name().to_owned();
        attributes.record(&mut |_: &tracing::field::Field, value: &dyn Debug| title = format!("{value:?}"));
        span.extensions_mut().insert(Begun { title, at: now() });
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some((trace, span)) = TRACE.get().zip(context.span(&id)) else { return };
        if let Some(Begun { title, at }) = span.extensions().get() {
            trace.timeline.span(Track::of_this_thread(), title, *at..now(), None);
        }
    }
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
pub fn add_step(member: &Member, step: &StepRecord) {
    let followed = TRACE.get().and_then(|trace| Some((&trace.timeline, trace.timeline.track_of(member)?)));
    let Some((timeline, track)) = followed else { return };
    timeline.span(track, step.title, step.time.clone(), step.error.clone());
    for (phase, time) in member.page().iter().flat_map(|page| page.spans_since(step.earlier_spans)) {
        if step.time.contains(&time.start) {
            timeline.span(track, phase.title(), time.start..time.end.min(step.time.end), None);
        }
    }
}
