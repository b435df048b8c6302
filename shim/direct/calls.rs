//! The program's calls that must know of the engine's allocations. Each runs inside the gate.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{CStr, c_int, c_uint};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Direct;
use super::driver::{Handle, made};
use super::index::{Facts, HOST_POINTER, SYNC_MEMOPS};
use crate::abi::cuda::{Code, CudaError, code_of};
use crate::abi::page::Note;
use crate::shim::intercept::gate::{captures, routes};
use crate::shim::sys;
use crate::shim::sys::log::{log, note};

/// Smaller allocations stay the driver's. Libraries share buffers of a few MiB through IPC handles, which memory
/// from the VMM API has none of.
const SMALLEST: usize = 16 << 20;
/// An address in no allocation, for which the driver answers as for any unknown address.
const NOWHERE: u64 = 1 << 12;

/// For each `name(arguments) => |real| body`, defines a wrapper in which `real(..)` is the driver's function.
macro_rules! wrap {
    ($($name:ident($($argument:ident: $type:ty),*) => |$real:ident| $body:expr;)+) => {
        $(mod $name {
            use super::*;

            pub static ORIGINAL: AtomicUsize = AtomicUsize::new(0);

            pub unsafe extern "C" fn wrapper($($argument: $type),*) -> Code {
                // SAFETY: this is that very symbol. It gets its caller's pointers, and checks every other value.
                let $real = |$($argument: $type),*| unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(ORIGINAL.load(Relaxed))($($argument),*)
                };
                sys::catch_panic(|| $body).unwrap_or(CudaError::UNKNOWN.code())
            }
        })+

        /// What the gate should call for the driver's function `original`.
        pub fn wrap(name: &CStr, original: usize) -> usize {
            match name.to_str() {
                $(Ok(stringify!($name)) => {
                    $name::ORIGINAL.store(original, Relaxed);
                    $name::wrapper as *const () as usize
                })+
                _ => original,
            }
        }

        /// True if some version of the unversioned `name` is wrapped.
        pub fn must_see(name: &CStr) -> bool {
            [$(stringify!($name)),+].iter().any(|wrapped| wrapped.split('_').next() == name.to_str().ok())
        }
    };
}

wrap! {
    cuMemAlloc_v2(out: *mut u64, size: usize) => |real| allocate(out, size).unwrap_or_else(|| real(out, size));
    cuMemFree_v2(address: u64) => |real| free(address).unwrap_or_else(|| real(address));
    cuMemFreeAsync(address: u64, stream: Handle) => |real| free(address).unwrap_or_else(|| real(address, stream));
    cuMemFreeAsync_ptsz(address: u64, stream: Handle) => |real| free(address).unwrap_or_else(|| real(address, stream));

    cuMemGetAddressRange_v2(start: *mut u64, size: *mut usize, address: u64) =>
        |real| about(address, |address| real(start, size, address), |facts| put(size, facts.size));
    cuPointerGetAttribute(value: *mut u8, attribute: c_int, address: u64) =>
        |real| attributes(1, &attribute, &value, address, |address| real(value, attribute, address));
    cuPointerGetAttributes(count: c_uint, names: *const c_int, values: *const *mut u8, address: u64) =>
        |real| attributes(count, names, values, address, |address| real(count, names, values, address));
    cuPointerSetAttribute(value: usize, attribute: c_int, address: u64) => |real| match real(value, attribute, address) {
        // `SYNC_MEMOPS` is on for all memory from the VMM API, but the driver refuses to set it there.
        code if code == CudaError::NOT_SUPPORTED.code() && attribute == SYNC_MEMOPS && find(address).is_some() => 0,
        code => code,
    };
    // Libraries tell the two kinds of memory apart by this, and the handle would keep ours on the GPU.
    cuMemRetainAllocationHandle(out: usize, address: u64) =>
        |real| find(address).map_or_else(|| real(out, address), |_| CudaError::INVALID_VALUE.code());
    cuIpcGetMemHandle(out: usize, address: u64) => |real| explain_ipc(real(out, address), address);
    cuMemGetHandleForAddressRange(out: usize, address: u64, size: usize, kind: c_int, flags: u64) =>
        |real| exported(real(out, address, size, kind, flags), address);

    cuCtxEnablePeerAccess(owner: Handle, flags: c_uint) => |real| set_peer(real(owner, flags), owner, true);
    cuCtxDisablePeerAccess(owner: Handle) => |real| set_peer(real(owner), owner, false);
    cuCtxFromGreenCtx(out: *mut Handle, green: Handle) => |real| made_green(real(out, green), out);
    cuCtxDestroy(context: Handle) => |real| destroy(context, || real(context), |_| true);
    cuCtxDestroy_v2(context: Handle) => |real| destroy(context, || real(context), |_| true);
    cuCtxDetach(context: Handle) => |real| destroy(context, || real(context), |direct| current(direct) != Some(context));
    cuDevicePrimaryCtxRelease(device: c_int) => |real| primary_may_have_ended(real(device));
    cuDevicePrimaryCtxRelease_v2(device: c_int) => |real| primary_may_have_ended(real(device));
    cuDevicePrimaryCtxReset(device: c_int) => |real| primary_may_have_ended(real(device));
    cuDevicePrimaryCtxReset_v2(device: c_int) => |real| primary_may_have_ended(real(device));

    cuGetExportTable(table: *mut usize, id: *const [u8; 16]) => |real| gate_table(table, id, |table| real(table, id));
}

