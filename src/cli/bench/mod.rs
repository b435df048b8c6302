//! `cuwake bench`: cycles one workload by each method, under the same conditions.

mod cuda;
mod report;
mod tune;
pub mod worker;

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, ensure};
use clap::ValueEnum;

use self::report::{Cycle, Report, Row};
pub use self::worker::Shape;
use self::worker::Worker;
use super::args::{Arrival, Bench, Force, Options};
use super::failure::{Failure, refused};
use super::tally::Tally;
use super::target::Target;
use super::{cycle, driver, embedded, gpus, output, run, trace};
use crate::common::cuda::CudaError;
use crate::common::page::{Field, Text};
use crate::common::settings::{Engine, Settings};
use crate::common::units::{Bytes, GIB, MIB};
use crate::common::{cpus, host_memory};

/// More than a context adds to an image on any GPU so far.
const CONTEXT_ROOM: u64 = GIB;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// The driver alone, with no shim
    Driver,
    /// A preallocated pool, and one thread with libc's memcpy
    Pool,
    /// The pool and the crew, with the default settings
    Crew,
    /// The pool and the crew, with CUWAKE_POOL set
    Preallocated,
    /// The direct engine, with the default settings
    Direct,
    /// The direct engine, with CUWAKE_POOL set
    DirectPreallocated,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Every byte of the data changes before each cycle
    Changing,
    /// Weights that never change, and a cache that is unused but for a few blocks
    Server,
    /// The same, with the cache full of data
    ServerFilled,
}

impl Method {
    fn title(self) -> &'static str {
        match self {
            Self::Driver => "driver alone",
            Self::Pool => "pool only, preallocated",
            Self::Crew => "pool + crew",
            Self::Preallocated => "pool + crew, preallocated",
            Self::Direct => "direct",
            Self::DirectPreallocated => "direct, preallocated",
        }
    }

    fn is_direct(self) -> bool {
        matches!(self, Self::Direct | Self::DirectPreallocated)
    }

    /// The variables that tune the crew and the pages are left as the user has set them.
    fn set_up(self, command: &mut Command, shim: &Path, size: u64) {
        let preloads = env::var_os("LD_PRELOAD").unwrap_or_default();
        for variable in ["CUWAKE_NAME", "CUWAKE_ENGINE", "CUWAKE_POOL"] {
            command.env_remove(variable);
        }
        match self {
            Self::Driver => command.env("LD_PRELOAD", run::other_preloads(&preloads).join(OsStr::new(":"))),
            _ => command.env("LD_PRELOAD", run::with_shim(shim, &preloads)),
        };
        if matches!(self, Self::Pool | Self::Preallocated | Self::DirectPreallocated) {
            command.env("CUWAKE_POOL", (size + CONTEXT_ROOM).to_string());
        }
        if self.is_direct() {
            command.env("CUWAKE_ENGINE", Engine::Direct.word());
        }
        if self == Self::Pool {
            command.envs([("CUWAKE_THREADS", "1"), ("CUWAKE_COPY", "portable"), ("CUWAKE_CACHE", "keep")]);
        }
    }
}

pub fn bench(arguments: Bench) -> anyhow::Result<()> {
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

    let stand = Stand { shim: embedded::shim()?, shape, warm_cycles: arguments.cycles, settings };
    trace::to_file(arguments.tracing.trace.as_deref(), || match arguments.tune {
        true => tune::tune(&stand, methods[0], gpu, simulated, arguments.json),
        false => compare(&stand, &methods, gpu, simulated, &arguments),
    })
}

/// What every measurement of a run has in common.
struct Stand {
    shim: PathBuf,
    shape: Shape,
    warm_cycles: u32,
    settings: Settings,
}

impl Stand {
    /// In a new process, with `variables` on top of the method's own.
    fn time(&self, method: Method, title: &str, variables: &[(&str, String)]) -> anyhow::Result<Row> {
        let set_up = |command: &mut Command| {
            method.set_up(command, &self.shim, self.shape.size + self.shape.cache);
            command.envs(variables.iter().cloned());
        };
        trace::span(title, || measure(self, method, title, Worker::start(self.shape, set_up)?))
            .with_context(|| title.to_owned())
    }
}

fn compare(
    stand: &Stand,
    methods: &[Method],
    gpu: String,
    simulated: bool,
    arguments: &Bench,
) -> anyhow::Result<()> {
    let (shape, size) = (stand.shape, stand.shape.size + stand.shape.cache);
    let mut link = Worker::start(Shape { size: size.min(GIB), ..Shape::default() }, |command| {
        Method::Driver.set_up(command, &stand.shim, 0)
    })?;
    let [link_out, link_in] = link.link_rates()?;
    link.finish()?;
    let mut report = Report {
        gpu,
        driver: gpus::driver_version().ok(),
        simulated,
        cpus: cpus::usable(),
        random_bytes: size,
        zero_bytes: shape.zeros,
        workload: arguments.workload,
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
        report.add(stand.time(*method, method.title(), &[])?);
    }
    if arguments.json { output::json(&report) } else { output::line(report) }
}

fn shape_of(arguments: &Bench, simulated: bool) -> anyhow::Result<Shape> {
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
    Ok(Shape { size, cache, zeros: beside - cache, is_server })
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
    let mut again = Command::new(crate::cli::own_program()?);
    Err(again
        .args(env::args_os().skip(1))
        .arg("--simulate")
        .env("LD_LIBRARY_PATH", search_path)
        .exec()
        .into())
}

fn measure(stand: &Stand, method: Method, title: &str, mut worker: Worker) -> anyhow::Result<Row> {
    let Stand { shape, warm_cycles, settings, .. } = stand;
    let pid = worker.pid().to_string();
    let target = Target::find(&pid, settings)?;
    trace::follow(title, &target.members);
    let member = &target.members[0];
    let deadline = Instant::now() + Duration::from_secs(300);
    while member.field(Field::PoolPending) > 0 {
        ensure!(Instant::now() < deadline && member.is_alive(), "the pool was never preallocated");
        thread::sleep(Duration::from_millis(10));
    }
    // The check of host memory cannot know that the zeros will take none.
    let options = Options {
        force: (shape.zeros > 0 && !method.is_direct()).then_some(Force::HostMemory),
        ..Options::default()
    };
    let mut cycles = Vec::new();
    for _ in 0..=*warm_cycles {
        let out = trace::span("cuwake checkpoint", || cycle::checkpoint(&pid, options, settings))?;
        let pool_bytes = member.page().map(|page| page.get(Field::PoolBytes));
        let back =
            trace::span("cuwake restore", || cycle::restore(&pid, &Arrival::default(), options, settings))?;
        trace::span("check every byte", || worker.check_and_refill())?;
        ensure!(method == Method::Driver || member.is_staged(), "{}", member.notes().join("; "));
        let is_direct = out.processes[0].path == "direct";
        ensure!(
            is_direct || !method.is_direct() || member.notes().is_empty(),
            "{}",
            member.notes().join("; ")
        );
        cycles.push(Cycle::of(&out, &back, pool_bytes));
    }
    let crew = member.page().and_then(|page| Some((page.get(Field::Threads), page.text(Text::Kernel)?)));
    let image_bytes = member.page().and_then(|page| Tally::of(page).bytes);
    worker.finish()?;
    Ok(Row::new(method, cycles, crew, image_bytes))
}
