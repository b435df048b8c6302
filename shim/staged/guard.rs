//! Makes a restore wait for GPU memory, whoever asked for it. The driver gives a process up for good when one of a
//! restore's allocations fails, so the `ioctl` hook repeats the request until it fits.
//!
//! Everything here runs on the driver's restore thread, so nothing allocates.

use std::ffi::{c_int, c_ulong};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::Duration;

use crate::abi::cuda::{self, State};
use crate::abi::page::{Field, Hazard, Note, Page};
use crate::abi::rm::{self, Allocation, CHANNEL_GROUP, NO_MEMORY};
use crate::shim::sys;
use crate::shim::sys::log::log;

/// The low byte of `rm::ALLOCATE`, and of its shorter form.
const RM_ALLOC: c_ulong = 0x2b;
/// What a channel group took on an H200. A checkpoint needs as much free, so asking for it cannot wait for ever.
const CHANNEL_GROUP_BYTES: u32 = 4 << 20;
const MOST_RM_WORDS: usize = 64;
/// A restore opens 11 to 18 files for each GPU, and is lost if it cannot.
const SPARE_DESCRIPTORS: u64 = 40;
const RETRY: Duration = Duration::from_millis(10);

pub struct Guard {
    status: &'static Page,
    /// A later driver may lay its requests out differently, or bring imported memory back.
    pub is_known_driver: bool,
    /// The address of the staging buffer while there is one.
    staging: AtomicUsize,
    /// The request under way found the process checkpointed. A checkpoint must not wait, since the memory that it
    /// lacks may be the process's own.
    is_restoring: AtomicBool,
    /// The first descriptor that the restore thread polls when it is idle.
    idle_descriptor: AtomicI32,
}

/// A request that can run out of memory, in 32-bit words, as in `nvos.h` and `uvm_ioctl.h` of NVIDIA's open kernel modules.
struct Layout {
    status: usize,
    /// How many the kernel may overwrite when it fails, apart from the status.
    overwritten: usize,
}

impl Guard {
    pub fn new(status: &'static Page, cuda_version: c_int) -> Self {
        Self {
            status,
            is_known_driver: cuda_version <= cuda::TESTED_VERSION,
            staging: AtomicUsize::new(0),
            is_restoring: AtomicBool::new(false),
            idle_descriptor: AtomicI32::new(-1),
        }
    }

    /// True if another tool has asked for a checkpoint that the driver would take and then never restore. Failing the
    /// staging buffer's `mmap` is the one way to decline it. The process then runs on, but takes no later checkpoint.
    pub fn declines_checkpoint(&self) -> bool {
        let would_be_lost = [Hazard::IpcImport, Hazard::VmmImport, Hazard::HostVmm]
            .into_iter()
            .any(|kind| self.status.has_hazard(kind));
        let declines = (would_be_lost && self.is_known_driver || self.status.has_hazard(Hazard::Shared))
            && self.status.get(Field::OwnCheckpoint) == 0;
        if declines {
            log!(
                Error,
                "declined a checkpoint, since the driver cannot bring shared memory back; `cuwake status` says more"
            );
        }
        declines
    }

    pub fn staging_mapped(&self, address: usize, length: usize) {
        self.staging.store(address, SeqCst);
        // A driver that waits in another way cannot be guarded.
        if self.idle_descriptor.load(SeqCst) >= 0 {
            self.status.set(Field::GuardedBytes, length as u64);
        }
    }

    pub fn unmapped(&self, address: usize) {
        if self.staging.compare_exchange(address, 0, SeqCst, SeqCst).is_ok() {
            self.status.set(Field::GuardedBytes, 0);
        }
    }

    /// Before a `poll` without a timeout. True if the request that has ended may have been a restore.
    pub fn ends_restore(&self, first_descriptor: c_int) -> bool {
        self.is_restoring.load(SeqCst) && self.idle_descriptor.load(SeqCst) == first_descriptor
    }

    /// After a `poll` without a timeout. That is how the thread waits for a request, and the only sign of where a
    /// restore ends: it goes on allocating after it has unmapped the staging buffer.
    pub fn polled(&self, first_descriptor: c_int) {
        let learnt = self.idle_descriptor.compare_exchange(-1, first_descriptor, SeqCst, SeqCst);
        if learnt.is_ok() || learnt == Err(first_descriptor) {
            let is_checkpointed = self.staging.load(SeqCst) != 0;
            self.is_restoring.store(is_checkpointed, SeqCst);
            if is_checkpointed {
                sys::catch_panic(|| {
                    sys::make_descriptors_spare(SPARE_DESCRIPTORS * self.status.gpu_count().max(1))
                });
            }
        }
    }

