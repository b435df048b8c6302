//! Snapshots: a whole process tree in a store. CRIU has the CPU's side, and the GPU's images are in the store
//! while it dumps, so that it does not copy them too.
//!
//! `save` and `start` are the two operations. `launch` chooses between a snapshot and a fresh start, and leaves a
//! `saver` to make an automatic one. A started tree runs below a `reaper`, and a `stand_in` passes signals on to it.

mod connections;
pub mod criu;
mod criu_image;
mod files;
pub mod hook;
mod host;
mod identity;
mod key;
pub mod launch;
mod mounts;
mod network;
mod pages;
pub mod ports;
pub mod privileges;
mod prune;
pub mod read_files;
pub mod reaper;
pub mod requests;
pub mod save;
pub mod saver;
mod shared_memory;
mod shims;
mod sockets;
pub mod stand_in;
pub mod start;
mod start_count;
mod tcp_image;
mod written_files;
