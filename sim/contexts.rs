//! Contexts and peer access. A device has one context, whose handle is the device's ordinal plus one.

use std::ffi::{c_int, c_uint};

use super::config::ordinal;
use super::context_stack::{STACK, current, current_device, device_of, live_device_of, push};
use super::outcome::{Out, Outcome, put};
use super::process::{Context, Kind, Process};
use super::streams;
use crate::abi::cuda::CudaError;

fn retain(out: Out<usize>, device: c_int) -> Outcome {
    let (device, mut process) = (ordinal(device)?, Process::get());
    process.contexts[device].users += 1;
    if process.contexts[device].users == 1 {
        super::kernel_module::make_context(device).inspect_err(|_| process.contexts[device].users = 0)?;
    }
    process.claim_gpus().inspect_err(|_| process.contexts[device].users -= 1)?;
    put(out, device + 1)
}

/// Memory from the VMM API belongs to no context, and stays.
fn end(device: usize) -> Outcome {
    streams::drop_captures();
    let _ = streams::finish_all();
    let mut process = Process::get();
    process.contexts[device].leave_gpu();
    process.contexts[device] =
        Context { generation: process.contexts[device].generation + 1, ..Context::NONE };
    process.contexts.iter_mut().for_each(|context| context.peers[device] = false);
    process.objects.retain(|object| object.kind != Kind::Registered || object.device != device);
    let own: Vec<_> = process
        .objects
        .iter()
        .filter(|object| {
            matches!(object.kind, Kind::Device | Kind::Managed | Kind::IpcImport | Kind::GraphicsImport)
        })
        .filter(|object| object.device == device)
        .map(|object| object.address)
        .collect();
    own.into_iter().try_for_each(|address| process.destroy(address)).and(process.claim_gpus())
}

fn set_peer(owner: usize, has_access: bool, already: CudaError) -> Outcome {
    let (owner, peer) = (live_device_of(owner)?, current_device()?);
    let had = std::mem::replace(&mut Process::get().contexts[owner].peers[peer], has_access);
    if had == has_access { Err(already) } else { Ok(()) }
}

gated_calls! {
    cuDevicePrimaryCtxRetain(out: Out<usize>, device: c_int) { retain(out, device) }
    cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let device = live_device_of(ordinal(device)? + 1)?;
        let users = Process::get().contexts[device].users;
        Process::get().contexts[device].users = users - 1;
        if users == 1 { end(device) } else { Ok(()) }
    }
    cuDevicePrimaryCtxGetState(device: c_int, flags: Out<c_uint>, is_active: Out<c_int>) {
        put(flags, 0).and(put(is_active, live_device_of(ordinal(device)? + 1).is_ok().into()))
    }
    cuDevicePrimaryCtxReset_v2(device: c_int) { end(ordinal(device)?) }
    cuCtxCreate_v2(out: Out<usize>, _flags: c_uint, device: c_int) { retain(out, device).map(|()| push(device as usize + 1)) }
    cuCtxDestroy_v2(context: usize) {
        STACK.set(STACK.get() >> if current() == context { 8 } else { 0 });
        end(live_device_of(context)?)
    }
    cuCtxGetId(context: usize, out: Out<u64>) {
        let device = live_device_of(context)?;
        put(out, Process::get().contexts[device].generation << 8 | context as u64)
    }

    cuCtxSetLimit(_limit: c_int, _value: usize) { current_device().map(drop) }
    cuCtxGetCurrent(out: Out<usize>) { put(out, current()) }
    cuCtxSetCurrent(context: usize) {
        STACK.set(STACK.get() >> 8 << 8 | context as u64);
        Ok(())
    }
    cuCtxPushCurrent_v2(context: usize) { device_of(context).map(|_| push(context)) }
    cuCtxPopCurrent_v2(out: Out<usize>) { put(out, STACK.replace(STACK.get() >> 8) as u8 as usize) }
    cuCtxGetDevice(out: Out<c_int>) { put(out, current_device()? as c_int) }
    cuCtxSynchronize() { current_device().and_then(|_| streams::invalidate_captures()).and_then(|()| streams::finish_all()) }

    cuCtxEnablePeerAccess(owner: usize, _flags: c_uint) { set_peer(owner, true, CudaError::PEER_ACCESS_ALREADY_ENABLED) }
    cuCtxDisablePeerAccess(owner: usize) { set_peer(owner, false, CudaError::PEER_ACCESS_NOT_ENABLED) }
}
