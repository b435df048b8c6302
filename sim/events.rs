//! Events. One that is shared between processes has two counts in a memfd: of its records, and of those finished.

use std::ffi::c_uint;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::context_stack::{current_device, live_device_of};
use super::faults;
use super::kernel_module::{map_shared, memfd};
use super::outcome::{Out, Outcome, put};
use super::process::{Kind, Process};
use super::streams::{self, Position, Stream, leaked, locked};
use super::work::{POLL, Task, Word};
use crate::abi::cuda::{CudaError, IpcHandle};

const INTERPROCESS: c_uint = 4;

struct Shared {
    counts: &'static [AtomicU64; 2],
    file: File,
    /// A restore ends the sharing.
    restores: u64,
    /// For an import, the object that makes a restore fail.
    import: Option<usize>,
}

#[derive(Default)]
pub struct State {
    flags: c_uint,
    behind: Vec<Position>,
    shared: Option<Shared>,
}

type Event = Mutex<State>;

impl Shared {
    fn map(file: File, import: Option<usize>) -> Outcome<Self> {
        file.set_len(4096).map_err(|_| CudaError::INVALID_VALUE)?;
        let address = map_shared(0, 4096, libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd())?;
        // SAFETY: the page is never unmapped, and every process uses it through atomics.
        let counts = unsafe { &*(address as *const [AtomicU64; 2]) };
        Ok(Self { counts, file, restores: Process::get().restores, import })
    }
}

fn counts_of(event: &Event) -> Option<&'static [AtomicU64; 2]> {
    let restores = Process::get().restores;
    locked(event).shared.as_ref().filter(|shared| shared.restores == restores).map(|shared| shared.counts)
}

fn record(event: &Event, stream: &'static Stream) -> Outcome {
    if let Some([recorded, finished]) = counts_of(event) {
        streams::submit(
            Some(stream),
            Task::Write(Word::OnHost(finished), recorded.fetch_add(1, SeqCst) + 1),
        )?;
    }
    locked(event).behind = vec![streams::end_of(stream)];
    Ok(())
}

fn is_recorded_elsewhere(event: &Event) -> bool {
    counts_of(event).is_some_and(|[recorded, finished]| finished.load(SeqCst) < recorded.load(SeqCst))
}

fn synchronize(event: &Event) -> Outcome {
    let behind = locked(event).behind.clone();
    behind.into_iter().try_for_each(streams::wait_for)?;
    while is_recorded_elsewhere(event) {
        std::thread::sleep(POLL);
    }
    Ok(())
}

gated_calls! {
    cuEventCreate(out: Out<Option<&'static Event>>, flags: c_uint) { leaked(out, State { flags, ..State::default() }.into()).map(drop) }
    cuEventRecord(event: &Event, stream: &'static Stream) { record(event, stream) }
    cuCtxRecordEvent(context: usize, event: &Event) {
        streams::invalidate_captures()?;
        locked(event).behind = streams::ends_on(live_device_of(context)?);
        Ok(())
    }
    cuEventSynchronize(event: &Event) { synchronize(event) }
    cuEventQuery(event: &Event) {
        let behind = locked(event).behind.clone();
        behind.into_iter().try_for_each(streams::query)?;
        if is_recorded_elsewhere(event) { Err(CudaError::NOT_READY) } else { Ok(()) }
    }
    cuStreamWaitEvent(stream: Option<&Stream>, event: &Event, _flags: c_uint) {
        match counts_of(event) {
            Some([recorded, finished]) => streams::submit(stream, Task::Wait(Word::OnHost(finished), recorded.load(SeqCst))),
            None => synchronize(event),
        }
    }
    cuEventDestroy_v2(event: &Event) {
        let import = std::mem::take(&mut *locked(event)).shared.and_then(|shared| shared.import);
        import.map_or(Ok(()), |import| Process::get().destroy(import))
    }

    cuIpcGetEventHandle(out: Out<IpcHandle>, event: &Event) {
        faults::call("export")?;
        if locked(event).flags & INTERPROCESS == 0 {
            return Err(CudaError::INVALID_VALUE);
        } else if counts_of(event).is_none() {
            locked(event).shared = Some(Shared::map(memfd(c"simulated-event")?, None)?);
        }
        let descriptor = locked(event).shared.as_ref().map_or(0, |shared| shared.file.as_raw_fd());
        put(out, IpcHandle::from_words([std::process::id().into(), descriptor as u64, 0, 0, 0, 0, 0, 0]))
    }
    cuIpcOpenEventHandle(out: Out<Option<&'static Event>>, handle: IpcHandle) {
        let (device, [pid, descriptor, ..]) = (faults::call("import").and_then(|()| current_device())?, handle.words());
        let file = File::options().read(true).write(true).open(format!("/proc/{pid}/fd/{descriptor}"));
        let (file, import) = (file.map_err(|_| CudaError::INVALID_VALUE)?, Process::get().create(Kind::IpcImport, 4096, device)?);
        leaked(out, State { shared: Some(Shared::map(file, Some(import))?), ..State::default() }.into()).map(drop)
    }
}
