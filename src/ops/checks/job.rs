//! Refuses to move part of a driver job. Its processes may share memory, and one that comes back without the others
//! is lost.

use anyhow::bail;

use super::{Checks, or_refuse};
use crate::os::failure::refused;
use crate::target::{Member, Target, listing};

impl Checks<'_> {
    pub fn has_whole_jobs(&self, target: &Target) -> anyhow::Result<()> {
        if self.are_skipped() {
            return Ok(());
        }
        or_refuse(format_args!("that {} is a whole job", target.label), "--force", || {
            for member in target.members.iter().filter(|member| member.is_in_job()) {
                // The first release's shim does not say, and a process that retitles itself loses the variable.
                let Some(job) = member.job()? else {
                    self.leave_job_to_caller(member);
                    continue;
                };
                for other in listing::with_cuda(self.settings)? {
                    let is_outside =
                        target.members.iter().all(|member| member.lock_order() != other.lock_order());
                    if is_outside && are_neighbours(member, &other) && other.job()? == Some(job) {
                        bail!(refused(format!(
                            "{other} is in the same driver job as {member}, and not in {}.\n  \
                             A job moves as a whole: give the pid of the process that started it.",
                            target.label
                        )));
                    }
                }
            }
            Ok(())
        })
    }

    /// cuda-checkpoint's flags take one process, so their caller goes through a job itself.
    pub fn leave_job_to_caller(&self, member: &Member) {
        if member.is_in_job() {
            self.note_unchecked(format!("that the rest of the job of {member} moves with it"));
        }
    }
}

/// A job's file is named by a path, which may be the same in another container.
fn are_neighbours(a: &Member, b: &Member) -> bool {
    let namespace = |member: &Member| std::fs::read_link(member.process.as_ref()?.dir().join("ns/pid")).ok();
    a.user == b.user && namespace(a).zip(namespace(b)).is_none_or(|(a, b)| a == b)
}
