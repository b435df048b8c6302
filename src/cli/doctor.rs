//! `cuwake doctor`: is this host ready, and what would make it faster.

use std::path::Path;
use std::{fs, iter};

use serde::Serialize;

use super::{compat, output};
use crate::abi::settings::Settings;
use crate::abi::units::Bytes;
use crate::gpu::{self, Gpu, Gpus, driver};
use crate::ops::embedded;
use crate::os::host_memory::Limits;
use crate::os::{cpus, program, runtime_dir};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// It works, but slower or with less than it could.
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    topic: &'static str,
    verdict: Verdict,
    found: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(topic: &'static str, found: String) -> Self {
        Self { topic, verdict: Verdict::Ok, found, fix: None }
    }

    fn warn_if(self, condition: bool, fix: &str) -> Self {
        self.mark(condition, Verdict::Warn, fix)
    }

    fn fail_if(self, condition: bool, fix: &str) -> Self {
        self.mark(condition, Verdict::Fail, fix)
    }

    /// The first problem that is found is the one reported.
    fn mark(self, condition: bool, verdict: Verdict, fix: &str) -> Self {
        if condition && self.fix.is_none() {
            Self { verdict, fix: Some(fix.to_owned()), ..self }
        } else {
            self
        }
    }
}

pub fn doctor(json: bool) -> anyhow::Result<()> {
    let gpus = Gpus::open(gpu::PATIENCE).unwrap_or_default();
    let gpus = gpus.all();
    let findings: Vec<_> = iter::once(driver_finding(gpus))
        .chain(gpus.iter().flat_map(|gpu| [gpu_finding(gpu), link(gpu), numa(gpu)]))
        .chain([huge_pages(), cpu(), memory(gpus), setup(), criu()])
        .collect();
    let failures = findings.iter().filter(|finding| finding.verdict == Verdict::Fail).count();
    if json {
        output::json(&serde_json::json!({ "ready": failures == 0, "findings": findings }))?;
    } else {
        let rows = findings.iter().flat_map(|finding| {
            let verdict = ["ok", "WARN", "FAIL"][finding.verdict as usize];
            let fix =
                finding.fix.as_ref().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]);
            iter::once(vec![verdict.to_owned(), finding.topic.to_owned(), finding.found.clone()]).chain(fix)
        });
        output::line(output::table(&rows.collect::<Vec<_>>(), &[]))?;
    }
    anyhow::ensure!(failures == 0, "this host is not ready; see the fixes above");
    Ok(())
}

fn driver_finding(gpus: &[Gpu]) -> Finding {
    let version = gpu::driver_version();
    let found = match (&version, driver::libcuda().is_ok()) {
        (_, false) => "no libcuda.so.1".to_owned(),
        (Ok(version), true) => format!(
            "{version}, {} the checkpoint API",
            if driver::api().is_ok() { "with" } else { "without" }
        ),
        (Err(error), true) => error.to_string(),
    };
    Finding::ok("driver", found)
        .fail_if(
            driver::api().is_err(),
            "install NVIDIA driver 570 or later; without a GPU, try `cuwake bench --simulate`",
        )
        .warn_if(
            version.is_err(),
            "the checks are slower without libnvidia-ml.so.1, and refuse if it fails; in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES",
        )
        .fail_if(gpus.is_empty(), "no GPU is visible; in a container, pass one in, as with `--gpus all`")
}

fn gpu_finding(gpu: &Gpu) -> Finding {
    let persistent = gpu.ask(|device| device.is_in_persistent_mode()).ok().flatten().unwrap_or(true);
    let name = &gpu.model;
    Finding::ok(
        "gpu",
        format!("{gpu}: {name}, {}, persistence mode {}", gpu.uuid, if persistent { "on" } else { "off" }),
    )
    .warn_if(
        gpu.is_split_by_mig().unwrap_or(false),
        "it is split by MIG, so checkpoints on it are refused; use a whole GPU",
    )
    .warn_if(
        gpu.mps_clients().is_ok_and(|clients| !clients.is_empty()),
        "it is shared through MPS, so checkpoints on it are refused; stop the MPS daemon",
    )
    .warn_if(!persistent, "run nvidia-persistenced, or each restore onto an idle GPU waits for it to start")
}

