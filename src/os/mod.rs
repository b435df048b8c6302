//! What Linux offers. The first group is also built into the shim, so it may not use the command's dependencies.

pub mod cgroup;
pub mod cpus;
pub mod elf;
pub mod helper_socket;
pub mod host_memory;
pub mod runtime_dir;
pub mod sockets;

#[cfg(feature = "cli")]
pub mod deadline;
#[cfg(feature = "cli")]
pub mod descriptors;
#[cfg(feature = "cli")]
pub mod failure;
#[cfg(feature = "cli")]
pub mod io_uring;
#[cfg(feature = "cli")]
pub mod links;
#[cfg(feature = "cli")]
pub mod loopback;
#[cfg(feature = "cli")]
pub mod process;
#[cfg(feature = "cli")]
pub mod process_memory;
#[cfg(feature = "cli")]
pub mod program;
#[cfg(feature = "cli")]
pub mod session;
#[cfg(feature = "cli")]
pub mod signals;
#[cfg(feature = "cli")]
pub mod threads;
