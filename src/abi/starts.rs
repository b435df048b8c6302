//! How a process learns that it has been started from a snapshot. The command finds this in the shim's data by its
//! mark, and counts the start there before any thread runs.

use std::sync::atomic::AtomicU32;

pub const MARK: [u8; 16] = *b"cuwake starts v1";

#[repr(C)]
pub struct Starts {
    pub mark: [u8; 16],
    pub count: AtomicU32,
    /// How many hooks the program has registered, and how many have run since the last start.
    pub hooks: AtomicU32,
    pub finished_hooks: AtomicU32,
}

#[test]
fn the_layout_is_the_one_that_snapshots_hold() {
    use std::mem::offset_of;
    let offsets = [offset_of!(Starts, count), offset_of!(Starts, hooks), offset_of!(Starts, finished_hooks)];
    assert_eq!((&MARK, offsets), (b"cuwake starts v1", [16, 20, 24]));
}
