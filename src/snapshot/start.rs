//! Starts a snapshot. Its weights go onto the GPU while CRIU restores its processes, and their memory is filled here.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use serde::Serialize;
use tracing::info_span;

use super::hook::Hook;
use super::network::Network;
use super::ports::{self, PortChoice};
use super::reaper::{Plan, Reaper};
use super::start_count::StartCount;
use super::{connections, criu, host, pages, shims, sockets};
use crate::abi::cuda::GpuPair;
use crate::abi::page::{Field, Text};
use crate::abi::protocol::BLOCK_CACHE;
use crate::abi::settings::{self, Settings};
use crate::gpu::{self, Gpus};
use crate::ops::options::{Amount, Options, RestoreOptions};
use crate::ops::stored::{self, Preload, Preloaded, ReadAhead};
use crate::ops::transaction::{GpuLocks, ProcessLocks, Transaction};
use crate::ops::{cycle, progress};
use crate::os::failure::refused;
use crate::os::process::Process;
use crate::os::{program, runtime_dir, threads};
use crate::store::Store;
use crate::store::manifest::{self, Manifest, Snapshot};
use crate::target::{self, Member, Target, registry};

/// For the GPU's lock. After that the weights wait for the restore.
const PRELOAD_PATIENCE: Duration = Duration::from_secs(2);

pub struct StartOptions {
    pub name: String,
    /// In place of the name that the target was saved with.
    pub target_name: Option<String>,
    pub ports: Vec<PortChoice>,
    pub restore_options: RestoreOptions,
    pub options: Options,
}

#[derive(Serialize)]
pub struct Report {
    pub snapshot: String,
    name: Option<String>,
    pub pid: i32,
    #[serde(skip)]
    pub(super) reaper: i32,
    pub seconds: f64,
    /// These add up to `seconds`: the checks and CRIU's files, CRIU and the processes' memory, the rest of the images,
    /// and the GPU.
    unpack_seconds: f64,
    criu_seconds: f64,
    images_seconds: f64,
    restore_seconds: f64,
}

pub struct StartFailure {
    pub error: anyhow::Error,
    /// Nothing runs under the target's name.
    pub may_start_afresh: bool,
    pub target_name: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("it is left as pid {0}")]
struct LeftRunning(i32);

/// `check` may turn the snapshot down before anything is done.
pub fn start(
    store: &Store,
    arguments: &StartOptions,
    check: impl FnOnce(&Snapshot) -> anyhow::Result<()>,
) -> Result<Report, StartFailure> {
    let began = Instant::now();
    let read = || info_span!("read the manifest").in_scope(|| store.manifest(&arguments.name));
    let manifest = gpu::opened_during(arguments.options.timeout, read);
    let name = target_name(arguments, manifest.as_ref().ok());
    let failure =
        |error, may_start_afresh| StartFailure { error, may_start_afresh, target_name: name.clone() };
    let settings =
        program::settings().and_then(|settings| check_name(name.as_deref(), &settings).map(|()| settings));
    let settings = &settings.map_err(|error| failure(error, false))?;
    let started = manifest.and_then(|ref manifest| {
        let snapshot = manifest.snapshot.as_ref().with_context(|| {
            format!(
                "{} is a parked image, not a snapshot; use `cuwake restore` on its process",
                arguments.name
            )
        })?;
        check(snapshot)?;
        Start { store, manifest, snapshot, name: name.clone(), arguments, settings, began }.run()
    });
    started.map_err(|error| {
        let is_gone = !error.is::<LeftRunning>();
        failure(error, is_gone)
    })
}

fn target_name(arguments: &StartOptions, manifest: Option<&Manifest>) -> Option<String> {
    let saved = manifest.and_then(|manifest| manifest.snapshot.as_ref()?.target_name.clone());
    let port = arguments.ports.first().map_or(String::new(), |port| format!("-{}", port.new));
    let defaults = saved.into_iter().chain([arguments.name.clone()]).map(|name| name + &port);
    arguments
        .target_name
        .clone()
        .into_iter()
        .chain(defaults)
        .find_map(|name| settings::parse_name(&name).ok())
}

