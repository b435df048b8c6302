//! What libcuda calls in place of libc's memory functions. No other library's calls come here.

use std::ffi::{c_int, c_void};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_POPULATE, MAP_PRIVATE};
use once_cell::sync::OnceCell;

use super::elf::{Object, Slot};
use super::engine::Engine;
use super::log::note;
use super::pool::Pool;
use super::{Shim, low_addresses, sys, watch};
use crate::common::page::Note;

/// A staging buffer holds at least a context, which is hundreds of MiB.
const SMALLEST_STAGING: usize = 8 << 20;

static REBOUND: OnceCell<Vec<(Slot, usize)>> = OnceCell::new();

/// Until the pool is in place, each hook passes its call straight on.
pub fn install() -> bool {
    // SAFETY: the shim holds libcuda open for good.
    let libcuda = watch::address_in_libcuda().and_then(|address| unsafe { Object::containing(address) });
    let imports = libcuda.into_iter().flat_map(Object::imports).filter(|import| !import.is_variable);
    let hooks = imports.filter_map(|import| {
        let hook = match import.name.to_bytes() {
            b"mmap" | b"mmap64" => mmap as *const (),
            b"munmap" => munmap as *const (),
            b"mremap" => mremap as *const (),
            b"memcpy" | b"memmove" => memmove as *const (),
            _ => return None,
        };
        Some((import.slot?, hook as usize))
    });
    let hooks = REBOUND.get_or_init(|| hooks.collect());
    let needed = [mmap as *const (), munmap as *const (), memmove as *const ()];
    needed.iter().all(|needed| hooks.iter().any(|(_, hook)| *hook == *needed as usize))
        // SAFETY: each hook has its import's signature and does what the import does.
        && hooks.iter().all(|(import, hook)| unsafe { import.rebind(*hook) })
}

/// A lazy binding in flight, or another tool, may have overwritten a slot. We would then miss the `munmap`.
fn all_in_place() -> bool {
    REBOUND.get().is_some_and(|hooks| hooks.iter().all(|(import, hook)| import.target() == *hook))
}

#[inline]
fn running() -> Option<(&'static Shim, &'static Engine)> {
    Shim::get().and_then(|shim| Some((shim, shim.engine()?)))
}

fn on_restore_thread() -> Option<(&'static Shim, &'static Engine)> {
    running().filter(|(_, engine)| engine.restore_thread == sys::thread_id())
}

/// Runs `work` only if an open staging buffer overlaps one of these addresses.
#[inline]
fn if_staged(addresses: &[usize], length: usize, work: impl FnOnce(&Pool) -> bool) -> bool {
    let Some((shim, Engine { pool, .. })) = running() else { return false };
    if pool.is_idle() || addresses.iter().all(|address| pool.overlapping(*address, length).is_none()) {
        return false;
    }
    sys::shielded(|| work(pool)).unwrap_or_else(|| {
        note(shim.status, Note::InternalError);
        false
    })
}

fn abandon(address: *mut c_void, length: usize) {
    if_staged(&[address as usize], length, |pool| {
        pool.abandon(address as usize, length);
        true
    });
}

/// # Safety
/// As for `mmap`.
unsafe fn serve_staging(address: usize, length: usize, flags: c_int) -> Option<usize> {
    let (shim, Engine { pool, .. }) = on_restore_thread()?;
    if !all_in_place() {
        note(shim.status, Note::ImportsNotRebound);
        return None;
    }
    // SAFETY: the caller's promise.
    let start = unsafe { pool.open(address, length, flags) };
    match start {
        Some(_) => [Note::PoolUnavailable, Note::StagingNotSeen]
            .into_iter()
            .for_each(|old| shim.status.withdraw(old)),
        None => note(shim.status, Note::PoolUnavailable),
    }
    start
}

unsafe extern "C" fn mmap(
    address: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    if flags & MAP_FIXED != 0 {
        abandon(address, length);
    }
    let looks_like_staging = flags & !(MAP_FIXED | MAP_FIXED_NOREPLACE)
        == MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE
        && protection == libc::PROT_READ | libc::PROT_WRITE
        && length >= SMALLEST_STAGING;
    // SAFETY: the driver's own arguments.
    let serve = || unsafe { serve_staging(address as usize, length, flags) };
    if looks_like_staging && let Some(Some(start)) = sys::shielded(serve) {
        return start as *mut c_void;
    }
    // SAFETY: the driver's own call.
    let start = unsafe { libc::mmap(address, length, protection, flags, descriptor, offset) };
    if low_addresses::are_wanted(address as usize, protection, flags) && on_restore_thread().is_some() {
        // SAFETY: the driver has not seen it yet.
        return unsafe { low_addresses::lower(start, length) };
    }
    start
}

unsafe extern "C" fn munmap(address: *mut c_void, length: usize) -> c_int {
    if if_staged(&[address as usize], length, |pool| pool.close(address as usize, length)) {
        return 0;
    }
    abandon(address, length);
    // SAFETY: the driver's own call.
    unsafe { libc::munmap(address, length) }
}

/// Variadic in C, which on x86-64 and AArch64 Linux passes `target` as any other argument.
unsafe extern "C" fn mremap(
    address: *mut c_void,
    old: usize,
    new: usize,
    flags: c_int,
    target: *mut c_void,
) -> *mut c_void {
    abandon(address, old);
    if flags & libc::MREMAP_FIXED != 0 {
        abandon(target, new);
    }
    // SAFETY: the driver's own call.
    unsafe { libc::mremap(address, old, new, flags, target) }
}

/// Also stands in for `memcpy`: libcuda imports the old version of it, which allows overlap.
unsafe extern "C" fn memmove(to: *mut c_void, from: *const c_void, length: usize) -> *mut c_void {
    // SAFETY: the driver's own arguments.
    if if_staged(&[to as usize, from as usize], length, |pool| unsafe {
        pool.copy(to.cast(), from.cast(), length)
    }) {
        return to;
    }
    // SAFETY: the driver's own call.
    unsafe { libc::memmove(to, from, length) }
}
