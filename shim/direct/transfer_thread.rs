//! The thread that offloads and reloads the heap. This is also the one place that decides when the gate opens: when
//! no command holds it, all memory is on the GPU, and all that is shared is attached.
//!
//! A lock from outside can block any of the engine's CUDA calls for good, so no control thread makes them. A restore
//! may come from outside too, so this thread reloads the memory by itself as soon as the driver lets it.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::driver::{Driver, Outcome, made};
use super::heap::{Depth, Heap, Room};
use crate::abi::cuda::{CheckpointApi, CudaError, State};
use crate::abi::journal::Phase;
use crate::abi::page::{Field, Note, Page};
use crate::abi::protocol::Window;
use crate::shim::intercept::gate::{self, sleep};
use crate::shim::sys;
use crate::shim::sys::log::{log, note};

/// How often a waiting command makes sure that no one else has locked the process.
const LOCK_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(250);
const LOOK_WHILE_ASLEEP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Scan(Depth),
    Detach,
    Offload,
    Reload(Room),
    CheckRoom(u64),
    SaveWindow(Window),
    LoadWindow(Window),
    Attach,
    Pin,
}

#[derive(Default)]
struct Progress {
    is_shut: bool,
    is_held: bool,
    /// The heap has been scanned since the gate was shut.
    is_scanned: bool,
    is_offloaded: bool,
    is_detached: bool,
    /// The last scan was for a checkpoint that leaves the contexts.
    left_context: bool,
    /// The command's lock has been lifted, and only the gate holds the program.
    is_lifted: bool,
    /// An offload has begun since the gate was shut.
    has_offloaded: bool,
    may_pin: bool,
    asked: Option<Job>,
    running: Option<Job>,
    answer: Option<Outcome>,
}

impl Progress {
    /// Pinning does not count, since it ends as soon as a command holds the gate.
    fn is_busy(&self) -> bool {
        self.running.is_some_and(|job| job != Job::Pin)
    }
}

