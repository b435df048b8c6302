//! The events of a trace, in the JSON Trace Event format, which Perfetto and Chrome open.

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::Range;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::abi::journal::now;
use crate::target::Member;

/// Linux gives out no pid this high. Members in other containers go here, since theirs may clash.
const UNUSED_PIDS: i32 = 1 << 22;

#[derive(Clone, Copy)]
pub struct Track {
    pid: i32,
    thread: i32,
}

impl Track {
    pub fn of_command() -> Self {
        let pid = std::process::id() as i32;
        Self { pid, thread: pid }
    }

    fn of_background() -> Self {
        Self { thread: UNUSED_PIDS, ..Self::of_command() }
    }

    pub fn of_this_thread() -> Self {
        let is_main = rustix::thread::gettid() == rustix::process::getpid();
        if is_main { Self::of_command() } else { Self::of_background() }
    }
}

type Identity = (i32, Option<OsString>);

fn identity(member: &Member) -> Identity {
    let (pid, socket) = member.lock_order();
    (pid, socket.map(OsString::from))
}

pub struct Timeline {
    origin: u64,
    tracks: Mutex<Vec<(Identity, Track)>>,
    /// As text, since a long benchmark has many.
    events: Mutex<Vec<String>>,
}

impl Timeline {
    pub fn new() -> Self {
        let timeline = Self { origin: now(), tracks: Mutex::default(), events: Mutex::default() };
        timeline.name(Track::of_command(), "cuwake", "command");
        timeline.name(Track::of_background(), "cuwake", "background");
        timeline
    }

    /// `None` if it has one already.
    pub fn add_track(&self, label: &str, member: &Member) -> Option<Track> {
        if self.track_of(member).is_some() {
            return None;
        }
        let mut tracks = self.tracks.lock();
        let pid = if member.process.is_some() { member.pid } else { UNUSED_PIDS + tracks.len() as i32 };
        let track = Track { pid, thread: pid };
        tracks.push((identity(member), track));
        self.name(track, &format!("{}: {member}", member.name().as_deref().unwrap_or(label)), "steps");
        Some(track)
    }

    pub fn track_of(&self, member: &Member) -> Option<Track> {
        let wanted = identity(member);
        self.tracks.lock().iter().find(|(known, _)| *known == wanted).map(|(_, track)| *track)
    }

    fn name(&self, track: Track, process: &str, thread: &str) {
        for (kind, name) in [("process_name", process), ("thread_name", thread)] {
            self.add(track, json!({ "ph": "M", "name": kind, "args": { "name": name } }));
        }
    }

    pub fn span(&self, track: Track, title: &str, time: Range<u64>, error: Option<String>) {
        // Both ends are rounded, and not the length, so that what nests still does.
        let [start, end] = [time.start, time.end].map(|nanos| self.microseconds(nanos));
        let arguments = error.map_or(json!({}), |error| json!({ "error": error }));
        let length = end.saturating_sub(start);
        self.add(track, json!({ "ph": "X", "name": title, "ts": start, "dur": length, "args": arguments }));
    }

    pub fn count(&self, track: Track, title: &str, unit: &str, value: f64) {
        let at = self.microseconds(now());
        self.add(track, json!({ "ph": "C", "name": title, "ts": at, "args": { unit: value } }));
    }

    fn microseconds(&self, nanos: u64) -> u64 {
        nanos.saturating_sub(self.origin) / 1000
    }

    fn add(&self, track: Track, mut event: Value) {
        (event["pid"], event["tid"]) = (track.pid.into(), track.thread.into());
        self.events.lock().push(event.to_string());
    }

    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        writeln!(to, "{{\"traceEvents\": [\n{}\n]}}", self.events.lock().join(",\n"))
    }
}
