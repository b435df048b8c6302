//! The steps that a shim with `CUWAKE_IDLE` runs this command for: leaving the GPU, waking, and getting room.
//!
//! A command here holds the locks of one group at a time, and none while it waits.

mod group;
mod queue;

use std::time::Duration;

use anyhow::bail;

use self::group::Group;
use self::queue::{POLL, Waiter};
use super::checks::Checks;
use crate::abi::cuda::Uuid;
use crate::abi::page::Note;
use crate::abi::settings::Settings;
use crate::abi::units::Bytes;
use crate::gpu::{self, Gpus};
use crate::os::failure::is_refusal;
use crate::target::Member;

/// While others hold memory, an allocation waits for this part of the GPU on top, since the driver keeps some back.
const MARGIN_DIVISOR: u64 = 256;

/// Checkpoints the group, unless any of it has worked within `idle_for` or is working.
pub fn leave(id: u64, idle_for: Duration, settings: &Settings) -> anyhow::Result<()> {
    let (own, _) = Group::find(id, settings)?;
    own.map_or(Ok(false), |own| own.leave(idle_for, settings)).map(drop)
}

/// Restores those of the group that sleep, as soon as there is room.
pub fn wake(id: u64, settings: &Settings) -> anyhow::Result<()> {
    let mut waiter = Waiter::default();
    loop {
        let (own, others) = gpu::opened_during(gpu::PATIENCE, || Group::find(id, settings))?;
        let Some(own) = own.and_then(|own| own.only(|member| member.has_note(Note::WakesByItself))) else {
            return Ok(());
        };
        if !waiter.lets_another_go_first(&own, &others) {
            let refusal = match own.wake(settings) {
                Err(refusal) if is_refusal(&refusal) => refusal,
                outcome => return outcome,
            };
            let checks = Checks::new(None, gpu::PATIENCE, settings);
            let required =
                checks.requirements_of(&Vec::from_iter(&own.target.members), &[]).unwrap_or_default();
            let shortage = |leaving: &[&Member]| checks.shortage(&required, leaving).ok().flatten();
            let holders = waiter.holders(others, &required.gpus());
            match shortage(&[]) {
                Some(_)
                    if shortage(&members_of(&holders)).is_none()
                        && waiter.have_one_leave(&own, &holders, settings) =>
                {
                    continue;
                }
                Some(shortage) => {
                    waiter.say_once(format_args!("{} waits for room: {shortage}", own.target.label))
                }
                None => waiter.say_once(format_args!("{} waits to come back: {refusal}", own.target.label)),
            }
        }
        std::thread::sleep(POLL);
    }
}

/// Returns when an allocation of `bytes` is worth another try. An error means that waiting cannot help.
pub fn make_room(id: u64, gpu: Uuid, bytes: u64, settings: &Settings) -> anyhow::Result<()> {
    let mut waiter = Waiter::default();
    loop {
        let ((own, others), gpus) = (Group::find(id, settings)?, Gpus::through_nvml(gpu::PATIENCE)?);
        // One that has left for another comes back at its next call, and then asks again.
        let Some(own) =
            own.filter(|own| !own.target.members.iter().any(|it| it.has_note(Note::WakesByItself)))
        else {
            return Ok(());
        };
        let (place, holders) = (gpus.find(gpu)?, waiter.holders(others, &[gpu].into()));
        let held = |member: &&Member| {
            let listed = member.held_on(&gpus).into_iter().find(|(uuid, _)| *uuid == gpu);
            listed.map_or_else(|| member.direct_bytes_on_gpu(), |(_, bytes)| bytes)
        };
        // In this order, so that what is freed in between is not missed.
        let (held, memory) = (members_of(&holders).iter().map(held).sum::<u64>(), place.memory()?);
        let margin = if holders.is_empty() { 0 } else { (memory.free + memory.used) / MARGIN_DIVISOR };
        if memory.free >= bytes.saturating_add(margin) {
            return Ok(());
        } else if memory.free + held < bytes {
            bail!(CannotHelp);
        } else if !waiter.have_one_leave(&own, &holders, settings) {
            let names = Vec::from_iter(holders.iter().map(|group| &*group.target.label)).join(" or ");
            waiter.say_once(format_args!(
                "{} waits for {names} to go idle, to allocate {} on {place}",
                own.target.label,
                Bytes(bytes)
            ));
            std::thread::sleep(POLL);
        }
    }
}

/// The program gets the driver's own error, so this is not shown.
#[derive(Debug, thiserror::Error)]
#[error("idle programs cannot make that much room")]
pub struct CannotHelp;

fn members_of(groups: &[Group]) -> Vec<&Member> {
    groups.iter().flat_map(|group| &group.target.members).collect()
}
