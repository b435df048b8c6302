//! Where each process stands, even one that is frozen or in the middle of a copy.

use std::time::Duration;

use serde::Serialize;

use super::stored;
use crate::abi::cuda::State;
use crate::abi::page::{Field, Hazard, Note, Page, Text};
use crate::abi::protocol::{Reply, Request};
use crate::abi::settings::Settings;
use crate::abi::units::Bytes;
use crate::gpu::{self, Gpus, driver};
use crate::os::process::Process;
use crate::os::runtime_dir::user_id;
use crate::target::stats::{CopyStats, CycleStats, measure_pool};
use crate::target::{Member, Target, listing, record};

/// The driver does not answer during a step, so after this the status page speaks for it.
const DRIVER_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Serialize)]
pub struct Status {
    pub name: Option<String>,
    pub pid: i32,
    pub uid: u32,
    pub command: Option<String>,
    pub state: &'static str,
    pub path: &'static str,
    pub gpus: Vec<String>,
    /// `None` where NVML cannot see the process.
    pub gpu_bytes: Option<u64>,
    /// Of those, or of the image, the bytes in the direct engine's allocations.
    pub direct_bytes: Option<u64>,
    /// The image that is held now: what a restore needs on the GPU.
    pub image_bytes: Option<u64>,
    /// It is checkpointed, and `gpu_bytes` stay on the GPU.
    pub keeps_context: bool,
    /// It has left because it was idle.
    pub wakes_by_itself: bool,
    /// The store and the manifest, while the image is there and not in memory.
    pub parked: Option<Stored>,
    pub pool: Option<Pool>,
    pub last_cycle: Option<Cycle>,
    pub shim_version: Option<String>,
    pub hazards: Vec<&'static str>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Stored {
    pub store: String,
    pub name: String,
}

#[derive(Serialize)]
pub struct Pool {
    pub bytes: u64,
    /// Of `bytes`, the share in huge pages, as the kernel reports it.
    pub huge_share: Option<f64>,
    /// Still to be preallocated.
    pub pending_bytes: u64,
    /// Of `bytes`, what a restore sends to the GPU with no copy by the CPU.
    pub pinned_bytes: u64,
    pub threads: u64,
    pub kernel: Option<String>,
}

#[derive(Serialize)]
pub struct Cycle {
    pub number: u64,
    #[serde(flatten)]
    pub stats: CycleStats,
    /// `None` for a step that was asked for from outside, or is still to come.
    pub checkpoint_seconds: Option<f64>,
    pub restore_seconds: Option<f64>,
    pub copy_out_gb_per_second: Option<f64>,
    pub copy_in_gb_per_second: Option<f64>,
}

/// Of a target's processes, or of all that are in view.
pub fn status(label: Option<&str>, settings: &Settings) -> anyhow::Result<Vec<Status>> {
    let members = match label {
        Some(label) => Target::find(label, settings)?.members,
        None => listing::in_view(settings)?,
    };
    let gpus = if members.is_empty() {
        Gpus::default()
    } else {
        Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default()
    };
    let describe = |member: &Member| {
        let state = state_of(member).map(|state| match state {
            State::Checkpointed if record::is_lost(member, settings) => State::Failed,
            state => member.state_behind(state),
        });
        let is_away = || {
            state.map_or_else(|| record::read(member, settings).is_some(), |state| state != State::Running)
        };
        (label.is_some() || member.page().is_some() || is_away()).then(|| Status::of(member, state, &gpus))
    };
    Ok(members.iter().filter_map(describe).collect())
}

fn state_of(member: &Member) -> Option<State> {
    let through_shim = || match member.connect()?.call(&Request::State, DRIVER_PATIENCE, || true) {
        Ok(Reply::State(state)) => Some(state.ok()),
        Err(error) if error.kind() == std::io::ErrorKind::TimedOut => Some(None),
        _ => None,
    };
    let through_driver = || {
        let (api, pid) = (driver::api().ok()?, member.process.as_ref()?.pid);
        driver::state_within(api, pid, DRIVER_PATIENCE)?.ok()
    };
    let from_driver = if member.is_stopped() { None } else { through_shim().unwrap_or_else(through_driver) };
    from_driver.or_else(|| Some(member.page()?.state()))
}

