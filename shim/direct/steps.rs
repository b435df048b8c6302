//! The four steps of a checkpoint, with the direct engine's work added to each.
//!
//! The driver's lock would hold our own calls too, so it is lifted for that work, while the gate stays shut.
//! A process whose lock is lifted between two requests still counts as locked.
//!
//! | Request | In order |
//! |---|---|
//! | pause, for several ranks | shut the gate, admit what others wait for |
//! | lock | shut the gate, **lock** (which drains the GPU), **unlock**, scan, **lock** |
//! | detach, if it shares | **unlock**, detach |
//! | checkpoint | **unlock**, offload, **lock**, **checkpoint** |
//! | restore | **restore**, **unlock**, reload, **lock** |
//! | attach, if it shares | **unlock**, attach |
//! | unlock | **unlock**, open the gate |
//!
//! To keep the context, a checkpoint ends after the offload, and its restore begins at the reload. A later lock and
//! checkpoint take more off.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::Direct;
use super::driver::Outcome;
use super::heap::{Depth, Room};
use super::transfer_thread::Job;
use crate::abi::cuda::{CudaError, GpuPair, State, Step, mapped};
use crate::abi::journal::Phase;
use crate::abi::page::{Field, Hazard, Note};
use crate::abi::protocol::{Admit, Window};
use crate::shim::intercept::gate::{self, routes};
use crate::shim::sys::log::{log, note};
use crate::shim::sys::timing;

/// The timeout is short, since only the engine's own work can be on the GPU by then.
const LOCK_AGAIN: Step = Step::Lock { timeout_ms: 10_000 };

/// Exporters that are restored by the same command are back well within this. For any other, the transfer thread goes
/// on trying by itself.
const EXPORTERS_RETURN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum StepError {
    Driver(CudaError),
    Engine(CudaError),
}

impl Direct {
    /// A checkpoint offloads only after a lock with a `depth`. A restore reloads what is offloaded, and so does an
    /// unlock, unless it only undoes such a lock on a process that was checkpointed before.
    pub fn take(&self, step: &Step, depth: Option<Depth>, room: Room) -> Result<(), StepError> {
        let result = match step {
            Step::Lock { .. } if self.transfer_thread.is_lifted() => {
                return Err(StepError::Driver(CudaError::ILLEGAL_STATE));
            }
            &Step::Lock { timeout_ms } => match depth.filter(|_| self.has_anything_to_move()) {
                Some(depth) => self.lock(timeout_ms, depth),
                None => self.drive(step).map_err(StepError::Driver),
            },
            Step::Checkpoint if self.transfer_thread.may_offload() => self.checkpoint(),
            // The driver would part it from its peers, or lose it.
            Step::Checkpoint if self.status.has_hazard(Hazard::Shared) => {
                Err(StepError::Engine(CudaError::NOT_SUPPORTED))
            }
            Step::Restore { device_map } if self.transfer_thread.hold_if_away() => {
                self.restore(device_map, room)
            }
            Step::Checkpoint => {
                self.transfer_thread.hold_if_away();
                self.checkpoint_by_driver()
            }
            Step::Unlock if depth.is_some() && self.transfer_thread.keeps_context() => self.lift(),
            Step::Unlock if self.status.is_streamed() => self.wait_for_stream(),
            Step::Unlock => self.unlock(),
            _ => self.drive(step).map_err(StepError::Driver),
        };
        if result.is_err() || step.leads_to() != State::Locked {
            self.transfer_thread.release_hold();
        }
        result
    }

    fn has_anything_to_move(&self) -> bool {
        ([Field::DirectBytes, Field::PinnedBytes].iter().any(|field| self.status.get(*field) > 0)
            || self.tables.shares(self.status))
            && self.api.state(std::process::id() as i32) == Ok(State::Running)
    }

    fn drive(&self, step: &Step) -> Outcome {
        timing::drive(self.api, self.status, step)
    }

