//! `cuwake swap`: one target leaves the GPU and another enters. If that fails, the first comes back.

use std::time::Instant;

use anyhow::anyhow;

use super::args::{Options, Swap};
use super::cycle::{self, Report};
use super::failure::Failure;
use super::target::{Member, Target};
use super::transaction::{self, Transaction};
use super::{output, trace};
use crate::common::cuda::State;
use crate::common::settings::Settings;

pub fn swap(arguments: Swap) -> anyhow::Result<()> {
    let started = Instant::now();
    let settings = super::settings()?;
    let [out, back] = trace::to_file(arguments.tracing.trace.as_deref(), || {
        cycle::on_targets(
            &[&arguments.leaving, &arguments.arriving],
            arguments.options,
            &settings,
            |targets| exchange(&targets[0], &targets[1], &arguments, &settings, started),
        )
    })?;
    if arguments.json {
        return output::json(
            &serde_json::json!({ "out": out, "in": back, "seconds": started.elapsed().as_secs_f64() }),
        );
    }
    out.print(false).and_then(|()| back.print(false))
}

fn exchange(
    leaving: &Target,
    arriving: &Target,
    arguments: &Swap,
    settings: &Settings,
    started: Instant,
) -> anyhow::Result<[Report; 2]> {
    let Swap { options, arrival, .. } = arguments;
    let is_in_both =
        |member: &&Member| arriving.members.iter().any(|other| other.turn_order() == member.turn_order());
    if let Some(member) = leaving.members.iter().find(is_in_both) {
        return Err(
            Failure::Usage(format!("{member} belongs to both targets; name two that are apart")).into()
        );
    }
    // Always in the same order, so that opposite swaps take turns and do not deadlock.
    let begin = |target, other: &Target| {
        let options = &Options { needs_images: std::ptr::eq(other, leaving), ..*options };
        Transaction::begin(target, *options, arrival.wait + transaction::longest(other, *options), settings)
    };
    let (mut out, mut back) = if leaving.members[0].turn_order() < arriving.members[0].turn_order() {
        (begin(leaving, arriving)?, begin(arriving, leaving)?)
    } else {
        let back = begin(arriving, leaving)?;
        (begin(leaving, arriving)?, back)
    };

    // The turn on both targets' GPUs keeps other restores out of the memory that is freed in between.
    let turns = back.wait_for_room(&back.off_gpu(), &out.on_gpu(), arrival, back.checks.are_skipped())?;
    (out.gpu_turns, back.gpu_turns) = (turns.clone(), turns);

    out.checkpoint()?;
    let (out_report, halfway) = (Report::of(&out, State::Checkpointed, started), Instant::now());
    match back.restore(arrival) {
        Ok(()) => Ok([out_report, Report::of(&back, State::Running, halfway)]),
        Err(error) if out.roll_back() => Err(anyhow!("{error:#}\n  {} is back as it was", leaving.label)),
        Err(error) => Err(anyhow!("{error:#}\n{}", out.failure("bring back"))),
    }
}
