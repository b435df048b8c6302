//! Threads that share one job at a time with the thread that posts it.
//!
//! A job is cut into slices, and a slice belongs to whoever first claims it for that job's generation. Each thread
//! tries its own slices and then the others', so the thread that posted the job finishes it alone if the rest are
//! frozen. A thread reads the job's arguments only after a claim, which proves that the job is unfinished.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::job::{Job, TASKS, Task};
use super::trial::RepeatingTrial;
use super::{Filling, Kernels};
use crate::abi::journal;
use crate::abi::settings::MAX_THREADS;
use crate::shim::sys::{self, Notifier};

/// Below this, handing out slices costs more than it saves.
const SMALLEST_SHARED: usize = 64 << 10;
/// Only copies of about a whole bounce buffer can be compared.
const SMALLEST_TIMED: usize = 1 << 20;
/// Longer than any gap between the copies of one transfer.
const SPIN: Duration = Duration::from_millis(2);
/// Slices for each thread. Threads that share a core run slower, so the others take their last ones.
const SLICES_PER_THREAD: usize = 4;
/// Evicting the bounce buffer's cache lines doubles the GPU's speed, but more than halves each thread's. It pays with
/// at least this many threads.
const FEWEST_TO_EVICT: usize = 6;

/// A job's generation and its number of threads, in one word so that the two always match.
#[derive(Clone, Copy, PartialEq, Eq)]
struct JobId(u64);

impl JobId {
    fn next(self, threads: usize) -> Self {
        Self(((self.0 >> 8) + 1) << 8 | threads as u64)
    }

    fn threads(self) -> usize {
        (self.0 & 0xff) as usize
    }

    fn slices(self) -> usize {
        self.threads() * SLICES_PER_THREAD
    }

    /// The mark of a slice that is claimed for this job. It grows by 1 when the slice is done, or by 2 if `Job::run`
    /// returned true. It never shrinks.
    fn claimed(self) -> u64 {
        self.0 >> 8 << 2
    }
}

/// Keeps a value's cache line, and the neighbour that is fetched with it, to itself.
#[repr(align(128))]
#[derive(Default)]
struct CachePadded<T>(T);

#[derive(Default)]
struct PostedJob {
    job_id: AtomicU64,
    task: AtomicUsize,
    to: AtomicUsize,
    from: AtomicUsize,
    length: AtomicUsize,
    evicts: AtomicBool,
    filling: AtomicUsize,
}

#[derive(Default)]
struct PosterState {
    is_taken: AtomicBool,
    /// The posting thread did so much of the last job that few workers can have helped. They may be frozen.
    had_few_helpers: AtomicBool,
}

struct Shared {
    posted: CachePadded<PostedJob>,
    marks: [CachePadded<[AtomicU64; SLICES_PER_THREAD]>; MAX_THREADS],
    kernels: Kernels,
    poster: CachePadded<PosterState>,
    active: AtomicUsize,
    someone_sleeps: AtomicBool,
    work: Notifier,
    resized: Notifier,
}

impl Shared {
    /// Returns the job if this thread won the slice and ran it.
    fn try_slice(&self, job_id: JobId, index: usize) -> Option<Job> {
        let mark = &self.marks[index / SLICES_PER_THREAD].0[index % SLICES_PER_THREAD];
        mark.fetch_update(Acquire, Relaxed, |mark| (mark < job_id.claimed()).then_some(job_id.claimed()))
            .ok()?;
        let posted = &self.posted.0;
        let job = Job {
            task: TASKS[posted.task.load(Relaxed)],
            to: posted.to.load(Relaxed),
            from: posted.from.load(Relaxed),
            length: posted.length.load(Relaxed),
            evicts: posted.evicts.load(Relaxed),
            filling: Filling::ALL[posted.filling.load(Relaxed)],
        };
        let part = job.slice(index, job_id.slices());
        // SAFETY: the poster waits for this slice, and the claim makes it ours alone.
        let flagged = unsafe { job.run(part.clone(), self.kernels) };
        mark.store(job_id.claimed() + 1 + u64::from(flagged), Release);
        job.demote_lines(part, flagged, self.kernels);
        Some(job)
    }

    /// Takes its own slices first, which it may have prefetched, and then the others' from the back.
    /// Returns the job if it got a slice, and how many it got.
    fn help(&self, job_id: JobId, own: usize) -> (Option<Job>, usize) {
        let others = move |part| {
            (own + 1..job_id.threads()).chain(0..own).map(move |other| other * SLICES_PER_THREAD + part)
        };
        let order = (own * SLICES_PER_THREAD..(own + 1) * SLICES_PER_THREAD)
            .chain((0..SLICES_PER_THREAD).rev().flat_map(others));
        order
            .filter_map(|index| self.try_slice(job_id, index))
            .fold((None, 0), |(_, taken), job| (Some(job), taken + 1))
    }