impl Status {
    fn of(member: &Member, state: Option<State>, gpus: &Gpus) -> Self {
        let is_direct = member.field(Field::DirectEngine) != 0;
        let page = member.page();
        let staged = page.filter(|_| member.is_staged());
        let listed = || member.held_on(gpus).into_iter().map(|(gpu, _)| gpu).collect();
        let used_gpus = page.map_or_else(listed, Page::gpus);
        let mut notes = member.notes();
        let hazards = page.map(Page::hazards).unwrap_or_default();
        notes.extend(hazards.iter().map(|hazard| {
            let so = match hazard {
                Hazard::Shared => "so only `cuwake checkpoint` can move it",
                _ => "which the driver may be unable to bring back",
            };
            format!("it has {}, {so}", hazard.description())
        }));
        let hazards = hazards.into_iter().map(Hazard::description).collect();
        let parked = stored::place_of(member)
            .filter(|_| stored::is_stored(member))
            .map(|(store, name)| Stored { store, name });
        if let Some(Stored { store, name }) = &parked {
            let is_awaited = member.field(Field::AwaitsImage) != 0;
            let advice = if is_awaited { "; a restore waits for it, so use `cuwake restore`" } else { "" };
            notes.push(format!("its image is in {store} as {name}{advice}"));
        }
        if member.keeps_context() {
            let left = Bytes(member.field(Field::DirectOffloaded));
            notes
                .push(format!("it has freed {left} and kept its context; a plain checkpoint frees the rest"));
        }
        if state == Some(State::Failed) {
            notes.push("it is lost: the driver has given it up; restart it".to_owned());
        }
        if member.user != user_id() {
            notes.push(format!("it belongs to user {}", member.user));
        }
        if member.is_stopped() {
            notes.push("it is stopped, so the driver cannot be asked for its state".to_owned());
        }
        Self {
            name: member.name(),
            pid: member.pid,
            uid: member.user,
            command: member.command(),
            state: state.map_or("busy", State::word),
            path: member.path(is_direct),
            gpus: used_gpus.iter().map(ToString::to_string).collect(),
            gpu_bytes: member.gpu_bytes(gpus, state),
            direct_bytes: is_direct.then(|| member.field(Field::DirectBytes)),
            image_bytes: staged.map(|_| member.image_bytes(state)),
            keeps_context: member.keeps_context(),
            wakes_by_itself: member.has_note(Note::WakesByItself),
            parked,
            pool: staged.map(|page| Pool::of(page, member.process.as_ref())),
            last_cycle: staged.filter(|page| page.get(Field::Checkpoints) > 0).map(Cycle::of),
            shim_version: page.and_then(|page| page.text(Text::ShimVersion)),
            hazards,
            notes,
        }
    }
}

impl Pool {
    fn of(page: &Page, process: Option<&Process>) -> Self {
        let measured = process.and_then(|process| measure_pool(page, process));
        Self {
            bytes: measured.map_or(page.get(Field::PoolBytes), |(bytes, _)| bytes),
            huge_share: measured
                .filter(|(bytes, _)| *bytes > 0)
                .map(|(bytes, huge)| huge as f64 / bytes as f64),
            pending_bytes: page.get(Field::PoolPending),
            pinned_bytes: page.get(Field::PinnedBytes),
            threads: page.get(Field::Threads),
            kernel: page.text(Text::Kernel),
        }
    }
}

impl Cycle {
    fn of(page: &Page) -> Self {
        let seconds = |field| Some(page.get(field) as f64 / 1e9).filter(|seconds| *seconds > 0.0);
        Self {
            number: page.get(Field::Checkpoints),
            stats: CycleStats::of(page),
            checkpoint_seconds: seconds(Field::CheckpointNanos),
            restore_seconds: seconds(Field::RestoreNanos),
            copy_out_gb_per_second: CopyStats::out(page).gb_per_second(),
            copy_in_gb_per_second: CopyStats::back(page).gb_per_second(),
        }
    }
}