fn check_name(name: Option<&str>, settings: &Settings) -> anyhow::Result<()> {
    if let Some(name) = name
        && let Some(pid) = target::holder_of_name(name, settings)?
    {
        bail!(refused(format!(
            "{name} runs already, as pid {pid}; end that one, or give this copy another --port"
        )));
    }
    Ok(())
}

struct Start<'a> {
    store: &'a Store,
    manifest: &'a Manifest,
    snapshot: &'a Snapshot,
    name: Option<String>,
    arguments: &'a StartOptions,
    settings: &'a Settings,
    began: Instant,
}

/// A tree that CRIU has restored, and that is not on the GPU yet.
struct Restored {
    target: Target,
    root: i32,
    counts: Vec<StartCount>,
    /// When its files were unpacked, and when CRIU had ended.
    laps: [Duration; 2],
}

impl Start<'_> {
    /// After a failure nothing of it is left, unless the error is `LeftRunning`.
    fn run(&self) -> anyhow::Result<Report> {
        let Self { store, manifest, arguments, settings, began, .. } = *self;
        // First, so that it inherits none of CUDA's descriptors.
        let mut reaper = info_span!("check").in_scope(|| criu::check().and_then(|()| Reaper::spawn()))?;
        let device_map = info_span!("check the host").in_scope(|| self.check())?;
        let total = manifest.chunks().map(|(_, length)| length as u64).sum();
        let (restored, locks, preloaded) =
            progress::of_store(arguments.options.observer, store, "starting", total, || {
                self.restore_with_images(&mut reaper, &device_map)
            })?;
        let Restored { target, root, counts, laps: [unpacked, dumped] } = restored;
        let fetched = began.elapsed();
        drop(locks);

        let arrived = self.put_on_gpu(&target, &mut reaper, preloaded, device_map);
        // Killing a restored process that holds the GPU is reported to freeze some hosts.
        let is_on_gpu =
            || target.members.iter().any(|member| member.is_alive() && !stored::is_off_gpu(member));
        let pid = reaper.pid();
        if arrived.is_err() && is_on_gpu() {
            let _ =
                cycle::checkpoint(&pid.to_string(), Amount::Everything, None, arguments.options, settings);
        }
        let is_left = arrived.is_ok() || is_on_gpu();
        if is_left {
            reaper.release();
        }
        arrived.map_err(|error| if is_left { error.context(LeftRunning(root)) } else { error })?;
        let deadline = Instant::now() + arguments.options.lock_timeout;
        counts.iter().for_each(|count| count.wait_for_hooks(deadline));
        let all = began.elapsed();
        Ok(Report {
            snapshot: arguments.name.clone(),
            name: self.name.clone(),
            pid: root,
            reaper: pid,
            seconds: all.as_secs_f64(),
            unpack_seconds: unpacked.as_secs_f64(),
            criu_seconds: (dumped - unpacked).as_secs_f64(),
            images_seconds: (fetched - dumped).as_secs_f64(),
            restore_seconds: (all - fetched).as_secs_f64(),
        })
    }

    /// Returns the device map.
    fn check(&self) -> anyhow::Result<Vec<GpuPair>> {
        if !self.store.is_own() {
            bail!(refused(format!(
                "another user may write to {}/manifests, and a snapshot runs as root; make it root's alone",
                self.store.location
            )));
        }
        shims::install_missing(self.snapshot, self.store)?;
        host::check(self.snapshot, &self.arguments.restore_options.device_map)
    }

    /// Afterwards each member has its images, or all but the blocks that are preloaded for it.
    fn restore_with_images(
        &self,
        reaper: &mut Reaper,
        device_map: &[GpuPair],
    ) -> anyhow::Result<(Restored, ProcessLocks, Vec<Option<Preloaded>>)> {
        let Self { store, manifest, arguments: StartOptions { options, .. }, .. } = *self;
        let (preloads, is_wanted) =
            (Preload::of_each(&manifest.processes, device_map), &AtomicBool::new(true));
        let source = ReadAhead::none(store);
        std::thread::scope(|scope| {
            let spawn = |preload| threads::spawn_in(scope, move || self.preload(preload, is_wanted));
            let preloaders = Vec::from_iter(preloads.iter().map(spawn));
            let restored = self
                .restore_tree(reaper, &preloads, &source)
                .inspect_err(|_| is_wanted.store(false, Relaxed))?;
            let send = || self.send_images(&restored.target, &preloads, &source);
            let locks = info_span!("send the images")
                .in_scope(send)
                .inspect_err(|_| is_wanted.store(false, Relaxed))?;
            let preloaded =
                Vec::from_iter(preloaders.into_iter().map(|it| it.ok()?.join().expect("it does not panic")));
            let members = restored.target.members.iter();
            let lacks_blocks = |member: &&Member| {
                preloaded.get(member.field(Field::StoredAs) as usize).is_none_or(Option::is_none)
            };
            stored::send_images(members.filter(lacks_blocks), manifest, &source, options.force)?;
            Ok((restored, locks, preloaded))
        })
    }

    /// Sends each member its images, but not the blocks that are being preloaded.
    fn send_images(
        &self,
        target: &Target,
        preloads: &[Option<Preload>],
        source: &ReadAhead,
    ) -> anyhow::Result<ProcessLocks> {
        let (locks, force) =
            (ProcessLocks::take(target, self.arguments.options)?, self.arguments.options.force);
        for member in target.members.iter().filter(|member| stored::is_stored(member)) {
            let is_preloaded =
                preloads.get(member.field(Field::StoredAs) as usize).is_some_and(Option::is_some);
            if !(is_preloaded && stored::send_all_but_blocks(member, self.manifest, source, force)?) {
                stored::send_images([member], self.manifest, source, force)?;
            }
        }
        Ok(locks)
    }

    /// A failure costs only time, since the blocks then go through their process's memory.
    fn preload(&self, preload: &Option<Preload>, is_wanted: &AtomicBool) -> Option<Preloaded> {
        let preload = preload.as_ref()?;
        let lock = || {
            let gpus = [(preload.gpu, Gpus::through_nvml(gpu::BRIEFLY)?.find(preload.gpu)?.device_file()?)];
            GpuLocks::default().with(&gpus, self.settings, Instant::now() + PRELOAD_PATIENCE)
        };
        let preloaded = preload.run(self.store, lock, &|| is_wanted.load(Relaxed));
        let note = |error: &anyhow::Error| tracing::info!("the weights are not read ahead: {error:#}");
        preloaded.inspect_err(|error| _ = is_wanted.load(Relaxed).then(|| note(error))).ok()
    }

    fn restore_tree(
        &self,
        reaper: &mut Reaper,
        preloads: &[Option<Preload>],
        source: &ReadAhead,
    ) -> anyhow::Result<Restored> {
        let Self { store, manifest, snapshot, arguments, settings, began, .. } = *self;
        let (dir, pages) =
            info_span!("unpack CRIU's files").in_scope(|| pages::unpack(&snapshot.files, store))?;
        let listeners = connections::prepare(dir.path()).context("cannot edit CRIU's list of sockets")?;
        let published = ports::publish(&arguments.ports, &listeners.addresses, &snapshot.ports)?;
        let network =
            (!published.is_empty()).then(|| Network { published, addresses: listeners.bound.clone() });
        let shares_network = network.is_none();
        if shares_network {
            sockets::check(&snapshot.socket_paths)?;
            listeners.wait_until_free();
        }
        let (plan, hook) = (self.plan(dir.path().to_owned(), network)?, Hook::listen(dir.path())?);
        let unpacked = began.elapsed();

        let images = manifest.processes.iter().zip(preloads).flat_map(|(images, preload)| {
            images.extents.iter().filter(|extent| extent.id != BLOCK_CACHE || preload.is_none())
        });
        let chunks = pages.chunks().chain(images.flat_map(|extent| extent.content.stored_chunks()));
        let begin = || {
            info_span!("CRIU makes the processes")
                .in_scope(|| reaper.begin(&plan, hook, arguments.options.timeout))
        };
        let held = source.during(chunks, begin);
        let held = held.map_err(|error| if shares_network { listeners.explain(error) } else { error })?;
        let tree = Process::trees(Vec::from_iter(Process::find(reaper.pid())?))?;
        info_span!("fill their memory").in_scope(|| pages.fill(&tree, source))?;
        let counts = StartCount::raise(&tree)?;
        info_span!("CRIU lets them run").in_scope(|| reaper.finish(held))?;
        // Removing them takes a moment.
        let _ = threads::spawn(move || drop(dir));

        let is_root = |process: &&Process| process.own_pid().is_ok_and(|pid| pid == snapshot.root_pid);
        let root =
            tree.iter().filter(|process| process.is_alive()).find(is_root).context("it exited at once")?.pid;
        let target =
            Target { label: arguments.name.clone(), ..Target::find(&reaper.pid().to_string(), settings)? };
        for page in target.members.iter().filter_map(Member::page) {
            page.set_text(Text::Name, self.name.as_deref().unwrap_or_default());
            page.set_text(Text::Store, &store.location);
            page.set_text(Text::Manifest, &arguments.name);
        }
        arguments.options.observer.found(&target.label, &target.members);
        Ok(Restored { target, root, counts, laps: [unpacked, began.elapsed()] })
    }

    fn plan(&self, images: PathBuf, network: Option<Network>) -> anyhow::Result<Plan> {
        let stand_in = |theirs: &String| {
            let name = format!("{}{}", registry::STARTED, &manifest::new_token()?[..8]);
            let ours = runtime_dir::prepare(self.settings)?.join(name);
            // Open to all, since the tree may be another user's; what lies around it is not.
            DirBuilder::new().mode(0o700).create(&ours)?;
            std::fs::set_permissions(&ours, PermissionsExt::from_mode(0o1777))?;
            anyhow::Ok((theirs.into(), ours))
        };
        let Snapshot { root_pid, highest_pid, streams, runtime_dirs, socket_paths, .. } = self.snapshot;
        Ok(Plan {
            images,
            root_pid: *root_pid,
            highest_pid: *highest_pid,
            streams: streams.clone(),
            runtime_dirs: runtime_dirs.iter().map(stand_in).collect::<anyhow::Result<_>>()?,
            socket_dirs: network
                .as_ref()
                .map(|_| sockets::dirs_of(socket_paths))
                .transpose()?
                .unwrap_or_default(),
            network,
        })
    }

    fn put_on_gpu(
        &self,
        target: &Target,
        reaper: &mut Reaper,
        mut preloaded: Vec<Option<Preloaded>>,
        device_map: Vec<GpuPair>,
    ) -> anyhow::Result<()> {
        let StartOptions { restore_options: RestoreOptions { wait, .. }, options, .. } = *self.arguments;
        let mut transaction = Transaction::begin(target, options, wait, self.settings)?;
        for handle in transaction.handles.iter_mut().filter(|handle| handle.member.is_streamed()) {
            handle.preloaded =
                preloaded.get_mut(handle.member.field(Field::StoredAs) as usize).and_then(Option::take);
        }
        drop(preloaded);
        let restore_options = RestoreOptions { device_map, wait };
        let locks = transaction.find_room(&restore_options)?;
        // Until here, a command that is interrupted takes the tree with it.
        reaper.keep()?;
        transaction.restore_under(&locks, &restore_options.device_map)
    }
}
