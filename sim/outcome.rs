//! How a simulated call returns its result and writes its out-parameters.

use std::ffi::c_char;
use std::io::{Cursor, Write};

use crate::abi::cuda::CudaError;

pub type Outcome<T = ()> = Result<T, CudaError>;

/// A caller's out-parameter. Null is an error, as in the real driver.
pub type Out<'a, T> = Option<&'a mut T>;

pub fn put<T>(out: Out<T>, value: T) -> Outcome {
    *out.ok_or(CudaError::INVALID_VALUE)? = value;
    Ok(())
}

/// # Safety
/// `out` must have room for `capacity` bytes.
pub unsafe fn put_text(out: *mut c_char, capacity: usize, text: &str) {
    // SAFETY: the caller's promise.
    let out = unsafe { std::slice::from_raw_parts_mut(out.cast::<u8>(), capacity) };
    out.fill(0);
    let _ = Cursor::new(&mut out[..capacity.saturating_sub(1)]).write_all(text.as_bytes());
}
