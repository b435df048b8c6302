//! One client's requests, and the lease under which it takes steps.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::cache;
use super::clients::{Clients, Connection};
use super::images::{self, Images};
use crate::abi::cuda::{CheckpointApi, CudaError, State, Step};
use crate::abi::page::{Field, Note, Page};
use crate::abi::protocol::{self, Frame, Reply, Request, Until};
use crate::os::{host_memory, runtime_dir, sockets};
use crate::shim::direct::{Depth, Direct, HostCopy, Idle, Room, StepError, registrations};
use crate::shim::intercept::gate;
use crate::shim::staged::{Engine, preemption};
use crate::shim::sys::log::{log, note};
use crate::shim::sys::{self, timing};

/// A client with no lease gets this long for each request. CRIU cannot dump an open connection.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(1000);

const PIECE_TIMEOUT: Duration = Duration::from_secs(60);
const STORE_TIMEOUT: Duration = Duration::from_secs(600);

/// What all sessions have in common.
#[derive(Default)]
pub struct Shared {
    pub clients: Clients,
    /// Held by the session that has the lease.
    lease: Mutex<()>,
    images: Images,
}

pub struct Session<'a> {
    status: &'static Page,
    shared: &'static Shared,
    api: CheckpointApi,
    connection: &'a Connection,
    lease: Option<MutexGuard<'static, ()>>,
    timeout: Duration,
    /// This session's last step left the process locked.
    must_unlock: bool,
    /// Of the checkpoint that its next lock readies, if that may be a direct one.
    depth: Option<Depth>,
    /// For its next step, if that is a restore.
    room: Room,
    /// It has put the process to sleep, so its checkpoint is not a person's.
    is_for_idle: bool,
    /// Listed at its first request for a block.
    copies: Option<Vec<(u64, HostCopy)>>,
}

impl<'a> Session<'a> {
    pub fn new(
        status: &'static Page,
        api: CheckpointApi,
        shared: &'static Shared,
        connection: &'a Connection,
    ) -> Self {
        Self {
            status,
            shared,
            api,
            connection,
            lease: None,
            timeout: REQUEST_TIMEOUT,
            must_unlock: false,
            depth: None,
            room: Room::Free,
            is_for_idle: false,
            copies: None,
        }
    }

    pub fn serve(mut self) {
        gate::exempt_this_thread();
        let mut stream = &*self.connection.stream;
        let _ = stream.set_write_timeout(Some(REQUEST_TIMEOUT));
        while let Ok(frame) = Frame::read(&mut Until { stream, deadline: Instant::now() + self.timeout }) {
            let answered = match Request::decode(&frame) {
                Some(request) => self.answer(request),
                None => Reply::Unsupported { newest_version: protocol::VERSION }.encode().write(&mut stream),
            };
            if answered.is_err() {
                break;
            }
        }
    }

