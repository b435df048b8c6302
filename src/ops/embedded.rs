//! Writes the libraries that the command carries to disk. Each path is named by its content and never changes,
//! because CRIU opens a mapped file again by its path.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::abi::cuda;
use crate::abi::settings::Settings;
use crate::os::runtime_dir;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
const SIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sim.so"));
pub const SHIM_FILE: &str = "libcuwake.so";

pub fn shim() -> anyhow::Result<PathBuf> {
    Ok(install(concat!("shim-", env!("CUWAKE_SHIM_DIGEST")), &[SHIM_FILE], SHIM)?.join(SHIM_FILE))
}

/// A directory for `LD_LIBRARY_PATH`.
pub fn simulated_driver() -> anyhow::Result<PathBuf> {
    install(concat!("sim-", env!("CUWAKE_SIM_DIGEST")), &[cuda::LIBRARY, cuda::NVML_LIBRARY], SIM)
}

fn install(folder: &str, names: &[&str], library: &[u8]) -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let data_home = variable("XDG_DATA_HOME").or_else(|| Some(variable("HOME")?.join(".local/share")));
    let install_in = |parent: PathBuf| {
        let dir = parent.join(folder);
        let written = names.iter().try_for_each(|name| write_once(&dir, name, library));
        written.with_context(|| dir.display().to_string()).map(|()| dir)
    };
    // Containers often have no home that can be written to.
    let in_home =
        data_home.context("there is no home directory").and_then(|home| install_in(home.join("cuwake")));
    in_home.or_else(|first| {
        match runtime_dir::prepare(&Settings::default()).map_err(Into::into).and_then(install_in) {
            Ok(dir) => Ok(dir),
            Err(second) => bail!(
                "cannot write {}: {first:#}; {second:#}; set XDG_DATA_HOME to a directory of yours",
                names[0]
            ),
        }
    })
}

fn write_once(dir: &Path, name: &str, library: &[u8]) -> anyhow::Result<()> {
    let has_separator = dir.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
    ensure!(!has_separator, "the loader cannot take a path with a space, colon, semicolon or dollar sign");
    DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
    ensure!(
        !rustix::fs::statvfs(dir)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC),
        "it is mounted noexec"
    );
    let path = dir.join(name);
    if fs::read(&path).is_ok_and(|found| found == library) {
        return Ok(());
    }
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(library)?;
    file.as_file().set_permissions(PermissionsExt::from_mode(0o755))?;
    // Replacing a good copy would show as "(deleted)" in a process that has it mapped, and stop CRIU.
    if let Err(clash) = file.persist_noclobber(&path)
        && !fs::read(&path).is_ok_and(|found| found == library)
    {
        clash.file.persist(&path)?;
    }
    Ok(())
}
