//! Lists the files that the program opens, if it was launched for an automatic snapshot. No other program's calls
//! come here. Nothing here allocates or locks, since a signal handler or the allocator may be the caller.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::SystemTime;

use once_cell::sync::OnceCell;

use super::loader;
use crate::abi::opens::{self, Use};
use crate::os::elf::Object;
use crate::shim::sys;

const LONGEST_PATH: usize = libc::PATH_MAX as usize;

/// A copy, since a program that retitles itself overwrites its environment.
static LIST: OnceCell<Option<[u8; LONGEST_PATH]>> = OnceCell::new();
static IS_OVER: AtomicBool = AtomicBool::new(false);

/// Where a function has its path.
#[derive(Clone, Copy)]
enum Shape {
    Open,
    OpenAt,
    Stream,
    Rename,
    RenameAt,
}

type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize) -> usize;

const FUNCTIONS: [(&str, Shape, Function); 13] = [
    ("open\0", Shape::Open, hook::<0>),
    ("open64\0", Shape::Open, hook::<1>),
    ("__open_2\0", Shape::Open, hook::<2>),
    ("__open64_2\0", Shape::Open, hook::<3>),
    ("openat\0", Shape::OpenAt, hook::<4>),
    ("openat64\0", Shape::OpenAt, hook::<5>),
    ("__openat_2\0", Shape::OpenAt, hook::<6>),
    ("__openat64_2\0", Shape::OpenAt, hook::<7>),
    ("fopen\0", Shape::Stream, hook::<8>),
    ("fopen64\0", Shape::Stream, hook::<9>),
    ("rename\0", Shape::Rename, hook::<10>),
    ("renameat\0", Shape::RenameAt, hook::<11>),
    ("renameat2\0", Shape::RenameAt, hook::<12>),
];
static ORIGINALS: [AtomicUsize; FUNCTIONS.len()] = [const { AtomicUsize::new(0) }; FUNCTIONS.len()];

/// The first library starts before the program can have a second thread, so the environment is read only then.
fn list() -> Option<&'static CStr> {
    let read = || {
        // SAFETY: the name is a C string, and so is a value.
        let path = unsafe { libc::getenv(opens::VARIABLE.as_ptr()).as_ref().map(|it| CStr::from_ptr(it)) }?;
        let mut copy = [0; LONGEST_PATH];
        (&mut copy[..]).write_all(path.to_bytes_with_nul()).ok().map(|()| copy)
    };
    CStr::from_bytes_until_nul(LIST.get_or_init(read).as_ref()?).ok().filter(|_| !IS_OVER.load(SeqCst))
}

pub fn library_starts(library: Object) {
    if list().is_none() || library.code().contains(&(library_starts as *const () as usize)) {
        return;
    }
    for import in library.imports().filter(|import| !import.is_variable) {
        let name = import.name.to_bytes_with_nul();
        if let Some(index) = FUNCTIONS.iter().position(|(known, ..)| known.as_bytes() == name)
            && let (Some(slot), (name, _, hook)) = (import.slot, FUNCTIONS[index])
            && loader::cached(&ORIGINALS[index], || loader::quiet(libc::RTLD_NEXT, name)).is_some()
        {
            // SAFETY: the hook passes on every register that any of these takes an argument in.
            unsafe { slot.rebind(hook as usize) };
        }
    }
}

/// A thread may be cancelled inside the original, which unwinds through this.
unsafe extern "C-unwind" fn hook<const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> usize {
    let time = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as i64);
    // SAFETY: it was found before this hook was put in its place, and gets the caller's arguments.
    let result =
        unsafe { std::mem::transmute::<usize, Function>(ORIGINALS[INDEX].load(SeqCst))(a, b, c, d, e) };
    let by_flags = |flags| match flags as c_int & (libc::O_ACCMODE | libc::O_TRUNC) {
        libc::O_RDONLY => Use::Read,
        libc::O_RDWR => Use::Update,
        _ => Use::Overwrite,
    };
    let by_mode = |mode: &[u8]| match (mode.first(), mode.contains(&b'+')) {
        (Some(b'r'), false) => Use::Read,
        (Some(b'r' | b'a'), true) => Use::Update,
        _ => Use::Overwrite,
    };
    // SAFETY: this is used only on arguments that the call has just read as C strings.
    let text = |pointer| unsafe { CStr::from_ptr(pointer as *const c_char) }.to_bytes();
    let (dir, path, used_to) = match FUNCTIONS[INDEX].1 {
        Shape::Stream if result == 0 => return result,
        Shape::Stream => (libc::AT_FDCWD, a, by_mode(text(b))),
        _ if (result as c_int) < 0 => return result,
        Shape::Open => (libc::AT_FDCWD, a, by_flags(b)),
        Shape::OpenAt => (a as c_int, b, by_flags(c)),
        Shape::Rename => (libc::AT_FDCWD, b, Use::Overwrite),
        Shape::RenameAt => (c as c_int, d, Use::Overwrite),
    };
    sys::catch_panic(|| record(dir, text(path), opens::head(used_to, time)));
    result
}

/// It keeps no descriptor, which CRIU would have to dump, and makes raw system calls, in which no thread is cancelled.
#[inline(never)]
fn record(dir: c_int, path: &[u8], head: [u8; 9]) -> Option<()> {
    let (list, mut link, mut above) = (list()?, [0u8; 32], [0u8; LONGEST_PATH]);
    let mut above_length = 0;
    if !path.starts_with(b"/") {
        match dir {
            libc::AT_FDCWD => write!(&mut link[..], "/proc/thread-self/cwd"),
            dir => write!(&mut link[..], "/proc/thread-self/fd/{dir}"),
        }
        .ok()?;
        // SAFETY: the name ends in a zero, and the kernel writes no more than the buffer holds.
        let length =
            unsafe { libc::readlink(link.as_ptr().cast(), above.as_mut_ptr().cast(), LONGEST_PATH - 1) };
        above_length = usize::try_from(length).ok()? + 1;
        above[above_length - 1] = b'/';
    }
    let parts = [&head, &above[..above_length], path, &[0]].map(std::io::IoSlice::new);
    let flags = libc::O_WRONLY | libc::O_APPEND | libc::O_CLOEXEC | libc::O_NOFOLLOW;
    // SAFETY: the name is a C string, an `IoSlice` is an `iovec`, and the descriptor is ours alone.
    unsafe {
        let file = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, list.as_ptr(), flags);
        if file < 0 {
            IS_OVER.fetch_or(sys::errno() == libc::ENOENT, SeqCst);
            return None;
        }
        if libc::syscall(libc::SYS_flock, file, libc::LOCK_SH | libc::LOCK_NB) == 0 {
            libc::unlink(list.as_ptr());
        } else {
            libc::syscall(libc::SYS_writev, file, parts.as_ptr(), parts.len());
        }
        libc::syscall(libc::SYS_close, file);
    }
    Some(())
}
