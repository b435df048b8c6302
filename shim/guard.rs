//! Makes a restore wait for GPU memory, whoever asked for it. The driver gives a process up for good when one of a
//! restore's allocations fails, so the `ioctl` hook repeats the request until it fits.
//!
//! Everything here runs on the driver's restore thread, so nothing allocates.

use std::ffi::{c_int, c_ulong};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use super::log::log;
use crate::common::cuda::{self, State};
use crate::common::page::{Field, Note, Page};

/// `NV_ERR_NO_MEMORY`. The layouts below are those of `nvos.h` and `uvm_ioctl.h` in NVIDIA's open kernel modules.
const NO_MEMORY: u32 = 0x51;
const RM_ALLOC: c_ulong = 0x2b;
/// `NV01_ROOT`, `NV01_ROOT_NON_PRIV` and `NV01_ROOT_CLIENT`: the first object of a new connection to the kernel.
const CLIENT_CLASSES: [u32; 3] = [0, 1, 0x41];
const MOST_RM_WORDS: usize = 64;
const RETRY: Duration = Duration::from_millis(10);

pub struct Guard {
    status: &'static Page,
    /// Two of nvidia-uvm's requests have an entry for each possible GPU, so their size may change with the driver.
    knows_large_requests: bool,
    /// The address of the staging buffer while there is one.
    staging: AtomicUsize,
    /// A checkpoint must not wait: the memory that it lacks may be the process's own.
    is_restoring: AtomicBool,
}

/// A request that can run out of memory, in 32-bit words.
struct Layout {
    status: usize,
    /// How many the kernel may overwrite when it fails, apart from the status.
    overwritten: usize,
}

impl Guard {
    pub fn new(status: &'static Page, cuda_version: c_int) -> Self {
        Self {
            status,
            knows_large_requests: cuda_version <= cuda::TESTED_VERSION,
            staging: AtomicUsize::new(0),
            is_restoring: AtomicBool::new(false),
        }
    }

    pub fn staging_mapped(&self, address: usize, length: usize) {
        self.staging.store(address, SeqCst);
        self.is_restoring.store(false, SeqCst);
        self.status.set(Field::GuardedBytes, length as u64);
    }

    pub fn unmapped(&self, address: usize) {
        if self.staging.compare_exchange(address, 0, SeqCst, SeqCst).is_ok() {
            self.is_restoring.store(false, SeqCst);
            self.status.set(Field::GuardedBytes, 0);
        }
    }

    /// Makes the request through `call`, and again for as long as a restore's memory does not fit.
    ///
    /// # Safety
    /// `arguments` must be what the driver passes with `request`.
    pub unsafe fn ioctl(&self, request: c_ulong, arguments: *mut u32, call: impl Fn() -> c_int) -> c_int {
        let is_watched = self.staging.load(SeqCst) != 0 && !arguments.is_null() && arguments.is_aligned();
        let Some(layout) = self.layout_of(request).filter(|_| is_watched) else { return call() };
        let mut original = [0; MOST_RM_WORDS];
        // SAFETY: the layout lies within the caller's arguments.
        unsafe { arguments.copy_to(original.as_mut_ptr(), layout.overwritten) };
        // The checkpoint has closed the old connection, so a new one is the start of a restore.
        if request & 0xff == RM_ALLOC && request > 0xff && CLIENT_CLASSES.contains(&original[3]) {
            self.is_restoring.store(true, SeqCst);
        }
        let mut result = call();
        // SAFETY: as above.
        let lacks_memory =
            |result| result == 0 && unsafe { arguments.add(layout.status).read() } == NO_MEMORY;
        if !self.is_restoring.load(SeqCst) || !lacks_memory(result) {
            return result;
        }
        let state = self.status.state();
        self.status.set_state(State::Restoring);
        self.status.note(Note::WaitsForMemory);
        log!(Info, "{}", Note::WaitsForMemory.explanation());
        while lacks_memory(result) {
            std::thread::sleep(RETRY);
            // SAFETY: as above.
            unsafe {
                arguments.copy_from(original.as_ptr(), layout.overwritten);
                arguments.add(layout.status).write(0);
            }
            result = call();
        }
        self.status.withdraw(Note::WaitsForMemory);
        self.status.set_state(state);
        result
    }

    fn layout_of(&self, request: c_ulong) -> Option<Layout> {
        // nvidia-uvm's requests are bare numbers. The resource manager's have the type 'F', and carry their size.
        let uvm = |status| Some(Layout { status, overwritten: 0 });
        let words = (request >> 16 & 0x3fff) as usize / 4;
        let rm = |status| {
            let is_plausible = request >> 8 & 0xff == c_ulong::from(b'F') && words <= MOST_RM_WORDS;
            (is_plausible && status < words).then_some(Layout { status, overwritten: words })
        };
        match (request, request & 0xff) {
            (25, _) => uvm(7),                                 // UVM_REGISTER_GPU_VASPACE
            (27, _) => uvm(12),                                // UVM_REGISTER_CHANNEL
            (29 | 65 | 74, _) => uvm(8), // UVM_ENABLE_PEER_ACCESS, _MAP_DYNAMIC_PARALLELISM_REGION, _MAP_EXTERNAL_SPARSE
            (37, _) => uvm(9),           // UVM_REGISTER_GPU
            (33, _) if self.knows_large_requests => uvm(2315), // UVM_MAP_EXTERNAL_ALLOCATION
            (68, _) if self.knows_large_requests => uvm(2310), // UVM_ALLOC_SEMAPHORE_POOL
            (_, RM_ALLOC) => rm(if words == 12 { 10 } else { 7 }),
            (_, 0x2a) => rm(7),                     // NV_ESC_RM_CONTROL
            (_, 0x4a) => rm(5),                     // NV_ESC_RM_VID_HEAP_CONTROL
            (_, 0x27 | 0x4e) => rm(10),             // NV_ESC_RM_ALLOC_MEMORY, _MAP_MEMORY
            (_, 0x57) => rm(words.wrapping_sub(2)), // NV_ESC_RM_MAP_MEMORY_DMA
            _ => None,
        }
    }
}
