//! What libcuda calls in place of libc's memory functions, `ioctl` and `poll`. No other library's calls come here.

use std::ffi::{c_int, c_ulong, c_void};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_POPULATE, MAP_PRIVATE};
use once_cell::sync::OnceCell;

use super::engine::Engine;
use super::guard::Guard;
use super::preemption;
use crate::abi::page::Note;
use crate::os::elf::{Object, Slot};
use crate::shim::intercept::gate::originals;
use crate::shim::intercept::loader;
use crate::shim::intercept::watch::channel_groups::{self, Device, Ioctl};
use crate::shim::intercept::watch::managed;
use crate::shim::memory::low_addresses;
use crate::shim::memory::pool::Pool;
use crate::shim::sys;
use crate::shim::sys::log::note;
use crate::shim::sys::process::Process;

/// A staging buffer holds at least a context, which is hundreds of MiB.
const SMALLEST_STAGING: usize = 8 << 20;

struct Hooks {
    slots: Vec<(Slot, usize)>,
    /// What the import led to before, which may be another preload's wrapper. `cuInit` has called it, so it is bound.
    next_ioctl: Ioctl,
    /// Only this thread's `mmap` can be the staging buffer.
    restore_thread: i32,
    guard: Guard,
}

static HOOKS: OnceCell<Hooks> = OnceCell::new();

/// Rebinds libcuda's imports to the hooks, and returns false if it cannot. Until the engine is published, no hook
/// uses the pool.
pub fn install(restore_thread: i32, guard: Guard) -> bool {
    // SAFETY: the shim holds libcuda open for good.
    let libcuda = address_in_libcuda().and_then(|address| unsafe { Object::containing(address) });
    let imports = libcuda.into_iter().flat_map(Object::imports).filter(|import| !import.is_variable);
    let slots = imports.filter_map(|import| {
        let hook = match import.name.to_bytes() {
            b"mmap" | b"mmap64" => mmap as *const (),
            b"munmap" => munmap as *const (),
            b"mremap" => mremap as *const (),
            b"memcpy" | b"memmove" => memmove as *const (),
            b"ioctl" => ioctl as *const (),
            b"poll" => poll as *const (),
            _ => return None,
        };
        Some((import.slot?, hook as usize))
    });
    let mut slots: Vec<_> = slots.collect();
    // The `ioctl` hook goes in first. Without it, the `mmap` hook could take a semaphore pool for managed memory.
    slots.sort_by_key(|(_, hook)| *hook != ioctl as *const () as usize);
    let needed = [mmap as *const (), munmap as *const (), memmove as *const (), ioctl as *const ()];
    if !needed.iter().all(|needed| slots.iter().any(|(_, hook)| *hook == *needed as usize)) {
        return false;
    }
    // SAFETY: whatever stands for `ioctl` takes these arguments.
    let next_ioctl = unsafe { std::mem::transmute::<usize, Ioctl>(slots[0].0.target()) };
    let hooks = HOOKS.get_or_init(|| Hooks { slots, next_ioctl, restore_thread, guard });
    // SAFETY: each hook has its import's signature and does what the import does.
    hooks.slots.iter().all(|(import, hook)| unsafe { import.rebind(*hook) })
}

/// With the gate in place, libcuda's symbols name addresses in the shim, so the gate's record is asked first.
fn address_in_libcuda() -> Option<usize> {
    originals::driver_function(c"cuInit").or_else(|| loader::quiet(loader::LIBCUDA.handle()?, "cuInit\0"))
}

/// False if a lazy binding or another tool has overwritten a slot. The pool must then serve no buffer, since it could
/// miss the `munmap`.
fn all_in_place() -> bool {
    HOOKS.get().is_some_and(|hooks| hooks.slots.iter().all(|(import, hook)| import.target() == *hook))
}

/// `None` on every thread but the driver's restore thread.
fn guard() -> Option<&'static Guard> {
    HOOKS.get().filter(|hooks| hooks.restore_thread == sys::thread_id()).map(|hooks| &hooks.guard)
}

fn on_restore_thread() -> Option<&'static Engine> {
    guard().and_then(|_| Engine::get())
}

