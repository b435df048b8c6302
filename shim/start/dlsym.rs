//! The exported `dlsym`.
//!
//! libc takes the scope of `RTLD_NEXT` and `RTLD_DEFAULT` from its return address, so the hook picks a
//! function and jumps to it with the caller's frame untouched.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use super::calls::WATCHED;
use crate::shim::intercept::gate::routes;
use crate::shim::intercept::loader::{Dlsym, next_dlsym, quiet};
use crate::shim::intercept::watch::entry::Entry;
use crate::shim::sys::catch_panic;

/// Passes through unless the name is a watched function and the search would not find our export by itself.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "mov rdx, [rsp]", "push rdi", "push rsi", "push rax",
        "call {route}",
        "pop rcx", "pop rsi", "pop rdi",
        "jmp rax",
        route = sym route,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]",
        "mov x2, x30", "bl {route}",
        "mov x16, x0",
        "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32",
        "br x16",
        route = sym route,
    );
}

unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, caller: *const c_void) -> Dlsym {
    // SAFETY: dlsym's caller passes a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let entry = name.inspect(|name| routes::before_look_up(name)).and_then(|name| WATCHED.named(name));
    let scope_matters = handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT;
    match entry {
        None => next_dlsym(),
        // These searches find our export without help.
        Some(entry) if scope_matters && is_visible_to(caller, entry) => next_dlsym(),
        Some(_) => find_watched,
    }
}

/// Whether the code at `caller` would find the function without us: globally, or among its own dependencies.
fn is_visible_to(caller: *const c_void, entry: &Entry) -> bool {
    // SAFETY: zeros are a valid `Dl_info`, and with RTLD_NOLOAD the handle only counts a loaded library.
    let among_dependencies = || unsafe {
        let mut object: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(caller, &mut object) == 0 {
            return false;
        }
        let handle = libc::dlopen(object.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let found =
            !handle.is_null() && quiet(handle, entry.symbol).is_some_and(|found| found != (entry.export)());
        if !handle.is_null() {
            libc::dlclose(handle);
        }
        found
    };
    catch_panic(|| entry.global().is_some() || (entry.driver().is_some() && among_dependencies()))
        .unwrap_or(true)
}

unsafe extern "C" fn find_watched(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: dlsym's own arguments, and `route` has checked the name.
    let (entry, find) =
        (WATCHED.named(unsafe { CStr::from_ptr(name) }), |handle| unsafe { next_dlsym()(handle, name) });
    // Our own look-ups come first, so that `dlerror` afterwards describes the caller's look-up.
    let Some((entry, driver, global)) = entry.map(|entry| (entry, entry.driver(), entry.global())) else {
        return find(handle);
    };
    match find(handle) as usize {
        found if Some(found) == driver => (entry.wrapper)() as *mut c_void,
        // Only our export is in that scope, so the name must stay missing.
        found if found == (entry.export)() && global.is_none() => std::hint::black_box(find(libc::RTLD_NEXT)),
        found => found as *mut c_void,
    }
}

/// Resolves early, so that the pass-through path looks nothing up. Another library's constructor may still
/// get there first.
#[ctor::ctor]
fn resolve_at_load() {
    next_dlsym();
}