    fn job_id(&self) -> JobId {
        JobId(self.posted.0.job_id.load(SeqCst))
    }

    fn serve(&self, own: usize) {
        let mut seen = JobId(0);
        let mut spin = Duration::ZERO;
        loop {
            let resizes = self.resized.count();
            match self.active.load(SeqCst) {
                0 => return,
                active if own >= active => self.resized.wait(resizes),
                _ => {
                    let Some(job_id) = self.wait_for_job(seen, std::mem::take(&mut spin)) else { continue };
                    (seen, spin) = (job_id, SPIN);
                    if own < job_id.threads()
                        && let (Some(job @ Job { task: Task::Load, .. }), _) = self.help(job_id, own)
                    {
                        self.prefetch_next(job, job_id, own);
                    }
                }
            }
        }
    }

    /// Spins, then sleeps once. After `None`, the caller must check the number of workers again.
    fn wait_for_job(&self, seen: JobId, spin: Duration) -> Option<JobId> {
        let fresh = || Some(self.job_id()).filter(|job_id| *job_id != seen);
        let since = Instant::now();
        while since.elapsed() < spin {
            for _ in 0..256 {
                if let Some(job_id) = fresh() {
                    return Some(job_id);
                }
                hint::spin_loop();
            }
        }
        let notified = self.work.count();
        self.someone_sleeps.store(true, SeqCst);
        if fresh().is_none() && self.active.load(SeqCst) != 0 {
            self.work.wait(notified);
        }
        fresh()
    }

    /// Prefetches this thread's part of the likely next copy. The driver mostly reads the image in order, and is busy
    /// with the GPU between two copies.
    fn prefetch_next(&self, job: Job, job_id: JobId, own: usize) {
        let offsets = job.slice(own, job_id.threads()).step_by(1024);
        for offset in offsets.take_while(|_| self.job_id() == job_id) {
            self.kernels.prefetch(job.from + job.length + offset, 1024);
        }
    }
}

pub struct CopyWorkers {
    shared: Arc<Shared>,
    threads: usize,
    trial: RepeatingTrial,
}

impl CopyWorkers {
    /// `threads` counts the one that posts. Fewer are used if the system refuses more.
    pub fn start(threads: usize, kernels: Kernels) -> Self {
        let mut workers = Self::without_threads(threads, kernels);
        let started = (1..workers.threads).take_while(|&own| {
            let shared = workers.shared.clone();
            sys::spawn("cuwake-copy", move || shared.serve(own)).is_ok()
        });
        workers.threads = 1 + started.count();
        workers.resize(workers.threads);
        workers
    }

    fn without_threads(threads: usize, kernels: Kernels) -> Self {
        let threads = threads.clamp(1, MAX_THREADS);
        let shared = Shared {
            posted: CachePadded::default(),
            marks: std::array::from_fn(|_| CachePadded::default()),
            kernels,
            poster: CachePadded::default(),
            active: AtomicUsize::new(threads),
            someone_sleeps: AtomicBool::new(false),
            work: Notifier::default(),
            resized: Notifier::default(),
        };
        Self { shared: Arc::new(shared), threads, trial: RepeatingTrial::new() }
    }

    /// Uses this many of the threads from now on. The others sleep.
    pub fn resize(&self, threads: usize) {
        let threads = threads.clamp(1, self.threads);
        if self.shared.active.swap(threads, SeqCst) != threads {
            self.shared.resized.notify();
        }
    }

    pub fn size(&self) -> usize {
        self.shared.active.load(Relaxed)
    }

    pub fn kernels(&self) -> Kernels {
        self.shared.kernels
    }

    /// Copies out of a bounce buffer.
    pub fn save(&self, to: &mut [u8], from: &[u8]) {
        self.run(Job::copy(Task::Save, to, from));
    }

    /// Copies into a bounce buffer.
    pub fn load(&self, to: &mut [u8], from: &[u8]) {
        self.run(Job::copy(Task::Load, to, from));
    }

    /// Clears a bounce buffer.
    pub fn load_zeros(&self, to: &mut [u8]) {
        self.run_on(Task::LoadZeros, to);
    }

    pub fn is_zero(&self, bytes: &[u8]) -> bool {
        // Most data has a non-zero byte among its first 64, and then no job is needed.
        bytes.iter().take(64).all(|byte| *byte == 0)
            && !self.run(Job::new(Task::Scan, 0, bytes.as_ptr() as usize, bytes.len()))
    }

    pub fn clear(&self, bytes: &mut [u8]) {
        self.run_on(Task::Clear, bytes);
    }

    /// Faults in whole huge pages, each on one thread. Returns false if the kernel refused any.
    pub fn populate(&self, pages: &mut [u8]) -> bool {
        !self.run_on(Task::Populate, pages)
    }

    pub fn touch(&self, pages: &mut [u8]) {
        self.run_on(Task::Touch, pages);
    }

