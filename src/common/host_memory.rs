//! How much more host memory a process can take before the kernel kills something.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup;
use super::units::MIB;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Headroom {
    pub bytes: u64,
    /// The cgroup file whose limit binds; `None` for the host's own memory.
    pub limit: Option<PathBuf>,
}

/// Every bound on the process at `proc_dir`: the host's, and one for each cgroup above it with a limit.
pub fn bounds(proc_dir: &Path) -> Vec<Headroom> {
    on_host()
        .into_iter()
        .chain(cgroup::lineage(proc_dir, "memory").iter().filter_map(|dir| under_limit(dir)))
        .collect()
}

pub fn on_host() -> Option<Headroom> {
    meminfo("MemAvailable").map(|kib| Headroom { bytes: kib << 10, limit: None })
}

pub fn own_headroom() -> u64 {
    bounds(Path::new("/proc/self")).iter().map(|bound| bound.bytes).min().unwrap_or(u64::MAX)
}

/// Bytes of 2 MiB hugetlb pages that no one has claimed. They count towards no other bound.
pub fn free_hugetlb() -> u64 {
    let pages = |key| meminfo(key).unwrap_or(0);
    if pages("Hugepagesize") == 2048 {
        pages("HugePages_Free").saturating_sub(pages("HugePages_Rsvd")) * 2 * MIB
    } else {
        0
    }
}

/// A line of `/proc/meminfo`, in that line's own unit.
pub fn meminfo(key: &str) -> Option<u64> {
    value_of(&fs::read_to_string("/proc/meminfo").ok()?, key)
}

/// Page cache counts as free, since the kernel reclaims it before it kills. tmpfs is not on these lists.
fn under_limit(dir: &Path) -> Option<Headroom> {
    let versions = [
        ("memory.max", "memory.current", ["active_file", "inactive_file"]),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", ["total_active_file", "total_inactive_file"]),
    ];
    versions.into_iter().find_map(|(limit_file, usage_file, cache_keys)| {
        // v1 writes "no limit" as a huge number.
        let limit = cgroup::number(dir, limit_file).filter(|limit| *limit < 1 << 60)?;
        let stat = fs::read_to_string(dir.join("memory.stat")).unwrap_or_default();
        let cache: u64 = cache_keys.iter().filter_map(|key| value_of(&stat, key)).sum();
        let held = cgroup::number(dir, usage_file)?.saturating_sub(cache);
        Some(Headroom { bytes: limit.saturating_sub(held), limit: Some(dir.join(limit_file)) })
    })
}

fn value_of(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == key).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headroom(files: &[(&str, &str)]) -> Option<u64> {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        under_limit(dir.path()).map(|headroom| headroom.bytes)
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
