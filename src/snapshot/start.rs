//! Starts a snapshot, and stands in for it.

use std::convert::Infallible;
use std::ffi::{OsString, c_int};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use anyhow::{Context, bail};
use rustix::process::{Pid, WaitOptions};
use serde::Serialize;

use super::reaper::{self, Plan, Reaper};
use super::{connections, criu, files, host, shims, sockets};
use crate::abi::page::Text;
use crate::abi::settings::{self, Settings};
use crate::gpu;
use crate::ops::launch::{self, LaunchOptions};
use crate::ops::options::{Options, RestoreOptions};
use crate::ops::stored::{self, ReadAhead};
use crate::ops::transaction::{ProcessLocks, Transaction};
use crate::os::failure::refused;
use crate::os::process::Process;
use crate::os::{program, runtime_dir};
use crate::store::Store;
use crate::store::manifest::{self, Manifest, Snapshot};
use crate::target::{self, Target, registry};

pub struct StartOptions {
    pub name: String,
    /// In place of the name that the target was saved with.
    pub target_name: Option<String>,
    pub restore_options: RestoreOptions,
    pub options: Options,
    /// A command to launch instead if the snapshot cannot be started.
    pub or: Vec<OsString>,
}

#[derive(Serialize)]
pub struct Report {
    pub snapshot: String,
    name: Option<String>,
    pub pid: i32,
    #[serde(skip)]
    reaper: i32,
    pub seconds: f64,
    /// These add up to `seconds`: the checks and CRIU's files, CRIU, the rest of the images, and the GPU.
    unpack_seconds: f64,
    criu_seconds: f64,
    images_seconds: f64,
    restore_seconds: f64,
}

/// This process becomes the `or` command if it comes to that.
pub fn start(store: Store, arguments: StartOptions) -> anyhow::Result<Report> {
    let (started, settings) = (Instant::now(), program::settings()?);
    let manifest = gpu::opened_during(arguments.options.timeout, || store.manifest(&arguments.name));
    let saved_name =
        manifest.as_ref().ok().and_then(|manifest| manifest.snapshot.as_ref()?.target_name.clone());
    let name = [arguments.target_name.clone(), saved_name, Some(arguments.name.clone())]
        .into_iter()
        .flatten()
        .find_map(|name| settings::parse_name(&name).ok());
    if let Some(name) = &name
        && let Some(pid) = target::holder_of_name(name, &settings)?
    {
        bail!(refused(format!(
            "{name} runs already, as pid {pid}, and a second copy would need the same ports; end that one first"
        )));
    }
    let outcome = manifest
        .and_then(|manifest| start_tree(&store, &manifest, name.clone(), &arguments, &settings, started));
    drop(store);
    match outcome {
        Err(error) if !arguments.or.is_empty() && !error.is::<LeftRunning>() => {
            tracing::info!("{error:#}\n  Starting it the ordinary way.");
            let launched = launch::run(LaunchOptions {
                name,
                engine: None,
                pool: None,
                for_snapshot: true,
                command: arguments.or,
            });
            launched.map(|never| match never {})
        }
        outcome => outcome,
    }
}

/// Becomes a process that runs `wait` for it.
pub fn stand_in_for(report: &Report) -> anyhow::Result<Infallible> {
    // Afresh, so that what waits has no buffers and no hold on the GPU.
    let mut waiter = Command::new(program::own_program()?);
    Err(waiter
        .arg("snapshot-wait")
        .args([report.reaper, report.pid].map(|pid| pid.to_string()))
        .exec()
        .into())
}

#[derive(Debug, thiserror::Error)]
#[error("it is left as pid {0}")]
struct LeftRunning(i32);

