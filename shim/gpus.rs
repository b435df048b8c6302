//! Learns which GPUs the process uses, without NVML, as it makes its contexts.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::Shim;
use crate::common::cuda::{Code, Uuid, check};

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

    let Some((uuid, bus_id)) = describe(shim, device) else { return };
    let _writer = LIST_WRITER.lock();
    let seen = SEEN.fetch_or(bit, SeqCst);
    if seen & bit == 0 {
        shim.status.set_gpus(shim.status.gpus().into_iter().chain([uuid]));
    }
    // A process that only calls cuInit, such as an API server, has no image and needs no pool.
    if let (0, Some(engine)) = (seen, shim.engine()) {
        engine.pool.preallocate_near(numa_node(&bus_id));
    }
}

/// A device map must name them all.
pub fn list_visible(shim: &Shim) {
    shim.status.set_visible_gpus((0..).map_while(|device| uuid_of(shim, device)).collect());
}

fn uuid_of(shim: &Shim, device: c_int) -> Option<Uuid> {
    type GetUuid = unsafe extern "C" fn(*mut Uuid, c_int) -> Code;
    let mut uuid = Uuid::default();
    // SAFETY: the type is that of cuda.h.
    check(unsafe { shim.libcuda.get::<GetUuid>(b"cuDeviceGetUuid\0").ok()?(&mut uuid, device) }).ok()?;
    Some(uuid)
}

fn describe(shim: &Shim, device: c_int) -> Option<(Uuid, String)> {
    type GetBusId = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code;
    let (uuid, mut bus_id) = (uuid_of(shim, device)?, [0u8; 32]);
    // SAFETY: the type is that of cuda.h, and the buffer is large enough.
    unsafe {
        shim.libcuda.get::<GetBusId>(b"cuDeviceGetPCIBusId\0").ok()?(bus_id.as_mut_ptr().cast(), 31, device);
    }
    Some((uuid, CStr::from_bytes_until_nul(&bus_id).ok()?.to_string_lossy().to_lowercase()))
}

/// The file says -1 where the firmware does not know.
fn numa_node(bus_id: &str) -> Option<usize> {
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus_id}/numa_node")).ok()?.trim().parse().ok()
}
