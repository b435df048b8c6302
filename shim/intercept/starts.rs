//! What happens in a process when it is started from a snapshot: OpenSSL reseeds, and the program's hooks run.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::starts::{MARK, Starts};
use crate::os::elf::Object;
use crate::shim::sys;

/// No pid has more bits.
const PID_BITS: u32 = 22;

static STARTS: Starts = Starts {
    mark: MARK,
    count: AtomicU32::new(0),
    hooks: AtomicU32::new(0),
    finished_hooks: AtomicU32::new(0),
};

/// Each of OpenSSL's generators reseeds when `getpid` changes, since that means a fork. A start keeps the pid, so
/// libcrypto is given one that changes with each start.
pub fn library_starts(library: Object) {
    extern "C" fn fork_id() -> c_int {
        // SAFETY: it takes nothing, and cannot fail.
        let pid = unsafe { libc::syscall(libc::SYS_getpid) } as u32;
        // The command writes it, which the compiler cannot know.
        (pid ^ std::hint::black_box(&STARTS).count.load(SeqCst) << PID_BITS) as c_int
    }
    if library.soname().is_some_and(|name| name.to_bytes().starts_with(b"libcrypto")) {
        for slot in library.imports().filter(|import| import.name == c"getpid").filter_map(|it| it.slot) {
            // SAFETY: it has the same type, and libcrypto only compares the number and mixes it into seeds.
            unsafe { slot.rebind(fork_id as *const () as usize) };
        }
    }
}

/// Starts a thread that calls `hook` after each start.
pub fn add_hook(hook: extern "C" fn()) -> io::Result<()> {
    extern "C" fn forget_hooks() {
        STARTS.hooks.store(0, SeqCst);
    }
    let mut seen = STARTS.count.load(SeqCst);
    sys::spawn("cuwake-on-start", move || {
        loop {
            sys::wait_while_equal(&STARTS.count, seen);
            let count = STARTS.count.load(SeqCst);
            if std::mem::replace(&mut seen, count) != count {
                hook();
                STARTS.finished_hooks.fetch_add(1, SeqCst);
            }
        }
    })?;
    if STARTS.hooks.fetch_add(1, SeqCst) == 0 {
        // SAFETY: the handler only stores to an atomic, and the shim is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(forget_hooks)) };
    }
    Ok(())
}
