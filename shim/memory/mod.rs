//! Host memory: the pages that hold images, and the copies into and out of them.

pub mod copy;
pub mod low_addresses;
pub mod pool;
