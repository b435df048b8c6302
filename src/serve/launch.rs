//! Starts a model's command, in a session of its own.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Context;

use super::config::{KEY_VARIABLES, Model};
use super::instance::Instance;
use super::lock_file::LockFile;
use super::ports::is_listening;
use crate::telemetry::http;

pub struct Launch<'a> {
    pub model: &'a Model,
    pub store: Option<&'a str>,
    /// By NVML's numbers, if serve has chosen them.
    pub gpus: Option<&'a [u32]>,
    /// Those that other models have, or will want.
    pub taken_ports: Vec<u16>,
}

impl Launch<'_> {
    pub fn run(&self, lock_file: &LockFile) -> anyhow::Result<Instance> {
        let port = self.port()?;
        let (mut command, record) = (self.command(port)?, lock_file.recorder(port)?);
        let prepare = move || {
            rustix::process::setsid()?;
            http::restore_descriptor_limit();
            // Closes serve's descriptors at the exec, because the driver's would keep the GPU open in the child and
            // make CRIU fail. Linux before 5.11 refuses this call.
            // SAFETY: this takes no pointer, and closes nothing until the exec.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            record()
        };
        // SAFETY: `prepare` makes only system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn().context("cannot run cuwake")?;
        Ok(Instance::new(port, child.id() as i32)?)
    }

    /// Picks one that nothing listens on. Another server there would pass the health check and get the requests.
    fn port(&self) -> anyhow::Result<u16> {
        let Model { port, takes_any_port, .. } = *self.model;
        let last = if takes_any_port { port.saturating_add(100) } else { port };
        let free = (port..=last).find(|port| !self.taken_ports.contains(port) && !is_listening(*port));
        free.with_context(|| format!("something else listens on port {port}; give the model another"))
    }

    fn command(&self, port: u16) -> anyhow::Result<Command> {
        let model = self.model;
        let fill_in =
            |text: &String| text.replace("{name}", &model.name).replace("{port}", &port.to_string());
        // Unlike `current_exe`, this path still works after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        KEY_VARIABLES.into_iter().for_each(|variable| _ = command.env_remove(variable));
        command.envs(model.env.iter().map(|(variable, value)| (variable, fill_in(value))));
        if let Some(gpus) = self.gpus {
            // Numbers, since some servers cannot read UUIDs there. This order is NVML's.
            let numbers = Vec::from_iter(gpus.iter().map(u32::to_string)).join(",");
            command.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").env("CUDA_VISIBLE_DEVICES", numbers);
        }
        command.arg0("cuwake").env("CUWAKE_NAME", &model.name).stdin(Stdio::null());
        let port = port.to_string();
        match model.snapshot.as_deref().zip(self.store) {
            Some((snapshot, store)) => command
                .args([
                    "snapshot",
                    "start",
                    snapshot,
                    "--store",
                    store,
                    "--name",
                    &model.name,
                    "--port",
                    &port,
                ])
                .args((!model.command.is_empty()).then_some("--or")),
            None if model.has_auto_snapshot => command
                .args(["run", "--auto-snapshot", "--health", &model.health, "--port", &port])
                .args(self.store.into_iter().flat_map(|store| ["--store", store]))
                .arg("--"),
            None => command.args(["run", "--"]),
        };
        command.args(model.command.iter().map(fill_in));
        if let Some(path) = &model.log {
            let log = File::options().append(true).create(true).open(path);
            let log = log.with_context(|| format!("cannot write {}", path.display()))?;
            command.stdout(log.try_clone()?).stderr(log);
        }
        Ok(command)
    }
}