    /// Shuts the gate, and holds it until the lock that follows or the end of the lease. Returns true if the process is
    /// idle, or has nothing that this engine could stop.
    pub fn pause(&'static self, admit: Admit, wait: Duration) -> bool {
        let is_first = !self.transfer_thread.is_held();
        if is_first
            && !(self.has_anything_to_move() && self.transfer_thread.shut_and_hold(Instant::now() + wait))
            || self.transfer_thread.has_stopped()
        {
            return true;
        }
        self.pause.take(admit, wait, is_first)
    }

    pub fn detach(&self) -> Result<(), StepError> {
        if !self.transfer_thread.may_offload() || !self.sharing().is_in_use() {
            return Ok(());
        }
        self.lift()?;
        self.transfer_thread.run_and_wait(Job::Detach).map_err(StepError::Engine)
    }

    pub fn attach(&self) -> Result<(), StepError> {
        self.bring_back(EXPORTERS_RETURN)
    }

    /// Reloads and attaches what is away, and leaves the gate shut.
    fn bring_back(&self, patience: Duration) -> Result<(), StepError> {
        if !self.transfer_thread.hold_if_away() {
            return Ok(());
        }
        self.lift()?;
        if self.transfer_thread.is_offloaded() {
            self.transfer_thread.run_and_wait(Job::Reload(Room::Free)).map_err(StepError::Engine)?;
        }
        self.transfer_thread.set_keeps_context(false);
        let deadline = Instant::now() + patience;
        let attach = || loop {
            match self.transfer_thread.run_and_wait(Job::Attach) {
                Err(CudaError::NOT_READY) if Instant::now() >= deadline => {
                    note(self.status, Note::WaitsForPeer);
                    return Ok(());
                }
                Err(CudaError::NOT_READY) => std::thread::sleep(Duration::from_millis(2)),
                outcome => return outcome.map_err(StepError::Engine),
            }
        };
        if self.transfer_thread.is_detached() { self.status.timed(Phase::Attach, attach) } else { Ok(()) }
    }

    fn lift(&self) -> Result<(), StepError> {
        if !self.transfer_thread.is_lifted() {
            self.drive(&Step::Unlock).map_err(StepError::Driver)?;
            self.transfer_thread.set_lifted(true);
        }
        Ok(())
    }

    fn lock(&self, timeout_ms: u32, depth: Depth) -> Result<(), StepError> {
        let limit = Duration::from_millis(if timeout_ms == 0 { u32::MAX } else { timeout_ms }.into());
        let deadline = Instant::now() + limit;
        let is_held = self.transfer_thread.shut_and_hold(deadline);
        if is_held && !self.status.timed(Phase::Gate, || gate::wait_until_empty(deadline)) {
            return Err(StepError::Driver(CudaError::NOT_READY));
        }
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
        } else if let Err(error) = self.unlocked(|| self.transfer_thread.run_and_wait(Job::Scan(depth)))? {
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
        self.lift()?;
        let result = work();
        self.transfer_thread.set_lifted(false);
        self.drive(&LOCK_AGAIN).map_err(StepError::Driver).map(|()| result)
    }

    /// After a failure some memory may be offloaded, and the unlock that follows reloads it.
    fn checkpoint(&self) -> Result<(), StepError> {
        if !self.transfer_thread.left_context() {
            self.unlocked(|| self.transfer_thread.run_and_wait(Job::Offload))?.map_err(StepError::Engine)?;
            return self.checkpoint_by_driver();
        }
        self.lift()?;
        if let Err(error) = self.transfer_thread.run_and_wait(Job::Offload) {
            return self.unlocked(|| ()).and(Err(StepError::Engine(error)));
        }
        self.transfer_thread.set_keeps_context(true);
        self.status.begin_cycle();
        Ok(())
    }

    fn checkpoint_by_driver(&self) -> Result<(), StepError> {
        let kept = self.transfer_thread.keeps_context();
        let result = self.drive(&Step::Checkpoint).map_err(StepError::Driver);
        self.transfer_thread.set_keeps_context(kept && result.is_err());
        result
    }

