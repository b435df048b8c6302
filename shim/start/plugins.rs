//! What a program's own code may call. `docs/checkpoint.md` and `docs/snapshots.md` describe it.

use std::ffi::c_int;

use crate::shim::control::cache;
use crate::shim::intercept::starts;

/// Blocks until a command asks the program to drop its cache, and returns the request's number.
#[unsafe(no_mangle)]
extern "C" fn cuwake_wait_for_cache_request() -> c_int {
    cache::wait_for_request()
}

/// `answer` is 0 for dropped, 1 for busy, and 2 for failed.
#[unsafe(no_mangle)]
extern "C" fn cuwake_answer_cache_request(request: c_int, answer: c_int) {
    cache::answer(request, answer);
}

/// Has `hook` called, on a thread of its own, each time that this process is started from a snapshot. Returns 0, or an
/// `errno`.
#[unsafe(no_mangle)]
extern "C" fn cuwake_on_start(hook: extern "C" fn()) -> c_int {
    starts::add_hook(hook).map_or_else(|error| error.raw_os_error().unwrap_or(libc::EAGAIN), |()| 0)
}
