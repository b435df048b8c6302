//! `cuwake checkpoint`, `restore` and `swap`.

use clap::Args;

use super::flags::{RestoreFlags, StepFlags, TraceFlag};
use super::output;
use crate::abi::cuda::State;
use crate::abi::settings::Settings;
use crate::abi::units::{Bytes, parse_size};
use crate::ops::options::{Amount, Options};
use crate::ops::report::Report;
use crate::ops::stored::Stored;
use crate::ops::{cache, cycle, swap};
use crate::os::program;
use crate::store::Store;
use crate::telemetry::trace;

#[derive(Args)]
pub struct TargetFlags {
    /// A name or a pid
    pub target: String,
    #[command(flatten)]
    pub options: StepFlags,
    #[command(flatten)]
    pub tracing: TraceFlag,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct CacheFlag {
    /// First have an idle vLLM forget its KV cache, so that there is less to move; needs the cuwake wheel beside it
    #[arg(long)]
    drop_cache: bool,
}

impl CacheFlag {
    fn apply(&self, target: &str, options: Options, settings: &Settings) -> anyhow::Result<()> {
        if self.drop_cache { cache::drop_cache(target, options, settings) } else { Ok(()) }
    }
}

#[derive(Args)]
#[group(multiple = false)]
pub struct CheckpointFlags {
    /// Move its images to a directory or s3://BUCKET/PREFIX, and free the host memory; CUWAKE_STORE if given alone
    #[arg(long, value_name = "STORE", num_args = 0..=1)]
    to: Option<Option<String>>,
    /// Free its memory and leave its context, so that it comes back sooner; needs the direct engine
    #[arg(long)]
    keep_context: bool,
    /// Free at least this much, cheapest first, and leave the rest
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    free: Option<u64>,
}

#[derive(Args)]
pub struct SwapArguments {
    /// The target that leaves the GPU
    #[arg(value_name = "OUT")]
    pub leaving: String,
    /// The target that comes onto it
    #[arg(value_name = "IN")]
    pub arriving: String,
    /// Take all of OUT off the GPU, and not only as much as IN needs
    #[arg(long)]
    pub free_all: bool,
    #[command(flatten)]
    pub cache: CacheFlag,
    #[command(flatten)]
    pub restore_options: RestoreFlags,
    #[command(flatten)]
    pub options: StepFlags,
    #[command(flatten)]
    pub tracing: TraceFlag,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn checkpoint(
    TargetFlags { target, options, tracing, json }: TargetFlags,
    CheckpointFlags { to, keep_context, free }: CheckpointFlags,
    cache: CacheFlag,
) -> anyhow::Result<()> {
    let (options, settings) = (options.into(), program::settings()?);
    let amount =
        if keep_context { Amount::AllButContexts } else { free.map_or(Amount::Everything, Amount::AtLeast) };
    let store = to.map(|location| Store::chosen(location.as_deref())).transpose()?;
    let work = || {
        cache.apply(&target, options, &settings)?;
        match &store {
            Some(store) => cycle::checkpoint_to(store, &target, options, &settings),
            None => cycle::checkpoint(&target, amount, None, options, &settings),
        }
    };
    print(&trace::to_file(tracing.trace.as_deref(), work)?, json)
}

pub fn restore(
    TargetFlags { target, options, tracing, json }: TargetFlags,
    restore_options: RestoreFlags,
) -> anyhow::Result<()> {
    let work = || cycle::restore(&target, &restore_options.into(), options.into(), &program::settings()?);
    print(&trace::to_file(tracing.trace.as_deref(), work)?, json)
}

pub fn swap(
    SwapArguments { leaving, arriving, free_all, cache, restore_options, options, tracing, json }: SwapArguments,
) -> anyhow::Result<()> {
    let (options, settings) = (options.into(), program::settings()?);
    let work = || {
        cache.apply(&leaving, options, &settings)?;
        let swap_options =
            swap::SwapOptions { frees_all: free_all, store: None, restore: restore_options.into() };
        swap::swap([&leaving, &arriving], &swap_options, options, &settings)
    };
    let report = trace::to_file(tracing.trace.as_deref(), work)?;
    if json {
        output::json(&report)
    } else {
        print(&report.out, false).and_then(|()| print(&report.back, false))
    }
}

fn closing_line(report: &Report) -> String {
    let Report { target, seconds, .. } = report;
    if !report.changed {
        return format!("{target} is already {}", report.state);
    }
    let verb = if report.state == State::Running.word() { "restored" } else { "checkpointed" };
    let processes = match report.processes.len() {
        1 => String::new(),
        count => format!(" ({count} processes)"),
    };
    match report.bytes.zip(report.gb_per_second) {
        Some((bytes, rate)) => {
            format!("{verb} {target}{processes}: {} in {seconds:.2} s, {rate:.1} GB/s", Bytes(bytes))
        }
        None => format!("{verb} {target}{processes} in {seconds:.2} s"),
    }
}

fn print(report: &Report, json: bool) -> anyhow::Result<()> {
    if json {
        return output::json(report);
    }
    for process in report.processes.iter().filter(|_| report.changed) {
        process
            .notes
            .iter()
            .for_each(|note| output::remark(format_args!("note: pid {}: {note}", process.pid)));
    }
    report.unchecked.iter().for_each(|check| output::remark(format_args!("not checked: {check}")));
    output::line(closing_line(report))?;
    if let Some(bytes) = report.kept_bytes {
        let memory = if bytes > 0 { format!(" and {} of its memory", Bytes(bytes)) } else { String::new() };
        output::line(format_args!("left its context{memory} on the GPU"))?;
    }
    report.stored.iter().try_for_each(|Stored { store, name, written_bytes, seconds }| {
        output::line(format_args!(
            "parked it in {store} as {name}: wrote {} in {seconds:.2} s",
            Bytes(*written_bytes)
        ))
    })
}
