//! What is known of 2 MiB of an allocation, and of its copy on the host.

use std::ops::Range;
use std::sync::Arc;

use crate::abi::digest::Digest;
use crate::abi::packing::Layout;
use crate::shim::direct::ring::Move;
use crate::shim::memory::pool::BlockCache;

#[derive(Clone, Default)]
pub struct Block {
    /// The digest that the last scan found on the GPU; `None` is zeros.
    pub found: Option<Digest>,
    /// Of the bytes that have that digest. A scan that finds another drops it.
    pub copy: Option<HostCopy>,
}

#[derive(Clone)]
pub struct HostCopy {
    /// In the block cache.
    pub place: Range<usize>,
    /// `None` for plain bytes.
    pub layout: Option<Arc<Layout>>,
    /// False until the bytes have landed.
    pub is_complete: bool,
}

impl Block {
    pub fn has_data(&self) -> bool {
        self.found.is_some()
    }

    pub fn saved(&self) -> Option<&HostCopy> {
        self.copy.as_ref().filter(|copy| copy.is_complete)
    }

    /// True if taking the GPU's memory away would lose its bytes.
    pub fn is_unsaved(&self) -> bool {
        self.has_data() && self.saved().is_none()
    }
}

impl HostCopy {
    /// Between this and the block at `device`.
    pub fn as_move(&self, device: u64, cache: &BlockCache) -> Move {
        let (host, is_pinned) = (cache.addresses_of(&self.place), cache.is_pinned(&self.place));
        Move { device, host, is_pinned, layout: self.layout.clone(), unbacked: 0..0 }
    }
}
