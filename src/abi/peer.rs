//! How processes that share GPU memory name each other.

/// Random, since pids mean nothing across namespaces. It ends in the pid that the process has in its own, for messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerId(pub u64);

impl PeerId {
    pub const BITS: u32 = 60;
    /// Linux has at most 2^22 pids.
    const PIDS: u64 = 1 << 22;

    pub fn new(random: u64, pid: u32) -> Self {
        Self(random % (1 << Self::BITS) / Self::PIDS * Self::PIDS + u64::from(pid) % Self::PIDS)
    }

    pub fn pid(self) -> u32 {
        (self.0 % Self::PIDS) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub id: PeerId,
    /// Only an exporter is still a peer then, since its memory outlives it.
    pub has_exited: bool,
}

impl Peer {
    pub(super) fn to_word(self) -> u64 {
        self.id.0 | u64::from(self.has_exited) << 63
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { id: PeerId(word << 1 >> 1), has_exited: word >> 63 == 1 }
    }
}
