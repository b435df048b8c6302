//! How a wrapper answers the program. One that returns `None` passes the call to the driver.

use crate::abi::cuda::{Code, CudaError, code_of};
use crate::shim::direct::driver::Outcome;

pub fn put<T>(out: *mut T, value: T) {
    // SAFETY: an out-parameter of the program's is null or writable.
    _ = (!out.is_null()).then(|| unsafe { out.write_unaligned(value) });
}

/// Makes a value only if there is a place for it.
pub fn answer<T>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> Code {
    if out.is_null() { CudaError::INVALID_VALUE.code() } else { code_of(make().map(|value| put(out, value))) }
}

pub fn after(code: Code, on_success: impl FnOnce()) -> Code {
    if code == 0 {
        on_success();
    }
    code
}
