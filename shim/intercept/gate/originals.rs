//! libcuda's functions as they were before `routes` put thunks in their place.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Range;

use once_cell::race::OnceBox;

use crate::os::elf::Object;

pub(super) struct Driver {
    pub object: Object,
    pub code: Range<usize>,
    pub functions: BTreeMap<&'static CStr, usize>,
    /// True for a call that must not reach the driver without its wrapper.
    pub needs_wrapper: fn(&CStr) -> bool,
}

/// Set only if the direct engine was chosen when libcuda was loaded.
pub(super) static DRIVER: OnceBox<Driver> = OnceBox::new();

/// The function itself, which no gate holds.
pub fn driver_function(name: &CStr) -> Option<usize> {
    DRIVER.get()?.functions.get(name).copied()
}

pub(super) fn is_driver_code(address: usize) -> bool {
    DRIVER.get().is_some_and(|driver| driver.code.contains(&address))
}
