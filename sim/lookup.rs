//! `cuGetProcAddress`, with the real driver's answers for versions, stream flags and missing names.

use std::ffi::{CStr, c_char, c_int};

use super::api::*;
use super::{Out, put};
use crate::common::cuda::{Code, CudaError, code_of};

const PER_THREAD_STREAM: u64 = 2;

/// Each name's variants, newest first: the version that brought it, and the function.
fn variants(name: &[u8], flags: u64) -> Vec<(c_int, usize)> {
    macro_rules! since {
        ($($version:literal => $function:ident),+) => { vec![$(($version, $function as *const () as usize)),+] };
    }
    match name {
        b"cuInit" => since!(2000 => cuInit),
        b"cuGetProcAddress" => since!(12000 => cuGetProcAddress_v2, 11030 => cuGetProcAddress),
        b"cuDeviceGetCount" => since!(2000 => cuDeviceGetCount),
        b"cuDevicePrimaryCtxRetain" => since!(7000 => cuDevicePrimaryCtxRetain),
        b"cuCtxCreate" => since!(3020 => cuCtxCreate_v2),
        b"cuCtxSetCurrent" => since!(4000 => cuCtxSetCurrent),
        b"cuMemAlloc" => since!(3020 => cuMemAlloc_v2),
        b"cuMemAllocManaged" => since!(6000 => cuMemAllocManaged),
        b"cuMemFree" => since!(3020 => cuMemFree_v2),
        b"cuMemFreeAsync" if flags & PER_THREAD_STREAM != 0 => since!(11020 => cuMemFreeAsync_ptsz),
        b"cuMemFreeAsync" => since!(11020 => cuMemFreeAsync),
        b"cuIpcOpenMemHandle" => since!(11000 => cuIpcOpenMemHandle_v2),
        _ => Vec::new(),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: Out<usize>,
    version: c_int,
    flags: u64,
    status: Out<c_int>,
) -> Code {
    if version > 13_000 {
        return CudaError::INVALID_VALUE.code();
    }
    // SAFETY: the name is a C string.
    let variants = variants(unsafe { CStr::from_ptr(name) }.to_bytes(), flags);
    let (found, result) = match variants.iter().find(|(since, _)| *since <= version) {
        Some((_, found)) => (*found, 0),
        None if variants.is_empty() => (0, 1),
        None => (0, 2),
    };
    let _ = put(status, result);
    code_of(put(function, found))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: Out<usize>,
    version: c_int,
    flags: u64,
) -> Code {
    let mut found = 0;
    // SAFETY: the caller's name.
    match unsafe { cuGetProcAddress_v2(name, Some(&mut found), version, flags, None) } {
        0 if found == 0 => CudaError::NOT_FOUND.code(),
        0 => code_of(put(function, found)),
        code => code,
    }
}
