//! `cuwake status`: where each process stands, even one that is frozen or in the middle of a copy.

use std::time::Duration;

use serde::Serialize;

use super::gpus::{self, Gpus};
use super::tally::{Copying, Tally};
use super::target::{Member, Process, Target, listing, record};
use super::{driver, output, parking};
use crate::common::cuda::State;
use crate::common::page::{Field, Hazard, Page, Text};
use crate::common::protocol::{Reply, Request};
use crate::common::runtime_dir::user_id;
use crate::common::units::Bytes;

/// The driver does not answer during a step, so after this the status page speaks for it.
const DRIVER_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Serialize)]
struct Status {
    name: Option<String>,
    pid: i32,
    uid: u32,
    command: Option<String>,
    state: &'static str,
    path: &'static str,
    gpus: Vec<String>,
    /// `None` where NVML cannot see the process.
    gpu_bytes: Option<u64>,
    /// Of those, or of the image, the bytes in the direct engine's allocations.
    direct_bytes: Option<u64>,
    /// The image that is held now: what a restore needs on the GPU.
    image_bytes: Option<u64>,
    /// The store and the manifest, while the image is there and not in memory.
    parked: Option<Parked>,
    pool: Option<Pool>,
    last_cycle: Option<Cycle>,
    shim_version: Option<String>,
    hazards: Vec<&'static str>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Parked {
    store: String,
    name: String,
}

#[derive(Serialize)]
struct Pool {
    bytes: u64,
    /// Of `bytes`, the share in huge pages, as the kernel reports it.
    huge_share: Option<f64>,
    /// Still to be preallocated.
    pending_bytes: u64,
    threads: u64,
    kernel: Option<String>,
}

#[derive(Serialize)]
struct Cycle {
    number: u64,
    #[serde(flatten)]
    tally: Tally,
    /// `None` for a step that was asked for from outside, or is still to come.
    checkpoint_seconds: Option<f64>,
    restore_seconds: Option<f64>,
    copy_out_gb_per_second: Option<f64>,
    copy_in_gb_per_second: Option<f64>,
}

pub fn status(label: Option<&str>, json: bool) -> anyhow::Result<()> {
    let settings = super::settings()?;
    let members = match label {
        Some(label) => Target::find(label, &settings)?.members,
        None => listing::in_view(&settings)?,
    };
    let gpus = if members.is_empty() {
        Gpus::default()
    } else {
        Gpus::through_nvml(gpus::BRIEFLY).unwrap_or_default()
    };
    let describe = |member: &Member| {
        let state = state_of(member).map(|state| match state {
            State::Checkpointed if record::is_lost(member, &settings) => State::Failed,
            state => member.state_behind(state),
        });
        let is_away = || {
            state.map_or_else(|| record::read(member, &settings).is_some(), |state| state != State::Running)
        };
        (label.is_some() || member.page().is_some() || is_away()).then(|| Status::of(member, state, &gpus))
    };
    let processes: Vec<_> = members.iter().filter_map(describe).collect();
    if json {
        output::json(&serde_json::json!({ "processes": processes }))
    } else if processes.is_empty() {
        output::line("no process with the shim has started CUDA; start one with `cuwake run`")
    } else {
        output::line(render(&processes))
    }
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
        let hazards: Vec<_> = page.into_iter().flat_map(Page::hazards).map(Hazard::description).collect();
        notes.extend(
            hazards
                .iter()
                .map(|hazard| format!("it has {hazard}, which the driver may be unable to bring back")),
        );
        let parked = parking::place_of(member)
            .filter(|_| parking::is_parked(member))
            .map(|(store, name)| Parked { store, name });
        if let Some(Parked { store, name }) = &parked {
            let is_awaited = member.field(Field::AwaitsImage) != 0;
            let advice = if is_awaited { "; a restore waits for it, so use `cuwake restore`" } else { "" };
            notes.push(format!("its image is in {store} as {name}{advice}"));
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
            threads: page.get(Field::Threads),
            kernel: page.text(Text::Kernel),
        }
    }
}

/// What its pool holds, as the kernel reports it.
pub fn pool_bytes(member: &Member) -> u64 {
    member.page().map_or(0, |page| Pool::of(page, member.process.as_ref()).bytes)
}

/// The bytes that the kernel says are behind the pool's addresses, and how many of them are in huge pages.
fn measure_pool(page: &Page, process: &Process) -> Option<(u64, u64)> {
    let ranges = page.pool_ranges();
    let (mut bytes, mut huge) = (0, 0);
    for map in procfs::process::Process::new(process.pid).ok()?.smaps().ok()? {
        let (start, end) = map.address;
        if ranges.iter().any(|range| range.start < end && start < range.end) {
            let size = |key| map.extension.map.get(key).copied().unwrap_or(0);
            bytes += size("Rss") + size("Swap") + size("Private_Hugetlb");
            huge += size("AnonHugePages") + size("Private_Hugetlb");
        }
    }
    Some((bytes, huge))
}

impl Cycle {
    fn of(page: &Page) -> Self {
        let seconds = |field| Some(page.get(field) as f64 / 1e9).filter(|seconds| *seconds > 0.0);
        Self {
            number: page.get(Field::Checkpoints),
            tally: Tally::of(page),
            checkpoint_seconds: seconds(Field::CheckpointNanos),
            restore_seconds: seconds(Field::RestoreNanos),
            copy_out_gb_per_second: Copying::out(page).gb_per_second(),
            copy_in_gb_per_second: Copying::back(page).gb_per_second(),
        }
    }

    fn summary(&self) -> String {
        let way = |word, seconds: Option<f64>, rate: Option<f64>| match seconds {
            Some(seconds) => Some(format!("{word} {seconds:.2} s")),
            None => Some(format!("{word} {:.1} GB/s", rate?)),
        };
        let parts = [
            self.tally.bytes.map(|bytes| Bytes(bytes).to_string()),
            way("out", self.checkpoint_seconds, self.copy_out_gb_per_second),
            way("in", self.restore_seconds, self.copy_in_gb_per_second),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

fn render(processes: &[Status]) -> String {
    let header = ["NAME", "PID", "COMMAND", "STATE", "ON GPU", "IN RAM", "HUGE", "PATH", "LAST CYCLE"];
    let row = |status: &Status| {
        let pool = status.pool.as_ref();
        let cells = [
            status.name.clone(),
            Some(status.pid.to_string()),
            status.command.clone(),
            Some(status.state.to_owned()),
            status.gpu_bytes.map(|bytes| Bytes(bytes).to_string()),
            pool.map(|pool| Bytes(pool.bytes).to_string()),
            pool.and_then(|pool| pool.huge_share).map(|share| format!("{:.0}%", share * 100.0)),
            Some(status.path.to_owned()),
            status.last_cycle.as_ref().map(Cycle::summary),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned())).to_vec()
    };
    let rows: Vec<_> =
        [header.map(String::from).to_vec()].into_iter().chain(processes.iter().map(row)).collect();
    let notes = processes.iter().flat_map(|status| {
        let shares = status
            .last_cycle
            .as_ref()
            .filter(|_| status.direct_bytes.is_some())
            .map(|cycle| format!("last cycle: {}", cycle.tally));
        shares.into_iter().chain(status.notes.clone()).map(|note| format!("\npid {}: {note}", status.pid))
    });
    output::table(&rows, &[1, 4, 5, 6]) + &notes.collect::<String>()
}
