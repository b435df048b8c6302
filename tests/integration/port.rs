//! Ports for the servers that tests start.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

/// Below those that the kernel gives out, so that it stays free while its server is down. The next two are ours too.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next = || 10_000 + (std::process::id() % 50) as u16 * 400 + TAKEN.fetch_add(3, Relaxed);
    // A listener of ours would live on for a moment in any child that another test forks meanwhile.
    std::iter::repeat_with(next).find(|port| TcpStream::connect(("127.0.0.1", *port)).is_err()).unwrap()
}
