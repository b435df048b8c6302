//! A deadline for a call that cannot be interrupted.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use super::threads;

/// A call that overruns is left behind on its thread.
pub fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    threads::spawn(move || sender.send(call()))?;
    receiver.recv_timeout(limit).map_err(|_| io::ErrorKind::TimedOut.into())
}
