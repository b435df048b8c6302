//! The processes of one launch with `CUWAKE_IDLE` that have a context. The others hold no GPU memory, and are left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Context;

use crate::abi::cuda::{State, Uuid};
use crate::abi::idle::Idleness;
use crate::abi::page::{Field, Note};
use crate::abi::protocol::{Reply, Request};
use crate::abi::settings::Settings;
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::stored;
use crate::ops::transaction::Transaction;
use crate::os::process::Process;
use crate::os::runtime_dir::user_id;
use crate::target::{Member, PROMPTLY, Target, registry};

pub struct Group {
    pub id: u64,
    pub target: Target,
    /// The least of any member.
    pub time_idle: Duration,
    /// When the first of its members began to wait for GPU memory.
    pub waiting_since: Option<u64>,
}

fn idleness_of(member: &Member) -> Option<Idleness> {
    let may_have_it =
        member.user == user_id() && member.field(Field::DirectEngine) != 0 && member.may_have_context();
    let mut connection = (may_have_it && !member.is_stopped()).then(|| member.connect())??;
    match connection.call(&Request::Idleness, PROMPTLY, || true) {
        Ok(Reply::Idleness(idleness)) => Some(idleness),
        _ => None,
    }
}

impl Group {
    /// The group `id`, and this user's others. The shim that runs this command is found even if its socket has moved.
    pub fn find(id: u64, settings: &Settings) -> anyhow::Result<(Option<Self>, Vec<Self>)> {
        let mut members = registry::members(settings)?;
        if let Some(parent) = Process::find(Process::own()?.parent)?
            .filter(|it| members.iter().all(|member| member.pid != it.pid))
        {
            members.extend(Member::with_shim(&parent)?);
            members.sort_by(|a, b| a.lock_order().cmp(&b.lock_order()));
        }
        let mut groups = BTreeMap::<u64, Self>::new();
        for (Idleness { group: id, idle_ms, waiting_since }, member) in
            members.into_iter().filter_map(|it| Some((idleness_of(&it)?, it)))
        {
            let group = groups.entry(id).or_insert_with(|| {
                let label = member.name().unwrap_or_else(|| member.to_string());
                let target = Target { label, members: Vec::new(), roots: Vec::new() };
                Self { id, target, time_idle: Duration::MAX, waiting_since: None }
            });
            group.time_idle = group.time_idle.min(Duration::from_millis(idle_ms));
            group.waiting_since =
                group.waiting_since.into_iter().chain((waiting_since > 0).then_some(waiting_since)).min();
            group.target.members.push(member);
        }
        Ok((groups.remove(&id), groups.into_values().collect()))
    }

    /// `None` if no member is left.
    pub fn only(mut self, is_kept: impl Fn(&Member) -> bool) -> Option<Self> {
        self.target.members.retain(is_kept);
        (!self.target.members.is_empty()).then_some(self)
    }

    pub fn gpus(&self) -> BTreeSet<Uuid> {
        self.target.members.iter().filter_map(Member::page).flat_map(|page| page.gpus()).collect()
    }

    /// Returns false if it is not idle, or a person has checkpointed some of it.
    pub fn leave(&self, idle_for: Duration, settings: &Settings) -> anyhow::Result<bool> {
        if self.time_idle < idle_for {
            return Ok(false);
        }
        let leave = || {
            let mut transaction =
                Transaction::begin(&self.target, Options::default(), Duration::ZERO, settings)?;
            let sleep = Request::Sleep { idle_ms: idle_for.as_millis() as u64 };
            for handle in &mut transaction.handles {
                let sleeps_already =
                    stored::is_off_gpu(handle.member) && handle.member.has_note(Note::WakesByItself);
                let may_ask = !handle.is_outside() && (sleeps_already || handle.is(State::Running));
                if !may_ask || handle.request(&sleep, PROMPTLY)? != Reply::Done {
                    return Ok(false);
                }
            }
            transaction.checkpoint_or_stream(Amount::Everything, None).map(|_| true)
        };
        leave().with_context(|| format!("{} is idle, but stays on the GPU", self.target.label))
    }

    pub fn wake(&self, settings: &Settings) -> anyhow::Result<()> {
        let options = Options { needs_images: true, may_stream: true, ..Options::default() };
        let mut transaction = Transaction::begin(&self.target, options, Duration::ZERO, settings)?;
        // A person may have asked for the checkpoint while this waited for the locks.
        let still_sleeps = self.target.members.iter().all(|member| member.has_note(Note::WakesByItself));
        if still_sleeps { transaction.restore(&RestoreOptions::default()) } else { Ok(()) }
    }
}
