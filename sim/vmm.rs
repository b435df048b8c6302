//! The VMM API. A handle is the address of its bytes, and a mapping only points there. Exporting moves the bytes into a
//! memfd, so that processes really share them.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use super::config::{CONFIG, ordinal};
use super::kernel_module::{map_anonymous, map_shared, memfd};
use super::outcome::{Out, Outcome, put};
use super::process::{Kind, Object, Process};
use super::{faults, work};
use crate::abi::cuda::{Access, CudaError, MemoryProperties};

const GRANULE: usize = 2 << 20;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
/// They follow the bytes in the memfd.
const PROPERTIES: usize = size_of::<MemoryProperties>();

fn failed(_: std::io::Error) -> CudaError {
    CudaError::OPERATING_SYSTEM
}

fn memory(process: &mut Process, handle: usize) -> Outcome<&mut Object> {
    let is_it = |object: &&mut Object| object.address == handle && object.kind.has_handle();
    process.objects.iter_mut().find(is_it).ok_or(CudaError::INVALID_VALUE)
}

fn create(length: usize, properties: &MemoryProperties) -> Outcome<usize> {
    if length == 0 || !length.is_multiple_of(GRANULE) {
        return Err(CudaError::INVALID_VALUE);
    } else if properties.handle_kinds & MemoryProperties::FABRIC != 0 && !CONFIG.nvswitch {
        return Err(CudaError::NOT_PERMITTED);
    }
    let is_host = properties.location.is_host();
    let (kind, device) = if is_host {
        (Kind::HostPhysical, 0)
    } else {
        (Kind::Physical, ordinal(properties.location.device)?)
    };
    let mut process = Process::get();
    let handle = process.create(kind, length, device)?;
    // SAFETY: the range was just mapped. New memory need not be zeros, so none may be taken for granted.
    (handle..handle + length).step_by(GRANULE).for_each(|block| unsafe { *(block as *mut u8) = 0xDD });
    let object = memory(&mut process, handle)?;
    object.properties = *properties;
    if is_host { share(object).map(|_| handle) } else { Ok(handle) }
}

/// Returns the memfd that holds its bytes from now on. No work may be running.
fn share(object: &mut Object) -> Outcome<BorrowedFd<'_>> {
    if object.descriptor.is_none() {
        let file = memfd(c"simulated-gpu-memory")?;
        // SAFETY: the bytes are mapped, and the properties are plain numbers.
        let (bytes, properties) = unsafe {
            let properties = std::mem::transmute::<MemoryProperties, [u8; PROPERTIES]>(object.properties);
            (std::slice::from_raw_parts(object.address as *const u8, object.length), properties)
        };
        file.write_all_at(bytes, 0)
            .and(file.write_all_at(&properties, object.length as u64))
            .map_err(failed)?;
        map_shared(object.address, object.length, READ_WRITE, file.as_raw_fd())?;
        object.descriptor = Some(file.into_raw_fd());
    }
    // SAFETY: it stays open for as long as the object.
    Ok(unsafe { BorrowedFd::borrow_raw(object.descriptor.ok_or(CudaError::UNKNOWN)?) })
}

fn export(handle: usize, kind: c_int) -> Outcome<c_int> {
    let _no_work = work::none_runs();
    let mut process = Process::get();
    let object = memory(&mut process, handle)?;
    if kind != MemoryProperties::DESCRIPTOR || !object.properties.can_be_exported() {
        return Err(CudaError::INVALID_VALUE);
    }
    share(object)?.try_clone_to_owned().map(IntoRawFd::into_raw_fd).map_err(failed)
}

fn import(descriptor: c_int) -> Outcome<usize> {
    // SAFETY: the caller lends it.
    let file =
        File::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().map_err(failed)?);
    let length = (file.metadata().map_err(failed)?.len() as usize).checked_sub(PROPERTIES);
    let length = length.filter(|length| length.is_multiple_of(GRANULE)).ok_or(CudaError::INVALID_VALUE)?;
    let mut properties = [0; PROPERTIES];
    file.read_exact_at(&mut properties, length as u64).map_err(failed)?;
    let mut process = Process::get();
    let handle = process.create(Kind::VmmImport, length, 0)?;
    map_shared(handle, length, READ_WRITE, file.as_raw_fd())?;
    let object = memory(&mut process, handle)?;
    // SAFETY: any bytes will do for its plain numbers.
    object.properties = unsafe { std::mem::transmute::<[u8; PROPERTIES], MemoryProperties>(properties) };
    (object.device, object.descriptor) =
        (object.properties.location.device as usize, Some(file.into_raw_fd()));
    Ok(handle)
}

fn map(address: usize, length: usize, offset: usize, handle: usize) -> Outcome {
    let mut process = Process::get();
    let is_free = process.holding(address, 1).is_none();
    let source = memory(&mut process, handle)?;
    if !is_free || offset != 0 || length > source.length || !length.is_multiple_of(GRANULE) {
        return Err(CudaError::INVALID_VALUE);
    }
    if let Some(descriptor) = source.descriptor.filter(|_| source.properties.location.is_host()) {
        map_shared(address, length, libc::PROT_NONE, descriptor)?;
    }
    source.users += 1;
    let mapping = Object { kind: Kind::Mapping, address, length, bytes: handle, descriptor: None, ..*source };
    process.objects.push(mapping);
    Ok(())
}

/// The mappings that make up exactly this range.
fn whole_mappings(process: &Process, address: usize, length: usize) -> Outcome<Vec<Object>> {
    let is_inside = |it: &&Object| address <= it.address && it.address + it.length <= address + length;
    let found: Vec<_> = process.of_kind(Kind::Mapping).filter(is_inside).copied().collect();
    let is_whole = length > 0 && found.iter().map(|mapping| mapping.length).sum::<usize>() == length;
    if is_whole { Ok(found) } else { Err(CudaError::INVALID_VALUE) }
}

