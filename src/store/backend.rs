//! What a store needs of the place that keeps its objects.

use std::time::SystemTime;

use super::buffer::Buffer;

/// Marks a file that is being written.
pub const DRAFT: &str = ".draft-";

pub struct Object {
    /// Within the folder that was listed.
    pub name: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Object {
    pub fn is_draft(&self) -> bool {
        self.name.rsplit('/').next().is_some_and(|name| name.starts_with(DRAFT))
    }
}

/// Where objects are kept. A `put` is atomic, and durable once `flush` has returned.
pub trait Backend: Send + Sync {
    /// Returns false if there is no such object. One that cuwake cannot have written is an `Unfit` error.
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool>;
    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()>;
    /// Has `flush` cover an object that another command wrote, and may not have flushed. Returns false if
    /// someone else could change it, so that it must be written again.
    fn rely_on(&self, _key: &str) -> anyhow::Result<bool> {
        Ok(true)
    }
    fn exists(&self) -> anyhow::Result<bool> {
        Ok(true)
    }
    fn flush(&self) -> anyhow::Result<()> {
        Ok(())
    }
    /// False if another user could have written its manifests.
    fn is_own(&self) -> bool {
        true
    }
    /// True if only this host's kernel can write there.
    fn is_local(&self) -> bool {
        false
    }
    /// How many reads it takes at once to get its full rate, if that is more than a disk needs.
    fn reads_at_once(&self) -> usize {
        0
    }
    /// Succeeds if there is no such object.
    fn delete(&self, key: &str) -> anyhow::Result<()>;
    /// All that is below `folder`, at any depth.
    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>>;
}
