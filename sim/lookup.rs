//! `cuGetProcAddress`, with the real driver's answers for versions, stream flags and missing names; and the
//! functions that have no symbol.

use std::ffi::{CStr, c_char, c_int};

use super::api::*;
use super::contexts::*;
use super::gate::gated;
use super::kernels;
use super::memory::*;
use super::outcome::{Out, put};
use super::streams::{self, *};
use crate::abi::cuda::{Code, CudaError, code_of};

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
        b"cuLaunchKernel" => since!(4000 => cuLaunchKernel),
        b"cuSimIncrement" => since!(2000 => increment),
        _ => Vec::new(),
    }
}

/// Reaches device memory without an exported name, as a private call of the real driver may.
extern "C" fn increment(address: u64) -> Code {
    code_of(gated(|| streams::launch(None, kernels::named(c"increment")?, &[address])))
}

/// Shows whether arguments on the stack and in vector registers arrive.
extern "C" fn weigh(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, more: Words, scale: f64) -> f64 {
    (1..).zip([a, b, c, d, e, f].into_iter().chain(more.0)).map(|(weight, word)| weight * word).sum::<u64>()
        as f64
        * scale
}

#[repr(C)]
struct Words([u64; 16]);

/// Like most of the real driver's, it is read-only and starts with its size.
#[repr(C)]
pub struct PrivateTable(
    usize,
    extern "C" fn(u64) -> Code,
    extern "C" fn(u64, u64, u64, u64, u64, u64, Words, f64) -> f64,
);

#[unsafe(no_mangle)]
pub extern "C" fn cuGetExportTable(out: Out<Option<&PrivateTable>>, _id: &[u8; 16]) -> Code {
    static TABLE: PrivateTable = PrivateTable(size_of::<PrivateTable>(), increment, weigh);
    code_of(put(out, Some(&TABLE)))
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
