//! Follows the program's contexts: their start, their end, their devices, and which may use another's memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use super::mapping::Purpose;
use super::slabs::Slabs;
use super::{Context, Heap};
use crate::abi::cuda::{Access, CudaError, Location};
use crate::abi::digest::KEY_BYTES;
use crate::abi::page::Note;
use crate::shim::direct::driver::{Handle, Outcome, Owner, made};
use crate::shim::direct::resources::ContextResources;
use crate::shim::intercept::gate::captures;
use crate::shim::sys;
use crate::shim::sys::log::{log, note};

/// What the heap knew of a context that may be ending.
pub struct EndingContext {
    handle: Handle,
    context: Option<Context>,
    peers: Vec<(Handle, Handle)>,
}

impl Heap {
    /// Returns the current context, which the engine is then ready to work in.
    pub fn serve_current_context(&mut self) -> Outcome<Owner> {
        let driver = self.driver;
        let handle = made(|handle| driver.cuCtxGetCurrent(handle))?;
        if handle == 0 || self.unserved.contains(&handle) {
            return Err(CudaError::INVALID_CONTEXT);
        }
        self.free_ended_contexts();
        if !self.contexts.contains_key(&handle) {
            let (id, device) = (made(|id| driver.cuCtxGetId(handle, id))?, driver.device_of(handle)?);
            let resources = captures::if_none(|| self.make_resources(handle))
                .ok_or(CudaError::STREAM_CAPTURE_UNSUPPORTED)??;
            self.contexts
                .insert(handle, Context { id, device, resources, slabs: Slabs::default(), has_pins: false });
            self.lend_context();
        }
        Ok(Owner { handle, id: self.contexts[&handle].id })
    }

    fn make_resources(&mut self, context: Handle) -> Outcome<ContextResources> {
        let key = if self.key.is_empty() { random_key().map(|key| self.key = key.into()) } else { Ok(()) };
        key.and_then(|()| ContextResources::new(self.driver, &self.engine.pool, &self.key)).inspect_err(
            |error| {
                log!(Info, "cannot set the direct engine up: {error}");
                // A full GPU may have room next time.
                if *error != CudaError::OUT_OF_MEMORY {
                    note(self.status, Note::DirectUnavailable);
                    self.leave_to_driver(context);
                }
            },
        )
    }

    pub fn leave_to_driver(&mut self, context: Handle) {
        self.unserved.insert(context);
    }

    /// A context that can copy memory at `location`, and its device.
    pub(super) fn context_for(&self, location: Location) -> Option<(Handle, c_int)> {
        let mut all = self.contexts.iter().map(|(handle, context)| (*handle, context.device));
        all.find(|(_, device)| location.is_host() || location == Location::of(*device))
    }

    /// Renumbers the devices in every record, in case a restore has moved a context to another one.
    pub(super) fn follow_devices(&mut self) -> Outcome {
        let ask = |handle: &Handle| self.driver.device_of(*handle);
        let devices = self.contexts.keys().map(ask).collect::<Outcome<Vec<_>>>()?;
        let moves = self.contexts.values_mut().zip(devices);
        let moves: BTreeMap<_, _> =
            moves.map(|(it, now)| (std::mem::replace(&mut it.device, now), now)).collect();
        for allocation in self.allocations.values_mut() {
            let granted = allocation.mappings.iter_mut().flat_map(|mapping| mapping.locations());
            for location in granted.chain([&mut allocation.properties.location]).filter(|it| !it.is_host()) {
                location.device = moves.get(&location.device).copied().unwrap_or(location.device);
            }
        }
        Ok(())
    }

    /// The devices that may use a context's pointers: its own, then its peers'.
    pub(super) fn devices_of(&self, context: Handle) -> Outcome<Vec<c_int>> {
        let own = self.driver.device_of(context)?;
        // A peer may have ended unseen.
        let peers: BTreeSet<_> =
            self.peers_of(context).filter_map(|peer| self.driver.device_of(peer).ok()).collect();
        Ok([own].into_iter().chain(peers.into_iter().filter(|peer| *peer != own)).collect())
    }

    pub(super) fn peers_of(&self, context: Handle) -> impl Iterator<Item = Handle> {
        self.peers.range((context, 0)..=(context, Handle::MAX)).map(|(_, peer)| *peer)
    }

    /// True if one of the two contexts can reach the other's pointers.
    pub fn are_joined(&self, a: Handle, b: Handle) -> bool {
        let device = |context| self.contexts.get(&context).map(|context| context.device);
        device(a) == device(b) || self.peers.contains(&(a, b)) || self.peers.contains(&(b, a))
    }

