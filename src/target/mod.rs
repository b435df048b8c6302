//! Turns a name or a pid into the CUDA processes that it stands for.

mod connection;
pub mod listing;
mod member;
pub mod record;
pub mod registry;
pub mod stats;

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;

use anyhow::{Context, anyhow, bail, ensure};

pub use self::connection::Connection;
pub use self::member::{Member, PROMPTLY};
use crate::abi::page::Field;
use crate::abi::settings::Settings;
use crate::os::failure::is_refusal;
use crate::os::process::Process;
use crate::os::runtime_dir::{self, user_id};

/// The name of a command that a shim has run. It lies below the target and uses NVML, and is no part of the target.
pub const IDLE_STEP: &CStr = c"cuwake-idle";
/// Before a pid, it leaves out the processes below.
const ALONE: char = '@';

pub struct Target {
    pub label: String,
    /// In `lock_order`.
    pub members: Vec<Member>,
    /// The target is these and all below them. One may lie below another.
    pub roots: Vec<Process>,
}

impl Target {
    pub fn find(label: &str, settings: &Settings) -> anyhow::Result<Self> {
        let target = Self::find_even_without_cuda(label, settings)?;
        if target.members.is_empty() {
            bail!(
                "no process of {label} has started CUDA; if it is still starting, try again when it is ready"
            );
        }
        Ok(target)
    }

    pub fn find_even_without_cuda(label: &str, settings: &Settings) -> anyhow::Result<Self> {
        let mut registered = registry::members(settings)?;
        let pid = label.strip_prefix(ALONE).unwrap_or(label);
        let (roots, mut members) =
            if pid.bytes().all(|byte| byte.is_ascii_digit()) && !pid.is_empty() {
                let root = pid.parse().map_or(Ok(None), Process::owning)?;
                (
                    vec![root.with_context(|| {
                        format!("there is no process {pid}; `cuwake status` lists targets")
                    })?],
                    Vec::new(),
                )
            } else {
                named(label, &mut registered, settings)?
            };

        for process in if pid == label { Process::trees(roots.clone())? } else { roots.clone() } {
            let is_it =
                |member: &Member| member.process.as_ref().is_some_and(|known| known.pid == process.pid);
            if members.iter().any(is_it)
                || process.pid == std::process::id() as i32
                || process.command.as_bytes() == IDLE_STEP.to_bytes()
            {
                continue;
            }
            let listed = registered.extract_if(.., |member| is_it(member)).next();
            members.extend(listed.map_or_else(|| Member::if_cuda(&process), |member| Ok(Some(member)))?);
        }
        members.sort_by(|a, b| a.lock_order().cmp(&b.lock_order()));
        Ok(Self { label: label.to_owned(), members, roots })
    }

    /// For the metrics.
    pub fn count_if_refused(&self, error: &anyhow::Error) {
        if is_refusal(error) {
            let keeper =
                self.members.iter().max_by_key(|member| (member.page().is_some(), member.may_have_context()));
            keeper.and_then(Member::page).inspect(|page| page.add(Field::Refusals, 1));
        }
    }
}

/// The roots of that name, and the members that carry it. Each user has names of their own; root, lacking such a
/// target, means the one other user's in this runtime directory.
fn named(
    name: &str,
    registered: &mut Vec<Member>,
    settings: &Settings,
) -> anyhow::Result<(Vec<Process>, Vec<Member>)> {
    let known: Vec<_> = registered.iter().filter_map(Member::name).collect();
    let is_named = |member: &Member| member.name().as_deref() == Some(name);
    let mut users: BTreeSet<_> =
        registered.iter().filter(|member| is_named(member)).map(|member| member.user).collect();
    if !users.contains(&user_id()) {
        // Its socket may be gone, or it may not have started CUDA yet.
        let launched = listing::launched_as(name)?;
        if !launched.is_empty() {
            return Ok((launched, Vec::new()));
        }
        ensure!(
            users.len() < 2,
            "several users have a target named {name:?}; give a pid from `cuwake status`"
        );
    }
    let user =
        users.take(&user_id()).or(users.pop_first()).ok_or_else(|| unknown_name(name, known, settings))?;
    let members: Vec<_> =
        registered.extract_if(.., |member| member.user == user && is_named(member)).collect();
    let roots =
        members.iter().filter_map(|member| member.process.clone()).map(|process| launcher(process, name));
    Ok((roots.collect::<io::Result<_>>()?, members))
}

/// The highest ancestor that was started under this name, which may be a script with no CUDA of its own.
fn launcher(mut process: Process, name: &str) -> io::Result<Process> {
    for ancestor in process.ancestors()? {
        if !listing::was_launched_as(&ancestor, name)? {
            break;
        }
        process = ancestor;
    }
    Ok(process)
}

/// A process of this user's, outside our own launch, that already goes by this name.
pub fn holder_of_name(name: &str, settings: &Settings) -> anyhow::Result<Option<i32>> {
    let own_launch: Vec<_> =
        Process::trees(vec![launcher(Process::own()?, name)?])?.iter().map(|process| process.pid).collect();
    // Root starts every snapshot, whoever its processes belong to.
    let is_started = |member: &Member| {
        let dir = member.socket.as_deref().and_then(|socket| socket.parent()?.file_name()?.to_str());
        dir.is_some_and(|dir| dir.starts_with(registry::STARTED))
    };
    let registered = registry::members(settings)?.into_iter().filter(|member| {
        member.name().as_deref() == Some(name) && (member.user == user_id() || is_started(member))
    });
    let holders = registered.map(|member| (member.pid, member.process.is_some()));
    let mut holders =
        holders.chain(listing::launched_as(name)?.into_iter().map(|process| (process.pid, true)));
    Ok(holders.find(|(pid, is_visible)| !(*is_visible && own_launch.contains(pid))).map(|(pid, _)| pid))
}

fn unknown_name(name: &str, mut known: Vec<String>, settings: &Settings) -> anyhow::Error {
    known.sort();
    known.dedup();
    let dir = runtime_dir::path(settings);
    let advice = match &known[..] {
        [] if std::fs::read_dir(&dir).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) => {
            "it belongs to another user, so run this as that user or as root".to_owned()
        }
        [] => "start one with `cuwake run --name`, or give a pid".to_owned(),
        known => format!("the names there are {}", known.join(", ")),
    };
    anyhow!("no target is named {name:?} in {}; {advice}", dir.display())
}
