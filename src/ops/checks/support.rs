//! Refuses a process that the driver would checkpoint and then lose.

use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, bail, ensure};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use super::{Checks, or_refuse};
use crate::abi::page::{Field, Hazard, Note, Page};
use crate::abi::units::MIB;
use crate::os::failure::refused;
use crate::os::process::Process;
use crate::target::Member;

/// From this driver, the processes of a job may share IPC memory.
const IPC_IN_JOBS_SINCE: u32 = 610;

/// Driver 580 opened 11 for a bare context, and 18 for PyTorch's.
const DESCRIPTORS_A_GPU: u64 = 32;

const WITH_DIRECT: &str = "Start all its processes with `--engine direct`, which brings shared memory back and has libraries avoid multicast.";

const WITHOUT_SHARING: &str = "\
Or start it without GPU memory that is shared between processes:
    NCCL:   NCCL_P2P_DISABLE=1 NCCL_CUMEM_ENABLE=0 NCCL_CUMEM_HOST_ENABLE=0 NCCL_NVLS_ENABLE=0
    vLLM:   those, VLLM_ALLREDUCE_USE_SYMM_MEM=0, --disable-custom-all-reduce
            and -cc.pass_config.fuse_allreduce_rms=false
    SGLang: those of NCCL, --disable-custom-all-reduce and --enforce-disable-flashinfer-allreduce-fusion,
            without --enable-nccl-nvls, --enable-symm-mem or --enable-torch-symm-mem";

/// What to do about it, unless that is `WITH_DIRECT` or `WITHOUT_SHARING`.
fn way_out(hazard: Hazard) -> Option<&'static str> {
    Some(match hazard {
        Hazard::IpcImport | Hazard::VmmImport | Hazard::Multicast | Hazard::HostVmm => return None,
        Hazard::Shared => {
            "Only the direct engine can: use `cuwake checkpoint` on the running target. If you did, `cuwake status` says why that engine was not used."
        }
        Hazard::Managed => {
            "Have it free that memory, or use cudaMalloc in place of cudaMallocManaged, a managed pool or a __managed__ variable."
        }
        Hazard::Rdma => {
            "A network card would keep using the old pages. Have it free that memory, or run it without RDMA."
        }
        Hazard::GraphicsImport => "Have it release what it has imported or registered.",
        Hazard::Peermem => {
            "A network card would keep using the old pages. Run it without InfiniBand, as with NCCL_IB_DISABLE=1."
        }
        Hazard::GdrCopy => {
            "Its mappings would keep the old pages. Have it close /dev/gdrdrv, or run it without GDRCopy."
        }
        Hazard::GpuDirectStorage => {
            "A disk would keep using the old pages. Have it call cuFileDriverClose, or run it without cuFile."
        }
    })
}

/// nvidia-uvm's mappings have their address as their offset. Each is managed memory, except for one semaphore pool a
/// context, which is 2 MiB and all resident.
fn has_managed_memory(process: &Process) -> std::io::Result<bool> {
    let is_uvm = |map: &&MemoryMap| map.offset == map.address.0 && map.perms.contains(MMPermissions::SHARED);
    let sizes: Vec<_> =
        process.mappings("maps")?.iter().filter(is_uvm).map(|map| map.address.1 - map.address.0).collect();
    if sizes.len() < 2 || sizes.iter().any(|size| *size != 2 * MIB) {
        return Ok(sizes.iter().any(|size| *size != 2 * MIB));
    }
    // Only now, since this file takes far longer to read.
    Ok(process
        .mappings("smaps")?
        .iter()
        .filter(is_uvm)
        .any(|map| map.extension.map.get("Rss") != Some(&(2 * MIB))))
}

/// For a member that has a peer on its GPU.
fn runs_nccl_on_one_gpu(member: &Member, members: &[&Member]) -> anyhow::Result<bool> {
    // NCCL does that only with this variable. A rank that sets its title loses its environment, so any member's counts.
    for process in members.iter().filter_map(|member| member.process.as_ref()) {
        if process.environment()?.get("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value != "0") {
            return Ok(true);
        }
    }
    // The program may have set it itself.
    if !member.page().is_some_and(|page| page.has_hazard(Hazard::Shared)) {
        return Ok(false);
    }
    let process = member.process.as_ref().context("its libraries cannot be seen from this container")?;
    let is_nccl = |map: &MemoryMap| match &map.pathname {
        MMapPath::Path(path) => {
            path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libnccl.so"))
        }
        _ => false,
    };
    Ok(process.mappings("maps")?.iter().any(is_nccl))
}

