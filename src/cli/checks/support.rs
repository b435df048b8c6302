//! Refuses a process that the driver would checkpoint and then lose.

use super::Checks;
use crate::cli::failure::refused;
use crate::cli::gpus::{self, Gpu};
use crate::cli::target::Member;
use crate::common::page::{Hazard, Note};

/// From this driver, the processes of a job may share IPC memory.
const IPC_IN_JOBS_SINCE: u32 = 610;

const WITHOUT_SHARING: &str = "\
Start it without GPU memory that is shared between processes:
    NCCL:   NCCL_P2P_DISABLE=1 NCCL_CUMEM_ENABLE=0 NCCL_CUMEM_HOST_ENABLE=0 NCCL_NVLS_ENABLE=0
    vLLM:   those, VLLM_ALLREDUCE_USE_SYMM_MEM=0, --disable-custom-all-reduce
            and -cc.pass_config.fuse_allreduce_rms=false
    SGLang: those of NCCL, --disable-custom-all-reduce and --enforce-disable-flashinfer-allreduce-fusion,
            without --enable-nccl-nvls, --enable-symm-mem or --enable-torch-symm-mem";

impl Checks<'_> {
    pub(super) fn driver_supports(&self, members: &[&Member]) -> anyhow::Result<()> {
        for member in members {
            self.has_no_hazard(member)?;
            self.has_plain_gpus(member)?;
        }
        Ok(())
    }

    fn has_no_hazard(&self, member: &Member) -> anyhow::Result<()> {
        let page = member.page();
        let blind = match &page {
            None => Some("it runs without the shim"),
            Some(_) if !member.may_have_context() && !self.footprint(member).shares().is_empty() => {
                Some("the shim did not see it start CUDA")
            }
            Some(page) => page
                .notes()
                .any(|note| note == Note::UnwatchedCalls)
                .then_some("it uses calls that are not watched"),
        };
        if let Some(why) = blind {
            self.cannot_check(format!("imported, managed or multicast memory in {member}, since {why}"));
        }
        let mut hazards = page.map(|page| page.hazards()).unwrap_or_default();
        let jobs_take_ipc =
            !hazards.is_empty() && gpus::driver_release().is_some_and(|release| release >= IPC_IN_JOBS_SINCE);
        hazards.retain(|hazard| !(*hazard == Hazard::IpcImport && jobs_take_ipc && member.is_in_job()));
        if hazards.is_empty() {
            return Ok(());
        }
        let kinds: Vec<_> = hazards.iter().map(|hazard| hazard.description()).collect();
        let mut reason = format!("{member} has {}, which the driver cannot bring back.", kinds.join(" and "));
        if hazards.contains(&Hazard::Managed) {
            reason += "\n  Have it free that memory, or use cudaMalloc in place of cudaMallocManaged.";
        }
        if hazards.contains(&Hazard::Rdma) {
            reason += "\n  A network card would keep using the old pages. Have it free that memory, or run it without RDMA.";
        }
        if hazards.iter().any(|hazard| !matches!(hazard, Hazard::Managed | Hazard::Rdma)) {
            reason = format!("{reason}\n  {WITHOUT_SHARING}");
        }
        if hazards == [Hazard::IpcImport] {
            let driver = if jobs_take_ipc {
                "this driver".to_owned()
            } else {
                format!("driver {IPC_IN_JOBS_SINCE} or later")
            };
            reason +=
                &format!("\n  Or, with {driver}, start it under NVIDIA's `cuda-checkpoint --launch-job`.");
        }
        Err(refused(reason))
    }

    fn has_plain_gpus(&self, member: &Member) -> anyhow::Result<()> {
        if !member.may_have_context() {
            return Ok(());
        }
        if self.gpus.is_empty() {
            self.cannot_check(format!("MIG and MPS, since {}", self.blind_spot()));
        }
        let known = member.page().map(|page| page.gpus()).unwrap_or_default();
        let listed = self.footprint(member);
        let known: Vec<_> = known.into_iter().chain(listed.shares().iter().map(|(uuid, _)| *uuid)).collect();
        let uses = |gpu: &Gpu| {
            known.iter().any(|uuid| gpus::find(self.gpus, *uuid).is_some_and(|own| own.uuid == gpu.uuid))
        };

        // Under MIG, NVML may list no process at all.
        let all_split = self.gpus.iter().all(Gpu::is_split_by_mig);
        if let Some(gpu) = self.gpus.iter().find(|gpu| all_split || (uses(gpu) && gpu.is_split_by_mig())) {
            return Err(refused(format!(
                "{member} is on {gpu}, which is split by MIG, where the driver cannot checkpoint; use a whole GPU"
            )));
        }
        let is_client =
            |gpu: &&Gpu| gpu.mps_clients().iter().any(|client| *client == member.pid || uses(gpu));
        match self.gpus.iter().find(is_client) {
            Some(gpu) => Err(refused(format!(
                "{member} is on {gpu}, which is shared through MPS, where the driver cannot checkpoint; stop the MPS daemon and start it again"
            ))),
            None => Ok(()),
        }
    }
}