/// After a failure nothing of it is left, unless the error is `LeftRunning`.
fn start_tree(
    store: &Store,
    manifest: &Manifest,
    name: Option<String>,
    arguments: &StartOptions,
    settings: &Settings,
    started: Instant,
) -> anyhow::Result<Report> {
    let label = &arguments.name;
    let snapshot = manifest.snapshot.as_ref().with_context(|| {
        format!("{label} is a parked image, not a snapshot; use `cuwake restore` on its process")
    })?;
    criu::check()?;
    if !store.is_own() {
        bail!(refused(format!(
            "another user may write to {}/manifests, and a snapshot runs as root; make it root's alone",
            store.location
        )));
    }
    shims::install_missing(snapshot, store)?;
    sockets::check(&snapshot.socket_paths)?;
    let device_map = host::check(snapshot, &arguments.restore_options.device_map)?;
    let mut laps = Vec::new();
    let mut lap = || laps.push(started.elapsed().as_secs_f64());

    let dir = files::unpack(&snapshot.files, store)?;
    let listeners = connections::prepare(dir.path()).context("cannot edit CRIU's list of sockets")?;
    listeners.wait_until_free();
    lap();
    let (source, plan) = (ReadAhead::none(store), plan(snapshot, dir.path(), settings)?);
    let restore =
        || Reaper::start(&plan, arguments.options.timeout).map_err(|error| listeners.explain(error));
    let mut reaper = source.during(manifest, restore)?;
    lap();
    let is_root = |process: &Process| {
        process.parent == reaper.pid() && process.own_pid().is_ok_and(|pid| pid == snapshot.root_pid)
    };
    let root = Process::all()?.into_iter().find(is_root).context("it exited at once")?;
    let target = Target { label: label.clone(), ..Target::find(&reaper.pid().to_string(), settings)? };
    for page in target.members.iter().filter_map(|member| member.page()) {
        page.set_text(Text::Name, name.as_deref().unwrap_or_default());
        page.set_text(Text::Store, &store.location);
        page.set_text(Text::Manifest, label);
    }
    let restore_options = RestoreOptions { device_map, wait: arguments.restore_options.wait };
    let mut restore_each = |dir| {
        let locks = ProcessLocks::take(&target, arguments.options)?;
        std::thread::scope(|scope| {
            scope.spawn(move || drop(dir));
            stored::send_images(&target.members, manifest, &source, arguments.options.force)
        })?;
        lap();
        reaper.keep()?;
        drop(locks);
        Transaction::begin(
            &target,
            Options { needs_images: true, ..arguments.options },
            restore_options.wait,
            settings,
        )?
        .restore(&restore_options)
    };
    let (arrived, pid) = (restore_each(dir), reaper.pid());
    // Killing a restored process that holds the GPU is reported to freeze some hosts.
    let is_left = arrived.is_ok()
        || target.members.iter().any(|member| member.is_alive() && !stored::is_off_gpu(member));
    if is_left {
        reaper.release();
    }
    arrived.map_err(|error| if is_left { error.context(LeftRunning(root.pid)) } else { error })?;
    lap();
    Ok(Report {
        snapshot: label.clone(),
        name,
        pid: root.pid,
        reaper: pid,
        seconds: laps[3],
        unpack_seconds: laps[0],
        criu_seconds: laps[1] - laps[0],
        images_seconds: laps[2] - laps[1],
        restore_seconds: laps[3] - laps[2],
    })
}

fn plan(snapshot: &Snapshot, images: &std::path::Path, settings: &Settings) -> anyhow::Result<Plan> {
    let stand_in = |theirs: &String| {
        let ours = runtime_dir::prepare(settings)?.join(format!(
            "{}{}",
            registry::STARTED,
            &manifest::new_token()?[..8]
        ));
        // Open to all, since the tree may be another user's; what lies around it is not.
        DirBuilder::new().mode(0o700).create(&ours)?;
        std::fs::set_permissions(&ours, std::os::unix::fs::PermissionsExt::from_mode(0o1777))?;
        anyhow::Ok((theirs.into(), ours))
    };
    Ok(Plan {
        images: images.to_owned(),
        root_pid: snapshot.root_pid,
        highest_pid: snapshot.highest_pid,
        streams: snapshot.streams.clone(),
        runtime_dirs: snapshot.runtime_dirs.iter().map(stand_in).collect::<anyhow::Result<_>>()?,
    })
}

/// Stands in for the root: passes signals on to it, and returns its exit code.
pub fn wait(reaper: i32, root: i32) -> anyhow::Result<u8> {
    static ROOT: AtomicI32 = AtomicI32::new(0);
    extern "C" fn pass_on(signal: c_int) {
        // SAFETY: kill is async-signal-safe, and takes no pointer.
        unsafe { libc::kill(ROOT.load(SeqCst), signal) };
    }
    ROOT.store(root, SeqCst);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2]
        .into_iter()
        .filter(|_| root > 0)
    {
        // SAFETY: the handler is sound at any moment. It restarts the wait below.
        unsafe { libc::signal(signal, pass_on as *const () as usize) };
    }
    let (_, status) =
        rustix::process::waitpid(Pid::from_raw(reaper), WaitOptions::empty())?.context("it has no status")?;
    Ok(reaper::exit_code(status))
}
