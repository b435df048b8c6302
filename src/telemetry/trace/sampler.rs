//! The trace's counters, read from outside so that a target does nothing for them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::timeline::{Timeline, Track};
use crate::abi::page::{Field, MappedPage};
use crate::abi::units::{GIB, gb_per_second};
use crate::gpu::{self, Gpus};
use crate::os::process::Process;
use crate::os::threads;

const PROCESS_PERIOD: Duration = Duration::from_millis(5);
/// Less often, since NVML enters the driver that is being timed.
const GPU_PERIOD: Duration = Duration::from_millis(20);
const COPIED: [Field; 4] = [Field::OutBytes, Field::DirectOutBytes, Field::InBytes, Field::DirectInBytes];

#[derive(Default)]
pub struct Sampler(Mutex<Vec<Followed>>);

struct Followed {
    track: Track,
    process: Process,
    page: Option<MappedPage>,
    last: Reading,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    copied: [u64; COPIED.len()],
    host_bytes: u64,
    cpu: Duration,
    faults: u64,
}

impl Sampler {
    pub fn follow(&self, track: Track, process: &Process, timeline: &Timeline) {
        let page = process.status_page().ok().flatten();
        if let Some(last) = Reading::of(process, page.as_ref()) {
            let mut followed = Followed { track, process: process.clone(), page, last };
            followed.sample(timeline);
            self.0.lock().push(followed);
        }
    }

    pub fn during<T>(&self, timeline: &Timeline, work: impl FnOnce() -> T) -> T {
        let processes = || self.0.lock().retain_mut(|followed| followed.sample(timeline));
        let gpus = || {
            for gpu in Gpus::through_nvml(gpu::PATIENCE).unwrap_or_default().all() {
                if let Ok(memory) = gpu.memory() {
                    timeline.count(Track::of_command(), &format!("{gpu} memory"), "GiB", gib(memory.used));
                }
            }
        };
        // Apart, since NVML may wait for a step to end.
        repeating(PROCESS_PERIOD, processes, || repeating(GPU_PERIOD, gpus, work))
    }
}

/// Samples at the start of `work`, all through it, and once more after it.
fn repeating<T>(period: Duration, sample: impl Fn() + Send, work: impl FnOnce() -> T) -> T {
    let (done, is_done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let sampling = threads::spawn_in(scope, move || {
            sample();
            while is_done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                sample();
            }
            sample();
        });
        if let Err(error) = sampling {
            tracing::warn!("the trace will lack counters: {error}");
        }
        let _done_when_dropped = done;
        work()
    })
}

fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB as f64
}

impl Followed {
    /// Returns false once the process is gone.
    fn sample(&mut self, timeline: &Timeline) -> bool {
        let reading = Reading::of(&self.process, self.page.as_ref());
        // A counter's last value runs on to the end of the trace.
        let now = reading.unwrap_or(Reading { at: Instant::now(), host_bytes: 0, ..self.last });
        let before = std::mem::replace(&mut self.last, now);
        let seconds = (now.at - before.at).as_secs_f64();
        let count = |title, unit, value| timeline.count(self.track, title, unit, value);
        if self.page.is_some() {
            // A count that has fallen was cleared for a new cycle.
            let added = |(now, before): (&u64, u64)| now.checked_sub(before).unwrap_or(*now);
            let copied = now.copied.iter().zip(before.copied).map(added).fold(0, u64::saturating_add);
            count("copy rate", "GB/s", gb_per_second(copied, seconds));
        }
        count("host memory", "GiB", gib(now.host_bytes));
        count("CPU", "cores", now.cpu.saturating_sub(before.cpu).as_secs_f64() / seconds);
        count("page faults", "per second", now.faults.saturating_sub(before.faults) as f64 / seconds);
        reading.is_some()
    }
}

impl Reading {
    fn of(process: &Process, page: Option<&MappedPage>) -> Option<Self> {
        let files = procfs::process::Process::new(process.pid).ok()?;
        let stat = files.stat().ok().filter(|stat| stat.starttime == process.started)?;
        let status = files.status().ok()?;
        Some(Self {
            at: Instant::now(),
            copied: COPIED.map(|field| page.map_or(0, |page| page.get(field))),
            host_bytes: (status.vmrss? + status.hugetlbpages.unwrap_or(0)) << 10,
            cpu: cpu_time(process.pid)?,
            faults: stat.minflt + stat.majflt,
        })
    }
}

/// `/proc` gives it only in ticks of 10 ms.
fn cpu_time(pid: i32) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only the one value that it is lent.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
