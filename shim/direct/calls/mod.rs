//! The program's calls that must know of the engine's allocations. Each runs inside the gate.

#![allow(non_snake_case, reason = "the names are the driver's")]

mod contexts;
mod copies;
mod ipc;
mod outcomes;
mod pointers;
mod vmm;

use std::ffi::{CStr, c_int, c_uint};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use self::copies::{LEGACY, PER_THREAD, between_contexts};
use self::ipc::{in_graph, real_event, with_flags};
use self::vmm::with_memory;
use super::driver::Handle;
use crate::abi::cuda::{Access, Code, CudaError, IpcHandle, MemoryProperties};
use crate::shim::intercept::gate::routes;
use crate::shim::sys;

/// For each `name: (arguments) => |real| body`, defines a wrapper in which `real(..)` is the driver's function. Several
/// names, joined by `|`, get the same one.
macro_rules! wrap {
    ($($($name:ident)|+: $arguments:tt => |$real:ident| $body:expr;)+) => {
        $($(wrap!(@one $name $arguments, $real, $body);)+)+

        /// What the gate should call for the driver's function `original`.
        pub fn wrap(name: &CStr, original: usize) -> usize {
            match name.to_str() {
                $($(Ok(stringify!($name)) => {
                    $name::ORIGINAL.store(original, Relaxed);
                    $name::wrapper as *const () as usize
                })+)+
                _ => original,
            }
        }

        /// True if some version of the unversioned `name` is wrapped.
        pub fn must_see(name: &CStr) -> bool {
            [$($(stringify!($name)),+),+].iter().any(|wrapped| wrapped.split('_').next() == name.to_str().ok())
        }
    };
    (@one $name:ident($($argument:ident: $type:ty),*), $real:ident, $body:expr) => {
        mod $name {
            use super::*;

            pub static ORIGINAL: AtomicUsize = AtomicUsize::new(0);

            pub unsafe extern "C" fn wrapper($($argument: $type),*) -> Code {
                // SAFETY: this is that very symbol. It gets its caller's pointers, and checks every other value.
                let $real = |$($argument: $type),*| unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(ORIGINAL.load(Relaxed))($($argument),*)
                };
                sys::catch_panic(|| $body).unwrap_or(CudaError::UNKNOWN.code())
            }
        }
    };
}

