//! How much more host memory a process can take before the kernel kills something.

use std::io;
use std::path::{Path, PathBuf};

use super::cgroup;
use crate::abi::units::MIB;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Headroom {
    pub bytes: u64,
    /// The cgroup file whose limit binds; `None` for the host's own memory.
    pub limit: Option<PathBuf>,
}

/// Every bound on one process: first the host's, then one for each cgroup limit above it.
pub struct Limits {
    pub ordinary: Vec<Headroom>,
    /// On 2 MiB hugetlb pages.
    pub hugetlb: Vec<Headroom>,
    /// False where no mount shows the cgroups, so that only the host's bounds are known.
    pub sees_cgroups: bool,
}

impl Limits {
    pub fn of_host() -> io::Result<Self> {
        let table = cgroup::read(Path::new("/proc"), "meminfo")?.unwrap_or_default();
        let available = value_of(&table, "MemAvailable")
            .ok_or_else(|| io::Error::other("/proc/meminfo lacks MemAvailable"))?;
        let pages = |key| value_of(&table, key).unwrap_or(0);
        let unclaimed = pages("HugePages_Free").saturating_sub(pages("HugePages_Rsvd"));
        let hugetlb = if pages("Hugepagesize") == 2048 { unclaimed * 2 * MIB } else { 0 };
        let [ordinary, hugetlb] =
            [available << 10, hugetlb].map(|bytes| vec![Headroom { bytes, limit: None }]);
        Ok(Self { ordinary, hugetlb, sees_cgroups: false })
    }

    /// Of the process at `proc_dir`.
    pub fn of(proc_dir: &Path) -> io::Result<Self> {
        let (mut limits, memory) = (Self::of_host()?, cgroup::lineage(proc_dir, "memory")?);
        limits.sees_cgroups = !memory.dirs.is_empty();
        for dir in &memory.dirs {
            limits.ordinary.extend(under_limit(dir)?);
        }
        if limits.free_hugetlb() > 0 {
            for dir in cgroup::lineage(proc_dir, "hugetlb")?.dirs {
                limits.hugetlb.extend(under_hugetlb_limits(&dir)?);
            }
            if memory.options.contains("memory_hugetlb_accounting") {
                limits.hugetlb.extend_from_slice(&limits.ordinary[1..]);
            }
        }
        Ok(limits)
    }

    pub fn tightest(&self) -> &Headroom {
        self.ordinary.iter().min_by_key(|bound| bound.bytes).expect("the host is always among them")
    }

    pub fn free_hugetlb(&self) -> u64 {
        self.hugetlb.iter().map(|bound| bound.bytes).min().unwrap_or(0)
    }
}

/// For work that only gains speed from memory, and so takes none if the limits cannot be read.
pub fn own_headroom() -> u64 {
    Limits::of(Path::new("/proc/self")).map_or(0, |limits| limits.tightest().bytes)
}

/// The room under one limit, where `reclaimable` of its usage counts as free.
fn room(
    dir: &Path,
    [limit_file, usage_file]: [&str; 2],
    reclaimable: impl FnOnce() -> io::Result<u64>,
) -> io::Result<Option<Headroom>> {
    // v1 writes "no limit" as a huge number.
    let Some(limit) = cgroup::number(dir, limit_file)?.filter(|limit| *limit < 1 << 60) else {
        return Ok(None);
    };
    let usage = cgroup::number(dir, usage_file)?
        .ok_or_else(|| io::Error::other(format!("{} has no {usage_file}", dir.display())))?;
    let bytes = limit.saturating_sub(usage.saturating_sub(reclaimable()?));
    Ok(Some(Headroom { bytes, limit: Some(dir.join(limit_file)) }))
}

/// Page cache counts as free, since the kernel reclaims it before it kills. tmpfs is not on these lists.
fn under_limit(dir: &Path) -> io::Result<Option<Headroom>> {
    let cache = |keys: [&'static str; 2]| {
        move || {
            let stat = cgroup::read(dir, "memory.stat")?.unwrap_or_default();
            Ok(keys.iter().filter_map(|key| value_of(&stat, key)).sum())
        }
    };
    let v2 = room(dir, ["memory.max", "memory.current"], cache(["active_file", "inactive_file"]))?;
    let v1_files = ["memory.limit_in_bytes", "memory.usage_in_bytes"];
    Ok(v2.or(room(dir, v1_files, cache(["total_active_file", "total_inactive_file"]))?))
}

/// A group can limit both the pages in use and those that are reserved.
fn under_hugetlb_limits(dir: &Path) -> io::Result<Vec<Headroom>> {
    let mut bounds = Vec::new();
    for prefix in ["hugetlb.2MB", "hugetlb.2MB.rsvd"] {
        for names in [["max", "current"], ["limit_in_bytes", "usage_in_bytes"]] {
            let [limit, usage] = names.map(|name| format!("{prefix}.{name}"));
            bounds.extend(room(dir, [&limit, &usage], || Ok(0))?);
        }
    }
    Ok(bounds)
}

fn value_of(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == key).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn headroom(files: &[(&str, &str)]) -> Option<u64> {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        under_limit(dir.path()).unwrap().map(|headroom| headroom.bytes)
    }

    #[test]
    fn page_cache_counts_as_free_in_v2_but_tmpfs_does_not() {
        let stat = "anon 100\nfile 800\nshmem 200\ninactive_file 500\nactive_file 100\n";
        assert_eq!(
            headroom(&[("memory.max", "1000\n"), ("memory.current", "900\n"), ("memory.stat", stat)]),
            Some(700)
        );
        assert_eq!(headroom(&[("memory.max", "max\n"), ("memory.current", "900\n")]), None);
    }

    #[test]
    fn v1_counts_its_children_s_cache() {
        let stat = "inactive_file 1\nactive_file 1\ntotal_inactive_file 300\ntotal_active_file 100\n";
        let usage = ("memory.usage_in_bytes", "900\n");
        assert_eq!(headroom(&[("memory.limit_in_bytes", "1000\n"), usage, ("memory.stat", stat)]), Some(500));
        assert_eq!(headroom(&[("memory.limit_in_bytes", "9223372036854771712\n"), usage]), None);
    }
}
