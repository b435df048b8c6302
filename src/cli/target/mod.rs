//! Turns a name or a pid into the CUDA processes that it stands for.

mod connection;
mod member;
mod process;
pub mod registry;

use anyhow::{anyhow, bail};

pub use self::connection::Connection;
pub use self::member::{Member, PROMPTLY};
pub use self::process::{Process, pid_namespace};
use super::failure::is_refusal;
use crate::common::page::Field;
use crate::common::runtime_dir;
use crate::common::settings::Settings;

pub struct Target {
    pub label: String,
    /// In `turn_order`.
    pub members: Vec<Member>,
    /// The target is these and all below them. One may lie below another.
    pub roots: Vec<Process>,
}

impl Target {
    pub fn find(label: &str, settings: &Settings) -> anyhow::Result<Self> {
        let mut registered = registry::members(settings);
        let (roots, mut members) = if label.bytes().all(|byte| byte.is_ascii_digit()) && !label.is_empty() {
            let root = label.parse().ok().and_then(Process::owning);
            (
                vec![
                    root.ok_or_else(|| {
                        anyhow!("there is no process {label}; `cuwake status` lists targets")
                    })?,
                ],
                Vec::new(),
            )
        } else {
            let known: Vec<_> = registered.iter().filter_map(Member::name).collect();
            let named: Vec<_> =
                registered.extract_if(.., |member| member.name().as_deref() == Some(label)).collect();
            let mut roots: Vec<_> =
                named.iter().filter_map(|member| Some(launcher(member.process.clone()?, label))).collect();
            if named.is_empty() {
                // Its socket may be gone, or it may not have started CUDA yet.
                roots = launched_as(label);
                if roots.is_empty() {
                    return Err(unknown_name(label, known, settings));
                }
            }
            (roots, named)
        };

        for process in Process::trees(roots.clone()) {
            let is_it =
                |member: &Member| member.process.as_ref().is_some_and(|known| known.pid == process.pid);
            if members.iter().any(is_it) || process.pid == std::process::id() as i32 {
                continue;
            }
            let with_shim = registered
                .extract_if(.., |member| is_it(member))
                .next()
                .or_else(|| Member::with_shim(&process));
            members
                .extend(with_shim.map_or_else(|| Member::without_shim(&process), |member| Ok(Some(member)))?);
        }
        if members.is_empty() {
            bail!(
                "no process of {label} has started CUDA; if it is still starting, try again when it is ready"
            );
        }
        members.sort_by(|a, b| a.turn_order().cmp(&b.turn_order()));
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

pub fn has_name(process: &Process, name: &str) -> bool {
    process.variable("CUWAKE_NAME").as_deref() == Some(name)
}

/// The highest ancestor that was started under this name, which may be a script with no CUDA of its own.
fn launcher(process: Process, name: &str) -> Process {
    let ancestors = process.clone().ancestry().skip(1);
    ancestors.take_while(|parent| has_name(parent, name) && has_shim(parent)).last().unwrap_or(process)
}

/// A shell that merely exports the name is not the target.
fn has_shim(process: &Process) -> bool {
    process.variable("LD_PRELOAD").is_some_and(|list| list.contains("libcuwake"))
}

/// The processes that were started with the shim and our runtime directory.
fn launched() -> impl Iterator<Item = Process> {
    let dir = std::env::var("CUWAKE_RUNTIME_DIR").ok();
    let is_ours = move |process: &Process| {
        process.variable("CUWAKE_RUNTIME_DIR") == dir
            && (dir.is_some() || process.user() == Some(runtime_dir::user_id()))
    };
    Process::all().into_iter().filter(has_shim).filter(is_ours)
}

fn launched_as(name: &str) -> Vec<Process> {
    launched().filter(|process| has_name(process, name)).collect()
}

/// Every process with the shim, even one whose socket a cleaner has removed.
pub fn all_members(settings: &Settings) -> Vec<Member> {
    registered_and(launched(), settings)
}

/// The same, whatever its runtime directory, as far as this user may look.
pub fn members_on_host(settings: &Settings) -> Vec<Member> {
    registered_and(Process::all().into_iter(), settings)
}

fn registered_and(others: impl Iterator<Item = Process>, settings: &Settings) -> Vec<Member> {
    let mut members = registry::members(settings);
    let is_listed = |process: &Process| {
        members.iter().any(|member| member.process.is_some() && member.pid == process.pid)
    };
    let unlisted: Vec<_> = others
        .filter(|process| !is_listed(process))
        .filter_map(|process| Member::with_shim(&process))
        .collect();
    members.extend(unlisted);
    members
}

/// A process outside our own launch that already goes by this name.
pub fn holder_of_name(name: &str, settings: &Settings) -> Option<i32> {
    let own = Process::own()?;
    let own_launch: Vec<_> =
        Process::trees(vec![launcher(own, name)]).iter().map(|process| process.pid).collect();
    let registered =
        registry::members(settings).into_iter().filter(|member| member.name().as_deref() == Some(name));
    let holders = registered.map(|member| (member.pid, member.process.is_some()));
    let mut holders = holders.chain(launched_as(name).into_iter().map(|process| (process.pid, true)));
    holders.find(|(pid, is_visible)| !(*is_visible && own_launch.contains(pid))).map(|(pid, _)| pid)
}

fn unknown_name(name: &str, mut known: Vec<String>, settings: &Settings) -> anyhow::Error {
    known.sort();
    known.dedup();
    let dir = runtime_dir::path(settings);
    let advice = match &known[..] {
        [] if std::fs::read_dir(&dir)
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied) =>
        {
            "it belongs to another user, so run this as that user or as root".to_owned()
        }
        [] => "start one with `cuwake run --name`, or give a pid".to_owned(),
        known => format!("the names there are {}", known.join(", ")),
    };
    anyhow!("no target is named {name:?} in {}; {advice}", dir.display())
}
