//! Finds a process's control groups, v1 or v2.

use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// The directories of the group and of its parents. There is none if no mount can show them.
    pub dirs: Vec<PathBuf>,
    /// The mount's own options.
    pub options: String,
}

/// The groups that limit `controller` for the process at `proc_dir`.
pub fn lineage(proc_dir: &Path, controller: &str) -> io::Result<Lineage> {
    let groups = read(proc_dir, "cgroup")?.unwrap_or_default();
    let mounts = read(Path::new("/proc/self"), "mountinfo")?.unwrap_or_default();
    lineage_in(&groups, &mounts, controller)
        .ok_or_else(|| io::Error::other("its cgroup lies outside those that are mounted here"))
}

fn lineage_in(groups: &str, mounts: &str, controller: &str) -> Option<Lineage> {
    let lists = |list: &str| list.split(',').any(|name| name == controller);
    let memberships: Vec<_> =
        groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).collect();
    // A controller that is bound to v1 is absent from v2.
    let v1 = memberships.iter().find(|(controllers, _)| lists(controllers));
    let Some((_, group)) = v1.or_else(|| memberships.iter().find(|(controllers, _)| controllers.is_empty()))
    else {
        return Some(Lineage::default());
    };
    let mounts: Vec<_> = mounts
        .lines()
        .filter_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let [_, _, _, root, mount_point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let [kind, _, options] = filesystem.split(' ').collect::<Vec<_>>()[..] else { return None };
            let wanted = if v1.is_some() { kind == "cgroup" && lists(options) } else { kind == "cgroup2" };
            wanted.then_some((root, mount_point, options))
        })
        .collect();
    let through = |(root, mount_point, options): &(&str, &str, &str)| {
        let below_mount = Path::new(group).strip_prefix(root).ok().filter(|path| !path.starts_with(".."))?;
        let dirs = below_mount.ancestors().map(|path| Path::new(mount_point).join(path)).collect();
        Some(Lineage { dirs, options: (*options).to_owned() })
    };
    // Under a mount from outside our cgroup namespace, no process can tell where its group is.
    let is_out_of_sight = mounts.iter().all(|(root, ..)| root.starts_with("/.."));
    mounts.iter().find_map(through).or_else(|| is_out_of_sight.then(Lineage::default))
}

/// `None` only if there is no such file.
pub fn read(dir: &Path, file: &str) -> io::Result<Option<String>> {
    let path = dir.join(file);
    match fs::read(&path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(io::Error::new(error.kind(), format!("{}: {error}", path.display()))),
    }
}

/// The number that a cgroup file starts with. `None` if it is missing or says `max` or `-1`.
pub fn number(dir: &Path, file: &str) -> io::Result<Option<u64>> {
    let Some(text) = read(dir, file)? else { return Ok(None) };
    match text.split_whitespace().next().unwrap_or_default() {
        "max" | "-1" => Ok(None),
        word => word
            .parse()
            .map(Some)
            .map_err(|_| io::Error::other(format!("{} holds no number", dir.join(file).display()))),
    }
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
        assert_eq!(lineage_in("0::/a/b\n", MOUNTS, "memory").unwrap().dirs, expected.map(PathBuf::from));
    }

    #[test]
    fn v1_wins_and_a_container_sees_its_group_at_the_mount_point() {
        let groups = "3:cpuset:/\n2:cpu,cpuacct:/docker/c1\n0::/a\n";
        assert_eq!(
            lineage_in(groups, MOUNTS, "cpu").unwrap().dirs,
            [PathBuf::from("/sys/fs/cgroup/cpu,cpuacct")]
        );
    }

    #[test]
    fn a_group_outside_our_namespace_is_unknown() {
        assert!(lineage_in("0::/../other\n", MOUNTS, "memory").is_none());
        assert_eq!(lineage_in("0::/../other\n", "", "memory"), Some(Lineage::default()));
    }
}
