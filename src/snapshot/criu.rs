//! Runs CRIU, without its CUDA plugin: every process is off the GPU already.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::hook::{self, Hook};
use super::privileges;
use crate::os::failure::refused;
use crate::os::process::Process;
use crate::os::{deadline, links, program};
use crate::store::manifest::Stream;

const OLDEST: [u32; 2] = [4, 2];
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);
/// For a shell's job, CRIU puts the terminal on its own stdin in this one's place.
pub const TERMINAL: &str = "tty";
const LOG: &str = "criu.log";
const NO_PLUGINS: &str = "no-plugins";
const SHARED_FLAGS: &[&str] = &[
    "--shell-job",
    "--tcp-established",
    "--skip-in-flight",
    "--network-lock=skip",
    "--file-locks",
    "--link-remap",
    "--manage-cgroups=ignore",
    "--no-default-config",
    "--log-file",
    LOG,
    "-v2",
];

/// As `criu --version` gives it, and whether it is new enough. `None` if it is not on `PATH`.
pub fn version() -> anyhow::Result<Option<(String, bool)>> {
    let mut criu = Command::new("criu");
    criu.arg("--version").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = match criu.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        spawned => spawned.context("cannot run criu")?,
    };
    let output = child.stdout.take().expect("it is piped");
    let answer = deadline::within(VERSION_TIMEOUT, || std::io::read_to_string(output));
    let _ = child.kill();
    let _ = deadline::within(VERSION_TIMEOUT, move || child.wait());
    let answer =
        answer.with_context(|| format!("`criu --version` gave no answer within {VERSION_TIMEOUT:?}"))??;
    let version = answer.lines().find_map(|line| line.strip_prefix("Version: "));
    let version = version.context("`criu --version` names no version")?.trim().to_owned();
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    Ok(Some((version, numbers[..] >= OLDEST[..])))
}

pub fn check() -> anyhow::Result<()> {
    match version().map_err(|error| refused(format!("{error:#}; check the criu that is first on PATH")))? {
        None => bail!(refused("snapshots need CRIU 4.2 or later on PATH")),
        Some((version, false)) => {
            bail!(refused(format!("snapshots need CRIU 4.2 or later, and this is {version}")))
        }
        Some(_) => privileges::lacking().map_or(Ok(()), |why| Err(refused(why))),
    }
}

/// The standard streams of `root` that lead outside its tree, and what CRIU must be told of them for the dump.
pub fn streams_of(root: &Process) -> anyhow::Result<(Vec<Stream>, Vec<String>)> {
    let describe = |descriptor: u8, (about, link): (fs::Metadata, PathBuf)| {
        let (kind, inode, link) = (about.file_type(), about.ino(), link.to_string_lossy().into_owned());
        let (resource, external) = if link.starts_with("pipe:") {
            (link, None)
        } else if kind.is_socket() {
            (link, Some(format!("unix[{inode}]")))
        } else if kind.is_char_device() {
            (link.starts_with("/dev/pts/").then(|| TERMINAL.to_owned())?, None)
        } else {
            // By its path, since CRIU would compare an "external" file's size and mode with its replacement's.
            (link.strip_prefix('/')?.trim_end_matches(" (deleted)").to_owned(), None)
        };
        Some((Stream { descriptor, resource }, external))
    };
    let mut found: Vec<(Stream, _)> = Vec::new();
    for descriptor in [1, 2, 0] {
        let path = root.dir().join(format!("fd/{descriptor}"));
        let open = links::unless_gone(&path, |path| Ok((fs::metadata(path)?, fs::read_link(path)?)))?;
        if let Some(new) = open.and_then(|open| describe(descriptor, open))
            && found.iter().all(|(old, _)| old.resource != new.0.resource)
        {
            found.push(new);
        }
    }
    let externals = found.iter().filter_map(|(_, external)| external.clone()).collect();
    Ok((found.into_iter().map(|(stream, _)| stream).collect(), externals))
}

