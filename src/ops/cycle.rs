//! Checkpoints and restores one target.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use tracing::info_span;

use super::options::{Amount, Options, RestoreOptions};
use super::report::Report;
use super::stored::{self, Stored};
use super::transaction::Transaction;
use crate::abi::cuda::State;
use crate::abi::page::Note;
use crate::abi::settings::Settings;
use crate::gpu;
use crate::os::descriptors;
use crate::store::Store;
use crate::target::{Member, Target, registry};

/// Finds the targets, and clears up after any process that dies during `work`.
pub fn on_targets<T>(
    labels: &[&str],
    options: Options,
    settings: &Settings,
    work: impl FnOnce(&[Target]) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    descriptors::ensure_spare()?;
    on_found(gpu::opened_during(options.timeout, || find(labels, settings))?, options, settings, work)
}

fn find(labels: &[&str], settings: &Settings) -> anyhow::Result<Vec<Target>> {
    info_span!("find the target")
        .in_scope(|| labels.iter().map(|label| Target::find(label, settings)).collect())
}

fn on_found<T>(
    targets: Vec<Target>,
    options: Options,
    settings: &Settings,
    work: impl FnOnce(&[Target]) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    targets.iter().for_each(|target| options.observer.found(&target.label, &target.members));
    work(&targets).inspect_err(|error| {
        for target in &targets {
            target.count_if_refused(error);
            registry::clear_away(&target.members, settings);
        }
    })
}

/// `store`, or else `CUWAKE_STORE`, takes what the host's memory cannot.
pub fn checkpoint(
    label: &str,
    amount: Amount,
    store: Option<&str>,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<Report> {
    let started = Instant::now();
    on_targets(&[label], options, settings, |targets| {
        let mut transaction = Transaction::begin(&targets[0], options, Duration::ZERO, settings)?;
        let stored = transaction.checkpoint_or_stream(amount, store)?;
        Ok(Report { stored, ..Report::of(&transaction, State::Checkpointed, started) })
    })
}

pub fn restore(
    label: &str,
    restore_options: &RestoreOptions,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<Report> {
    let started = Instant::now();
    descriptors::ensure_spare()?;
    // NVML is not opened ahead, since a target that has kept its context does without it.
    on_found(find(&[label], settings)?, options, settings, |targets| {
        let mut transaction = Transaction::begin(
            &targets[0],
            Options { needs_images: true, may_stream: true, ..options },
            restore_options.wait,
            settings,
        )?;
        let has_lost = |member: &&Member| member.has_note(Note::SharedMemoryLost);
        let whole: Vec<_> = targets[0].members.iter().filter(|member| !has_lost(member)).collect();
        transaction.restore(restore_options)?;
        if let Some(member) = whole.into_iter().find(has_lost) {
            bail!("{label} is running, but {member} is not whole: {}", Note::SharedMemoryLost.explanation());
        }
        Ok(Report::of(&transaction, State::Running, started))
    })
}

pub fn checkpoint_to(
    store: &Store,
    label: &str,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<Report> {
    let started = Instant::now();
    on_targets(&[label], options, settings, |targets| {
        let members = &targets[0].members;
        stored::check_members(members)?;
        let save = store.begin_save()?;
        let mut transaction = Transaction::begin(&targets[0], options, Duration::ZERO, settings)?;
        if let stored @ Some(_) =
            transaction.checkpoint_or_stream(Amount::Everything, Some(&store.location))?
        {
            return Ok(Report { stored, ..Report::of(&transaction, State::Checkpointed, started) });
        }
        let (mut report, halfway) = (Report::of(&transaction, State::Checkpointed, started), Instant::now());
        let place = |member: &Member| {
            stored::place_of(member)
                .filter(|(location, _)| stored::is_stored(member) && *location == store.location)
        };
        let places: Option<Vec<_>> =
            members.iter().filter(|member| member.may_have_context()).map(place).collect();
        let name = match places {
            Some(mut places) => places.pop().map(|(_, name)| name),
            None => {
                let save_and_release = || {
                    info_span!("write to the store")
                        .in_scope(|| stored::save_and_release(label, members, store, &save))
                };
                let parked = stored::fetch(members, options.force).and_then(|()| save_and_release());
                Some(
                    parked
                        .with_context(|| {
                            format!("{label} is checkpointed and nothing is lost, but it cannot be parked")
                        })?
                        .0,
                )
            }
        };
        let (written_bytes, seconds) = (save.written(), halfway.elapsed().as_secs_f64());
        report.stored =
            name.map(|name| Stored { store: store.location.clone(), name, written_bytes, seconds });
        drop(transaction);
        save.finish();
        Ok(report)
    })
}

/// Checkpoints whatever holds the GPU in the tree of `pid`, if anything does. Returns true if the tree was running.
pub fn leave_gpu(pid: i32, options: Options, settings: &Settings) -> anyhow::Result<bool> {
    let label = pid.to_string();
    let members = Target::find_even_without_cuda(&label, settings)?.members;
    if members.iter().all(stored::is_off_gpu) {
        return Ok(false);
    }
    let was_running = !members.iter().any(|member| member.keeps_context());
    checkpoint(&label, Amount::Everything, None, options, settings).map(|_| was_running)
}
