//! The driver calls that the direct engine makes for itself. None passes the gate.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{CStr, c_char, c_int, c_uint};

use crate::abi::cuda::{Access, Code, CudaError, IpcHandle, MemoryProperties, check};
use crate::shim::intercept::gate::originals;

pub type Outcome<T = ()> = Result<T, CudaError>;
/// A context, stream, event, module or function.
pub type Handle = usize;

/// A context. A reset gives a primary one a new id, and leaves its handle.
#[derive(Clone, Copy)]
pub struct Owner {
    pub handle: Handle,
    pub id: u64,
}

/// Declares calls by their types in `cuda.h`. A `safe` one reads and writes host memory only through references.
macro_rules! driver {
    ($($safety:ident $name:ident($($argument:ident: $type:ty),*);)+) => {
        pub struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> Code),+
        }

        impl Driver {
            /// The error is the name that the driver lacks.
            pub fn find() -> Result<Self, &'static str> {
                Ok(Self {$($name: {
                    let name = CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes());
                    let found = name.ok().and_then(originals::driver_function).ok_or(stringify!($name))?;
                    // SAFETY: this is that function, and libcuda stays loaded.
                    unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(found) }
                }),+})
            }

            $(driver!(@$safety $name($($argument: $type),*));)+
        }
    };
    (@safe $name:ident($($argument:ident: $type:ty),*)) => {
        pub fn $name(&self, $($argument: $type),*) -> Outcome {
            // SAFETY: the driver checks addresses on the device, and the handles are those that it gave us.
            check(unsafe { (self.$name)($($argument),*) })
        }
    };
    (@unsafe $name:ident($($argument:ident: $type:ty),*)) => {
        /// # Safety
        /// As in `cuda.h`, for the host memory that it is given.
        #[allow(clippy::too_many_arguments, reason = "they are the driver's")]
        pub unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
            // SAFETY: the caller's promise.
            check(unsafe { (self.$name)($($argument),*) })
        }
    };
}

driver! {
    safe cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    safe cuCtxGetCurrent(context: &mut Handle);
    safe cuCtxGetDevice(device: &mut c_int);
    safe cuCtxGetId(context: Handle, id: &mut u64);
    safe cuCtxPushCurrent_v2(context: Handle);
    safe cuCtxPopCurrent_v2(context: &mut Handle);
    safe cuCtxSynchronize();
    safe cuCtxRecordEvent(context: Handle, event: Handle);
    safe cuThreadExchangeStreamCaptureMode(mode: &mut c_int);

    safe cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    safe cuMemAlloc_v2(address: &mut u64, length: usize);
    safe cuMemFree_v2(address: u64);
    safe cuMemGetAllocationGranularity(granule: &mut usize, properties: &MemoryProperties, option: c_int);
    safe cuMemAddressReserve(address: &mut u64, length: usize, alignment: usize, wish: u64, flags: u64);
    safe cuMemAddressFree(address: u64, length: usize);
    safe cuMemCreate(handle: &mut u64, length: usize, properties: &MemoryProperties, flags: u64);
    safe cuMemMap(address: u64, length: usize, offset: usize, handle: u64, flags: u64);
    unsafe cuMemSetAccess(address: u64, length: usize, rights: *const Access, count: usize);
    safe cuMemRelease(handle: u64);
    safe cuMemUnmap(address: u64, length: usize);
    safe cuMemExportToShareableHandle(descriptor: &mut c_int, handle: u64, kind: c_int, flags: u64);
    safe cuMemImportFromShareableHandle(handle: &mut u64, descriptor: usize, kind: c_int);
    safe cuIpcGetEventHandle(handle: &mut IpcHandle, event: Handle);
    safe cuIpcOpenEventHandle(event: &mut Handle, handle: IpcHandle);

    unsafe cuMemHostRegister_v2(host: usize, length: usize, flags: c_uint);
    safe cuMemHostGetDevicePointer_v2(address: &mut u64, host: usize, flags: c_uint);
    safe cuMemHostUnregister(host: usize);
    safe cuStreamCreate(stream: &mut Handle, flags: c_uint);
    safe cuStreamSynchronize(stream: Handle);
    safe cuStreamDestroy_v2(stream: Handle);
    safe cuEventCreate(event: &mut Handle, flags: c_uint);
    safe cuEventRecord(event: Handle, stream: Handle);
    safe cuEventQuery(event: Handle);
    safe cuEventSynchronize(event: Handle);
    safe cuEventDestroy_v2(event: Handle);
    unsafe cuMemcpyDtoHAsync_v2(host: usize, device: u64, length: usize, stream: Handle);
    unsafe cuMemcpyHtoDAsync_v2(device: u64, host: usize, length: usize, stream: Handle);
    safe cuMemcpyPeerAsync(to: u64, receiver: Handle, from: u64, sender: Handle, length: usize, stream: Handle);
    safe cuMemsetD8Async(device: u64, value: u8, length: usize, stream: Handle);

    unsafe cuModuleLoadData(module: &mut Handle, image: *const c_char);
    safe cuModuleUnload(module: Handle);
    unsafe cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    unsafe cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: Handle, arguments: *const &u64, extra: usize
    );
}

/// The value that a call writes to its first argument.
pub fn made<T: Default>(call: impl FnOnce(&mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

impl Driver {
    /// Runs `work` with `context` current, and leaves the thread as it was.
    pub fn within<T>(&self, context: Handle, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        self.cuCtxPushCurrent_v2(context)?;
        let outcome = work();
        let _ = self.cuCtxPopCurrent_v2(&mut 0);
        outcome
    }

    pub fn device_of(&self, context: Handle) -> Outcome<c_int> {
        self.within(context, || made(|device| self.cuCtxGetDevice(device)))
    }

    pub fn set_access(&self, address: u64, length: usize, rights: &[Access]) -> Outcome {
        // SAFETY: there are as many as we say.
        unsafe { self.cuMemSetAccess(address, length, rights.as_ptr(), rights.len()) }
    }
}
