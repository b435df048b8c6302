//! Keeps the store busy while CRIU restores the processes that the chunks are for.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::abi::units::GIB;
use crate::os::{host_memory, threads};
use crate::store::{Buffer, CHUNK, Hash, Scratch, Store};

/// About what can be read from memory while CRIU runs. The pool takes its place as it is used.
const MOST_BYTES: u64 = 16 * GIB;

pub struct ReadAhead<'a> {
    pub store: &'a Store,
    /// Checked already. Each is freed as it is used.
    ready: Mutex<HashMap<Hash, Buffer>>,
}

impl<'a> ReadAhead<'a> {
    pub fn none(store: &'a Store) -> Self {
        Self { store, ready: Mutex::default() }
    }

    /// Reads the first of `chunks` for as long as `work` runs. An error is left for the real read.
    pub fn during<T>(&self, chunks: impl Iterator<Item = (Hash, usize)>, work: impl FnOnce() -> T) -> T {
        let mut seen = HashSet::new();
        let most = MOST_BYTES.min(host_memory::own_headroom() / 3) as usize / CHUNK;
        let chunks: Vec<_> = chunks.filter(|(hash, _)| seen.insert(*hash)).take(most).collect();
        let is_done = AtomicBool::new(false);
        let read = |scratch: &mut Scratch, (hash, length): &(Hash, usize)| {
            anyhow::ensure!(!is_done.load(Relaxed));
            self.store.read(*hash, *length, scratch)?;
            let chunk = std::mem::replace(&mut scratch.plain, Buffer::new(CHUNK)?);
            self.ready.lock().insert(*hash, chunk);
            Ok(())
        };
        std::thread::scope(|scope| {
            let _ = threads::spawn_in(scope, || self.store.read_in_parallel(&chunks, read));
            let result = work();
            is_done.store(true, Relaxed);
            result
        })
    }

    pub fn with_chunk(
        &self,
        hash: Hash,
        length: usize,
        scratch: &mut Scratch,
        work: impl FnOnce(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let ready = self.ready.lock().remove(&hash);
        match ready.filter(|chunk| chunk.len() == length) {
            Some(chunk) => work(&chunk),
            None => self.store.read(hash, length, scratch).and_then(|()| work(&scratch.plain)),
        }
    }
}
