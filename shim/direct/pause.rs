//! One rank's part in stopping several at a consistent point: it says whether its GPUs are idle, and lets the program
//! go on by one launch where a peer may be waiting for that. `src/ops/transaction/pause.rs` directs them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::driver::{Driver, Handle};
use super::heap::Heap;
use crate::abi::cuda::CudaError;
use crate::abi::protocol::Admit;
use crate::shim::intercept::gate::{self, captures};
use crate::shim::sys;

const POLL: Duration = Duration::from_micros(50);
/// How long the gate is open for a launch that does not come, and how long for everything.
const FOR_A_LAUNCH: Duration = Duration::from_millis(2);
const FOR_EVERYTHING: Duration = Duration::from_millis(5);
/// The driver may keep the engine's calls behind one of the program's that waits for the GPU.
const STUCK: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Contexts {
    /// Those whose work so far has an event behind it, and whether no call was inside the gate at the time.
    recorded: BTreeMap<Handle, bool>,
    idle: BTreeSet<Handle>,
    busy: BTreeSet<Handle>,
}

pub struct Pause {
    driver: &'static Driver,
    heap: &'static Mutex<Heap>,
    contexts: Mutex<Contexts>,
}

impl Pause {
    pub fn new(driver: &'static Driver, heap: &'static Mutex<Heap>) -> Self {
        Self { driver, heap, contexts: Mutex::default() }
    }

    /// The gate must be shut and held. Returns true if no call is inside it and no work is left on any GPU.
    pub fn take(&'static self, admit: Admit, wait: Duration, is_first: bool) -> bool {
        let deadline = Instant::now() + wait;
        let Some(mut contexts) = self.contexts.try_lock_for(STUCK) else {
            if admit == Admit::Everything {
                gate::admit_all(FOR_EVERYTHING);
            }
            return false;
        };
        let awaited = (admit == Admit::OneLaunch).then(|| contexts.idle.clone());
        match &awaited {
            Some(idle) if idle.is_empty() => return false,
            Some(idle) => gate::admit_launches(contexts.busy.clone(), idle.len(), FOR_A_LAUNCH),
            None if admit == Admit::Everything => gate::admit_all(FOR_EVERYTHING),
            None => {}
        }
        if is_first || admit != Admit::Nothing {
            *contexts = Contexts::default();
        }
        drop(contexts);
        let (answer, answered) = mpsc::channel();
        let _ = sys::spawn("cuwake-pause", move || _ = answer.send(self.wait_until_idle(awaited, deadline)));
        answered.recv_timeout(deadline.saturating_duration_since(Instant::now()) + STUCK).unwrap_or(false)
    }

    /// With `awaited`, it ends as soon as those contexts are idle.
    fn wait_until_idle(&self, awaited: Option<BTreeSet<Handle>>, deadline: Instant) -> bool {
        let mut contexts = self.contexts.lock();
        loop {
            let is_empty = gate::is_empty();
            // Recording an event for a whole context would ruin a capture.
            let is_known = captures::if_none(|| self.poll(&mut contexts, is_empty)).flatten().is_some();
            let is_idle = is_known && is_empty && contexts.busy.is_empty();
            let has_waited =
                awaited.as_ref().is_some_and(|awaited| is_known && awaited.is_subset(&contexts.idle));
            if is_idle || has_waited || Instant::now() >= deadline {
                return is_idle;
            }
            std::thread::sleep(POLL);
        }
    }

    fn poll(&self, contexts: &mut Contexts, is_empty: bool) -> Option<()> {
        let (driver, heap) = (self.driver, self.heap.try_lock()?);
        (contexts.idle, contexts.busy) = Default::default();
        for (handle, context) in &heap.contexts {
            let event = context.resources.drained;
            let finished = driver.within(*handle, || {
                if contexts.recorded.get(handle).is_none_or(|was_empty| is_empty && !was_empty) {
                    driver.cuCtxRecordEvent(*handle, event)?;
                    contexts.recorded.insert(*handle, is_empty);
                }
                driver.cuEventQuery(event)
            });
            // After any other error the driver's lock has the last word, as it has anyway.
            let is_busy = finished == Err(CudaError::NOT_READY);
            if is_busy {
                contexts.busy.insert(*handle)
            } else {
                contexts.idle.insert(*handle)
            };
        }
        Some(())
    }
}
