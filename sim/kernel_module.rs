//! Stands for `nvidia.ko` and `nvidia-uvm.ko`. The driver reaches it through its import of `ioctl`, and maps memory as
//! it would from `/dev/nvidia-uvm`, so the shim's hooks see what they see on a real host. Nothing here allocates.

use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::outcome::Outcome;
use crate::abi::cuda::CudaError;
use crate::os::elf::Object;

const DEVICE: c_int = -2;
/// `_IOWR('F', NV_ESC_RM_ALLOC, NVOS64_PARAMETERS)`.
const RM_ALLOC: c_ulong = 0xc030_462b;
const UVM_ALLOC_SEMAPHORE_POOL: c_ulong = 68;
const DEVICE_MEMORY: u32 = 0x40;
const CHANNEL_GROUP: u32 = 0xa06c;
const OWN_HANDLE: u32 = 1;
const NO_MEMORY: u32 = 0x51;
const GENERIC_ERROR: u32 = 0xffff;
pub const SEMAPHORE_POOL_BYTES: usize = 2 << 20;

static HAS_LEAKED_GROUP: AtomicBool = AtomicBool::new(false);

/// `NVOS64_PARAMETERS`, with the work to do in place of the class's own parameters.
#[repr(C)]
struct Allocation<'a, 'b> {
    handles: [u32; 3],
    class: u32,
    work: &'a mut (dyn FnMut() -> Outcome + 'b),
    size_and_flags: [u32; 2],
    status: u32,
}

const _: () = assert!(size_of::<Allocation>() == 48 && std::mem::offset_of!(Allocation, status) == 40);

/// Points this library's import of `ioctl` here. The shim's hook later goes in front of it.
pub fn load() {
    // SAFETY: the library is never unloaded.
    let own = unsafe { Object::containing(load as *const () as usize) };
    for import in own.into_iter().flat_map(Object::imports).filter(|import| import.name == c"ioctl") {
        // SAFETY: it has that signature, and only this module calls the import.
        import.slot.map(|slot| unsafe { slot.rebind(serve as *const () as usize) });
    }
}

unsafe extern "C" fn serve(_device: c_int, request: c_ulong, arguments: *mut c_void) -> c_int {
    if request != RM_ALLOC {
        return 0;
    }
    // SAFETY: every such request has twelve words, and those with our handle are an `Allocation`.
    unsafe {
        let words = arguments.cast::<u32>();
        let outcome = match words.add(2).read() {
            OWN_HANDLE => ((*arguments.cast::<Allocation>()).work)(),
            // Someone else asks whether there is room.
            _ => super::faults::call("channels"),
        };
        let has_leaked =
            words.add(3).read() == CHANNEL_GROUP && HAS_LEAKED_GROUP.fetch_or(outcome.is_err(), SeqCst);
        words.add(10).write(match outcome {
            Ok(()) if !has_leaked => 0,
            Err(CudaError::OUT_OF_MEMORY) if !has_leaked => NO_MEMORY,
            _ => GENERIC_ERROR,
        });
    }
    0
}

/// Runs `claim` as a request for GPU memory.
pub fn allocate(claim: impl FnMut() -> Outcome) -> Outcome {
    allocate_class(DEVICE_MEMORY, claim)
}

/// As in the real driver, once this has failed it cannot be repeated.
pub fn allocate_channel_group() -> Outcome {
    allocate_class(CHANNEL_GROUP, || super::faults::call("channels"))
}

fn allocate_class(class: u32, mut work: impl FnMut() -> Outcome) -> Outcome {
    let mut allocation =
        Allocation { handles: [0, 0, OWN_HANDLE], class, work: &mut work, size_and_flags: [0; 2], status: 0 };
    // SAFETY: this is the argument that the request takes.
    match (unsafe { libc::ioctl(DEVICE, RM_ALLOC, &raw mut allocation) }, allocation.status) {
        (0, 0) => Ok(()),
        (0, NO_MEMORY) => Err(CudaError::OUT_OF_MEMORY),
        _ => Err(CudaError::OPERATING_SYSTEM),
    }
}

/// Each context has one while it is on the GPU.
pub fn map_semaphore_pool() -> Outcome<usize> {
    let address = map_anonymous(0, SEMAPHORE_POOL_BYTES, libc::PROT_NONE, 0)?;
    let mut arguments = [0; 1156];
    arguments[..2].copy_from_slice(&[address, SEMAPHORE_POOL_BYTES]);
    // SAFETY: this is the size of the real request's argument.
    unsafe { libc::ioctl(DEVICE, UVM_ALLOC_SEMAPHORE_POOL, arguments.as_mut_ptr()) };
    map_uvm(address, SEMAPHORE_POOL_BYTES, libc::MAP_POPULATE).map(|()| address)
}

pub fn memfd(name: &CStr) -> Outcome<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(CudaError::OPERATING_SYSTEM),
        // SAFETY: the descriptor is new and ours.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor as c_int) }),
    }
}

/// Over a range of the caller's own, or anywhere if `address` is 0.
pub fn map_shared(address: usize, length: usize, protection: c_int, descriptor: c_int) -> Outcome<usize> {
    let flags = libc::MAP_SHARED | if address == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: the range is the caller's.
    match unsafe { libc::mmap(address as _, length, protection, flags, descriptor, 0) } {
        libc::MAP_FAILED => Err(CudaError::OUT_OF_MEMORY),
        mapped => Ok(mapped as usize),
    }
}

/// Over a range of the caller's own.
pub fn map_uvm(address: usize, length: usize, flags: c_int) -> Outcome {
    let file = memfd(c"nvidia-uvm")?;
    file.set_len((address + length) as u64).map_err(|_| CudaError::OPERATING_SYSTEM)?;
    let (protection, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: the range is the caller's.
    match unsafe { libc::mmap(address as _, length, protection, flags, file.as_raw_fd(), address as _) } {
        libc::MAP_FAILED => Err(CudaError::OUT_OF_MEMORY),
        _ => Ok(()),
    }
}

/// Private anonymous memory, through the import that the shim rebinds.
pub fn map_anonymous(address: usize, length: usize, protection: i32, flags: i32) -> Outcome<usize> {
    // SAFETY: callers pass MAP_FIXED only over their own reservation.
    match unsafe {
        libc::mmap(address as _, length, protection, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    } {
        libc::MAP_FAILED if length == 0 => Err(CudaError::INVALID_VALUE),
        libc::MAP_FAILED => Err(CudaError::OUT_OF_MEMORY),
        mapped => Ok(mapped as usize),
    }
}
