//! Which GPUs a process is on, and how much it holds there.

use procfs::process::MMapPath;

use super::Checks;
use crate::abi::cuda::Uuid;
use crate::gpu::Gpu;
use crate::os::process::pid_namespace;
use crate::target::Member;

/// The inode of the host's own pid namespace, `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Footprint<'a> {
    /// With `None` where NVML does not list the process, as in many containers. Any of that GPU's memory may be its own.
    pub shares: Vec<(&'a Gpu, Option<u64>)>,
}

impl Checks<'_> {
    /// For a member that is on the GPU.
    pub(super) fn footprint(&self, member: &Member) -> anyhow::Result<Footprint<'_>> {
        if self.relies_on_shim(member)? {
            return Ok(Footprint { shares: Vec::new() });
        }
        let gpus = self.gpus()?;
        let listed = member.process.as_ref().map_or(Ok(Vec::new()), |process| gpus.held_by(process.pid))?;
        let holds_nothing = !member.may_have_context()
            || (member.page().is_none()
                && pid_namespace()? == HOST_PID_NAMESPACE
                && gpus.list_every_holder());
        let mut shares: Vec<_> = listed.iter().map(|(uuid, bytes)| (*uuid, Some(*bytes))).collect();
        let seen = member.page().map(|page| page.gpus()).unwrap_or_default();
        if listed.is_empty() && !holds_nothing {
            let possible = if seen.is_empty() { self.possible_gpus(member)? } else { seen };
            shares.extend(possible.into_iter().map(|uuid| (uuid, None)));
        } else {
            // One that does not answer is missing from the list.
            seen.into_iter().try_for_each(|uuid| gpus.find(uuid).map(drop))?;
        }
        let shares = shares.into_iter().map(|(uuid, bytes)| Ok((gpus.find(uuid)?, bytes)));
        Ok(Footprint { shares: shares.collect::<anyhow::Result<_>>()? })
    }

    /// Those that it may be on. Its environment proves nothing, since a program may set `CUDA_VISIBLE_DEVICES` itself.
    pub(super) fn possible_gpus(&self, member: &Member) -> anyhow::Result<Vec<Uuid>> {
        if let Some(visible) =
            member.page().map(|page| page.visible_gpus()).filter(|visible| !visible.is_empty())
        {
            return Ok(visible);
        }
        let all = self.gpus()?.all();
        let maps = member
            .process
            .as_ref()
            .filter(|_| all.len() > 1)
            .map(|process| process.mappings("maps"))
            .transpose()?;
        // `cuInit` maps the device file of each GPU that the process can see.
        let mut mapped = Vec::new();
        for gpu in all {
            let file = gpu.device_file()?.map(|file| MMapPath::Path(file.into()));
            let is_mapped =
                maps.iter().flat_map(|maps| maps.iter()).any(|map| Some(&map.pathname) == file.as_ref());
            mapped.extend(is_mapped.then_some(gpu.uuid));
        }
        Ok(if mapped.is_empty() { all.iter().map(|gpu| gpu.uuid).collect() } else { mapped })
    }
}
