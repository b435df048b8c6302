//! The four steps of a checkpoint, with the direct engine's work added to each.
//!
//! The driver's lock would hold our own calls too, so it is lifted for that work, while the gate stays shut.
//! Between two steps the driver's state is always the one that the command sees.
//!
//! | Step | In order |
//! |---|---|
//! | lock | shut the gate, **lock** (which drains the GPU), **unlock**, scan, **lock** |
//! | checkpoint | **unlock**, offload, **lock**, **checkpoint** |
//! | restore | **restore**, **unlock**, reload, **lock** |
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

/// The timeout is short, since only the engine's own work can be on the GPU by then.
const LOCK_AGAIN: Step = Step::Lock { timeout_ms: 10_000 };

#[derive(Debug)]
pub enum StepError {
    Driver(CudaError),
    Engine(CudaError),
}

impl Direct {
    /// A restore or an unlock always reloads what is offloaded. A checkpoint offloads only after a lock with
    /// `may_offload`.
    pub fn take(&self, step: &Step, may_offload: bool) -> Result<(), StepError> {
        let result = match step {
            &Step::Lock { timeout_ms } if may_offload && self.has_anything_to_move() => self.lock(timeout_ms),
            Step::Checkpoint if self.transfer_thread.is_held() => self.checkpoint(),
            Step::Restore { device_map } if self.transfer_thread.hold_if_offloaded() => {
                self.restore(device_map)
            }
            Step::Unlock => self.unlock(),
            _ => self.drive(step).map_err(StepError::Driver),
        };
        if result.is_err() || step.leads_to() != State::Locked {
            self.transfer_thread.release_hold();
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

    fn lock(&self, timeout_ms: u32) -> Result<(), StepError> {
        let limit = Duration::from_millis(if timeout_ms == 0 { u32::MAX } else { timeout_ms }.into());
        let deadline = Instant::now() + limit;
        let is_held = self
            .status
            .timed(Phase::Gate, || self.transfer_thread.shut_and_hold(deadline))
            .map_err(StepError::Driver)?;
        let left = deadline.saturating_duration_since(Instant::now());
        self.drive(&Step::Lock { timeout_ms: (left.as_millis() as u32).max(1) })
            .map_err(StepError::Driver)?;
        if !is_held {
            return Ok(());
        }
        // This is checked only now, with the gate shut, since from here on a look-up that finds an ungated function
        // waits at the gate.
        if !routes::are_all_closed() {
            self.fall_back(Note::GateIncomplete);
        } else if let Err(error) = self.unlocked(|| self.transfer_thread.run_and_wait(Job::Scan))? {
            log!(Info, "cannot scan the direct engine's memory: {error}");
            self.fall_back(Note::DirectFellBack);
        } else {
            self.status.withdraw(Note::DirectFellBack);
        }
        Ok(())
    }

    /// The driver can move this memory too, so the checkpoint goes on as a staged one.
    fn fall_back(&self, why: Note) {
        note(self.status, why);
        self.transfer_thread.release_hold();
    }

    /// Runs `work` with the driver unlocked, and locks it again. This command must have locked the process.
    fn unlocked<T>(&self, work: impl FnOnce() -> T) -> Result<T, StepError> {
        self.drive(&Step::Unlock).map_err(StepError::Driver)?;
        let result = work();
        self.drive(&LOCK_AGAIN).map_err(StepError::Driver).map(|()| result)
    }

    /// After a failure some memory may be offloaded, and the unlock that follows reloads it.
    fn checkpoint(&self) -> Result<(), StepError> {
        self.unlocked(|| self.transfer_thread.run_and_wait(Job::Offload))?.map_err(StepError::Engine)?;
        self.drive(&Step::Checkpoint).map_err(StepError::Driver)
    }

    fn restore(&self, device_map: &[GpuPair]) -> Result<(), StepError> {
        self.drive(&Step::Restore { device_map: device_map.to_vec() }).map_err(StepError::Driver)?;
        let reload = || {
            // After a failure everything is offloaded again, since other contexts may have been reloaded already.
            self.transfer_thread
                .run_and_wait(Job::Reload)
                .inspect_err(|_| _ = self.transfer_thread.run_and_wait(Job::Offload))
        };
        let error = match self.unlocked(reload) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => {
                let _ = self.drive(&Step::Checkpoint);
                error
            }
            Err(StepError::Driver(error) | StepError::Engine(error)) => error,
        };
        // The driver's own restore has succeeded, so it has followed the map and has lost nothing.
        self.status.move_gpus(device_map);
        Err(StepError::Engine(error))
    }

    fn unlock(&self) -> Result<(), StepError> {
        let is_offloaded = self.transfer_thread.hold_if_offloaded();
        self.drive(&Step::Unlock).map_err(StepError::Driver)?;
        if is_offloaded {
            self.transfer_thread.run_and_wait(Job::Reload).map_err(StepError::Engine)
        } else {
            Ok(())
        }
    }
}
