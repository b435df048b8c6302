//! A local directory of chunks in front of a slower store. It is never the only copy, so its failures cost speed only.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::backend::{Backend, Object};
use super::chunk::{self, Hash, Scratch};
use super::directory::Directory;
use super::timed::Timed;
use crate::abi::units::{GIB, parse_size};
use crate::os::failure::Failure;

pub const DIR_VARIABLE: &str = "CUWAKE_STORE_CACHE";
pub const SIZE_VARIABLE: &str = "CUWAKE_STORE_CACHE_SIZE";

/// Worked out once, since `serve` may outlive its working directory.
static DIR: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    super::path::lasting(variable(DIR_VARIABLE)?.as_ref())
        .inspect_err(|error| tracing::warn!("{DIR_VARIABLE} is not used: {error:#}"))
        .ok()
});

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Names this command's cache to one that it starts later.
pub fn variable_for_children() -> Option<(&'static str, &'static str)> {
    Some((DIR_VARIABLE, DIR.as_ref()?.to_str()?))
}

pub struct Cache {
    directory: Timed<Directory>,
    limit: u64,
    books: Mutex<Option<Books>>,
}

struct Books {
    bytes: u64,
    /// What was there at first, the most recently used first.
    old: Vec<Object>,
    /// An image that is larger than the cache keeps its first part there, and does not chase itself out.
    in_use: HashSet<Hash>,
}

impl Cache {
    pub fn from_env() -> anyhow::Result<Option<Self>> {
        let limit = variable(SIZE_VARIABLE).map_or(Ok(64 * GIB), |size| parse_size(&size));
        let limit = limit.map_err(|why| Failure::Usage(format!("{SIZE_VARIABLE}: {why}")))?;
        Ok(DIR.as_ref().map(|dir| Self::new(dir, limit)))
    }

    pub fn new(dir: &Path, limit: u64) -> Self {
        Self { directory: Timed::new(Directory::for_cache(dir.to_owned())), limit, books: Mutex::default() }
    }

    fn take_stock(&self) -> Books {
        // One that cannot be measured counts as full.
        let Ok(mut old) = self.directory.list(chunk::FOLDER) else {
            return Books { bytes: self.limit, old: Vec::new(), in_use: HashSet::new() };
        };
        old.retain(|object| object.is_draft() || Hash::named(&object.name).is_some());
        old.sort_by_key(|object| std::cmp::Reverse(object.modified));
        Books { bytes: old.iter().map(|object| object.bytes).sum(), old, in_use: HashSet::new() }
    }

    pub fn read(&self, hash: Hash, length: usize, scratch: &mut Scratch) -> bool {
        let is_good = matches!(scratch.load(&self.directory, hash, length), Ok(None));
        if is_good {
            self.books.lock().get_or_insert_with(|| self.take_stock()).in_use.insert(hash);
            let _ = self.directory.call(move |directory| Ok(directory.touch(&hash.key())?));
        }
        is_good
    }

    pub fn keep(&self, hash: Hash, stored: &[u8]) {
        {
            let mut books = self.books.lock();
            let books = books.get_or_insert_with(|| self.take_stock());
            if !self.make_room(books, stored.len() as u64) {
                return;
            }
            books.in_use.insert(hash);
            books.bytes += stored.len() as u64;
        }
        let _ = self.directory.put(&hash.key(), stored);
    }

    fn make_room(&self, books: &mut Books, bytes: u64) -> bool {
        while books.bytes + bytes > self.limit {
            let Some(oldest) = books.old.pop() else { return false };
            let is_in_use = Hash::named(&oldest.name).is_some_and(|hash| books.in_use.contains(&hash));
            if !is_in_use && self.directory.delete(&format!("{}/{}", chunk::FOLDER, oldest.name)).is_ok() {
                books.bytes -= oldest.bytes;
            }
        }
        true
    }
}

/// Other commands may have filled it meanwhile.
impl Drop for Cache {
    fn drop(&mut self) {
        if self.books.get_mut().is_some() {
            self.make_room(&mut self.take_stock(), 0);
        }
    }
}
