//! Checks a device map, and completes it: the driver wants every GPU that the process can see on both sides.

use std::collections::BTreeSet;

use anyhow::bail;

use super::requirement::GpuRequirement;
use super::{Checks, or_refuse};
use crate::abi::cuda::{GpuPair, Uuid};
use crate::os::failure::refused;
use crate::target::Member;

const DEVICE_MAPS_SINCE: u32 = 580;

fn bad_map(why: String) -> anyhow::Error {
    refused(format!("--device-map: {why}"))
}

/// True if all of it is on GPUs that the map leads to, as after a restore that was rolled back.
pub(super) fn has_followed(requirements: &[GpuRequirement], given: &[GpuPair]) -> bool {
    let is_destination =
        |gpu: &Uuid| given.iter().any(|pair| pair.new == *gpu) && given.iter().all(|pair| pair.old != *gpu);
    !requirements.is_empty()
        && requirements.iter().flat_map(|requirement| &requirement.gpus).all(is_destination)
}

impl Checks<'_> {
    /// `in_use` has the GPUs that the target is known to be on.
    pub(super) fn check_device_map(&self, given: &[GpuPair], in_use: &BTreeSet<Uuid>) -> anyhow::Result<()> {
        let gpus = self.gpus()?;
        if gpus.driver_release()? < DEVICE_MAPS_SINCE {
            bail!(bad_map(format!("it needs driver {DEVICE_MAPS_SINCE} or later")));
        }
        let is_named = |gpu: &&Uuid| given.iter().any(|pair| pair.old == **gpu);
        let moves_nothing = !in_use.iter().any(|gpu| is_named(&gpu));
        let is_displaced = |gpu: &&Uuid| moves_nothing || given.iter().any(|pair| pair.new == **gpu);
        if let Some(missing) = in_use.iter().filter(|gpu| !is_named(gpu)).find(is_displaced) {
            bail!(bad_map(format!("the target uses {missing}, which the map must name")));
        }
        for (index, GpuPair { old, new }) in given.iter().enumerate() {
            if given[..index].iter().any(|earlier| earlier.old == *old || earlier.new == *new) {
                bail!(bad_map(format!("{old}={new} names a GPU for the second time")));
            }
            match (gpus.get(*old), gpus.get(*new)) {
                (_, None) => {
                    bail!(bad_map(format!("this host has no {new}; `nvidia-smi -L` lists its GPUs")))
                }
                (Some(from), Some(to)) if from.model != to.model => {
                    bail!(bad_map(format!("a process cannot move from {} to {}", from.model, to.model)))
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// By its shim's word, or else a guess from its environment. The driver turns a wrong map down without harm.
    fn visible_to(&self, member: &Member, given: &[GpuPair]) -> anyhow::Result<Vec<Uuid>> {
        let known = member.page().map(|page| page.visible_gpus()).unwrap_or_default();
        if !known.is_empty() || self.relies_on_shim(member)? {
            return Ok(known);
        }
        let (gpus, named) = (self.gpus()?, given.iter().map(|pair| pair.old));
        let environment = member.process.as_ref().map(|process| process.environment()).transpose()?;
        let guess = gpus.visible_with(environment.and_then(|all| all.get("CUDA_VISIBLE_DEVICES")).as_deref());
        let is_from_another_host = named.clone().any(|gpu| gpus.get(gpu).is_none());
        Ok(if is_from_another_host || !named.clone().any(|gpu| guess.contains(&gpu)) {
            named.collect()
        } else {
            guess
        })
    }

    /// What to hand the driver for this member.
    pub fn device_map_for(&self, member: &Member, given: &[GpuPair]) -> anyhow::Result<Vec<GpuPair>> {
        if given.is_empty() {
            return Ok(Vec::new());
        }
        let whole = or_refuse("the device map", "--force", || {
            if has_followed(&self.requirements(member)?, given) {
                return Ok(Vec::new());
            }
            let visible = self.visible_to(member, given)?;
            let host: Vec<_> = match self.relies_on_shim(member)? {
                true => {
                    visible.iter().chain(given.iter().map(|pair| &pair.new)).map(|gpu| (*gpu, "")).collect()
                }
                false => self.gpus()?.all().iter().map(|gpu| (gpu.uuid, &*gpu.model)).collect(),
            };
            complete(given, &visible, &host).map_err(|gpu| {
                bad_map(format!(
                    "{member} can also see {gpu}, and this host has no GPU left to take its place"
                ))
            })
        });
        whole.or_else(|error| if self.are_skipped() { Ok(given.to_vec()) } else { Err(error) })
    }
}

/// A GPU that is not named stays where it is. If it cannot, it takes a free one, first of those that were left.
/// The error is one that finds no place.
fn complete(given: &[GpuPair], visible: &[Uuid], host: &[(Uuid, &str)]) -> Result<Vec<GpuPair>, Uuid> {
    let mut map: Vec<_> = given.iter().copied().filter(|pair| visible.contains(&pair.old)).collect();
    let model = |uuid| host.iter().find(|(gpu, _)| *gpu == uuid).map(|(_, model)| *model);
    let is_free = |map: &[GpuPair], gpu| map.iter().all(|pair| pair.new != gpu);
    let unnamed = visible.iter().copied().filter(|gpu| given.iter().all(|pair| pair.old != *gpu));
    let (staying, displaced): (Vec<_>, Vec<_>) =
        unnamed.partition(|gpu| model(*gpu).is_some() && is_free(&map, *gpu));
    map.extend(staying.into_iter().map(|gpu| GpuPair { old: gpu, new: gpu }));
    for old in displaced {
        let spare = host
            .iter()
            .filter(|(gpu, kind)| is_free(&map, *gpu) && model(old).is_none_or(|own| own == *kind));
        let (new, _) = spare.min_by_key(|(gpu, _)| !visible.contains(gpu)).ok_or(old)?;
        map.push(GpuPair { old, new: *new });
    }
    Ok(map)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn gpu(number: u8) -> Uuid {
        Uuid([number + 1; 16])
    }

    fn completed(given: &[(u8, u8)], visible: &[u8], host: &[u8]) -> Result<Vec<(u8, u8)>, u8> {
        let given: Vec<_> =
            given.iter().map(|(old, new)| GpuPair { old: gpu(*old), new: gpu(*new) }).collect();
        let visible: Vec<_> = visible.iter().copied().map(gpu).collect();
        let host: Vec<_> = host.iter().map(|number| (gpu(*number), "H100")).collect();
        let map = complete(&given, &visible, &host).map_err(|gpu| gpu.0[0] - 1)?;
        Ok(map.iter().map(|pair| (pair.old.0[0] - 1, pair.new.0[0] - 1)).collect())
    }

    #[test]
    fn only_what_the_process_can_see_is_named_and_another_host_s_gpus_find_places() {
        assert_eq!(completed(&[(0, 1), (2, 3)], &[0], &[0, 1, 2, 3]), Ok(vec![(0, 1)]));
        assert_eq!(completed(&[(7, 1)], &[7, 8], &[0, 1]), Ok(vec![(7, 1), (8, 0)]));
        assert_eq!(completed(&[(7, 0)], &[7, 8], &[0]), Err(8));
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(200))]

        #[test]
        fn any_part_of_a_permutation_is_completed_to_one(
            order in Just((0..8u8).collect::<Vec<_>>()).prop_shuffle(),
            named in proptest::sample::subsequence((0..8u8).collect::<Vec<_>>(), 1..8),
        ) {
            let all: Vec<_> = (0..8).collect();
            let given: Vec<_> = named.iter().map(|old| (*old, order[*old as usize])).collect();
            let map = completed(&given, &all, &all).unwrap();
            prop_assert!(map.starts_with(&given) && map.len() == 8);
            let (old, new): (BTreeSet<_>, BTreeSet<_>) = map.iter().copied().unzip();
            prop_assert!(old.len() == 8 && new.len() == 8);
            let is_untouched = |gpu: &&u8| given.iter().all(|(old, new)| old != *gpu && new != *gpu);
            prop_assert!(all.iter().filter(is_untouched).all(|gpu| map.contains(&(*gpu, *gpu))));
        }
    }
}
