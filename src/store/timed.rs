//! Deadlines for a directory, whose mount may hang. The kernel offers no way out of such a call, so each runs on a
//! thread that can be left behind.

use std::io::ErrorKind;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{bail, ensure};
use parking_lot::Mutex;

use super::backend::{Backend, Object};
use super::buffer::Buffer;
use crate::os::deadline;

/// For one object, as with a bucket.
const LIMIT: Duration = Duration::from_secs(120);
/// A listing and a flush cover the whole store.
const WHOLE_STORE: u32 = 5;

pub struct Timed<Inner> {
    inner: Arc<Inner>,
    limit: Duration,
    /// The calls that were left behind. Each can be upgraded until it returns.
    overdue: Mutex<Vec<Weak<()>>>,
    /// A call owns its bytes, since it may outlive the caller's. These are kept for the next.
    spare: Mutex<Vec<Buffer>>,
}

impl<Inner: Backend + 'static> Timed<Inner> {
    pub fn new(inner: Inner) -> Self {
        Self::with_limit(inner, LIMIT)
    }

    pub fn with_limit(inner: Inner, limit: Duration) -> Self {
        Self { inner: Arc::new(inner), limit, overdue: Mutex::default(), spare: Mutex::default() }
    }

    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Inner) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        self.call_within(self.limit, work)
    }

    fn call_within<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce(&Inner) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        // So a command waits only once, and nothing overtakes a late write or removal.
        let hangs = self.overdue.lock().iter().any(|call| call.strong_count() > 0);
        ensure!(!hangs, "an earlier call there has not returned; check its mount");
        let (inner, running) = (self.inner.clone(), Arc::new(()));
        let call = Arc::downgrade(&running);
        match deadline::within(limit, move || (work(&inner), running)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.overdue.lock().push(call);
                bail!("it gave no answer within {limit:?}; check its mount")
            }
            returned => returned?.0,
        }
    }

    fn call_on<T: Send + 'static>(
        &self,
        key: &str,
        work: fn(&Inner, &str) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let key = key.to_owned();
        self.call(move |inner| work(inner, &key))
    }

    fn buffer_for(&self, bytes: usize) -> std::io::Result<Buffer> {
        let mut spare = self.spare.lock();
        match spare.iter().position(|buffer| buffer.capacity() == bytes) {
            Some(index) => Ok(spare.swap_remove(index)),
            None => Buffer::new(bytes),
        }
    }
}

impl<Inner: Backend + 'static> Backend for Timed<Inner> {
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool> {
        let (key, mut own) = (key.to_owned(), self.buffer_for(buffer.capacity())?);
        // The caller's goes, since its pages are warm, and it keeps the spare if that never comes back.
        std::mem::swap(buffer, &mut own);
        let (found, filled) = self.call(move |inner| Ok((inner.get(&key, &mut own), own)))?;
        self.spare.lock().push(std::mem::replace(buffer, filled));
        found
    }

    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let (key, mut own) =
            (key.to_owned(), self.buffer_for(bytes.len().next_power_of_two().max(super::CHUNK))?);
        own.resized(bytes.len()).copy_from_slice(bytes);
        let (written, own) = self.call(move |inner| Ok((inner.put(&key, &own), own)))?;
        self.spare.lock().push(own);
        written
    }

    fn rely_on(&self, key: &str) -> anyhow::Result<bool> {
        self.call_on(key, Inner::rely_on)
    }

    fn exists(&self) -> anyhow::Result<bool> {
        self.call(Inner::exists)
    }

    fn flush(&self) -> anyhow::Result<()> {
        self.call_within(self.limit * WHOLE_STORE, Inner::flush)
    }

    fn is_own(&self) -> bool {
        self.call(|inner| Ok(inner.is_own())).unwrap_or(false)
    }

    fn is_local(&self) -> bool {
        self.call(|inner| Ok(inner.is_local())).unwrap_or(false)
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        self.call_on(key, Inner::delete)
    }

    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>> {
        let folder = folder.to_owned();
        self.call_within(self.limit * WHOLE_STORE, move |inner| inner.list(&folder))
    }
}
