//! The thread that moves the heap, and the one place that decides when the gate opens: when no command holds it
//! and all memory is home.
//!
//! A lock from outside can stop any of the engine's CUDA calls for good, so no control thread makes them. And since
//! a restore may come from outside too, the keeper brings the memory back unasked as soon as the driver lets it.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::driver::{Driver, Outcome, made};
use super::heap::Heap;
use crate::abi::cuda::{CheckpointApi, CudaError, State};
use crate::abi::page::{Field, Note, Page};
use crate::shim::intercept::gate;
use crate::shim::sys;
use crate::shim::sys::log::{log, note};

/// How often a waiting command makes sure that no one else has locked the process.
const LOOK_AROUND: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Survey,
    Leave,
    ComeBack,
}

#[derive(Default)]
struct Desk {
    is_shut: bool,
    is_held: bool,
    is_away: bool,
    /// Since the gate was shut.
    has_left: bool,
    asked: Option<Job>,
    running: Option<Job>,
    answer: Option<Outcome>,
}

pub struct Keeper {
    driver: &'static Driver,
    api: CheckpointApi,
    status: &'static Page,
    heap: &'static Mutex<Heap>,
    desk: Mutex<Desk>,
    changed: Condvar,
}

impl Keeper {
    /// The caller starts the thread, on `serve`.
    pub(super) fn new(
        driver: &'static Driver,
        api: CheckpointApi,
        status: &'static Page,
        heap: &'static Mutex<Heap>,
    ) -> Self {
        Self { driver, api, status, heap, desk: Mutex::default(), changed: Condvar::new() }
    }

    /// Shuts the open gate and holds it, or gives up at the deadline. Returns false if it was shut already.
    pub(super) fn shut_and_hold(&self, deadline: Instant) -> Outcome<bool> {
        let mut desk = self.desk.lock();
        // An earlier command may have left a job behind.
        let is_ending = |desk: &mut Desk| desk.running.is_some();
        self.changed.wait_while_until(&mut desk, is_ending, deadline);
        if desk.is_shut {
            return Ok(false);
        }
        if !MutexGuard::unlocked(&mut desk, || gate::shut(deadline)) {
            return Err(CudaError::NOT_READY);
        }
        desk.is_shut = true;
        self.set_held(&mut desk, true);
        Ok(true)
    }

    /// Keeps the keeper from acting by itself. Returns false if there is nothing for it to do.
    pub(super) fn hold_if_away(&self) -> bool {
        let mut desk = self.desk.lock();
        let is_away = desk.is_away;
        if is_away {
            self.set_held(&mut desk, true);
        }
        is_away
    }

    pub(super) fn is_held(&self) -> bool {
        self.desk.lock().is_held
    }

    pub(super) fn is_away(&self) -> bool {
        self.desk.lock().is_away
    }

    pub fn let_go(&self) {
        let mut desk = self.desk.lock();
        desk.asked = None;
        self.set_held(&mut desk, false);
        self.settle(&mut desk);
    }

    fn set_held(&self, desk: &mut Desk, is_held: bool) {
        desk.is_held = is_held;
        self.status.set(Field::DirectHeld, is_held.into());
    }

    fn settle(&self, desk: &mut Desk) {
        if desk.is_shut && !desk.is_held && !desk.is_away && desk.running.is_none() {
            if std::mem::take(&mut desk.has_left) {
                self.heap.lock().settle_in();
            }
            desk.is_shut = false;
            gate::open();
        }
        self.changed.notify_all();
    }

    /// For the command that holds the gate, while the driver is unlocked. If someone else locks it meanwhile, the
    /// keeper is left to finish.
    pub(super) fn have_done(&self, job: Job) -> Outcome {
        let mut desk = self.desk.lock();
        desk.asked = Some(job);
        self.changed.notify_all();
        loop {
            let is_pending = |desk: &mut Desk| desk.asked.is_some() || desk.running.is_some();
            self.changed.wait_while_for(&mut desk, is_pending, LOOK_AROUND);
            if !is_pending(&mut desk) {
                return desk.answer.take().unwrap_or(Err(CudaError::UNKNOWN));
            }
            if !MutexGuard::unlocked(&mut desk, || self.driver_runs()) {
                desk.asked = None;
                return Err(CudaError::ILLEGAL_STATE);
            }
        }
    }

    /// What the process is in truth, when the driver calls it `state`.
    pub fn state_behind(&self, state: State) -> State {
        let desk = self.desk.lock();
        match state {
            State::Running if desk.running == Some(Job::Leave) => State::Checkpointing,
            State::Running if desk.is_away || desk.running == Some(Job::ComeBack) => State::Restoring,
            state => state,
        }
    }

    fn driver_runs(&self) -> bool {
        self.api.state(std::process::id() as i32) == Ok(State::Running)
    }

    pub(super) fn serve(&self) {
        gate::exempt_this_thread();
        let mut desk = self.desk.lock();
        loop {
            let is_left_alone = |desk: &Desk| desk.is_away && !desk.is_held;
            if let Some(job) = desk.asked.take() {
                desk.answer = Some(self.run(job, &mut desk));
            } else if !is_left_alone(&desk) {
                self.changed.wait(&mut desk);
            } else {
                let has_room = MutexGuard::unlocked(&mut desk, || self.wait_for_driver());
                let may_try = has_room.is_some() && is_left_alone(&desk);
                // Without room it does not try, which would fill the GPU for a moment.
                if may_try && (has_room == Some(false) || self.run(Job::ComeBack, &mut desk).is_err()) {
                    note(self.status, Note::WaitsToReturn);
                }
                self.changed.wait_while_for(&mut desk, |desk| is_left_alone(desk), RETRY);
            }
        }
    }

    /// Tidies the shelf, then waits for as long as the driver is locked. Says whether the GPU has room then, or
    /// gives `None` if the driver is locked again.
    fn wait_for_driver(&self) -> Option<bool> {
        let unmapped = sys::shielded(|| {
            let mut heap = self.heap.lock();
            heap.shelf.trim();
            heap.unmapped()
        });
        // The driver holds this call while the process is locked.
        let free =
            |context| self.driver.within(context, || made(|free| self.driver.cuMemGetInfo_v2(free, &mut 0)));
        let has_room = unmapped
            .into_iter()
            .flatten()
            .all(|(context, needed)| free(context).is_ok_and(|free| free >= needed));
        self.driver_runs().then_some(has_room)
    }

    fn run(&self, job: Job, desk: &mut MutexGuard<Desk>) -> Outcome {
        desk.running = Some(job);
        desk.has_left |= job == Job::Leave;
        let started = Instant::now();
        let (outcome, is_away) = MutexGuard::unlocked(desk, || {
            let mut heap = self.heap.lock();
            let outcome = sys::shielded(|| match job {
                Job::Survey => heap.survey(),
                Job::Leave => heap.leave(),
                Job::ComeBack => heap.come_back(),
            });
            (outcome.unwrap_or(Err(CudaError::UNKNOWN)), heap.is_away())
        });
        log!(Debug, "{job:?}: {outcome:?} after {:.1?}", started.elapsed());
        (desk.running, desk.is_away) = (None, is_away);
        if !is_away {
            self.status.withdraw(Note::WaitsToReturn);
        }
        self.settle(desk);
        outcome
    }
}