pub struct TransferThread {
    driver: &'static Driver,
    api: CheckpointApi,
    status: &'static Page,
    heap: &'static Mutex<Heap>,
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl TransferThread {
    /// The caller starts the thread, on `serve`.
    pub(super) fn new(
        driver: &'static Driver,
        api: CheckpointApi,
        status: &'static Page,
        heap: &'static Mutex<Heap>,
    ) -> Self {
        Self { driver, api, status, heap, progress: Mutex::default(), changed: Condvar::new() }
    }

    /// Shuts the gate and holds it. Returns false if memory is on its way back, or a job outlasts the deadline.
    pub(super) fn shut_and_hold(&self, deadline: Instant) -> bool {
        let mut progress = self.progress.lock();
        // An earlier command's job may still be running.
        self.changed.wait_while_until(&mut progress, |progress| progress.is_busy(), deadline);
        let is_free = (!progress.is_offloaded || self.keeps_context()) && !progress.is_busy();
        if is_free {
            gate::shut();
            progress.is_shut = true;
            self.set_held(&mut progress, true);
        }
        is_free
    }

    /// If memory is offloaded or detached, holds the gate so that the thread does not bring it back by itself, and
    /// returns true.
    pub(super) fn hold_if_away(&self) -> bool {
        let mut progress = self.progress.lock();
        let is_away = self.is_away(&progress);
        if is_away {
            self.set_held(&mut progress, true);
        }
        is_away
    }

    pub(super) fn is_held(&self) -> bool {
        self.progress.lock().is_held
    }

    pub(super) fn may_offload(&self) -> bool {
        let progress = self.progress.lock();
        progress.is_held && progress.is_scanned
    }

    /// True if the gate must not admit anything, since the digests would be stale or the memory missing.
    pub(super) fn has_stopped(&self) -> bool {
        let progress = self.progress.lock();
        progress.is_scanned || self.is_away(&progress)
    }

    pub(super) fn is_detached(&self) -> bool {
        self.progress.lock().is_detached
    }

    pub(super) fn is_lifted(&self) -> bool {
        self.progress.lock().is_lifted
    }

    pub(super) fn set_lifted(&self, is_lifted: bool) {
        self.progress.lock().is_lifted = is_lifted;
    }

    pub(super) fn is_offloaded(&self) -> bool {
        self.progress.lock().is_offloaded
    }

    pub(super) fn left_context(&self) -> bool {
        self.progress.lock().left_context
    }

    /// The driver calls such a process running, so only a command's restore brings its memory back. The status page
    /// has the only record, since the restore thread clears it when anyone has the driver take the contexts off.
    pub(super) fn keeps_context(&self) -> bool {
        self.status.get(Field::KeepsContext) != 0
    }

    /// The caller must hold the gate.
    pub(super) fn set_keeps_context(&self, keeps_context: bool) {
        self.status.set(Field::KeepsContext, keeps_context.into());
    }

    fn is_away(&self, progress: &Progress) -> bool {
        progress.is_offloaded || progress.is_detached || self.keeps_context() || self.status.is_streamed()
    }

    pub fn release_hold(&self) {
        let mut progress = self.progress.lock();
        (progress.asked, progress.is_lifted) = (None, false);
        self.set_held(&mut progress, false);
        self.open_gate_if_idle(&mut progress);
    }

    fn set_held(&self, progress: &mut Progress, is_held: bool) {
        progress.is_held = is_held;
        self.status.set(Field::DirectHeld, is_held.into());
    }

    fn open_gate_if_idle(&self, progress: &mut Progress) {
        if progress.is_shut && !progress.is_held && !self.is_away(progress) && progress.running.is_none() {
            if std::mem::take(&mut progress.has_offloaded) {
                self.heap.lock().finish_restore();
            }
            (progress.is_shut, progress.is_scanned) = (false, false);
            gate::open();
        }
        self.changed.notify_all();
    }

    /// Runs `job` on the thread and waits for it. The caller must hold the gate, with the driver unlocked. If someone
    /// else locks the driver meanwhile, this returns an error and the thread finishes the job later.
    pub(super) fn run_and_wait(&self, job: Job) -> Outcome {
        let mut progress = self.progress.lock();
        progress.asked = Some(job);
        self.changed.notify_all();
        loop {
            let is_pending = |progress: &mut Progress| progress.asked.is_some() || progress.running.is_some();
            self.changed.wait_while_for(&mut progress, is_pending, LOCK_CHECK_INTERVAL);
            if !is_pending(&mut progress) {
                return progress.answer.take().unwrap_or(Err(CudaError::UNKNOWN));
            }
            if !MutexGuard::unlocked(&mut progress, || self.driver_runs()) {
                progress.asked = None;
                return Err(CudaError::ILLEGAL_STATE);
            }
        }
    }

    /// The state to report when the driver says `state`. The driver says running during an offload or a reload.
    pub fn effective_state(&self, state: State) -> State {
        let progress = self.progress.lock();
        // In case the pool did not see that checkpoint.
        (state == State::Checkpointed).then(|| self.set_keeps_context(false));
        let is_reloading = matches!(progress.running, Some(Job::Reload(_)));
        match state {
            State::Running if progress.running == Some(Job::Offload) => State::Checkpointing,
            State::Running if progress.is_lifted && !progress.is_busy() => State::Locked,
            State::Running if self.keeps_context() && !is_reloading => State::Checkpointed,
            State::Running if progress.is_offloaded || is_reloading => State::Restoring,
            state => state,
        }
    }

    pub(super) fn driver_runs(&self) -> bool {
        self.api.state(std::process::id() as i32) == Ok(State::Running)
    }

    pub(super) fn serve(&self) {
        gate::exempt_this_thread();
        let mut progress = self.progress.lock();
        loop {
            let must_return =
                |progress: &Progress| self.is_away(progress) && !progress.is_held && !self.keeps_context();
            if let Some(job) = progress.asked.take() {
                progress.answer = Some(self.run(job, &mut progress));
            } else if self.keeps_context() {
                if let Some(mut heap) = self.heap.try_lock().filter(|_| !progress.is_held) {
                    heap.block_cache.trim();
                }
                // The restore thread cannot wake this one.
                while self.changed.wait_for(&mut progress, RETRY).timed_out()
                    && progress.asked.is_none()
                    && self.keeps_context()
                    && !self.pin_while_idle(&mut progress)
                {}
                self.open_gate_if_idle(&mut progress);
            } else if !must_return(&progress) {
                self.changed.wait(&mut progress);
            } else if sleep::is_asleep() && self.status.state() == State::Checkpointed {
                self.heap.try_lock().into_iter().for_each(|mut heap| heap.block_cache.trim());
                // A call that the driver holds keeps polling. Only another tool's restore is missed for so long.
                self.changed.wait_for(&mut progress, LOOK_WHILE_ASLEEP);
            } else {
                let has_room = MutexGuard::unlocked(&mut progress, || self.wait_for_driver());
                if let Some(has_room) = has_room.filter(|_| must_return(&progress)) {
                    // Without room the reload is not tried, since the attempt would fill the GPU for a moment.
                    if self.status.is_streamed() {
                        // Only a command can bring its memory.
                        self.set_keeps_context(true);
                    } else if progress.is_offloaded
                        && (!has_room || self.run(Job::Reload(Room::Free), &mut progress).is_err())
                    {
                        note(self.status, Note::WaitsToReturn);
                    } else if must_return(&progress) && self.run(Job::Attach, &mut progress).is_err() {
                        note(self.status, Note::WaitsForPeer);
                    }
                }
                let pause = if progress.is_offloaded { RETRY } else { RETRY / 10 };
                self.changed.wait_while_for(&mut progress, |progress| must_return(progress), pause);
            }
        }
    }

    /// Returns false if there was nothing to do. The pause before it keeps it out of the way of a swap's other half.
    fn pin_while_idle(&self, progress: &mut MutexGuard<Progress>) -> bool {
        let is_due = |progress: &Progress| progress.may_pin && !progress.is_held && self.keeps_context();
        let was_due = is_due(progress);
        while is_due(progress) {
            if let Err(error) = self.run(Job::Pin, progress) {
                log!(Info, "cannot pin the block cache, so its restore is slower: {error}");
            }
        }
        was_due
    }

    /// Trims the block cache, then waits for as long as the driver is locked. Returns whether the GPU has room then,
    /// or `None` if the driver is locked again.
    fn wait_for_driver(&self) -> Option<bool> {
        let lacking = sys::catch_panic(|| {
            let mut heap = self.heap.lock();
            heap.block_cache.trim();
            heap.lacking()
        });
        // The driver holds this call while the process is locked.
        let free =
            |context| self.driver.within(context, || made(|free| self.driver.cuMemGetInfo_v2(free, &mut 0)));
        let has_room = lacking
            .into_iter()
            .flatten()
            .all(|(context, needed)| free(context).is_ok_and(|free| free as u64 >= needed));
        self.driver_runs().then_some(has_room)
    }

    fn run(&self, job: Job, progress: &mut MutexGuard<Progress>) -> Outcome {
        progress.running = Some(job);
        progress.has_offloaded |= job == Job::Offload;
        let (started, keeps_context) = (Instant::now(), self.keeps_context());
        let (outcome, is_offloaded, is_detached, left_context, may_pin) =
            MutexGuard::unlocked(progress, || {
                let mut heap = self.heap.lock();
                let outcome = sys::catch_panic(|| match job {
                    Job::Scan(depth) => heap.scan(depth),
                    Job::Detach => self.status.timed(Phase::Detach, || heap.detach()),
                    Job::Attach => heap.attach(),
                    Job::Offload => heap.offload(),
                    Job::Pin => Heap::pin_more(&mut heap),
                    Job::SaveWindow(window) => heap.save_window(window),
                    Job::LoadWindow(window) => {
                        heap.leave_as_now();
                        heap.load_window(window)
                    }
                    Job::CheckRoom(bytes) => heap.check_room(bytes),
                    Job::Reload(room) => {
                        // A deeper checkpoint may have been prepared since, and then refused.
                        keeps_context.then(|| heap.leave_as_now());
                        heap.reload(room)
                    }
                });
                (
                    outcome.unwrap_or(Err(CudaError::UNKNOWN)),
                    heap.is_offloaded(),
                    heap.is_detached,
                    heap.keeps_context(),
                    heap.may_pin(),
                )
            });
        if outcome != Err(CudaError::NOT_READY) && job != Job::Pin {
            log!(Debug, "{job:?}: {outcome:?} after {:.1?}", started.elapsed());
        }
        (progress.running, progress.is_offloaded, progress.is_detached) = (None, is_offloaded, is_detached);
        (progress.left_context, progress.may_pin) = (left_context, may_pin);
        if matches!(job, Job::Scan(_)) {
            // An earlier scan still holds for what is off the GPU.
            progress.is_scanned = outcome.is_ok() || keeps_context;
        }
        if !is_detached {
            self.status.withdraw(Note::WaitsForPeer);
        }
        if !is_offloaded {
            self.status.withdraw(Note::WaitsToReturn);
        }
        self.open_gate_if_idle(progress);
        outcome
    }
}
