//! `cuCheckpointProcess*`: sends a request to a process's restore thread, and waits for the answer.

use std::ffi::c_int;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use super::config::MOST_GPUS;
use super::outcome::{Out, Outcome, put};
use super::restore_thread::{CHECKPOINT, GET_STATE, LOCK, RESTORE, Reply, Request, UNLOCK};
use crate::abi::cuda::{Code, CudaError, GpuPair, LockArgs, RestoreArgs, check, code_of};

/// The restore thread's id, and the descriptors of its request and reply pipes.
fn find(pid: c_int) -> Outcome<(c_int, [u32; 2])> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).map_err(|_| CudaError::OPERATING_SYSTEM)?;
    let found = tasks.flatten().find_map(|task| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        let (request, reply) = name.trim().strip_prefix("cuda")?.split_at_checked(5)?;
        let pipes = [u32::from_str_radix(request, 16).ok()?, u32::from_str_radix(reply, 16).ok()?];
        Some((task.file_name().to_str()?.parse().ok()?, pipes))
    });
    found.ok_or(CudaError::NOT_INITIALIZED)
}

/// Returns the process's state afterwards.
fn ask(pid: c_int, operation: u64, argument: u64, pairs: &[GpuPair]) -> Outcome<c_int> {
    let (thread, pipes) = find(pid)?;
    let nonce = RandomState::new().hash_one(std::process::id()).to_ne_bytes();
    let mut request: Request = [[0; 8]; _];
    request[..3].copy_from_slice(&[nonce, operation.to_ne_bytes(), argument.to_ne_bytes()]);
    let uuids = pairs.iter().flat_map(|pair| [pair.old.0, pair.new.0]).flatten();
    request[3..].as_flattened_mut().iter_mut().zip(uuids).for_each(|(byte, value)| *byte = value);

    let exchange = || -> std::io::Result<Reply> {
        let [requests, replies] =
            pipes.map(|pipe| File::options().read(true).write(true).open(format!("/proc/{pid}/fd/{pipe}")));
        let (mut requests, replies) = (requests?, replies?);
        replies.lock()?;
        let reply = requests
            .write_all(request.as_flattened())
            .and_then(|()| read_reply(&replies, nonce, pid, thread));
        replies.unlock().and(reply)
    };
    let [_, code, state] = exchange().map_err(|_| CudaError::OPERATING_SYSTEM)?.map(u64::from_ne_bytes);
    check(code as Code).map(|()| state as c_int)
}

/// Passes over replies that were meant for a caller that has died.
fn read_reply(mut replies: &File, nonce: [u8; 8], pid: c_int, thread: c_int) -> std::io::Result<Reply> {
    let mut reply: Reply = [[0; 8]; _];
    while reply[0] != nonce {
        let mut watched = libc::pollfd { fd: replies.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry, as we say.
        match unsafe { libc::poll(&mut watched, 1, 20) } {
            1 => replies.read_exact(reply.as_flattened_mut())?,
            _ => _ = fs::metadata(format!("/proc/{pid}/task/{thread}"))?,
        }
    }
    Ok(reply)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessLock(pid: c_int, args: Option<&LockArgs>) -> Code {
    code_of(ask(pid, LOCK, args.map_or(0, |args| args.timeout_ms.into()), &[]))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessCheckpoint(pid: c_int, _args: Option<&LockArgs>) -> Code {
    code_of(ask(pid, CHECKPOINT, 0, &[]))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCheckpointProcessRestore(pid: c_int, args: Option<&RestoreArgs>) -> Code {
    let pairs = match args.filter(|args| args.pair_count > 0) {
        Some(args) if args.pair_count as usize > MOST_GPUS => return CudaError::INVALID_VALUE.code(),
        // SAFETY: the caller passes as many pairs as it says.
        Some(args) => unsafe { std::slice::from_raw_parts(args.pairs, args.pair_count as usize) },
        None => &[],
    };
    code_of(ask(pid, RESTORE, pairs.len() as u64, pairs))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessUnlock(pid: c_int, _args: Option<&LockArgs>) -> Code {
    code_of(ask(pid, UNLOCK, 0, &[]))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessGetState(pid: c_int, state: Out<c_int>) -> Code {
    code_of(ask(pid, GET_STATE, 0, &[]).and_then(|found| put(state, found)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessGetRestoreThreadId(pid: c_int, thread: Out<c_int>) -> Code {
    code_of(find(pid).and_then(|(found, _)| put(thread, found)))
}
