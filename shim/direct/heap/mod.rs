//! Every allocation that the engine has taken charge of, and the contexts that use them.
//!
//! `pointers` and `vmm` answer the program's two kinds of call, and `contexts` follows its contexts. For a checkpoint,
//! `scan` finds what must move, `attachment` lets go of what is shared, and `offload` moves the rest. `reload` brings
//! it back, partly from a `handover` of the helper's, or straight from the block cache's `pins`.

mod allocation;
mod attachment;
mod block;
mod contexts;
mod handover;
mod links;
mod load;
mod mapping;
mod offload;
mod pins;
mod pointers;
mod preloaded;
mod reload;
mod room;
mod scan;
mod slabs;
mod stream;
mod vmm;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;

pub use self::allocation::Allocation;
use self::allocation::Origin;
use self::block::Block;
pub use self::block::HostCopy;
pub use self::room::Room;
use self::slabs::Slabs;
use super::driver::{Driver, Handle, Outcome};
use super::events::Events;
use super::index::{Facts, Index};
use super::overlap::Handover;
use super::resources::ContextResources;
use super::sharing::{IpcTicket, Sharing, Ticket};
use crate::abi::cuda::CudaError;
use crate::abi::page::{Field, Hazard, Page};
use crate::shim::memory::pool::BlockCache;
use crate::shim::staged::Engine;

/// The blocks that are checked at once behind a copy: about 15 ms of the link.
const BATCH: usize = 512;

/// How much a checkpoint takes off the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    Everything,
    /// At least this many more bytes, or else all the allocations.
    KeepContext {
        bytes: u64,
    },
}

/// A context that has allocated or imported, now or earlier.
pub struct Context {
    /// The driver's id for the context. A reset changes it, whereas a primary context keeps its handle.
    id: u64,
    device: c_int,
    pub resources: ContextResources,
    slabs: Slabs,
    /// The block cache's pins are this context's, and end with it.
    has_pins: bool,
}

/// A pointer that the program has freed, and the contexts whose work may still use it.
pub struct Freed {
    facts: Facts,
    users: Vec<Handle>,
}

impl Freed {
    /// The driver's own free waits for the GPU, and an unmap does not.
    pub fn wait_until_unused(&self, driver: &Driver) -> Outcome {
        let wait_for = |context: &Handle| driver.within(*context, || driver.cuCtxSynchronize());
        self.users.iter().map(wait_for).fold(Ok(()), Outcome::and)
    }
}

/// What the heap shares with the calls that must not wait for it.
pub struct Tables {
    pub index: Index,
    pub events: Events,
    pub sharing: Sharing,
}

impl Tables {
    /// True if another process or the CPU may use some of the memory.
    pub fn shares(&self, status: &Page) -> bool {
        self.sharing.is_in_use() || status.has_hazard(Hazard::Shared)
    }
}

pub struct Heap {
    driver: &'static Driver,
    engine: &'static Engine,
    status: &'static Page,
    tables: &'static Tables,
    key: Arc<[u8]>,
    pub block_cache: BlockCache,
    pub contexts: BTreeMap<Handle, Context>,
    /// Contexts whose allocations are all the driver's.
    unserved: BTreeSet<Handle>,
    /// The second of each pair may use the first one's memory.
    peers: BTreeSet<(Handle, Handle)>,
    /// By serial.
    allocations: BTreeMap<u64, Allocation>,
    /// The serial behind each mapping that the program has made, by its start.
    mapped: BTreeMap<u64, u64>,
    /// What each context got for the IPC handles that it has open.
    opened: BTreeMap<(Handle, IpcTicket), Facts>,
    /// Exports that the program has given up, and other processes still hold.
    kept_for_peers: BTreeSet<u64>,
    /// Freed while a graph was being captured, when nothing may wait for the GPU.
    pub deferred_frees: Vec<Freed>,
    /// From the driver's restore to the reload that follows, by context. It is `None` where the helper failed.
    pub handovers: BTreeMap<Handle, Option<Handover>>,
    /// Of the last scan.
    depth: Depth,
    /// The end of the last window that has passed to or from a store.
    streamed_to: Option<u32>,
    /// From the start of a `detach` to the end of an `attach`.
    pub is_detached: bool,
    /// Peers or the CPU could have written to shared memory since it was last digested.
    may_have_stale_digests: bool,
    /// The page of the block cache at which `pin_more` goes on.
    pin_from: Option<usize>,
}

impl Heap {
    pub fn new(driver: &'static Driver, engine: &'static Engine, tables: &'static Tables) -> Self {
        let (key, contexts, unserved, peers, allocations, mapped, opened, kept_for_peers, deferred_frees) =
            Default::default();
        Self {
            driver,
            engine,
            status: engine.status,
            tables,
            key,
            block_cache: BlockCache::new(&engine.pool),
            contexts,
            unserved,
            peers,
            allocations,
            mapped,
            opened,
            kept_for_peers,
            deferred_frees,
            handovers: BTreeMap::new(),
            depth: Depth::Everything,
            streamed_to: None,
            is_detached: false,
            may_have_stale_digests: false,
            pin_from: None,
        }
    }