    /// Makes the request through `call`, and again for as long as a restore's memory does not fit.
    ///
    /// # Safety
    /// `arguments` must be what the driver passes with `request`, and `call` an `ioctl` on the same descriptor.
    pub unsafe fn ioctl(
        &self,
        request: c_ulong,
        arguments: *mut u32,
        call: impl Fn(c_ulong, *mut u32) -> c_int,
    ) -> c_int {
        let is_watched = self.is_restoring.load(SeqCst) && !arguments.is_null() && arguments.is_aligned();
        let Some(layout) = self.layout_of(request).filter(|_| is_watched) else {
            return call(request, arguments);
        };
        let mut original = [0; MOST_RM_WORDS];
        // SAFETY: the layout lies within the caller's arguments.
        unsafe { arguments.copy_to(original.as_mut_ptr(), layout.overwritten) };
        if let (rm::ALLOCATE, [client, device, _, CHANNEL_GROUP, ..]) = (request, original) {
            self.wait_until(|| has_room_for_channel_group(client, device, &call));
            return call(request, arguments);
        }
        let (mut result, mut is_first) = (0, true);
        // SAFETY: as above.
        self.wait_until(|| unsafe {
            if !std::mem::take(&mut is_first) {
                arguments.copy_from(original.as_ptr(), layout.overwritten);
                arguments.add(layout.status).write(0);
            }
            result = call(request, arguments);
            result != 0 || arguments.add(layout.status).read() != NO_MEMORY
        });
        result
    }

    fn wait_until(&self, mut fits: impl FnMut() -> bool) {
        if fits() {
            return;
        }
        let state = self.status.state();
        self.status.set_state(State::Restoring);
        self.status.note(Note::WaitsForMemory);
        log!(Info, "{}", Note::WaitsForMemory.explanation());
        while !fits() {
            std::thread::sleep(RETRY);
        }
        self.status.withdraw(Note::WaitsForMemory);
        self.status.set_state(state);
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
            (25, _) => uvm(7),                            // UVM_REGISTER_GPU_VASPACE
            (27, _) => uvm(12),                           // UVM_REGISTER_CHANNEL
            (29 | 65 | 74, _) => uvm(8), // UVM_ENABLE_PEER_ACCESS, _MAP_DYNAMIC_PARALLELISM_REGION, _MAP_EXTERNAL_SPARSE
            (37, _) => uvm(9),           // UVM_REGISTER_GPU
            (33, _) if self.is_known_driver => uvm(2315), // UVM_MAP_EXTERNAL_ALLOCATION
            (68, _) if self.is_known_driver => uvm(2310), // UVM_ALLOC_SEMAPHORE_POOL
            (_, RM_ALLOC) => rm(if words == 12 { 10 } else { 7 }),
            (_, 0x2a) => rm(7),                     // NV_ESC_RM_CONTROL
            (_, 0x4a) => rm(5),                     // NV_ESC_RM_VID_HEAP_CONTROL
            (_, 0x27 | 0x4e) => rm(10),             // NV_ESC_RM_ALLOC_MEMORY, _MAP_MEMORY
            (_, 0x57) => rm(words.wrapping_sub(2)), // NV_ESC_RM_MAP_MEMORY_DMA
            _ => None,
        }
    }
}

/// A channel group that fails for lack of memory leaves its handle in the GPU's firmware, so that request cannot be
/// repeated. This allocates plain memory in its place, and frees it again.
fn has_room_for_channel_group(client: u32, device: u32, call: impl Fn(c_ulong, *mut u32) -> c_int) -> bool {
    #[repr(C, align(8))]
    struct Words<const N: usize>([u32; N]);
    // `NV_MEMORY_ALLOCATION_PARAMS`: any owner, pages that need not be contiguous, and the size.
    let mut memory = Words([0; MOST_RM_WORDS]);
    (memory.0[0], memory.0[6], memory.0[16]) = (1, 1 << 27, CHANNEL_GROUP_BYTES);
    let mut allocation = Allocation::new(client, device, 0, rm::DEVICE_MEMORY, memory.0.as_mut_ptr());
    let result = call(rm::ALLOCATE, (&raw mut allocation).cast());
    let Allocation { handle, status, .. } = allocation;
    if result == 0 && status == 0 {
        call(rm::FREE, [client, device, handle, 0].as_mut_ptr());
    }
    status != NO_MEMORY
}
