//! The four steps of a checkpoint with the direct engine's work woven in.
//!
//! The driver's lock would hold our own calls too, so it is lifted for that work, while the gate stays shut.
//! Between two steps the driver's state is always the one that the command sees.
//!
//! | Step | In order |
//! |---|---|
//! | lock | shut the gate, **lock** (which drains the GPU), **unlock**, survey, **lock** |
//! | checkpoint | **unlock**, leave, **lock**, **checkpoint** |
//! | restore | **restore**, **unlock**, come back, **lock** |
//! | unlock | **unlock**, open the gate |

use std::time::{Duration, Instant};

use super::Direct;
use super::driver::Outcome;
use super::transfer_thread::Job;
use crate::abi::cuda::{CudaError, GpuPair, State, Step};
use crate::abi::journal::Phase;
use crate::abi::page::{Field, Note};
use crate::shim::intercept::gate::routes;
use crate::shim::sys::log::{log, note};
use crate::shim::sys::timing;

/// Only our own work can be on the GPU by then.
const LOCK_AGAIN: Step = Step::Lock { timeout_ms: 10_000 };

#[derive(Debug)]
pub enum Setback {
    Driver(CudaError),
    Engine(CudaError),
}

impl Direct {
    /// A restore or an unlock always brings back what is away. Only a lock that `may_leave` leads the other way.
    pub fn take(&self, step: &Step, may_leave: bool) -> Result<(), Setback> {
        let result = match step {
            &Step::Lock { timeout_ms } if may_leave && self.has_anything_to_move() => self.lock(timeout_ms),
            Step::Checkpoint if self.keeper.is_held() => self.checkpoint(),
            Step::Restore { device_map } if self.keeper.hold_if_away() => self.restore(device_map),
            Step::Unlock => self.unlock(),
            _ => self.drive(step).map_err(Setback::Driver),
        };
        if result.is_err() || step.leads_to() != State::Locked {
            self.keeper.let_go();
        }
        result
    }

    fn has_anything_to_move(&self) -> bool {
        self.status.get(Field::DirectBytes) > 0
            && self.api.state(std::process::id() as i32) == Ok(State::Running)
    }

    fn drive(&self, step: &Step) -> Outcome {
        timing::drive(self.api, self.status, step)
    }

    fn lock(&self, timeout_ms: u32) -> Result<(), Setback> {
        let limit = Duration::from_millis(if timeout_ms == 0 { u32::MAX } else { timeout_ms }.into());
        let deadline = Instant::now() + limit;
        let is_held = self
            .status
            .timed(Phase::Gate, || self.keeper.shut_and_hold(deadline))
            .map_err(Setback::Driver)?;
        let left = deadline.saturating_duration_since(Instant::now());
        self.drive(&Step::Lock { timeout_ms: (left.as_millis() as u32).max(1) }).map_err(Setback::Driver)?;
        if !is_held {
            return Ok(());
        }
        // Read only now, since a look-up that finds a leak from here on waits at the gate.
        if !routes::are_all_closed() {
            self.stand_down(Note::GateIncomplete);
        } else if let Err(error) = self.unlocked(|| self.keeper.have_done(Job::Survey))? {
            log!(Info, "cannot survey the direct engine's memory: {error}");
            self.stand_down(Note::DirectFellBack);
        } else {
            self.status.withdraw(Note::DirectFellBack);
        }
        Ok(())
    }

    /// The driver can move this memory too, so the checkpoint goes on as a staged one.
    fn stand_down(&self, why: Note) {
        note(self.status, why);
        self.keeper.let_go();
    }

    /// For a process that this command has locked.
    fn unlocked<T>(&self, work: impl FnOnce() -> T) -> Result<T, Setback> {
        self.drive(&Step::Unlock).map_err(Setback::Driver)?;
        let result = work();
        self.drive(&LOCK_AGAIN).map_err(Setback::Driver).map(|()| result)
    }

    /// After a failure the memory may be away, and the unlock that follows brings it back.
    fn checkpoint(&self) -> Result<(), Setback> {
        self.unlocked(|| self.keeper.have_done(Job::Leave))?.map_err(Setback::Engine)?;
        self.drive(&Step::Checkpoint).map_err(Setback::Driver)
    }

    fn restore(&self, device_map: &[GpuPair]) -> Result<(), Setback> {
        self.drive(&Step::Restore { device_map: device_map.to_vec() }).map_err(Setback::Driver)?;
        let come_back = || {
            // With several contexts, some may be home by then.
            self.keeper.have_done(Job::ComeBack).inspect_err(|_| _ = self.keeper.have_done(Job::Leave))
        };
        let error = match self.unlocked(come_back) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => {
                let _ = self.drive(&Step::Checkpoint);
                error
            }
            Err(Setback::Driver(error) | Setback::Engine(error)) => error,
        };
        // The driver's own restore has succeeded, so it has followed the map and has lost nothing.
        self.status.move_gpus(device_map);
        Err(Setback::Engine(error))
    }

    fn unlock(&self) -> Result<(), Setback> {
        let is_away = self.keeper.hold_if_away();
        self.drive(&Step::Unlock).map_err(Setback::Driver)?;
        if is_away { self.keeper.have_done(Job::ComeBack).map_err(Setback::Engine) } else { Ok(()) }
    }
}
