//! How much GPU memory a running process holds.

use super::Checks;
use crate::cli::gpus;
use crate::cli::target::{Member, pid_namespace};
use crate::common::cuda::Uuid;

/// The inode of the host's own pid namespace, `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub enum Footprint {
    Exact(Vec<(Uuid, u64)>),
    /// NVML does not list the process, as in many containers, so this is all that is in use on its GPUs.
    AtMost(Vec<(Uuid, u64)>),
    Unknown,
}

impl Footprint {
    pub fn shares(&self) -> &[(Uuid, u64)] {
        match self {
            Self::Exact(shares) | Self::AtMost(shares) => shares,
            Self::Unknown => &[],
        }
    }
}

impl Checks<'_> {
    fn nvml_lists_everyone(&self) -> bool {
        !self.gpus.is_empty()
            && pid_namespace() == HOST_PID_NAMESPACE
            && self.gpus.iter().all(gpus::Gpu::lists_every_holder)
    }

    pub(super) fn footprint(&self, member: &Member) -> Footprint {
        let listed = gpus::held_by(self.gpus, member);
        if !listed.is_empty() || !member.may_have_context() {
            return Footprint::Exact(listed);
        }
        let in_use = |uuid| gpus::find(self.gpus, uuid).and_then(|gpu| Some((gpu.uuid, gpu.memory()?.used)));
        match member.page() {
            Some(page) => page
                .gpus()
                .into_iter()
                .map(in_use)
                .collect::<Option<_>>()
                .map_or(Footprint::Unknown, Footprint::AtMost),
            None if self.nvml_lists_everyone() => Footprint::Exact(Vec::new()),
            None => Footprint::Unknown,
        }
    }
}
