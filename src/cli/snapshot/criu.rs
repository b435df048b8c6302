//! Runs CRIU, without its CUDA plugin: every process is off the GPU already.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, bail};

use super::shared_memory;
use crate::cli::failure::refused;
use crate::cli::store::manifest::Stream;
use crate::cli::target::Process;
use crate::common::runtime_dir::user_id;

const OLDEST: [u32; 2] = [4, 2];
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
pub fn version() -> Option<(String, bool)> {
    let answer = Command::new("criu").arg("--version").output().ok()?.stdout;
    let version = String::from_utf8_lossy(&answer)
        .lines()
        .find_map(|line| line.strip_prefix("Version: "))?
        .trim()
        .to_owned();
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    Some((version, numbers[..] >= OLDEST[..]))
}

pub fn check() -> anyhow::Result<()> {
    match version() {
        None => bail!(refused("snapshots need CRIU 4.2 or later on PATH")),
        Some((version, false)) => {
            bail!(refused(format!("snapshots need CRIU 4.2 or later, and this is {version}")))
        }
        Some(_) if user_id() != 0 => bail!(refused("CRIU needs root; run this as root")),
        Some(_) => Ok(()),
    }
}

/// The standard streams of `root` that lead outside its tree, and what CRIU must be told of them for the dump.
pub fn streams_of(root: &Process) -> (Vec<Stream>, Vec<String>) {
    let describe = |descriptor: u8| {
        let about = fs::metadata(root.dir().join(format!("fd/{descriptor}"))).ok()?;
        let (kind, inode) = (about.file_type(), about.ino());
        let link =
            fs::read_link(root.dir().join(format!("fd/{descriptor}"))).ok()?.to_string_lossy().into_owned();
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
    for new in [1, 2, 0].into_iter().filter_map(describe) {
        if found.iter().all(|(old, _)| old.resource != new.0.resource) {
            found.push(new);
        }
    }
    let externals = found.iter().filter_map(|(_, external)| external.clone()).collect();
    (found.into_iter().map(|(stream, _)| stream).collect(), externals)
}

fn command(action: &str, dir: &Path) -> Command {
    let mut criu = Command::new("criu");
    criu.arg(action)
        .args(SHARED_FLAGS)
        .arg("--images-dir")
        .arg(dir)
        .arg("--libdir")
        .arg(dir.join(NO_PLUGINS));
    criu.env_remove("LD_PRELOAD");
    criu
}

/// The tree runs on afterwards, even if we are killed meanwhile.
pub fn dump(root: &Process, externals: &[String], dir: &Path) -> anyhow::Result<()> {
    let mut criu = command("dump", dir);
    criu.args(["--leave-running", "--ghost-limit=1G", "--tree", &root.pid.to_string()]);
    criu.args(externals.iter().map(|external| format!("--external={external}")));
    criu.arg("--action-script").arg(crate::cli::own_program()?).env(shared_memory::HOOK_VARIABLE, dir);
    // Ctrl-C must not stop CRIU while its own code is inside the processes.
    std::os::unix::process::CommandExt::process_group(&mut criu, 0);
    run(criu.stdin(Stdio::null()).stdout(Stdio::null()), dir).context("CRIU cannot dump it")
}

/// The tree gets our own standard streams, and `terminal` if it had one.
pub fn restore(streams: &[Stream], terminal: Option<OwnedFd>, dir: &Path) -> anyhow::Result<()> {
    let mut criu = command("restore", dir);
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
    run(&mut criu, dir).context("CRIU cannot restore it")
}

fn run(criu: &mut Command, dir: &Path) -> anyhow::Result<()> {
    fs::create_dir(dir.join(NO_PLUGINS))?;
    let status = criu.status()?;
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
