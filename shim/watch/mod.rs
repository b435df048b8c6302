//! Sees a few CUDA calls, however the program reaches them: a linked import, `dlsym` or `cuGetProcAddress`.
//!
//! The driver always resolves the name itself. Only an answer that is exactly one of the entry points in
//! `calls` is replaced, so every version and stream flag gets the variant that it would get without us.

mod calls;
mod contexts;
mod dlsym;
mod hazards;
pub mod managed;

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libloading::os::unix::Library;
use once_cell::race::OnceBox;

use super::Shim;
use super::gate::routes;
use super::log::note;
use crate::abi::cuda;
use crate::abi::page::Note;

static UNWATCHED: AtomicBool = AtomicBool::new(false);

/// One exported function of the driver that we wrap.
pub struct Entry {
    /// With a NUL at its end.
    symbol: &'static str,
    /// What we hand out in place of the driver's function.
    wrapper: fn() -> usize,
    /// What linked imports bind to.
    export: fn() -> usize,
    driver: AtomicUsize,
    next: AtomicUsize,
}

impl Entry {
    fn name(&self) -> &[u8] {
        self.symbol.trim_end_matches('\0').as_bytes()
    }

    fn named(name: &CStr) -> Option<&'static Self> {
        let name = name.to_bytes();
        if !name.starts_with(b"cu") && !name.starts_with(b"nvml") {
            return None;
        }
        calls::ALL.iter().copied().find(|entry| entry.name() == name)
    }

    /// The driver's own definition.
    fn driver(&self) -> Option<usize> {
        let library = if self.symbol.starts_with("nvml") { &LIBNVML } else { &LIBCUDA };
        cached(&self.driver, || dlsym::quiet(library.handle()?, self.symbol))
    }

    /// What a linked import would have bound to without us: another preload's wrapper, or the driver's.
    fn next(&self) -> Option<usize> {
        // The driver's is found first, which keeps libcuda loaded for as long as we remember its addresses.
        // Behind the gate, libcuda's own symbol is our wrapper.
        let find = |driver| self.global().filter(|found| *found != (self.wrapper)()).or(driver);
        cached(&self.next, || find(self.driver()))
    }

    /// The definition behind ours in the global scope.
    fn global(&self) -> Option<usize> {
        dlsym::quiet(libc::RTLD_NEXT, self.symbol)
    }
}

/// Takes no lock, since a caller may hold the loader's.
fn cached(cell: &AtomicUsize, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
    match cell.load(Acquire) {
        // The search may start libcuda, and so have `in_front_of` fill the cell first.
        0 => super::sys::shielded(find)?
            .map(|found| cell.compare_exchange(0, found, Release, Acquire).err().unwrap_or(found)),
        known => Some(known),
    }
}

struct DriverLibrary(&'static str, AtomicUsize);

static LIBCUDA: DriverLibrary = DriverLibrary(cuda::LIBRARY, AtomicUsize::new(0));
static LIBNVML: DriverLibrary = DriverLibrary(cuda::NVML_LIBRARY, AtomicUsize::new(0));

impl DriverLibrary {
    /// Never loads the library, and keeps it loaded once the program has.
    fn handle(&self) -> Option<*mut c_void> {
        // SAFETY: with RTLD_NOLOAD, only constructors that were about to run anyway can run.
        let open = || unsafe { Library::open(Some(self.0), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
        cached(&self.1, || Some(open()?.into_raw() as usize)).map(|handle| handle as *mut c_void)
    }
}

pub fn libcuda() -> Option<&'static Library> {
    static LIBRARY: OnceBox<std::mem::ManuallyDrop<Library>> = OnceBox::new();
    let handle = LIBCUDA.handle()?;
    // SAFETY: the handle came from dlopen, and is never closed.
    Some(LIBRARY.get_or_init(|| Box::new(std::mem::ManuallyDrop::new(unsafe { Library::from_raw(handle) }))))
}

pub fn address_in_libcuda() -> Option<usize> {
    routes::driver_function(c"cuInit").or_else(|| Entry::named(c"cuInit")?.driver())
}

/// What libcuda's symbol should be, now that `thunk` stands for the driver's own definition.
pub fn in_front_of(name: &CStr, thunk: usize) -> usize {
    let Some(entry) = Entry::named(name) else { return thunk };
    entry.driver.store(thunk, Release);
    (entry.wrapper)()
}

/// What to hand out for `function`, which `cuGetProcAddress` found for the unversioned `name`.
fn substitute(name: &CStr, function: usize) -> usize {
    let (function, name) = (routes::gated(name, function), name.to_bytes());
    let mut variants = calls::ALL.iter().filter(|entry| entry.name().starts_with(name));
    if let Some(entry) = variants.find(|entry| entry.driver() == Some(function)) {
        return (entry.wrapper)();
    }
    // A wrapper comes back here when another preload stands between two of ours.
    if calls::MUST_BE_SEEN.contains(&name) && !calls::ALL.iter().any(|entry| (entry.wrapper)() == function) {
        went_unwatched();
    }
    function
}

fn went_unwatched() {
    UNWATCHED.store(true, Relaxed);
    report_unwatched();
}

/// Most look-ups come before `cuInit`, when there is no status page yet.
pub fn report_unwatched() {
    if let Some(shim) = Shim::get().filter(|_| UNWATCHED.load(Relaxed)) {
        note(shim.status, Note::UnwatchedCalls);
    }
}
