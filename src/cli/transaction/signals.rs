//! Keeps Ctrl-C from stranding a lock on a process that has no shim to undo it.

const POLITE_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// While this lives, those signals are ignored. Every step has a deadline, so that is not for long.
pub struct Uninterrupted([libc::sighandler_t; 3]);

impl Uninterrupted {
    pub fn begin() -> Self {
        // SAFETY: ignoring a signal runs no code.
        Self(POLITE_SIGNALS.map(|signal| unsafe { libc::signal(signal, libc::SIG_IGN) }))
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        for (signal, before) in POLITE_SIGNALS.into_iter().zip(self.0) {
            // SAFETY: this is the disposition that the signal had.
            unsafe { libc::signal(signal, before) };
        }
    }
}
