//! One piece of physical memory: how to make it again, and where it is mapped.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use super::block::Block;
use super::mapping::{Mapping, Purpose};
use crate::abi::cuda::{Access, CudaError, Location, MemoryProperties};
use crate::abi::digest::BLOCK;
use crate::abi::page::{Field, Page};
use crate::shim::direct::driver::{Driver, Handle, Outcome, made};
use crate::shim::direct::sharing::{Answer, Claim, Offer, patiently};

pub enum Origin {
    Private,
    Exported,
    /// Its exporter saves the bytes.
    Imported(Claim),
    /// An import whose exporter died while both were off the GPU. It stays unmapped.
    Lost,
}

pub struct Allocation {
    pub origin: Origin,
    pub properties: MemoryProperties,
    /// The driver's handle, while there is memory.
    pub memory: Option<u64>,
    pub mappings: Vec<Mapping>,
    /// An import has none.
    pub blocks: Vec<Block>,
    /// False while the block cache has the only copy of its bytes.
    pub is_loaded: bool,
    /// The last scan has chosen to take it off the GPU.
    pub is_leaving: bool,
    /// The handles that the program holds, or how often it has opened an IPC handle.
    pub references: usize,
    /// The context whose end frees it. The VMM API's memory has none.
    pub owner: Option<Handle>,
    /// The context that copies it, and the address at which that one reaches it. Each scan sets both.
    pub copier: Handle,
    address: u64,
    pub is_given_to_rdma: bool,
}

impl Allocation {
    /// `length` is a whole number of blocks.
    pub fn new(memory: u64, length: usize, properties: MemoryProperties) -> Self {
        Self {
            origin: Origin::Private,
            properties,
            memory: Some(memory),
            mappings: Vec::new(),
            blocks: vec![Block::default(); length / BLOCK],
            is_loaded: true,
            is_leaving: false,
            references: 1,
            owner: None,
            copier: 0,
            address: 0,
            is_given_to_rdma: false,
        }
    }

    pub fn import(driver: &Driver, mut claim: Claim) -> Outcome<Self> {
        let (memory, is_on_host) = patiently(|| claim.attach(|answer| open(driver, answer)))?;
        // Only its exporter makes it again, so the rest of its properties do not matter.
        let mut properties = MemoryProperties::on(0);
        if is_on_host {
            properties.location = Location::ON_HOST;
        }
        Ok(Self { origin: Origin::Imported(claim), ..Self::new(memory, 0, properties) })
    }

    pub fn length(&self) -> usize {
        self.blocks.len() * BLOCK
    }

    pub fn is_on_host(&self) -> bool {
        self.properties.location.is_host()
    }

    pub fn gpu_bytes(&self) -> u64 {
        if self.is_on_host() { 0 } else { self.length() as u64 }
    }

    /// True if the engine saves its bytes.
    pub fn is_moved(&self) -> bool {
        matches!(self.origin, Origin::Private | Origin::Exported)
    }

    pub fn is_shared(&self) -> bool {
        self.is_on_host() || !matches!(self.origin, Origin::Private)
    }

    pub fn offer(&self) -> Option<Offer> {
        self.memory.map(|handle| Offer::Memory { handle, is_on_host: self.is_on_host() })
    }

    pub fn is_used(&self) -> bool {
        self.references > 0 || self.mappings.iter().any(|mapping| mapping.purpose != Purpose::Copying)
    }

    pub fn address_of(&self, block: usize) -> u64 {
        self.address + (block * BLOCK) as u64
    }

    /// The share of its blocks that count, in thousandths.
    pub fn share_of(&self, is_counted: impl Fn(&Block) -> bool) -> usize {
        1000 * self.blocks.iter().filter(|block| is_counted(block)).count() / self.blocks.len()
    }

    /// Those with most to copy for their size come first, so that the link never waits for a mapping.
    pub fn reload_order(&self) -> impl Ord + use<> {
        std::cmp::Reverse(self.share_of(Block::has_data))
    }

    /// The CPU can use host memory without a CUDA call, so the program's mappings of it are away for the whole
    /// copy, and come and go with the imports.
    fn is_mapped_for_copy(is_on_host: bool, mapping: &Mapping) -> bool {
        !is_on_host || mapping.purpose == Purpose::Copying
    }

