//! What every layer uses. This file has the small system calls. All but `spawn` are safe on the restore thread.

pub mod fork;
pub mod log;
mod notifier;
pub mod process;
pub mod status;
pub mod timing;

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

pub use self::notifier::{Notifier, wait_while_equal};
use crate::os::cpus;

pub fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// Runs the shim's own work inside a hook: `errno` is kept, and a panic gives `None`.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let saved = errno();
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok();
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = saved };
    result
}

/// Runs a call that writes a pointer to `out`, and puts what `replace` makes of it there instead. Another thread
/// that watches `out` never sees the call's own answer.
///
/// # Safety
/// `out` must be null or writable.
pub unsafe fn intercept<T>(
    out: *mut usize,
    call: impl FnOnce(*mut usize) -> T,
    replace: impl FnOnce(usize) -> usize,
) -> T {
    const UNWRITTEN: usize = usize::MAX;
    let mut answer = UNWRITTEN;
    let result = call(if out.is_null() { out } else { &raw mut answer });
    if answer != UNWRITTEN {
        let replaced = if answer == 0 { None } else { catch_panic(|| replace(answer)) };
        // SAFETY: the caller's promise.
        unsafe { out.write(replaced.unwrap_or(answer)) };
    }
    result
}

/// The page faults of the whole process so far.
pub fn page_faults() -> u64 {
    // SAFETY: zeros are a valid `rusage`, and the kernel writes only to it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
}

/// 4 KiB, or up to 64 on Arm.
pub fn base_page() -> usize {
    // SAFETY: getauxval only reads.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

pub fn thread_id() -> i32 {
    // SAFETY: gettid takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

/// Starts a thread with every signal blocked, so that it takes none meant for the program.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: zeros are a valid set.
    let (mut all, mut before): (libc::sigset_t, libc::sigset_t) = unsafe { std::mem::zeroed() };
    // SAFETY: both sets are ours, and the caller's mask is put back below.
    unsafe {
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
    }
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(|| {
        // The thread that started CUDA may be pinned to one CPU, and we would inherit that.
        cpus::affinity().inspect(cpus::run_this_thread_on);
        body();
    });
    // SAFETY: `before` is the mask that the kernel gave us.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    thread
}

/// Faults pages in and leaves their bytes as they are. Returns false where a store would raise `SIGBUS`, and
/// before Linux 5.14.
pub fn populate(pages: &mut [u8]) -> bool {
    let start = pages.as_mut_ptr().expose_provenance();
    populate_range(start..start + pages.len())
}

/// As `populate`, for pages that other threads may be writing to.
pub fn populate_range(addresses: std::ops::Range<usize>) -> bool {
    // Each call covers one huge page, since it blocks every `mmap` in the program while it runs.
    addresses.clone().step_by(2 << 20).all(|start| {
        // SAFETY: this advice changes no byte.
        unsafe {
            libc::madvise(start as _, (addresses.end - start).min(2 << 20), libc::MADV_POPULATE_WRITE) == 0
        }
    })
}

/// Faults pages in with stores, where `populate` is refused. Not for hugetlb pages, where a store may raise `SIGBUS`.
pub fn touch(pages: &mut [u8]) {
    for page in pages.chunks_mut(4096) {
        // A read would map the shared zero page first, so this must be one write that changes nothing.
        // SAFETY: the byte is borrowed exclusively.
        unsafe { std::sync::atomic::AtomicU8::from_ptr(page.as_mut_ptr()) }
            .fetch_add(std::hint::black_box(0), SeqCst);
    }
}

/// Raises the soft limit on open files, as far as it may, if fewer than `wanted` may be left.
pub fn make_descriptors_spare(wanted: libc::rlim_t) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes only `limit`, and the others take no pointer.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) != 0 || limit.rlim_cur == limit.rlim_max {
            return;
        }
        // The kernel gives out the lowest free number, so the process is short only if one of the highest is in use.
        let last = limit.rlim_cur.saturating_sub(wanted)..limit.rlim_cur;
        if last.into_iter().any(|number| libc::fcntl(number as i32, libc::F_GETFD) >= 0) {
            limit.rlim_cur = limit.rlim_max.min(limit.rlim_cur + wanted);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
