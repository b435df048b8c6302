//! Lists the files that the program opens, if it was launched for an automatic snapshot. No other program's calls
//! come here. Nothing here allocates or locks, since a signal handler or the allocator may be the caller.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::SystemTime;

use once_cell::sync::OnceCell;

use super::loader;
use crate::abi::opens::{self, Record, Use};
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
    if list().is_none() {
        return;
    }
    if library.code().contains(&(library_starts as *const () as usize)) {
        // SAFETY: the kernel gives every program the C string that it was run by.
        return record_load(unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const c_char) });
    }
    record_load(library.path());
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

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as i64)
}

/// The ctime of `path` in `dir`, or of `dir` itself if that is empty.
fn ctime(dir: c_int, path: &CStr) -> Option<i64> {
    // SAFETY: zeros are a valid `stat`, and the call writes only that.
    let about = unsafe {
        let mut about = std::mem::zeroed::<libc::stat>();
        (libc::fstatat(dir, path.as_ptr(), &mut about, libc::AT_EMPTY_PATH) == 0).then_some(about)?
    };
    Some(about.st_ctime.saturating_mul(1_000_000_000).saturating_add(about.st_ctime_nsec))
}

/// The kernel and the loader open these without libc.
fn record_load(path: &CStr) {
    if !path.is_empty()
        && let Some(changed) = ctime(libc::AT_FDCWD, path)
    {
        record(libc::AT_FDCWD, Record { used_to: Use::Load, time: now(), changed, path: path.to_bytes() });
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
    let time = now();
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
    let changed = match FUNCTIONS[INDEX].1 {
        // SAFETY: the call has just opened this stream.
        Shape::Stream => ctime(unsafe { libc::fileno(result as *mut libc::FILE) }, c""),
        Shape::Open | Shape::OpenAt => ctime(result as c_int, c""),
        Shape::Rename | Shape::RenameAt => None,
    };
    sys::catch_panic(|| {
        record(dir, Record { used_to, time, changed: changed.unwrap_or(0), path: text(path) })
    });
    result
}

/// It keeps no descriptor, which CRIU would have to dump, and makes raw system calls, in which no thread is cancelled.
/// A list that cannot take the record is removed, so that no snapshot is saved from it.
#[inline(never)]
fn record(dir: c_int, record @ Record { path, .. }: Record) -> Option<()> {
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
    let head = record.head();
    let parts = [&head, &above[..above_length], path, &[0]].map(std::io::IoSlice::new);
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let flags = libc::O_WRONLY | libc::O_APPEND | libc::O_CLOEXEC | libc::O_NOFOLLOW;
    // SAFETY: the name is a C string, an `IoSlice` is an `iovec`, and the descriptor is ours alone.
    unsafe {
        let file = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, list.as_ptr(), flags);
        IS_OVER.fetch_or(file < 0 && sys::errno() == libc::ENOENT, SeqCst);
        let is_added = file >= 0
            && libc::syscall(libc::SYS_flock, file, libc::LOCK_SH | libc::LOCK_NB) != 0
            && libc::syscall(libc::SYS_writev, file, parts.as_ptr(), parts.len()) == length as libc::c_long;
        if !is_added {
            libc::unlink(list.as_ptr());
        }
        if file >= 0 {
            libc::syscall(libc::SYS_close, file);
        }
    }
    Some(())
}
