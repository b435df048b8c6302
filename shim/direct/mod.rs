//! The direct engine: it owns the program's GPU memory, so that it can move only the blocks that it must.
//!
//! `calls` puts the allocations on the `heap`, where the VMM API backs them, and `sharing` lets other processes use
//! them. For a checkpoint, `steps` shuts the gate, after a `pause` if there are several ranks. The `transfer_thread`
//! then digests every block, packs the changed ones, copies them through the `ring` and unmaps them all. The driver checkpoints
//! the little that is left, through the staged engine. On the way back, copies may `overlap` its restore.

mod calls;
mod driver;
mod events;
mod heap;
mod host_access;
mod idle;
mod index;
mod kernels;
mod overlap;
mod pause;
pub mod registrations;
mod resources;
mod ring;
pub mod sharing;
mod steps;
mod stored;
mod transfer_thread;

use std::ffi::c_int;
use std::path::Path;

use parking_lot::Mutex;

pub use self::calls::{must_see, wrap};
use self::driver::{Driver, Outcome, made};
pub use self::heap::{Depth, HostCopy, Room};
use self::heap::{Freed, Heap, Tables};
pub use self::idle::Idle;
use self::pause::Pause;
use self::sharing::Sharing;
pub use self::steps::StepError;
use self::transfer_thread::TransferThread;
use super::intercept::gate::{self, captures, routes};
use super::sys::log::{log, note};
use super::sys::process::{Process, Published};
use super::{staged, sys};
use crate::abi::cuda::{CheckpointApi, CudaError};
use crate::abi::page::{Field, Note, Page};
use crate::abi::settings::{Engine, Settings};
use crate::os::runtime_dir;

static DIRECT: Published<Direct> = Published::new();

pub struct Direct {
    driver: &'static Driver,
    api: CheckpointApi,
    status: &'static Page,
    tables: &'static Tables,
    /// The program's threads take it only inside the gate, and the transfer thread only while the gate is shut.
    heap: &'static Mutex<Heap>,
    runtime_dir: &'static Path,
    pub pause: Pause,
    pub idle: Option<Idle>,
    pub transfer_thread: TransferThread,
}

impl Direct {
    /// `None` unless this engine was chosen and has started, and in a forked child.
    pub fn get() -> Option<&'static Self> {
        DIRECT.get()
    }

    pub fn publish(direct: Option<&'static Self>) {
        DIRECT.set(direct);
    }

    pub fn start(process: &Process, settings: &Settings) -> Option<&'static Self> {
        let (engine, api, status) = (
            staged::Engine::get().filter(|_| settings.engine == Engine::Direct)?,
            process.api?,
            process.status,
        );
        if !routes::are_all_closed() {
            note(status, Note::GateIncomplete);
            return None;
        }
        let give_up = |why: &dyn std::fmt::Display| {
            log!(Info, "cannot set the direct engine up: {why}");
            note(status, Note::DirectUnavailable);
        };
        let driver =
            Driver::find().inspect_err(|name| give_up(&format_args!("the driver lacks {name}"))).ok()?;
        let driver: &_ = Box::leak(Box::new(driver));
        let sharing = Sharing::new(driver, status, Self::sweep);
        let tables: &_ =
            Box::leak(Box::new(Tables { index: Default::default(), events: Default::default(), sharing }));
        let heap: &_ = Box::leak(Box::new(Mutex::new(Heap::new(driver, engine, tables))));
        let runtime_dir: &_ = Box::leak(runtime_dir::path(settings).into_boxed_path());
        let (pause, transfer_thread) =
            (Pause::new(driver, heap), TransferThread::new(driver, api, status, heap));
        let direct: &Self = Box::leak(Box::new(Self {
            driver,
            api,
            status,
            tables,
            heap,
            runtime_dir,
            pause,
            idle: settings.idle.and_then(|limit| Idle::new(limit, status)),
            transfer_thread,
        }));
        gate::exempt_restore_thread(engine.restore_thread);
        sys::spawn("cuwake-transfer", || direct.transfer_thread.serve())
            .inspect_err(|error| give_up(error))
            .ok()?;
        if let Some(idle) = &direct.idle {
            sys::spawn("cuwake-idle", || idle.serve()).inspect_err(|error| give_up(error)).ok()?;
        }
        status.set(Field::DirectEngine, 1);
        Some(direct)
    }

    /// For a handle of the VMM API's.
    pub fn owns(handle: u64) -> bool {
        Heap::serial_of(handle).is_some()
    }

    pub fn sharing(&self) -> &'static Sharing {
        &self.tables.sharing
    }

    /// Only for a child that has just been forked.
    pub fn reset_in_child() {
        Self::publish(None);
        host_access::release();
    }

    fn sweep() {
        gate::if_open(|| {
            _ = Self::get().and_then(|direct| direct.heap.try_lock()).map(|mut heap| heap.sweep())
        });
    }

    /// If the GPU is full, frees what is waiting to be freed and tries again. That may wait for the GPU, which an
    /// allocation otherwise must not.
    /// `device` is the current context's if it is `None`.
    fn making_room<T>(
        &self,
        device: Option<c_int>,
        bytes: usize,
        allocate: impl Fn() -> Outcome<T>,
    ) -> Outcome<T> {
        let mut outcome = allocate();
        if matches!(outcome, Err(CudaError::OUT_OF_MEMORY)) && self.heap.lock().may_have_more_to_free() {
            let _ = self.release(None);
            self.heap.lock().sweep();
            outcome = allocate();
        }
        match (&self.idle, outcome) {
            (Some(idle), Err(CudaError::OUT_OF_MEMORY)) => {
                let device = device.map_or_else(|| made(|device| self.driver.cuCtxGetDevice(device)), Ok)?;
                idle.allocate_patiently(device, bytes, allocate)
            }
            (_, outcome) => outcome,
        }
    }

    /// Gives `freed` back to the driver, with any frees that were deferred. While a graph is being captured, it
    /// defers this one too.
    fn release(&self, mut freed: Option<Freed>) -> Outcome {
        let finish =
            |freed: Freed| freed.wait_until_unused(self.driver).and(self.heap.lock().finish_free(freed));
        let released = captures::if_none(|| {
            let earlier = std::mem::take(&mut self.heap.lock().deferred_frees);
            earlier.into_iter().for_each(|earlier| _ = finish(earlier));
            freed.take().map_or(Ok(()), finish)
        });
        self.heap.lock().deferred_frees.extend(freed);
        released.unwrap_or(Ok(()))
    }
}
