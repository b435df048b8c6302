//! A swap: one target stops and makes room, and another comes back. If that fails, the first comes back.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::anyhow;
use serde::Serialize;

use super::cycle;
use super::options::{Amount, Options, RestoreOptions};
use super::report::Report;
use super::transaction::{self, Transaction};
use crate::abi::cuda::State;
use crate::abi::settings::Settings;
use crate::os::failure::Failure;
use crate::target::{Member, Target};

#[derive(Serialize)]
pub struct SwapReport {
    pub out: Report,
    #[serde(rename = "in")]
    pub back: Report,
    pub seconds: f64,
}

pub struct SwapOptions<'a> {
    /// Otherwise the leaving target gives up only as much as the other needs.
    pub frees_all: bool,
    /// It takes what the host's memory cannot, in place of `CUWAKE_STORE`.
    pub store: Option<&'a str>,
    pub restore: RestoreOptions,
}

pub fn swap(
    [leaving, arriving]: [&str; 2],
    swap_options: &SwapOptions,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<SwapReport> {
    let started = Instant::now();
    let [out, back] = cycle::on_targets(&[leaving, arriving], options, settings, |targets| {
        exchange(&targets[0], &targets[1], swap_options, options, settings, started)
    })?;
    Ok(SwapReport { out, back, seconds: started.elapsed().as_secs_f64() })
}

fn exchange(
    leaving: &Target,
    arriving: &Target,
    &SwapOptions { frees_all, store, restore: ref restore_options }: &SwapOptions,
    options: Options,
    settings: &Settings,
    started: Instant,
) -> anyhow::Result<[Report; 2]> {
    let is_in_both =
        |member: &&Member| arriving.members.iter().any(|other| other.lock_order() == member.lock_order());
    if let Some(member) = leaving.members.iter().find(is_in_both) {
        return Err(
            Failure::Usage(format!("{member} belongs to both targets; name two that are apart")).into()
        );
    }
    // Always in the same order, so that two opposite swaps cannot deadlock.
    let begin = |target, other: &Target| {
        let options = Options { needs_images: std::ptr::eq(other, leaving), may_stream: true, ..options };
        Transaction::begin(
            target,
            options,
            restore_options.wait + transaction::longest_time(other, options),
            settings,
        )
    };
    let (mut out, mut back) = if leaving.members[0].lock_order() < arriving.members[0].lock_order() {
        (begin(leaving, arriving)?, begin(arriving, leaving)?)
    } else {
        let back = begin(arriving, leaving)?;
        (begin(leaving, arriving)?, back)
    };

    // The locks on both targets' GPUs keep other restores out of the memory that is freed in between.
    let locks = back.wait_for_room(
        &back.off_gpu(),
        &out.with_contexts(),
        restore_options,
        back.checks.are_skipped(),
    )?;
    (out.gpu_locks, back.gpu_locks) = (locks.clone(), locks);

    let lacking = |back: &Transaction| {
        let required = back.checks.requirements_of(&back.off_gpu(), &restore_options.device_map).ok()?;
        back.checks.lacking_with_headroom(&required).filter(|_| !frees_all)
    };
    let mut stored = match lacking(&back).map(|bytes| on_each_gpu(leaving, bytes)) {
        Some(bytes) if restore_options.device_map.is_empty() && out.can_trade(&back, bytes) => {
            out.trade(&mut back, bytes).map(|()| None).or_else(|error| out.stream_instead(error, store))?
        }
        bytes => out.checkpoint_or_stream(bytes.map_or(Amount::Everything, Amount::AtLeast), store)?,
    };
    // Its memory may lie unevenly on its GPUs.
    let is_short = !out.with_contexts().is_empty() && !back.off_gpu().is_empty() && lacking(&back) != Some(0);
    let made_room = if is_short {
        out.checkpoint_or_stream(Amount::Everything, store).map(|more| stored = more)
    } else {
        Ok(())
    };
    let (out_report, halfway) =
        (Report { stored, ..Report::of(&out, State::Checkpointed, started) }, Instant::now());
    match made_room.and_then(|()| back.restore(restore_options)) {
        Ok(()) => Ok([out_report, Report::of(&back, State::Running, halfway)]),
        Err(error) if out.roll_back() => Err(anyhow!("{error:#}\n  {} is back as it was", leaving.label)),
        Err(error) => Err(anyhow!("{error:#}\n{}", out.failure("bring back"))),
    }
}

/// What `target` must free in all, for each of its GPUs to gain `bytes`.
fn on_each_gpu(target: &Target, bytes: u64) -> u64 {
    let gpus: BTreeSet<_> =
        target.members.iter().filter_map(Member::page).flat_map(|page| page.gpus()).collect();
    bytes.saturating_mul(gpus.len() as u64)
}
