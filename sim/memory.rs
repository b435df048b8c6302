//! Allocations, legacy IPC, and questions about pointers. The answers are those of driver 580.

use std::ffi::{c_int, c_uint, c_void};

use super::config::CONFIG;
use super::context_stack::current_device;
use super::ledger::Ledger;
use super::outcome::{Out, Outcome, put};
use super::process::{Kind, Object, Process};
use super::{faults, streams};
use crate::abi::cuda::{CudaError, IpcHandle};

const MANAGED_POOL: usize = 2;

fn create(out: Out<usize>, kind: Kind, length: usize) -> Outcome {
    let device = current_device()?;
    put(out, Process::get().create(kind, length, device)?)
}

fn free(address: usize) -> Outcome {
    let waited = streams::finish_all();
    Process::get().destroy(address).and(waited)
}

fn object_at(address: usize) -> Option<Object> {
    Process::get().holding(address, 1).copied()
}

fn is_mapping(address: usize) -> bool {
    object_at(address).is_some_and(|object| object.kind == Kind::Mapping)
}

/// Writes one attribute. An unknown address has no object.
///
/// # Safety
/// `out` must have room for it.
unsafe fn write_attribute(
    out: *mut u64,
    attribute: c_int,
    address: usize,
    object: Option<Object>,
) -> Outcome {
    let Object { kind, address: start, length, device, id, properties, .. } = object.unwrap_or(Object::NONE);
    // SAFETY: the caller's promise.
    unsafe {
        match attribute {
            1 => *out = if kind == Kind::Device { device as u64 + 1 } else { 0 },
            2 => *out.cast() = if object.is_some() { 2 } else { 0 },
            3 | 4 => *out = if object.is_some() == (attribute == 3) { address as u64 } else { 0 },
            6 | 13 | 15 => *out.cast() = c_int::from(object.is_some()),
            7 | 20 => *out = id,
            9 => *out.cast() = object.map_or(-2, |_| device as c_int),
            10 | 21 => *out.cast() = c_int::from(kind == Kind::Device),
            14 => *out = if kind == Kind::Mapping { properties.handle_kinds as u64 } else { 0 },
            11 | 12 if object.is_none() => {}
            11 => *out = start as u64,
            12 => *out = length as u64,
            _ => return Err(CudaError::INVALID_VALUE),
        }
    }
    Ok(())
}

