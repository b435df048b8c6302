//! Refuses to move a process without those that it shares memory with.

use anyhow::bail;

use super::{Checks, or_refuse};
use crate::abi::page::Field;
use crate::abi::peer::Peer;
use crate::os::failure::refused;
use crate::target::{Member, Target, listing};

impl Checks<'_> {
    pub fn has_its_peers(
        &self,
        target: &Target,
        member: &Member,
        peers: impl FnOnce() -> anyhow::Result<Vec<Peer>>,
    ) -> anyhow::Result<()> {
        if self.are_skipped() {
            return Ok(());
        }
        or_refuse(format_args!("which processes share memory with {member}"), "--force", || {
            for Peer { id, has_exited } in peers()? {
                let is_peer = |other: &Member| other.field(Field::PeerId) == id.0;
                if has_exited {
                    bail!(refused(format!(
                        "{member} has imported memory from pid {}, which has exited, so nothing could save it.\n  \
                         Have it release that memory.",
                        id.pid()
                    )));
                } else if !target.members.iter().any(is_peer) {
                    // Where it can be found, it is named by the pid that this command sees.
                    let found = listing::with_cuda(self.settings).into_iter().flatten().find(is_peer);
                    let peer = found.map_or_else(|| format!("pid {}", id.pid()), |peer| peer.to_string());
                    bail!(refused(format!(
                        "{member} shares GPU memory with {peer}, which is not in {}.\n  \
                         They move together: give the pid of a process that started both.",
                        target.label
                    )));
                }
            }
            Ok(())
        })
    }
}
