//! The capabilities that every save and start needs. `docs/snapshots.md` says what each is for.

use rustix::thread::{CapabilitySet, capabilities};

use crate::os::runtime_dir::user_id;

const NEEDED: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SYS_TIME);

/// What this command lacks, with the fix.
pub fn lacking() -> Option<String> {
    if user_id() != 0 {
        return Some("CRIU needs root; run this as root".to_owned());
    }
    let own = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let names = Vec::from_iter(NEEDED.difference(own).iter_names().map(|(name, _)| name));
    if !names.is_empty() {
        return Some(format!("CRIU lacks the capabilities {}; add them to this container", names.join(", ")));
    }
    let is_filtered =
        procfs::process::Process::myself().and_then(|us| us.status()).is_ok_and(|it| it.seccomp > Some(0));
    is_filtered.then(|| {
        "CRIU cannot run under a seccomp filter; make this container's profile unconfined, and run this outside \
         `cuwake run --for-snapshot`"
            .to_owned()
    })
}