    fn answer(&mut self, request: Request) -> io::Result<()> {
        let (status, images, mut stream) = (self.status, &self.shared.images, &*self.connection.stream);
        let reply = match request {
            Request::Page => Reply::Page(status.to_bytes()),
            Request::State => Reply::State(self.state()),
            Request::Step { .. }
            | Request::Pause { .. }
            | Request::Resume
            | Request::Detach
            | Request::Attach
            | Request::SaveWindow(_)
            | Request::Streamed(_)
            | Request::LoadWindow(_)
            | Request::HasRoom { .. }
            | Request::Sleep { .. }
            | Request::ResumeSleep
                if self.lease.is_none() =>
            {
                Reply::Busy
            }
            Request::Step { step, cpu_sharers } => {
                let result = self.take(&step, cpu_sharers as usize);
                reply_to(result, self.state_after(&step))
            }
            Request::Pause { admit, wait_us } => {
                let wait = Duration::from_micros(wait_us.into());
                Reply::Paused { is_idle: Direct::get().is_none_or(|direct| direct.pause(admit, wait)) }
            }
            Request::Resume => {
                Direct::get().inspect(|direct| direct.transfer_thread.release_hold());
                Reply::Done
            }
            Request::Detach => reply_to(Direct::get().map_or(Ok(()), Direct::detach), State::Locked),
            Request::Attach => reply_to(Direct::get().map_or(Ok(()), Direct::attach), State::Locked),
            Request::Peers => match Direct::get().map_or(Ok(Vec::new()), |direct| direct.sharing().peers()) {
                Ok(peers) if peers.len() <= protocol::MOST_PEERS => Reply::Peers(peers),
                _ => Reply::Declined,
            },
            Request::Begin { wait_ms, lease_ms } => self.begin(wait_ms, lease_ms),
            Request::KeepLock => {
                self.must_unlock = false;
                Reply::Done
            }
            Request::AllowDirect => self.choose(Depth::Everything),
            Request::KeepContext { bytes } => self.choose(Depth::KeepContext { bytes }),
            Request::Idleness => idle().map_or(Reply::Declined, |idle| Reply::Idleness(idle.idleness())),
            Request::Sleep { idle_ms } => {
                let idle_for = Duration::from_millis(idle_ms);
                self.is_for_idle = idle()
                    .zip(Direct::get())
                    .is_some_and(|(idle, direct)| idle.fall_asleep(&direct.pause, idle_for));
                if self.is_for_idle { Reply::Done } else { Reply::Declined }
            }
            Request::ResumeSleep => {
                idle().inspect(|idle| idle.resume_sleep());
                Reply::Done
            }
            Request::HasRoom { bytes } => match Direct::get().is_some_and(|direct| direct.has_room(bytes)) {
                true => Reply::Done,
                false => Reply::Declined,
            },
            Request::AwaitMemory => self.await_memory(Room::BeingFreed),
            Request::AwaitClearing => self.await_memory(Room::BeingCleared),
            Request::NoMoreMemory => {
                Room::set_more_is_coming(false);
                Reply::Done
            }
            Request::DropCache { wait_ms } => Reply::Cache(cache::ask(Duration::from_millis(wait_ms.into()))),
            Request::Block(index) => {
                self.copies = self.copies.take().or_else(|| Direct::get()?.offloaded_copies());
                let stream = self.stream_for_pieces();
                return images.read_block(self.copies.as_deref().unwrap_or_default(), index, stream);
            }
            Request::DropClients => {
                self.connection.drop_others();
                Reply::Done
            }
            Request::Headroom => {
                host_memory::Limits::of(Path::new("/proc/self")).map_or(Reply::Declined, |limits| {
                    Reply::Headroom { bytes: limits.tightest().bytes, hugetlb: limits.free_hugetlb() }
                })
            }
            Request::Extents => images.list(status),
            Request::Release(place) => images.release_to_store(status, &place),
            Request::SaveWindow(window) => match Direct::get().map(|direct| direct.save_window(window)) {
                Some(Ok(())) => {
                    Reply::Extents { checkpoint: 0, extents: Vec::from_iter(images::block_cache()) }
                }
                Some(failure) => reply_to(failure, State::Locked),
                None => Reply::Declined,
            },
            Request::Streamed(place) => images.finish_streaming_out(status, &place),
            Request::LoadWindow(window) => images.load_window(status, window),
            Request::FinishFetch { token } => images.finish_fetch(status, token),
            Request::FetchAllButBlocks { token } => images.fetch_all_but_blocks(status, token),
            Request::LoadPreloaded => {
                let buffer = sockets::receive(stream, &mut [0])?;
                if self.lease.is_some() { images.load_preloaded(status, buffer) } else { Reply::Busy }
            }
            Request::Read(piece) => return images.read(piece, self.stream_for_pieces()),
            Request::Write { token, piece, length } => {
                let mut bytes =
                    Until { stream: self.stream_for_pieces(), deadline: Instant::now() + PIECE_TIMEOUT };
                images.write(token, piece, length, &mut bytes)?
            }
        };
        reply.encode().write(&mut stream)
    }

    fn await_memory(&mut self, room: Room) -> Reply {
        self.room = room;
        Room::set_more_is_coming(true);
        Reply::Done
    }

    /// A checkpoint that a person asks for stays until they restore it, even if the process was asleep already.
    fn choose(&mut self, depth: Depth) -> Reply {
        self.depth = Some(depth);
        if !self.is_for_idle {
            self.end_sleep();
        }
        Reply::Done
    }

    fn end_sleep(&self) {
        idle().filter(|_| self.lease.is_some()).inspect(|idle| idle.end_sleep());
    }

    fn begin(&mut self, wait_ms: u32, lease_ms: u32) -> Reply {
        let wait = Duration::from_millis(wait_ms.into());
        self.lease = self.lease.take().or_else(|| self.shared.lease.try_lock_for(wait));
        if self.lease.is_none() {
            return Reply::Busy;
        }
        self.connection.took_lease();
        self.look_for_hazards();
        self.timeout = Duration::from_millis(lease_ms.into());
        Reply::Done
    }

    fn look_for_hazards(&self) {
        let status = self.status;
        status.set(Field::RestoresPreemption, preemption::can_be_restored().into());
        if status.get(Field::DirectBytes) > 0 && status.get(Field::DirectOffloaded) == 0 {
            registrations::publish(status);
        }
        Direct::get()
            .and_then(|direct| direct.sharing().exports())
            .inspect(|exports| exports.count_importers());
    }

