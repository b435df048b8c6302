//! What passes between a shim with `CUWAKE_IDLE` and the command. The shim keeps the time, and runs the command for all else:
//!
//! ```text
//! cuwake idle GROUP leave MILLISECONDS   checkpoint the group, if it has been idle for that long
//! cuwake idle GROUP wake                 restore it
//! cuwake idle GROUP room GPU BYTES       have other groups leave; exit 0 if the allocation is worth another try
//! ```
//!
//! A shim may be older than the command, so these only grow.

use super::pieces::Fields;

/// `cuwake run` sets these two: a number for the launch, and its own path.
pub const GROUP_VARIABLE: &str = "_CUWAKE_IDLE_GROUP";
pub const PROGRAM_VARIABLE: &str = "_CUWAKE_PROGRAM";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Idleness {
    /// The processes of one launch leave and come back together.
    pub group: u64,
    pub idle_ms: u64,
    /// When it began to wait for GPU memory, by `journal::now`. 0 if it does not.
    pub waiting_since: u64,
}

impl Idleness {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        [self.group, self.idle_ms, self.waiting_since].map(u64::to_le_bytes).concat()
    }

    pub(super) fn read(fields: &mut Fields) -> Option<Self> {
        Some(Self { group: fields.long()?, idle_ms: fields.long()?, waiting_since: fields.long()? })
    }
}