    /// Tells the thread that exports which context it may use.
    pub(super) fn lend_context(&self) {
        self.tables
            .sharing
            .exports()
            .inspect(|exports| exports.set_context(self.contexts.keys().next().copied()));
    }

    /// Gives or takes `peer`'s access to what `owner` has allocated, or will.
    pub fn set_peer(&mut self, owner: Handle, peer: Handle, has_access: bool) -> Outcome {
        _ = if has_access { self.peers.insert((owner, peer)) } else { self.peers.remove(&(owner, peer)) };
        if !self.contexts.contains_key(&owner) {
            return Ok(());
        }
        let device = self.driver.device_of(peer)?;
        // Another context on that device may still have access.
        let rights =
            if self.devices_of(owner)?.contains(&device) { Access::READ_WRITE } else { Access::NONE };
        let owned = self.allocations.values_mut().filter(|allocation| allocation.owner == Some(owner));
        owned
            .flat_map(|allocation| &mut allocation.mappings)
            .filter(|mapping| mapping.purpose == Purpose::Pointer)
            .try_for_each(|mapping| {
                mapping.grant(self.driver, Access { location: Location::of(device), rights })
            })
    }

    /// Forgets the handle, which the driver may free or give to a new context at any moment from now.
    pub fn forget_context(&mut self, handle: Handle) -> EndingContext {
        let peers = self.peers.extract_if(.., |(owner, peer)| *owner == handle || *peer == handle).collect();
        self.deferred_frees.iter_mut().for_each(|freed| freed.users.retain(|user| *user != handle));
        self.unserved.remove(&handle);
        let context = self.contexts.remove(&handle);
        self.lend_context();
        EndingContext { handle, context, peers }
    }

    /// Undoes `forget_context`, for a context that did not end after all.
    pub fn keep_context(&mut self, EndingContext { handle, context, peers }: EndingContext) {
        self.contexts.extend(context.map(|context| (handle, context)));
        self.peers.extend(peers);
        self.lend_context();
    }

    /// Frees the pointers and events of a context that has ended, as the driver does with its own.
    pub fn free_context(&mut self, ending: EndingContext) {
        let Some(Context { id, has_pins, .. }) = ending.context else { return };
        if has_pins {
            self.block_cache.pinned_runs().iter().for_each(|run| self.block_cache.mark_unpinned(run));
        }
        self.tables.events.forget_context(id, &self.tables.sharing);
        self.opened.retain(|_, facts| facts.owner.id != id);
        let deferred = self.deferred_frees.extract_if(.., |freed| freed.facts.owner.id == id);
        let mut pointers: Vec<_> = deferred.map(|freed| freed.facts).collect();
        pointers.extend(self.tables.index.remove_context(id));
        pointers.into_iter().for_each(|facts| _ = self.free_pointer_mapping(facts.serial));
    }

    /// Finds and frees the primary contexts that have ended, by a reset or by their last release.
    pub fn free_ended_contexts(&mut self) {
        let has_ended = |handle: &Handle| match made(|id| self.driver.cuCtxGetId(*handle, id)) {
            Ok(id) => self.contexts.get(handle).is_some_and(|context| context.id != id),
            Err(error) => matches!(error, CudaError::CONTEXT_IS_DESTROYED | CudaError::INVALID_CONTEXT),
        };
        let paired = self.peers.iter().flat_map(|(owner, peer)| [*owner, *peer]);
        let known: BTreeSet<_> = self.contexts.keys().copied().chain(paired).collect();
        let ended: Vec<_> = known.into_iter().filter(has_ended).collect();
        for handle in ended {
            let ending = self.forget_context(handle);
            self.free_context(ending);
        }
    }
}

fn random_key() -> Outcome<Vec<u8>> {
    let mut key = vec![0; KEY_BYTES];
    let mut filled = 0;
    while filled < key.len() {
        let rest = &mut key[filled..];
        // SAFETY: the kernel writes at most `rest`. This is a raw call because glibc had no wrapper before 2.25.
        match unsafe { libc::syscall(libc::SYS_getrandom, rest.as_mut_ptr(), rest.len(), 0) } {
            count @ 0.. => filled += count as usize,
            _ if sys::errno() == libc::EINTR => {}
            _ => return Err(CudaError::OPERATING_SYSTEM),
        }
    }
    Ok(key)
}
