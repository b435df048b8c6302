//! `CUWAKE_IDLE`: has the process checkpointed when it is idle, and restored at its next call.
//!
//! Each step is a short run of the command, which makes every check. One that fails or is killed is run again.

use std::ffi::{OsString, c_int};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use parking_lot::Mutex;

use super::driver::Outcome;
use super::pause::Pause;
use crate::abi::cuda::{CudaError, State};
use crate::abi::idle::{GROUP_VARIABLE, Idleness, PROGRAM_VARIABLE};
use crate::abi::journal;
use crate::abi::page::{Field, Note, Page};
use crate::abi::protocol::Admit;
use crate::shim::intercept::gate::{self, routes, sleep};
use crate::shim::sys;
use crate::shim::sys::log::log;

/// For the calls inside the gate to end, and for the GPU to show that it has no work.
const DRAINING: Duration = Duration::from_millis(20);
/// A call that the driver has not answered by then is taken to wait for the restore.
const STUCK_MS: u32 = 20;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Other programs may take the room first, and the driver may refuse what looks free.
const MOST_TRIES: u32 = 20;

pub struct Idle {
    limit: Duration,
    group: u64,
    program: PathBuf,
    /// A copy, since another thread may be changing the program's own.
    environment: Vec<(OsString, OsString)>,
    status: &'static Page,
    /// How many threads wait for GPU memory, and since when the first has.
    waiting: Mutex<(u32, u64)>,
}

/// Without `cuwake run`, a launch is the highest ancestor that has the shim.
fn group_by_ancestors() -> u64 {
    let stat = |pid: u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
        Some((fields.get(1)?.parse::<u32>().ok()?, fields.get(19)?.parse::<u64>().ok()?))
    };
    let has_shim = |pid: &u32| {
        fs::read(format!("/proc/{pid}/maps"))
            .is_ok_and(|maps| String::from_utf8_lossy(&maps).contains("/libcuwake"))
    };
    let ancestors = std::iter::successors(Some(parent_id()), |pid| Some(stat(*pid)?.0));
    let highest = ancestors.take_while(has_shim).last().unwrap_or(std::process::id());
    stat(highest).map_or(0, |(_, started)| started << 22) | u64::from(highest)
}

