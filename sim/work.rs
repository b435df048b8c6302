//! What a GPU does: kernels, copies, and words that one stream writes and another waits for.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};

use super::config::CONFIG;
use super::kernels::Launch;
use super::outcome::Outcome;
use super::process::{Use, device_bytes};
use crate::abi::cuda::check;

static STICKY_ERROR: AtomicI32 = AtomicI32::new(0);
static RUNNING: RwLock<()> = RwLock::new(());
pub const POLL: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
pub enum Word {
    OnDevice(usize),
    OnHost(&'static AtomicU64),
}

#[derive(Clone, Copy)]
pub enum Task {
    Run(Launch),
    Upload {
        to: usize,
        from: usize,
        length: usize,
    },
    Download {
        to: usize,
        from: usize,
        length: usize,
    },
    /// Each end is reached through its own device.
    Copy {
        to: usize,
        receiver: usize,
        from: usize,
        sender: usize,
        length: usize,
    },
    Set {
        to: usize,
        value: u8,
        length: usize,
    },
    Write(Word, u64),
    /// Until the word is at least that.
    Wait(Word, u64),
}

#[derive(Clone, Copy)]
pub struct Work {
    pub task: Task,
    pub device: usize,
}

pub fn sticky_error() -> Outcome {
    check(STICKY_ERROR.load(SeqCst))
}

/// No work runs while this lives.
pub fn none_runs() -> RwLockWriteGuard<'static, ()> {
    RUNNING.write().unwrap_or_else(PoisonError::into_inner)
}

/// Flips a bit, as faulty memory would.
fn damage_if_asked(bytes: &mut [u8]) {
    if bytes.len() >= 1 << 20 && super::faults::call("flip-bit").is_err() {
        bytes[bytes.len() / 2] ^= 4;
    }
}

impl Work {
    fn word(&self, word: Word) -> Outcome<&AtomicU64> {
        match word {
            Word::OnHost(word) => Ok(word),
            // SAFETY: the caller of a stream's memory operation gives an aligned word, which is shared as an atomic.
            Word::OnDevice(address) => unsafe {
                device_bytes(address, 8, self.device, Use::Write)
                    .map(|it| AtomicU64::from_ptr(it.as_mut_ptr().cast()))
            },
        }
    }

    /// False while it would keep the GPU busy.
    pub fn can_finish(&self) -> bool {
        match self.task {
            Task::Run(launch) => !launch.ends_after(Instant::now()),
            Task::Wait(word, least) => {
                sticky_error().is_err() || self.word(word).map_or(true, |word| word.load(SeqCst) >= least)
            }
            _ => true,
        }
    }

    /// Call it once it `can_finish`.
    pub fn finish(&self) -> Outcome {
        let device = self.device;
        if let (Task::Upload { length, .. } | Task::Download { length, .. }, Some(rate)) =
            (self.task, CONFIG.link_rate)
        {
            std::thread::sleep(Duration::from_secs_f64(length as f64 / rate as f64));
        }
        let _running = RUNNING.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller lends its host memory until the work is done, and orders its own uses of the device's.
        let outcome = sticky_error().and_then(|()| unsafe {
            match self.task {
                Task::Run(launch) => launch.run(),
                Task::Upload { to, from, length } => device_bytes(to, length, device, Use::Write).map(|to| {
                    to.as_mut_ptr().copy_from(from as _, length);
                    damage_if_asked(to);
                }),
                Task::Download { to, from, length } => {
                    device_bytes(from, length, device, Use::Read).map(|from| {
                        damage_if_asked(from);
                        from.as_ptr().copy_to(to as _, length)
                    })
                }
                Task::Copy { to, receiver, from, sender, length } => {
                    let from = device_bytes(from, length, sender, Use::Read)?.as_ptr();
                    device_bytes(to, length, receiver, Use::Write)
                        .map(|to| to.as_mut_ptr().copy_from(from, length))
                }
                Task::Set { to, value, length } => device_bytes(to, length, device, Use::Write).map(|to| {
                    to.fill(value);
                    damage_if_asked(to);
                }),
                Task::Write(word, value) => self.word(word).map(|word| word.store(value, SeqCst)),
                Task::Wait(word, _) => self.word(word).map(drop),
            }
        });
        outcome.inspect_err(|error| STICKY_ERROR.store(error.code(), SeqCst))
    }
}
