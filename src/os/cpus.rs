//! How many CPUs this process may really use, and how many copy threads suit them.

use std::fs;
use std::path::Path;

use super::cgroup;

/// More threads than this were slower on PCIe 5: the link is the limit, and they only add waiting.
const MOST_AUTO_THREADS: usize = 12;

/// The main thread's mask, since the thread that asks may be pinned to one CPU.
pub fn affinity() -> Option<libc::cpu_set_t> {
    // SAFETY: zeros are a valid set, and the kernel writes no more than the size given.
    unsafe {
        let mut set = std::mem::zeroed();
        (libc::sched_getaffinity(libc::getpid(), size_of::<libc::cpu_set_t>(), &mut set) == 0).then_some(set)
    }
}

/// The CPUs of a NUMA node that the process may use, if there are at least `fewest`.
pub fn on_node(node: usize, fewest: usize) -> Option<libc::cpu_set_t> {
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
    let (listed, mut set) = (ranges_in(&list)?, affinity()?);
    let is_elsewhere = |cpu: &usize| !listed.iter().any(|range| range.contains(cpu));
    // SAFETY: the set is initialised, and has that many bits.
    unsafe {
        (0..libc::CPU_SETSIZE as usize).filter(is_elsewhere).for_each(|cpu| libc::CPU_CLR(cpu, &mut set));
        (libc::CPU_COUNT(&set) as usize >= fewest).then_some(set)
    }
}

/// As in `0-7,16`.
fn ranges_in(list: &str) -> Option<Vec<std::ops::RangeInclusive<usize>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').map(range).collect()
}

pub fn run_this_thread_on(cpus: &libc::cpu_set_t) {
    // SAFETY: the kernel only reads the set.
    unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) };
}

pub fn in_affinity_mask() -> usize {
    // SAFETY: the set is initialised.
    let counted = affinity().map(|set| unsafe { libc::CPU_COUNT(&set) } as usize);
    counted.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// The tightest CPU quota on this process's cgroup and its parents, in CPUs.
pub fn quota() -> Option<f64> {
    cgroup::lineage(Path::new("/proc/self"), "cpu")
        .ok()?
        .dirs
        .iter()
        .filter_map(|dir| quota_of(dir))
        .reduce(f64::min)
}

fn quota_of(dir: &Path) -> Option<f64> {
    let (quota, period) = match fs::read_to_string(dir.join("cpu.max")) {
        Ok(text) => {
            let (quota, period) = text.trim().split_once(' ')?;
            (quota.parse().ok()?, period.parse().ok()?)
        }
        Err(_) => {
            (cgroup::number(dir, "cpu.cfs_quota_us").ok()??, cgroup::number(dir, "cpu.cfs_period_us").ok()??)
        }
    };
    Some(quota as f64 / period as f64)
}

/// Rounds a quota down: spinning threads that overdraw it are stopped in the middle of a copy.
pub fn usable() -> usize {
    in_affinity_mask().min(quota().map_or(usize::MAX, |quota| quota as usize)).max(1)
}

/// Threads for one of `sharers` processes on `cpus` CPUs. A quarter of them is left to the program.
pub fn copy_threads(cpus: usize, sharers: usize) -> usize {
    ((cpus - cpus / 4) / sharers.max(1)).clamp(1, MOST_AUTO_THREADS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threads_follow_the_cpus() {
        assert_eq!([1, 2, 4, 8, 16, 192].map(|cpus| copy_threads(cpus, 1)), [1, 2, 3, 6, 12, 12]);
        assert_eq!([(16, 4), (192, 8), (2, 8)].map(|(cpus, ranks)| copy_threads(cpus, ranks)), [3, 12, 1]);
    }

    #[test]
    fn a_node_s_cpus_are_read_from_its_list() {
        assert_eq!(ranges_in("0-7,16,32-33\n"), Some(vec![0..=7, 16..=16, 32..=33]));
        assert_eq!(ranges_in("\n"), None);
    }

    #[test]
    fn quotas_read_in_both_versions() {
        let quota = |files: &[(&str, &str)]| {
            let dir = tempfile::tempdir().unwrap();
            files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
            quota_of(dir.path())
        };
        assert_eq!(quota(&[("cpu.max", "250000 100000\n")]), Some(2.5));
        assert_eq!(quota(&[("cpu.max", "max 100000\n")]), None);
        assert_eq!(quota(&[("cpu.cfs_quota_us", "50000\n"), ("cpu.cfs_period_us", "100000\n")]), Some(0.5));
        assert_eq!(quota(&[("cpu.cfs_quota_us", "-1\n"), ("cpu.cfs_period_us", "100000\n")]), None);
    }
}
