//! `cuwake snapshot start`.

use std::ffi::c_int;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Instant;

use anyhow::{Context, bail};
use rustix::process::{Pid, WaitOptions};
use serde::Serialize;

use super::reaper::{self, Plan, Reaper};
use super::{Start, connections, criu, files, host, sockets};
use crate::cli::args::{Arrival, Options, Run};
use crate::cli::failure::refused;
use crate::cli::parking::{self, ReadAhead};
use crate::cli::store::Store;
use crate::cli::store::manifest::{self, Manifest, Snapshot};
use crate::cli::target::{self, Process, Target, registry};
use crate::cli::transaction::{Transaction, Turns};
use crate::cli::{gpus, output, run};
use crate::common::page::Text;
use crate::common::runtime_dir;
use crate::common::settings::{self, Settings};

#[derive(Serialize)]
struct Report {
    snapshot: String,
    name: Option<String>,
    pid: i32,
    #[serde(skip)]
    reaper: i32,
    seconds: f64,
    /// These add up to `seconds`: the checks and CRIU's files, CRIU, the rest of the images, and the GPU.
    unpack_seconds: f64,
    criu_seconds: f64,
    images_seconds: f64,
    restore_seconds: f64,
}

pub fn start(store: Store, arguments: Start, json: bool) -> anyhow::Result<()> {
    let (started, settings) = (Instant::now(), crate::cli::settings()?);
    let manifest = gpus::opened_during(arguments.options.timeout, || store.manifest(&arguments.name));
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
        .and_then(|manifest| bring_up(&store, &manifest, name.clone(), &arguments, &settings, started));
    drop(store);
    let report = match outcome {
        Err(error) if !arguments.or.is_empty() && !error.is::<Lingers>() => {
            output::remark(format_args!("{error:#}\n  Starting it the ordinary way."));
            return run::run(Run {
                name,
                engine: None,
                pool: None,
                for_snapshot: true,
                command: arguments.or,
            });
        }
        outcome => outcome?,
    };
    if json {
        output::json(&report)?;
    } else {
        let Report { snapshot, pid, seconds, .. } = &report;
        output::remark(format_args!("started {snapshot} as pid {pid} in {seconds:.2} s"));
    }
    if arguments.detach {
        return Ok(());
    }
    // Afresh, so that what waits has no buffers and no hold on the GPU.
    let mut waiter = Command::new(crate::cli::own_program()?);
    Err(waiter
        .arg("snapshot-wait")
        .args([report.reaper, report.pid].map(|pid| pid.to_string()))
        .exec()
        .into())
}

#[derive(Debug, thiserror::Error)]
#[error("it is left as pid {0}")]
struct Lingers(i32);

/// After a failure nothing of it is left, unless the error is `Lingers`.
fn bring_up(
    store: &Store,
    manifest: &Manifest,
    name: Option<String>,
    arguments: &Start,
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
    files::install_missing(snapshot, store)?;
    sockets::check(&snapshot.socket_paths)?;
    let device_map = host::check(snapshot, &arguments.arrival.device_map)?;
    let mut laps = Vec::new();
    let mut lap = || laps.push(started.elapsed().as_secs_f64());

    let dir = files::unpack(&snapshot.files, store)?;
    let listeners = connections::prepare(dir.path()).context("cannot edit CRIU's list of sockets")?;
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
    let arrival = Arrival { device_map, wait: arguments.arrival.wait };
    let mut arrive = |dir| {
        let turns = Turns::take(&target, arguments.options)?;
        std::thread::scope(|scope| {
            scope.spawn(move || drop(dir));
            parking::feed(&target.members, manifest, &source, arguments.options.force)
        })?;
        lap();
        reaper.keep()?;
        drop(turns);
        Transaction::begin(
            &target,
            Options { needs_images: true, ..arguments.options },
            arrival.wait,
            settings,
        )?
        .restore(&arrival)
    };
    let (arrived, pid) = (arrive(dir), reaper.pid());
    // Killing a restored process that holds the GPU is reported to freeze some hosts.
    let lingers = arrived.is_ok()
        || target.members.iter().any(|member| member.is_alive() && !parking::is_off_gpu(member));
    if lingers {
        reaper.release();
    }
    arrived.map_err(|error| if lingers { error.context(Lingers(root.pid)) } else { error })?;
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
