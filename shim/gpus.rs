//! Learns which GPUs the process uses, without NVML, as it makes its contexts.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::Shim;
use crate::abi::cuda::Code;
use crate::abi::device::{self, DeviceFacts};
use crate::abi::page::Field;

/// Sets of device ordinals.
static WANTED: AtomicU64 = AtomicU64::new(0);
static SEEN: AtomicU64 = AtomicU64::new(0);
static LIST_WRITER: Mutex<()> = Mutex::new(());

/// Called before the context is made, so that no checkpoint finds a context that the page lacks.
pub fn context_wanted(device: c_int) {
    WANTED.fetch_or(1u64.checked_shl(device as u32).unwrap_or(0), SeqCst);
    Shim::get().filter(|shim| shim.engine.get().is_some()).inspect(|shim| catch_up(shim));
}

/// Also for contexts that were made while the shim was starting.
pub fn catch_up(shim: &Shim) {
    let new = WANTED.load(SeqCst) & !SEEN.load(SeqCst);
    (0..64).filter(|device| new >> device & 1 == 1).for_each(|device| record(shim, device));
}

fn record(shim: &Shim, device: c_int) {
    let bit = 1 << device;
    let Ok(facts) = DeviceFacts::of(shim.libcuda, device) else { return };
    let bus_id = bus_id(shim, device).unwrap_or_default();
    let _writer = LIST_WRITER.lock();
    let seen = SEEN.fetch_or(bit, SeqCst);
    if seen & bit == 0 {
        shim.status.add(Field::GpuBytes, facts.bytes);
        shim.status.add(Field::Mig, device::is_mig_instance(&facts.model).into());
        shim.status.add(Field::Mps, facts.has_mps.into());
        shim.status.set_gpus(shim.status.gpus().into_iter().chain([facts.uuid]));
    }
    // A process that only calls cuInit, such as an API server, has no image and needs no pool.
    if let (0, Some(engine)) = (seen, shim.engine()) {
        engine.pool.preallocate_near(numa_node(&bus_id));
    }
}

/// A device map must name them all.
pub fn list_visible(shim: &Shim) {
    let devices = (0..).map_while(|device| DeviceFacts::of(shim.libcuda, device).ok());
    shim.status.set_visible_gpus(devices.map(|facts| facts.uuid).collect());
}

fn bus_id(shim: &Shim, device: c_int) -> Option<String> {
    type GetBusId = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code;
    let mut bus_id = [0u8; 32];
    // SAFETY: the type is that of cuda.h, and the buffer is large enough.
    unsafe {
        shim.libcuda.get::<GetBusId>(b"cuDeviceGetPCIBusId\0").ok()?(bus_id.as_mut_ptr().cast(), 31, device)
    };
    Some(CStr::from_bytes_until_nul(&bus_id).ok()?.to_string_lossy().to_lowercase())
}

/// The file says -1 where the firmware does not know.
fn numa_node(bus_id: &str) -> Option<usize> {
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus_id}/numa_node")).ok()?.trim().parse().ok()
}
