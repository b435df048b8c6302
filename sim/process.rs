//! One process's CUDA state, and the gate that holds its calls while it is locked.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::config::{CONFIG, MOST_GPUS};
use super::contexts::Context;
use super::ledger::{Ledger, Usage};
use super::{Outcome, kernel_module, streams};
use crate::abi::cuda::CudaError;

/// The pid that called `cuInit`. A forked child finds another's here.
pub static INITIALISED_IN: AtomicU32 = AtomicU32::new(0);
static GATE_SHUT: AtomicBool = AtomicBool::new(false);
static CALLS_IN_FLIGHT: AtomicU32 = AtomicU32::new(0);
static PROCESS: Mutex<Process> = Mutex::new(Process {
    contexts: [Context::NONE; MOST_GPUS],
    last_id: 0,
    gpu_of: [0, 1, 2, 3, 4, 5, 6, 7],
    objects: Vec::new(),
    ledger: None,
});

const POLL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// From the VMM API: memory that is not mapped yet, its mapping, and its handle after that.
    Physical,
    Mapping,
    Spent,
    Pinned,
    Managed,
    IpcImport,
    VmmImport,
    Multicast,
    GraphicsImport,
}

/// An allocation or a handle. Its address is host memory that stands for the device's.
#[derive(Clone, Copy)]
pub struct Object {
    pub kind: Kind,
    pub address: usize,
    pub length: usize,
    pub device: usize,
    pub id: u64,
    /// The devices that may use a mapping.
    pub access: [bool; MOST_GPUS],
}

impl Object {
    pub const NONE: Self =
        Self { kind: Kind::Spent, address: 0, length: 0, device: 0, id: 0, access: [false; MOST_GPUS] };
}

pub struct Process {
    pub contexts: [Context; MOST_GPUS],
    last_id: u64,
    /// The physical GPU behind each ordinal, which a device map changes.
    pub gpu_of: [usize; MOST_GPUS],
    pub objects: Vec<Object>,
    ledger: Option<Ledger>,
}

impl Process {
    /// Calls hold this only inside the gate, so it is free whenever the process is locked.
    pub fn get() -> MutexGuard<'static, Self> {
        PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects.iter().filter(move |object| object.kind == kind)
    }

    /// What a checkpoint saves.
    pub fn on_gpu(&self) -> impl Iterator<Item = &Object> {
        self.objects
            .iter()
            .filter(|object| matches!(object.kind, Kind::Device | Kind::Physical | Kind::Mapping))
    }

    pub fn holding(&self, address: usize, length: usize) -> Option<&Object> {
        self.objects
            .iter()
            .find(|object| address >= object.address && address + length <= object.address + object.length)
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for device in (0..MOST_GPUS).filter(|device| self.contexts[*device].users > 0) {
            usage[self.gpu_of[device]] += CONFIG.context_bytes as u64;
        }
        self.on_gpu().for_each(|object| usage[self.gpu_of[object.device]] += object.length as u64);
        usage
    }

    /// Enters what the process now holds in the ledger, if it fits on the GPUs.
    pub fn claim_gpus(&mut self) -> Outcome {
        let usage = self.usage();
        if self.ledger.is_none() {
            self.ledger = Some(Ledger::open()?);
        }
        kernel_module::allocate(|| self.ledger.as_mut().map_or(Ok(()), |ledger| ledger.claim(usage)))?;
        self.contexts.iter_mut().try_for_each(Context::enter_gpu)
    }

    pub fn leave_gpus(&mut self) {
        self.ledger = None;
        self.contexts.iter_mut().for_each(Context::leave_gpu);
    }

    /// Flags as in the driver's staging `mmap` are used for pinned memory, to tempt a careless hook.
    pub fn create(&mut self, kind: Kind, length: usize, device: usize) -> Outcome<usize> {
        let populate = if kind == Kind::Pinned { libc::MAP_POPULATE } else { libc::MAP_NORESERVE };
        let address = map(0, length, libc::PROT_READ | libc::PROT_WRITE, populate)?;
        if kind == Kind::Managed {
            kernel_module::map_uvm(address, length, 0)?;
        } else if kind != Kind::Pinned {
            // SAFETY: the mapping is new and ours.
            unsafe { libc::madvise(address as _, length, libc::MADV_HUGEPAGE) };
        }
        self.last_id += 1;
        self.objects.push(Object { kind, address, length, device, id: self.last_id, ..Object::NONE });
        self.claim_gpus().inspect_err(|_| _ = self.destroy(address)).map(|()| address)
    }

    pub fn destroy(&mut self, address: usize) -> Outcome {
        let index = self
            .objects
            .iter()
            .position(|object| object.address == address && object.kind != Kind::Mapping)
            .ok_or(CudaError::INVALID_VALUE)?;
        // SAFETY: we mapped this, and the program has given it up.
        unsafe { libc::munmap(address as _, self.objects.remove(index).length) };
        self.claim_gpus()
    }
}

/// Private anonymous memory, through the import that the shim rebinds.
pub fn map(address: usize, length: usize, protection: i32, flags: i32) -> Outcome<usize> {
    // SAFETY: callers pass MAP_FIXED only over their own reservation.
    match unsafe {
        libc::mmap(address as _, length, protection, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    } {
        libc::MAP_FAILED if length == 0 => Err(CudaError::INVALID_VALUE),
        libc::MAP_FAILED => Err(CudaError::OUT_OF_MEMORY),
        mapped => Ok(mapped as usize),
    }
}

/// The bytes at a device address, which must lie in one allocation that `device` may use.
///
/// # Safety
/// The caller must be inside the gate, and the program must not free or race on this range meanwhile.
pub unsafe fn device_bytes<'a>(address: usize, length: usize, device: usize) -> Outcome<&'a mut [u8]> {
    let process = Process::get();
    let may_use = |object: &Object| match object.kind {
        Kind::Device => object.device == device || process.contexts[object.device].peers[device],
        Kind::Mapping => object.access[device],
        _ => true,
    };
    if !process.holding(address, length).is_some_and(may_use) {
        return Err(CudaError::ILLEGAL_ADDRESS);
    }
    // SAFETY: the range is mapped, and the rest is the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length) })
}

/// Runs one CUDA call. The gate polls, so that a frozen thread never holds anything that unlocking needs.
pub fn gated(call: impl FnOnce() -> Outcome) -> Outcome {
    if INITIALISED_IN.load(SeqCst) != std::process::id() {
        return Err(CudaError::NOT_INITIALIZED);
    }
    loop {
        CALLS_IN_FLIGHT.fetch_add(1, SeqCst);
        if !GATE_SHUT.load(SeqCst) {
            break;
        }
        CALLS_IN_FLIGHT.fetch_sub(1, SeqCst);
        while GATE_SHUT.load(SeqCst) {
            std::thread::sleep(5 * POLL);
        }
    }
    let outcome = call();
    CALLS_IN_FLIGHT.fetch_sub(1, SeqCst);
    outcome
}

/// Waits for the calls in flight and then for the GPU. A timeout of 0 waits for ever.
pub fn shut_gate(timeout_ms: u32) -> Outcome {
    let deadline = (timeout_ms != 0).then(|| Instant::now() + Duration::from_millis(timeout_ms.into()));
    GATE_SHUT.store(true, SeqCst);
    while CALLS_IN_FLIGHT.load(SeqCst) > 0 {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            open_gate();
            return Err(CudaError::NOT_READY);
        }
        std::thread::sleep(POLL);
    }
    streams::drain(deadline).inspect_err(|_| open_gate())
}

pub fn open_gate() {
    GATE_SHUT.store(false, SeqCst);
}
