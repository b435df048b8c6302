//! The large allocations of every context, made and freed as the driver's own would be.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use super::allocation::{Allocation, Backing};
use super::driver::{Driver, Handle, Outcome, made};
use super::index::Index;
use super::resources::ContextResources;
use crate::abi::cuda::{Access, CudaError, Location};
use crate::abi::digest::{BLOCK, KEY_BYTES};
use crate::abi::page::{Field, Hazard, Note, Page};
use crate::shim::intercept::gate::captures;
use crate::shim::memory::pool::{BlockCache, Pool};
use crate::shim::sys;
use crate::shim::sys::log::{log, note};

/// A context with a large allocation, now or earlier.
pub struct Context {
    /// The driver's id for the context. A reset changes it, whereas a primary context keeps its handle.
    id: u64,
    pub resources: ContextResources,
    pub allocations: BTreeMap<u64, Allocation>,
}

/// An allocation that the program has freed, and the contexts whose work may still use it.
pub struct Freed {
    allocation: Allocation,
    users: Vec<Handle>,
}

impl Freed {
    /// Waits for the GPU first, as the driver's own free does and an unmap does not.
    pub fn release(self, driver: &Driver) -> Outcome {
        let wait_for = |context| driver.within(context, || driver.cuCtxSynchronize());
        let waited = self.users.into_iter().map(wait_for).fold(Ok(()), Outcome::and);
        waited.and(self.allocation.free(driver))
    }
}

/// What the heap knew of a context that may be ending.
pub struct DetachedContext {
    handle: Handle,
    context: Option<Context>,
    peers: Vec<(Handle, Handle)>,
}

pub struct Heap {
    pub driver: &'static Driver,
    pub pool: &'static Pool,
    pub status: &'static Page,
    index: &'static Index,
    pub key: Vec<u8>,
    pub block_cache: BlockCache,
    pub contexts: BTreeMap<Handle, Context>,
    /// Contexts whose allocations are all the driver's.
    unserved: BTreeSet<Handle>,
    /// The second of each pair may use the first one's memory.
    peers: BTreeSet<(Handle, Handle)>,
    /// Freed while a graph was being captured, when nothing may wait for the GPU.
    pub deferred_frees: Vec<Freed>,
}

impl Heap {
    pub fn new(
        driver: &'static Driver,
        pool: &'static Pool,
        status: &'static Page,
        index: &'static Index,
    ) -> Self {
        let (contexts, unserved, peers, deferred_frees) = Default::default();
        Self {
            driver,
            pool,
            status,
            index,
            key: Vec::new(),
            block_cache: BlockCache::new(pool),
            contexts,
            unserved,
            peers,
            deferred_frees,
        }
    }

    /// Allocates in the current context. After an error, the caller passes the request to the driver, which gives its
    /// usual answer.
    pub fn allocate(&mut self, size: usize) -> Outcome<u64> {
        let driver = self.driver;
        let length = size.checked_next_multiple_of(BLOCK).ok_or(CudaError::OUT_OF_MEMORY)?;
        let handle = made(|handle| driver.cuCtxGetCurrent(handle))?;
        if handle == 0 || self.unserved.contains(&handle) {
            return Err(CudaError::INVALID_CONTEXT);
        }
        self.free_ended_contexts();
        if !self.contexts.contains_key(&handle) {
            let id = made(|id| driver.cuCtxGetId(handle, id))?;
            let resources = captures::if_none(|| self.make_resources(handle))
                .ok_or(CudaError::STREAM_CAPTURE_UNSUPPORTED)??;
            self.contexts.insert(handle, Context { id, resources, allocations: BTreeMap::new() });
        }
        let allocation = Allocation::new(driver, length, &self.backing(handle)?)?;
        let address = allocation.address;
        self.index.insert(driver, address, size, handle);
        self.status.add(Field::DirectBytes, length as u64);
        self.contexts.entry(handle).and_modify(|context| _ = context.allocations.insert(address, allocation));
        Ok(address)
    }

    fn make_resources(&mut self, context: Handle) -> Outcome<ContextResources> {
        let key = if self.key.is_empty() { random_key().map(|key| self.key = key) } else { Ok(()) };
        key.and_then(|()| ContextResources::new(self.driver, self.pool, &self.key)).inspect_err(|error| {
            log!(Info, "cannot set the direct engine up: {error}");
            // A full GPU may have room next time.
            if *error != CudaError::OUT_OF_MEMORY {
                note(self.status, Note::DirectUnavailable);
                self.leave_to_driver(context);
            }
        })
    }

    pub fn leave_to_driver(&mut self, context: Handle) {
        self.unserved.insert(context);
    }

    /// The devices are asked for each time, since a restore may have moved the contexts.
    pub fn backing(&self, context: Handle) -> Outcome<Backing> {
        let mut properties =
            self.contexts.get(&context).ok_or(CudaError::INVALID_CONTEXT)?.resources.properties;
        properties.location = Location::of(self.driver.device_of(context)?);
        // A peer may have ended unseen.
        let peers = self.peers_of(context).filter_map(|peer| self.driver.device_of(peer).ok());
        let devices: BTreeSet<_> = peers.chain([properties.location.device]).collect();
        Ok(Backing { properties, devices: devices.into_iter().collect() })
    }

