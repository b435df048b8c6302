//! The VMM API. The driver is called without the heap's lock, since it may wait for the GPU, and the GPU for another
//! thread's allocation.

use std::ffi::c_int;
use std::os::fd::IntoRawFd;

use super::outcomes::answer;
use super::pointers;
use crate::abi::cuda::{Access, Code, CudaError, MemoryProperties, check, code_of};
use crate::shim::direct::driver::made;
use crate::shim::direct::heap::{Allocation, Heap};
use crate::shim::direct::{Direct, sharing};
use crate::shim::intercept::gate::routes;

/// `CUdevice_attribute`.
const HAS_FABRIC_HANDLES: c_int = 128;
const HAS_MULTICAST: c_int = 132;

fn ours(handle: u64) -> Option<(&'static Direct, u64)> {
    Direct::get().zip(Heap::serial_of(handle))
}

pub fn with_memory(handle: u64, call: impl FnOnce(u64) -> Code) -> Code {
    let memory = ours(handle).map_or(Ok(handle), |(direct, serial)| direct.heap.lock().memory_of(serial));
    memory.map_or_else(CudaError::code, call)
}

/// Neither could be made again after a restore. Libraries ask first, and have other ways.
pub fn hide_multicast(code: Code, value: *mut c_int, name: c_int) -> Code {
    if let (0, HAS_MULTICAST | HAS_FABRIC_HANDLES, Some(direct)) = (code, name, Direct::get()) {
        // SAFETY: the driver has just written it.
        let was_offered = unsafe { value.replace(0) } != 0;
        if was_offered && name == HAS_MULTICAST {
            direct.tables.sharing.multicast_was_hidden();
        }
    }
    code
}

pub fn create(
    out: *mut u64,
    length: usize,
    properties: *const MemoryProperties,
    call: impl Fn(*mut u64) -> Code,
) -> Code {
    // SAFETY: the program's argument is null or readable.
    let properties =
        unsafe { properties.as_ref() }.copied().filter(|_| !out.is_null() && routes::are_all_closed());
    let Some((direct, properties)) = Direct::get().zip(properties) else { return call(out) };
    // Some libraries try without asking. This is the driver's answer on a host that has no fabric.
    if properties.handle_kinds & MemoryProperties::FABRIC != 0 {
        return CudaError::NOT_PERMITTED.code();
    }
    if !direct.heap.lock().takes(length, &properties) {
        return call(out);
    }
    let memory = direct.making_room(
        Some(if properties.location.is_host() { -1 } else { properties.location.device }),
        length,
        || made(|memory| check(call(memory))),
    );
    answer(out, || memory.map(|memory| direct.heap.lock().adopt(Allocation::new(memory, length, properties))))
}

pub fn release(handle: u64) -> Option<Code> {
    ours(handle).map(|(direct, serial)| code_of(direct.heap.lock().release(serial)))
}

pub fn retain(out: *mut u64, address: u64) -> Option<Code> {
    // Libraries tell `cuMemAlloc`'s memory from the VMM API's by this.
    if pointers::find(address).is_some() {
        return Some(CudaError::INVALID_VALUE.code());
    }
    let handle = Direct::get().filter(|_| !out.is_null())?.heap.lock().retain_at(address)?;
    Some(answer(out, || Ok(handle)))
}

pub fn map(address: u64, length: usize, offset: usize, handle: u64, call: impl FnOnce(u64) -> Code) -> Code {
    match (with_memory(handle, call), ours(handle)) {
        (0, Some((direct, serial))) => {
            code_of(direct.heap.lock().record_mapping(serial, address, length, offset))
        }
        (code, _) => code,
    }
}

pub fn unmap(address: u64, length: usize, call: impl FnOnce() -> Code) -> Code {
    let Some(direct) = Direct::get() else { return call() };
    let unmapping = direct.heap.lock().begin_unmap(address..address.saturating_add(length as u64));
    let answer = (!unmapping.has_lost_memory()).then(|| check(call()));
    code_of(direct.heap.lock().finish_unmap(unmapping, answer))
}

pub fn granted(code: Code, address: u64, length: usize, rights: *const Access, count: usize) -> Code {
    if let Some(direct) = Direct::get().filter(|_| code == 0 && count > 0) {
        // SAFETY: the driver has just read that many.
        let rights = unsafe { std::slice::from_raw_parts(rights, count) };
        direct.heap.lock().record_rights(address..address + length as u64, rights);
    }
    code
}

pub fn export(out: *mut c_int, handle: u64, kind: c_int, flags: u64) -> Option<Code> {
    let (direct, serial) = ours(handle)?;
    Some(answer(out, || match (kind, flags) {
        (MemoryProperties::DESCRIPTOR, 0) => {
            direct.heap.lock().export_descriptor(serial).map(IntoRawFd::into_raw_fd)
        }
        _ => Err(CudaError::INVALID_VALUE),
    }))
}

pub fn import(out: *mut u64, shared: usize, kind: c_int) -> Option<Code> {
    let (direct, ticket) = (Direct::get()?, sharing::ticket_in(shared, kind)?);
    Some(answer(out, || {
        let sharing = &direct.tables.sharing;
        if ticket.exporter == sharing.id {
            return direct.heap.lock().retain(ticket.serial);
        }
        let _ = direct.heap.lock().serve_current_context();
        let imported = Allocation::import(direct.driver, sharing.claim_memory(ticket)?)?;
        Ok(direct.heap.lock().adopt(imported))
    }))
}
