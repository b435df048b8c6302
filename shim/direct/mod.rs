//! The direct engine: it owns the large allocations, so that it can move only the blocks that it must.
//!
//! `calls` puts the program's large allocations on the `heap`, where the VMM API backs them. For a checkpoint,
//! `steps` shuts the gate. The `transfer_thread` then digests every block, copies the changed ones through the `ring`
//! and unmaps them all, as `transfer` defines. The driver checkpoints the little that is left, through the staged
//! engine.

mod allocation;
mod calls;
mod driver;
mod heap;
mod index;
pub mod registrations;
mod resources;
mod ring;
mod steps;
mod stored;
mod transfer;
mod transfer_thread;

use parking_lot::Mutex;

pub use self::calls::{must_see, wrap};
use self::driver::{Driver, Outcome};
use self::heap::{Freed, Heap};
use self::index::Index;
pub use self::steps::StepError;
use self::transfer_thread::TransferThread;
use super::intercept::gate::{self, captures, routes};
use super::sys::log::{log, note};
use super::sys::process::{Process, Published};
use super::{staged, sys};
use crate::abi::cuda::CheckpointApi;
use crate::abi::page::{Field, Note, Page};
use crate::abi::settings::{Engine, Settings};

static DIRECT: Published<Direct> = Published::new();

pub struct Direct {
    driver: &'static Driver,
    api: CheckpointApi,
    status: &'static Page,
    index: &'static Index,
    /// The program's threads take it only inside the gate, and the transfer thread only while the gate is shut.
    heap: &'static Mutex<Heap>,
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
        let (driver, index): (&_, &Index) = (Box::leak(Box::new(driver)), Box::leak(Box::default()));
        let heap: &_ = Box::leak(Box::new(Mutex::new(Heap::new(driver, &engine.pool, status, index))));
        let transfer_thread = TransferThread::new(driver, api, status, heap);
        let direct: &Self = Box::leak(Box::new(Self { driver, api, status, index, heap, transfer_thread }));
        gate::exempt_restore_thread(engine.restore_thread);
        sys::spawn("cuwake-transfer", || direct.transfer_thread.serve())
            .inspect_err(|error| give_up(error))
            .ok()?;
        status.set(Field::DirectEngine, 1);
        Some(direct)
    }

    /// Gives `freed` back to the driver, with any frees that were deferred. While a graph is being captured, it
    /// defers this one too.
    fn release(&self, mut freed: Option<Freed>) -> Outcome {
        let released = captures::if_none(|| {
            let earlier = std::mem::take(&mut self.heap.lock().deferred_frees);
            earlier.into_iter().for_each(|earlier| _ = earlier.release(self.driver));
            freed.take().map_or(Ok(()), |freed| freed.release(self.driver))
        });
        self.heap.lock().deferred_frees.extend(freed);
        released.unwrap_or(Ok(()))
    }
}
