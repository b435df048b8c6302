//! Counts, on the status page, the live memory that the driver could not bring back.
//!
//! A count goes up before the driver's call and down after it, so a process that is locked in between is
//! never taken for safe.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::contexts;
use crate::abi::cuda::Code;
use crate::abi::page::Hazard;
use crate::shim::sys;
use crate::shim::sys::process::Process;

/// `CU_MEM_ALLOCATION_TYPE_MANAGED`.
const MANAGED_POOL: c_int = 2;

/// What a number stands for. A mapping keeps its memory alive after the handle is released.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    Pointer,
    Handle,
    Mapping,
    Graphics,
}

type Key = (Space, u64);

#[derive(Clone, Copy)]
struct Object {
    hazard: Hazard,
    /// The context whose end frees it.
    context: Option<u64>,
}

/// Several objects for a key, because opening an IPC handle twice gives the same pointer.
static LIVE: Mutex<BTreeMap<Key, Vec<Object>>> = Mutex::new(BTreeMap::new());
static MANAGED_POOLS: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
/// False until the first hazard, so that most programs never take either lock.
static EVER_ANY: AtomicBool = AtomicBool::new(false);

fn if_any() -> Option<&'static Process> {
    Process::get().filter(|_| EVER_ANY.load(SeqCst))
}

fn remember(key: Key, object: Object) {
    EVER_ANY.store(true, SeqCst);
    LIVE.lock().entry(key).or_default().push(object);
}

/// Runs a call that makes a hazard, which `made` names once it has succeeded.
pub fn creating(
    hazard: Hazard,
    space: Space,
    has_context: bool,
    call: impl FnOnce() -> Code,
    made: impl FnOnce() -> u64,
) -> Code {
    let Some(process) = Process::get() else {
        // This can only succeed while another thread is still starting the shim.
        let code = call();
        if code == 0 {
            super::went_unwatched();
        }
        return code;
    };
    let context = has_context.then(|| sys::catch_panic(contexts::current)).flatten().flatten();
    process.status.count_hazard(hazard, 1);
    let code = call();
    if code == 0 {
        remember((space, made()), Object { hazard, context })
    } else {
        process.status.count_hazard(hazard, -1)
    }
    code
}

/// Runs `cuMemMap`, which is a hazard if its handle is one.
pub fn mapping(handle: u64, address: u64, call: impl FnOnce() -> Code) -> Code {
    match if_any().and_then(|_| LIVE.lock().get(&(Space::Handle, handle))?.last().copied()) {
        Some(object) => creating(object.hazard, Space::Mapping, false, call, || address),
        None => call(),
    }
}

/// A new pool may have the handle of one that was destroyed.
pub fn found_pool(pool: u64, kind: c_int) {
    if kind == MANAGED_POOL {
        EVER_ANY.store(true, SeqCst);
        MANAGED_POOLS.lock().insert(pool);
    } else if if_any().is_some() {
        MANAGED_POOLS.lock().remove(&pool);
    }
}

/// Runs an allocation from `pool`, which is a hazard if the pool is of managed memory.
pub fn from_pool(pool: u64, call: impl FnOnce() -> Code, made: impl FnOnce() -> u64) -> Code {
    let is_managed = if_any().is_some() && MANAGED_POOLS.lock().contains(&pool);
    if is_managed { creating(Hazard::Managed, Space::Pointer, false, call, made) } else { call() }
}

/// Runs a call that frees whatever has a number in `range`.
pub fn releasing(space: Space, range: RangeInclusive<u64>, call: impl FnOnce() -> Code) -> Code {
    if range.is_empty() {
        return call();
    }
    freeing((space, *range.start())..=(space, *range.end()), |objects| Vec::from_iter(objects.pop()), call)
}

/// Runs a call that ends `context`.
pub fn ending(context: u64, call: impl FnOnce() -> Code) -> Code {
    let of_context = |objects: &mut Vec<Object>| {
        objects.extract_if(.., |object| object.context == Some(context)).collect()
    };
    freeing((Space::Pointer, 0)..=(Space::Graphics, u64::MAX), of_context, call)
}

/// Only the last release ends a primary context.
pub fn primary_released(device: c_int) {
    if if_any().is_some() && contexts::has_primary_ended(device) {
        ending(contexts::primary(device), || 0);
    }
}

/// Runs a call that frees what `take` removes from the objects under each of `keys`.
fn freeing(
    keys: RangeInclusive<Key>,
    take: impl Fn(&mut Vec<Object>) -> Vec<Object>,
    call: impl FnOnce() -> Code,
) -> Code {
    let Some(process) = if_any() else { return call() };
    // The objects are removed before the call, because the driver may give a number to another thread as soon as it
    // is free.
    let mut freed = Vec::new();
    let emptied = |key: &Key, objects: &mut Vec<Object>| {
        freed.extend(take(objects).into_iter().map(|object| (*key, object)));
        objects.is_empty()
    };
    LIVE.lock().extract_if(keys, emptied).for_each(drop);
    let code = call();
    for (key, object) in freed {
        if code == 0 { process.status.count_hazard(object.hazard, -1) } else { remember(key, object) }
    }
    code
}