impl Idle {
    /// `None`, with a warning, if there is no command to wake the process.
    pub fn new(limit: Duration, status: &'static Page) -> Option<Self> {
        let on_path =
            || env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join("cuwake")).find(|it| it.is_file());
        let program =
            env::var_os(PROGRAM_VARIABLE).map(PathBuf::from).filter(|it| it.is_file()).or_else(on_path);
        let Some(program) = program.and_then(|program| std::path::absolute(program).ok()) else {
            log!(Warn, "CUWAKE_IDLE has no effect, since cuwake is not on PATH; add it, or use `cuwake run`");
            return None;
        };
        let group = env::var(GROUP_VARIABLE)
            .ok()
            .and_then(|group| group.parse().ok())
            .unwrap_or_else(group_by_ancestors);
        let environment = env::vars_os().filter(|(name, _)| name != "LD_PRELOAD").collect();
        sleep::enable();
        Some(Self { limit, group, program, environment, status, waiting: Mutex::default() })
    }

    pub fn idleness(&self) -> Idleness {
        Idleness {
            group: self.group,
            idle_ms: sleep::time_idle().as_millis() as u64,
            waiting_since: self.waiting.lock().1,
        }
    }

    /// In a process group of its own, so that an interrupt of the program's does not reach it.
    fn run(&self, arguments: &[&str], is_quiet: bool) -> io::Result<ExitStatus> {
        let mut command = Command::new(&self.program);
        command
            .args(["idle", &self.group.to_string()])
            .args(arguments)
            .env_clear()
            .envs(self.environment.iter().cloned());
        let errors = if is_quiet { Stdio::null() } else { Stdio::inherit() };
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors).process_group(0).status()
    }

    fn while_waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        let count = |change: i32| {
            let (threads, since) = &mut *self.waiting.lock();
            *since = if *threads == 0 { journal::now() } else { *since };
            *threads = threads.saturating_add_signed(change);
            *since = if *threads == 0 { 0 } else { *since };
        };
        count(1);
        let result = work();
        count(-1);
        result
    }

    /// The idle thread.
    pub fn serve(&self) {
        gate::exempt_this_thread();
        let (mut next_try, mut was_refused) = (Instant::now(), false);
        loop {
            let seen = sleep::CHANGED.count();
            let left = self
                .limit
                .saturating_sub(sleep::time_idle())
                .max(next_try.saturating_duration_since(Instant::now()));
            if sleep::is_asleep() && (sleep::is_wanted() || a_call_is_stuck()) {
                self.while_waiting(|| self.wake());
            } else if sleep::is_asleep() {
                sleep::CHANGED.wait(seen);
            } else if !left.is_zero() {
                sleep::CHANGED.wait_for(seen, left);
            } else {
                // A process that may not leave says why only once.
                let left = self
                    .may_leave()
                    .then(|| self.run(&["leave", &self.limit.as_millis().to_string()], was_refused));
                was_refused = left.map_or(was_refused, |left| !left.is_ok_and(|status| status.success()));
                next_try =
                    Instant::now() + (if was_refused { self.limit } else { self.limit / 8 }).max(FIRST_RETRY);
            }
        }
    }

    fn may_leave(&self) -> bool {
        self.status.state() == State::Running
            && self.status.get(Field::KeepsContext) == 0
            && self.status.gpu_count() > 0
            && self.waiting.lock().0 == 0
    }

    fn wake(&self) {
        let mut retry = FIRST_RETRY;
        while sleep::is_asleep() && (sleep::is_wanted() || sleep::has_passing_calls()) {
            // A program that reaps all its children may take the exit status.
            if let Err(error) = self.run(&["wake"], false)
                && error.raw_os_error() != Some(libc::ECHILD)
            {
                log!(Error, "cannot run {}: {error}; use `cuwake restore`", self.program.display());
            }
            // The command's lease ends a moment after the command does.
            let deadline = Instant::now() + retry;
            loop {
                let (seen, left) =
                    (sleep::CHANGED.count(), deadline.saturating_duration_since(Instant::now()));
                if !sleep::is_asleep() || left.is_zero() {
                    break;
                }
                sleep::CHANGED.wait_for(seen, left);
            }
            retry = LONGEST_RETRY.min(2 * retry);
        }
    }

    /// For an allocation that lacks room on `device`: waits outside the gate while other idle programs can make some.
    pub fn allocate_patiently<T>(
        &self,
        device: c_int,
        bytes: usize,
        allocate: impl Fn() -> Outcome<T>,
    ) -> Outcome<T> {
        let gpu =
            self.status.visible_gpus().get(device as usize).ok_or(CudaError::OUT_OF_MEMORY)?.to_string();
        self.while_waiting(|| {
            for _ in 0..MOST_TRIES {
                let asked = gate::outside(|| {
                    sys::catch_panic(|| self.run(&["room", &gpu, &bytes.to_string()], false))
                });
                let is_hopeless = asked.is_none_or(|asked| {
                    asked.is_ok_and(|status| status.code().is_some_and(|code| code != 0))
                });
                match allocate() {
                    Err(CudaError::OUT_OF_MEMORY) if !is_hopeless => {}
                    outcome => return outcome,
                }
            }
            Err(CudaError::OUT_OF_MEMORY)
        })
    }

    /// Holds the program's calls from now on, if it has been `idle_for` that long and its GPUs have no work. The process
    /// must be running, and the caller must hold the lease.
    pub fn fall_asleep(&self, pause: &'static Pause, idle_for: Duration) -> bool {
        let is_idle = || sleep::time_idle() >= idle_for && pause.take(Admit::Nothing, DRAINING, true);
        // A call that passed the gate by would wait in the driver, and wake nothing.
        let is_asleep = sleep::is_asleep() || (routes::are_all_closed() && gate::try_to_fall_asleep(is_idle));
        is_asleep.then(|| self.status.note(Note::WakesByItself)).is_some()
    }

    /// For the end of a lease that leaves the process running, and for a checkpoint that a person has asked for.
    pub fn end_sleep(&self) {
        self.status.withdraw(Note::WakesByItself);
        gate::end_sleep();
    }

    /// Undoes `end_sleep`, within the same lease.
    pub fn resume_sleep(&self) {
        self.status.note(Note::WakesByItself);
        gate::resume_sleep();
    }
}

fn a_call_is_stuck() -> bool {
    (0..STUCK_MS).all(|_| {
        let is_passing = sleep::has_passing_calls() && !sleep::is_wanted();
        is_passing.then(|| std::thread::sleep(Duration::from_millis(1))).is_some()
    }) || sleep::is_wanted()
}
