//! The ways to fill a buffer that the GPU reads next.

/// Where a copy leaves its bytes. Streaming them to memory costs the CPU least, but the GPU reads fresh bytes
/// faster from the shared cache. The half ways stream every other page, which shares the cost between the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filling {
    Streamed,
    /// These two are for a buffer that outgrows the core's own cache, from which the GPU reads at half speed.
    HalfCached,
    Cached,
    HalfDemoted,
    Demoted,
}

impl Filling {
    pub const ALL: [Self; 5] =
        [Self::Streamed, Self::HalfCached, Self::Cached, Self::HalfDemoted, Self::Demoted];

    #[cfg(target_arch = "x86_64")]
    pub(super) fn caches(self, address: usize) -> bool {
        match self {
            Self::Streamed => false,
            Self::HalfCached | Self::HalfDemoted => address & super::SMALL_PAGE != 0,
            Self::Cached | Self::Demoted => true,
        }
    }

    pub(super) fn demotes(self) -> bool {
        matches!(self, Self::HalfDemoted | Self::Demoted)
    }
}
