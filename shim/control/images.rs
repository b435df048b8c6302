//! Serves a checkpointed process's images piece by piece, frees them once a store has them, and takes them back.
//!
//! The kernel does every copy between the socket and the pool. So if a restore frees a page meanwhile, the copy fails
//! and the program does not crash. The checkpoint's number then shows that what was read is stale.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::RwLock;

use crate::abi::page::{Field, Page, Text};
use crate::abi::protocol::{BLOCK_CACHE, Extent, PIECE, Piece, Reply, SavedBlock, StoredPlace, Window};
use crate::shim::direct::{Direct, HostCopy};
use crate::shim::staged::Engine;
use crate::shim::sys;
use crate::shim::sys::process::Process;

#[derive(Default)]
pub struct Images {
    /// `Some` while the images are in a store. Each write holds the read lock, so none can finish after the driver
    /// has been given the image.
    stored: RwLock<Option<Stored>>,
}

struct Stored {
    token: [u8; 16],
    /// Each extent, with a flag for each of its pieces that has been written back.
    extents: Vec<(Extent, Vec<AtomicBool>)>,
}

fn extents() -> Option<Vec<Extent>> {
    let engine = Engine::get()?;
    let none_staged = || (engine.status.get(Field::KeepsContext) != 0).then(Default::default);
    let staged = (0..).zip(engine.pool.images_to_store().or_else(none_staged)?);
    let block_cache = Direct::get().map_or(Some(0..0), |direct| direct.block_cache_to_store())?;
    Some(staged.chain([(BLOCK_CACHE, block_cache)]).map(extent).filter(|extent| extent.length > 0).collect())
}

fn extent((id, range): (u32, Range<usize>)) -> Extent {
    Extent { id, address: range.start as u64, length: range.len() as u64 }
}

pub fn block_cache() -> Option<Extent> {
    Some(extent((BLOCK_CACHE, Direct::get()?.block_cache()?)))
}

impl Stored {
    /// The store goes on the status page first, so that whoever finds the pages gone knows where to look.
    fn announce(status: &Page, place: &StoredPlace, extents: Vec<Extent>) -> Self {
        status.set_text(Text::Store, &place.store);
        status.set_text(Text::Manifest, &place.manifest);
        status.set_token(place.token);
        status.set(Field::StoredAs, place.process.into());
        status.set(Field::Stored, 1);
        let flags = |extent: Extent| {
            (extent, (0..extent.length.div_ceil(PIECE as u64)).map(|_| AtomicBool::new(false)).collect())
        };
        Self { token: place.token, extents: extents.into_iter().map(flags).collect() }
    }
}

fn addresses(extent: &Extent, index: u32) -> Option<Range<usize>> {
    let (offset, start) = (index as usize * PIECE, extent.address as usize);
    (offset < extent.length as usize)
        .then(|| start + offset..start + (offset + PIECE).min(extent.length as usize))
}

impl Images {
    /// Follows the status page, since the last window of a stream may be loaded after its request has been answered.
    fn stored(&self) -> &RwLock<Option<Stored>> {
        let is_back = || Process::get().is_some_and(|process| process.status.get(Field::Stored) == 0);
        if is_back() && self.stored.read().is_some() {
            self.stored.write().take_if(|_| is_back());
        }
        &self.stored
    }

    pub fn list(&self, status: &Page) -> Reply {
        let checkpoint = status.get(Field::Checkpoints);
        let found = self.stored().read().is_none().then(extents).flatten();
        found.map_or(Reply::Declined, |extents| Reply::Extents { checkpoint, extents })
    }

    pub fn read(&self, piece: Piece, mut stream: &UnixStream) -> io::Result<()> {
        let stored = self.stored().read();
        let find = || match piece.extent {
            BLOCK_CACHE => addresses(&block_cache()?, piece.index),
            id => addresses(extents()?.iter().find(|extent| extent.id == id)?, piece.index),
        };
        let Some(range) = find().filter(|_| stored.is_none()) else {
            return Reply::Declined.encode().write(&mut stream);
        };
        let holds_nothing = match piece.extent {
            BLOCK_CACHE => {
                Direct::get().is_some_and(|direct| direct.is_free_in_block_cache(piece.index as usize))
            }
            slot => {
                Engine::get().is_some_and(|engine| engine.pool.is_untouched(slot as usize, range.clone()))
            }
        };
        let length = if holds_nothing { 0 } else { range.len() };
        Reply::Bytes(length as u32).encode().write(&mut stream)?;
        // SAFETY: only the kernel reads through this slice.
        stream.write_all(unsafe { slice::from_raw_parts(range.start as *const u8, length) })
    }

    /// `copies` is the direct engine's list of them.
    pub fn read_block(
        &self,
        copies: &[(u64, HostCopy)],
        index: u32,
        mut stream: &UnixStream,
    ) -> io::Result<()> {
        let stored = self.stored().read();
        let found = copies.get(index as usize).filter(|_| stored.is_none());
        let Some((&(gpu_address, ref copy), bytes)) =
            found.and_then(|it| Some((it, Direct::get()?.unpacked(&it.1)?)))
        else {
            return Reply::Declined.encode().write(&mut stream);
        };
        let offset = copy.layout.is_none().then_some(copy.place.start as u64);
        Reply::Block(SavedBlock { count: copies.len() as u32, gpu_address, offset })
            .encode()
            .write(&mut stream)?;
        stream.write_all(&bytes)
    }

