//! A deadline for a call that cannot be interrupted.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

/// A call that overruns is left behind on its thread.
pub fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(call()))
        .map_err(|error| io::Error::other(format!("cannot start a thread: {error}")))?;
    receiver.recv_timeout(limit).map_err(|_| io::ErrorKind::TimedOut.into())
}
