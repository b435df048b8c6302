//! One process's CUDA state: its contexts, allocations and share of each GPU.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::config::{CONFIG, MOST_GPUS};
use super::kernel_module;
use super::ledger::{Ledger, Usage};
use super::outcome::Outcome;
use crate::abi::cuda::{CudaError, MemoryProperties};

static PROCESS: Mutex<Process> = Mutex::new(Process {
    contexts: [Context::NONE; MOST_GPUS],
    last_id: 0,
    restores: 0,
    gpu_of: [0, 1, 2, 3, 4, 5, 6, 7],
    objects: Vec::new(),
    ledger: None,
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// From the VMM API: memory on a GPU or the host, and a mapping of either.
    Physical,
    HostPhysical,
    Mapping,
    Pinned,
    /// The caller's own memory, which the GPU may use.
    Registered,
    Managed,
    IpcImport,
    VmmImport,
    Multicast,
    GraphicsImport,
}

impl Kind {
    /// True if its address is a handle of the VMM API's, and no pointer.
    pub fn has_handle(self) -> bool {
        matches!(self, Self::Physical | Self::HostPhysical | Self::VmmImport | Self::Multicast)
    }
}

#[derive(Clone, Copy)]
pub enum Use {
    Read = 1,
    Write = 3,
}

/// An allocation or a handle. Its address is host memory that stands for the device's.
#[derive(Clone, Copy)]
pub struct Object {
    pub kind: Kind,
    pub address: usize,
    pub length: usize,
    pub device: usize,
    pub id: u64,
    /// Where its bytes are. For a mapping, that is its handle.
    pub bytes: usize,
    /// What each device may do with a mapping.
    pub rights: [u8; MOST_GPUS],
    /// A handle's references and mappings.
    pub users: usize,
    pub properties: MemoryProperties,
    /// The memfd behind memory that is shared.
    pub descriptor: Option<i32>,
}

impl Object {
    pub const NONE: Self = Self {
        kind: Kind::Pinned,
        address: 0,
        length: 0,
        device: 0,
        id: 0,
        bytes: 0,
        rights: [0; MOST_GPUS],
        users: 1,
        properties: MemoryProperties::on(0),
        descriptor: None,
    };

    fn close(&mut self) {
        // SAFETY: the descriptor is this object's.
        self.descriptor.take().map(|descriptor| unsafe { libc::close(descriptor) });
    }
}

#[derive(Clone, Copy)]
pub struct Context {
    pub users: u32,
    /// How many have ended on this device.
    pub generation: u64,
    /// Its address, or 0 while the context is not on the GPU.
    pub semaphore_pool: usize,
    /// The devices that may use its allocations.
    pub peers: [bool; MOST_GPUS],
}

impl Context {
    pub const NONE: Self = Self { users: 0, generation: 0, semaphore_pool: 0, peers: [false; MOST_GPUS] };

    pub fn enter_gpu(&mut self) -> Outcome {
        if self.users > 0 && self.semaphore_pool == 0 {
            self.semaphore_pool = kernel_module::map_semaphore_pool()?;
        }
        Ok(())
    }

    pub fn leave_gpu(&mut self) {
        if let address @ 1.. = std::mem::take(&mut self.semaphore_pool) {
            // SAFETY: `enter_gpu` mapped it, and nothing points into it.
            unsafe { libc::munmap(address as _, kernel_module::SEMAPHORE_POOL_BYTES) };
        }
    }
}

pub struct Process {
    pub contexts: [Context; MOST_GPUS],
    last_id: u64,
    pub restores: u64,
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
        self.objects.iter().filter(|object| matches!(object.kind, Kind::Device | Kind::Physical))
    }

    pub fn holding(&self, address: usize, length: usize) -> Option<&Object> {
        self.objects
            .iter()
            .filter(|object| !object.kind.has_handle())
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
        // An export comes back as memory of its own, and its importers keep the old bytes.
        for object in
            self.objects.iter_mut().filter(|it| it.kind == Kind::Physical && it.descriptor.is_some())
        {
            let (protection, flags) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_FIXED | libc::MAP_NORESERVE);
            let _ = kernel_module::map_anonymous(object.address, object.length, protection, flags);
            object.close();
        }
        self.contexts.iter_mut().for_each(Context::leave_gpu);
    }

    /// Pinned memory is mapped with the flags of the driver's staging `mmap`, to test that the hook tells the two
    /// apart.
    pub fn create(&mut self, kind: Kind, length: usize, device: usize) -> Outcome<usize> {
        let populate = if kind == Kind::Pinned { libc::MAP_POPULATE } else { libc::MAP_NORESERVE };
        let address = kernel_module::map_anonymous(0, length, libc::PROT_READ | libc::PROT_WRITE, populate)?;
        if kind == Kind::Managed {
            kernel_module::map_uvm(address, length, 0)?;
        } else if kind != Kind::Pinned {
            // SAFETY: the mapping is new and ours.
            unsafe { libc::madvise(address as _, length, libc::MADV_HUGEPAGE) };
        }
        self.last_id += 1;
        self.objects.push(Object {
            kind,
            address,
            length,
            device,
            id: self.last_id,
            bytes: address,
            ..Object::NONE
        });
        self.claim_gpus().inspect_err(|_| _ = self.destroy(address)).map(|()| address)
    }

    pub fn destroy(&mut self, address: usize) -> Outcome {
        let index = self
            .objects
            .iter()
            .position(|object| object.address == address && object.kind != Kind::Mapping)
            .ok_or(CudaError::INVALID_VALUE)?;
        let mut object = self.objects.remove(index);
        // SAFETY: we mapped this, and the program has given it up.
        unsafe { libc::munmap(address as _, object.length) };
        object.close();
        self.claim_gpus()
    }
}

/// The bytes at a device address, which must lie in one allocation that `device` may use.
///
/// # Safety
/// The caller must be inside the gate, and the program must not free or race on this range meanwhile.
pub unsafe fn device_bytes<'a>(
    address: usize,
    length: usize,
    device: usize,
    how: Use,
) -> Outcome<&'a mut [u8]> {
    let process = Process::get();
    let may_use = |object: &&Object| match object.kind {
        Kind::Device => object.device == device || process.contexts[object.device].peers[device],
        Kind::Mapping => object.rights[device] >= how as u8,
        _ => true,
    };
    let object = process.holding(address, length).filter(may_use).ok_or(CudaError::ILLEGAL_ADDRESS)?;
    // SAFETY: the range is mapped, and the rest is the caller's promise.
    Ok(unsafe {
        std::slice::from_raw_parts_mut((object.bytes + address - object.address) as *mut u8, length)
    })
}
