//! Finds a process's control groups, v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};

/// The directories of the group that limits `controller` for the process at `proc_dir`, and of its parents.
pub fn lineage(proc_dir: &Path, controller: &str) -> Vec<PathBuf> {
    let groups = fs::read_to_string(proc_dir.join("cgroup")).unwrap_or_default();
    let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
    lineage_in(&groups, &String::from_utf8_lossy(&mounts), controller)
}

fn lineage_in(groups: &str, mounts: &str, controller: &str) -> Vec<PathBuf> {
    let lists = |list: &str| list.split(',').any(|name| name == controller);
    let memberships: Vec<_> =
        groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).collect();
    // A controller that is bound to v1 is absent from v2.
    let v1 = memberships.iter().find(|(controllers, _)| lists(controllers));
    let Some((_, group)) = v1.or_else(|| memberships.iter().find(|(controllers, _)| controllers.is_empty()))
    else {
        return Vec::new();
    };
    let from_mount = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let [_, _, _, root, mount_point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        let [kind, _, options] = filesystem.split(' ').collect::<Vec<_>>()[..] else { return None };
        let wanted = if v1.is_some() { kind == "cgroup" && lists(options) } else { kind == "cgroup2" };
        let below_mount =
            Path::new(group).strip_prefix(root).ok().filter(|path| wanted && !path.starts_with(".."))?;
        Some(below_mount.ancestors().map(|path| Path::new(mount_point).join(path)).collect())
    };
    mounts.lines().find_map(from_mount).unwrap_or_default()
}

/// The number that a cgroup file starts with. `None` if it is missing or says `max` or `-1`.
pub fn number(dir: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(dir.join(file)).ok()?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = "\
30 24 0:26 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw
31 24 0:27 /docker/c1 /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
32 24 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset";

    #[test]
    fn v2_lists_every_parent() {
        let expected = ["/sys/fs/cgroup/unified/a/b", "/sys/fs/cgroup/unified/a", "/sys/fs/cgroup/unified"];
        assert_eq!(lineage_in("0::/a/b\n", MOUNTS, "memory"), expected.map(PathBuf::from));
    }

    #[test]
    fn v1_wins_and_a_container_sees_its_group_at_the_mount_point() {
        let groups = "3:cpuset:/\n2:cpu,cpuacct:/docker/c1\n0::/a\n";
        assert_eq!(lineage_in(groups, MOUNTS, "cpu"), [PathBuf::from("/sys/fs/cgroup/cpu,cpuacct")]);
    }

    #[test]
    fn a_group_outside_our_namespace_is_unknown() {
        assert!(lineage_in("0::/../other\n", MOUNTS, "memory").is_empty());
    }
}
