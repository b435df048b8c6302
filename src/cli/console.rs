//! Shows what the lower layers report: their log lines on stderr, a progress bar on a terminal, and a trace.

use std::fmt::Debug;
use std::io::IsTerminal;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use super::output;
use crate::ops::observer::{Observer, Progress, StepRecord};
use crate::ops::options::Options;
use crate::target::Member;
use crate::telemetry::trace;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// The lines that wait for stderr, while `without_blocking` runs.
static QUEUE: Mutex<Option<SyncSender<String>>> = Mutex::new(None);
static DROPPED: AtomicU64 = AtomicU64::new(0);
const MOST_QUEUED: usize = 10_000;

struct Console;

/// During `work`, a thread of its own writes the log, and lines that it cannot keep up with are dropped.
pub fn without_blocking(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let ((queue, lines), (done, is_done)) = (mpsc::sync_channel(MOST_QUEUED), mpsc::channel::<()>());
    std::thread::Builder::new().name("log".to_owned()).spawn(move || {
        for line in lines {
            output::remark(line);
            if let count @ 1.. = DROPPED.swap(0, Relaxed) {
                output::remark(format_args!("warning: {count} lines were dropped, since stderr was blocked"));
            }
        }
        drop(done);
    })?;
    *QUEUE.lock() = Some(queue);
    let outcome = work();
    QUEUE.lock().take();
    if is_done.recv_timeout(Duration::from_secs(2)) == Err(RecvTimeoutError::Timeout) {
        // Anything more on stderr would block for ever.
        std::process::exit(outcome.is_err().into());
    }
    outcome
}

/// Once, before any command runs.
pub fn start() {
    let is_ours = filter_fn(|metadata| metadata.target().starts_with("cuwake"));
    let _ = tracing::subscriber::set_global_default(
        Registry::default().with(Console.and_then(trace::Spans).with_filter(is_ours)),
    );
}

/// The default options, with this as their observer.
pub fn options() -> Options {
    Options { observer: &Console, ..Options::default() }
}

impl<S: Subscriber> Layer<S> for Console {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let prefix = if *event.metadata().level() <= Level::WARN { "warning: " } else { "" };
        event.record(&mut |_: &Field, message: &dyn Debug| {
            if let Some(queue) = &*QUEUE.lock() {
                DROPPED.fetch_add(queue.try_send(format!("{prefix}{message:?}")).is_err().into(), Relaxed);
                return;
            }
            let print = || output::remark(format_args!("{prefix}{message:?}"));
            BAR.lock().as_ref().map_or_else(print, |bar| bar.suspend(print));
        });
    }
}

impl Observer for Console {
    fn found(&self, label: &str, members: &[Member]) {
        trace::follow(label, members);
    }

    fn took_step(&self, member: &Member, step: &StepRecord) {
        trace::add_step(member, step);
    }

    fn wants_progress(&self) -> bool {
        std::io::stderr().is_terminal()
    }

    fn progress(&self, progress: Option<Progress>) {
        let mut bar = BAR.lock();
        let Some(Progress { verb, done, total }) = progress else {
            return bar.take().iter().for_each(ProgressBar::finish_and_clear);
        };
        let template =
            total.map_or("{msg} {spinner} {elapsed}", |_| "{msg} [{wide_bar}] {bytes}/{total_bytes}");
        let bar = bar.get_or_insert_with(|| ProgressBar::new(0).with_message(verb));
        bar.set_style(
            ProgressStyle::with_template(template).expect("a valid template").progress_chars("=> "),
        );
        bar.set_length(total.unwrap_or(0));
        bar.set_position(done);
        bar.tick();
    }
}