    fn run_on(&self, task: Task, bytes: &mut [u8]) -> bool {
        self.run(Job::new(task, bytes.as_mut_ptr() as usize, 0, bytes.len()))
    }

    fn run(&self, job: Job) -> bool {
        let shared = &*self.shared;
        let (threads, poster) = (self.size(), &shared.poster.0);
        let has_enough_threads = threads >= FEWEST_TO_EVICT && !poster.had_few_helpers.load(Relaxed);
        let evicts = has_enough_threads || shared.kernels.always_evicts;
        let filling = match job.task {
            _ if !evicts => Filling::Streamed,
            Task::Load if job.length >= SMALLEST_TIMED => self.trial.way_at(journal::now()),
            _ => self.trial.winner(),
        };
        let job = Job { evicts, filling, ..job };
        if threads == 1 || job.length < SMALLEST_SHARED || poster.is_taken.swap(true, Acquire) {
            // SAFETY: our callers borrow the job's memory until we return.
            let flagged = unsafe { job.run(0..job.length, shared.kernels) };
            job.demote_lines(0..job.length, flagged, shared.kernels);
            return flagged;
        }
        let posted = &shared.posted.0;
        let job_id = shared.job_id().next(threads);
        posted.task.store(job.task as usize, Relaxed);
        posted.to.store(job.to, Relaxed);
        posted.from.store(job.from, Relaxed);
        posted.length.store(job.length, Relaxed);
        posted.evicts.store(job.evicts, Relaxed);
        posted.filling.store(job.filling as usize, Relaxed);
        posted.job_id.store(job_id.0, SeqCst);
        if shared.someone_sleeps.load(SeqCst) && shared.someone_sleeps.swap(false, SeqCst) {
            shared.work.notify();
        }
        let (_, taken) = shared.help(job_id, 0);
        poster.had_few_helpers.store(taken * (FEWEST_TO_EVICT - 2) > job_id.slices(), Relaxed);
        let marks = shared.marks[..threads].iter().flat_map(|marks| &marks.0);
        let flagged = marks.filter(|mark| wait_until_done(mark, job_id)).count();
        poster.is_taken.store(false, Release);
        flagged > 0
    }
}

/// Returns the slice's flag.
fn wait_until_done(mark: &AtomicU64, job_id: JobId) -> bool {
    let mut spins = 0u32;
    loop {
        match mark.load(Acquire) - job_id.claimed() {
            // Its owner may have been preempted and need this very CPU.
            0 if spins > 4096 => thread::yield_now(),
            0 => hint::spin_loop(),
            done => return done == 2,
        }
        spins = spins.saturating_add(1);
    }
}

impl Drop for CopyWorkers {
    fn drop(&mut self) {
        self.shared.active.store(0, SeqCst);
        self.shared.resized.notify();
        self.shared.work.notify();
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn kernels() -> Kernels {
        Kernels::new(Default::default(), crate::abi::settings::CacheHint::Demote)
    }

    fn exercise(workers: &CopyWorkers, length: usize, shift: usize) {
        let source: Vec<u8> = (0..length).map(|index| ((index + shift) % 251 + 1) as u8).collect();
        let mut buffer = vec![0xEE; shift + length + 64];
        let middle = shift..shift + length;
        for (copy, clear) in [CopyWorkers::save, CopyWorkers::load]
            .into_iter()
            .zip([CopyWorkers::clear, CopyWorkers::load_zeros])
        {
            copy(workers, &mut buffer[middle.clone()], &source);
            assert!(buffer[middle.clone()] == source);
            clear(workers, &mut buffer[middle.clone()]);
            assert!(buffer[middle.clone()].iter().all(|byte| *byte == 0));
        }
        assert!(workers.is_zero(&buffer[middle.clone()]));
        buffer[shift + length * shift / 64] = 1;
        assert!(!workers.is_zero(&buffer[middle.clone()]));
        assert!(buffer[..shift].iter().chain(&buffer[middle.end..]).all(|byte| *byte == 0xEE));
    }

    #[test]
    fn frozen_workers_cost_only_speed_and_do_no_harm_when_they_resume() {
        let workers = CopyWorkers::without_threads(12, kernels());
        exercise(&workers, 2 << 20, 63);
        let stale = workers.shared.job_id();
        workers.resize(3);
        exercise(&workers, 2 << 20, 1);
        assert!((0..stale.slices()).all(|index| workers.shared.try_slice(stale, index).is_none()));
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(24))]

        #[test]
        fn any_number_of_workers_do_any_sequence_of_jobs(
            threads in 1..9usize,
            jobs in vec((1..600_000usize, 0..64usize, 1..9usize), 1..8),
        ) {
            let workers = CopyWorkers::start(threads, kernels());
            for (length, shift, size) in jobs {
                workers.resize(size);
                exercise(&workers, length, shift);
            }
        }
    }
}
