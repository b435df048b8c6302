//! `cuwake snapshot`.

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use clap::{Args, Subcommand};
use serde_json::json;

use super::flags::{RestoreFlags, StepFlags, TraceFlag};
use super::output;
use crate::abi::units::{Bytes, parse_duration};
use crate::os::descriptors::Inherited;
use crate::os::failure::refused;
use crate::snapshot::launch::{self, Started};
use crate::snapshot::ports::PortChoice;
use crate::snapshot::requests::Busy;
use crate::snapshot::save::{self, SaveOptions, SaveReport};
use crate::snapshot::stand_in;
use crate::snapshot::start::{self, Report, StartOptions};
use crate::store::catalog::{self, Entry};
use crate::store::manifest::parse_name;
use crate::store::{Store, Swept};
use crate::telemetry::trace;

#[derive(Args)]
pub struct Arguments {
    /// A directory or s3://BUCKET/PREFIX [env: CUWAKE_STORE]
    #[arg(long, global = true)]
    store: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Save a target, which then carries on
    Save(Save),
    /// Start a snapshot, and wait until it exits
    Start(Start),
    /// Show what the store holds
    List,
    /// Read every byte of some snapshots, or of all, and check it
    Verify {
        #[arg(value_parser = parse_name)]
        names: Vec<String>,
    },
    /// Remove snapshots, and free the chunks that nothing else uses
    Remove(Remove),
}

#[derive(Args)]
struct Save {
    /// A name or a pid
    target: String,
    /// The snapshot's name. It replaces an older one of that name
    #[arg(value_parser = parse_name)]
    name: String,
    /// End the target once the snapshot is safe
    #[arg(long)]
    end: bool,
    /// How long to wait for its requests in flight
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_duration)]
    wait: Duration,
    /// Save it with those requests, which every start then resumes
    #[arg(long, conflicts_with = "wait")]
    even_if_busy: bool,
    #[command(flatten)]
    options: StepFlags,
}

#[derive(Args)]
struct Start {
    #[arg(value_parser = parse_name)]
    name: String,
    /// A name for the target, in place of the one that it was saved with
    #[arg(long = "name", value_name = "NAME", value_parser = crate::abi::settings::parse_name)]
    target_name: Option<String>,
    /// Have it take calls on another port, so that several copies can run. It then has a network of its own
    #[arg(long = "port", value_name = "[OLD=]NEW", value_delimiter = ',')]
    ports: Vec<PortChoice>,
    /// Return once it runs
    #[arg(long, conflicts_with = "or")]
    detach: bool,
    #[command(flatten)]
    restore_options: RestoreFlags,
    #[command(flatten)]
    options: StepFlags,
    #[command(flatten)]
    tracing: TraceFlag,
    /// If it cannot be started, or was saved from another command, run this under the shim instead. It takes the rest of the line
    #[arg(long, value_name = "COMMAND", num_args = 1.., allow_hyphen_values = true)]
    or: Vec<OsString>,
}

#[derive(Args)]
struct Remove {
    /// With --keep, the starts of names
    #[arg(value_parser = parse_name, required_unless_present = "keep")]
    names: Vec<String>,
    /// Remove all but the newest N
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Also a parked image that is in use, which loses its process if that still lives
    #[arg(long)]
    force: bool,
}

pub fn snapshot(Arguments { store, json, action }: Arguments) -> anyhow::Result<()> {
    let store = Store::chosen(store.as_deref())?;
    match action {
        Action::Save(arguments) => save(&store, arguments, json),
        Action::Start(arguments) => start(store, arguments, json),
        Action::List => list(&store, json),
        Action::Verify { names } => verify(&store, names, json),
        Action::Remove(arguments) => remove(&store, arguments, json),
    }
}

fn save(store: &Store, arguments: Save, json: bool) -> anyhow::Result<()> {
    let Save { target, name, end, wait, even_if_busy, options } = arguments;
    let (wait, options) = ((!even_if_busy).then_some(wait), options.into());
    let save_options = SaveOptions { target, name, end, wait, command: Vec::new(), automatic: None, options };
    let report = save::save(store, &save_options).map_err(|error| match error.downcast::<Busy>() {
        Ok(busy) => refused(format!("{busy}; stop its clients, raise --wait, or give --even-if-busy")),
        Err(error) => error,
    })?;
    if json {
        return output::json(&report);
    }
    let SaveReport { entry, written_bytes, seconds, .. } = report;
    let [gpu, cpu, stored, written] =
        [entry.gpu_bytes, entry.cpu_bytes, entry.stored_bytes, written_bytes].map(Bytes);
    output::line(format_args!(
        "saved {} in {seconds:.2} s: {gpu} of GPU data and {cpu} of CPU data take {stored}, of which {written} is new",
        entry.name
    ))
}