impl Checks<'_> {
    /// Without preemption, a rank that waits in a collective keeps its peer off the GPU, and then loses its context.
    pub(super) fn ranks_can_take_turns(&self, member: &Member, members: &[&Member]) -> anyhow::Result<()> {
        let gpus = |member: &Member| member.page().map(Page::gpus);
        let is_beside = |other: &&&Member| {
            let meet = |(own, others): (Vec<_>, Vec<_>)| own.iter().any(|gpu| others.contains(gpu));
            other.may_have_context() && gpus(member).zip(gpus(other)).is_none_or(meet)
        };
        let is_safe = member.field(Field::RestoresPreemption) != 0 || !member.may_have_context();
        if is_safe || members.iter().filter(is_beside).count() < 2 || !runs_nccl_on_one_gpu(member, members)?
        {
            return Ok(());
        }
        bail!(refused(format!(
            "{member} has a peer on its GPU for NCCL, and a restore would leave it without compute preemption.\n  \
             A collective would then cost it its context. The shim prevents that on Hopper with driver 580; elsewhere give \
             each rank a GPU, or use --force if it runs none."
        )))
    }

    pub(super) fn driver_supports(&self, member: &Member, goes_direct: bool) -> anyhow::Result<()> {
        member.refresh()?;
        self.has_plain_gpus(member)?;
        let mut hazards = self.hazards_of(member)?;
        hazards.retain(|hazard| !(*hazard == Hazard::Shared && goes_direct));
        let jobs_take_ipc =
            hazards.contains(&Hazard::IpcImport) && self.gpus()?.driver_release()? >= IPC_IN_JOBS_SINCE;
        hazards.retain(|hazard| !(*hazard == Hazard::IpcImport && jobs_take_ipc && member.is_in_job()));
        if hazards.is_empty() {
            return self.was_watched(member);
        }
        let kinds: Vec<_> = hazards.iter().map(|hazard| hazard.description()).collect();
        let mut lines =
            vec![format!("{member} has {}, which the driver cannot bring back.", kinds.join(" and "))];
        lines.extend(hazards.iter().filter_map(|hazard| way_out(*hazard)).map(String::from));
        if hazards.iter().any(|hazard| way_out(*hazard).is_none()) {
            lines.extend([WITH_DIRECT, WITHOUT_SHARING].map(String::from));
        }
        if hazards == [Hazard::IpcImport] {
            let driver = if jobs_take_ipc {
                "this driver".to_owned()
            } else {
                format!("driver {IPC_IN_JOBS_SINCE} or later")
            };
            lines.push(format!("Or, with {driver}, start it under NVIDIA's `cuda-checkpoint --launch-job`."));
        }
        Err(refused(lines.join("\n  ")))
    }

    /// A restore opens the driver's device files again, and a server may have gone on accepting connections.
    pub fn can_reopen_devices(&self, members: &[&Member]) -> anyhow::Result<()> {
        for member in members.iter().filter(|member| member.may_have_context()) {
            let Some(process) = &member.process else { continue };
            let spare = or_refuse(format_args!("the open files of {member}"), "--force", || {
                Ok(process.spare_descriptors()?)
            })?;
            let wanted = DESCRIPTORS_A_GPU * member.page().map_or(1, |page| page.gpus().len().max(1)) as u64;
            if spare < wanted {
                bail!(refused(format!(
                    "{member} is within {spare} of its limit on open files, and the driver may need {wanted}.\n  \
                     Raise it with `prlimit --pid {} --nofile=LIMIT`.",
                    member.pid
                )));
            }
        }
        Ok(())
    }

    fn hazards_of(&self, member: &Member) -> anyhow::Result<Vec<Hazard>> {
        let mut hazards = member.page().map(|page| page.hazards()).unwrap_or_default();
        if member.field(Field::SeesMappings) == 0
            && member.may_have_context()
            && !hazards.contains(&Hazard::Managed)
        {
            match &member.process {
                Some(process) => hazards.extend(has_managed_memory(process)?.then_some(Hazard::Managed)),
                None => self.note_unchecked(format!(
                    "__managed__ variables in {member}, since its shim does not see them"
                )),
            }
        }
        Ok(hazards)
    }

    /// For a member in which no hazard was seen.
    fn was_watched(&self, member: &Member) -> anyhow::Result<()> {
        if member.page().is_none() {
            // An import leaves no trace outside the process.
            self.note_unchecked(format!(
                "imported, multicast or host VMM memory in {member}, since it runs without the shim"
            ));
        }
        ensure!(!member.has_note(Note::UnwatchedCalls), "some of its CUDA calls are not watched");
        let is_unseen = !member.may_have_context() && !self.footprint(member)?.shares.is_empty();
        ensure!(!is_unseen, "the shim did not see it make its context");
        Ok(())
    }

    fn has_plain_gpus(&self, member: &Member) -> anyhow::Result<()> {
        if !member.may_have_context() {
            return Ok(());
        }
        let refuse = |gpu: &dyn Display, is_mig: bool, is_mps: bool| {
            let (how, fix) = match (is_mig, is_mps) {
                (true, _) => ("split by MIG", "use a whole GPU"),
                (_, true) => ("shared through MPS", "stop the MPS daemon and start it again"),
                _ => return Ok(()),
            };
            Err(refused(format!(
                "{member} is on {gpu}, which is {how}, where the driver cannot checkpoint; {fix}"
            )))
        };
        if self.relies_on_shim(member)? {
            return refuse(&"a GPU", member.field(Field::Mig) != 0, member.field(Field::Mps) != 0);
        }
        let all = self.gpus()?.all();
        let split = all.iter().map(|gpu| gpu.is_split_by_mig()).collect::<anyhow::Result<Vec<_>>>()?;
        // Under MIG, NVML may list no process at all, and a process knows its GPU by another UUID.
        let used =
            if split.contains(&false) { self.footprint(member)?.shares } else { vec![(&all[0], None)] };
        for (gpu, is_split) in all.iter().zip(split) {
            let is_used = used.iter().any(|(own, _)| own.uuid == gpu.uuid);
            refuse(
                gpu,
                is_used && is_split,
                gpu.mps_clients()?.iter().any(|client| *client == member.pid || is_used),
            )?;
        }
        Ok(())
    }
}
