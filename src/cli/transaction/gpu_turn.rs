//! The sole right to restore onto a GPU, so that two restores cannot count the same free memory.
//!
//! It is a lock on the GPU's device file, which users share, and one on `UUID.lock` in the runtime directory,
//! which containers can share. A restore goes on if its command is killed or gives up, so that file also names
//! the processes that are arriving, and whoever comes next waits for them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::turn::{lock, taken};
use crate::cli::target::{Member, Process, pid_namespace, registry};
use crate::cli::{driver, gpus};
use crate::common::cuda::Uuid;
use crate::common::page::Field;
use crate::common::runtime_dir;
use crate::common::settings::Settings;

/// This command's turns. A swap keeps them across its two transactions, which then share them.
static HELD: Mutex<Vec<Weak<Turn>>> = Mutex::new(Vec::new());

struct Turn {
    gpu: Uuid,
    notice: Option<(PathBuf, File)>,
    _device: Option<File>,
}

#[derive(Default)]
pub struct GpuTurns(Vec<Arc<Turn>>);

impl GpuTurns {
    /// Returns when nothing else is being restored onto these GPUs.
    pub fn take(gpus: &BTreeSet<Uuid>, settings: &Settings, deadline: Instant) -> anyhow::Result<Self> {
        let mut held = HELD.lock().unwrap();
        held.retain(|turn| turn.strong_count() > 0);
        let mut turns = Self::default();
        for gpu in gpus {
            let ours = held.iter().filter_map(Weak::upgrade).find(|turn| turn.gpu == *gpu);
            let turn = ours.map_or_else(|| Turn::take(*gpu, settings, deadline).map(Arc::new), Ok)?;
            held.push(Arc::downgrade(&turn));
            turn.notice.iter().try_for_each(|(path, _)| wait_for_those_named(path, deadline))?;
            turns.0.push(turn);
        }
        turns.all_arrived();
        wait_for_other_containers(gpus, settings, deadline)?;
        Ok(turns)
    }

    pub fn announce(&self, members: &[&Member]) {
        let names: String = members
            .iter()
            .filter_map(|member| member.process.as_ref())
            .map(|process| name_of(process) + "\n")
            .collect();
        self.notices().for_each(|mut file| _ = file.write_all(names.as_bytes()));
    }

    pub fn all_arrived(&self) {
        self.notices().for_each(|file| _ = file.set_len(0));
    }

    fn notices(&self) -> impl Iterator<Item = &File> {
        self.0.iter().filter_map(|turn| Some(&turn.notice.as_ref()?.1))
    }
}

impl Turn {
    fn take(gpu: Uuid, settings: &Settings, deadline: Instant) -> anyhow::Result<Self> {
        let locked = |file: Option<File>| match file {
            Some(file) if !lock(&file, deadline) => Err(taken(gpu)),
            file => Ok(file),
        };
        let device = gpus::all().unwrap_or_default().iter().find(|found| found.uuid == gpu);
        let _device = locked(device.and_then(|device| File::open(device.device_file()?).ok()))?;
        let path = runtime_dir::prepare(settings).ok().map(|dir| dir.join(format!("{gpu}.lock")));
        // Reading is enough for a lock, should another user have made the file.
        let open =
            |path| File::options().append(true).create(true).open(path).or_else(|_| File::open(path)).ok();
        loop {
            let file = locked(path.as_ref().and_then(open))?;
            // The last holder removes the file, and a lock on a removed file excludes no one.
            if file.as_ref().is_none_or(|file| file.metadata().is_ok_and(|file| file.nlink() > 0)) {
                return Ok(Self { gpu, notice: path.clone().zip(file), _device });
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some((path, _)) =
            self.notice.as_ref().filter(|(_, file)| file.metadata().is_ok_and(|file| file.len() == 0))
        {
            let _ = fs::remove_file(path);
        }
    }
}

fn name_of(process: &Process) -> String {
    format!("{} {} {}", process.pid, process.started, pid_namespace())
}

fn wait_for_those_named(notice: &Path, deadline: Instant) -> anyhow::Result<()> {
    let named = |name: &str| {
        Process::find(name.split(' ').next()?.parse().ok()?).filter(|process| name_of(process) == name)
    };
    for Process { pid, .. } in fs::read_to_string(notice).unwrap_or_default().lines().filter_map(named) {
        let limit = deadline.saturating_duration_since(Instant::now());
        if driver::state_within(driver::api()?, pid, limit).is_none() {
            return Err(taken(format_args!("pid {pid}")));
        }
    }
    Ok(())
}

/// Their pids mean nothing here, but their shims say when a restore is under way.
fn wait_for_other_containers(
    gpus: &BTreeSet<Uuid>,
    settings: &Settings,
    deadline: Instant,
) -> anyhow::Result<()> {
    let uses_them =
        |member: &Member| member.page().is_some_and(|page| page.gpus().iter().any(|gpu| gpus.contains(gpu)));
    let members = if gpus.is_empty() { Vec::new() } else { registry::members(settings) };
    for member in members.into_iter().filter(uses_them) {
        while member.field(Field::Restoring) != 0 && member.is_alive() {
            if Instant::now() >= deadline {
                return Err(taken(member));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}