/// It does not wait for the GPU.
fn unmap(address: usize, length: usize) -> Outcome {
    let mut process = Process::get();
    let mappings = whole_mappings(&process, address, length)?;
    process
        .objects
        .retain(|it| it.kind != Kind::Mapping || !(address..address + length).contains(&it.address));
    map_anonymous(address, length, libc::PROT_NONE, libc::MAP_FIXED | libc::MAP_NORESERVE)?;
    mappings.into_iter().try_for_each(|mapping| release(&mut process, mapping.bytes))
}

fn release(process: &mut Process, handle: usize) -> Outcome {
    let object = memory(process, handle)?;
    object.users -= 1;
    if object.users == 0 { process.destroy(handle) } else { Ok(()) }
}

fn set_access(address: usize, length: usize, grants: &[Access]) -> Outcome {
    let mut process = Process::get();
    whole_mappings(&process, address, length)?;
    let is_inside =
        |it: &&mut Object| it.kind == Kind::Mapping && (address..address + length).contains(&it.address);
    for mapping in process.objects.iter_mut().filter(is_inside) {
        for Access { location, rights } in grants {
            if !location.is_host() {
                mapping.rights[ordinal(location.device)?] = *rights as u8;
            } else if mapping.properties.location.is_host() {
                // SAFETY: `map` mapped the range. The driver's flags for reading and writing are the kernel's.
                unsafe { libc::mprotect(mapping.address as _, mapping.length, *rights) };
            } else {
                return Err(CudaError::INVALID_VALUE);
            }
        }
    }
    Ok(())
}

gated_calls! {
    cuMemGetAllocationGranularity(out: Out<usize>, _properties: &MemoryProperties, _option: c_int) { put(out, GRANULE) }
    cuMemAddressReserve(out: Out<usize>, length: usize, _alignment: usize, address: usize, _flags: u64) {
        faults::call("reserve")?;
        let at = |address, length, flags| map_anonymous(address, length, libc::PROT_NONE, flags | libc::MAP_NORESERVE);
        if let Some(wished) = (address != 0).then(|| at(address, length, libc::MAP_FIXED_NOREPLACE).ok()).flatten() {
            return put(out, wished);
        }
        let padded = at(0, length.saturating_add(GRANULE), 0)?;
        let start = padded.next_multiple_of(GRANULE);
        // SAFETY: both ends were just mapped.
        unsafe {
            libc::munmap(padded as _, start - padded);
            libc::munmap((start + length) as _, padded + GRANULE - start);
        }
        put(out, start)
    }
    cuMemAddressFree(address: usize, length: usize) {
        let is_in_use = Process::get().of_kind(Kind::Mapping).any(|it| (address..address + length).contains(&it.address));
        // SAFETY: the caller reserved this range, and has nothing mapped there.
        if !is_in_use && unsafe { libc::munmap(address as _, length) } == 0 { Ok(()) } else { Err(CudaError::INVALID_VALUE) }
    }
    cuMemCreate(out: Out<usize>, length: usize, properties: &MemoryProperties, _flags: u64) {
        faults::call("create").and_then(|()| put(out, create(length, properties)?))
    }
    cuMemMap(address: usize, length: usize, offset: usize, handle: usize, _flags: u64) {
        faults::call("map").and_then(|()| map(address, length, offset, handle))
    }
    cuMemSetAccess(address: usize, length: usize, rights: *const Access, count: usize) {
        // SAFETY: the caller passes as many as it says.
        faults::call("access").and_then(|()| set_access(address, length, unsafe { std::slice::from_raw_parts(rights, count) }))
    }
    cuMemGetAccess(out: Out<u64>, location: &[c_int; 2], address: usize) {
        let mapping = *Process::get().holding(address, 1).ok_or(CudaError::INVALID_VALUE)?;
        put(out, mapping.rights[ordinal(location[1])?].into())
    }
    cuMemUnmap(address: usize, length: usize) { faults::call("unmap").and_then(|()| unmap(address, length)) }
    cuMemRelease(handle: usize) {
        faults::call("release")?;
        // A second release is a bug that the real driver may not catch.
        let released = release(&mut Process::get(), handle);
        released.inspect_err(|_| faults::record("bad-release"))
    }
    cuMemRetainAllocationHandle(out: Out<usize>, address: usize) {
        let mut process = Process::get();
        let mapping = process.holding(address, 1).filter(|object| object.kind == Kind::Mapping);
        let handle = mapping.ok_or(CudaError::INVALID_VALUE)?.bytes;
        memory(&mut process, handle)?.users += 1;
        put(out, handle)
    }
    cuMemGetAllocationPropertiesFromHandle(out: Out<MemoryProperties>, handle: usize) {
        put(out, memory(&mut Process::get(), handle)?.properties)
    }
    cuMemExportToShareableHandle(out: Out<c_int>, handle: usize, kind: c_int, _flags: u64) {
        faults::call("export").and_then(|()| put(out, export(handle, kind)?))
    }
    cuMemImportFromShareableHandle(out: Out<usize>, descriptor: usize, _kind: c_int) {
        faults::call("import").and_then(|()| put(out, import(descriptor as c_int)?))
    }
    cuMulticastCreate(out: Out<usize>, _properties: *const c_void) {
        let mut process = Process::get();
        if process.restores > 0 { Err(CudaError::NOT_PERMITTED) } else { put(out, process.create(Kind::Multicast, 4096, 0)?) }
    }
}
