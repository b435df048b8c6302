//! Frees the chunks that no manifest names.

use std::collections::HashSet;

use anyhow::{Context, bail};

use super::backend::Object;
use super::buffer::{Buffer, Unfit};
use super::chunk::{self, Hash};
use super::lease::{self, Lease, Purpose};
use super::{Store, in_parallel, manifest};

/// Among the leases, it says that a sweep is still to be done.
const OWED: &str = "sweep-owed";

pub enum Swept {
    Freed(u64),
    /// A save is running, and may be about to name any chunk. The last one to end does the sweep.
    PutOff,
}

fn owed_key() -> String {
    format!("{}/{OWED}", lease::FOLDER)
}

impl Store {
    pub fn sweep(&self) -> anyhow::Result<Swept> {
        self.try_sweep().with_context(|| format!("cannot free unused chunks in {}", self.location))
    }

    /// Has `Save::finish` do one.
    pub fn owe_sweep(&self) -> anyhow::Result<()> {
        self.backend.put(&owed_key(), b"")
    }

    pub fn sweep_if_owed(&self) -> anyhow::Result<()> {
        match self.backend.get(&owed_key(), &mut Buffer::new(4096)?) {
            Ok(false) => Ok(()),
            Err(error) if !error.is::<Unfit>() => Err(error),
            _ => self.sweep().map(drop),
        }
    }

    fn try_sweep(&self) -> anyhow::Result<Swept> {
        // First, so that a save that ends from now on sees it.
        self.owe_sweep()?;
        let lease = Lease::take(&*self.backend, Purpose::Sweep)?;
        if lease.meets(Purpose::Save)? {
            return Ok(Swept::PutOff);
        }
        let (drafts, manifests): (Vec<_>, Vec<_>) =
            self.backend.list(manifest::FOLDER)?.into_iter().partition(Object::is_draft);
        let named = self.chunks_named_by(&manifests, &lease)?;
        let is_unused = |object: &Object| {
            object.is_draft() || Hash::named(&object.name).is_some_and(|hash| !named.contains(&hash))
        };
        let chunks = self
            .backend
            .list(chunk::FOLDER)?
            .into_iter()
            .filter(is_unused)
            .map(|object| (chunk::FOLDER, object));
        let drafts = drafts.into_iter().map(|object| (manifest::FOLDER, object));
        let unused: Vec<_> = chunks.chain(drafts).collect();
        let delete = |(): &mut (), (folder, object): &(&str, Object)| {
            lease.keep_up()?;
            self.backend.delete(&format!("{folder}/{}", object.name)).map(|()| object.bytes)
        };
        let freed = in_parallel(&unused, || Ok(()), delete)?;
        // Left there, these cost another sweep and no more.
        let _ = self.backend.delete(&owed_key()).and_then(|()| lease.clear_ended());
        Ok(Swept::Freed(freed.iter().sum()))
    }

    /// One manifest that cannot be read stops it all, since any chunk may be that one's.
    fn chunks_named_by(&self, manifests: &[Object], lease: &Lease) -> anyhow::Result<HashSet<Hash>> {
        let mut named = HashSet::new();
        for Object { name, .. } in manifests {
            lease.keep_up()?;
            let key = format!("{}/{name}", manifest::FOLDER);
            match self.read_manifest(&key)? {
                Some(manifest) => named.extend(manifest.chunks().map(|(hash, _)| hash)),
                None if self.backend.list(manifest::FOLDER)?.iter().any(|object| object.name == *name) => {
                    bail!("{key} is listed, but cannot be read under that name; rename or remove it")
                }
                // Someone has just removed it.
                None => {}
            }
        }
        Ok(named)
    }
}
