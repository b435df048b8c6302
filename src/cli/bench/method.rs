//! What the benchmark can time, and how each method's process is set up.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use clap::ValueEnum;

use crate::abi::settings::Engine;
use crate::abi::units::GIB;
use crate::ops::launch;

/// More than a context adds to an image on any GPU so far.
pub const CONTEXT_ROOM: u64 = GIB;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// The driver alone, with no shim
    Driver,
    /// A preallocated pool, and one thread with libc's memcpy
    Pool,
    /// The pool and the copy threads, with the default settings
    Threads,
    /// The pool and the copy threads, with CUWAKE_POOL set
    Preallocated,
    /// The direct engine, with the default settings
    Direct,
    /// The direct engine, with CUWAKE_POOL set
    DirectPreallocated,
    /// The direct engine, with `cuwake helper` running
    Overlap,
    /// The direct engine, with `checkpoint --keep-context`
    KeepContext,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Every byte of the data changes before each cycle
    Changing,
    /// Weights that never change, and a cache that is unused but for a few blocks
    Server,
    /// The same, with the cache full of data
    ServerFilled,
}

impl Method {
    pub fn title(self) -> &'static str {
        match self {
            Self::Driver => "driver alone",
            Self::Pool => "pool only, preallocated",
            Self::Threads => "pool + threads",
            Self::Preallocated => "pool + threads, preallocated",
            Self::Direct => "direct",
            Self::DirectPreallocated => "direct, preallocated",
            Self::Overlap => "direct, with the helper",
            Self::KeepContext => "direct, context kept",
        }
    }

    pub fn is_direct(self) -> bool {
        matches!(self, Self::Direct | Self::DirectPreallocated | Self::Overlap | Self::KeepContext)
    }

    /// The variables that tune the copy threads and the pages are left as the user has set them.
    pub fn set_up(self, command: &mut Command, shim: &Path, size: u64) {
        let preloads = env::var_os("LD_PRELOAD").unwrap_or_default();
        for variable in ["CUWAKE_NAME", "CUWAKE_ENGINE", "CUWAKE_POOL"] {
            command.env_remove(variable);
        }
        match self {
            Self::Driver => {
                command.env("LD_PRELOAD", launch::other_preloads(&preloads).join(OsStr::new(":")))
            }
            _ => command.env("LD_PRELOAD", launch::with_shim(shim, &preloads)),
        };
        if matches!(self, Self::Pool | Self::Preallocated | Self::DirectPreallocated) {
            command.env("CUWAKE_POOL", (size + CONTEXT_ROOM).to_string());
        }
        if self.is_direct() {
            command.env("CUWAKE_ENGINE", Engine::Direct.word());
        }
        if self == Self::Pool {
            command.envs([("CUWAKE_THREADS", "1"), ("CUWAKE_COPY", "portable"), ("CUWAKE_CACHE", "keep")]);
        }
    }
}
