//! What libcuda says about a GPU, without NVML or a context.

use std::ffi::{CStr, c_int};

use libloading::os::unix::Library;

use super::cuda::{Code, CudaError, Uuid, check};

const MPS_ENABLED: c_int = 133;

pub struct DeviceFacts {
    pub uuid: Uuid,
    pub model: String,
    pub bytes: u64,
    /// A context that this process made there would be shared through MPS.
    pub has_mps: bool,
}

/// libcuda shows each instance as a device, with a name such as "NVIDIA H100 MIG 1g.10gb".
pub fn is_mig_instance(model: &str) -> bool {
    model.contains(" MIG ")
}

impl DeviceFacts {
    /// After `cuInit`.
    pub fn of(libcuda: &Library, device: c_int) -> Result<Self, CudaError> {
        type Query<T> = unsafe extern "C" fn(*mut T, c_int) -> Code;
        type QueryWith<T> = unsafe extern "C" fn(*mut T, c_int, c_int) -> Code;
        let (mut uuid, mut name, mut bytes, mut mps) = (Uuid::default(), [0u8; 256], 0, 0);
        let missing = |_| CudaError::NOT_FOUND;
        // SAFETY: the types are those of cuda.h, and each call writes only the value that it is lent.
        unsafe {
            check(libcuda.get::<Query<Uuid>>(b"cuDeviceGetUuid\0").map_err(missing)?(&mut uuid, device))?;
            check(libcuda.get::<Query<u64>>(b"cuDeviceTotalMem_v2\0").map_err(missing)?(&mut bytes, device))?;
            check(libcuda.get::<QueryWith<u8>>(b"cuDeviceGetName\0").map_err(missing)?(
                name.as_mut_ptr(),
                255,
                device,
            ))?;
            check(libcuda.get::<QueryWith<c_int>>(b"cuDeviceGetAttribute\0").map_err(missing)?(
                &mut mps,
                MPS_ENABLED,
                device,
            ))?;
        }
        let model = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { uuid, model, bytes, has_mps: mps != 0 })
    }
}
