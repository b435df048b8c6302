//! Threads that share one job at a time with the thread that posts it.
//!
//! A job is cut into slices, and a slice belongs to whoever first claims it for that job's generation. Each
//! thread tries its own slices and then the others', so the poster finishes alone if the rest are frozen. A
//! claim proves that the job is unfinished, and only then does the claimer read the job's arguments.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::job::{Job, TASKS, Task};
use super::trial::StandingTrial;
use super::{Filling, Kernels};
use crate::abi::journal;
use crate::abi::settings::MAX_THREADS;
use crate::shim::sys::{self, Bell};

/// Below this, handing out slices costs more than it saves.
const SMALLEST_SHARED: usize = 64 << 10;
/// Only copies of about a whole bounce buffer can be compared.
const SMALLEST_TIMED: usize = 1 << 20;
/// Longer than any gap between the copies of one transfer.
const SPIN: Duration = Duration::from_millis(2);
/// Slices for each thread. Threads that share a core run slower, so the others take their last ones.
const GRAIN: usize = 4;
/// Evicting bounce lines doubles what the link can do, and more than halves what a thread can. It pays from here.
const FEWEST_TO_EVICT: usize = 6;

/// A job's generation and its number of threads, in one word so that the two always match.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ticket(u64);

impl Ticket {
    fn next(self, threads: usize) -> Self {
        Self(((self.0 >> 8) + 1) << 8 | threads as u64)
    }

    fn threads(self) -> usize {
        (self.0 & 0xff) as usize
    }

    fn slices(self) -> usize {
        self.threads() * GRAIN
    }

    /// A slice's mark only grows: claimed, then one more when done, or two more when done with `true`.
    fn claimed(self) -> u64 {
        self.0 >> 8 << 2
    }
}

/// Keeps a value's cache line, and the neighbour that is fetched with it, to itself.
#[repr(align(128))]
#[derive(Default)]
struct Alone<T>(T);

#[derive(Default)]
struct Notice {
    ticket: AtomicU64,
    task: AtomicUsize,
    to: AtomicUsize,
    from: AtomicUsize,
    length: AtomicUsize,
    evicts: AtomicBool,
    filling: AtomicUsize,
}

#[derive(Default)]
struct Posting {
    is_taken: AtomicBool,
    /// The poster did so much of the last job that few threads can have helped: they may be frozen.
    is_short_handed: AtomicBool,
}

struct Board {
    notice: Alone<Notice>,
    marks: [Alone<[AtomicU64; GRAIN]>; MAX_THREADS],
    kernels: Kernels,
    posting: Alone<Posting>,
    active: AtomicUsize,
    someone_sleeps: AtomicBool,
    work: Bell,
    resized: Bell,
}

impl Board {
    /// Returns the job if this thread won the slice and ran it.
    fn try_slice(&self, ticket: Ticket, index: usize) -> Option<Job> {
        let mark = &self.marks[index / GRAIN].0[index % GRAIN];
        mark.fetch_update(Acquire, Relaxed, |mark| (mark < ticket.claimed()).then_some(ticket.claimed()))
            .ok()?;
        let notice = &self.notice.0;
        let job = Job {
            task: TASKS[notice.task.load(Relaxed)],
            to: notice.to.load(Relaxed),
            from: notice.from.load(Relaxed),
            length: notice.length.load(Relaxed),
            evicts: notice.evicts.load(Relaxed),
            filling: Filling::ALL[notice.filling.load(Relaxed)],
        };
        let part = job.slice(index, ticket.slices());
        // SAFETY: the poster waits for this slice, and the claim makes it ours alone.
        let flagged = unsafe { job.run(part.clone(), self.kernels) };
        mark.store(ticket.claimed() + 1 + u64::from(flagged), Release);
        job.tidy(part, flagged, self.kernels);
        Some(job)
    }

