//! Stands for `nvidia.ko` and `nvidia-uvm.ko`. The driver reaches it through its import of `ioctl`, and maps memory as
//! it would from `/dev/nvidia-uvm`, so the shim's hooks see what they see on a real host. Nothing here allocates.

use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::channels::{self, CILP, TOKEN};
use super::config::MOST_GPUS;
use super::faults;
use super::outcome::Outcome;
use crate::abi::cuda::CudaError;
use crate::abi::rm::{self, Allocation, Control};
use crate::os::elf::Object;

const DEVICE: c_int = -2;
const UVM_ALLOC_SEMAPHORE_POOL: c_ulong = 68;
/// Of the driver's objects. Another handle is someone else's.
const CLIENT: u32 = 1;
const DEVICE_HANDLE: u32 = 2;
const MEMORY_HANDLE: u32 = 3;
/// One for each device, and as many channels, subdevices and doorbells after them.
const FIRST_GROUP_HANDLE: u32 = 16;
const GROUP_TO_CHANNEL: u32 = MOST_GPUS as u32;
const GROUP_TO_SUBDEVICE: u32 = 2 * GROUP_TO_CHANNEL;
const GROUP_TO_DOORBELL: u32 = 3 * GROUP_TO_CHANNEL;
const GENERIC_ERROR: u32 = 0xffff;
pub const SEMAPHORE_POOL_BYTES: usize = 2 << 20;

static IS_NEW_CONTEXT: AtomicBool = AtomicBool::new(false);
static HAS_LEAKED_GROUP: AtomicBool = AtomicBool::new(false);

/// The parameters of an allocation of memory.
type Claim<'a> = &'a mut dyn FnMut() -> Outcome;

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
    // SAFETY: each request comes with its own arguments.
    unsafe {
        match request {
            rm::ALLOCATE => serve_allocation(&mut *arguments.cast()),
            rm::CONTROL => serve_control(&mut *arguments.cast()),
            _ => {}
        }
    }
    0
}

/// # Safety
/// With `MEMORY_HANDLE`, its parameters must be a `Claim`.
unsafe fn serve_allocation(allocation: &mut Allocation) {
    let outcome = match allocation.handle {
        // SAFETY: the caller's promise.
        MEMORY_HANDLE => unsafe { (*allocation.parameters.cast::<Claim>())() },
        _ if [rm::CHANNEL, rm::DOORBELL_PAGE].contains(&allocation.class) || IS_NEW_CONTEXT.load(SeqCst) => {
            Ok(())
        }
        // A channel group, or someone else asks whether there is room for one.
        _ => faults::call("channels"),
    };
    let has_leaked =
        allocation.class == rm::CHANNEL_GROUP && HAS_LEAKED_GROUP.fetch_or(outcome.is_err(), SeqCst);
    allocation.status = match outcome {
        Ok(()) if !has_leaked => 0,
        Err(CudaError::OUT_OF_MEMORY) if !has_leaked => rm::NO_MEMORY,
        _ => GENERIC_ERROR,
    };
}

/// # Safety
/// It must have the parameters of its command.
unsafe fn serve_control(control: &mut Control) {
    let Control { client, object, command, parameters, .. } = *control;
    let device = object.wrapping_sub(FIRST_GROUP_HANDLE) as usize % MOST_GPUS;
    let kind = object.wrapping_sub(FIRST_GROUP_HANDLE + device as u32);
    let done = channels::with(device, |channel| {
        // SAFETY: the caller's promise.
        unsafe {
            match (client, command, kind) {
                (CLIENT, rm::SET_PREEMPTION_MODE, GROUP_TO_SUBDEVICE) => channel.mode = *parameters.add(3),
                (CLIENT, rm::SCHEDULE, 0) => channel.is_scheduled = true,
                (CLIENT, rm::GET_TOKEN, GROUP_TO_CHANNEL) => *parameters = TOKEN,
                (CLIENT, rm::SET_TIME_SLICE, 0) => {}
                _ => return Err(CudaError::INVALID_VALUE),
            }
        }
        // The GPU has no thread here, so it runs whenever the kernel module does.
        channel.answer_doorbell()
    });
    control.status = if done.is_ok() { 0 } else { GENERIC_ERROR };
}

