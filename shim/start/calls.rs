//! The CUDA calls that are watched, and what the shim learns from each.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicUsize;

use super::lifecycle;
use crate::abi::cuda::{Code, CudaError, IpcHandle, MemoryProperties};
use crate::abi::page::{Hazard, Note};
use crate::shim::direct::Direct;
use crate::shim::direct::sharing::{IpcTicket, ticket_in};
use crate::shim::intercept::gpus;
use crate::shim::intercept::watch::contexts;
use crate::shim::intercept::watch::entry::{Entries, Entry};
use crate::shim::intercept::watch::hazards::{self, Space};
use crate::shim::sys;
use crate::shim::sys::log::note;
use crate::shim::sys::process::Process;

/// For each `name(arguments) => |call| body`, defines the export and the wrapper. Both run `body`, in which
/// `call()` makes the real call. A second name gets the real function, to call with other arguments.
macro_rules! watch {
    ($($name:ident($($argument:ident: $type:ty),*) => |$call:ident $(, $real:ident)?| $body:expr;)+) => {
        $(mod $name {
            use super::*;

            pub static ENTRY: Entry = Entry {
                symbol: concat!(stringify!($name), "\0"),
                wrapper: || wrapper as *const () as usize,
                export: || $name as *const () as usize,
                driver: AtomicUsize::new(0),
                next: AtomicUsize::new(0),
            };

            unsafe fn around(real: Option<usize>, $($argument: $type),*) -> Code {
                let Some(real) = real else { return CudaError::STUB_LIBRARY.code() };
                // SAFETY: `real` is this very symbol, and these are its caller's arguments.
                let _real = |$($argument: $type),*| unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(real)($($argument),*)
                };
                let $call = || _real($($argument),*);
                $(let $real = _real;)?
                $body
            }

            unsafe extern "C" fn wrapper($($argument: $type),*) -> Code {
                // SAFETY: the caller keeps the contract of the real function.
                unsafe { around(ENTRY.driver(), $($argument),*) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> Code {
                // SAFETY: as above.
                unsafe { around(ENTRY.next(), $($argument),*) }
            }
        })+

        pub static WATCHED: Entries = Entries { all: &[$(&$name::ENTRY),+], must_be_seen: MUST_BE_SEEN };
    };
}

/// Calls for which `status` reports a variant that is not listed below.
const MUST_BE_SEEN: &[&[u8]] = &[
    b"cuInit",
    b"cuGetProcAddress",
    b"cuIpcOpenMemHandle",
    b"cuMemImportFromShareableHandle",
    b"cuMemPoolImportPointer",
    b"cuMemAllocManaged",
    b"cuMulticastCreate",
    b"cuMemCreate",
    b"cuMemMap",
    b"cuMemAllocFromPoolAsync",
    b"cuImportExternalMemory",
    b"cuGraphicsGLRegisterBuffer",
    b"cuGraphicsGLRegisterImage",
];

watch! {
    cuInit(flags: c_uint) => |call| after(call(), lifecycle::cuda_started);
    nvmlInit_v2() => |call| after(call(), lifecycle::nvml_started);
    nvmlInitWithFlags(flags: c_uint) => |call| after(call(), lifecycle::nvml_started);
    cuGetProcAddress(name: *const c_char, function: *mut usize, version: c_int, flags: u64) =>
        |_call, real| resolved(name, function, |function| real(name, function, version, flags));
    cuGetProcAddress_v2(name: *const c_char, function: *mut usize, version: c_int, flags: u64, found: *mut c_int) =>
        |_call, real| resolved(name, function, |function| real(name, function, version, flags, found));

    cuDevicePrimaryCtxRetain(context: *mut u64, device: c_int) =>
        |call| after(on_gpu(device, call), || contexts::set_primary(device, written(context)));
    cuCtxCreate_v2(context: *mut c_void, flags: c_uint, device: c_int) => |call| on_gpu(device, call);
    cuCtxCreate_v3(context: *mut c_void, affinities: *mut c_void, count: c_int, flags: c_uint, device: c_int) =>
        |call| on_gpu(device, call);
    cuCtxCreate_v4(context: *mut c_void, parameters: *mut c_void, flags: c_uint, device: c_int) =>
        |call| on_gpu(device, call);
    cuCtxDestroy(context: u64) => |call| hazards::ending(context, call);
    cuCtxDestroy_v2(context: u64) => |call| hazards::ending(context, call);
    cuDevicePrimaryCtxReset(device: c_int) => |call| hazards::ending(contexts::primary(device), call);
    cuDevicePrimaryCtxReset_v2(device: c_int) => |call| hazards::ending(contexts::primary(device), call);
    cuDevicePrimaryCtxRelease(device: c_int) => |call| after(call(), || hazards::primary_released(device));
    cuDevicePrimaryCtxRelease_v2(device: c_int) => |call| after(call(), || hazards::primary_released(device));

    cuIpcOpenMemHandle(out: *mut u64, handle: IpcHandle, flags: c_uint) =>
        |call| imports(IpcTicket::read(&handle).is_some(), call, || makes(Hazard::IpcImport, Space::Pointer, out, call));
    cuIpcOpenMemHandle_v2(out: *mut u64, handle: IpcHandle, flags: c_uint) =>
        |call| imports(IpcTicket::read(&handle).is_some(), call, || makes(Hazard::IpcImport, Space::Pointer, out, call));
    cuMemAllocManaged(out: *mut u64, size: usize, flags: c_uint) =>
        |call| makes(Hazard::Managed, Space::Pointer, out, call);
    cuMemPoolImportPointer(out: *mut u64, pool: *mut c_void, share: *mut c_void) =>
        |call| makes(Hazard::VmmImport, Space::Pointer, out, call);
    cuMemImportFromShareableHandle(out: *mut u64, shared: usize, kind: c_int) =>
        |call| imports(ticket_in(shared, kind).is_some(), call, || makes(Hazard::VmmImport, Space::Handle, out, call));
    cuMulticastCreate(out: *mut u64, properties: *const c_void) =>
        |call| makes(Hazard::Multicast, Space::Handle, out, call);
    cuMemCreate(out: *mut u64, length: usize, properties: *const MemoryProperties, flags: u64) =>
        |call| creates(out, properties, call);
    cuMemMap(address: u64, size: usize, offset: usize, handle: u64, flags: u64) =>
        |call| hazards::mapping(handle, address, call);

    cuMemPoolCreate(out: *mut u64, properties: *const c_int) =>
        |call| after(call(), || hazards::found_pool(written(out), written(properties)));
    cuMemGetDefaultMemPool(out: *mut u64, location: *mut c_void, kind: c_int) =>
        |call| after(call(), || hazards::found_pool(written(out), kind));
    cuMemGetMemPool(out: *mut u64, location: *mut c_void, kind: c_int) =>
        |call| after(call(), || hazards::found_pool(written(out), kind));
    cuMemAllocFromPoolAsync(out: *mut u64, size: usize, pool: u64, stream: *mut c_void) =>
        |call| hazards::from_pool(pool, call, || written(out));
    cuMemAllocFromPoolAsync_ptsz(out: *mut u64, size: usize, pool: u64, stream: *mut c_void) =>
        |call| hazards::from_pool(pool, call, || written(out));

    cuImportExternalMemory(out: *mut u64, description: *const c_void) => |call| imports_graphics(out, call);
    cuImportExternalSemaphore(out: *mut u64, description: *const c_void) => |call| imports_graphics(out, call);
    cuExternalMemoryGetMappedBuffer(out: *mut u64, memory: u64, description: *const c_void) =>
        |call| makes(Hazard::GraphicsImport, Space::Pointer, out, call);
    cuExternalMemoryGetMappedMipmappedArray(out: *mut u64, memory: u64, description: *const c_void) =>
        |call| imports_graphics(out, call);
    cuGraphicsGLRegisterBuffer(out: *mut u64, buffer: c_uint, flags: c_uint) => |call| imports_graphics(out, call);
    cuGraphicsGLRegisterImage(out: *mut u64, image: c_uint, target: c_uint, flags: c_uint) =>
        |call| imports_graphics(out, call);
    cuGraphicsEGLRegisterImage(out: *mut u64, image: *mut c_void, flags: c_uint) => |call| imports_graphics(out, call);
    cuDestroyExternalMemory(memory: u64) => |call| drops_graphics(memory, call);
    cuDestroyExternalSemaphore(semaphore: u64) => |call| drops_graphics(semaphore, call);
    cuMipmappedArrayDestroy(array: u64) => |call| drops_graphics(array, call);
    cuGraphicsUnregisterResource(resource: u64) => |call| drops_graphics(resource, call);

    cuIpcCloseMemHandle(pointer: u64) => |call| frees(pointer, call);
    cuMemFree_v2(pointer: u64) => |call| frees(pointer, call);
    cuMemFreeAsync(pointer: u64, stream: *mut c_void) => |call| frees(pointer, call);
    cuMemFreeAsync_ptsz(pointer: u64, stream: *mut c_void) => |call| frees(pointer, call);
    cuMemRelease(handle: u64) => |call| hazards::releasing(Space::Handle, handle..=handle, call);
    cuMemUnmap(address: u64, size: usize) =>
        |call| hazards::releasing(Space::Mapping, address..=address.wrapping_add(size as u64).wrapping_sub(1), call);
}

/// Reads an argument of a call that succeeded. The driver must just have read or written through `pointer`.
fn written<T: Copy>(pointer: *const T) -> T {
    // SAFETY: as above.
    unsafe { *pointer }
}

fn makes(hazard: Hazard, space: Space, out: *mut u64, call: impl FnOnce() -> Code) -> Code {
    // The VMM API's memory, and a pool's, belongs to no context.
    let has_context = !matches!(hazard, Hazard::VmmImport | Hazard::Multicast | Hazard::HostVmm);
    hazards::creating(hazard, space, has_context, call, || written(out))
}

/// Host memory is a hazard, unless the direct engine takes it.
fn creates(out: *mut u64, properties: *const MemoryProperties, call: impl FnOnce() -> Code) -> Code {
    // SAFETY: the program's argument is null or readable.
    if !unsafe { properties.as_ref() }.is_some_and(|properties| properties.location.is_host()) {
        return call();
    }
    after(makes(Hazard::HostVmm, Space::Handle, out, call), || {
        let handle = written(out);
        Direct::owns(handle).then(|| hazards::releasing(Space::Handle, handle..=handle, || 0));
    })
}

/// The direct engine redeems a ticket and can bring that memory back. Any other import is a hazard.
fn imports(is_ticket: bool, call: impl FnOnce() -> Code, as_hazard: impl FnOnce() -> Code) -> Code {
    match (is_ticket, Direct::get()) {
        (false, _) => as_hazard(),
        (true, Some(_)) => call(),
        (true, None) => {
            Process::get().inspect(|process| note(process.status, Note::HandleNeedsDirect));
            CudaError::INVALID_VALUE.code()
        }
    }
}

fn imports_graphics(out: *mut u64, call: impl FnOnce() -> Code) -> Code {
    makes(Hazard::GraphicsImport, Space::Graphics, out, call)
}

fn drops_graphics(object: u64, call: impl FnOnce() -> Code) -> Code {
    hazards::releasing(Space::Graphics, object..=object, call)
}

fn frees(pointer: u64, call: impl FnOnce() -> Code) -> Code {
    hazards::releasing(Space::Pointer, pointer..=pointer, call)
}

fn after(code: Code, on_success: impl FnOnce()) -> Code {
    if code == 0 {
        sys::catch_panic(on_success);
    }
    code
}

fn resolved(name: *const c_char, function: *mut usize, call: impl FnOnce(*mut usize) -> Code) -> Code {
    // SAFETY: the caller's out-parameter. The driver has read the name if it has found a function.
    unsafe { sys::intercept(function, call, |found| WATCHED.substitute(CStr::from_ptr(name), found)) }
}

fn on_gpu(device: c_int, call: impl FnOnce() -> Code) -> Code {
    sys::catch_panic(|| gpus::context_wanted(device));
    call()
}
