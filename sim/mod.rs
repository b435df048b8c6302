//! A simulated `libcuda.so.1` and `libnvidia-ml.so.1`, for tests and for machines without a GPU.
//!
//! It checkpoints as driver 580 does, permanent failures included: a restore thread takes requests over pipes,
//! maps a staging buffer, and fills it from two bounce buffers through libc's `memcpy`. Device memory is host
//! memory, so it proves logic and never speed. `docs/testing.md` lists its variables and faults.

#![allow(non_snake_case, reason = "the exported names are the driver's")]

/// Exports each function as a call that waits at the gate. Callers keep the contracts of `cuda.h`.
macro_rules! gated_calls {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(improper_ctypes_definitions, reason = "a kernel or a stream is an opaque handle to C")]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $crate::abi::cuda::Code {
            $crate::abi::cuda::code_of($crate::sim::gate::gated(|| $body))
        }
    )+};
}

mod api;
mod channels;
mod client;
mod config;
mod context_stack;
mod contexts;
mod events;
mod faults;
mod gate;
mod kernel_module;
mod kernels;
mod ledger;
mod lookup;
mod memory;
mod nvml;
mod outcome;
mod process;
mod restore_thread;
mod streams;
mod transfer;
mod vmm;
mod work;
