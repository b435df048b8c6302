//! cuwake takes a running CUDA program off the GPU and brings it back.
//!
//! This crate is the source of three artefacts, not a library to depend on: the command (`cli`), the
//! preloaded shim (`shim`) and the simulated driver (`sim`). The last two export C symbols, so they are
//! never compiled into the command. `docs/architecture.md` is the guide to the code and its layers.

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
pub mod os;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
mod gpu;
#[cfg(feature = "cli")]
mod ops;
#[cfg(feature = "cli")]
mod serve;
#[cfg(feature = "cli")]
mod snapshot;
#[cfg(feature = "cli")]
mod store;
#[cfg(feature = "cli")]
mod target;
#[cfg(feature = "cli")]
mod telemetry;

#[cfg(all(feature = "shim", not(feature = "cli")))]
#[path = "../shim/mod.rs"]
mod shim;

/// The layers of the shim that hook nothing, for their unit tests.
#[cfg(all(test, feature = "cli"))]
#[path = "../shim"]
#[allow(dead_code, unused_imports, reason = "their callers are the hooks")]
mod shim {
    mod memory;
    mod sys;
}

#[cfg(all(feature = "sim", not(any(feature = "cli", feature = "shim"))))]
#[path = "../sim/mod.rs"]
mod sim;
