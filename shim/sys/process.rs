//! What every layer knows of this process once the driver is up.

use std::io;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use libloading::os::unix::Library;
use once_cell::sync::OnceCell;

use crate::abi::cuda::CheckpointApi;
use crate::abi::page::Page;

static PROCESS: Published<Process> = Published::new();

pub struct Process {
    pub status: &'static Page,
    pub libcuda: &'static Library,
    pub api: Option<CheckpointApi>,
    /// Why there is no control socket. The shim logs it only once CUDA has started.
    pub socket_error: OnceCell<io::Error>,
}

impl Process {
    /// `None` until the driver is up, and in a forked child.
    pub fn get() -> Option<&'static Self> {
        PROCESS.get()
    }

    pub fn publish(process: Option<&'static Self>) {
        PROCESS.set(process);
    }

    /// As `cuDriverGetVersion` gives it, or 0.
    pub fn cuda_version(&self) -> i32 {
        let mut version = 0;
        // SAFETY: this is the function's type, and it writes one int.
        unsafe {
            let get = self.libcuda.get::<unsafe extern "C" fn(*mut i32) -> i32>(b"cuDriverGetVersion\0");
            let _ = get.map(|get| get(&mut version));
        }
        version
    }
}

/// A global reference that is read with one load. Unlike a `OnceCell`, it can be cleared, as a forked child must do.
pub struct Published<T>(AtomicPtr<T>);

impl<T: Sync> Published<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or from a `&'static T`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(std::ptr::null(), std::ptr::from_ref).cast_mut(), Release);
    }
}
