//! How a caller follows an operation. The command's own work is in `tracing` spans, and its warnings in events.

use std::ops::Range;

use crate::target::Member;

pub trait Observer: Sync {
    fn found(&self, _label: &str, _members: &[Member]) {}

    fn took_step(&self, _member: &Member, _step: &StepRecord) {}

    /// Progress costs a little to read, so it is reported only if this is true.
    fn wants_progress(&self) -> bool {
        false
    }

    /// While a copy is under way, and with `None` once it has ended.
    fn progress(&self, _progress: Option<Progress>) {}
}

pub struct Silent;

impl Observer for Silent {}

pub struct StepRecord {
    pub title: &'static str,
    /// By `journal::now`.
    pub time: Range<u64>,
    /// How many spans the member's journal had before the step.
    pub earlier_spans: u64,
    pub error: Option<String>,
}

pub struct Progress {
    pub verb: &'static str,
    pub done: u64,
    /// `None` until the driver has sized the image.
    pub total: Option<u64>,
}