    fn restore(&self, device_map: &[GpuPair], room: Room) -> Result<(), StepError> {
        let reload = || {
            // After a failure everything is offloaded again, since other contexts may have been reloaded already.
            self.transfer_thread
                .run_and_wait(Job::Reload(room))
                .inspect(|()| self.transfer_thread.set_keeps_context(false))
                .inspect_err(|_| _ = self.transfer_thread.run_and_wait(Job::Offload))
        };
        if self.transfer_thread.keeps_context() && self.transfer_thread.driver_runs() {
            if self.status.gpus().into_iter().any(|gpu| mapped(gpu, device_map) != gpu) {
                return Err(StepError::Engine(CudaError::NOT_SUPPORTED));
            }
            self.transfer_thread.set_lifted(true);
            return reload().map_err(StepError::Engine);
        }
        let by_driver = || self.drive(&Step::Restore { device_map: device_map.to_vec() });
        let restored = match self.heap.try_lock().filter(|_| self.status.get(Field::Stored) == 0) {
            Some(mut heap) => heap.overlap(self.runtime_dir, device_map, by_driver),
            None => by_driver(),
        };
        let reloaded = restored.map(|()| (!self.status.is_streamed()).then(|| self.unlocked(reload)));
        // They are left if no reload began.
        self.heap.try_lock().into_iter().for_each(|mut heap| heap.handovers.clear());
        let Some(reloaded) = reloaded.map_err(StepError::Driver)? else { return self.wait_for_stream() };
        let error = match reloaded {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => {
                let _ = self.checkpoint_by_driver();
                error
            }
            Err(StepError::Driver(error) | StepError::Engine(error)) => error,
        };
        // The driver's own restore has succeeded, so it has followed the map and has lost nothing.
        self.status.move_gpus(device_map);
        Err(StepError::Engine(error))
    }

    /// Unlocks the driver, and leaves the process checkpointed with its context.
    fn wait_for_stream(&self) -> Result<(), StepError> {
        self.transfer_thread.hold_if_away();
        self.lift()?;
        self.transfer_thread.set_keeps_context(true);
        self.transfer_thread.set_lifted(false);
        Ok(())
    }

    /// The process must be locked for a direct checkpoint.
    pub fn save_window(&self, window: Window) -> Result<(), StepError> {
        if !self.transfer_thread.may_offload() {
            return Err(StepError::Engine(CudaError::ILLEGAL_STATE));
        }
        self.lift()?;
        self.transfer_thread.run_and_wait(Job::SaveWindow(window)).map_err(StepError::Engine)
    }

    /// The process must have kept its context.
    pub fn load_window(&self, window: Window) -> Outcome {
        let thread = &self.transfer_thread;
        let is_ready = thread.keeps_context() && thread.driver_runs() && thread.hold_if_away();
        if is_ready { thread.run_and_wait(Job::LoadWindow(window)) } else { Err(CudaError::ILLEGAL_STATE) }
    }

    /// As `load_window`, for all of the block cache, from a copy of it on the GPU.
    pub fn load_preloaded(&self, buffer: OwnedFd) -> Outcome {
        let window = self.try_lock_heap().ok_or(CudaError::NOT_READY)?.accept_preloaded(buffer)?;
        let loaded = self.load_window(window);
        // It is left if no reload began.
        self.heap.try_lock().into_iter().for_each(|mut heap| heap.handovers.clear());
        loaded
    }

    /// False too unless the process has kept its context.
    pub fn has_room(&self, bytes: u64) -> bool {
        let thread = &self.transfer_thread;
        let was_held = thread.is_held();
        let has_room = thread.keeps_context()
            && thread.driver_runs()
            && thread.hold_if_away()
            && thread.run_and_wait(Job::CheckRoom(bytes)).is_ok();
        (!was_held).then(|| thread.release_hold());
        has_room
    }

    fn unlock(&self) -> Result<(), StepError> {
        self.bring_back(EXPORTERS_RETURN / 4).and_then(|()| self.lift())
    }
}