    /// The stream, with longer timeouts and larger buffers. A client that moves pieces waits for a store between its
    /// requests.
    fn stream_for_pieces(&mut self) -> &'a UnixStream {
        if self.timeout < STORE_TIMEOUT && self.lease.is_none() {
            self.timeout = STORE_TIMEOUT;
            let _ = self.connection.stream.set_write_timeout(Some(PIECE_TIMEOUT));
            runtime_dir::widen(&self.connection.stream);
        }
        &self.connection.stream
    }

    fn state(&self) -> Result<State, CudaError> {
        let state = self.api.state(std::process::id() as i32)?;
        let state = Direct::get().map_or(state, |direct| direct.transfer_thread.effective_state(state));
        self.status.set_state(state);
        Ok(state)
    }

    fn take(&mut self, step: &Step, cpu_sharers: usize) -> Result<(), StepError> {
        let status = self.status;
        let checkpoints = status.get(Field::Checkpoints);
        let copies = matches!(step, Step::Checkpoint | Step::Restore { .. });
        let engine = Engine::get().filter(|_| copies);
        let share_cpus = |sharers| engine.inspect(|engine| engine.share_cpus(sharers));

        share_cpus(cpu_sharers);
        status.set(Field::Restoring, matches!(step, Step::Restore { .. }).into());
        // A restore that fails in the direct engine checkpoints the process again.
        status.set(Field::OwnCheckpoint, copies.into());
        let (started, faults) = (Instant::now(), sys::page_faults());
        let result = match Direct::get() {
            Some(direct) => direct.take(step, self.depth, std::mem::replace(&mut self.room, Room::Free)),
            None => timing::drive(self.api, status, step).map_err(StepError::Driver),
        };
        let took = started.elapsed();
        status.set(Field::Restoring, 0);
        status.set(Field::OwnCheckpoint, 0);
        share_cpus(1);
        log!(Debug, "{}: {result:?} after {took:.1?}", step.word());

        if let Err(failure) = result {
            status.add(Field::DriverErrors, 1);
            let state = self.state();
            // If the state cannot be asked either, the request may never have reached the driver.
            if matches!(failure, StepError::Driver(error) if step.is_lost_by(error)) && state.is_ok() {
                status.set(Field::Lost, 1);
            }
            // With the direct engine, a lock or a restore can fail and yet leave the process locked.
            let is_locked = state == Ok(State::Locked);
            self.must_unlock |= is_locked
                && match failure {
                    StepError::Engine(_) => true,
                    StepError::Driver(error) => {
                        matches!(step, Step::Lock { .. }) && error != CudaError::ILLEGAL_STATE
                    }
                };
            return Err(failure);
        }
        match step {
            Step::Checkpoint => {
                if status.get(Field::Checkpoints) == checkpoints {
                    self.pool_was_not_used();
                }
                let is_slow = !status.gpus().is_empty() && status.notes().any(Note::slows_checkpoints);
                status.add(Field::SlowCheckpoints, is_slow.into());
                status.set(Field::CheckpointNanos, took.as_nanos() as u64);
            }
            Step::Restore { device_map } => {
                status.move_gpus(device_map);
                status.set(Field::Lost, 0);
                status.add(Field::Restores, (self.state_after(step) == State::Locked).into());
                status.add(Field::RestoreFaults, sys::page_faults() - faults);
                status.set(Field::RestoreNanos, took.as_nanos() as u64);
            }
            Step::Lock { .. } => self.look_for_hazards(),
            Step::Unlock => {}
        }
        status.set_state(self.state_after(step));
        self.must_unlock = self.state_after(step) == State::Locked;
        Ok(())
    }

    /// For a step that has succeeded.
    fn state_after(&self, step: &Step) -> State {
        let stays_off =
            matches!(step, Step::Restore { .. } | Step::Unlock) && self.status.get(Field::KeepsContext) != 0;
        if stays_off { State::Checkpointed } else { step.leads_to() }
    }

    fn pool_was_not_used(&self) {
        let status = self.status;
        status.clear_cycle();
        status.stamp_checkpoint();
        // Without a context there is nothing to copy.
        if !status.gpus().is_empty() && !status.notes().any(Note::bypasses_pool) {
            note(status, Note::StagingNotSeen);
        }
    }
}

fn idle() -> Option<&'static Idle> {
    Direct::get()?.idle.as_ref()
}

fn reply_to(result: Result<(), StepError>, goal: State) -> Reply {
    match result {
        Ok(()) => Reply::State(Ok(goal)),
        Err(StepError::Driver(error)) => Reply::State(Err(error)),
        Err(StepError::Engine(error)) => Reply::DirectFailed(error),
    }
}

/// Ends the lease. It unlocks the process, so that a command that dies or goes silent never leaves it locked.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(direct) = Direct::get().filter(|_| self.lease.is_some()) {
            direct.transfer_thread.release_hold();
            registrations::withdraw(self.status);
        }
        self.undo_lock();
        let may_sleep = self.lease.is_some() && idle().is_some();
        if may_sleep && self.state() == Ok(State::Running) {
            self.end_sleep();
        }
    }
}

impl Session<'_> {
    fn undo_lock(&mut self) {
        for attempt in 1..=5 {
            if !self.must_unlock || self.state().is_ok_and(|state| state != State::Locked) {
                return;
            }
            match self.take(&Step::Unlock, 1) {
                Ok(_) => {
                    log!(Warn, "the command went away while this process was locked, so it was unlocked")
                }
                Err(StepError::Driver(error)) if attempt == 5 => {
                    log!(Error, "cannot unlock: {error}; try `cuwake restore`")
                }
                Err(_) => std::thread::sleep(Duration::from_millis(50 << attempt)),
            }
        }
    }
}
