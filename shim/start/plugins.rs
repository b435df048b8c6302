//! What a program's own code may call. `docs/checkpoint.md` describes it.

use std::ffi::c_int;

use crate::shim::control::cache;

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
