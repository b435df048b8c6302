//! Passes a command's request to drop a cache on to a thread of the program, such as the vLLM plugin's.

use std::ffi::c_int;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::abi::protocol::CacheAnswer;

static REQUESTS: Mutex<Requests> = Mutex::new(Requests { listener: 0, asked: 0, answered: 0, answer: 0 });
static CHANGED: Condvar = Condvar::new();

/// Requests are numbered, so that a late answer is not taken for a later one's.
struct Requests {
    /// The process that has waited for one, which a forked child is not.
    listener: u32,
    asked: c_int,
    answered: c_int,
    answer: c_int,
}

pub fn wait_for_request() -> c_int {
    let mut requests = REQUESTS.lock();
    requests.listener = std::process::id();
    CHANGED.wait_while(&mut requests, |requests| requests.asked == requests.answered);
    requests.asked
}

pub fn answer(request: c_int, answer: c_int) {
    let mut requests = REQUESTS.lock();
    (requests.answered, requests.answer) = (request, answer);
    CHANGED.notify_all();
}

pub(super) fn ask(patience: Duration) -> CacheAnswer {
    let Some(mut requests) = REQUESTS.try_lock_for(patience).filter(|it| it.listener == std::process::id())
    else {
        return CacheAnswer::NoListener;
    };
    requests.asked = requests.asked.wrapping_add(1);
    CHANGED.notify_all();
    CHANGED.wait_while_for(&mut requests, |requests| requests.asked != requests.answered, patience);
    match requests.answer {
        _ if requests.asked != requests.answered => CacheAnswer::Busy,
        0 => CacheAnswer::Dropped,
        1 => CacheAnswer::Busy,
        _ => CacheAnswer::Failed,
    }
}
