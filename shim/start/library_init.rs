//! The exported `__gmon_start__`, which puts the gate and the hooks for snapshots in place while libraries are loaded.

use std::arch::naked_asm;

use super::calls::WATCHED;
use crate::os::elf::Object;
use crate::shim::intercept::gate::routes::{self, Wrappers};
use crate::shim::intercept::{opens, starts};
use crate::shim::{direct, sys};

const WRAPPERS: Wrappers = Wrappers {
    before_gate: |name, thunk| WATCHED.in_front_of(name, thunk),
    behind_gate: direct::wrap,
    needs_wrapper: direct::must_see,
};

/// A library calls this profiling hook, if anyone defines it, first thing in its initialisation. So libcuda
/// gets here once the loader has bound everything, and before a library that needs it has run.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn __gmon_start__() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rdi, [rsp]", "jmp {next}", next = sym library_starts);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x0, x30", "b {next}", next = sym library_starts);
}

extern "C" fn library_starts(caller: usize) {
    // SAFETY: it is being loaded. Only libcuda is used after this call, and that is kept for good.
    let Some(library) = (unsafe { Object::containing(caller) }) else { return };
    routes::library_starts(library, &WRAPPERS);
    sys::catch_panic(|| {
        starts::library_starts(library);
        opens::library_starts(library);
    });
}
