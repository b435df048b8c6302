//! Stands in for a started tree: it passes signals on to the root, and exits with the root's code.
//!
//! Killing a restored process that holds the GPU is reported to freeze some hosts. So the tree leaves the GPU before it
//! gets a signal that may end it.

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::select_all;
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use super::reaper;
use super::start::Report;
use crate::abi::settings::Settings;
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::{cycle, stored};
use crate::os::process::Process;
use crate::os::program;
use crate::target::Target;

const TO_END: [Signal; 3] = [Signal::INT, Signal::QUIT, Signal::TERM];
/// These end only a program that has no handler for them.
const OTHERS: [Signal; 3] = [Signal::HUP, Signal::USR1, Signal::USR2];
/// A program that still runs this long after the signal gets the GPU back, since it may need that in order to exit.
const GRACE: Duration = Duration::from_secs(10);

/// Becomes a process that runs `wait`.
pub fn exec(report: &Report) -> anyhow::Result<Infallible> {
    // Afresh, so that what waits has no buffers and no hold on the GPU.
    let mut waiter = Command::new(program::own_program()?);
    Err(waiter
        .arg("snapshot-wait")
        .args([report.reaper, report.pid].map(|pid| pid.to_string()))
        .exec()
        .into())
}

/// Returns the root's exit code.
pub fn wait(reaper: i32, root: i32) -> anyhow::Result<u8> {
    let tree = Tree { reaper, root: Process::find(root)?, settings: program::settings()? };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listen = |it: Signal| Ok((it, signal(SignalKind::from_raw(it.as_raw()))?));
        let mut signals = TO_END.into_iter().chain(OTHERS).map(listen).collect::<std::io::Result<Vec<_>>>()?;
        let wait = move || rustix::io::retry_on_intr(|| rustix::process::waitpid(Pid::from_raw(reaper), WaitOptions::empty()));
        let (mut exit, mut returns_at) = (tokio::task::spawn_blocking(wait), None);
        loop {
            let next = select_all(signals.iter_mut().map(|(it, stream)| Box::pin(async { stream.recv().await.map(|()| *it) })));
            tokio::select! {
                status = &mut exit => return Ok(reaper::exit_code(status??.context("it has no status")?.1)),
                (Some(signal), ..) = next => {
                    if tree.may_end_by(signal) && (tree.leave_gpu() || signal == Signal::TERM) {
                        returns_at = Some(Instant::now() + GRACE);
                    }
                    tree.root.iter().for_each(|root| root.signal(signal));
                }
                () = tokio::time::sleep_until(returns_at.unwrap_or_else(Instant::now)), if returns_at.is_some() => {
                    returns_at = (!tree.return_to_gpu()).then(|| Instant::now() + GRACE);
                }
            }
        }
    })
}

struct Tree {
    reaper: i32,
    root: Option<Process>,
    settings: Settings,
}

impl Tree {
    fn may_end_by(&self, signal: Signal) -> bool {
        let status =
            self.root.as_ref().and_then(|root| procfs::process::Process::new(root.pid).ok()?.status().ok());
        let has_it = |set: u64| set >> (signal.as_raw() - 1) & 1 == 1;
        status.is_some_and(|it| !has_it(it.sigign) && (TO_END.contains(&signal) || !has_it(it.sigcgt)))
    }

    /// Returns true if it was running.
    fn leave_gpu(&self) -> bool {
        let label = self.reaper.to_string();
        let leave = || {
            let members = Target::find_even_without_cuda(&label, &self.settings)?.members;
            if members.iter().all(stored::is_off_gpu) {
                return Ok(false);
            }
            let was_running = !members.iter().any(|member| member.keeps_context());
            cycle::checkpoint(&label, Amount::Everything, None, Options::default(), &self.settings)?;
            anyhow::Ok(was_running)
        };
        leave()
            .inspect_err(|error| tracing::warn!("it gets the signal on the GPU: {error:#}"))
            .unwrap_or(false)
    }

    /// Returns false if it is still off it.
    fn return_to_gpu(&self) -> bool {
        tracing::info!("it still runs {GRACE:?} after the signal, and gets the GPU back");
        let restored = cycle::restore(
            &self.reaper.to_string(),
            &RestoreOptions::default(),
            Options::default(),
            &self.settings,
        );
        restored
            .inspect_err(|error| {
                tracing::warn!("it stays checkpointed for now, and SIGKILL is safe: {error:#}")
            })
            .is_ok()
    }
}
