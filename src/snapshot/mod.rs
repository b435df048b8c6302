//! Snapshots: a whole process tree in a store. CRIU has the CPU's side, and the GPU's images are in the store
//! while it dumps, so that it does not copy them too.

mod connections;
pub mod criu;
mod files;
mod host;
pub mod reaper;
pub mod save;
pub mod shared_memory;
mod shims;
mod sockets;
pub mod start;
mod tcp_image;
