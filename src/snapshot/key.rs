//! What a launch depends on before it has read any file. An automatic snapshot is found by this.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;

use super::host;
use crate::gpu;
use crate::ops::launch::LaunchOptions;

/// How the names of automatic snapshots start.
pub const PREFIX: &str = "auto-";
const COMMAND: &str = "the command";

/// Variables that differ from one login, service or pod to the next, or that only this command reads. A `*` stands for
/// anything. Every other variable counts.
const IGNORED: &[&str] = &[
    "_",
    "_CUWAKE_*",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "COLORTERM",
    "COLUMNS",
    "CUDA_VISIBLE_DEVICES",
    "CUWAKE_STORE*",
    "DBUS_*",
    "DISPLAY",
    "HOSTNAME",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "KUBERNETES_*",
    "LINES",
    "LS_COLORS",
    "MEMORY_PRESSURE_*",
    "NOTIFY_SOCKET",
    "NVIDIA_VISIBLE_DEVICES",
    "OLDPWD",
    "POD_IP",
    "POD_NAME",
    "POD_UID",
    "PWD",
    "SHLVL",
    "SLURM_*",
    "SSH_*",
    "STY",
    "SUDO_*",
    "SYSTEMD_EXEC_PID",
    "TERM",
    "TERM_PROGRAM*",
    "TERM_SESSION_ID",
    "TMUX*",
    "VSCODE_*",
    "WATCHDOG_PID",
    "WAYLAND_DISPLAY",
    "WINDOW",
    "WINDOWID",
    "WINDOWPATH",
    "XAUTHORITY",
    "XDG_SEAT",
    "XDG_SESSION_*",
    "XDG_VTNR",
    "*_SERVICE_HOST",
    "*_SERVICE_PORT*",
    "*_PORT_*_TCP*",
    "*_PORT_*_UDP*",
];

pub type Key = BTreeMap<String, String>;

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, others)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(first).is_some_and(|rest| {
        (0..=rest.len()).any(|at| rest.get(at..).is_some_and(|rest| matches(others, rest)))
    })
}

pub fn words(command: &[OsString]) -> Vec<String> {
    command.iter().map(|word| word.to_string_lossy().into_owned()).collect()
}

pub fn of(launch: &LaunchOptions) -> anyhow::Result<Key> {
    let hash = |value: OsString| blake3::hash(value.as_encoded_bytes()).to_hex()[..16].to_owned();
    let flags = launch.variables().into_iter().map(|(name, value)| (name.into(), value.into()));
    let variables =
        env::vars_os().chain(flags).map(|(name, value)| (name.to_string_lossy().into_owned(), value));
    let variables = variables.filter(|(name, _)| !IGNORED.iter().any(|pattern| matches(pattern, name)));
    let mut key = Key::from_iter(variables.map(|(name, value)| (format!("${name}"), hash(value))));

    let command = words(&launch.command);
    // A link such as `models/current` may be resolved before it is opened, and then only this shows that it has moved.
    for word in command.iter().map(|word| word.split_once('=').map_or(&**word, |(_, value)| value)) {
        let place = std::fs::canonicalize(word)
            .ok()
            .filter(|_| !word.starts_with("/dev/") && !word.starts_with("/proc/"));
        key.extend(place.map(|place| (format!("the place of {word}"), place.display().to_string())));
    }
    // A start cannot replace a stream that was `/dev/null`.
    let output = |descriptor: u8| {
        let file = std::fs::read_link(format!("/proc/self/fd/{descriptor}"));
        if file.is_ok_and(|file| file.as_os_str() == "/dev/null") { "discarded" } else { "kept" }.to_owned()
    };
    let models = Vec::from_iter(host::visible_gpus()?.into_iter().map(|(_, model)| model));
    key.extend(
        [
            (COMMAND, serde_json::to_string(&command)?),
            ("the working directory", env::current_dir()?.display().to_string()),
            ("the driver", gpu::driver_version()?),
            ("the GPUs", models.join(", ")),
            ("its stdout", output(1)),
            ("its stderr", output(2)),
        ]
        .map(|(what, value)| (what.to_owned(), value)),
    );
    Ok(key)
}

/// How the names start of the snapshots that `launch` has had under any key.
pub fn family(launch: &LaunchOptions) -> String {
    let program = std::path::Path::new(&launch.command[0]).file_name().unwrap_or_default().to_string_lossy();
    let label = launch.name.clone().or(env::var("CUWAKE_NAME").ok()).unwrap_or(program.into_owned());
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "._-".contains(*c);
    format!("{PREFIX}{}:", String::from_iter(label.chars().filter(is_plain).take(64)))
}

pub fn name(launch: &LaunchOptions, key: &Key) -> anyhow::Result<String> {
    Ok(format!("{}{}", family(launch), &blake3::hash(&serde_json::to_vec(key)?).to_hex()[..16]))
}

/// A line for each thing that has changed.
pub fn differences(old: &Key, new: &Key) -> Vec<String> {
    let line = |what: &String| match (old.get(what), new.get(what)) {
        (old, new) if old == new => None,
        (Some(old), Some(new)) if what == COMMAND => {
            let [old, new] = [old, new].map(|it| serde_json::from_str::<Vec<String>>(it).unwrap_or_default());
            Some(change_of_command(&old, &new))
        }
        (Some(old), Some(new)) if !what.starts_with('$') => Some(format!("{what} was {old}, and is {new}")),
        (Some(_), Some(_)) => Some(format!("{what} has changed")),
        _ if !what.starts_with('$') => None,
        (None, _) => Some(format!("{what} is set")),
        (_, None) => Some(format!("{what} is not set")),
    };
    BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter().rev().filter_map(line).collect()
}

/// It quotes only the words that differ, since another may be a key.
pub fn change_of_command(old: &[String], new: &[String]) -> String {
    let same_start = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let (old_rest, new_rest) = (&old[same_start..], &new[same_start..]);
    let same_end =
        old_rest.iter().rev().zip(new_rest.iter().rev()).take_while(|(old, new)| old == new).count();
    let is_secret =
        |word: &String| ["key", "token=", "-token", "secret", "password"].iter().any(|it| word.contains(it));
    let shown = |words: &[String]| {
        let near = &words[same_start.saturating_sub(1)..words.len() - same_end];
        if near.iter().any(is_secret) { "...".to_owned() } else { near.join(" ") }
    };
    format!("the command had `{}`, and has `{}`", shown(old), shown(new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variables_of_the_session_are_ignored() {
        let is_ignored = |name: &&str| IGNORED.iter().any(|pattern| matches(pattern, name));
        assert!(["SSH_TTY", "_", "DB_PORT_5432_TCP_ADDR", "CUWAKE_STORE"].iter().all(is_ignored));
        assert!(
            !["VLLM_PORT", "HF_TOKEN", "CUWAKE_ENGINE", "PATH", "_X", "WINDOW_SIZE", "é"]
                .iter()
                .any(is_ignored)
        );
    }

    #[test]
    fn a_change_of_command_quotes_its_flag_and_no_key() {
        let change = |old: &str, new: &str| {
            let [old, new] = [old, new].map(|line| Vec::from_iter(line.split(' ').map(String::from)));
            change_of_command(&old, &new)
        };
        assert_eq!(
            change("a --api-key k -n 1 b", "a --api-key k -n 2 b"),
            "the command had `-n 1`, and has `-n 2`"
        );
        assert_eq!(change("a --api-key k", "a --api-key l"), "the command had `...`, and has `...`");
        assert_eq!(change("a a", "a a a"), "the command had `a`, and has `a a`");
    }
}