    pub fn release_to_store(&self, status: &Page, place: &StoredPlace) -> Reply {
        let mut stored = self.stored().write();
        let (None, Some(engine), Some(extents)) = (&*stored, Engine::get(), extents()) else {
            return Reply::Declined;
        };
        let announced = Stored::announce(status, place, extents);
        let release_pool = || engine.pool.release_to_store(place.checkpoint);
        let is_released =
            Direct::get().map_or_else(release_pool, |direct| direct.empty_block_cache_if(release_pool));
        *stored = is_released.then_some(announced);
        status.set(Field::Stored, is_released.into());
        if is_released { Reply::Done } else { Reply::Declined }
    }

    /// As `release_to_store`, for a block cache that has gone there a window at a time.
    pub fn finish_streaming_out(&self, status: &Page, place: &StoredPlace) -> Reply {
        let mut stored = self.stored().write();
        let (None, Some(direct), Some(extent)) = (&*stored, Direct::get(), block_cache()) else {
            return Reply::Declined;
        };
        *stored =
            Some(Stored::announce(status, place, vec![extent])).filter(|_| direct.finish_streaming_out());
        status.set(Field::Stored, stored.is_some().into());
        if stored.is_some() { Reply::Done } else { Reply::Declined }
    }

    /// Declines unless the window's pieces have been written back, and the one before it.
    pub fn load_window(&self, status: &Page, window: Window) -> Reply {
        let stored = self.stored().write();
        let streamed = stored.as_ref().filter(|_| status.is_streamed());
        let pieces =
            streamed.and_then(|it| it.extents.first()?.1.get(window.spent().start..window.end as usize));
        let (Some(direct), Some(pieces)) =
            (Direct::get(), pieces.filter(|it| it.iter().all(|it| it.load(SeqCst))))
        else {
            return Reply::Declined;
        };
        pieces.iter().take(window.spent().len()).for_each(|is_back| is_back.store(false, SeqCst));
        direct.load_window(window).map_or_else(Reply::DirectFailed, |()| Reply::Done)
    }

    /// Loads the whole block cache from `buffer`, in place of every window.
    pub fn load_preloaded(&self, status: &Page, buffer: Option<OwnedFd>) -> Reply {
        let stored = self.stored().write();
        let (Some(direct), Some(buffer), Some(stored), true) =
            (Direct::get(), buffer, &*stored, status.is_streamed())
        else {
            return Reply::Declined;
        };
        stored.extents.iter().flat_map(|(_, pieces)| pieces).for_each(|is_back| is_back.store(false, SeqCst));
        direct.load_preloaded(buffer).map_or_else(Reply::DirectFailed, |()| Reply::Done)
    }

    /// Lets the driver read its own images, which must be back, and leaves the block cache to be streamed.
    pub fn fetch_all_but_blocks(&self, status: &Page, token: [u8; 16]) -> Reply {
        let is_ready = |stored: &&mut Stored| {
            let (blocks, others): (Vec<_>, Vec<_>) =
                stored.extents.iter().partition(|(extent, _)| extent.id == BLOCK_CACHE);
            let are_back = others.iter().flat_map(|(_, pieces)| pieces).all(|is_back| is_back.load(SeqCst));
            stored.token == token && !blocks.is_empty() && are_back
        };
        let mut stored = self.stored().write();
        let (Some(engine), Some(stored)) = (Engine::get(), stored.as_mut().filter(is_ready)) else {
            return Reply::Declined;
        };
        stored.extents.retain(|(extent, _)| extent.id == BLOCK_CACHE);
        status.set(Field::Streamed, 1);
        engine.pool.finish_fetch();
        Reply::Done
    }

    /// Reads one piece of `length` bytes from the stream. A length of 0 means zeros, which the piece holds already.
    pub fn write(
        &self,
        token: [u8; 16],
        piece: Piece,
        length: u32,
        stream: &mut impl Read,
    ) -> io::Result<Reply> {
        let stored = self.stored().read();
        let find = || {
            let extents = &stored.as_ref().filter(|stored| stored.token == token)?.extents;
            let (extent, is_back) = extents.iter().find(|(extent, _)| extent.id == piece.extent)?;
            let range = addresses(extent, piece.index)
                .filter(|range| [0, range.len()].contains(&(length as usize)))?;
            Some((range.start, &is_back[piece.index as usize]))
        };
        // A driver whose restore has failed may have given the buffer up.
        let Some((address, is_back)) = find().filter(|_| {
            Engine::get().is_some_and(|engine| !engine.pool.is_idle() || engine.status.is_streamed())
        }) else {
            return io::copy(&mut stream.take(length.into()), &mut io::sink()).map(|_| Reply::Declined);
        };
        is_back.store(false, SeqCst);
        // SAFETY: the image stays mapped and unread for as long as it is in a store.
        let bytes = unsafe { slice::from_raw_parts_mut(address as *mut u8, length as usize) };
        // The pages are faulted in before the socket is read, so that the sender does not wait for page faults.
        sys::populate(bytes);
        stream.read_exact(bytes)?;
        is_back.store(true, SeqCst);
        Ok(Reply::Done)
    }

    /// Lets the driver read the images again. Declines unless every piece has been written back.
    pub fn finish_fetch(&self, status: &Page, token: [u8; 16]) -> Reply {
        let is_whole = |stored: &mut Stored| {
            stored.token == token
                && stored.extents.iter().flat_map(|(_, pieces)| pieces).all(|is_back| is_back.load(SeqCst))
        };
        let mut stored = self.stored().write();
        let Some(engine) = Engine::get().filter(|_| stored.take_if(is_whole).is_some()) else {
            return Reply::Declined;
        };
        Direct::get().inspect(|direct| direct.recount_block_cache());
        status.set(Field::Streamed, 0);
        status.set(Field::Stored, 0);
        engine.pool.finish_fetch();
        Reply::Done
    }
}
