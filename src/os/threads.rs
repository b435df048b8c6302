//! Starts threads. Unlike the standard library's short forms, these return an error where the host has no room for one.

use std::io;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    Builder::new().spawn(work).map_err(explain)
}

pub fn spawn_in<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().spawn_scoped(scope, work).map_err(explain)
}

fn explain(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot start a thread: {error}; raise this command's limit on processes"))
}