/// An idle GPU lowers its generation to save power, so only the width shows a fault.
fn link(gpu: &Gpu) -> Finding {
    let Ok(Some((generation, width, most))) = gpu.ask(|device| {
        Ok((device.max_pcie_link_gen()?, device.current_pcie_link_width()?, device.max_pcie_link_width()?))
    }) else {
        return Finding::ok("link", format!("{gpu}: NVML does not say; `cuwake bench` measures it"));
    };
    // A lane carries 0.985 GB/s in generation 3, and twice as much in each one after.
    let rate = 0.985 * 2f64.powi(generation as i32 - 3) * f64::from(width);
    Finding::ok("link", format!("{gpu}: PCIe {generation} x{width}, at most {rate:.0} GB/s each way"))
        .warn_if(
            width < most,
            &format!("the card can do x{most}; move it to a slot with all its lanes, or reseat it"),
        )
}

fn numa(gpu: &Gpu) -> Finding {
    let nodes = read("/sys/devices/system/node/online");
    if !nodes.contains(['-', ',']) {
        return Finding::ok("numa", format!("{gpu}: the host has one node"));
    }
    // NVML writes the PCI domain with eight digits, and sysfs with four.
    let address = gpu
        .ask(|device| device.pci_info())
        .ok()
        .flatten()
        .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
    let node =
        address.and_then(|address| read(format!("/sys/bus/pci/devices/{address}/numa_node")).parse().ok());
    let status = read("/proc/self/status");
    let allowed = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:")).unwrap_or(&nodes);
    numa_finding(&gpu.to_string(), node, allowed.trim())
}

fn numa_finding(gpu: &str, node: Option<u32>, allowed: &str) -> Finding {
    let Some(node) = node else {
        return Finding::ok("numa", format!("{gpu}: its node is unknown")).warn_if(
            true,
            "the far node can halve the copy rate; try `numactl --cpunodebind N --preferred N` for each N",
        );
    };
    let holds_node = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().is_ok_and(|first: u32| first <= node)
            && last.parse().is_ok_and(|last: u32| node <= last)
    };
    Finding::ok("numa", format!("{gpu}: on node {node}; memory may come from {allowed}"))
        .warn_if(!allowed.split(',').any(holds_node), &format!("add node {node} to the cgroup's cpuset.mems"))
}

fn huge_pages() -> Finding {
    let modes = read("/sys/kernel/mm/transparent_hugepage/enabled");
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("absent");
    let off_for_us =
        read("/proc/self/status").lines().any(|line| line.starts_with("THP_enabled:") && line.ends_with('0'));
    let hugetlb = Limits::of(Path::new("/proc/self")).map_or(0, |limits| limits.free_hugetlb());
    let off_for_host = !matches!(mode, "always" | "madvise");
    Finding::ok("huge pages", format!("transparent: {mode}; hugetlb: {} free", Bytes(hugetlb)))
        .warn_if(
            off_for_host && hugetlb == 0,
            "write madvise to /sys/kernel/mm/transparent_hugepage/enabled, or raise vm.nr_hugepages",
        )
        .warn_if(
            off_for_us && hugetlb == 0,
            "a parent process turned transparent huge pages off with prctl; start from another",
        )
}

