//! This program: where its file is, and the settings in its environment.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::failure::Failure;
use crate::abi::settings::Settings;

/// A path that runs this very build, even after an upgrade has replaced its file.
pub fn own_program() -> std::io::Result<PathBuf> {
    // The file's own path where it still has one, since `ps` shows a process by that.
    match std::env::current_exe().ok().filter(|path| path.exists()) {
        Some(path) => Ok(path),
        None => Ok(Path::new("/proc/self").canonicalize()?.join("exe")),
    }
}

/// The settings that this command itself follows. Only the runtime directory is its concern.
pub fn settings() -> anyhow::Result<Settings> {
    let (settings, bad) = Settings::from_env();
    match bad.iter().find(|bad| bad.variable == "CUWAKE_RUNTIME_DIR") {
        Some(bad) => Err(Failure::Usage(bad.to_string()).into()),
        None => Ok(settings),
    }
}

/// Every file called `name` on `PATH`, and whether it is this very program.
pub fn on_path(name: &str) -> Vec<(PathBuf, bool)> {
    let own = env::current_exe().and_then(fs::canonicalize).ok();
    let search_path = env::var_os("PATH").unwrap_or_default();
    let files = env::split_paths(&search_path).map(|dir| dir.join(name)).filter(|path| path.is_file());
    files.map(|path| (path.clone(), fs::canonicalize(path).ok() == own)).collect()
}
