//! One client's requests, and the lease under which it takes steps.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Seat;
use crate::common::cuda::{CheckpointApi, CudaError, State, Step};
use crate::common::page::{Field, Note};
use crate::common::protocol::{self, Frame, Reply, Request};
use crate::shim::direct::Setback;
use crate::shim::log::{log, note};
use crate::shim::{Shim, gate};

/// A client with no lease gets this long for each request. CRIU cannot dump an open connection.
const PATIENCE: Duration = Duration::from_millis(1000);

pub struct Session<'a> {
    shim: &'static Shim,
    api: CheckpointApi,
    seat: &'a Seat,
    turn: Option<MutexGuard<'static, ()>>,
    patience: Duration,
    /// This session's last step left the process locked.
    owes_unlock: bool,
    allows_direct: bool,
}

impl<'a> Session<'a> {
    pub(super) fn new(shim: &'static Shim, api: CheckpointApi, seat: &'a Seat) -> Self {
        Self { shim, api, seat, turn: None, patience: PATIENCE, owes_unlock: false, allows_direct: false }
    }

    pub fn serve(mut self) {
        gate::exempt_this_thread();
        let mut stream = &*self.seat.stream;
        let _ = stream.set_write_timeout(Some(PATIENCE));
        while let Ok(frame) = Frame::read(&mut Until { stream, deadline: Instant::now() + self.patience }) {
            let reply = match Request::decode(&frame) {
                Some(request) => self.answer(request),
                None => Reply::Unsupported { newest_version: protocol::VERSION },
            };
            if reply.encode().write(&mut stream).is_err() {
                break;
            }
        }
    }

    fn answer(&mut self, request: Request) -> Reply {
        match request {
            Request::Page => return Reply::Page(self.shim.status.to_bytes()),
            Request::State => return Reply::State(self.state()),
            Request::Step { step, cpu_sharers } if self.turn.is_some() => {
                return match self.take(&step, cpu_sharers as usize) {
                    Ok(()) => Reply::State(Ok(step.leads_to())),
                    Err(Setback::Driver(error)) => Reply::State(Err(error)),
                    Err(Setback::Engine(error)) => Reply::DirectFailed(error),
                };
            }
            Request::Step { .. } => return Reply::Busy,
            Request::Begin { wait_ms, lease_ms } => {
                self.turn = self
                    .turn
                    .take()
                    .or_else(|| self.shim.control.turn.try_lock_for(Duration::from_millis(wait_ms.into())));
                if self.turn.is_none() {
                    return Reply::Busy;
                }
                self.seat.took_lease();
                self.patience = Duration::from_millis(lease_ms.into());
            }
            Request::KeepLock => self.owes_unlock = false,
            Request::AllowDirect => self.allows_direct = true,
            Request::DropClients => self.seat.drop_others(),
        }
        Reply::Done
    }

    fn state(&self) -> Result<State, CudaError> {
        let state = self.api.state(std::process::id() as i32)?;
        let state = self.shim.direct().map_or(state, |direct| direct.state_behind(state));
        self.shim.status.set_state(state);
        Ok(state)
    }

    fn take(&mut self, step: &Step, cpu_sharers: usize) -> Result<(), Setback> {
        let status = self.shim.status;
        let checkpoints = status.get(Field::Checkpoints);
        let copies = matches!(step, Step::Checkpoint | Step::Restore { .. });
        let engine = self.shim.engine().filter(|_| copies);
        let share_cpus = |sharers| engine.inspect(|engine| engine.share_cpus(sharers));

        share_cpus(cpu_sharers);
        status.set(Field::Restoring, matches!(step, Step::Restore { .. }).into());
        let started = Instant::now();
        let result = match self.shim.direct() {
            Some(direct) => direct.take(step, self.allows_direct),
            None => self.api.take(step, std::process::id() as i32).map_err(Setback::Driver),
        };
        let took = started.elapsed();
        status.set(Field::Restoring, 0);
        share_cpus(1);
        log!(Debug, "{}: {result:?} after {took:.1?}", step.word());

        if let Err(setback) = result {
            // With the direct engine, a lock or a restore can get halfway.
            let is_locked = self.state() == Ok(State::Locked);
            self.owes_unlock |= is_locked
                && match setback {
                    Setback::Engine(_) => true,
                    Setback::Driver(error) => {
                        matches!(step, Step::Lock { .. }) && error != CudaError::ILLEGAL_STATE
                    }
                };
            return Err(setback);
        }
        match step {
            Step::Checkpoint => {
                if status.get(Field::Checkpoints) == checkpoints {
                    self.pool_was_not_used();
                }
                status.set(Field::CheckpointNanos, took.as_nanos() as u64);
            }
            Step::Restore { device_map } => {
                status.move_gpus(device_map);
                status.set(Field::RestoreNanos, took.as_nanos() as u64);
            }
            Step::Lock { .. } | Step::Unlock => {}
        }
        status.set_state(step.leads_to());
        self.owes_unlock = step.leads_to() == State::Locked;
        Ok(())
    }

    fn pool_was_not_used(&self) {
        let status = self.shim.status;
        status.clear_cycle();
        status.stamp_checkpoint();
        // Without a context there is nothing to copy.
        if !status.gpus().is_empty() && !status.notes().any(Note::bypasses_pool) {
            note(status, Note::StagingNotSeen);
        }
    }
}

/// The lease: a command that dies or goes silent never leaves the process locked.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(direct) = self.shim.direct().filter(|_| self.turn.is_some()) {
            direct.let_go();
        }
        for attempt in 1..=5 {
            if !self.owes_unlock || self.state().is_ok_and(|state| state != State::Locked) {
                return;
            }
            match self.take(&Step::Unlock, 1) {
                Ok(_) => {
                    log!(Warn, "the command went away while this process was locked, so it was unlocked")
                }
                Err(Setback::Driver(error)) if attempt == 5 => {
                    log!(Error, "cannot unlock: {error}; try `cuwake restore`")
                }
                Err(_) => std::thread::sleep(Duration::from_millis(50 << attempt)),
            }
        }
    }
}

/// Bounds a whole message, however slowly its bytes come.
struct Until<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
}

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A zero timeout is an error, which is the right answer once the deadline has passed.
        self.stream.set_read_timeout(Some(self.deadline.saturating_duration_since(Instant::now())))?;
        self.stream.read(buffer)
    }
}
