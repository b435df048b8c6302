//! Saves a target as a snapshot.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Serialize;

use super::requests::{self, Busy, Interrupted};
use super::{criu, files, host, ports, read_files, shared_memory, shims, sockets, written_files};
use crate::abi::page::{Field, Note, Text};
use crate::abi::settings::Settings;
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::transaction::{ProcessLocks, Transaction};
use crate::ops::{cycle, progress, stored};
use crate::os::failure::{Failure, refused};
use crate::os::process::Process;
use crate::os::{io_uring, program, session};
use crate::store::catalog::Entry;
use crate::store::manifest::{Automatic, Manifest, STORED_PREFIX, Snapshot};
use crate::store::{Save, Store};
use crate::target::{Member, Target, registry};

/// `cuwake run --for-snapshot` puts its command there, as JSON.
pub const COMMAND_VARIABLE: &str = "_CUWAKE_COMMAND";
/// A request that comes during a save spoils it, and each try holds the target's clients up.
const MOST_TRIES: u32 = 3;

pub struct SaveOptions {
    pub target: String,
    pub name: String,
    /// End the target once the snapshot is safe.
    pub end: bool,
    /// How long to wait for its requests in flight, and afterwards for room. With `None` they are saved too.
    pub wait: Option<Duration>,
    /// What it was launched with. If this is empty, its environment may tell.
    pub command: Vec<String>,
    /// For an automatic one: what is known so far, and the list of the files that it opens.
    pub automatic: Option<(Automatic, PathBuf)>,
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
    let mut tries = 1;
    let Saved { manifest, written, written_for_gpu } = loop {
        let deadline = arguments.wait.map(|wait| started + wait);
        let saved = cycle::on_targets(&[label], arguments.options, &settings, |targets| {
            save_and_leave(&targets[0], store, arguments, deadline, &settings)
        });
        match saved {
            Err(error) if error.is::<Interrupted>() && tries < MOST_TRIES => {
                tracing::info!("{error}; trying again")
            }
            Err(error) if error.is::<Interrupted>() => {
                bail!(Busy(format!("{error}, {tries} times")))
            }
            saved => break saved?,
        }
        tries += 1;
    };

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
    requests_deadline: Option<Instant>,
    settings: &Settings,
) -> anyhow::Result<Saved> {
    let SaveOptions { target: label, name, end, options, .. } = arguments;
    let root = root_of(target)?;
    let tree = Process::trees(vec![root.clone()])?;
    io_uring::check(&tree)?;
    session::check(&tree)?;
    stored::check_members(&target.members)?;
    let idle_since =
        requests_deadline.map(|deadline| requests::wait_for_none(&root, deadline)).transpose()?;
    let save = store.begin_save()?;

    let mut transaction =
        Transaction::begin(target, Options { needs_images: true, ..*options }, Duration::ZERO, settings)?;
    // The checkpoint below would keep one that had left because it was idle from ever waking.
    let was_on_gpu = transaction.off_gpu().iter().all(|member| member.has_note(Note::WakesByItself));
    transaction.checkpoint(Amount::Everything)?;
    // CRIU cannot dump our connections, so only the process locks are kept.
    let locks = transaction.into_locks();
    let pooled = target.members.iter().map(|member| member.field(Field::PoolBytes)).sum();
    let parked = progress::of_store(options.observer, store, "saving the GPU's data", pooled, || {
        stored::save_and_release(label, &target.members, store, &save)
    });
    let stored_as = parked.as_ref().ok().map(|(name, _)| name.clone());
    let saved = parked.and_then(|(_, images)| {
        let written_for_gpu = save.written();
        let snapshot = Some(dump(target, &root, store, &save, arguments, idle_since)?);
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
        false => put_back(
            target,
            locks,
            was_on_gpu.then(|| arguments.wait.unwrap_or_default()),
            *options,
            settings,
        ),
    };
    if let Some(parked) = stored_as.filter(|_| left.is_ok()) {
        let _ = store.remove(&parked);
        saved.is_err().then(|| store.owe_sweep());
    }
    save.finish();
    match (saved, left) {
        (Ok(saved), Ok(())) => Ok(saved),
        (Ok(_), Err(error)) => Err(anyhow!("{name} is saved, but {error:#}")),
        (Err(error), Ok(())) if error.is::<Interrupted>() => Err(error),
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

fn dump(
    target: &Target,
    root: &Process,
    store: &Store,
    save: &Save,
    arguments: &SaveOptions,
    idle_since: Option<Instant>,
) -> anyhow::Result<Snapshot> {
    target.members.iter().for_each(Member::drop_clients);
    let tree = Process::trees(vec![root.clone()])?;
    let resident = |process: &Process| {
        procfs::process::Process::new(process.pid).and_then(|process| process.status()).ok()?.vmrss
    };
    let (bytes, options) = (tree.iter().filter_map(resident).sum::<u64>() << 10, arguments.options);
    let (dir, (streams, externals)) = (files::scratch_dir(bytes)?, criu::streams_of(root)?);
    let ((written_files, appended_files), automatic) =
        criu::dump(root, &externals, dir.path(), options.timeout, || {
            let tree = Process::trees(vec![root.clone()])?;
            idle_since.map_or(Ok(()), |since| requests::ensure_none(&tree, since))?;
            shared_memory::save(&tree, dir.path())?;
            let complete = |(known, list): &(Automatic, PathBuf)| read_files::identify(list, known);
            Ok((written_files::of(&tree, &streams)?, arguments.automatic.as_ref().map(complete).transpose()?))
        })?;

    let mut needed_files = host::needed_files(&tree)?;
    shims::include(&tree, &mut needed_files, dir.path())?;
    let files = progress::of_store(options.observer, store, "saving its processes", bytes, || {
        files::save(&dir, save)
    })?;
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
        ports: BTreeSet::from_iter(ports::main_listeners(&tree)?.iter().map(|at| at.port()))
            .into_iter()
            .collect(),
        written_files,
        appended_files,
        command: Some(arguments.command.clone())
            .filter(|it| !it.is_empty())
            .or(command_of(root))
            .unwrap_or_default(),
        automatic,
    })
}

/// A process inherits the variable, so it counts only where it first appears.
fn command_of(root: &Process) -> Option<Vec<String>> {
    let noted = |process: &Process| process.environment().ok()?.get(COMMAND_VARIABLE);
    let above = Process::find(root.parent).ok()?.as_ref().and_then(noted);
    serde_json::from_str(&noted(root).filter(|own| Some(own) != above.as_ref())?).ok()
}

/// With a `wait` for room, since its GPU was free during the save, it goes back there.
fn put_back(
    target: &Target,
    locks: ProcessLocks,
    wait: Option<Duration>,
    options: Options,
    settings: &Settings,
) -> anyhow::Result<()> {
    stored::fetch(&target.members, options.force)?;
    drop(locks);
    let Some(wait) = wait else { return Ok(()) };
    let restored = Transaction::begin(target, Options { needs_images: true, ..options }, wait, settings)
        .and_then(|mut transaction| transaction.restore(&RestoreOptions { wait, device_map: Vec::new() }));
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
