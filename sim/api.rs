//! The part of the driver API that the project's own programs use.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use super::config::{CONFIG, GPU_NAME, uuid_of};
use super::kernels::{self, Kernel};
use super::ledger::Ledger;
use super::process::{self, INITIALISED_IN, Kind, Process, device_bytes, gated};
use super::{Out, Outcome, put, put_text, restore_thread};
use crate::common::cuda::{Code, CudaError, Uuid, code_of};

thread_local! {
    /// A context is its device's ordinal plus one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle([usize; 8]);

/// Exports each function as a call that waits at the gate. Callers keep the contracts of `cuda.h`.
macro_rules! gated_calls {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(improper_ctypes_definitions, reason = "a kernel is an opaque handle to C")]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            code_of(gated(|| $body))
        }
    )+};
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> Code {
    if CONFIG.gpus == 0 {
        return CudaError::NO_DEVICE.code();
    }
    // This fails, as it should, in a child that was forked after cuInit.
    if INITIALISED_IN.load(SeqCst) == 0 && cuSimStartRestoreThread() == 0 {
        INITIALISED_IN.store(std::process::id(), SeqCst);
    }
    code_of(gated(|| Ok(())))
}

/// Stands for the private table through which the real NVML does this.
#[unsafe(no_mangle)]
pub extern "C" fn cuSimStartRestoreThread() -> Code {
    static STARTED_IN: Mutex<u32> = Mutex::new(0);
    let Ok(mut started_in) = STARTED_IN.lock() else { return CudaError::UNKNOWN.code() };
    if *started_in != std::process::id() && restore_thread::start().is_err() {
        return CudaError::OPERATING_SYSTEM.code();
    }
    *started_in = std::process::id();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Code {
    code_of(put(version, 13_000))
}

fn ordinal(device: c_int) -> Outcome<usize> {
    usize::try_from(device).ok().filter(|device| *device < CONFIG.gpus).ok_or(CudaError::INVALID_DEVICE)
}

fn current_device() -> Outcome<usize> {
    CONTEXT.get().checked_sub(1).ok_or(CudaError::INVALID_CONTEXT)
}

fn make_context(out: Out<usize>, device: c_int) -> Outcome {
    let (device, mut process) = (ordinal(device)?, Process::get());
    let had = std::mem::replace(&mut process.contexts[device], true);
    process.claim_gpus().inspect_err(|_| process.contexts[device] = had)?;
    put(out, device + 1)
}

fn create(out: Out<usize>, kind: Kind, length: usize) -> Outcome {
    let device = current_device()?;
    put(out, Process::get().create(kind, length, device)?)
}

gated_calls! {
    cuDeviceGetCount(count: Out<c_int>) { put(count, CONFIG.gpus as c_int) }
    cuDeviceGet(out: Out<c_int>, device: c_int) { put(out, ordinal(device)? as c_int) }
    cuDeviceGetUuid(out: Out<Uuid>, device: c_int) { put(out, uuid_of(ordinal(device)?)) }
    cuDeviceGetName(out: *mut c_char, capacity: c_int, device: c_int) {
        // SAFETY: the caller gives the room that it says.
        ordinal(device).map(|_| unsafe { put_text(out, capacity as usize, GPU_NAME) })
    }
    cuDeviceGetPCIBusId(out: *mut c_char, capacity: c_int, device: c_int) {
        // SAFETY: as above.
        ordinal(device).map(|device| unsafe { put_text(out, capacity as usize, &format!("FFFF:{device:02X}:00.0")) })
    }

    cuDevicePrimaryCtxRetain(out: Out<usize>, device: c_int) { make_context(out, device) }
    cuCtxCreate_v2(out: Out<usize>, _flags: c_uint, device: c_int) {
        make_context(out, device).map(|()| CONTEXT.set(device as usize + 1))
    }
    cuCtxSetCurrent(context: usize) {
        CONTEXT.set(context);
        Ok(())
    }
    cuCtxSynchronize() { current_device().map(drop) }

    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let gpu = Process::get().gpu_of[current_device()?];
        put(free, CONFIG.gpu_bytes - Ledger::open()?.used_by_others(gpu)).and(put(total, CONFIG.gpu_bytes))
    }
    cuMemAlloc_v2(out: Out<usize>, length: usize) { create(out, Kind::Device, length) }
    cuMemAllocHost_v2(out: Out<usize>, length: usize) { create(out, Kind::Pinned, length) }
    cuMemAllocManaged(out: Out<usize>, length: usize, _flags: c_uint) { create(out, Kind::Managed, length) }
    cuMemFree_v2(address: usize) { Process::get().destroy(address) }
    cuMemFreeHost(address: usize) { Process::get().destroy(address) }
    cuMemFreeAsync(address: usize, _stream: usize) { Process::get().destroy(address) }
    cuMemFreeAsync_ptsz(address: usize, stream: usize) {
        // Differs from the function above, or the linker would make the two one.
        std::hint::black_box(stream);
        Process::get().destroy(address)
    }
    cuMemcpyHtoD_v2(to: usize, from: *const u8, length: usize) {
        // SAFETY: the caller lends `length` bytes at `from`.
        unsafe { device_bytes(to, length).map(|to| to.as_mut_ptr().copy_from(from, length)) }
    }
    cuMemcpyDtoH_v2(to: *mut u8, from: usize, length: usize) {
        // SAFETY: the caller lends `length` bytes at `to`.
        unsafe { device_bytes(from, length).map(|from| to.copy_from(from.as_ptr(), length)) }
    }

    cuMemAddressReserve(out: Out<usize>, length: usize, _alignment: usize, address: usize, _flags: u64) {
        let at = |address, flags| process::map(address, length, libc::PROT_NONE, flags | libc::MAP_NORESERVE);
        let wished = (address != 0).then(|| at(address, libc::MAP_FIXED_NOREPLACE).ok()).flatten();
        put(out, wished.map_or_else(|| at(0, 0), Ok)?)
    }
    cuMemAddressFree(address: usize, length: usize) {
        // SAFETY: the caller reserved this range.
        if unsafe { libc::munmap(address as _, length) } == 0 { Ok(()) } else { Err(CudaError::INVALID_VALUE) }
    }

    // Imports share no bytes with their exporter. They exist to make a checkpoint fail as the real one does.
    cuIpcGetMemHandle(out: Out<IpcHandle>, address: usize) { put(out, IpcHandle([address; 8])) }
    cuIpcOpenMemHandle_v2(out: Out<usize>, handle: IpcHandle, _flags: c_uint) {
        if handle.0 != [handle.0[0]; 8] { Err(CudaError::INVALID_VALUE) } else { create(out, Kind::IpcImport, 4096) }
    }
    cuIpcCloseMemHandle(address: usize) { current_device().and_then(|_| Process::get().destroy(address)) }
    cuMemImportFromShareableHandle(out: Out<usize>, _handle: usize, _kind: c_uint) { create(out, Kind::VmmImport, 4096) }
    cuMulticastCreate(out: Out<usize>, _properties: *const c_void) { create(out, Kind::Multicast, 4096) }
    cuMemMap(address: usize, length: usize, _offset: usize, handle: usize, _flags: u64) {
        let mut process = Process::get();
        let mapped = process.objects.iter().find(|object| object.address == handle).ok_or(CudaError::INVALID_VALUE)?;
        let mapping = process::Object { address, length, ..*mapped };
        process.objects.push(mapping);
        Ok(())
    }
    cuMemUnmap(address: usize, length: usize) {
        Process::get().objects.retain(|object| !(address..address + length).contains(&object.address));
        Ok(())
    }
    cuMemRelease(handle: usize) { Process::get().destroy(handle).map_err(|_| CudaError::INVALID_VALUE) }

    cuModuleLoadData(out: Out<usize>, _image: *const c_void) { put(out, current_device()? + 1) }
    cuModuleGetFunction(out: Out<Option<Kernel>>, _module: usize, name: *const c_char) {
        // SAFETY: the name is a C string.
        put(out, Some(kernels::named(unsafe { CStr::from_ptr(name) })?))
    }
    cuLaunchKernel(
        kernel: Kernel, _grid_x: c_uint, _grid_y: c_uint, _grid_z: c_uint, _block_x: c_uint, _block_y: c_uint,
        _block_z: c_uint, _shared: c_uint, _stream: usize, arguments: *const *const u64, _extra: *const c_void
    ) {
        // SAFETY: a kernel asks only for the arguments that it is declared with.
        current_device().and_then(|_| kernel(&|index| unsafe { **arguments.add(index) }))
    }
}
