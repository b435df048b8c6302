//! The last cycle's figures from a status page, with both engines' shares added up.

use std::fmt;

use serde::Serialize;

use crate::abi::page::{Field, Page};
use crate::abi::units::{Bytes, gb_per_second};
use crate::os::process::Process;

/// What became of the bytes. Each is `None` if the driver copied alone, which cannot be counted.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CycleStats {
    pub bytes: Option<u64>,
    /// These three add up to `bytes`: zeros that take no host memory, what had a current copy there, and the rest.
    pub zero_bytes: Option<u64>,
    pub unchanged_bytes: Option<u64>,
    pub copied_bytes: Option<u64>,
    /// Of `bytes`, the direct engine's. The staged engine had the rest.
    pub direct_bytes: Option<u64>,
    /// Of `bytes` less the zeros, what packing has spared the host's memory and the link.
    pub saved_by_packing_bytes: Option<u64>,
    /// Of `bytes`, what came back through the helper while the driver restored the context.
    pub overlapped_bytes: Option<u64>,
}

impl CycleStats {
    pub fn of(page: &Page) -> Self {
        let (direct, unchanged) = (page.get(Field::DirectImageBytes), page.get(Field::DirectUnchangedBytes));
        let bytes = page.get(Field::ImageBytes) + direct;
        let zeros = page.get(Field::OutZeroBytes) + page.get(Field::DirectZeroBytes);
        // A shim that does not pack leaves this 0.
        let packed = Some(page.get(Field::DirectPackedBytes)).filter(|packed| *packed > 0);
        let saved =
            |packed: u64| direct.saturating_sub(page.get(Field::DirectZeroBytes).saturating_add(packed));
        Self {
            saved_by_packing_bytes: Some(packed.map_or(0, saved)),
            overlapped_bytes: Some(page.get(Field::OverlappedBytes)),
            bytes: Some(bytes),
            zero_bytes: Some(zeros),
            unchanged_bytes: Some(unchanged),
            copied_bytes: Some(bytes.saturating_sub(zeros + unchanged)),
            direct_bytes: Some(direct),
        }
    }
}

impl fmt::Display for CycleStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bytes, zeros, unchanged, copied, direct] =
            [self.bytes, self.zero_bytes, self.unchanged_bytes, self.copied_bytes, self.direct_bytes]
                .map(|bytes| Bytes(bytes.unwrap_or(0)));
        let staged = Bytes(bytes.0 - direct.0);
        write!(
            f,
            "{direct} direct and {staged} staged; {zeros} zeros, {unchanged} unchanged, {copied} copied"
        )?;
        let others =
            [("packing saved", self.saved_by_packing_bytes), ("the helper brought", self.overlapped_bytes)];
        others.into_iter().try_for_each(|(words, bytes)| match bytes {
            Some(bytes @ 1..) => write!(f, "; {words} {}", Bytes(bytes)),
            _ => Ok(()),
        })
    }
}

/// What was copied one way, before any packing, and the time from each engine's first copy to its last.
pub struct CopyStats {
    bytes: u64,
    nanos: u64,
}

impl CopyStats {
    pub fn out(page: &Page) -> Self {
        Self::sum(page, [Field::OutBytes, Field::DirectOutBytes], [Field::OutNanos, Field::DirectOutNanos])
    }

    pub fn back(page: &Page) -> Self {
        Self::sum(page, [Field::InBytes, Field::DirectInBytes], [Field::InNanos, Field::DirectInNanos])
    }

    fn sum(page: &Page, bytes: [Field; 2], nanos: [Field; 2]) -> Self {
        let sum = |fields: [Field; 2]| fields.map(|field| page.get(field)).iter().sum();
        Self { bytes: sum(bytes), nanos: sum(nanos) }
    }

    pub fn seconds(&self) -> f64 {
        self.nanos as f64 / 1e9
    }

    pub fn gb_per_second(&self) -> Option<f64> {
        (self.nanos > 0).then(|| gb_per_second(self.bytes, self.seconds()))
    }
}

/// The bytes that the kernel says are behind the pool's addresses, and how many of them are in huge pages.
pub fn measure_pool(page: &Page, process: &Process) -> Option<(u64, u64)> {
    let ranges = page.pool_ranges();
    let (mut bytes, mut huge) = (0, 0);
    for map in procfs::process::Process::new(process.pid).ok()?.smaps().ok()? {
        let (start, end) = map.address;
        if ranges.iter().any(|range| range.start < end && start < range.end) {
            let size = |key| map.extension.map.get(key).copied().unwrap_or(0);
            bytes += size("Rss") + size("Swap") + size("Private_Hugetlb");
            huge += size("AnonHugePages") + size("Private_Hugetlb");
        }
    }
    Some((bytes, huge))
}
