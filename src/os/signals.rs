//! Keeps Ctrl-C from stranding a lock on a process that has no shim to undo it.

const POLITE_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// While this lives, those of them that would kill us are ignored. Every step has a deadline, so that is not for long.
pub struct Uninterrupted(Vec<i32>);

impl Uninterrupted {
    pub fn begin() -> Self {
        // SAFETY: zeros are a valid action, the first call only reads the current one, and ignoring runs no code.
        let ignore_if_deadly = |signal: &i32| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(*signal, std::ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_DFL && libc::signal(*signal, libc::SIG_IGN) == libc::SIG_DFL
        };
        Self(POLITE_SIGNALS.into_iter().filter(ignore_if_deadly).collect())
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        for signal in &self.0 {
            // SAFETY: this is the disposition that the signal had.
            unsafe { libc::signal(*signal, libc::SIG_DFL) };
        }
    }
}
