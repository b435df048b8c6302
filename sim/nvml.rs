//! The few NVML calls that the command makes. A device handle is the GPU's index plus one.

use std::ffi::{c_char, c_int, c_uint};

use super::config::{CONFIG, GPU_NAME, uuid_of};
use super::ledger::Ledger;
use super::outcome::put_text;

const INVALID_ARGUMENT: c_int = 2;
const INSUFFICIENT_SIZE: c_int = 7;
const UNKNOWN: c_int = 999;

macro_rules! unless_faulty {
    () => {
        if let Err(error) = super::faults::nvml() {
            return error.code();
        }
    };
}

/// `nvmlMemory_v2_t`.
#[repr(C)]
pub struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// `nvmlProcessInfo_t`.
#[repr(C)]
pub struct ProcessInfo {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> c_int {
    unless_faulty!();
    // By name, since this may be a second copy of the library.
    // SAFETY: the function is our own, with this type, and the library is never unloaded.
    let start = || unsafe {
        let libcuda = libloading::Library::new(crate::abi::cuda::LIBRARY).ok()?;
        Some(libcuda.get::<extern "C" fn() -> c_int>(b"cuSimStartRestoreThread").ok()?())
    };
    start().map_or(UNKNOWN, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut c_char, capacity: c_uint) -> c_int {
    unless_faulty!();
    // SAFETY: the caller gives the room that it says.
    unsafe { put_text(out, capacity as usize, &format!("{}.0.0", CONFIG.driver_version)) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: &mut c_uint) -> c_int {
    unless_faulty!();
    *count = CONFIG.gpus as c_uint;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, handle: &mut usize) -> c_int {
    unless_faulty!();
    *handle = index as usize + 1;
    if *handle <= CONFIG.gpus { 0 } else { INVALID_ARGUMENT }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(handle: usize, out: *mut c_char, capacity: c_uint) -> c_int {
    unless_faulty!();
    // SAFETY: the caller gives the room that it says.
    unsafe { put_text(out, capacity as usize, &uuid_of(handle - 1).to_string()) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(_handle: usize, out: *mut c_char, capacity: c_uint) -> c_int {
    unless_faulty!();
    // SAFETY: the caller gives the room that it says.
    unsafe { put_text(out, capacity as usize, GPU_NAME) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMinorNumber(handle: usize, minor: &mut c_uint) -> c_int {
    unless_faulty!();
    // No real GPU has such a device file.
    *minor = 1000 + handle as c_uint;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(_handle: usize, current: &mut c_uint, pending: &mut c_uint) -> c_int {
    unless_faulty!();
    (*current, *pending) = (CONFIG.mig.into(), CONFIG.mig.into());
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: &mut Memory) -> c_int {
    unless_faulty!();
    let Ok(ledger) = Ledger::open() else { return UNKNOWN };
    let (total, used) = (CONFIG.gpu_bytes, ledger.used_by_others(handle - 1));
    *memory = Memory { version: memory.version, total, reserved: 0, free: total.saturating_sub(used), used };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: usize,
    count: &mut c_uint,
    out: *mut ProcessInfo,
) -> c_int {
    unless_faulty!();
    let Ok(ledger) = Ledger::open() else { return UNKNOWN };
    let holders: Vec<_> = ledger
        .others()
        .map(|(pid, usage)| (pid, usage[handle - 1]))
        .filter(|(_, used)| *used > 0 && !CONFIG.unlisted)
        .collect();
    if (std::mem::replace(count, holders.len() as c_uint) as usize) < holders.len() {
        return INSUFFICIENT_SIZE;
    }
    for (index, (pid, used)) in holders.into_iter().enumerate() {
        // SAFETY: the caller has room for this many.
        unsafe { out.add(index).write(ProcessInfo { pid, used, instances: [c_uint::MAX; 2] }) };
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMPSComputeRunningProcesses_v3(
    handle: usize,
    count: &mut c_uint,
    out: *mut ProcessInfo,
) -> c_int {
    unless_faulty!();
    if !CONFIG.mps {
        *count = 0;
        return 0;
    }
    // SAFETY: the caller's own arguments.
    unsafe { nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out) }
}

/// Exports calls that answer with one number.
macro_rules! numbers {
    ($($name:ident => $value:expr),+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(_handle: usize, out: &mut c_uint) -> c_int {
            *out = $value;
            0
        }
    )+};
}

numbers! {
    nvmlDeviceGetPersistenceMode => 1,
    nvmlDeviceGetMaxPcieLinkGeneration => 5,
    nvmlDeviceGetMaxPcieLinkWidth => 16,
    nvmlDeviceGetCurrPcieLinkWidth => if CONFIG.narrow_link { 8 } else { 16 }
}
