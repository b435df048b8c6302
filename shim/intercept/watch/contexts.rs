//! Asks the driver which context a piece of memory belongs to, and whether that context has ended.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::cuda::Code;
use crate::shim::intercept::loader;

/// The handle of each device's primary context, which stays the same when it is reset.
static PRIMARY: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

pub fn set_primary(device: c_int, context: u64) {
    PRIMARY.get(device as usize).inspect(|primary| primary.store(context, SeqCst));
}

/// 0 if it is not known.
pub fn primary(device: c_int) -> u64 {
    PRIMARY.get(device as usize).map_or(0, |primary| primary.load(SeqCst))
}

pub fn current() -> Option<u64> {
    type GetCurrent = unsafe extern "C" fn(*mut u64) -> Code;
    let mut context = 0;
    // SAFETY: the type is that of cuda.h.
    let code = unsafe { loader::libcuda()?.get::<GetCurrent>(b"cuCtxGetCurrent\0").ok()?(&mut context) };
    (code == 0 && context != 0).then_some(context)
}

/// False if the driver does not say.
pub fn has_primary_ended(device: c_int) -> bool {
    type GetState = unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> Code;
    let mut is_active = 1;
    // SAFETY: the type is that of cuda.h.
    let code = loader::libcuda().and_then(|libcuda| unsafe {
        Some(libcuda.get::<GetState>(b"cuDevicePrimaryCtxGetState\0").ok()?(device, &mut 0, &mut is_active))
    });
    code == Some(0) && is_active == 0
}