    fn peers_of(&self, context: Handle) -> impl Iterator<Item = Handle> {
        self.peers.range((context, 0)..=(context, Handle::MAX)).map(|(_, peer)| *peer)
    }

    /// Gives or takes `peer`'s access to what `owner` has allocated, or will.
    pub fn set_peer(&mut self, owner: Handle, peer: Handle, has_access: bool) -> Outcome {
        _ = if has_access { self.peers.insert((owner, peer)) } else { self.peers.remove(&(owner, peer)) };
        let Some(context) = self.contexts.get(&owner) else { return Ok(()) };
        let device: c_int = self.driver.device_of(peer)?;
        // Another context on that device may still have access.
        let rights =
            if self.backing(owner)?.devices.contains(&device) { Access::READ_WRITE } else { Access::NONE };
        context
            .allocations
            .values()
            .try_for_each(|allocation| allocation.set_rights(self.driver, device, rights))
    }

    pub fn mark_exported(&mut self, address: u64) {
        let found = self.contexts.values_mut().find_map(|context| context.allocations.get_mut(&address));
        if found.is_some_and(|allocation| !std::mem::replace(&mut allocation.is_exported, true)) {
            self.status.count_hazard(Hazard::Rdma, 1);
        }
    }

    /// `None` unless an allocation starts at `address`.
    pub fn remove(&mut self, address: u64) -> Option<Freed> {
        let take = |(handle, context): (&Handle, &mut Context)| {
            Some((*handle, context.allocations.remove(&address)?))
        };
        let (owner, allocation) = self.contexts.iter_mut().find_map(take)?;
        self.untrack(&allocation);
        Some(Freed { allocation, users: self.peers_of(owner).chain([owner]).collect() })
    }

    fn untrack(&mut self, allocation: &Allocation) {
        self.index.remove(allocation.address);
        self.status.subtract(Field::DirectBytes, allocation.length() as u64);
        self.status.count_hazard(Hazard::Rdma, -i64::from(allocation.is_exported));
        allocation
            .blocks
            .iter()
            .filter_map(|block| block.page)
            .for_each(|page| self.block_cache.give_back(page));
    }

    /// Forgets the handle, which the driver may free or give to a new context at any moment from now.
    pub fn detach(&mut self, handle: Handle) -> DetachedContext {
        let peers = self.peers.extract_if(.., |(owner, peer)| *owner == handle || *peer == handle).collect();
        self.deferred_frees.iter_mut().for_each(|freed| freed.users.retain(|user| *user != handle));
        self.unserved.remove(&handle);
        DetachedContext { handle, context: self.contexts.remove(&handle), peers }
    }

    /// Undoes `detach`, for a context that did not end after all.
    pub fn reattach(&mut self, DetachedContext { handle, context, peers }: DetachedContext) {
        self.contexts.extend(context.map(|context| (handle, context)));
        self.peers.extend(peers);
    }

    /// Frees the allocations of a context that has ended, as the driver does with its own.
    pub fn free_context(&mut self, detached: DetachedContext) {
        for allocation in detached.context.into_iter().flat_map(|context| context.allocations.into_values()) {
            self.untrack(&allocation);
            let _ = allocation.free(self.driver);
        }
    }

    /// Finds and frees the primary contexts that have ended, by a reset or by their last release.
    pub fn free_ended_contexts(&mut self) {
        let has_ended = |handle: &Handle| match made(|id| self.driver.cuCtxGetId(*handle, id)) {
            Ok(id) => self.contexts.get(handle).is_some_and(|context| context.id != id),
            Err(error) => matches!(error, CudaError::CONTEXT_IS_DESTROYED | CudaError::INVALID_CONTEXT),
        };
        let paired = self.peers.iter().flat_map(|(owner, peer)| [*owner, *peer]);
        let known: BTreeSet<_> = self.contexts.keys().copied().chain(paired).collect();
        let ended: Vec<_> = known.into_iter().filter(has_ended).collect();
        for handle in ended {
            let detached = self.detach(handle);
            self.free_context(detached);
        }
    }
}

fn random_key() -> Outcome<Vec<u8>> {
    let mut key = vec![0; KEY_BYTES];
    let mut filled = 0;
    while filled < key.len() {
        let rest = &mut key[filled..];
        // SAFETY: the kernel writes at most `rest`. This is a raw call because glibc had no wrapper before 2.25.
        match unsafe { libc::syscall(libc::SYS_getrandom, rest.as_mut_ptr(), rest.len(), 0) } {
            count @ 0.. => filled += count as usize,
            _ if sys::errno() == libc::EINTR => {}
            _ => return Err(CudaError::OPERATING_SYSTEM),
        }
    }
    Ok(key)
}
