//! Saves a target as a snapshot.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Serialize;

use super::{criu, files, host, shims, sockets};
use crate::abi::page::Text;
use crate::abi::settings::Settings;
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::transaction::{ProcessLocks, Transaction};
use crate::ops::{cycle, stored};
use crate::os::failure::{Failure, refused};
use crate::os::process::Process;
use crate::os::{io_uring, program, session};
use crate::store::catalog::Entry;
use crate::store::manifest::{Manifest, STORED_PREFIX, Snapshot};
use crate::store::{Save, Store};
use crate::target::{Member, Target, registry};

pub struct SaveOptions {
    pub target: String,
    pub name: String,
    /// End the target once the snapshot is safe.
    pub end: bool,
    pub options: Options,
}

#[derive(Serialize)]
pub struct SaveReport {
    #[serde(flatten)]
    pub entry: Entry,
    /// Of new chunks, and of those that hold GPU data.
    pub written_bytes: u64,
    pub written_gpu_bytes: u64,
    pub seconds: f64,
}

pub fn save(store: &Store, arguments: &SaveOptions) -> anyhow::Result<SaveReport> {
    let (started, settings) = (Instant::now(), program::settings()?);
    let SaveOptions { target: label, name, .. } = arguments;
    if name.starts_with(STORED_PREFIX) {
        bail!(Failure::Usage(format!("names that start with {} are for parked images", STORED_PREFIX)));
    }
    criu::check()?;
    let Saved { manifest, written, written_for_gpu } =
        cycle::on_targets(&[label], arguments.options, &settings, |targets| {
            save_and_leave(&targets[0], store, arguments, &settings)
        })?;

    let (entry, seconds) = (Entry::of(name, &manifest, store)?, started.elapsed().as_secs_f64());
    Ok(SaveReport { entry, written_bytes: written, written_gpu_bytes: written_for_gpu, seconds })
}

struct Saved {
    manifest: Manifest,
    written: u64,
    written_for_gpu: u64,
}

/// Leaves the target as it was, or ends it if asked to and the snapshot is safe.
fn save_and_leave(
    target: &Target,
    store: &Store,
    arguments: &SaveOptions,
    settings: &Settings,
) -> anyhow::Result<Saved> {
    let SaveOptions { target: label, name, end, options } = arguments;
    let root = root_of(target)?;
    let tree = Process::trees(vec![root.clone()])?;
    io_uring::check(&tree)?;
    session::check(&tree)?;
    stored::check_members(&target.members)?;
    let save = store.begin_save()?;

    let mut transaction =
        Transaction::begin(target, Options { needs_images: true, ..*options }, Duration::ZERO, settings)?;
    let was_on_gpu = transaction.off_gpu().is_empty();
    transaction.checkpoint(Amount::Everything)?;
    // CRIU cannot dump our connections, so only the process locks are kept.
    let locks = transaction.into_locks();
    let parked = stored::save_and_release(label, &target.members, store, &save);
    let stored_as = parked.as_ref().ok().map(|(name, _)| name.clone());
    let saved = parked.and_then(|(_, images)| {
        let written_for_gpu = save.written();
        let snapshot = Some(dump(target, &root, &save, options.timeout)?);
        let manifest = Manifest { in_use: false, owners: Vec::new(), snapshot, ..images };
        let is_away = |member: &Member| {
            !member.may_have_context() || (stored::is_stored(member) && stored::is_off_gpu(member))
        };
        ensure!(target.members.iter().all(is_away), "someone else has restored it");
        let replaces = store.names()?.contains(name);
        save.commit(name, &manifest)?;
        replaces.then(|| store.owe_sweep());
        Ok(Saved { manifest, written: save.written(), written_for_gpu })
    });

    let left = match saved.is_ok() && *end {
        true => end_tree(&root, target, settings),
        false => put_back(target, locks, was_on_gpu, *options, settings),
    };
    if let Some(parked) = stored_as.filter(|_| left.is_ok()) {
        let _ = store.remove(&parked);
        saved.is_err().then(|| store.owe_sweep());
    }
    save.finish();
    match (saved, left) {
        (Ok(saved), Ok(())) => Ok(saved),
        (Ok(_), Err(error)) => Err(anyhow!("{name} is saved, but {error:#}")),
        (Err(error), Ok(())) => Err(anyhow!("cannot save {label}: {error:#}\n  It is as it was.")),
        (Err(error), Err(second)) => Err(anyhow!("cannot save {label}: {error:#}\n  and {second:#}")),
    }
}

