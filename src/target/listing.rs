//! Finds processes through `/proc`, so that none depends on a file that a cleaner may remove.

use std::ffi::CStr;
use std::io;

use super::{Member, record, registry};
use crate::abi::settings::Settings;
use crate::os::process::{Environment, Process};
use crate::os::runtime_dir::user_id;

/// The name of a started snapshot's pid 1.
pub const REAPER: &CStr = c"cuwake-reaper";

/// A shell that merely exports the name is not the target.
fn is_launch_of(environment: &Environment, name: &str) -> bool {
    environment.get("CUWAKE_NAME").as_deref() == Some(name)
        && environment.get("LD_PRELOAD").is_some_and(|list| list.contains("libcuwake"))
}

fn has_our_runtime_dir(environment: &Environment) -> bool {
    environment.get("CUWAKE_RUNTIME_DIR") == std::env::var("CUWAKE_RUNTIME_DIR").ok()
}

/// Its variables are those of the launch that was saved, so only its status page has its name.
fn is_from_snapshot(process: &Process) -> io::Result<bool> {
    let is_reaper = |above: &Process| above.command.as_bytes() == REAPER.to_bytes() && above.pid != 1;
    Ok(process.ancestors()?.iter().any(is_reaper))
}

pub fn was_launched_as(process: &Process, name: &str) -> io::Result<bool> {
    Ok(is_launch_of(&process.environment()?, name))
}

/// This user's processes that were started with the shim, this name and our runtime directory.
pub fn launched_as(name: &str) -> io::Result<Vec<Process>> {
    let mut found = Vec::new();
    for process in Process::all()? {
        if process.user()? == Some(user_id()) {
            let environment = process.environment()?;
            if is_launch_of(&environment, name)
                && has_our_runtime_dir(&environment)
                && !is_from_snapshot(&process)?
            {
                found.push(process);
            }
        }
    }
    Ok(found)
}

/// The CUDA processes that `status` shows, or would if they were checkpointed: this user's with our runtime directory,
/// and for root every other user's too.
pub fn in_view(settings: &Settings) -> anyhow::Result<Vec<Member>> {
    registered_and(settings, |process| {
        let user = process.user()?;
        let is_own = user == Some(user_id());
        if !is_own && user_id() != 0 {
            return Ok(None);
        }
        let is_ours = !is_own || has_our_runtime_dir(&process.environment()?);
        if let Some(member) = if is_ours { Member::with_shim(process)? } else { None } {
            return Ok(Some(member));
        }
        let member = Member::bare(process)?;
        let is_shown =
            record::read(&member, settings).is_some() || (is_ours && process.has_restore_thread()?);
        Ok(is_shown.then_some(member))
    })
}

/// Every process with the shim, whatever its runtime directory, as far as this user may look.
pub fn with_shim(settings: &Settings) -> anyhow::Result<Vec<Member>> {
    registered_and(settings, Member::with_shim)
}

/// The same, and those without the shim.
pub fn with_cuda(settings: &Settings) -> anyhow::Result<Vec<Member>> {
    registered_and(settings, |process| match Member::with_shim(process)? {
        None if process.has_restore_thread()? => Member::bare(process).map(Some),
        member => Ok(member),
    })
}

fn registered_and(
    settings: &Settings,
    choose: impl Fn(&Process) -> io::Result<Option<Member>>,
) -> anyhow::Result<Vec<Member>> {
    let mut members = registry::members(settings)?;
    for process in Process::all()? {
        let is_listed = members.iter().any(|member| member.process.is_some() && member.pid == process.pid);
        if !is_listed && process.pid != std::process::id() as i32 {
            members.extend(choose(&process)?);
        }
    }
    Ok(members)
}
