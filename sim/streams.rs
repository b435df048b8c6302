//! Streams and graphs.
//!
//! Work on a stream runs as late as it may: only when something waits for it. So a caller that forgets to wait
//! sees old bytes, and one that unmaps too soon gets the sticky error. Work on the null stream runs at once.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::context_stack::{current_device, live_device_of};
use super::faults;
use super::kernels::{Kernel, Launch};
use super::outcome::{Out, Outcome, put};
use super::process::{Kind, Process};
use super::work::{POLL, Task, Word, Work, sticky_error};
use crate::abi::cuda::CudaError;

static STREAMS: Mutex<Vec<&'static Stream>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Work>,
    done: usize,
    /// `Some(None)` for a capture that was invalidated.
    capture: Option<Option<Vec<Work>>>,
}

pub type Stream = Mutex<Queue>;
/// A stream, and how much of its work comes first.
pub type Position = (&'static Stream, usize);
type Graph = Vec<Work>;

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn submit(stream: Option<&Stream>, task: Task) -> Outcome {
    let work = Work { task, device: current_device()? };
    let Some(mut queue) = stream.map(locked) else {
        while !work.can_finish() {
            std::thread::sleep(POLL);
        }
        return work.finish();
    };
    match &mut queue.capture {
        Some(captured) => captured.as_mut().ok_or(CudaError::STREAM_CAPTURE_INVALIDATED)?.push(work),
        None => queue.waiting.push_back(work),
    }
    Ok(())
}

/// Runs as many of the stream's first `count` tasks as can finish now. Returns the one that keeps the GPU busy.
fn advance(stream: &Stream, count: usize) -> Option<Work> {
    let mut queue = locked(stream);
    while let Some(work) = queue.waiting.front().copied().filter(|_| queue.done < count) {
        if !work.can_finish() {
            return Some(work);
        }
        queue.waiting.pop_front();
        queue.done += 1;
        let _ = work.finish();
    }
    None
}

/// Runs the stream's first `count` tasks, unless they outlast the deadline. This allocates nothing.
fn finish(stream: &Stream, count: usize, deadline: Option<Instant>) -> Outcome {
    while let Some(work) = advance(stream, count) {
        // It may be waiting for another stream of this process.
        if matches!(work.task, Task::Wait(..)) {
            each_stream().for_each(|other| _ = advance(other, usize::MAX));
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return advance(stream, count).map_or(Ok(()), |_| Err(CudaError::NOT_READY));
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn each_stream() -> impl Iterator<Item = &'static Stream> {
    (0..).map_while(|index| locked(&STREAMS).get(index).copied())
}

pub fn drain(deadline: Option<Instant>) -> Outcome {
    each_stream().try_for_each(|stream| finish(stream, usize::MAX, deadline))
}

pub fn finish_all() -> Outcome {
    drain(None).and_then(|()| sticky_error())
}

pub fn end_of(stream: &'static Stream) -> Position {
    let queue = locked(stream);
    (stream, queue.done + queue.waiting.len())
}

/// The end of each stream that has work for this device.
pub fn ends_on(device: usize) -> Vec<Position> {
    each_stream()
        .filter(|stream| locked(stream).waiting.iter().any(|work| work.device == device))
        .map(end_of)
        .collect()
}

pub fn query((stream, count): Position) -> Outcome {
    finish(stream, count, Some(Instant::now())).and_then(|()| sticky_error())
}

pub fn wait_for((stream, count): Position) -> Outcome {
    faults::call("wait").and_then(|()| finish(stream, count, None)).and_then(|()| sticky_error())
}

/// Drops every open capture, as the end of its context does.
pub fn drop_captures() {
    each_stream().for_each(|stream| locked(stream).capture = None);
}

/// Invalidates every open capture, as waiting for the whole context does.
pub fn invalidate_captures() -> Outcome {
    let invalidated =
        each_stream().filter_map(|stream| locked(stream).capture.as_mut().map(Option::take)).count();
    if invalidated > 0 { Err(CudaError::STREAM_CAPTURE_UNSUPPORTED) } else { Ok(()) }
}

pub fn launch(stream: Option<&Stream>, kernel: &'static Kernel, arguments: &[u64]) -> Outcome {
    submit(stream, Task::Run(Launch::new(kernel, arguments, current_device()?)))
}

pub fn leaked<T>(out: Out<Option<&'static T>>, value: T) -> Outcome<&'static T> {
    let value = &*Box::leak(Box::new(value));
    put(out, Some(value)).map(|()| value)
}

gated_calls! {
    cuStreamCreate(out: Out<Option<&'static Stream>>, _flags: c_uint) {
        faults::call("stream").and_then(|()| leaked(out, Stream::default())).map(|stream| locked(&STREAMS).push(stream))
    }
    cuStreamSynchronize(stream: &'static Stream) { wait_for((stream, usize::MAX)) }
    cuStreamQuery(stream: &'static Stream) { query((stream, usize::MAX)) }
    cuStreamDestroy_v2(stream: &Stream) {
        locked(stream).capture = None;
        Ok(())
    }
    cuStreamWriteValue64_v2(stream: Option<&Stream>, address: usize, value: u64, _flags: c_uint) {
        submit(stream, Task::Write(Word::OnDevice(address), value))
    }
    cuStreamWaitValue64_v2(stream: Option<&Stream>, address: usize, least: u64, _flags: c_uint) {
        submit(stream, Task::Wait(Word::OnDevice(address), least))
    }

    cuMemcpyHtoD_v2(to: usize, from: usize, length: usize) { submit(None, Task::Upload { to, from, length }) }
    cuMemcpyDtoH_v2(to: usize, from: usize, length: usize) { submit(None, Task::Download { to, from, length }) }
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, length: usize, stream: Option<&Stream>) {
        faults::call("upload")?;
        let registered = Process::get().holding(from, 1).filter(|it| it.kind == Kind::Registered).copied();
        if registered.is_some_and(|it| from + length > it.address + it.length) {
            return Err(CudaError::INVALID_VALUE);
        }
        submit(stream, Task::Upload { to, from, length })
    }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, length: usize, stream: Option<&Stream>) {
        faults::call("download").and_then(|()| submit(stream, Task::Download { to, from, length }))
    }
    cuMemcpyAsync(to: usize, from: usize, length: usize, stream: Option<&Stream>) {
        // The driver finds its own allocations on any GPU, but not the VMM API's.
        let device = current_device()?;
        let holder = |address| Process::get().holding(address, 1).filter(|it| it.kind == Kind::Device).map_or(device, |it| it.device);
        submit(stream, Task::Copy { to, receiver: holder(to), from, sender: holder(from), length })
    }
    cuMemcpyPeerAsync(to: usize, receiver: usize, from: usize, sender: usize, length: usize, stream: Option<&Stream>) {
        submit(stream, Task::Copy { to, receiver: live_device_of(receiver)?, from, sender: live_device_of(sender)?, length })
    }
    cuMemsetD8Async(to: usize, value: u8, length: usize, stream: Option<&Stream>) {
        faults::call("clear").and_then(|()| submit(stream, Task::Set { to, value, length }))
    }
    cuLaunchKernel(
        kernel: &'static Kernel, _grid_x: c_uint, _grid_y: c_uint, _grid_z: c_uint, _block_x: c_uint, _block_y: c_uint,
        _block_z: c_uint, _shared: c_uint, stream: Option<&Stream>, arguments: *const &u64, _extra: *const c_void
    ) {
        // SAFETY: the caller passes the arguments that the kernel is declared with.
        let arguments = unsafe { std::slice::from_raw_parts(arguments, kernel.arguments) };
        launch(stream, kernel, &arguments.iter().map(|argument| **argument).collect::<Vec<_>>())
    }

    cuThreadExchangeStreamCaptureMode(mode: Out<c_int>) { put(mode, 0) }
    cuStreamBeginCapture_v2(stream: &Stream, _mode: c_int) {
        let mut queue = locked(stream);
        queue.capture.is_none().then(|| queue.capture = Some(Some(Vec::new()))).ok_or(CudaError::ILLEGAL_STATE)
    }
    cuStreamGetCtx(_stream: usize, out: Out<usize>) { put(out, current_device()? + 1) }
    cuStreamIsCapturing(stream: &Stream, status: Out<c_int>) {
        put(status, locked(stream).capture.as_ref().map_or(0, |captured| 1 + c_int::from(captured.is_none())))
    }
    cuStreamEndCapture(stream: &Stream, out: Out<Option<&'static Graph>>) {
        let captured = locked(stream).capture.take().ok_or(CudaError::ILLEGAL_STATE)?;
        leaked(out, captured.ok_or(CudaError::STREAM_CAPTURE_INVALIDATED)?).map(drop)
    }
    cuGraphInstantiateWithFlags(out: Out<Option<&'static Graph>>, graph: &'static Graph, _flags: u64) { put(out, Some(graph)) }
    cuGraphLaunch(graph: &Graph, stream: Option<&Stream>) { graph.iter().try_for_each(|work| submit(stream, work.task)) }
}
