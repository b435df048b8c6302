//! Chooses between a snapshot and a fresh start. A fresh start replaces this process.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::bail;

use super::ports::PortChoice;
use super::saver::{self, Order};
use super::start::{self, Report, StartOptions};
use super::{criu, identity, key, prune, read_files, save};
use crate::abi::opens;
use crate::ops::launch::{self, LaunchOptions};
use crate::ops::options::{Options, RestoreOptions};
use crate::os::descriptors::Inherited;
use crate::os::failure::refused;
use crate::os::process::Process;
use crate::os::{program, runtime_dir};
use crate::store::Store;
use crate::store::manifest::Snapshot;

/// For automatic snapshots, where none is named.
const DEFAULT_STORE: &str = "/var/lib/cuwake";
/// A longer command is not noted, since the kernel limits each variable.
const LONGEST_COMMAND: usize = 64 << 10;

pub struct AutomaticOptions {
    pub store: Option<String>,
    /// The path that answers 200 once the server is ready.
    pub health: Option<String>,
    /// Where it answers that, if not on the port of its highest process.
    pub port: Option<u16>,
    pub options: Options,
}

/// As `ops::launch::run`. A launch for a snapshot notes its command, so that a start can tell when that has changed.
pub fn run(mut launch: LaunchOptions) -> anyhow::Result<Infallible> {
    let command = serde_json::to_string(&key::words(&launch.command))?;
    if launch.for_snapshot && command.len() <= LONGEST_COMMAND {
        launch.more_variables.push((save::COMMAND_VARIABLE.into(), command.into()));
    }
    launch::run(launch)
}

pub enum Started {
    Snapshot(Report),
    /// The snapshot cannot be started, or was saved from another command, so this is to be `run`.
    Nothing(LaunchOptions),
}

/// Starts a snapshot of `command`.
pub fn start_if_fresh(
    store: &Store,
    arguments: &StartOptions,
    command: Vec<OsString>,
) -> anyhow::Result<Started> {
    let is_fresh = |snapshot: &Snapshot| match key::words(&command) {
        _ if snapshot.command.is_empty() => {
            tracing::info!(
                "{} does not say which command it was saved from, so that is not checked",
                arguments.name
            );
            Ok(())
        }
        words if words == adapted(snapshot, arguments) => Ok(()),
        words => bail!("{} is stale: {}", arguments.name, key::change_of_command(&snapshot.command, &words)),
    };
    let failure = match start::start(store, arguments, is_fresh) {
        Err(failure) if failure.may_start_afresh => failure,
        outcome => return outcome.map(Started::Snapshot).map_err(|failure| failure.error),
    };
    tracing::info!("{:#}\n  Starting it the ordinary way.", failure.error);
    let name = failure.target_name;
    Ok(Started::Nothing(LaunchOptions { name, for_snapshot: true, command, ..LaunchOptions::default() }))
}

/// Its command, with the name and the ports that this start gives it.
fn adapted(snapshot: &Snapshot, arguments: &StartOptions) -> Vec<String> {
    let port = |choice: &PortChoice| {
        Some((choice.old.or(snapshot.ports.first().copied())?.to_string(), choice.new.to_string()))
    };
    let changes = Vec::from_iter(arguments.ports.iter().filter_map(port));
    let adapt = |word: &String| {
        let value = word.rsplit(['=', ':']).next().unwrap_or(word);
        let new = changes.iter().find(|(old, _)| old == value).map_or(value, |(_, new)| new);
        format!("{}{new}", &word[..word.len() - value.len()])
    };
    snapshot.command.iter().map(adapt).collect()
}

/// Starts the launch's automatic snapshot. If it has none that is fresh, it is launched, and one is saved.
pub fn automatically(mut launch: LaunchOptions, automatic: AutomaticOptions) -> anyhow::Result<Report> {
    let (inherited, settings, root) = (Inherited::now()?, program::settings()?, Process::own()?);
    criu::check()?;
    prune::budget()?;
    if root.pid == 1 {
        bail!(refused("CRIU cannot dump pid 1; start this under an init, such as `docker run --init`"));
    }
    let store = Store::if_named(automatic.store.as_deref())?
        .map_or_else(|| Store::chosen(Some(DEFAULT_STORE)), Ok)?;
    let key = key::of(&launch)?;
    let name = key::name(&launch, &key)?;
    let why = if store.names().is_ok_and(|names| !names.contains(&name)) {
        why_there_is_none(&store, &launch, &key)?
    } else {
        let arguments = StartOptions {
            name: name.clone(),
            target_name: launch.name.clone(),
            ports: Vec::new(),
            restore_options: RestoreOptions::default(),
            options: automatic.options,
        };
        match start::start(&store, &arguments, |_| Ok(())) {
            Err(failure) if failure.may_start_afresh => format!("{name} is not started: {:#}", failure.error),
            outcome => return outcome.map_err(|failure| failure.error),
        }
    };
    tracing::info!("{why}\n  Starting afresh, and saving a snapshot once it is healthy and warm.");

    runtime_dir::prepare(&settings)?;
    let (list, AutomaticOptions { health, port, .. }) = (read_files::list_of(&root, &settings), automatic);
    launch.more_variables.push((OsStr::from_bytes(opens::VARIABLE.to_bytes()).into(), list.clone().into()));
    let (root, command) = ((root.pid, root.started), key::words(&launch.command));
    let order = Order { root, list, store: store.location.clone(), name, key, command, health, port };
    drop(store);
    inherited.close_others_on_exec()?;
    saver::spawn(&order, read_files::begin(&order.list)?)?;
    launch::run(LaunchOptions { for_snapshot: true, ..launch }).map(|never| match never {})
}

fn why_there_is_none(store: &Store, launch: &LaunchOptions, key: &key::Key) -> anyhow::Result<String> {
    let changes = |(name, manifest): (String, crate::store::manifest::Manifest)| {
        Some((name, key::differences(&manifest.snapshot?.automatic?.key, key)))
    };
    let earlier = prune::automatic(store, &key::family(launch))?.into_iter().filter_map(changes);
    Ok(match earlier.min_by_key(|(_, changes)| changes.len()) {
        Some((name, changes)) => format!("{name} is stale:{}", identity::listed(changes)),
        None => format!("{} has no snapshot of this launch", store.location),
    })
}
