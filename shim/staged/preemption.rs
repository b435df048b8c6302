//! Gives restored contexts their compute preemption back, which the driver sets only when it first makes one. Without
//! it a long kernel stops every other process on the GPU, and after 10 s it costs its own process the context.
//!
//! This runs on the driver's own threads, so nothing allocates.

use std::ffi::{c_int, c_ulong};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;

use crate::abi::rm::{self, Allocation, Control, PreemptionMode};
use crate::shim::sys::log::log;

/// Of those that one restore makes: a subdevice for each GPU, and a group for each context.
const MOST_OBJECTS: usize = 256;

#[derive(Clone, Copy)]
struct Object {
    descriptor: c_int,
    class: u32,
    client: u32,
    device: u32,
    handle: u32,
}

pub struct Preemption {
    /// What the driver asked for when it made a context. 0 is the kernel's default.
    mode: AtomicU32,
    was_on_gpu: AtomicBool,
    /// Only the restore thread takes it.
    made: Mutex<[Option<Object>; MOST_OBJECTS]>,
}

impl Preemption {
    pub fn new() -> Self {
        Self {
            mode: AtomicU32::new(0),
            was_on_gpu: AtomicBool::new(true),
            made: Mutex::new([None; MOST_OBJECTS]),
        }
    }

    /// After a request from any thread but the restore thread.
    ///
    /// # Safety
    /// The kernel must just have taken `arguments` with `request`.
    pub unsafe fn learn(&self, request: c_ulong, arguments: *const Control) {
        // SAFETY: the caller's promise. A control that succeeded has its own parameters.
        unsafe {
            if request == rm::CONTROL
                && let Control { command: rm::SET_PREEMPTION_MODE, status: 0, parameters, .. } =
                    arguments.read_unaligned()
                && let mode = parameters.cast::<PreemptionMode>().read_unaligned()
                && mode.flags & PreemptionMode::SETS_COMPUTE != 0
            {
                self.mode.store(mode.compute, SeqCst);
            }
        }
    }

    /// After a request from the restore thread.
    ///
    /// # Safety
    /// As for `learn`.
    pub unsafe fn remember(&self, descriptor: c_int, request: c_ulong, arguments: *const Allocation) {
        if request != rm::ALLOCATE {
            return;
        }
        // SAFETY: the caller's promise.
        let Allocation { client, parent, handle, class, parameters, status, .. } =
            unsafe { arguments.read_unaligned() };
        // SAFETY: a channel group that was made has parameters, whose fourth word is its engine.
        let computes =
            || parameters.is_null() || unsafe { parameters.add(3).read_unaligned() } <= rm::GRAPHICS_ENGINE;
        if status == 0
            && (class == rm::SUBDEVICE || class == rm::CHANNEL_GROUP && computes())
            && let Some(free) = self.made.lock().iter_mut().find(|place| place.is_none())
        {
            *free = Some(Object { descriptor, class, client, device: parent, handle });
        }
    }

    /// Between two steps, so before the program can launch anything. `ioctl` must pass its arguments to the kernel.
    pub fn set_again(&self, is_on_gpu: bool, ioctl: impl Fn(c_int, *mut Control) -> c_int) {
        let (mut made, compute) = (self.made.lock(), self.mode.load(SeqCst));
        // A checkpoint frees them all.
        if self.was_on_gpu.swap(is_on_gpu, SeqCst) && !is_on_gpu {
            made.fill(None);
        }
        if !is_on_gpu || compute == 0 {
            return;
        }
        while let Some(group) = made.iter_mut().find_map(|it| it.take_if(|it| it.class == rm::CHANNEL_GROUP))
        {
            let is_set =
                made.iter().flatten().filter(|it| it.class == rm::SUBDEVICE).rev().any(|subdevice| {
                    let mut mode = PreemptionMode::new(group.handle, compute);
                    let mut control = Control::set_preemption_mode(group.client, subdevice.handle, &mut mode);
                    (subdevice.client, subdevice.device) == (group.client, group.device)
                        && ioctl(group.descriptor, &mut control) == 0
                        && control.status == 0
                });
            if !is_set {
                log!(Info, "cannot turn compute preemption back on for channel group {:#x}", group.handle);
            }
        }
    }
}
