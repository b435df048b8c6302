//! Becomes a program, with the shim preloaded.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::{env, process};

use super::embedded;
use super::options::FORCE_VARIABLE;
use crate::abi::idle::{GROUP_VARIABLE, PROGRAM_VARIABLE};
use crate::abi::settings::{COMMAND_PID, Settings, VARIABLES};
use crate::os::failure::{Failure, refused};
use crate::os::{io_uring, runtime_dir, session};
use crate::{store, target};

/// The first four override the variables of the same name.
#[derive(Default)]
pub struct LaunchOptions {
    pub name: Option<String>,
    pub engine: Option<String>,
    pub pool: Option<String>,
    pub idle: Option<String>,
    /// Make this launch one that CRIU can dump.
    pub for_snapshot: bool,
    pub command: Vec<OsString>,
    pub more_variables: Vec<(OsString, OsString)>,
}

impl LaunchOptions {
    /// The settings that it overrides.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let flags = [
            ("CUWAKE_NAME", &self.name),
            ("CUWAKE_ENGINE", &self.engine),
            ("CUWAKE_POOL", &self.pool),
            ("CUWAKE_IDLE", &self.idle),
        ];
        flags.into_iter().filter_map(|(variable, value)| Some((variable, value.clone()?))).collect()
    }
}

pub fn run(mut arguments: LaunchOptions) -> anyhow::Result<Infallible> {
    let flags = arguments.variables();
    let flag =
        |wanted: &str| flags.iter().find(|(variable, _)| *variable == wanted).map(|(_, value)| value.into());
    let (settings, bad) = Settings::read(|variable| flag(variable).or_else(|| env::var_os(variable)));
    if !bad.is_empty() {
        return Err(Failure::Usage(bad.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")).into());
    }
    warn_of_unknown_variables();
    runtime_dir::prepare(&settings)?;
    if let Some(name) = &settings.name
        && let Some(pid) = target::holder_of_name(name, &settings)?
    {
        return Err(refused(format!("the name {name} is taken by pid {pid}; choose another")));
    }

    if settings.idle.is_some() {
        let group = RandomState::new().hash_one(process::id()).to_string();
        arguments.more_variables.extend([
            (GROUP_VARIABLE.into(), group.into()),
            (PROGRAM_VARIABLE.into(), env::current_exe()?.into()),
        ]);
    }
    if arguments.for_snapshot {
        io_uring::deny()?;
        session::make_dumpable();
    }
    let preload = with_shim(&embedded::shim()?, &env::var_os("LD_PRELOAD").unwrap_or_default());
    let (program, rest) = (&arguments.command[0], &arguments.command[1..]);
    let cause = process::Command::new(program)
        .args(rest)
        .envs(flags)
        .envs(arguments.more_variables)
        .env_remove(COMMAND_PID)
        .env("LD_PRELOAD", preload)
        .exec();
    Err(Failure::CannotRun { program: program.display().to_string(), cause }.into())
}

/// Only a warning: Kubernetes sets `CUWAKE_PORT` and the like for a service of that name.
fn warn_of_unknown_variables() {
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CUWAKE_")
            && !name.starts_with("CUWAKE_SIM_")
            && name != FORCE_VARIABLE
            && !VARIABLES.contains(&&*name)
            && !store::VARIABLES.contains(&&*name)
        {
            tracing::warn!("{name} is not a setting; those are {}", VARIABLES.join(", "));
        }
    }
}

/// The entries of an `LD_PRELOAD` list, less any build of the shim.
pub fn other_preloads(list: &OsStr) -> Vec<&OsStr> {
    let entries = list.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    entries.filter(|entry| !entry.is_empty() && !Path::new(entry).ends_with(embedded::SHIM_FILE)).collect()
}

/// The shim goes first, so that it sees `dlsym` before another preload answers it.
pub fn with_shim(shim: &Path, list: &OsStr) -> OsString {
    [vec![shim.as_os_str()], other_preloads(list)].concat().join(OsStr::new(":"))
}
