//! Moves all the processes of a target together. After a failure, each goes back to where it was.

mod handle;
mod turn;

use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;

pub use self::handle::{Handle, StepError};
use super::args::Limits;
use super::target::{PROMPTLY, Target};
use crate::common::cuda::{CudaError, State, Step};

/// A rank that is locked can keep another waiting in a collective, so several tries share the lock's timeout.
const LOCK_ROUNDS: u32 = 3;

pub struct Transaction<'a> {
    target: &'a Target,
    pub handles: Vec<Handle<'a>>,
    limits: Limits,
    /// What went wrong, a line each.
    troubles: Vec<String>,
}

impl<'a> Transaction<'a> {
    /// Waits for other commands on the same processes, then reads their states.
    pub fn begin(target: &'a Target, limits: Limits) -> anyhow::Result<Self> {
        let deadline = Instant::now() + limits.timeout;
        // A member hears nothing while the others copy, there and perhaps back.
        let lease = (limits.timeout + limits.lock_timeout + PROMPTLY) * (2 * target.members.len() as u32 + 1);
        let handles = target.members.iter().map(|member| Handle::inside(member, deadline, lease));
        let handles = handles.collect::<anyhow::Result<Vec<_>>>()?;
        if let Some(handle) = handles.iter().find(|handle| handle.initial as u32 > State::Checkpointed as u32)
        {
            return Err(match handle.initial {
                State::Failed => {
                    anyhow!("{} is lost: the driver failed on it earlier; restart it", handle.member)
                }
                _ => turn::taken(handle.member),
            });
        }
        Ok(Self { target, handles, limits, troubles: Vec::new() })
    }

    pub fn checkpoint(&mut self) -> anyhow::Result<()> {
        let done = self.lock_all() && self.each(&Step::Checkpoint, |_| true).is_empty();
        if done { Ok(()) } else { Err(self.roll_back("checkpoint")) }
    }

    pub fn restore(&mut self) -> anyhow::Result<()> {
        let restore = Step::Restore { device_map: Vec::new() };
        let done = self.each(&restore, |_| true).is_empty() && self.each(&Step::Unlock, |_| true).is_empty();
        if done { Ok(()) } else { Err(self.roll_back("restore")) }
    }

    fn lock_all(&mut self) -> bool {
        let rounds = if self.handles.iter().filter(|handle| has_context(handle)).count() > 1 {
            LOCK_ROUNDS
        } else {
            1
        };
        let lock = lock_step(self.limits.lock_timeout / rounds);
        for round in 1..=rounds {
            let errors = self.each(&lock, |_| true);
            if errors.is_empty() {
                return true;
            }
            if round == rounds || errors.iter().any(|error| *error != StepError::Driver(CudaError::NOT_READY))
            {
                break;
            }
            self.troubles.clear();
            if !self.each(&Step::Unlock, |handle| handle.initial == State::Running).is_empty() {
                break;
            }
            thread::sleep(Duration::from_millis(20));
        }
        false
    }

    /// Takes `step` in parallel on every member that is ready for it and `wanted`. Returns the errors.
    fn each(&mut self, step: &Step, wanted: impl Fn(&Handle) -> bool) -> Vec<StepError> {
        let limit = match step {
            Step::Lock { timeout_ms } => Duration::from_millis((*timeout_ms).into()) + PROMPTLY,
            _ => self.limits.timeout,
        };
        let chosen: Vec<_> = self
            .handles
            .iter_mut()
            .filter(|handle| handle.is(step.starts_from()) && wanted(handle))
            .collect();
        let cpu_sharers = chosen.iter().filter(|handle| has_context(handle)).count().max(1);
        let failures: Vec<_> = thread::scope(|scope| {
            let start = |handle: &'_ mut Handle<'a>| (handle.member, handle.take(step, cpu_sharers, limit));
            let threads: Vec<_> =
                chosen.into_iter().map(|handle| scope.spawn(move || start(handle))).collect();
            let results = threads.into_iter().map(|thread| thread.join().expect("a step does not panic"));
            results.filter_map(|(member, result)| Some((member, result.err()?))).collect()
        });
        for (member, error) in &failures {
            self.troubles.push(format!(
                "{} failed on {member}: {error}{}",
                step.word(),
                advice(step, *error)
            ));
        }
        failures.into_iter().map(|(_, error)| error).collect()
    }

    /// Returns the error that reports the failure, with a line for each process.
    fn roll_back(&mut self, action: &str) -> anyhow::Error {
        let was = |state| move |handle: &Handle| handle.initial == state;
        self.each(&Step::Restore { device_map: Vec::new() }, |handle| handle.initial != State::Checkpointed);
        self.each(&lock_step(self.limits.lock_timeout), |handle| handle.initial != State::Running);
        self.each(&Step::Checkpoint, was(State::Checkpointed));
        self.each(&Step::Unlock, was(State::Running));

        let mut report = format!("cannot {action} {}: {}", self.target.label, self.troubles.join("\n  and "));
        for handle in &self.handles {
            let _ = match handle.standing {
                Ok(state) if state == handle.initial => {
                    write!(report, "\n  {}: {state}, as before", handle.member)
                }
                Ok(state) => write!(report, "\n  {}: {state}, but was {}", handle.member, handle.initial),
                Err(error) => write!(report, "\n  {}: {error}", handle.member),
            };
        }
        anyhow!(report)
    }
}

fn lock_step(timeout: Duration) -> Step {
    Step::Lock { timeout_ms: u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX).max(1) }
}

/// A process that has only called `cuInit` copies nothing and waits for no one.
fn has_context(handle: &Handle) -> bool {
    handle.member.page().is_none_or(|page| !page.gpus().is_empty())
}

fn advice(step: &Step, error: StepError) -> &'static str {
    match (step, error) {
        (Step::Lock { .. }, StepError::Driver(CudaError::NOT_READY)) => {
            ", since its GPU work outlasted the timeout; let it go idle, or raise --lock-timeout"
        }
        (Step::Checkpoint, StepError::Driver(CudaError::OUT_OF_MEMORY)) => {
            ", since the host has too little memory for the image"
        }
        _ => "",
    }
}