    fn moved(&mut self) -> impl Iterator<Item = &mut Allocation> {
        self.allocations.values_mut().filter(|allocation| allocation.is_moved())
    }

    fn blocks(&mut self) -> impl Iterator<Item = &mut Block> {
        self.moved().flat_map(|allocation| &mut allocation.blocks)
    }

    pub fn keeps_context(&self) -> bool {
        self.depth != Depth::Everything
    }

    fn insert(&mut self, allocation: Allocation) -> u64 {
        let serial = self.tables.sharing.next_serial();
        self.status.add(Field::DirectBytes, allocation.gpu_bytes());
        self.status.count_hazard(Hazard::Shared, allocation.is_on_host().into());
        self.may_have_stale_digests |= allocation.is_on_host();
        self.allocations.insert(serial, allocation);
        serial
    }

    fn get(&mut self, serial: u64) -> Outcome<&mut Allocation> {
        self.allocations.get_mut(&serial).ok_or(CudaError::INVALID_VALUE)
    }

    /// Offers an allocation of this process's own to its peers.
    fn export(&mut self, serial: u64) -> Outcome<Ticket> {
        let (sharing, allocation) = (&self.tables.sharing, self.get(serial)?);
        let is_own = matches!(allocation.origin, Origin::Private | Origin::Exported);
        let offer = allocation.offer().filter(|_| is_own && allocation.properties.can_be_exported());
        let (offer, exports) = (offer.ok_or(CudaError::INVALID_VALUE)?, sharing.start_exports()?);
        exports.offer(serial, offer);
        allocation.origin = Origin::Exported;
        self.may_have_stale_digests = true;
        exports.set_context(self.contexts.keys().next().copied());
        Ok(Ticket { exporter: sharing.id, serial })
    }

    /// Frees an allocation once neither the program nor a peer has a use for it.
    fn free_if_unused(&mut self, serial: u64) -> Outcome {
        let Some(allocation) = self.allocations.get(&serial) else { return Ok(()) };
        self.kept_for_peers.remove(&serial);
        if allocation.is_used() {
            return Ok(());
        }
        let exports = self.tables.sharing.exports().filter(|_| matches!(allocation.origin, Origin::Exported));
        if exports.is_some_and(|exports| !exports.withdraw_if_unused(serial)) {
            self.kept_for_peers.insert(serial);
            return Ok(());
        }
        let allocation = self.allocations.remove(&serial).ok_or(CudaError::UNKNOWN)?;
        self.status.subtract(Field::DirectBytes, allocation.gpu_bytes());
        self.status.count_hazard(Hazard::Shared, -i64::from(allocation.is_on_host()));
        self.status.count_hazard(Hazard::Rdma, -i64::from(allocation.is_given_to_rdma));
        let copies = allocation.blocks.iter().filter_map(|block| block.copy.as_ref());
        copies.for_each(|copy| self.block_cache.give_back(copy.place.clone()));
        allocation.free(self.driver)
    }

    pub fn may_have_more_to_free(&self) -> bool {
        !self.deferred_frees.is_empty() || !self.kept_for_peers.is_empty()
    }

    /// Frees what was kept for peers that have let go since. The memory must be on the GPU.
    pub fn sweep(&mut self) {
        std::mem::take(&mut self.kept_for_peers)
            .into_iter()
            .for_each(|serial| _ = self.free_if_unused(serial));
    }

    pub fn give_to_rdma(&mut self, range: Range<u64>) {
        let of_pointer = self.tables.index.find(range.start).map(|facts| facts.serial);
        for serial in self.mapped_in(range).into_iter().map(|(_, serial)| serial).chain(of_pointer) {
            if self
                .get(serial)
                .is_ok_and(|allocation| !std::mem::replace(&mut allocation.is_given_to_rdma, true))
            {
                self.status.count_hazard(Hazard::Rdma, 1);
            }
        }
    }

    /// The start and serial of each of the program's mappings that overlaps `range`.
    fn mapped_in(&self, range: Range<u64>) -> Vec<(u64, u64)> {
        let overlaps = |(start, serial): &(u64, u64)| {
            let mut mappings = self.allocations.get(serial).into_iter().flat_map(|it| &it.mappings);
            mappings.any(|mapping| mapping.addresses.start == *start && mapping.addresses.end > range.start)
        };
        let below = self.mapped.range(..range.end).rev().map(|(start, serial)| (*start, *serial));
        below.take_while(overlaps).collect()
    }
}