/// Runs `work` only if an open staging buffer overlaps one of these addresses.
#[inline]
fn if_staged(addresses: &[usize], length: usize, work: impl FnOnce(&Pool) -> bool) -> bool {
    let Some(Engine { pool, status, .. }) = Engine::get() else { return false };
    if pool.is_idle() || addresses.iter().all(|address| pool.overlapping(*address, length).is_none()) {
        return false;
    }
    sys::catch_panic(|| work(pool)).unwrap_or_else(|| {
        note(status, Note::InternalError);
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
    let Engine { pool, status, .. } = on_restore_thread()?;
    if !all_in_place() {
        note(status, Note::ImportsNotRebound);
        return None;
    }
    // SAFETY: the caller's promise.
    let start = unsafe { pool.open(address, length, flags) };
    match start {
        Some(_) => {
            [Note::PoolUnavailable, Note::StagingNotSeen].into_iter().for_each(|old| status.withdraw(old))
        }
        None => note(status, Note::PoolUnavailable),
    }
    start
}

/// Passes through unless the restore thread asks for a staging buffer and the pool can serve it, or the
/// guard declines the checkpoint. A reservation that
/// this thread wants at a low address is moved there afterwards.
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
        forget(address, length);
    }
    let looks_like_staging = flags & !(MAP_FIXED | MAP_FIXED_NOREPLACE)
        == MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE
        && protection == libc::PROT_READ | libc::PROT_WRITE
        && length >= SMALLEST_STAGING;
    if looks_like_staging && guard().is_some_and(Guard::declines_checkpoint) {
        // SAFETY: the location is this thread's own.
        unsafe { *libc::__errno_location() = libc::ENOMEM };
        return libc::MAP_FAILED;
    }
    // SAFETY: the driver's own arguments.
    let serve = || unsafe { serve_staging(address as usize, length, flags) };
    let start = match looks_like_staging.then(|| sys::catch_panic(serve)) {
        Some(Some(Some(start))) => start as *mut c_void,
        // SAFETY: the driver's own call.
        _ => unsafe { libc::mmap(address, length, protection, flags, descriptor, offset) },
    };
    if low_addresses::are_wanted(address as usize, protection, flags) && on_restore_thread().is_some() {
        // SAFETY: the driver has not seen it yet.
        return unsafe { low_addresses::lower(start, length) };
    }
    let Some(process) = Process::get().filter(|_| start != libc::MAP_FAILED) else { return start };
    if looks_like_staging && let Some(guard) = guard() {
        guard.staging_mapped(start as usize, length);
    } else if flags & MAP_ANONYMOUS == 0 {
        guard().inspect(|_| channel_groups::mapped(start as usize..start as usize + length));
        sys::catch_panic(|| {
            managed::mapped(process.status, start as usize..start as usize + length, offset as usize)
        });
    }
    start
}

fn forget(address: *mut c_void, length: usize) {
    let gone = address as usize..(address as usize).saturating_add(length);
    guard().inspect(|_| channel_groups::unmapping(gone.clone()));
    Process::get().and_then(|process| sys::catch_panic(|| managed::unmapping(process.status, gone)));
}

/// Passes through unless the range is exactly an open staging buffer, whose pages the pool then keeps.
unsafe extern "C" fn munmap(address: *mut c_void, length: usize) -> c_int {
    guard().inspect(|guard| guard.unmapped(address as usize));
    if if_staged(&[address as usize], length, |pool| pool.close(address as usize, length)) {
        return 0;
    }
    abandon(address, length);
    forget(address, length);
    // SAFETY: the driver's own call.
    unsafe { libc::munmap(address, length) }
}

/// Always passes through. On the restore thread, a wait marks the end of one request and the start of the next.
unsafe extern "C" fn poll(watched: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int {
    // SAFETY: there is a first.
    if timeout < 0 && count > 0 && guard().is_some_and(|guard| guard.ends_restore(unsafe { (*watched).fd })) {
        sys::catch_panic(preemption::restore);
    }
    // SAFETY: the driver's own call.
    let ready = unsafe { libc::poll(watched, count, timeout) };
    if timeout < 0 && ready > 0 {
        // SAFETY: one is ready, so there is a first.
        guard().inspect(|guard| guard.polled(unsafe { (*watched).fd }));
    }
    ready
}

/// Always passes through. On the restore thread, the guard repeats a restore's request that lacks GPU memory. It is
/// variadic in C, as `mremap` is.
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, arguments: *mut c_void) -> c_int {
    let hooks = HOOKS.get().expect("it is set before any slot is rebound");
    let next = hooks.next_ioctl;
    // The kernel reads 32 bits, and a caller that passes an int may have extended its sign.
    let number = request & 0xffff_ffff;
    // SAFETY: these are the driver's own arguments.
    unsafe {
        managed::before_ioctl(number, arguments.cast());
        let guard = guard();
        let result = match guard {
            Some(guard) => guard.ioctl(number, arguments.cast(), |request, arguments| {
                next(descriptor, request, arguments.cast())
            }),
            None => next(descriptor, request, arguments),
        };
        // A child of `fork` has no `Process`, and may have inherited a lock.
        if result == 0 && hooks.guard.is_known_driver && Process::get().is_some() {
            channel_groups::after_ioctl(
                Device { ioctl: next, descriptor },
                number,
                arguments,
                guard.is_some(),
            );
            guard.is_none().then(|| sys::catch_panic(channel_groups::look_for_trap_handler));
        }
        result
    }
}

/// Always passes through, after the pool has given up any staging buffer in either range. It is variadic in C, which
/// on x86-64 and AArch64 Linux passes `target` as any other argument.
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

/// Passes through unless the copy is between an open staging buffer and other memory. It also replaces `memcpy`,
/// since libcuda imports the old version of that, which allows overlap.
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