    /// Takes its own slices first, which it may have prefetched, and then the others' from the back.
    /// Returns the job if it got a slice, and how many it got.
    fn help(&self, ticket: Ticket, own: usize) -> (Option<Job>, usize) {
        let others =
            move |part| (own + 1..ticket.threads()).chain(0..own).map(move |other| other * GRAIN + part);
        let order = (own * GRAIN..(own + 1) * GRAIN).chain((0..GRAIN).rev().flat_map(others));
        order
            .filter_map(|index| self.try_slice(ticket, index))
            .fold((None, 0), |(_, taken), job| (Some(job), taken + 1))
    }

    fn ticket(&self) -> Ticket {
        Ticket(self.notice.0.ticket.load(SeqCst))
    }

    fn serve(&self, own: usize) {
        let mut seen = Ticket(0);
        let mut spin = Duration::ZERO;
        loop {
            let resizes = self.resized.rings();
            match self.active.load(SeqCst) {
                0 => return,
                active if own >= active => self.resized.wait(resizes),
                _ => {
                    let Some(ticket) = self.wait_for_job(seen, std::mem::take(&mut spin)) else { continue };
                    (seen, spin) = (ticket, SPIN);
                    if own < ticket.threads()
                        && let (Some(job @ Job { task: Task::Load, .. }), _) = self.help(ticket, own)
                    {
                        self.prefetch_next(job, ticket, own);
                    }
                }
            }
        }
    }

    /// Spins, then sleeps once. `None` tells the caller to look at the crew's size again.
    fn wait_for_job(&self, seen: Ticket, spin: Duration) -> Option<Ticket> {
        let fresh = || Some(self.ticket()).filter(|ticket| *ticket != seen);
        let since = Instant::now();
        while since.elapsed() < spin {
            for _ in 0..256 {
                if let Some(ticket) = fresh() {
                    return Some(ticket);
                }
                hint::spin_loop();
            }
        }
        let rings = self.work.rings();
        self.someone_sleeps.store(true, SeqCst);
        if fresh().is_none() && self.active.load(SeqCst) != 0 {
            self.work.wait(rings);
        }
        fresh()
    }

    /// The driver mostly reads the image in order, and is busy with the GPU between two copies.
    fn prefetch_next(&self, job: Job, ticket: Ticket, own: usize) {
        let offsets = job.slice(own, ticket.threads()).step_by(1024);
        for offset in offsets.take_while(|_| self.ticket() == ticket) {
            self.kernels.prefetch(job.from + job.length + offset, 1024);
        }
    }
}

pub struct Crew {
    board: Arc<Board>,
    threads: usize,
    trial: StandingTrial,
}

impl Crew {
    /// `threads` counts the one that posts. Fewer are used if the system refuses more.
    pub fn start(threads: usize, kernels: Kernels) -> Self {
        let mut crew = Self::unstaffed(threads, kernels);
        let started = (1..crew.threads).take_while(|&own| {
            let board = crew.board.clone();
            sys::spawn("cuwake-crew", move || board.serve(own)).is_ok()
        });
        crew.threads = 1 + started.count();
        crew.resize(crew.threads);
        crew
    }

    fn unstaffed(threads: usize, kernels: Kernels) -> Self {
        let threads = threads.clamp(1, MAX_THREADS);
        let board = Board {
            notice: Alone::default(),
            marks: std::array::from_fn(|_| Alone::default()),
            kernels,
            posting: Alone::default(),
            active: AtomicUsize::new(threads),
            someone_sleeps: AtomicBool::new(false),
            work: Bell::default(),
            resized: Bell::default(),
        };
        Self { board: Arc::new(board), threads, trial: StandingTrial::new() }
    }

    /// Uses this many of the threads from now on. The others sleep.
    pub fn resize(&self, threads: usize) {
        let threads = threads.clamp(1, self.threads);
        if self.board.active.swap(threads, SeqCst) != threads {
            self.board.resized.ring();
        }
    }

    pub fn size(&self) -> usize {
        self.board.active.load(Relaxed)
    }

