//! The watched functions, and which address the program gets for each.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use crate::shim::intercept::gate::routes;
use crate::shim::intercept::loader::{self, LIBCUDA, LIBNVML, cached};

/// One exported function of the driver that we wrap.
pub struct Entry {
    /// With a NUL at its end.
    pub symbol: &'static str,
    /// What we hand out in place of the driver's function.
    pub wrapper: fn() -> usize,
    /// What linked imports bind to.
    pub export: fn() -> usize,
    pub driver: AtomicUsize,
    pub next: AtomicUsize,
}

impl Entry {
    fn name(&self) -> &[u8] {
        self.symbol.trim_end_matches('\0').as_bytes()
    }

    /// The driver's own definition.
    pub fn driver(&self) -> Option<usize> {
        let library = if self.symbol.starts_with("nvml") { &LIBNVML } else { &LIBCUDA };
        cached(&self.driver, || loader::quiet(library.handle()?, self.symbol))
    }

    /// What a linked import would have bound to without us: another preload's wrapper, or the driver's.
    pub fn next(&self) -> Option<usize> {
        // The driver's is found first, which keeps libcuda loaded for as long as we remember its addresses.
        // Behind the gate, libcuda's own symbol is our wrapper.
        let find = |driver| self.global().filter(|found| *found != (self.wrapper)()).or(driver);
        cached(&self.next, || find(self.driver()))
    }

    /// The definition behind ours in the global scope.
    pub fn global(&self) -> Option<usize> {
        loader::quiet(libc::RTLD_NEXT, self.symbol)
    }
}

pub struct Entries {
    pub all: &'static [&'static Entry],
    /// Unversioned names. If the driver has a variant of one that is not in `all`, `status` reports it.
    pub must_be_seen: &'static [&'static [u8]],
}

impl Entries {
    pub fn named(&self, name: &CStr) -> Option<&'static Entry> {
        let name = name.to_bytes();
        if !name.starts_with(b"cu") && !name.starts_with(b"nvml") {
            return None;
        }
        self.all.iter().copied().find(|entry| entry.name() == name)
    }

    /// What libcuda's symbol should be, now that `thunk` stands for the driver's own definition.
    pub fn in_front_of(&self, name: &CStr, thunk: usize) -> usize {
        let Some(entry) = self.named(name) else { return thunk };
        entry.driver.store(thunk, Release);
        (entry.wrapper)()
    }

    /// What to hand out for `function`, which `cuGetProcAddress` found for the unversioned `name`.
    pub fn substitute(&self, name: &CStr, function: usize) -> usize {
        let (function, name) = (routes::gated(name, function), name.to_bytes());
        let mut variants = self.all.iter().filter(|entry| entry.name().starts_with(name));
        if let Some(entry) = variants.find(|entry| entry.driver() == Some(function)) {
            return (entry.wrapper)();
        }
        // `function` is one of our wrappers when another preload stands between two of them.
        if self.must_be_seen.contains(&name) && !self.all.iter().any(|entry| (entry.wrapper)() == function) {
            super::went_unwatched();
        }
        function
    }
}