gated_calls! {
    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let device = current_device()?;
        let gpu = Process::get().gpu_of[device];
        put(free, CONFIG.gpu_bytes - Ledger::open()?.used_by_others(gpu)).and(put(total, CONFIG.gpu_bytes))
    }
    cuMemAlloc_v2(out: Out<usize>, length: usize) { create(out, Kind::Device, length) }
    cuMemAllocHost_v2(out: Out<usize>, length: usize) { create(out, Kind::Pinned, length) }
    cuMemAllocManaged(out: Out<usize>, length: usize, _flags: c_uint) { create(out, Kind::Managed, length) }
    // A pool's handle is its kind of memory.
    cuMemPoolCreate(out: Out<usize>, kind: &c_int) { put(out, *kind as usize) }
    cuMemGetDefaultMemPool(out: Out<usize>, _location: *const c_void, kind: c_int) { put(out, kind as usize) }
    cuMemAllocFromPoolAsync(out: Out<usize>, length: usize, pool: usize, _stream: usize) {
        create(out, if pool == MANAGED_POOL { Kind::Managed } else { Kind::Device }, length)
    }
    cuMemFree_v2(address: usize) { free(address) }
    cuMemFreeHost(address: usize) { Process::get().destroy(address) }
    cuMemFreeAsync(address: usize, _stream: usize) { free(address) }
    cuMemFreeAsync_ptsz(address: usize, stream: usize) {
        // Differs from the function above, or the linker would make the two one.
        std::hint::black_box(stream);
        free(address)
    }
    cuMemHostRegister_v2(address: usize, length: usize, _flags: c_uint) {
        let object = Object { kind: Kind::Registered, address, length, device: current_device()?, bytes: address, ..Object::NONE };
        faults::call("register")?;
        let mut process = Process::get();
        if process.of_kind(Kind::Registered).any(|it| it.address < address + length && address < it.address + it.length) {
            return Err(CudaError::HOST_MEMORY_ALREADY_REGISTERED);
        }
        process.objects.push(object);
        Ok(())
    }
    cuMemHostGetDevicePointer_v2(out: Out<usize>, host: usize, _flags: c_uint) {
        let is_pinned = object_at(host).is_some_and(|object| matches!(object.kind, Kind::Pinned | Kind::Registered));
        if is_pinned { put(out, host) } else { Err(CudaError::INVALID_VALUE) }
    }
    cuMemHostUnregister(host: usize) {
        faults::call("unregister")?;
        let is_it = |object: &mut Object| object.kind == Kind::Registered && object.address == host;
        Process::get().objects.extract_if(.., is_it).next().map(drop).ok_or(CudaError::INVALID_VALUE)
    }

    cuMemGetAddressRange_v2(start: Out<usize>, length: Out<usize>, address: usize) {
        let object = object_at(address).ok_or(CudaError::NOT_FOUND)?;
        let _ = (put(start, object.address), put(length, object.length));
        Ok(())
    }
    cuPointerGetAttribute(out: *mut u64, attribute: c_int, address: usize) {
        let object = object_at(address).filter(|_| attribute != 4).ok_or(CudaError::INVALID_VALUE)?;
        // SAFETY: the caller has room for it.
        unsafe { write_attribute(out, attribute, address, Some(object)) }
    }
    cuPointerGetAttributes(count: c_uint, attributes: *const c_int, outs: *const *mut u64, address: usize) {
        // SAFETY: the caller passes as many as it says, with room for each.
        (0..count as usize).try_for_each(|index| unsafe { write_attribute(*outs.add(index), *attributes.add(index), address, object_at(address)) })
    }
    cuPointerSetAttribute(_value: usize, _attribute: c_int, address: usize) {
        if is_mapping(address) { Err(CudaError::NOT_SUPPORTED) } else { Ok(()) }
    }
    cuMemGetHandleForAddressRange(out: Out<c_int>, address: usize, _length: usize, _kind: c_int, _flags: u64) {
        object_at(address).ok_or(CudaError::INVALID_VALUE).and_then(|_| put(out, -1))
    }

    // The driver's own legacy imports share no bytes with their exporter. They exist to make a checkpoint fail as the real one does.
    cuIpcGetMemHandle(out: Out<IpcHandle>, address: usize) {
        if is_mapping(address) { Err(CudaError::INVALID_VALUE) } else { put(out, IpcHandle::from_words([address as u64; 8])) }
    }
    cuIpcOpenMemHandle_v2(out: Out<usize>, handle: IpcHandle, _flags: c_uint) {
        if Process::get().restores > 0 && CONFIG.driver_version < 610 {
            return Err(CudaError::NOT_PERMITTED);
        }
        if handle.words() != [handle.words()[0]; 8] { Err(CudaError::INVALID_VALUE) } else { create(out, Kind::IpcImport, 4096) }
    }
    cuIpcCloseMemHandle(address: usize) { current_device().and_then(|_| Process::get().destroy(address)) }
    cuImportExternalMemory(out: Out<usize>, _description: *const c_void) { create(out, Kind::GraphicsImport, 4096) }
    cuDestroyExternalMemory(memory: usize) { Process::get().destroy(memory) }
    cuGraphicsGLRegisterBuffer(out: Out<usize>, _buffer: c_uint, _flags: c_uint) { create(out, Kind::GraphicsImport, 4096) }
    cuGraphicsUnregisterResource(resource: usize) { current_device().and_then(|_| Process::get().destroy(resource)) }
}