/// Runs `claim` as a request for GPU memory.
pub fn allocate(mut claim: impl FnMut() -> Outcome) -> Outcome {
    let mut claim: Claim = &mut claim;
    request_allocation(DEVICE_HANDLE, MEMORY_HANDLE, rm::DEVICE_MEMORY, (&raw mut claim).cast())
}

/// As in the real driver, it cannot be repeated once it has failed, and leaves preemption off.
pub fn restore_context(device: usize) -> Outcome {
    let (group, mut engine) = (FIRST_GROUP_HANDLE + device as u32, [0, 0, 0, rm::GRAPHICS_ENGINE]);
    request_allocation(DEVICE_HANDLE, group, rm::CHANNEL_GROUP, engine.as_mut_ptr())?;
    let mut channel = channels::with(device, |channel| channel.reset(device))?;
    request_allocation(group, group + GROUP_TO_CHANNEL, rm::CHANNEL, (&raw mut channel).cast())?;
    control(group + GROUP_TO_CHANNEL, rm::GET_TOKEN, &mut [0]);
    map_doorbell(device, group)?;
    control(group, rm::SCHEDULE, &mut [1]);
    Ok(())
}

fn map_doorbell(device: usize, group: u32) -> Outcome {
    let (handle, length) = (group + GROUP_TO_DOORBELL, rm::DOORBELL_PAGE_BYTES);
    request_allocation(group + GROUP_TO_SUBDEVICE, handle, rm::DOORBELL_PAGE, std::ptr::null_mut())?;
    let (file, mut request) = (memfd(c"nvidia0")?, [0; 14]);
    request[..3].copy_from_slice(&[CLIENT, DEVICE_HANDLE, handle]);
    file.set_len(length as u64).map_err(|_| CudaError::OPERATING_SYSTEM)?;
    // SAFETY: this is the size of the real request's argument.
    unsafe { libc::ioctl(DEVICE, rm::MAP, request.as_mut_ptr()) };
    let old = channels::with(device, |channel| channel.doorbell);
    let page = map_shared(old.unwrap_or(0), length, libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd())?;
    channels::with(device, |channel| channel.doorbell = Some(page));
    Ok(())
}

fn control(object: u32, command: u32, parameters: &mut [u32]) {
    let mut control = Control::new(CLIENT, object, command, parameters);
    // SAFETY: this is the argument that the request takes.
    unsafe { libc::ioctl(DEVICE, rm::CONTROL, &raw mut control) };
}

/// The caller must hold the process's lock.
pub fn make_context(device: usize) -> Outcome {
    IS_NEW_CONTEXT.store(true, SeqCst);
    let made = restore_context(device);
    IS_NEW_CONTEXT.store(false, SeqCst);
    made.and_then(|()| channels::with(device, channels::Channel::set_trap_handler))?;
    let group = FIRST_GROUP_HANDLE + device as u32;
    control(group + GROUP_TO_SUBDEVICE, rm::SET_PREEMPTION_MODE, &mut [1, group, 0, CILP, 0, 0, 0, 0]);
    control(group, rm::SET_TIME_SLICE, &mut [2048, 0]);
    channels::with(device, channels::Channel::wrap_around)
}

fn request_allocation(parent: u32, handle: u32, class: u32, parameters: *mut u32) -> Outcome {
    let mut allocation = Allocation::new(CLIENT, parent, handle, class, parameters);
    // SAFETY: this is the argument that the request takes.
    match (unsafe { libc::ioctl(DEVICE, rm::ALLOCATE, &raw mut allocation) }, allocation.status) {
        (0, 0) => Ok(()),
        (0, rm::NO_MEMORY) => Err(CudaError::OUT_OF_MEMORY),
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
