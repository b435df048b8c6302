//! Learns which GPUs the process uses, without NVML, as it makes its contexts.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::abi::cuda::Code;
use crate::abi::device::{self, DeviceFacts};
use crate::abi::page::Field;
use crate::shim::sys::process::Process;

/// Sets of device ordinals.
static WANTED: AtomicU64 = AtomicU64::new(0);
static SEEN: AtomicU64 = AtomicU64::new(0);
static NODES: [OnceCell<Option<usize>>; 64] = [const { OnceCell::new() }; 64];
static LIST_WRITER: Mutex<()> = Mutex::new(());
static ON_FIRST_GPU: OnceCell<fn(Option<usize>)> = OnceCell::new();

/// From now on, each new context's GPU goes on the status page at once. `on_first_gpu` gets the first one's NUMA node.
pub fn start_recording(on_first_gpu: fn(Option<usize>)) {
    let _ = ON_FIRST_GPU.set(on_first_gpu);
}

/// Called before the context is made, so that no checkpoint finds a context that the page lacks.
pub fn context_wanted(device: c_int) {
    WANTED.fetch_or(1u64.checked_shl(device as u32).unwrap_or(0), SeqCst);
    Process::get().filter(|_| ON_FIRST_GPU.get().is_some()).inspect(|process| catch_up(process));
}

/// Records each GPU that is wanted and not yet recorded, such as one whose context was made while the shim started.
pub fn catch_up(process: &Process) {
    let new = WANTED.load(SeqCst) & !SEEN.load(SeqCst);
    (0..64).filter(|device| new >> device & 1 == 1).for_each(|device| record(process, device));
}

fn record(process: &Process, device: c_int) {
    let bit = 1 << device;
    let Ok(facts) = DeviceFacts::of(process.libcuda, device) else { return };
    let node = find_numa_node(process, device);
    let _ = NODES[device as usize].set(node);
    let _writer = LIST_WRITER.lock();
    let seen = SEEN.fetch_or(bit, SeqCst);
    if seen & bit == 0 {
        process.status.add(Field::GpuBytes, facts.bytes);
        process.status.add(Field::Mig, device::is_mig_instance(&facts.model).into());
        process.status.add(Field::Mps, facts.has_mps.into());
        process.status.set_gpus(process.status.gpus().into_iter().chain([facts.uuid]));
    }
    if let (0, Some(on_first_gpu)) = (seen, ON_FIRST_GPU.get()) {
        on_first_gpu(node);
    }
}

/// The device that all its contexts are on, if there is one.
pub fn only_device() -> Option<c_int> {
    Some(WANTED.load(SeqCst)).filter(|all| all.is_power_of_two()).map(|one| one.trailing_zeros() as c_int)
}

/// Lists every visible GPU on the status page, since a device map must name them all.
pub fn list_visible(process: &Process) {
    let devices = (0..).map_while(|device| DeviceFacts::of(process.libcuda, device).ok());
    process.status.set_visible_gpus(devices.map(|facts| facts.uuid).collect());
}

fn bus_id(process: &Process, device: c_int) -> Option<String> {
    type GetBusId = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code;
    let mut bus_id = [0u8; 32];
    // SAFETY: the type is that of cuda.h, and the buffer is large enough.
    unsafe {
        process.libcuda.get::<GetBusId>(b"cuDeviceGetPCIBusId\0").ok()?(
            bus_id.as_mut_ptr().cast(),
            31,
            device,
        )
    };
    Some(CStr::from_bytes_until_nul(&bus_id).ok()?.to_string_lossy().to_lowercase())
}

/// For a GPU with a context. This needs no look-up, and so not the loader's lock.
pub fn numa_node(device: c_int) -> Option<usize> {
    *NODES.get(device as usize)?.get()?
}

/// The file says -1 where the firmware does not know.
fn find_numa_node(process: &Process, device: c_int) -> Option<usize> {
    let bus_id = bus_id(process, device)?;
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus_id}/numa_node")).ok()?.trim().parse().ok()
}
