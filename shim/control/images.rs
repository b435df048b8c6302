//! Serves a checkpointed process's images piece by piece, frees them once a store has them, and takes them back.
//!
//! The kernel does every copy between the socket and the pool, so a restore that frees a page meanwhile gives an
//! error and no crash. The checkpoint's number then keeps what was read from being trusted.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::RwLock;

use crate::abi::page::{Field, Page, Text};
use crate::abi::protocol::{BLOCK_CACHE, Extent, PIECE, Piece, Reply, StoredPlace};
use crate::shim::direct::Direct;
use crate::shim::staged::Engine;
use crate::shim::sys;

#[derive(Default)]
pub struct Images {
    /// A write holds this shared, so none can land after the driver has been given the image.
    parked: RwLock<Option<Stored>>,
}

struct Stored {
    token: [u8; 16],
    /// With a flag for each piece that is back.
    extents: Vec<(Extent, Vec<AtomicBool>)>,
}

fn extents() -> Option<Vec<Extent>> {
    let staged = (0..).zip(Engine::get()?.pool.images_at_rest()?);
    let shelf = Direct::get().map_or(Some(0..0), |direct| direct.shelf_at_rest())?;
    let extent = |(id, range): (u32, Range<usize>)| Extent {
        id,
        address: range.start as u64,
        length: range.len() as u64,
    };
    Some(staged.chain([(BLOCK_CACHE, shelf)]).map(extent).filter(|extent| extent.length > 0).collect())
}

fn addresses(extent: &Extent, index: u32) -> Option<Range<usize>> {
    let (offset, start) = (index as usize * PIECE, extent.address as usize);
    (offset < extent.length as usize)
        .then(|| start + offset..start + (offset + PIECE).min(extent.length as usize))
}

impl Images {
    pub fn list(&self, status: &Page) -> Reply {
        let checkpoint = status.get(Field::Checkpoints);
        let found = self.parked.read().is_none().then(extents).flatten();
        found.map_or(Reply::Declined, |extents| Reply::Extents { checkpoint, extents })
    }

    pub fn read(&self, piece: Piece, mut stream: &UnixStream) -> io::Result<()> {
        let parked = self.parked.read();
        let find = || addresses(extents()?.iter().find(|extent| extent.id == piece.extent)?, piece.index);
        let Some(range) = find().filter(|_| parked.is_none()) else {
            return Reply::Declined.encode().write(&mut stream);
        };
        let holds_nothing = match piece.extent {
            BLOCK_CACHE => Direct::get().is_some_and(|direct| direct.is_free_on_shelf(piece.index as usize)),
            slot => {
                Engine::get().is_some_and(|engine| engine.pool.is_untouched(slot as usize, range.clone()))
            }
        };
        let length = if holds_nothing { 0 } else { range.len() };
        Reply::Bytes(length as u32).encode().write(&mut stream)?;
        // SAFETY: only the kernel reads through this slice.
        stream.write_all(unsafe { slice::from_raw_parts(range.start as *const u8, length) })
    }

    pub fn park(&self, status: &Page, place: &StoredPlace) -> Reply {
        let mut parked = self.parked.write();
        let (None, Some(engine), Some(extents)) = (&*parked, Engine::get(), extents()) else {
            return Reply::Declined;
        };
        // Said first, so that whoever finds the pages gone knows where to look.
        status.set_text(Text::Store, &place.store);
        status.set_text(Text::Manifest, &place.manifest);
        status.set_token(place.token);
        status.set(Field::StoredAs, place.process.into());
        status.set(Field::Stored, 1);
        let park_pool = || engine.pool.park(place.checkpoint);
        if !Direct::get().map_or_else(park_pool, |direct| direct.park_shelf_if(park_pool)) {
            status.set(Field::Stored, 0);
            return Reply::Declined;
        }
        let flags = |extent: Extent| {
            (extent, (0..extent.length.div_ceil(PIECE as u64)).map(|_| AtomicBool::new(false)).collect())
        };
        *parked = Some(Stored { token: place.token, extents: extents.into_iter().map(flags).collect() });
        Reply::Done
    }

    /// `length` bytes follow on the stream. None stands for zeros, which the piece reads as already.
    pub fn write(
        &self,
        token: [u8; 16],
        piece: Piece,
        length: u32,
        stream: &mut impl Read,
    ) -> io::Result<Reply> {
        let parked = self.parked.read();
        let find = || {
            let extents = &parked.as_ref().filter(|parked| parked.token == token)?.extents;
            let (extent, is_back) = extents.iter().find(|(extent, _)| extent.id == piece.extent)?;
            let range = addresses(extent, piece.index)
                .filter(|range| [0, range.len()].contains(&(length as usize)))?;
            Some((range.start, &is_back[piece.index as usize]))
        };
        // A driver whose restore has failed may have given the buffer up.
        let Some((address, is_back)) =
            find().filter(|_| Engine::get().is_some_and(|engine| !engine.pool.is_idle()))
        else {
            return io::copy(&mut stream.take(length.into()), &mut io::sink()).map(|_| Reply::Declined);
        };
        is_back.store(false, SeqCst);
        // SAFETY: the image stays mapped and unread for as long as it is parked.
        let bytes = unsafe { slice::from_raw_parts_mut(address as *mut u8, length as usize) };
        // Before the socket is read, so that the sender is not held up by page faults.
        sys::populate(bytes);
        stream.read_exact(bytes)?;
        is_back.store(true, SeqCst);
        Ok(Reply::Done)
    }

    /// Only once every piece is back.
    pub fn unpark(&self, status: &Page, token: [u8; 16]) -> Reply {
        let is_whole = |parked: &mut Stored| {
            parked.token == token
                && parked.extents.iter().flat_map(|(_, pieces)| pieces).all(|is_back| is_back.load(SeqCst))
        };
        let mut parked = self.parked.write();
        let Some(engine) = Engine::get().filter(|_| parked.take_if(is_whole).is_some()) else {
            return Reply::Declined;
        };
        Direct::get().inspect(|direct| direct.recount_shelf());
        status.set(Field::Stored, 0);
        engine.pool.unpark();
        Reply::Done
    }
}
