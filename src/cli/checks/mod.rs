//! What is checked before a step, because the driver's worst failures are permanent.
//!
//! A check that fails is a refusal. One that cannot be made is reported, and the step goes ahead.

mod footprint;
mod host;
pub mod needs;
mod room;
mod support;

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::args::Force;
use super::gpus::{self, Gpu};
use super::target::Member;
use crate::common::settings::Settings;

pub struct Checks<'a> {
    force: Option<Force>,
    settings: &'a Settings,
    gpus: &'static [Gpu],
    unchecked: RefCell<BTreeSet<String>>,
}

impl<'a> Checks<'a> {
    pub fn new(force: Option<Force>, settings: &'a Settings) -> Self {
        gpus::forget_processes();
        Self { force, settings, gpus: gpus::all().unwrap_or_default(), unchecked: RefCell::default() }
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
        let _span = super::trace::begin("check");
        self.driver_supports(members)?;
        if self.force == Some(Force::HostMemory) { Ok(()) } else { self.host_has_room(members, going_direct) }
    }

    pub fn are_skipped(&self) -> bool {
        self.force == Some(Force::All)
    }

    pub fn unchecked(&self) -> Vec<String> {
        self.unchecked.borrow().iter().cloned().collect()
    }

    fn cannot_check(&self, what: String) {
        self.unchecked.borrow_mut().insert(what);
    }

    /// Why a process's GPU memory is unknown.
    fn blind_spot(&self) -> String {
        gpus::all().map_or_else(|error| error.to_string(), |_| "NVML does not show this process".to_owned())
    }
}
