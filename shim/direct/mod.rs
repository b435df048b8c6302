//! The direct engine: it owns the large allocations, so that it can move only the blocks that it must.
//!
//! `calls` puts the program's large allocations on the `heap`, where the VMM API backs them. For a checkpoint,
//! `steps` shuts the gate and has the `keeper` thread digest every block, copy the changed ones through the `ring`
//! and unmap them all (`travel`). The driver then checkpoints the little that is left, through the staged engine.

mod allocation;
mod calls;
mod driver;
mod heap;
mod index;
mod keeper;
mod kit;
mod parking;
pub mod registrations;
mod ring;
mod steps;
mod travel;

use parking_lot::Mutex;

pub use self::calls::{must_see, wrap};
use self::driver::{Driver, Outcome};
use self::heap::{Freed, Heap};
use self::index::Index;
use self::keeper::Keeper;
pub use self::steps::Setback;
use super::gate::{self, captures, routes};
use super::log::{log, note};
use super::{Shim, sys};
use crate::abi::cuda::CheckpointApi;
use crate::abi::page::{Field, Note, Page};
use crate::abi::settings::{Engine, Settings};

pub struct Direct {
    driver: &'static Driver,
    api: CheckpointApi,
    status: &'static Page,
    index: &'static Index,
    /// The program's threads take it only inside the gate, and the keeper only while the gate is shut.
    heap: Mutex<Heap>,
    keeper: Keeper,
}

impl Direct {
    pub fn start(shim: &'static Shim, settings: &Settings) -> Option<&'static Self> {
        let (engine, api, status) =
            (shim.engine().filter(|_| settings.engine == Engine::Direct)?, shim.api?, shim.status);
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
        let heap = Mutex::new(Heap::new(driver, &engine.pool, status, index));
        let direct: &Self =
            Box::leak(Box::new(Self { driver, api, status, index, heap, keeper: Keeper::default() }));
        gate::exempt_restore_thread(engine.restore_thread);
        sys::spawn("cuwake-keeper", || direct.keep()).inspect_err(|error| give_up(error)).ok()?;
        status.set(Field::DirectEngine, 1);
        Some(direct)
    }

    /// Gives `freed` back to the driver, with whatever an open capture has kept waiting. Another one puts it off.
    fn release(&self, mut freed: Option<Freed>) -> Outcome {
        let released = captures::if_none(|| {
            let earlier = std::mem::take(&mut self.heap.lock().doomed);
            earlier.into_iter().for_each(|earlier| _ = earlier.release(self.driver));
            freed.take().map_or(Ok(()), |freed| freed.release(self.driver))
        });
        self.heap.lock().doomed.extend(freed);
        released.unwrap_or(Ok(()))
    }
}
