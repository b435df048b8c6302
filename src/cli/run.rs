//! `cuwake run`: becomes the program, with the shim preloaded.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::{env, process};

use super::args::Run;
use super::failure::{Failure, refused};
use super::{compat, embedded, output, snapshot, store, target};
use crate::common::runtime_dir;
use crate::common::settings::{COMMAND_PID, Settings, VARIABLES};

pub fn run(arguments: Run) -> anyhow::Result<()> {
    let flags = [
        ("CUWAKE_NAME", arguments.name),
        ("CUWAKE_ENGINE", arguments.engine),
        ("CUWAKE_POOL", arguments.pool),
    ];
    let flags: Vec<_> = flags.into_iter().filter_map(|(variable, value)| Some((variable, value?))).collect();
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

    if arguments.for_snapshot {
        snapshot::io_uring::deny()?;
        snapshot::session::make_dumpable();
    }
    let preload = with_shim(&embedded::shim()?, &env::var_os("LD_PRELOAD").unwrap_or_default());
    let (program, rest) = (&arguments.command[0], &arguments.command[1..]);
    let cause = process::Command::new(program)
        .args(rest)
        .envs(flags)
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
            && name != compat::FORCE_VARIABLE
            && !VARIABLES.contains(&&*name)
            && !store::VARIABLES.contains(&&*name)
        {
            output::remark(format_args!(
                "warning: {name} is not a setting; those are {}",
                VARIABLES.join(", ")
            ));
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