    /// Finds a mapping through which `device` can copy all of it, or makes one.
    pub fn prepare_copy(&mut self, driver: &Driver, context: Handle, device: c_int) -> Outcome {
        let (length, is_on_host) = (self.length(), self.is_on_host());
        let is_fit = |it: &&Mapping| Self::is_mapped_for_copy(is_on_host, it) && it.reaches(length, device);
        self.copier = context;
        if let Some(mapping) = self.mappings.iter().find(is_fit) {
            self.address = mapping.addresses.start;
        } else if let Some(mapping) = self.mappings.iter_mut().find(|it| it.purpose == Purpose::Copying) {
            mapping.grant(driver, Access::full(device))?;
            self.address = mapping.addresses.start;
        } else {
            let memory = self.memory.ok_or(CudaError::ILLEGAL_STATE)?;
            let mapping = Mapping::new(driver, Purpose::Copying, memory, length, &[device])?;
            self.address = mapping.addresses.start;
            self.mappings.push(mapping);
        }
        Ok(())
    }

    /// Makes its memory again and maps it. The allocation is not loaded until that memory has been filled.
    pub fn map_for_copy(&mut self, driver: &Driver, status: &Page) -> Outcome {
        let memory = match self.memory {
            Some(memory) => memory,
            None => {
                let memory = made(|memory| driver.cuMemCreate(memory, self.length(), &self.properties, 0))?;
                // The status page is updated at once, since a checkpoint from outside may come before the next call
                // and count this memory too.
                status.subtract(Field::DirectOffloaded, self.gpu_bytes());
                *self.memory.insert(memory)
            }
        };
        let is_on_host = self.is_on_host();
        let mut mappings = self.mappings.iter_mut().filter(|it| Self::is_mapped_for_copy(is_on_host, it));
        mappings.try_for_each(|mapping| mapping.map(driver, memory))
    }

    /// Gives the memory back to the driver, and keeps the addresses.
    pub fn give_up_memory(&mut self, driver: &Driver, status: &Page) -> Outcome {
        self.mappings.iter_mut().try_for_each(|mapping| mapping.unmap(driver))?;
        if let Some(memory) = self.memory {
            driver.cuMemRelease(memory)?;
            status.add(Field::DirectOffloaded, self.gpu_bytes());
        }
        self.memory = None;
        Ok(())
    }

    /// Lets go of what other processes, or the CPU, could change while this one's GPU work is stopped.
    pub fn detach(&mut self, driver: &Driver, status: &Page) -> Outcome {
        if matches!(self.origin, Origin::Imported(_)) {
            self.give_up_memory(driver, status)?;
        }
        match &mut self.origin {
            Origin::Imported(claim) => claim.detach(),
            Origin::Private | Origin::Exported if self.properties.location.is_host() => {
                let mut mappings = self.mappings.iter_mut().filter(|it| it.purpose != Purpose::Copying);
                mappings.try_for_each(|mapping| mapping.unmap(driver))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Undoes `detach`. An allocation of this process's own must be loaded.
    pub fn attach(&mut self, driver: &Driver) -> Outcome {
        if let (Origin::Imported(claim), None) = (&mut self.origin, self.memory) {
            self.memory = Some(claim.attach(|answer| open(driver, answer))?.0);
        }
        let Some(memory) = self.memory else { return Ok(()) };
        self.mappings.iter_mut().try_for_each(|mapping| mapping.map(driver, memory))
    }

    pub fn free(self, driver: &Driver) -> Outcome {
        let unmapped =
            self.mappings.into_iter().map(|mapping| mapping.free(driver)).fold(Ok(()), Outcome::and);
        unmapped.and(self.memory.map_or(Ok(()), |memory| driver.cuMemRelease(memory)))
    }
}

/// Returns the driver's handle, and whether the memory is the host's.
fn open(driver: &Driver, answer: Answer) -> Outcome<(u64, bool)> {
    let Answer::Descriptor { descriptor, is_on_host } = answer else { return Err(CudaError::INVALID_VALUE) };
    let (number, kind) = (descriptor.as_raw_fd() as usize, MemoryProperties::DESCRIPTOR);
    Ok((made(|memory| driver.cuMemImportFromShareableHandle(memory, number, kind))?, is_on_host))
}