/// The one process that all the others descend from.
fn root_of(target: &Target) -> anyhow::Result<Process> {
    let mut tops = Vec::new();
    for root in &target.roots {
        let is_root = |above: &Process| target.roots.iter().any(|other| other.pid == above.pid);
        tops.extend((!root.ancestors()?.iter().any(is_root)).then_some(root));
    }
    tops.sort_by_key(|root| root.pid);
    tops.dedup_by_key(|root| root.pid);
    let label = &target.label;
    let ([root], true) = (&tops[..], target.members.iter().all(|member| member.process.is_some())) else {
        bail!(refused(format!(
            "{label} is not one tree of processes that this command can see; give the pid of the one to save"
        )))
    };
    let namespaces = |dir: &Path| {
        let number = |kind| fs::metadata(dir.join("ns").join(kind)).map(|about| about.ino());
        number("pid")
            .and_then(|pid| Ok((pid, number("mnt")?)))
            .map_err(|error| refused(format!("cannot read the namespaces in {}: {error}", dir.display())))
    };
    if namespaces(&root.dir())? != namespaces(Path::new("/proc/self"))? {
        bail!(refused(format!(
            "{label} has namespaces of its own; save it from inside, with `nsenter --all --target {} cuwake snapshot save`",
            root.pid
        )));
    }
    if root.pid == 1
        || Process::trees(vec![(*root).clone()])?
            .iter()
            .any(|process| process.pid == std::process::id() as i32)
    {
        bail!(refused(format!(
            "CRIU cannot dump {label}, which is pid 1 or has this command below it; start it under an init, such as `docker run --init`"
        )));
    }
    Ok((*root).clone())
}

fn dump(target: &Target, root: &Process, save: &Save, timeout: Duration) -> anyhow::Result<Snapshot> {
    target.members.iter().for_each(Member::drop_clients);
    let tree = Process::trees(vec![root.clone()])?;
    let resident = |process: &Process| {
        procfs::process::Process::new(process.pid).and_then(|process| process.status()).ok()?.vmrss
    };
    let dir = files::scratch_dir(tree.iter().filter_map(resident).sum::<u64>() << 10)?;
    let (streams, externals) = criu::streams_of(root)?;
    criu::dump(root, &externals, dir.path(), timeout)?;

    let mut needed_files = host::needed_files(&tree)?;
    shims::include(&tree, &mut needed_files, dir.path())?;
    let files = files::save(&dir, save)?;
    // CRIU writes one for each thread.
    let thread = |file: &str| file.strip_prefix("core-")?.strip_suffix(".img")?.parse().ok();
    let highest_pid =
        files.iter().filter_map(|file| thread(&file.name)).max().context("CRIU dumped no process")?;
    let socket_dir =
        |member: &Member| Some(member.page()?.text(Text::Socket)?.rsplit_once('/')?.0.to_owned());
    let runtime_dirs: BTreeSet<_> = target.members.iter().filter_map(socket_dir).collect();
    Ok(Snapshot {
        host: host::describe(&target.members)?,
        needed_files,
        socket_paths: sockets::paths_of(&tree, &runtime_dirs)?,
        files,
        root_pid: root.pid,
        highest_pid,
        target_name: target.members.iter().find_map(|member| member.name()),
        runtime_dirs: runtime_dirs.into_iter().collect(),
        streams,
    })
}

fn put_back(
    target: &Target,
    locks: ProcessLocks,
    was_on_gpu: bool,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<()> {
    stored::fetch(&target.members, options.force)?;
    drop(locks);
    if !was_on_gpu {
        return Ok(());
    }
    let restored =
        Transaction::begin(target, Options { needs_images: true, ..options }, Duration::ZERO, settings)
            .and_then(|mut transaction| transaction.restore(&RestoreOptions::default()));
    restored.context("it stays checkpointed; use `cuwake restore`")
}

/// It is off the GPU, and would wait for ever in a CUDA call if it were asked to exit.
fn end_tree(root: &Process, target: &Target, settings: &Settings) -> anyhow::Result<()> {
    ensure!(
        target.members.iter().all(stored::is_off_gpu),
        "someone else has begun to restore it, so it is not ended; use `cuwake restore`"
    );
    Process::kill_all(&Process::trees(vec![root.clone()])?)?;
    registry::clear_away(&target.members, settings);
    Ok(())
}
