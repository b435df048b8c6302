//! Starting the driver, its devices and its modules.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, Once};

use super::config::{CONFIG, GPU_NAME, ordinal, uuid_of};
use super::context_stack::current_device;
use super::gate::{INITIALISED_IN, gated};
use super::kernels::{self, Kernel};
use super::outcome::{Out, put, put_text};
use super::process::{Kind, Process};
use super::{faults, kernel_module, restore_thread};
use crate::abi::cuda::{Code, CudaError, Uuid, code_of};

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
    static LOADED: Once = Once::new();
    LOADED.call_once(kernel_module::load);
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
    code_of(put(version, CONFIG.cuda_version()))
}

gated_calls! {
    cuDeviceGetCount(count: Out<c_int>) { put(count, CONFIG.gpus as c_int) }
    cuDeviceGet(out: Out<c_int>, device: c_int) { put(out, ordinal(device)? as c_int) }
    cuDeviceGetUuid(out: Out<Uuid>, device: c_int) { put(out, uuid_of(Process::get().gpu_of[ordinal(device)?])) }
    cuDeviceTotalMem_v2(out: Out<u64>, device: c_int) { ordinal(device).and_then(|_| put(out, CONFIG.gpu_bytes)) }
    cuDeviceGetName(out: *mut c_char, capacity: c_int, device: c_int) {
        // SAFETY: the caller gives the room that it says.
        ordinal(device).map(|_| unsafe { put_text(out, capacity as usize, if CONFIG.mig { "Simulated GPU MIG 1g.10gb" } else { GPU_NAME }) })
    }
    cuDeviceGetPCIBusId(out: *mut c_char, capacity: c_int, device: c_int) {
        // SAFETY: as above.
        ordinal(device).map(|device| unsafe { put_text(out, capacity as usize, &format!("FFFF:{device:02X}:00.0")) })
    }

    cuDeviceGetAttribute(out: Out<c_int>, attribute: c_int, device: c_int) {
        let has = match attribute {
            // The VMM API, its descriptors, and RDMA with it.
            102 | 103 | 110 => true,
            128 | 132 => CONFIG.nvswitch,
            133 => CONFIG.mps,
            _ => false,
        };
        ordinal(device).and_then(|_| put(out, has.into()))
    }

    cuModuleLoadData(out: Out<usize>, image: *const c_char) {
        let device = faults::call("module").and_then(|()| current_device())?;
        // SAFETY: the image is PTX, which is a C string. Its managed variables last as long as the context.
        if unsafe { CStr::from_ptr(image) }.to_string_lossy().contains(".attribute(.managed)") {
            Process::get().create(Kind::Managed, 2 << 20, device)?;
        }
        put(out, device + 1)
    }
    cuModuleUnload(_module: usize) { current_device().map(drop) }
    cuModuleGetFunction(out: Out<Option<&'static Kernel>>, _module: usize, name: *const c_char) {
        // SAFETY: the name is a C string.
        put(out, Some(kernels::named(unsafe { CStr::from_ptr(name) })?))
    }
}
