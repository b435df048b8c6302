//! Legacy IPC handles, for memory and for events.

use super::outcomes::answer;
use super::pointers;
use crate::abi::cuda::{Code, CudaError, IpcHandle, code_of};
use crate::abi::page::Note;
use crate::shim::direct::Direct;
use crate::shim::direct::driver::{Handle, Outcome, Owner};
use crate::shim::direct::heap::Allocation;
use crate::shim::direct::sharing::IpcTicket;
use crate::shim::sys::log::note;

pub fn export(out: *mut IpcHandle, address: u64) -> Option<Code> {
    let (direct, facts) = (Direct::get()?, pointers::find(address)?);
    let code = answer(out, || direct.heap.lock().export_pointer(facts).map(IpcTicket::to_handle));
    if code != 0 && !out.is_null() && facts.imported.is_none() {
        note(direct.status, Note::IpcRefused);
    }
    Some(code)
}

/// The context to open a handle in. As with the driver, a process cannot open its own.
fn opener(direct: &Direct, handle: IpcTicket) -> Outcome<Owner> {
    let is_own = handle.ticket.exporter == direct.tables.sharing.id;
    if is_own { Err(CudaError::INVALID_CONTEXT) } else { direct.heap.lock().serve_current_context() }
}

pub fn open(out: *mut u64, handle: &IpcHandle) -> Option<Code> {
    let (direct, handle) = (Direct::get()?, IpcTicket::read(handle)?);
    Some(answer(out, || {
        let owner = opener(direct, handle)?;
        if let Some(address) = direct.heap.lock().open_again(owner, handle) {
            return Ok(address);
        }
        let imported = Allocation::import(direct.driver, direct.tables.sharing.claim_memory(handle.ticket)?)?;
        direct.heap.lock().open(owner, handle, imported)
    }))
}

pub fn close(address: u64) -> Option<Code> {
    let direct = pointers::find(address).and(Direct::get())?;
    let closed = direct.heap.lock().close(address);
    Some(code_of(closed.and_then(|freed| freed.map_or(Ok(()), |freed| direct.release(Some(freed))))))
}

/// The driver has written its own handle, if `code` is 0.
pub fn export_event(code: Code, out: *mut IpcHandle, event: Handle) -> Code {
    let Some(direct) = Direct::get().filter(|_| code == 0) else { return code };
    let Ok(owner) = direct.heap.lock().serve_current_context() else { return code };
    // SAFETY: as above.
    let handle = unsafe { out.read() };
    answer(out, || direct.tables.events.export(&direct.tables.sharing, owner, event, handle))
}

pub fn open_event(out: *mut Handle, handle: &IpcHandle) -> Option<Code> {
    let (direct, handle) = (Direct::get()?, IpcTicket::read(handle)?);
    Some(answer(out, || {
        let owner = opener(direct, handle)?;
        direct.tables.events.import(direct.driver, owner, direct.tables.sharing.claim_event(handle.ticket)?)
    }))
}

pub fn destroy_event(event: Handle, call: impl FnOnce() -> Code) -> Code {
    Direct::get().inspect(|direct| direct.tables.events.forget(direct.driver, &direct.tables.sharing, event));
    call()
}

pub fn real_event(event: Handle) -> Handle {
    Direct::get().map_or(event, |direct| direct.tables.events.real(event))
}

/// A graph would keep an imported event that a checkpoint destroys.
pub fn in_graph(event: Handle, call: impl FnOnce() -> Code) -> Code {
    if real_event(event) == event { call() } else { CudaError::NOT_SUPPORTED.code() }
}

/// A record or a wait with this flag becomes a node of the graph that is being captured.
pub fn with_flags(event: Handle, flags: u32, call: impl FnOnce(Handle) -> Code) -> Code {
    const EXTERNAL: u32 = 1;
    if flags & EXTERNAL != 0 { in_graph(event, || call(event)) } else { call(real_event(event)) }
}