    pub fn kernels(&self) -> Kernels {
        self.board.kernels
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
        // Most data shows in its first bytes, which spares it a job.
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
        let board = &*self.board;
        let (threads, posting) = (self.size(), &board.posting.0);
        let has_hands = threads >= FEWEST_TO_EVICT && !posting.is_short_handed.load(Relaxed);
        let evicts = has_hands || board.kernels.always_evicts;
        let filling = match job.task {
            _ if !evicts => Filling::Streamed,
            Task::Load if job.length >= SMALLEST_TIMED => self.trial.way_at(journal::now()),
            _ => self.trial.winner(),
        };
        let job = Job { evicts, filling, ..job };
        if threads == 1 || job.length < SMALLEST_SHARED || posting.is_taken.swap(true, Acquire) {
            // SAFETY: our callers borrow the job's memory until we return.
            let flagged = unsafe { job.run(0..job.length, board.kernels) };
            job.tidy(0..job.length, flagged, board.kernels);
            return flagged;
        }
        let notice = &board.notice.0;
        let ticket = board.ticket().next(threads);
        notice.task.store(job.task as usize, Relaxed);
        notice.to.store(job.to, Relaxed);
        notice.from.store(job.from, Relaxed);
        notice.length.store(job.length, Relaxed);
        notice.evicts.store(job.evicts, Relaxed);
        notice.filling.store(job.filling as usize, Relaxed);
        notice.ticket.store(ticket.0, SeqCst);
        if board.someone_sleeps.load(SeqCst) && board.someone_sleeps.swap(false, SeqCst) {
            board.work.ring();
        }
        let (_, taken) = board.help(ticket, 0);
        posting.is_short_handed.store(taken * (FEWEST_TO_EVICT - 2) > ticket.slices(), Relaxed);
        let marks = board.marks[..threads].iter().flat_map(|marks| &marks.0);
        let flagged = marks.filter(|mark| wait_until_done(mark, ticket)).count();
        posting.is_taken.store(false, Release);
        flagged > 0
    }
}

/// Returns the slice's flag.
fn wait_until_done(mark: &AtomicU64, ticket: Ticket) -> bool {
    let mut spins = 0u32;
    loop {
        match mark.load(Acquire) - ticket.claimed() {
            // Its owner may have been preempted and need this very CPU.
            0 if spins > 4096 => thread::yield_now(),
            0 => hint::spin_loop(),
            done => return done == 2,
        }
        spins = spins.saturating_add(1);
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.active.store(0, SeqCst);
        self.board.resized.ring();
        self.board.work.ring();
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

    fn exercise(crew: &Crew, length: usize, shift: usize) {
        let source: Vec<u8> = (0..length).map(|index| ((index + shift) % 251 + 1) as u8).collect();
        let mut buffer = vec![0xEE; shift + length + 64];
        let middle = shift..shift + length;
        for (copy, clear) in [Crew::save, Crew::load].into_iter().zip([Crew::clear, Crew::load_zeros]) {
            copy(crew, &mut buffer[middle.clone()], &source);
            assert!(buffer[middle.clone()] == source);
            clear(crew, &mut buffer[middle.clone()]);
            assert!(buffer[middle.clone()].iter().all(|byte| *byte == 0));
        }
        assert!(crew.is_zero(&buffer[middle.clone()]));
        buffer[shift + length * shift / 64] = 1;
        assert!(!crew.is_zero(&buffer[middle.clone()]));
        assert!(buffer[..shift].iter().chain(&buffer[middle.end..]).all(|byte| *byte == 0xEE));
    }

    #[test]
    fn a_frozen_crew_costs_only_speed_and_does_no_harm_when_it_thaws() {
        let crew = Crew::unstaffed(12, kernels());
        exercise(&crew, 2 << 20, 63);
        let stale = crew.board.ticket();
        crew.resize(3);
        exercise(&crew, 2 << 20, 1);
        assert!((0..stale.slices()).all(|index| crew.board.try_slice(stale, index).is_none()));
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(24))]

        #[test]
        fn any_crew_does_any_sequence_of_jobs(
            threads in 1..9usize,
            jobs in vec((1..600_000usize, 0..64usize, 1..9usize), 1..8),
        ) {
            let crew = Crew::start(threads, kernels());
            for (length, shift, size) in jobs {
                crew.resize(size);
                exercise(&crew, length, shift);
            }
        }
    }
}
