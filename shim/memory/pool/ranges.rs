//! Which entry of the status page's list of address ranges belongs to which part of the pool.

/// Staging buffers that can be open at once. Driver 580 uses one.
pub const SLOTS: usize = 8;
/// The status page lists the images' ranges, then the free pages' and the block cache's.
pub const FRESH_RANGES: usize = SLOTS;
pub const SPARES_RANGE: usize = SLOTS + 2;
pub const BLOCK_CACHE_RANGE: usize = SLOTS + 3;
