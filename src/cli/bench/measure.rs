//! Times the cycles of one method.

use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tracing::info_span;

use super::method::Method;
use super::report::{Cycle, Row};
use super::worker::{Shape, Worker};
use crate::abi::page::{Field, Text};
use crate::abi::settings::Settings;
use crate::cli::console;
use crate::gpu::uploader;
use crate::ops::options::{Amount, Force, Options, RestoreOptions};
use crate::ops::{cycle, helper};
use crate::target::Target;
use crate::target::stats::CycleStats;
use crate::telemetry::trace;

/// A real wake comes after the driver has cleared the memory that was freed, and the shim has pinned its copies.
const TIME_AWAY: Duration = Duration::from_secs(1);

/// What every measurement of a run has in common.
pub struct Setup {
    pub shim: PathBuf,
    pub shape: Shape,
    pub warm_cycles: u32,
    pub settings: Settings,
}

impl Setup {
    /// In a new process, with `variables` on top of the method's own.
    pub fn time(&self, method: Method, title: &str, variables: &[(&str, String)]) -> anyhow::Result<Row> {
        // A directory of its own keeps any other helper out.
        let dir = tempfile::tempdir()?;
        let settings = Settings { runtime_dir: Some(dir.path().into()), ..self.settings.clone() };
        if method == Method::Overlap {
            helper::start(*uploader::visible_gpus()?.first().context("there is no GPU")?, &settings)?
                .context("the helper cannot enter the GPU")?;
        }
        let set_up = |command: &mut Command| {
            command.env("CUWAKE_RUNTIME_DIR", dir.path());
            method.set_up(command, &self.shim, self.shape.size + self.shape.cache);
            command.envs(variables.iter().cloned());
        };
        info_span!("method", %title)
            .in_scope(|| measure(self, &settings, method, title, Worker::start(self.shape, set_up)?))
            .with_context(|| title.to_owned())
    }
}

fn measure(
    setup: &Setup,
    settings: &Settings,
    method: Method,
    title: &str,
    mut worker: Worker,
) -> anyhow::Result<Row> {
    let Setup { shape, warm_cycles, .. } = setup;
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
        ..console::options()
    };
    let amount = if method == Method::KeepContext { Amount::AllButContexts } else { Amount::Everything };
    let mut cycles = Vec::new();
    for _ in 0..=*warm_cycles {
        let out = info_span!("cuwake checkpoint")
            .in_scope(|| cycle::checkpoint(&pid, amount, None, options, settings))?;
        let pool_bytes = member.page().map(|page| page.get(Field::PoolBytes));
        if method == Method::KeepContext {
            thread::sleep(TIME_AWAY);
        }
        let back = info_span!("cuwake restore")
            .in_scope(|| cycle::restore(&pid, &RestoreOptions::default(), options, settings))?;
        info_span!("check every byte").in_scope(|| worker.check_and_refill())?;
        ensure!(method == Method::Driver || member.is_staged(), "{}", member.notes().join("; "));
        let is_direct = out.processes[0].path == "direct";
        ensure!(
            is_direct || !method.is_direct() || member.notes().is_empty(),
            "{}",
            member.notes().join("; ")
        );
        cycles.push(Cycle::of(&out, &back, pool_bytes));
    }
    let threads = member.page().and_then(|page| Some((page.get(Field::Threads), page.text(Text::Kernel)?)));
    let image_bytes = member.page().and_then(|page| CycleStats::of(page).bytes);
    worker.finish()?;
    Ok(Row::new(method, cycles, threads, image_bytes))
}
