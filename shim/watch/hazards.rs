//! Counts, on the status page, the live memory that the driver could not bring back.
//!
//! A count goes up before the driver's call and down after it, so a process that is locked in between is
//! never taken for safe.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::common::cuda::Code;
use crate::common::page::Hazard;
use crate::shim::Shim;

/// What a number stands for. A mapping keeps its memory alive after the handle is released.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    Pointer,
    Handle,
    Mapping,
}

type Key = (Space, u64);

/// Several entries for a key, because opening an IPC handle twice gives the same pointer.
static LIVE: Mutex<BTreeMap<Key, Vec<Hazard>>> = Mutex::new(BTreeMap::new());
/// Spares most programs the lock.
static EVER_ANY: AtomicBool = AtomicBool::new(false);

fn remember(key: Key, hazard: Hazard) {
    EVER_ANY.store(true, SeqCst);
    LIVE.lock().entry(key).or_default().push(hazard);
}

/// Runs a call that makes a hazard, which `made` names once it has succeeded.
pub fn creating(
    hazard: Hazard,
    space: Space,
    call: impl FnOnce() -> Code,
    made: impl FnOnce() -> u64,
) -> Code {
    let Some(shim) = Shim::get() else {
        // This can only succeed while another thread is still starting the shim.
        let code = call();
        if code == 0 {
            super::went_unwatched();
        }
        return code;
    };
    shim.status.count_hazard(hazard, 1);
    let code = call();
    if code == 0 {
        remember((space, made()), hazard)
    } else {
        shim.status.count_hazard(hazard, -1)
    }
    code
}

/// Runs `cuMemMap`, which is a hazard if its handle is one.
pub fn mapping(handle: u64, address: u64, call: impl FnOnce() -> Code) -> Code {
    let watched = Shim::get().filter(|_| EVER_ANY.load(SeqCst));
    match watched.and_then(|_| LIVE.lock().get(&(Space::Handle, handle))?.last().copied()) {
        Some(hazard) => creating(hazard, Space::Mapping, call, || address),
        None => call(),
    }
}

/// Runs a call that frees whatever has a number in `range`.
pub fn releasing(space: Space, range: RangeInclusive<u64>, call: impl FnOnce() -> Code) -> Code {
    let Some(shim) = Shim::get().filter(|_| EVER_ANY.load(SeqCst) && !range.is_empty()) else {
        return call();
    };
    // Taken out first, because the driver may give the number to another thread as soon as it is free.
    let mut released = Vec::new();
    let keys = (space, *range.start())..=(space, *range.end());
    let emptied = |key: &Key, hazards: &mut Vec<Hazard>| {
        released.extend(hazards.pop().map(|hazard| (*key, hazard)));
        hazards.is_empty()
    };
    LIVE.lock().extract_if(keys, emptied).for_each(drop);
    let code = call();
    for (key, hazard) in released {
        if code == 0 { shim.status.count_hazard(hazard, -1) } else { remember(key, hazard) }
    }
    code
}
