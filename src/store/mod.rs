//! Images and snapshots at rest. `docs/store.md` has the format.
//!
//! ```text
//! chunks/ab/ab12…     up to 2 MiB, named by its BLAKE3 hash
//! manifests/NAME      what the chunks add up to; written last, so a save is there whole or not at all
//! leases/…            who is saving or sweeping
//! ```

mod abandoned;
mod backend;
mod buffer;
mod cache;
pub mod catalog;
mod chunk;
mod directory;
mod folder;
mod lease;
pub mod liveness;
pub mod manifest;
mod path;
mod s3;
mod sweep;
#[cfg(test)]
mod tests;
mod timed;
mod workers;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use once_cell::sync::OnceCell;

use self::backend::{Backend, Object};
pub use self::buffer::Buffer;
use self::cache::Cache;
pub use self::cache::variable_for_children;
pub use self::chunk::{CHUNK, Hash, Scratch, has_data};
use self::directory::Directory;
use self::lease::{Lease, Purpose};
use self::manifest::Manifest;
pub use self::sweep::Swept;
use self::timed::Timed;
pub use self::workers::{in_parallel, worker_count};
use crate::os::failure::Failure;
use crate::os::host_memory;

pub const VARIABLES: [&str; 4] = ["CUWAKE_STORE", cache::DIR_VARIABLE, cache::SIZE_VARIABLE, BUDGET_VARIABLE];
/// For the automatic snapshots.
pub const BUDGET_VARIABLE: &str = "CUWAKE_STORE_BUDGET";
/// A reader has two buffers, and all readers together take at most an eighth of the free memory.
const MEMORY_A_READER: u64 = 16 * CHUNK as u64;

pub struct Store {
    /// An absolute path or an `s3://` URL.
    pub location: String,
    backend: Box<dyn Backend>,
    cache: Option<Cache>,
    /// Of the chunks, as they were when first asked for.
    sizes: OnceCell<HashMap<Hash, u64>>,
    moved: AtomicU64,
}

impl Store {
    /// `location`, or else the one in `CUWAKE_STORE`.
    pub fn chosen(location: Option<&str>) -> anyhow::Result<Self> {
        let missing = "name a store: a directory or s3://BUCKET/PREFIX, here or in CUWAKE_STORE";
        Self::if_named(location)?.ok_or_else(|| Failure::Usage(missing.to_owned()).into())
    }

    pub fn if_named(location: Option<&str>) -> anyhow::Result<Option<Self>> {
        let from_env = std::env::var(VARIABLES[0]).ok();
        let location =
            location.or(from_env.as_deref()).map(str::trim).filter(|location| !location.is_empty());
        location.map(|location| Ok(Self { cache: Cache::from_env()?, ..Self::open(location)? })).transpose()
    }

    fn open(location: &str) -> anyhow::Result<Self> {
        let (location, backend): (_, Box<dyn Backend>) = match location.split_once("://") {
            Some(("s3", place)) => (location.to_owned(), Box::new(s3::Bucket::open(place)?)),
            Some((scheme, _)) => bail!(Failure::Usage(format!(
                "{scheme}:// is no kind of store; give a directory or s3://BUCKET/PREFIX"
            ))),
            None => {
                let path = path::lasting(location.as_ref())?;
                let location = path.to_str().context("a store's path must be UTF-8")?.to_owned();
                // It would be trimmed when it is next given, and name another directory.
                ensure!(
                    location == location.trim(),
                    "a store's path cannot end in a space, as {location:?} does"
                );
                let (is_in_memory, directory) = (path::is_in_memory(&path), Directory::new(path));
                // Memory cannot hang, and there a thread for each call would cost as much as the call.
                (location, if is_in_memory { Box::new(directory) } else { Box::new(Timed::new(directory)) })
            }
        };
        Ok(Self { location, backend, cache: None, sizes: OnceCell::new(), moved: AtomicU64::new(0) })
    }

    /// Leaves the chunk in `scratch.plain`, checked against its hash.
    pub fn read(&self, hash: Hash, length: usize, scratch: &mut Scratch) -> anyhow::Result<()> {
        self.moved.fetch_add(length as u64, Relaxed);
        if self.cache.as_ref().is_some_and(|cache| cache.read(hash, length, scratch)) {
            return Ok(());
        }
        if let Some(flaw) = self.flaw_in(hash, length, scratch)? {
            bail!(flaw);
        }
        self.cache.as_ref().inspect(|cache| cache.keep(hash, scratch.as_stored()));
        Ok(())
    }

    /// The plain bytes of the chunks that have been read or added so far.
    pub fn bytes_moved(&self) -> u64 {
        self.moved.load(Relaxed)
    }

    /// Calls `read` for each item, on as many threads as keep this store busy.
    pub fn read_in_parallel<Item: Sync>(
        &self,
        items: &[Item],
        read: impl Fn(&mut Scratch, &Item) -> anyhow::Result<()> + Sync,
    ) -> anyhow::Result<()> {
        let threads = match self.backend.reads_at_once() {
            0 => 0,
            wanted => wanted.min((host_memory::own_headroom() / MEMORY_A_READER) as usize),
        };
        workers::on_threads(threads.max(worker_count()), items, || Ok(Scratch::new()?), read).map(drop)
    }

    /// Reads past the cache, and says what is wrong with the chunk.
    pub fn flaw_in(
        &self,
        hash: Hash,
        length: usize,
        scratch: &mut Scratch,
    ) -> anyhow::Result<Option<String>> {
        let flaw = scratch
            .load(&*self.backend, hash, length)
            .with_context(|| format!("cannot read {}", self.location))?;
        Ok(flaw.map(|flaw| format!("{}/{} {flaw}", self.location, hash.key())))
    }

