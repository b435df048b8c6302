//! The thread that takes every step of a checkpoint inside the process. Once started, it never allocates.
//!
//! As in the real driver, its name gives the numbers of two pipes, which any process with the right to may
//! open through `/proc`.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;

use super::config::{CONFIG, MOST_GPUS, uuid_of};
use super::faults::{self, Fault};
use super::ledger::Ledger;
use super::outcome::Outcome;
use super::process::{Kind, Process};
use super::transfer::Transfer;
use super::{gate, kernel_module, streams};
use crate::abi::cuda::{CudaError, State, Uuid, code_of};

pub const LOCK: u64 = 0;
pub const CHECKPOINT: u64 = 1;
pub const RESTORE: u64 = 2;
pub const UNLOCK: u64 = 3;
pub const GET_STATE: u64 = 4;

/// Nonce, operation, then a timeout or a count of GPU pairs, then the pairs.
pub type Request = [[u8; 8]; 3 + 4 * MOST_GPUS];
/// Nonce, result, state.
pub type Reply = [[u8; 8]; 3];

pub fn start() -> io::Result<()> {
    // Sets up what the thread would otherwise allocate for later.
    let _ = Ledger::open();
    let ((requests, request_end), (reply_end, replies)) = (io::pipe()?, io::pipe()?);
    let name = format!("cuda{:05x}{:06x}", request_end.as_raw_fd(), reply_end.as_raw_fd());
    std::mem::forget((request_end, reply_end));
    let thread = RestoreThread {
        state: State::Running,
        transfer: Transfer::new(),
        checkpoint_failed: false,
        lost: false,
    };
    let (named, is_named) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(name).spawn(move || {
        let _ = named.send(());
        drop(named);
        thread.serve(requests, replies)
    })?;
    is_named.recv().map_err(io::Error::other)
}

/// The GPU behind each ordinal after a device map, which must name every GPU once on each side.
fn follow(mut gpu_of: [usize; MOST_GPUS], pairs: &[u8]) -> Option<[usize; MOST_GPUS]> {
    let pairs: &[[[u8; 16]; 2]] = pairs.as_chunks().0.as_chunks().0;
    if pairs.is_empty() {
        return Some(gpu_of);
    }
    for gpu in &mut gpu_of[..CONFIG.gpus] {
        let [_, new] = pairs.iter().find(|[old, _]| Uuid(*old) == uuid_of(*gpu))?;
        *gpu = (0..CONFIG.gpus).find(|gpu| uuid_of(*gpu) == Uuid(*new))?;
    }
    let reaches_all = (0..CONFIG.gpus).all(|gpu| gpu_of[..CONFIG.gpus].contains(&gpu));
    (reaches_all && pairs.len() == CONFIG.gpus).then_some(gpu_of)
}

struct RestoreThread {
    state: State,
    transfer: Transfer,
    checkpoint_failed: bool,
    /// A restore failed, and none will ever succeed.
    lost: bool,
}

impl RestoreThread {
    fn serve(mut self, mut requests: PipeReader, mut replies: PipeWriter) -> io::Result<()> {
        loop {
            let mut watched = libc::pollfd { fd: requests.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // The real thread is in `poll` when it is idle, and comes back to it before each step.
            for _ in 0..2 {
                // SAFETY: there is one entry, as we say.
                unsafe { libc::poll(&mut watched, 1, -1) };
            }
            let mut request: Request = [[0; 8]; _];
            requests.read_exact(request.as_flattened_mut())?;
            let [nonce, operation, argument, pairs @ ..] = request;
            let result =
                self.take(u64::from_ne_bytes(operation), u64::from_ne_bytes(argument), pairs.as_flattened());
            let reply: Reply =
                [nonce, (code_of(result) as u64).to_ne_bytes(), (self.state as u64).to_ne_bytes()];
            replies.write_all(reply.as_flattened())?;
        }
    }

    fn take(&mut self, operation: u64, argument: u64, pairs: &[u8]) -> Outcome {
        let (phase, from, to) = match operation {
            LOCK => ("lock", State::Running, State::Locked),
            CHECKPOINT => ("checkpoint", State::Locked, State::Checkpointed),
            RESTORE => ("restore", State::Checkpointed, State::Locked),
            UNLOCK => ("unlock", State::Locked, State::Running),
            _ => return Ok(()),
        };
        if self.lost && operation == RESTORE {
            return Err(CudaError::OPERATING_SYSTEM);
        }
        if self.state != from {
            return Err(CudaError::ILLEGAL_STATE);
        }
        let result = faults::reach(phase).and_then(|()| match operation {
            LOCK => gate::shut(argument as u32, streams::drain).map_err(Fault::Error),
            CHECKPOINT => self.checkpoint(),
            RESTORE => self.restore(&pairs[..32 * argument as usize]),
            _ => {
                gate::open();
                Ok(())
            }
        });
        faults::record("done");
        match result {
            Ok(()) => self.state = to,
            Err(Fault::Error(error)) => return Err(error),
            Err(Fault::Lose(error)) => {
                // A failed restore leaves the state as it was, so only the next attempt shows the loss.
                if operation == RESTORE {
                    self.lost = true
                } else {
                    self.state = State::Failed
                }
                return Err(error);
            }
        }
        Ok(())
    }

    fn checkpoint(&mut self) -> Result<(), Fault> {
        let mut process = Process::get();
        let unsupported =
            [Kind::Managed, Kind::GraphicsImport, Kind::Multicast].map(|kind| process.of_kind(kind).count());
        if unsupported != [0; 3] || CONFIG.mig || CONFIG.mps {
            return Err(Fault::Lose(CudaError::NOT_SUPPORTED));
        }
        if self.checkpoint_failed {
            return Err(Fault::Error(CudaError::UNKNOWN));
        }
        let saved = kernel_module::allocate(|| faults::call("checkpoint-buffers"))
            .map_err(Fault::Error)
            .and_then(|()| self.transfer.save(&process));
        self.checkpoint_failed = matches!(saved, Err(Fault::Error(CudaError::OUT_OF_MEMORY)));
        saved.map(|()| process.leave_gpus())
    }

    fn restore(&mut self, pairs: &[u8]) -> Result<(), Fault> {
        let mut process = Process::get();
        // One that has only started NVML has nothing on a GPU.
        if gate::INITIALISED_IN.load(SeqCst) != std::process::id() {
            return Ok(());
        }
        process.gpu_of = follow(process.gpu_of, pairs).ok_or(Fault::Error(CudaError::INVALID_VALUE))?;
        if process.of_kind(Kind::VmmImport).count() > 0 {
            return Err(Fault::Lose(CudaError::NOT_SUPPORTED));
        }
        if process.of_kind(Kind::HostPhysical).count() > 0 {
            return Err(Fault::Lose(CudaError::UNKNOWN));
        }
        if process.of_kind(Kind::IpcImport).count() > 0 && !(CONFIG.in_job && CONFIG.driver_version >= 610) {
            return Err(Fault::Lose(CudaError::INVALID_VALUE));
        }
        let loaded = process.claim_gpus().map_err(Fault::Lose).and_then(|()| self.transfer.load(&process));
        if !loaded.inspect_err(|_| process.leave_gpus())? {
            // The real driver never answers again. An error lets a test fail without a time-out.
            return Err(Fault::Lose(CudaError::ILLEGAL_ADDRESS));
        }
        process.restores += 1;
        // The real driver makes its channels after it has unmapped the staging buffer.
        let mut devices = (0..CONFIG.gpus).filter(|device| process.contexts[*device].users > 0);
        devices.try_for_each(kernel_module::restore_context).map_err(Fault::Lose)
    }
}
