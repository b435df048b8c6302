//! What a snapshot needs of the host that starts it: the same driver, the same kind of GPU and the same files.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, bail};
use procfs::process::{MMPermissions, MMapPath};

use crate::abi::cuda::GpuPair;
use crate::gpu::{self, Gpus};
use crate::os::failure::refused;
use crate::os::links;
use crate::os::process::Process;
use crate::store::in_parallel;
use crate::store::manifest::{Gpu, Host, NeededFile, Snapshot};
use crate::target::Member;

/// How the kernel's names for x86's instruction sets start. On Arm it lists nothing else.
const X86_SETS: [&str; 13] = [
    "sse",
    "ssse",
    "avx",
    "amx",
    "fma",
    "bmi",
    "f16c",
    "sha",
    "aes",
    "vaes",
    "gfni",
    "cldemote",
    "clflushopt",
];

fn cpu_features() -> anyhow::Result<Vec<String>> {
    let info = std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let line = info.lines().find(|line| line.starts_with("flags") || line.starts_with("Features"));
    let (_, names) = line.and_then(|line| line.split_once(':')).context("/proc/cpuinfo lists no features")?;
    Ok(names
        .split_whitespace()
        .filter(|name| !cfg!(target_arch = "x86_64") || X86_SETS.iter().any(|set| name.starts_with(set)))
        .map(String::from)
        .collect())
}

pub fn describe(members: &[Member]) -> anyhow::Result<Host> {
    let used: BTreeSet<_> = members.iter().filter_map(Member::page).flat_map(|page| page.gpus()).collect();
    let all = Gpus::through_nvml(gpu::PATIENCE)?;
    let describe = |uuid| anyhow::Ok(Gpu { model: all.find(uuid)?.model.clone(), uuid: uuid.to_string() });
    let gpus = used.into_iter().map(describe).collect::<anyhow::Result<_>>()?;
    Ok(Host {
        architecture: std::env::consts::ARCH.to_owned(),
        cpu_features: cpu_features()?,
        driver: gpu::driver_version()?,
        gpus,
    })
}

/// The files that CRIU will map again by their paths. Those that the processes write through are left to its checks.
pub fn needed_files(tree: &[Process]) -> anyhow::Result<Vec<NeededFile>> {
    let mut paths = BTreeSet::new();
    for process in tree {
        for map in procfs::process::Process::new(process.pid)?.maps()? {
            if let MMapPath::Path(path) = map.pathname
                && !map.perms.contains(MMPermissions::SHARED | MMPermissions::WRITE)
                && !path.starts_with("/dev")
                && links::unless_gone(&path, Path::metadata)?.is_some_and(|about| about.is_file())
            {
                paths.extend(path.to_str().map(String::from));
            }
        }
    }
    let identify = |(): &mut (), path: &String| {
        let read = open_plain(path).and_then(|(file, about)| Ok((hash_of(file)?, about)));
        let (hash, about) = read.with_context(|| format!("cannot read {path}"))?;
        Ok(NeededFile {
            path: path.clone(),
            bytes: about.len(),
            modified: modified(&about),
            hash,
            saved_as: None,
            owner: None,
        })
    };
    in_parallel(&Vec::from_iter(paths), || Ok(()), identify)
}

fn modified(about: &std::fs::Metadata) -> i64 {
    about.mtime().saturating_mul(1_000_000_000).saturating_add(about.mtime_nsec())
}

/// The path's owner may have put a pipe or a link to a device there.
pub fn open_plain(path: &str) -> std::io::Result<(File, std::fs::Metadata)> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    match place.metadata()? {
        about if about.is_file() => Ok((File::open(format!("/proc/self/fd/{}", place.as_raw_fd()))?, about)),
        _ => Err(std::io::Error::other("it is not a plain file")),
    }
}

fn hash_of(file: File) -> std::io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_hex().to_string())
}

fn is_same(needed: &NeededFile) -> std::io::Result<bool> {
    let (file, about) = open_plain(&needed.path)?;
    let is_untouched = modified(&about) == needed.modified;
    Ok(about.len() == needed.bytes && (is_untouched || hash_of(file)? == needed.hash))
}

/// Refuses a host that differs. Returns the device map that the snapshot needs here, unless one is `given`.
pub fn check(snapshot: &Snapshot, given: &[GpuPair]) -> anyhow::Result<Vec<GpuPair>> {
    let Host { architecture, cpu_features: used_features, driver, gpus: used } = &snapshot.host;
    let mut differences = Vec::new();
    if architecture != std::env::consts::ARCH {
        differences.push(format!("it was saved on {architecture}"));
    }
    let own_features = cpu_features()?;
    let lacking: Vec<_> = used_features.iter().filter(|name| !own_features.contains(name)).cloned().collect();
    differences.extend((!lacking.is_empty()).then(|| format!("this CPU lacks {}", lacking.join(", "))));
    let cannot_check = |error| refused(format!("cannot check this host's driver and GPUs: {error:#}"));
    let own_driver = gpu::driver_version().map_err(cannot_check)?;
    if *driver != own_driver {
        differences.push(format!("it was saved with driver {driver}, and this host has {own_driver}"));
    }

    // Each keeps its GPU if this host has it, and the others get one of the same model.
    let mut free: Vec<_> = Gpus::through_nvml(gpu::PATIENCE)
        .map_err(cannot_check)?
        .all()
        .iter()
        .map(|gpu| (gpu.uuid, gpu.model.clone()))
        .collect();
    let mut device_map = Vec::new();
    let used: Option<Vec<_>> = used.iter().map(|gpu| Some((gpu.uuid.parse().ok()?, &gpu.model))).collect();
    let mut used = used.context("the snapshot names a GPU by a malformed UUID; save it again")?;
    used.sort_by_key(|(uuid, _)| free.iter().all(|(own, _)| own != uuid));
    for (old, model) in used {
        free.sort_by_key(|(own, _)| *own != old);
        match free.iter().position(|(_, own)| own == model) {
            Some(index) => device_map.push(GpuPair { old, new: free.remove(index).0 }),
            None => differences.push(format!("it needs one more {model} than this host has")),
        }
    }

    let compare = |(): &mut (), needed: &NeededFile| {
        Ok(match is_same(needed) {
            Ok(is_same) => (!is_same).then(|| format!("{} has changed", needed.path)),
            Err(error) => Some(format!("{}: {error}", needed.path)),
        })
    };
    differences.extend(in_parallel(&snapshot.needed_files, || Ok(()), compare)?.into_iter().flatten());
    if !differences.is_empty() {
        let more = differences.split_off(differences.len().min(8)).len();
        differences.extend((more > 0).then(|| format!("and {more} more")));
        bail!(refused(format!(
            "this host differs from the snapshot's:\n  {}\n  Save it again here, or give --or.",
            differences.join("\n  ")
        )));
    }
    let moves = device_map.iter().any(|pair| pair.old != pair.new);
    Ok(if moves && given.is_empty() { device_map } else { given.to_vec() })
}