    /// A chunk that several share counts once.
    pub fn stored_bytes(&self, manifests: &[&Manifest]) -> anyhow::Result<u64> {
        let sized = |object: Object| Some((Hash::named(&object.name)?, object.bytes));
        let sizes = self.sizes.get_or_try_init(|| {
            anyhow::Ok(self.backend.list(chunk::FOLDER)?.into_iter().filter_map(sized).collect())
        })?;
        let hashes: HashSet<_> = manifests.iter().flat_map(|it| it.chunks()).map(|(hash, _)| hash).collect();
        Ok(hashes.iter().filter_map(|hash| sizes.get(hash)).sum())
    }

    /// Until this is dropped, no sweep removes a chunk.
    pub fn begin_save(&self) -> anyhow::Result<Save<'_>> {
        self.begin_save_within(Duration::from_secs(600))
    }

    /// Waits that long for a sweep.
    pub fn begin_save_within(&self, patience: Duration) -> anyhow::Result<Save<'_>> {
        let lease = Lease::take(&*self.backend, Purpose::Save).and_then(|lease| lease.after_sweeps(patience));
        let lease = lease.with_context(|| format!("cannot write to {}", self.location))?;
        Ok(Save { store: self, lease, written: AtomicU64::new(0) })
    }

    pub fn find(&self, name: &str) -> anyhow::Result<Option<Manifest>> {
        self.read_manifest(&manifest::key(name))
    }

    fn read_manifest(&self, key: &str) -> anyhow::Result<Option<Manifest>> {
        let mut buffer = Buffer::new(manifest::LARGEST)?;
        let mut read = || self.backend.get(key, &mut buffer)?.then(|| Manifest::decode(&buffer)).transpose();
        let mut manifest = read().with_context(|| format!("cannot read {}/{key}", self.location))?;
        // Through a network mount, the host that wrote it may be a running clone of this one.
        if let Some(manifest) = manifest.as_mut().filter(|it| !it.owners.is_empty() && !self.is_local()) {
            manifest.owners.iter_mut().for_each(|owner| owner.machine_id = None);
        }
        Ok(manifest)
    }

    pub fn manifest(&self, name: &str) -> anyhow::Result<Manifest> {
        self.find(name)?.with_context(|| {
            format!("there is no {name} in {}; `cuwake snapshot list` shows what is", self.location)
        })
    }

    /// False for a directory that is not there, which otherwise reads as an empty store.
    pub fn exists(&self) -> anyhow::Result<bool> {
        self.backend.exists().with_context(|| format!("cannot read {}", self.location))
    }

    pub fn is_own(&self) -> bool {
        self.backend.is_own()
    }

    pub fn is_local(&self) -> bool {
        self.backend.is_local()
    }

    pub fn names(&self) -> anyhow::Result<Vec<String>> {
        let listed =
            self.backend.list(manifest::FOLDER).with_context(|| format!("cannot read {}", self.location))?;
        let mut names: Vec<_> =
            listed.into_iter().filter_map(|object| manifest::name_at(&object.name)).collect();
        names.sort();
        Ok(names)
    }

    /// Its chunks stay until the next `sweep`.
    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        let removed = self.backend.delete(&manifest::key(name)).and_then(|()| self.backend.flush());
        removed.with_context(|| format!("cannot remove {name} from {}", self.location))
    }
}

pub struct Save<'a> {
    store: &'a Store,
    lease: Lease<'a>,
    written: AtomicU64,
}

impl Save<'_> {
    /// Stores `bytes` unless they are zeros or there already. What is there is read back first: the caller may be
    /// about to drop the only good copy.
    pub fn add(&self, bytes: &[u8], scratch: &mut Scratch) -> anyhow::Result<Option<Hash>> {
        let Some(hash) = Hash::of(bytes) else { return Ok(None) };
        let Store { backend, cache, location, moved, .. } = self.store;
        moved.fetch_add(bytes.len() as u64, Relaxed);
        let mut write = || {
            self.lease.keep_up()?;
            if !(scratch.finds_stored(&**backend, hash, bytes)? && backend.rely_on(&hash.key())?) {
                let packed = scratch.pack(bytes)?;
                backend.put(&hash.key(), packed)?;
                self.written.fetch_add(packed.len() as u64, Relaxed);
                cache.as_ref().inspect(|cache| cache.keep(hash, packed));
            }
            anyhow::Ok(Some(hash))
        };
        write().with_context(|| format!("cannot write to {location}"))
    }

    /// Bytes of new chunks so far, as stored.
    pub fn written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    /// Replaces any manifest of that name.
    pub fn commit(&self, name: &str, manifest: &Manifest) -> anyhow::Result<()> {
        let backend = &self.store.backend;
        let write = || {
            let bytes = manifest.encode()?;
            backend.flush()?;
            self.lease.keep_up()?;
            backend.put(&manifest::key(name), &bytes)?;
            backend.flush()?;
            // Had the lease run out by now, a sweep could have missed the manifest.
            self.lease.keep_up()
        };
        write().with_context(|| format!("cannot write to {}", self.store.location))
    }

    /// Also removes the images of dead processes, whose chunks this save has had its chance to share, and does a
    /// sweep that is owed.
    pub fn finish(self) {
        let store = self.store;
        let removed = store.remove_abandoned();
        drop(self);
        for error in [removed, store.sweep_if_owed()].into_iter().filter_map(Result::err) {
            tracing::warn!("{error:#}");
        }
    }
}