fn command(action: &str, dir: &Path) -> anyhow::Result<Command> {
    let mut criu = Command::new("criu");
    criu.arg(action)
        .args(SHARED_FLAGS)
        .arg("--images-dir")
        .arg(dir)
        .arg("--libdir")
        .arg(dir.join(NO_PLUGINS));
    criu.arg("--action-script")
        .arg(program::own_program()?)
        .env(hook::VARIABLE, dir)
        .env_remove("LD_PRELOAD");
    Ok(criu)
}

/// Calls `while_frozen` once the tree is dumped. The tree runs on afterwards, even if we are killed meanwhile or stop
/// waiting.
pub fn dump<T>(
    root: &Process,
    externals: &[String],
    dir: &Path,
    timeout: Duration,
    while_frozen: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let (mut criu, hook, mut outcome) = (command("dump", dir)?, Hook::listen(dir)?, None);
    criu.args(["--leave-running", "--ghost-limit=1G", "--tree", &root.pid.to_string()]);
    criu.args(externals.iter().map(|external| format!("--external={external}")));
    // Ctrl-C must not stop CRIU while its own code is inside the processes.
    std::os::unix::process::CommandExt::process_group(&mut criu, 0);
    let wait = |mut child: Child| {
        let overrun = format!(
            "it has not ended within {timeout:?}, and is left running as pid {}, since killing it could harm the target; raise --timeout",
            child.id()
        );
        let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let deadline = Instant::now() + timeout;
        match hook.wait(exit, deadline)? {
            Some(held) => outcome = Some(while_frozen().and_then(|found| held.go_on().map(|()| found))),
            None => ensure!(Instant::now() < deadline, overrun),
        }
        Ok(deadline::within(timeout, move || child.wait()).context(overrun)??)
    };
    let dumped =
        run(criu.stdin(Stdio::null()).stdout(Stdio::null()), dir, wait).context("CRIU cannot dump it");
    let found = outcome.transpose()?;
    dumped.and(found.context("CRIU has not run its action script"))
}

/// The tree gets our own standard streams, and `terminal` if it had one. `Reaper::begin` has the deadline.
pub fn restore(streams: &[Stream], terminal: Option<OwnedFd>, dir: &Path) -> anyhow::Result<()> {
    let mut criu = command("restore", dir)?;
    criu.arg("--restore-detached").stdin(terminal.map_or_else(Stdio::null, Stdio::from));
    let (input, output, errors) = (std::io::stdin(), std::io::stdout(), std::io::stderr());
    // Copies, since CRIU closes each one that it has taken.
    let mut copies = Vec::new();
    for Stream { descriptor, resource } in streams.iter().filter(|stream| stream.resource != TERMINAL) {
        let copy =
            rustix::io::dup([input.as_fd(), output.as_fd(), errors.as_fd()][usize::from(*descriptor)])?;
        criu.arg(format!("--inherit-fd=fd[{}]:{resource}", copy.as_raw_fd()));
        copies.push(copy);
    }
    run(&mut criu, dir, |mut child| Ok(child.wait()?)).context("CRIU cannot restore it")
}

fn run(
    criu: &mut Command,
    dir: &Path,
    wait: impl FnOnce(Child) -> anyhow::Result<ExitStatus>,
) -> anyhow::Result<()> {
    fs::create_dir(dir.join(NO_PLUGINS))?;
    let status = wait(criu.spawn()?)?;
    fs::remove_dir(dir.join(NO_PLUGINS))?;
    let log = fs::read(dir.join(LOG)).unwrap_or_default();
    let _ = fs::remove_file(dir.join(LOG));
    if status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&log);
    let errors: Vec<_> = log
        .lines()
        .filter(|line| line.contains("Error") && !line.contains("RLIMIT_NOFILE for self"))
        .map(str::trim)
        .collect();
    bail!("{status}\n  {}", errors[errors.len().saturating_sub(8)..].join("\n  "))
}
