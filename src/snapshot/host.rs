//! What a snapshot needs of the host that starts it: the same driver, the same kind of GPU and the same files.

use std::collections::BTreeSet;
use std::env::VarError;
use std::path::Path;

use anyhow::{Context, bail};
use procfs::process::{MMPermissions, MMapPath};

use super::{identity, read_files, shared_memory};
use crate::abi::cuda::{GpuPair, Uuid};
use crate::gpu::{self, Gpus, uploader};
use crate::os::failure::refused;
use crate::os::links;
use crate::os::process::Process;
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

/// The files that CRIU will map again by their paths. Those that the processes write through are among `written_files`.
pub fn needed_files(tree: &[Process]) -> anyhow::Result<Vec<NeededFile>> {
    let mut paths = BTreeSet::new();
    for process in tree {
        for map in procfs::process::Process::new(process.pid)?.maps()? {
            if let MMapPath::Path(path) = map.pathname
                && !map.perms.contains(MMPermissions::SHARED | MMPermissions::WRITE)
                && path.parent() != Some(shared_memory::DIR.as_ref())
                && links::unless_gone(&path, Path::metadata)?.is_some_and(|about| about.is_file())
            {
                paths.extend(path.to_str().map(String::from));
            }
        }
    }
    identity::of_each(paths)
}

/// Each GPU that `CUDA_VISIBLE_DEVICES` leaves to this command, with its model.
pub fn visible_gpus() -> anyhow::Result<Vec<(Uuid, String)>> {
    let all = Gpus::through_nvml(gpu::PATIENCE)?;
    let visible = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Err(VarError::NotPresent) => all.visible_with(None),
        // Starting CUDA takes longer, but only it knows the order of unlike GPUs, and what to make of a bad entry.
        list => all.named_by(&list?).map_or_else(uploader::visible_gpus, Ok)?,
    };
    visible.into_iter().map(|uuid| Ok((uuid, all.find(uuid)?.model.clone()))).collect()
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

    // Each keeps its GPU if that is visible, and the others get one of the same model.
    let mut free = visible_gpus().map_err(cannot_check)?;
    let mut device_map = Vec::new();
    let used: Option<Vec<_>> = used.iter().map(|gpu| Some((gpu.uuid.parse().ok()?, &gpu.model))).collect();
    let mut used = used.context("the snapshot names a GPU by a malformed UUID; save it again")?;
    used.sort_by_key(|(uuid, _)| free.iter().all(|(own, _)| own != uuid));
    for (old, model) in used {
        free.sort_by_key(|(own, _)| *own != old);
        match free.iter().position(|(_, own)| own == model) {
            Some(index) => device_map.push(GpuPair { old, new: free.remove(index).0 }),
            None => differences.push(format!("it needs one more {model} than this command can see")),
        }
    }

    differences
        .extend(snapshot.automatic.as_ref().map(read_files::differences).transpose()?.into_iter().flatten());
    for files in [&snapshot.needed_files, &snapshot.written_files] {
        differences.extend(identity::differences(files, false)?);
    }
    differences.extend(identity::differences(&snapshot.appended_files, true)?);
    if !differences.is_empty() {
        let advice = if snapshot.automatic.is_some() { "" } else { "\n  Save it again here, or give --or." };
        bail!(refused(format!(
            "this host differs from the snapshot's:{}{advice}",
            identity::listed(differences)
        )));
    }
    let moves = device_map.iter().any(|pair| pair.old != pair.new);
    Ok(if moves && given.is_empty() { device_map } else { given.to_vec() })
}
