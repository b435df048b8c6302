//! CRIU cannot dump a process whose session has no number in its pid namespace. `nsenter` and `unshare` leave a
//! command so, as does an init that starts no session.

use std::fs::File;

use anyhow::bail;

use super::failure::refused;
use super::process::Process;

const UNNUMBERED: i32 = 0;
const OBSTACLE: &str = "is in a session that began outside this pid namespace, which CRIU cannot dump";
const FIX: &str = "start it with `setsid --wait cuwake run --for-snapshot`";

/// Starts a session for this launch if it needs one. Where it cannot, the user learns before the model has loaded.
pub fn make_dumpable() {
    if !Process::own().is_ok_and(|us| us.session == UNNUMBERED) {
        return;
    }
    // Ctrl-C would not reach a new session.
    let has_terminal = File::open("/dev/tty").is_ok();
    if has_terminal || rustix::process::setsid().is_err() {
        tracing::warn!("this launch {OBSTACLE}; to save a snapshot, {FIX}");
    }
}

pub fn check(tree: &[Process]) -> anyhow::Result<()> {
    match tree.iter().find(|process| process.session == UNNUMBERED) {
        Some(Process { pid, command, .. }) => {
            bail!(refused(format!("pid {pid} ({command}) {OBSTACLE}; {FIX}")))
        }
        None => Ok(()),
    }
}