fn cpu() -> Finding {
    let (in_mask, quota, threads) =
        (cpus::in_affinity_mask(), cpus::quota(), cpus::copy_threads(cpus::usable(), 1));
    let limit = quota.map_or("no quota".to_owned(), |quota| format!("a quota of {quota:.1}"));
    let is_small = threads < cpus::copy_threads(usize::MAX, 1);
    Finding::ok("cpus", format!("{in_mask} in the affinity mask, {limit}: {threads} copy threads"))
        .warn_if(
            is_small && cpus::usable() < in_mask,
            "raise the cgroup's CPU quota; copies get faster up to 16 CPUs",
        )
        .warn_if(is_small, "give the program more CPUs; copies get faster up to 16")
}

fn memory(gpus: &[Gpu]) -> Finding {
    let largest = gpus
        .iter()
        .filter_map(|gpu| gpu.memory().ok())
        .map(|memory| memory.free + memory.used)
        .max()
        .unwrap_or(0);
    let tightest = match Limits::of(Path::new("/proc/self")) {
        Ok(limits) => limits.tightest().clone(),
        Err(error) => {
            return Finding::ok("memory", error.to_string())
                .warn_if(true, "mount /proc and the cgroups, or checkpoints need --force=host-memory");
        }
    };
    let (place, remedy) = match &tightest.limit {
        Some(file) => (format!("under {}", file.display()), "raise that limit"),
        None => ("on the host".to_owned(), "add or free memory"),
    };
    Finding::ok("memory", format!("{} free {place}", Bytes(tightest.bytes))).warn_if(
        tightest.bytes < largest,
        &format!(
            "a process that fills the GPU needs up to {}, and would be refused; {remedy}",
            Bytes(largest)
        ),
    )
}

fn setup() -> Finding {
    let (settings, bad) = Settings::from_env();
    let places = runtime_dir::prepare(&settings)
        .map_err(anyhow::Error::from)
        .and_then(|dir| Ok((dir, embedded::shim()?)));
    match (bad.first(), places) {
        (Some(bad), _) => {
            Finding::ok("setup", bad.to_string()).fail_if(true, &format!("correct or unset {}", bad.variable))
        }
        (None, Err(error)) => Finding::ok("setup", "cannot write cuwake's files".to_owned())
            .fail_if(true, &format!("{error:#}")),
        (None, Ok((dir, shim))) => {
            Finding::ok("setup", format!("sockets in {}, shim at {}", dir.display(), shim.display()))
        }
    }
}

fn criu() -> Finding {
    let (version, is_new_enough) = match crate::snapshot::criu::version() {
        Ok(Some(found)) => found,
        lacking => {
            let why = lacking.map_or_else(|error| format!("{error:#}"), |_| "not on PATH".to_owned());
            return Finding::ok("criu", why)
                .warn_if(true, "install CRIU 4.2 or later, if processes are to be saved to disk");
        }
    };
    let (command, is_us) = program::on_path(compat::NAME).into_iter().next().unzip();
    let runs = command.map_or("no cuda-checkpoint on PATH".to_owned(), |path| {
        format!("its plugin runs {}", path.display())
    });
    let own = std::env::current_exe().unwrap_or_else(|_| "cuwake".into());
    let lacking = crate::snapshot::privileges::lacking();
    Finding::ok("criu", format!("{version}; {runs}"))
        .warn_if(lacking.is_some(), &format!("for snapshots: {}", lacking.unwrap_or_default()))
        .warn_if(!is_new_enough, "install CRIU 4.2 or later; older ones fail on current kernels")
        .warn_if(
            is_us != Some(true),
            &format!(
                "for cuwake's checks: ln -s {} DIR/cuda-checkpoint, with DIR first on PATH",
                own.display()
            ),
        )
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gpu_s_node_must_be_known_and_allowed() {
        let fix = |node, allowed| numa_finding("GPU 0", node, allowed).fix;
        assert_eq!([fix(Some(1), "0-3"), fix(Some(4), "0-1,4")], [None, None]);
        assert_eq!(fix(Some(2), "0-1,4").unwrap(), "add node 2 to the cgroup's cpuset.mems");
        assert!(fix(None, "0-1").unwrap().contains("numactl"));
    }
}
