//! Sees managed memory by its mappings, so that it counts however it was made: a module's `__managed__` variables
//! make no call that could be watched.
//!
//! nvidia-uvm takes only mappings whose offset equals their address. Each is managed memory, except a context's
//! semaphore pool, which the driver announces with an `ioctl` first.

use std::cell::Cell;
use std::ffi::c_ulong;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::abi::page::{Hazard, Page};

const UVM_ALLOC_SEMAPHORE_POOL: c_ulong = 68;

static RANGES: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
/// False while `RANGES` is empty, so that most programs, and their restore threads, never take its lock.
static HAS_ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static SEMAPHORE_POOL: Cell<usize> = const { Cell::new(0) };
}

/// # Safety
/// `arguments` must be what the driver passes with `request`.
pub unsafe fn before_ioctl(request: c_ulong, arguments: *const usize) {
    if request == UVM_ALLOC_SEMAPHORE_POOL && !arguments.is_null() {
        // SAFETY: that request starts with the pool's address.
        SEMAPHORE_POOL.set(unsafe { arguments.read_unaligned() });
    }
}

/// After libcuda has mapped a file from `offset` at `range`.
pub fn mapped(status: &Page, range: Range<usize>, offset: usize) {
    if offset == range.start && SEMAPHORE_POOL.replace(0) != range.start {
        let mut ranges = RANGES.lock();
        ranges.push(range);
        if !HAS_ANY.swap(true, SeqCst) {
            status.count_hazard(Hazard::Managed, 1);
        }
    }
}

/// Before libcuda unmaps `gone` or maps over it. Afterwards the addresses may be another thread's already.
pub fn unmapping(status: &Page, gone: Range<usize>) {
    if !HAS_ANY.load(SeqCst) {
        return;
    }
    let mut ranges = RANGES.lock();
    let rest =
        |range: &Range<usize>| [range.start..range.end.min(gone.start), range.start.max(gone.end)..range.end];
    *ranges = ranges.iter().flat_map(rest).filter(|range| !range.is_empty()).collect();
    if ranges.is_empty() && HAS_ANY.swap(false, SeqCst) {
        status.count_hazard(Hazard::Managed, -1);
    }
}
