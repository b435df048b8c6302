//! The shim's own questions to the dynamic loader. They bypass the exported `dlsym`.

use std::ffi::{c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use libloading::os::unix::Library;
use once_cell::race::OnceBox;

use crate::abi::cuda;
use crate::shim::sys;

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The value in `cell`, which `find` fills the first time. It takes no lock, since a caller may hold the loader's.
pub fn cached(cell: &AtomicUsize, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
    match cell.load(Acquire) {
        // The search may start libcuda, and so have `in_front_of` fill the cell first.
        0 => sys::catch_panic(find)?
            .map(|found| cell.compare_exchange(0, found, Release, Acquire).err().unwrap_or(found)),
        known => Some(known),
    }
}

pub struct DriverLibrary(&'static str, AtomicUsize);

pub static LIBCUDA: DriverLibrary = DriverLibrary(cuda::LIBRARY, AtomicUsize::new(0));
pub static LIBNVML: DriverLibrary = DriverLibrary(cuda::NVML_LIBRARY, AtomicUsize::new(0));

impl DriverLibrary {
    /// Never loads the library, and keeps it loaded once the program has.
    pub fn handle(&self) -> Option<*mut c_void> {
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

/// libc's own `dlsym`. It is looked up by symbol version, which no preload's wrapper has.
fn libc_dlsym() -> Dlsym {
    static FUNCTION: AtomicUsize = AtomicUsize::new(0);
    let oldest = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: both names are C strings.
    let find = || Some(unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), oldest.as_ptr()) } as usize);
    // SAFETY: every glibc has this symbol, with this type.
    unsafe { std::mem::transmute(cached(&FUNCTION, find).unwrap_or_default()) }
}

/// The next preload's `dlsym`, or else libc's.
pub fn next_dlsym() -> Dlsym {
    static FUNCTION: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: whatever is exported as dlsym has its type.
    let found = cached(&FUNCTION, || quiet(libc::RTLD_NEXT, "dlsym\0"))
        .map(|f| unsafe { std::mem::transmute::<usize, Dlsym>(f) });
    found.unwrap_or_else(libc_dlsym)
}

/// Our own look-up of a NUL-terminated name, which leaves no error for the program's `dlerror`.
pub fn quiet(handle: *mut c_void, symbol: &str) -> Option<usize> {
    debug_assert!(symbol.ends_with('\0'));
    // SAFETY: the handle is an open library's or RTLD_NEXT, and the name is terminated.
    unsafe {
        let found = libc_dlsym()(handle, symbol.as_ptr().cast());
        if found.is_null() {
            libc::dlerror();
        }
        Some(found as usize).filter(|found| *found != 0)
    }
}
