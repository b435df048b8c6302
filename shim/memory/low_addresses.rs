//! Finds the low addresses that the driver wants for its own buffers in each checkpoint and restore.
//!
//! It asks with a hint at the bottom of the address space. Once that page is taken, the kernel answers from the top,
//! and the driver reads all of `/proc/self/maps` before each new guess: 11 times a step, which is 32 ms in vLLM.

use std::ffi::{c_int, c_void};

use crate::shim::sys;

/// The usual lower limit of a mapping.
const LOWEST: usize = 64 << 10;
/// The driver's buffers here come to a few pages.
const END: usize = 1 << 20;
const RESERVATION: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

pub fn are_wanted(hint: usize, protection: c_int, flags: c_int) -> bool {
    (1..=LOWEST).contains(&hint) && protection == libc::PROT_NONE && flags == RESERVATION
}

/// Replaces the kernel's reservation with one at a low address, unless it is low already. Either is a valid answer to
/// a hint.
///
/// # Safety
/// `start` must be the result of a reservation of `length` bytes, which nobody else knows of yet.
pub unsafe fn lower(start: *mut c_void, length: usize) -> *mut c_void {
    if start == libc::MAP_FAILED || (start as usize) < END {
        return start;
    }
    // SAFETY: the caller's promise.
    reserve(length).inspect(|_| _ = unsafe { libc::munmap(start, length) }).unwrap_or(start)
}

fn reserve(length: usize) -> Option<*mut c_void> {
    (LOWEST..END.saturating_sub(length)).step_by(sys::base_page()).find_map(|hint| {
        // SAFETY: without MAP_FIXED the mapping is new, and it is unmapped only while nobody else knows of it.
        unsafe {
            let start = libc::mmap(hint as *mut c_void, length, libc::PROT_NONE, RESERVATION, -1, 0);
            if start != libc::MAP_FAILED && start as usize != hint {
                libc::munmap(start, length);
            }
            (start as usize == hint).then_some(start)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_lie_low_and_apart() {
        let length = 9 * sys::base_page() / 4;
        let [first, second] = [(); 2].map(|()| reserve(length).unwrap() as usize);
        assert!(LOWEST <= first && first + length <= second && second + length <= END);
        assert_eq!([END, 0].map(reserve), [None, None]);
    }

    #[test]
    fn only_a_reservation_hinted_at_the_bottom_is_moved() {
        assert!(are_wanted(4096, libc::PROT_NONE, RESERVATION));
        assert!(!are_wanted(0, libc::PROT_NONE, RESERVATION));
        assert!(!are_wanted(2 << 20, libc::PROT_NONE, RESERVATION));
        assert!(!are_wanted(4096, libc::PROT_READ, RESERVATION));
        assert!(!are_wanted(LOWEST, libc::PROT_NONE, RESERVATION | libc::MAP_FIXED));
    }
}
