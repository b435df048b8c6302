//! What is checked before a step, because the driver's worst failures are permanent.
//!
//! A check that fails is a refusal, and so is one that an error keeps from being made.

mod capacity;
mod device_map;
mod footprint;
mod host;
mod job;
mod peers;
mod requirement;
mod support;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use anyhow::anyhow;
use tracing::info_span;

pub use self::capacity::Requirements;
use super::options::Force;
use crate::abi::cuda::Uuid;
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::gpu::Gpus;
use crate::os::failure::{is_refusal, refused};
use crate::target::Member;

pub struct Checks<'a> {
    force: Option<Force>,
    settings: &'a Settings,
    /// For each call that asks about a GPU.
    limit: Duration,
    gpus: OnceCell<Gpus>,
    unchecked: RefCell<BTreeSet<String>>,
    could_stream: Cell<bool>,
    streams: Cell<bool>,
    /// GPU memory that is in use now, and counts as free.
    pub freed_by_restore: Vec<(Uuid, u64)>,
}

/// Makes a check. An error in it becomes a refusal that names it, and `flag` as the way past.
fn or_refuse<T>(
    what: impl Display,
    flag: &str,
    check: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    check().map_err(|error| match is_refusal(&error) {
        true => error,
        false => refused(format!(
            "cannot check {what}: {error:#}.\n  Put that right, or skip the check with {flag}, at the risk of losing the process."
        )),
    })
}

/// True if the direct engine holds the member, or is about to.
fn goes_direct(member: &Member, going_direct: &[&Member]) -> bool {
    member.field(Field::DirectHeld) != 0 || going_direct.iter().any(|other| std::ptr::eq(*other, member))
}

impl<'a> Checks<'a> {
    pub fn new(force: Option<Force>, limit: Duration, settings: &'a Settings) -> Self {
        let (gpus, unchecked, could_stream, streams, freed_by_restore) = Default::default();
        Self { force, settings, limit, gpus, unchecked, could_stream, streams, freed_by_restore }
    }

    fn opened(&self) -> anyhow::Result<&Gpus> {
        match self.gpus.get() {
            Some(gpus) => Ok(gpus),
            None => Gpus::open(self.limit).map(|gpus| self.gpus.get_or_init(|| gpus)),
        }
    }

    pub fn gpus(&self) -> anyhow::Result<&Gpus> {
        Some(self.opened()?)
            .filter(|gpus| !gpus.are_absent())
            .ok_or_else(|| anyhow!("this command sees no GPU"))
    }

    /// True if this command sees no GPU, and the member's shim can say what the checks need in its place.
    fn relies_on_shim(&self, member: &Member) -> anyhow::Result<bool> {
        Ok((member.field(Field::GpuBytes) > 0 || !member.may_have_context()) && self.opened()?.are_absent())
    }

    /// Made before the lock, and again after it, when nothing can change any more.
    pub fn before_checkpoint(&self, members: &[&Member]) -> anyhow::Result<()> {
        self.before_lock(members, &[])
    }

    /// The lock will show how much host memory the direct engine needs in `going_direct`, so none is counted yet.
    pub fn before_lock(&self, members: &[&Member], going_direct: &[&Member]) -> anyhow::Result<()> {
        if self.are_skipped() || members.is_empty() {
            return Ok(());
        }
        info_span!("check").in_scope(|| self.at_one_moment(|| self.check_each(members, going_direct)))
    }

    /// As `Gpus::at_one_moment`. If they cannot be opened, `work` finds that out.
    pub fn at_one_moment<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.opened() {
            Ok(gpus) => gpus.at_one_moment(work),
            Err(_) => work(),
        }
    }

    fn check_each(&self, members: &[&Member], going_direct: &[&Member]) -> anyhow::Result<()> {
        for member in members {
            or_refuse(format_args!("that the driver can bring {member} back"), "--force", || {
                self.driver_supports(member, goes_direct(member, going_direct))?;
                self.ranks_can_take_turns(member, members)
            })?;
        }
        if self.force == Some(Force::HostMemory) {
            return Ok(());
        }
        or_refuse("host memory", "--force=host-memory", || self.host_has_room(members, going_direct))
    }

    pub fn are_skipped(&self) -> bool {
        self.force == Some(Force::All)
    }

    pub fn unchecked(&self) -> Vec<String> {
        self.unchecked.borrow().iter().cloned().collect()
    }

    /// Only for what nothing on this host could ever show. The step goes ahead, and the report says so.
    fn note_unchecked(&self, what: String) {
        self.unchecked.borrow_mut().insert(what);
    }
}