fn start(store: Store, arguments: Start, json: bool) -> anyhow::Result<()> {
    let Start { name, target_name, ports, detach, restore_options, options, tracing, or } = arguments;
    let (restore_options, options) = (restore_options.into(), options.into());
    let arguments = StartOptions { name, target_name, ports, restore_options, options };
    let inherited = Inherited::now()?;
    let started = trace::to_file(tracing.trace.as_deref(), || match or.is_empty() {
        true => start::start(&store, &arguments, |_| Ok(())).map(Started::Snapshot).map_err(|it| it.error),
        false => launch::start_if_fresh(&store, &arguments, or),
    })?;
    match started {
        Started::Snapshot(report) => follow_start(&report, detach, json),
        Started::Nothing(launch) => {
            drop(store);
            inherited.close_others_on_exec()?;
            launch::run(launch).map(|never| match never {})
        }
    }
}

/// Prints the report, and unless it is to `detach`, stands in for the tree.
pub fn follow_start(report: &Report, detach: bool, json: bool) -> anyhow::Result<()> {
    if json {
        output::json(&report)?;
    } else {
        output::remark(format_args!(
            "started {} as pid {} in {:.2} s",
            report.snapshot, report.pid, report.seconds
        ));
    }
    if detach { Ok(()) } else { stand_in::exec(report).map(|never| match never {}) }
}

fn list(store: &Store, json: bool) -> anyhow::Result<()> {
    let entries = catalog::entries(store)?;
    if json {
        return output::json(&json!({ "store": store.location, "snapshots": entries }));
    } else if entries.is_empty() {
        return output::line(format_args!(
            "{} holds nothing; `cuwake snapshot save` adds to it",
            store.location
        ));
    }
    let header = ["NAME", "KIND", "TARGET", "AGE", "GPU DATA", "CPU DATA", "STORED", "DRIVER"]
        .map(String::from)
        .to_vec();
    let rows: Vec<_> = [header].into_iter().chain(entries.iter().map(row)).collect();
    entries.iter().filter_map(|entry| entry.error.as_ref()).for_each(output::remark);
    output::line(output::table(&rows, &[3, 4, 5, 6]))
}

fn row(entry: &Entry) -> Vec<String> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let age = entry.created.map(|created| {
        let seconds = (now - created) as u64;
        let (unit, name) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
            .into_iter()
            .find(|(unit, _)| seconds >= *unit)
            .unwrap_or((1, 's'));
        format!("{}{name}", seconds / unit)
    });
    let words = [Some(entry.name.clone()), Some(entry.kind.to_owned()), entry.target.clone(), age];
    let sizes = [entry.gpu_bytes, entry.cpu_bytes, entry.stored_bytes]
        .map(|bytes| entry.created.map(|_| Bytes(bytes).to_string()));
    let cells = words.into_iter().chain(sizes).chain([entry.driver.clone()]);
    cells.map(|cell| cell.map_or("-".to_owned(), |text| text.replace(char::is_control, "?"))).collect()
}

fn verify(store: &Store, names: Vec<String>, json: bool) -> anyhow::Result<()> {
    let results = catalog::verify(store, names)?;
    if json {
        let results: Vec<_> =
            results.iter().map(|(name, flaws)| json!({ "name": name, "errors": flaws })).collect();
        output::json(&json!({ "store": store.location, "snapshots": results }))?;
    }
    for (name, flaws) in results.iter().filter(|_| !json) {
        flaws.iter().take(10).for_each(|flaw| output::remark(format_args!("{name}: {flaw}")));
        output::line(format_args!("{name} is {}", if flaws.is_empty() { "whole" } else { "not whole" }))?;
    }
    let broken = results.iter().filter(|(_, flaws)| !flaws.is_empty()).count();
    ensure!(
        broken == 0,
        "{broken} of {} failed the check; saving the same data again mends a chunk",
        results.len()
    );
    Ok(())
}

fn remove(store: &Store, Remove { names, keep, force }: Remove, json: bool) -> anyhow::Result<()> {
    let names = catalog::remove(store, names, keep, force)?;
    if !json {
        names.iter().try_for_each(|name| output::line(format_args!("removed {name}")))?;
    }
    let freed = match store.sweep()? {
        Swept::Freed(bytes) => Some(bytes),
        Swept::PutOff => None,
    };
    match freed {
        _ if json => {
            output::json(&json!({ "store": store.location, "removed": names, "freed_bytes": freed }))
        }
        Some(bytes) => output::line(format_args!("freed {}", Bytes(bytes))),
        None => output::line("a save is running, and will free the unused chunks when it ends"),
    }
}
