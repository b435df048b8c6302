//! Streams, events and graphs.
//!
//! Work on a stream runs as late as it may: only when something waits for it. So a caller that forgets to wait
//! sees old bytes, and one that unmaps too soon gets the sticky error. Work on the null stream runs at once.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::context_stack::current_device;
use super::faults;
use super::kernels::{Kernel, Launch};
use super::outcome::{Out, Outcome, put};
use super::process::device_bytes;
use crate::abi::cuda::{CudaError, check};

static STREAMS: Mutex<Vec<&'static Stream>> = Mutex::new(Vec::new());
static STICKY_ERROR: AtomicI32 = AtomicI32::new(0);

#[derive(Clone, Copy)]
pub enum Task {
    Run(Launch),
    Upload { to: usize, from: usize, length: usize },
    Download { to: usize, from: usize, length: usize },
    Set { to: usize, value: u8, length: usize },
}

/// A task, and the device that does it.
type Work = (Task, usize);

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Work>,
    done: usize,
    /// `Some(None)` for a capture that was invalidated.
    capture: Option<Option<Vec<Work>>>,
}

pub type Stream = Mutex<Queue>;
/// A stream, and how much of its work comes first.
type Event = Mutex<Option<(&'static Stream, usize)>>;
type Graph = Vec<Work>;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run((task, device): Work) -> Outcome {
    // SAFETY: the caller lends its host memory until the work is done, and orders its own uses of the device's.
    let outcome = check(STICKY_ERROR.load(SeqCst)).and_then(|()| unsafe {
        match task {
            Task::Run(launch) => launch.run(),
            Task::Upload { to, from, length } => {
                device_bytes(to, length, device).map(|to| to.as_mut_ptr().copy_from(from as _, length))
            }
            Task::Download { to, from, length } => {
                device_bytes(from, length, device).map(|from| from.as_ptr().copy_to(to as _, length))
            }
            Task::Set { to, value, length } => device_bytes(to, length, device).map(|to| to.fill(value)),
        }
    });
    outcome.inspect_err(|error| STICKY_ERROR.store(error.code(), SeqCst))
}

fn submit(stream: Option<&Stream>, task: Task) -> Outcome {
    let work = (task, current_device()?);
    let Some(mut queue) = stream.map(locked) else { return run(work) };
    match &mut queue.capture {
        Some(captured) => captured.as_mut().ok_or(CudaError::STREAM_CAPTURE_INVALIDATED)?.push(work),
        None => queue.waiting.push_back(work),
    }
    Ok(())
}

/// Runs the stream's first `count` tasks, unless one would outlast the deadline. This allocates nothing.
fn finish(stream: &Stream, count: usize, deadline: Option<Instant>) -> Outcome {
    let mut queue = locked(stream);
    while let Some(work) = queue.waiting.front().copied().filter(|_| queue.done < count) {
        if let (Task::Run(launch), Some(deadline)) = (work.0, deadline)
            && launch.ends_after(deadline)
        {
            std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
            return Err(CudaError::NOT_READY);
        }
        queue.waiting.pop_front();
        queue.done += 1;
        let _ = run(work);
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
    drain(None).and_then(|()| check(STICKY_ERROR.load(SeqCst)))
}

fn wait_for(stream: &Stream, count: usize) -> Outcome {
    faults::call("wait")
        .and_then(|()| finish(stream, count, None))
        .and_then(|()| check(STICKY_ERROR.load(SeqCst)))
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

fn leaked<T>(out: Out<Option<&'static T>>, value: T) -> Outcome<&'static T> {
    let value = &*Box::leak(Box::new(value));
    put(out, Some(value)).map(|()| value)
}

gated_calls! {
    cuStreamCreate(out: Out<Option<&'static Stream>>, _flags: c_uint) {
        faults::call("stream").and_then(|()| leaked(out, Stream::default())).map(|stream| locked(&STREAMS).push(stream))
    }
    cuStreamSynchronize(stream: &Stream) { wait_for(stream, usize::MAX) }
    cuStreamDestroy_v2(stream: &Stream) {
        locked(stream).capture = None;
        Ok(())
    }
    cuEventCreate(out: Out<Option<&'static Event>>, _flags: c_uint) { leaked(out, Event::default()).map(drop) }
    cuEventRecord(event: &Event, stream: &'static Stream) {
        let queue = locked(stream);
        *locked(event) = Some((stream, queue.done + queue.waiting.len()));
        Ok(())
    }
    cuEventSynchronize(event: &Event) {
        let recorded = *locked(event);
        recorded.map_or(Ok(()), |(stream, count)| wait_for(stream, count))
    }
    cuEventDestroy_v2(event: &Event) {
        *locked(event) = None;
        Ok(())
    }

    cuMemcpyHtoD_v2(to: usize, from: usize, length: usize) { submit(None, Task::Upload { to, from, length }) }
    cuMemcpyDtoH_v2(to: usize, from: usize, length: usize) { submit(None, Task::Download { to, from, length }) }
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, length: usize, stream: Option<&Stream>) {
        faults::call("upload").and_then(|()| submit(stream, Task::Upload { to, from, length }))
    }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, length: usize, stream: Option<&Stream>) {
        faults::call("download").and_then(|()| submit(stream, Task::Download { to, from, length }))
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
    cuGraphLaunch(graph: &Graph, stream: Option<&Stream>) { graph.iter().try_for_each(|(task, _)| submit(stream, *task)) }
}
