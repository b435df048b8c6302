//! A store's series. Listing a bucket can take minutes, so a scrape gets the last listing and never waits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Sheet;
use crate::os::threads;
use crate::store::Store;
use crate::store::catalog::{self, Entry};

const FRESH_FOR: Duration = Duration::from_secs(60);

pub struct Snapshots {
    location: String,
    listing: Mutex<Listing>,
}

#[derive(Default)]
struct Listing {
    is_under_way: bool,
    /// When it was made, and what it found if the store could be read.
    last: Option<(Instant, Option<Vec<Entry>>)>,
}

impl Snapshots {
    pub fn new(location: String) -> Arc<Self> {
        Arc::new(Self { location, listing: Mutex::default() })
    }

    pub fn read(&self) {
        let entries = Store::chosen(Some(&self.location))
            .and_then(|store| catalog::entries(&store))
            .inspect_err(|error| tracing::warn!("{error:#}"));
        *self.listing.lock() = Listing { is_under_way: false, last: Some((Instant::now(), entries.ok())) };
    }

    pub fn read_again_if_old(self: &Arc<Self>) {
        let (mut listing, this) = (self.listing.lock(), self.clone());
        if !listing.is_under_way && listing.last.as_ref().is_none_or(|(at, _)| at.elapsed() > FRESH_FOR) {
            listing.is_under_way = threads::spawn(move || this.read()).is_ok();
        }
    }

    pub fn describe(self: &Arc<Self>, sheet: &mut Sheet) {
        self.read_again_if_old();
        let Some((_, entries)) = &self.listing.lock().last else { return };
        let help = "1 if the store could be listed.";
        sheet.add("store_up", help, &[("store", &self.location)], entries.is_some().into());
        for entry in entries.iter().flatten() {
            let target = entry.target.as_deref().unwrap_or_default();
            let labels = [("snapshot", &*entry.name), ("target", target), ("kind", entry.kind)];
            let mut add = |name, help, value| sheet.add(name, help, &labels, value);
            let [gpu, cpu, stored] =
                [entry.gpu_bytes, entry.cpu_bytes, entry.stored_bytes].map(|bytes| bytes as f64);
            add("snapshot_gpu_bytes", "GPU data in a snapshot or parked image, less its zeros.", gpu);
            add("snapshot_cpu_bytes", "CPU data in a snapshot, less its zeros.", cpu);
            add("snapshot_stored_bytes", "What its chunks take in the store, shared ones included.", stored);
            if stored > 0.0 {
                add(
                    "snapshot_compression_ratio",
                    "Its data over what that takes in the store.",
                    (gpu + cpu) / stored,
                );
            }
        }
    }
}