wrap! {
    cuMemAlloc_v2: (out: *mut u64, size: usize) => |real| pointers::allocate(out, size).unwrap_or_else(|| real(out, size));
    cuMemFree_v2: (address: u64) => |real| pointers::free(address).unwrap_or_else(|| real(address));
    cuMemFreeAsync | cuMemFreeAsync_ptsz: (address: u64, stream: Handle) =>
        |real| pointers::free(address).unwrap_or_else(|| real(address, stream));
    cuMemGetAddressRange_v2: (start: *mut u64, size: *mut usize, address: u64) =>
        |real| pointers::range(start, size, address, |address| real(start, size, address));
    cuPointerGetAttribute: (value: *mut u8, name: c_int, address: u64) =>
        |real| pointers::attributes(1, &name, &value, address, |address| real(value, name, address));
    cuPointerGetAttributes: (count: c_uint, names: *const c_int, values: *const *mut u8, address: u64) =>
        |real| pointers::attributes(count, names, values, address, |address| real(count, names, values, address));
    cuPointerSetAttribute: (value: usize, name: c_int, address: u64) =>
        |real| pointers::set_attribute(real(value, name, address), name, address);
    cuMemGetHandleForAddressRange: (out: usize, address: u64, size: usize, kind: c_int, flags: u64) =>
        |real| pointers::gave_to_rdma(real(out, address, size, kind, flags), address, size);
    cuMemcpy | cuMemcpyDtoD_v2: (to: u64, from: u64, length: usize) =>
        |real| between_contexts(to, from, length, 0, LEGACY).unwrap_or_else(|| real(to, from, length));
    cuMemcpy_ptds | cuMemcpyDtoD_v2_ptds: (to: u64, from: u64, length: usize) =>
        |real| between_contexts(to, from, length, 0, PER_THREAD).unwrap_or_else(|| real(to, from, length));
    cuMemcpyAsync | cuMemcpyDtoDAsync_v2: (to: u64, from: u64, length: usize, stream: Handle) =>
        |real| between_contexts(to, from, length, stream, LEGACY).unwrap_or_else(|| real(to, from, length, stream));
    cuMemcpyAsync_ptsz | cuMemcpyDtoDAsync_v2_ptsz: (to: u64, from: u64, length: usize, stream: Handle) =>
        |real| between_contexts(to, from, length, stream, PER_THREAD).unwrap_or_else(|| real(to, from, length, stream));

    cuMemCreate: (out: *mut u64, length: usize, properties: *const MemoryProperties, flags: u64) =>
        |real| vmm::create(out, length, properties, |out| real(out, length, properties, flags));
    cuMemRelease: (handle: u64) => |real| vmm::release(handle).unwrap_or_else(|| real(handle));
    cuMemRetainAllocationHandle: (out: *mut u64, address: u64) =>
        |real| vmm::retain(out, address).unwrap_or_else(|| real(out, address));
    cuMemMap: (address: u64, length: usize, offset: usize, handle: u64, flags: u64) =>
        |real| vmm::map(address, length, offset, handle, |memory| real(address, length, offset, memory, flags));
    cuMemUnmap: (address: u64, length: usize) => |real| vmm::unmap(address, length, || real(address, length));
    cuMemSetAccess: (address: u64, length: usize, rights: *const Access, count: usize) =>
        |real| vmm::granted(real(address, length, rights, count), address, length, rights, count);
    cuMemExportToShareableHandle: (out: *mut c_int, handle: u64, kind: c_int, flags: u64) =>
        |real| vmm::export(out, handle, kind, flags).unwrap_or_else(|| real(out, handle, kind, flags));
    cuMemImportFromShareableHandle: (out: *mut u64, shared: usize, kind: c_int) =>
        |real| vmm::import(out, shared, kind).unwrap_or_else(|| real(out, shared, kind));
    cuMemGetAllocationPropertiesFromHandle: (out: usize, handle: u64) => |real| with_memory(handle, |memory| real(out, memory));
    cuMulticastBindMem: (group: u64, at: usize, handle: u64, offset: usize, length: usize, flags: u64) =>
        |real| with_memory(handle, |memory| real(group, at, memory, offset, length, flags));
    cuMulticastBindMem_v2: (group: u64, device: c_int, at: usize, handle: u64, offset: usize, length: usize, flags: u64) =>
        |real| with_memory(handle, |memory| real(group, device, at, memory, offset, length, flags));
    cuLogicalEndpointBindMem: (endpoint: u32, device: c_int, at: u64, handle: u64, offset: u64, length: u64, flags: u64) =>
        |real| with_memory(handle, |memory| real(endpoint, device, at, memory, offset, length, flags));
    cuDeviceGetAttribute: (value: *mut c_int, name: c_int, device: c_int) =>
        |real| vmm::hide_multicast(real(value, name, device), value, name);

    cuIpcGetMemHandle: (out: *mut IpcHandle, address: u64) => |real| ipc::export(out, address).unwrap_or_else(|| real(out, address));
    cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2: (out: *mut u64, handle: IpcHandle, flags: c_uint) =>
        |real| ipc::open(out, &handle).unwrap_or_else(|| real(out, handle, flags));
    cuIpcCloseMemHandle: (address: u64) => |real| ipc::close(address).unwrap_or_else(|| real(address));
    cuIpcGetEventHandle: (out: *mut IpcHandle, event: Handle) => |real| ipc::export_event(real(out, event), out, event);
    cuIpcOpenEventHandle: (out: *mut Handle, handle: IpcHandle) =>
        |real| ipc::open_event(out, &handle).unwrap_or_else(|| real(out, handle));
    cuEventDestroy | cuEventDestroy_v2: (event: Handle) => |real| ipc::destroy_event(event, || real(event));
    cuEventQuery | cuEventSynchronize: (event: Handle) => |real| real(real_event(event));
    cuEventRecord | cuEventRecord_ptsz: (event: Handle, stream: Handle) => |real| real(real_event(event), stream);
    cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz: (event: Handle, stream: Handle, flags: c_uint) =>
        |real| with_flags(event, flags, |event| real(event, stream, flags));
    cuStreamWaitEvent | cuStreamWaitEvent_ptsz: (stream: Handle, event: Handle, flags: c_uint) =>
        |real| with_flags(event, flags, |event| real(stream, event, flags));
    cuCtxRecordEvent | cuCtxWaitEvent | cuGreenCtxRecordEvent | cuGreenCtxWaitEvent: (context: Handle, event: Handle) =>
        |real| real(context, real_event(event));
    cuGraphAddEventRecordNode | cuGraphAddEventWaitNode: (out: usize, graph: Handle, after: usize, count: usize, event: Handle) =>
        |real| in_graph(event, || real(out, graph, after, count, event));
    cuGraphEventRecordNodeSetEvent | cuGraphEventWaitNodeSetEvent: (node: Handle, event: Handle) =>
        |real| in_graph(event, || real(node, event));
    cuGraphExecEventRecordNodeSetEvent | cuGraphExecEventWaitNodeSetEvent: (graph: Handle, node: Handle, event: Handle) =>
        |real| in_graph(event, || real(graph, node, event));

    cuCtxEnablePeerAccess: (owner: Handle, flags: c_uint) => |real| contexts::set_peer(real(owner, flags), owner, true);
    cuCtxDisablePeerAccess: (owner: Handle) => |real| contexts::set_peer(real(owner), owner, false);
    cuCtxFromGreenCtx: (out: *mut Handle, green: Handle) => |real| contexts::made_green(real(out, green), out);
    cuCtxDestroy | cuCtxDestroy_v2: (context: Handle) => |real| contexts::destroy(context, || real(context));
    cuCtxDetach: (context: Handle) => |real| contexts::release(context, || real(context));
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2: (device: c_int) =>
        |real| contexts::primary_may_have_ended(real(device));

    cuGetExportTable: (table: *mut usize, id: *const [u8; 16]) => |real| gate_table(table, id, |table| real(table, id));
}

fn gate_table(table: *mut usize, id: *const [u8; 16], call: impl FnOnce(*mut usize) -> Code) -> Code {
    // SAFETY: the caller's out-parameter. The driver has read the id if it has found a table.
    unsafe { sys::intercept(table, call, |table| routes::gate_table(&*id, table)) }
}