fn find(address: u64) -> Option<Facts> {
    Direct::get()?.index.find(address)
}

fn current(direct: &Direct) -> Option<Handle> {
    made(|context| direct.driver.cuCtxGetCurrent(context)).ok()
}

fn put<T>(out: *mut T, value: T) {
    // SAFETY: an out-parameter of the program's is null or writable.
    _ = (!out.is_null()).then(|| unsafe { out.write_unaligned(value) });
}

/// `None` passes the call to the driver, here and in `free`.
fn allocate(out: *mut u64, size: usize) -> Option<Code> {
    let direct = Direct::get().filter(|_| size >= SMALLEST && !out.is_null() && routes::are_all_closed())?;
    let _ = direct.release(None);
    let allocated = direct.heap.lock().allocate(size);
    put(
        out,
        allocated
            .inspect_err(|error| log!(Debug, "the driver is asked for {size} bytes after {error}"))
            .ok()?,
    );
    Some(0)
}

fn free(address: u64) -> Option<Code> {
    let direct = Direct::get().filter(|direct| direct.index.find(address).is_some())?;
    let freed = direct.heap.lock().remove(address);
    Some(code_of(freed.ok_or(CudaError::INVALID_VALUE).and_then(|freed| direct.release(Some(freed)))))
}

/// Asks the driver about an address, and corrects the answer if the address is ours.
fn about(address: u64, ask: impl FnOnce(u64) -> Code, correct: impl FnOnce(Facts)) -> Code {
    match find(address) {
        Some(facts) if facts.holds(address) => after(ask(address), || correct(facts)),
        Some(_) => ask(NOWHERE),
        None => ask(address),
    }
}

fn attributes(
    count: c_uint,
    names: *const c_int,
    values: *const *mut u8,
    address: u64,
    ask: impl FnOnce(u64) -> Code,
) -> Code {
    // SAFETY: this runs only once the driver has read that many of both.
    let asked = || (0..count as usize).map(|index| unsafe { (*names.add(index), *values.add(index)) });
    let ask = |stand_in| {
        after(ask(stand_in), || {
            // The driver takes an unknown address for a host pointer, and gives it back.
            let host_pointers = asked().filter(|(name, _)| stand_in != address && *name == HOST_POINTER);
            host_pointers.for_each(|(_, value)| put(value.cast(), address));
        })
    };
    // SAFETY: the driver has just written each one.
    about(address, ask, |facts| asked().for_each(|(name, value)| unsafe { facts.correct(name, value) }))
}

fn after(code: Code, on_success: impl FnOnce()) -> Code {
    if code == 0 {
        on_success();
    }
    code
}

fn explain_ipc(code: Code, address: u64) -> Code {
    if let Some(direct) = Direct::get().filter(|_| code != 0 && find(address).is_some()) {
        note(direct.status, Note::IpcRefused);
    }
    code
}

fn exported(code: Code, address: u64) -> Code {
    after(code, || {
        _ = Direct::get()
            .zip(find(address))
            .map(|(direct, facts)| direct.heap.lock().mark_exported(facts.start))
    })
}

fn set_peer(code: Code, owner: Handle, has_access: bool) -> Code {
    let Some((direct, Some(peer))) =
        Direct::get().filter(|_| code == 0).map(|direct| (direct, current(direct)))
    else {
        return code;
    };
    code_of(direct.heap.lock().set_peer(owner, peer, has_access))
}

/// Memory that is allocated in a green context outlives it, so its handle would be no use to the engine.
fn made_green(code: Code, out: *mut Handle) -> Code {
    // SAFETY: the driver has written it.
    after(code, || _ = Direct::get().map(|direct| direct.heap.lock().leave_to_driver(unsafe { *out })))
}

fn destroy(context: Handle, call: impl FnOnce() -> Code, has_ended: impl FnOnce(&Direct) -> bool) -> Code {
    let Some(direct) = Direct::get() else { return call() };
    let detached = direct.heap.lock().detach(context);
    let code = call();
    if code == 0 && has_ended(direct) {
        captures::forget_ended(Some(context));

        direct.heap.lock().free_context(detached)
    } else {
        direct.heap.lock().reattach(detached)
    }
    code
}

fn primary_may_have_ended(code: Code) -> Code {
    after(code, || {
        if let Some(direct) = Direct::get() {
            captures::forget_ended(None);
            direct.heap.lock().free_ended_contexts();
        }
    })
}

fn gate_table(table: *mut usize, id: *const [u8; 16], call: impl FnOnce(*mut usize) -> Code) -> Code {
    // SAFETY: the caller's out-parameter. The driver has read the id if it has found a table.
    unsafe { sys::intercept(table, call, |table| routes::gate_table(&*id, table)) }
}
