//! `cuwake bench`: cycles one workload by each method, under the same conditions.

mod arguments;
mod cuda;
mod measure;
mod method;
mod report;
mod tune;
pub mod worker;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::ValueEnum;

pub use self::arguments::Arguments;
use self::measure::Setup;
use self::method::{CONTEXT_ROOM, Method, Workload};
use self::report::Report;
pub use self::worker::Shape;
use self::worker::Worker;
use super::output;
use crate::abi::cuda::CudaError;
use crate::abi::settings::Settings;
use crate::abi::units::{Bytes, GIB, MIB};
use crate::gpu::{self, driver};
use crate::ops::embedded;
use crate::os::failure::{Failure, refused};
use crate::os::{cpus, host_memory, program};
use crate::telemetry::trace;

pub fn bench(arguments: Arguments) -> anyhow::Result<()> {
    let (settings, bad) = Settings::from_env();
    if let Some(bad) = bad.first() {
        return Err(Failure::Usage(bad.to_string()).into());
    }
    let gpu = open_gpu(arguments.simulate)?;
    driver::api()?;
    let simulated = gpu.starts_with("Simulated");
    let shape = shape_of(&arguments, simulated)?;
    let methods = Method::value_variants()
        .iter()
        .filter(|method| arguments.only.is_empty() || arguments.only.contains(method));
    let methods = if arguments.tune { vec![tune::method(&arguments)?] } else { methods.copied().collect() };
    let (image, size) = (shape.size + shape.cache + shape.zeros, shape.size + shape.cache);
    let kept = if methods.contains(&Method::Driver) { image } else { size };
    let (needed, free) =
        (kept + CONTEXT_ROOM + if simulated { image } else { 0 }, host_memory::own_headroom());
    if needed > free {
        return Err(refused(format!(
            "this needs {} of host memory and {} is free; lower --size",
            Bytes(needed),
            Bytes(free)
        )));
    }

    let setup = Setup { shim: embedded::shim()?, shape, warm_cycles: arguments.cycles, settings };
    trace::to_file(arguments.tracing.trace.as_deref(), || match arguments.tune {
        true => tune::tune(&setup, methods[0], gpu, simulated, arguments.json),
        false => compare(&setup, &methods, gpu, simulated, &arguments),
    })
}

fn compare(
    setup: &Setup,
    methods: &[Method],
    gpu: String,
    simulated: bool,
    arguments: &Arguments,
) -> anyhow::Result<()> {
    let (shape, size) = (setup.shape, setup.shape.size + setup.shape.cache);
    let mut link = Worker::start(Shape { size: size.min(GIB), ..Shape::default() }, |command| {
        Method::Driver.set_up(command, &setup.shim, 0)
    })?;
    let [link_out, link_in] = link.link_rates()?;
    link.finish()?;
    let mut report = Report {
        gpu,
        driver: gpu::driver_version().ok(),
        simulated,
        cpus: cpus::usable(),
        random_bytes: size,
        zero_bytes: shape.zeros,
        workload: arguments.workload,
        bf16: shape.bf16,
        image_bytes: None,
        gpu_held_open: true,
        link_out_gb_per_second: link_out,
        link_in_gb_per_second: link_in,
        rows: Vec::new(),
    };
    for method in methods {
        if !arguments.json {
            output::remark(format_args!("timing {}", method.title()));
        }
        report.add(setup.time(*method, method.title(), &[])?);
    }
    if arguments.json { output::json(&report) } else { output::line(report) }
}

fn shape_of(arguments: &Arguments, simulated: bool) -> anyhow::Result<Shape> {
    let is_server = arguments.workload != Workload::Changing;
    let defaults = match (is_server, simulated) {
        (false, false) => [4 * GIB, 0],
        (false, true) => [256 * MIB, 0],
        (true, false) => [15 * GIB, 56 * GIB],
        (true, true) => [120 * MIB, 448 * MIB],
    };
    let (size, beside) = (arguments.size.unwrap_or(defaults[0]), arguments.zeros.unwrap_or(defaults[1]));
    if size < MIB {
        return Err(Failure::Usage("--size must be at least 1MiB".to_owned()).into());
    }
    let cache = if arguments.workload == Workload::ServerFilled { beside } else { 0 };
    Ok(Shape { size, cache, zeros: beside - cache, is_server, bf16: arguments.bf16 })
}

/// Holds the GPU open from now on, for every row alike. Starts over on the simulated driver if need be.
fn open_gpu(simulate: bool) -> anyhow::Result<String> {
    if !simulate && driver::libcuda().is_ok() {
        match cuda::open_gpu() {
            Err(error)
                if matches!(error.downcast_ref(), Some(&CudaError::NO_DEVICE | &CudaError::STUB_LIBRARY)) => {
            }
            opened => return opened,
        }
    }
    let simulator = embedded::simulated_driver()?;
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    if env::split_paths(&search_path).next().as_ref() == Some(&simulator) {
        return cuda::open_gpu();
    }
    if !simulate {
        output::remark("found no NVIDIA GPU, so this runs on the simulated driver");
    }
    // The loader reads its search path only at the start.
    let rest = env::split_paths(&search_path).filter(|dir| !dir.as_os_str().is_empty());
    let search_path = env::join_paths([simulator].into_iter().chain(rest))?;
    let mut again = Command::new(program::own_program()?);
    Err(again
        .args(env::args_os().skip(1))
        .arg("--simulate")
        .env("LD_LIBRARY_PATH", search_path)
        .exec()
        .into())
}
