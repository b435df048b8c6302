//! `cuwake checkpoint`, `restore` and `swap`.

use clap::Args;

use super::flags::{RestoreFlags, StepFlags, TraceFlag};
use super::output;
use crate::abi::cuda::State;
use crate::abi::units::Bytes;
use crate::ops::report::{Report, Stored};
use crate::ops::{cycle, swap};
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
pub struct SwapArguments {
    /// The target that leaves the GPU
    #[arg(value_name = "OUT")]
    pub leaving: String,
    /// The target that comes onto it
    #[arg(value_name = "IN")]
    pub arriving: String,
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
    to: Option<Option<String>>,
) -> anyhow::Result<()> {
    let (options, settings) = (options.into(), program::settings()?);
    let work = || match to {
        Some(location) => {
            cycle::checkpoint_to(&Store::chosen(location.as_deref())?, &target, options, &settings)
        }
        None => cycle::checkpoint(&target, options, &settings),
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
    SwapArguments { leaving, arriving, restore_options, options, tracing, json }: SwapArguments,
) -> anyhow::Result<()> {
    let settings = program::settings()?;
    let work = || swap::swap(&leaving, &arriving, &restore_options.into(), options.into(), &settings);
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
    report.stored.iter().try_for_each(|Stored { store, name, written_bytes, seconds }| {
        output::line(format_args!(
            "parked it in {store} as {name}: wrote {} in {seconds:.2} s",
            Bytes(*written_bytes)
        ))
    })
}
