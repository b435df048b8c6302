//! Removes the stored images of processes that have ended.

use super::{Store, manifest};

impl Store {
    /// Their chunks stay until the sweep that is then owed.
    pub(super) fn remove_abandoned(&self) -> anyhow::Result<()> {
        // Another user's manifests prove nothing.
        if !self.is_own() {
            return Ok(());
        }
        for name in self.names()?.iter().filter(|name| name.starts_with(manifest::STORED_PREFIX)) {
            // One that cannot be read stays.
            if self.find(name).is_ok_and(|found| found.is_some_and(|found| found.is_abandoned())) {
                self.owe_sweep()?;
                self.remove(name)?;
            }
        }
        Ok(())
    }
}
