//! Stands in for a started tree: it passes signals on, and exits with the root's code.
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
use crate::ops::cycle;
use crate::ops::options::{Options, RestoreOptions};
use crate::os::process::Process;
use crate::os::program;

const TO_END: [Signal; 3] = [Signal::INT, Signal::QUIT, Signal::TERM];
/// These end only a program that has no handler for them.
const OTHERS: [Signal; 3] = [Signal::HUP, Signal::USR1, Signal::USR2];
/// A program that still runs this long after the signal gets the GPU back, since it may need that in order to exit.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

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
        let (mut exit, mut returns_at, mut is_told_to_end) = (tokio::task::spawn_blocking(wait), None, false);
        loop {
            let next = select_all(signals.iter_mut().map(|(it, stream)| Box::pin(async { stream.recv().await.map(|()| *it) })));
            tokio::select! {
                status = &mut exit => return Ok(reaper::exit_code(status??.context("it has no status")?.1)),
                (Some(signal), ..) = next => {
                    is_told_to_end |= signal == Signal::TERM && tree.has_root();
                    returns_at = tree.pass_on(signal).or(returns_at);
                }
                // A script may end by the signal and leave its server, which this command would wait for.
                () = tree.root_ends(), if is_told_to_end => {
                    is_told_to_end = false;
                    returns_at = tree.pass_on(Signal::TERM).or(returns_at);
                }
                () = tokio::time::sleep_until(returns_at.unwrap_or_else(Instant::now)), if returns_at.is_some() => {
                    returns_at = (!tree.return_to_gpu()).then(|| Instant::now() + GRACE);
                }
            }
        }
    })
}

fn may_end_by(process: &Process, signal: Signal) -> bool {
    let status = procfs::process::Process::new(process.pid).and_then(|process| process.status());
    let has_it = |set: u64| set >> (signal.as_raw() - 1) & 1 == 1;
    status.is_ok_and(|it| !has_it(it.sigign) && (TO_END.contains(&signal) || !has_it(it.sigcgt)))
}

struct Tree {
    reaper: i32,
    root: Option<Process>,
    settings: Settings,
}

impl Tree {
    fn has_root(&self) -> bool {
        self.root.as_ref().is_some_and(Process::is_alive)
    }

    async fn root_ends(&self) {
        while self.has_root() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// A terminal's signals go to the root's process group, and others to the root. Once that has ended, they go to all.
    fn receivers(&self, signal: Signal) -> anyhow::Result<Vec<Process>> {
        let mut all = Process::trees(Vec::from_iter(Process::find(self.reaper)?))?;
        all.retain(|process| process.pid != self.reaper);
        if let Some(root) = self.root.as_ref().filter(|root| root.is_alive()) {
            let group = |process: &Process| rustix::process::getpgid(Pid::from_raw(process.pid)).ok();
            let is_for_group = [Signal::INT, Signal::QUIT].contains(&signal);
            all.retain(|process| process.pid == root.pid || (is_for_group && group(process) == group(root)));
        }
        Ok(all)
    }

    /// Returns when the tree is to get the GPU back, if it has left for the signal.
    fn pass_on(&self, signal: Signal) -> Option<Instant> {
        let receivers = self.receivers(signal).unwrap_or_else(|_| Vec::from_iter(self.root.clone()));
        let has_left = receivers.iter().any(|process| may_end_by(process, signal))
            && (self.leave_gpu() || signal == Signal::TERM);
        receivers.iter().for_each(|process| process.signal(signal));
        has_left.then(|| Instant::now() + GRACE)
    }

    /// Returns true if it was running.
    fn leave_gpu(&self) -> bool {
        cycle::leave_gpu(self.reaper, Options::default(), &self.settings)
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
