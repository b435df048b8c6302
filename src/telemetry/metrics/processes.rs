//! Each process's series. They come from its status page, so the process does nothing for a scrape.

use super::Sheet;
use crate::abi::cuda::State;
use crate::abi::journal::Phase;
use crate::abi::page::{Field, Page, Text};
use crate::gpu::{self, Gpus};
use crate::ops::stored;
use crate::target::Member;
use crate::target::stats::{CopyStats, CycleStats};

const STATES: [State; 6] = [
    State::Running,
    State::Locked,
    State::Checkpointing,
    State::Checkpointed,
    State::Restoring,
    State::Failed,
];

const COUNTERS: [(&str, &str, Field); 7] = [
    ("checkpoints_total", "Checkpoints whose image went into the pool.", Field::Checkpoints),
    ("restores_total", "Restores by cuwake's commands.", Field::Restores),
    ("restore_page_faults_total", "Page faults in the process during those restores.", Field::RestoreFaults),
    (
        "slow_checkpoints_total",
        "Checkpoints left to the driver alone, or to the staged engine in place of the direct one.",
        Field::SlowCheckpoints,
    ),
    ("driver_errors_total", "Steps that the driver failed, lock timeouts included.", Field::DriverErrors),
    ("blocks_copied_again_total", "Blocks that a restore found wrong on the GPU.", Field::BlocksCopiedAgain),
    ("refusals_total", "Commands that were refused, counted on one process of the target.", Field::Refusals),
];

pub fn describe(members: Vec<Member>, sheet: &mut Sheet) {
    sheet.add("processes", "Processes that have the shim.", &[], members.len() as f64);
    let gpus = &Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default();
    for mut member in members {
        // Pids of other containers may clash, and their sockets' names do not.
        let pid = match (&member.process, member.lock_order().1) {
            (None, Some(socket)) => socket.to_string_lossy().trim_end_matches(".sock").to_owned(),
            _ => member.pid.to_string(),
        };
        // One in another container has sent its page once, and is not asked again for each figure.
        member.socket = None;
        let (member, Some(page)) = (&member, member.page()) else { continue };
        let mut series = Series { sheet, target: member.name().unwrap_or_else(|| pid.clone()), pid };
        series.standing(member, page, gpus);
        series.history(page);
        if member.is_staged() && page.get(Field::Checkpoints) > 0 {
            series.last_cycle(page);
        }
    }
}

struct Series<'a> {
    sheet: &'a mut Sheet,
    target: String,
    pid: String,
}

impl Series<'_> {
    fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let own = [("target", &*self.target), ("pid", &*self.pid)];
        self.sheet.add(name, help, &[&own, labels].concat(), value);
    }

    fn standing(&mut self, member: &Member, page: &Page, gpus: &Gpus) {
        let [command, version] =
            [member.command(), page.text(Text::ShimVersion)].map(Option::unwrap_or_default);
        let path = member.path(page.get(Field::DirectEngine) != 0);
        let about = [("command", &*command), ("path", path), ("shim_version", &*version)];
        self.add("process_info", "What the process is, and what moves its bytes.", &about, 1.0);

        let state = member.state_behind(page.state());
        for each in STATES {
            let help = "1 for the state that the process is in.";
            self.add("state", help, &[("state", each.word())], (each == state).into());
        }
        let help = "1 while it is checkpointed with its context left on the GPU.";
        self.add("keeps_context", help, &[], member.keeps_context().into());
        let help = "Bytes of the pool that a restore sends to the GPU with no copy by the CPU.";
        self.add("pinned_bytes", help, &[], page.get(Field::PinnedBytes) as f64);
        let places = [
            ("gpu", member.gpu_bytes(gpus, Some(state))),
            ("host", Some(page.get(Field::PoolBytes))),
            ("store", Some(if stored::is_stored(member) { member.image_bytes(Some(state)) } else { 0 })),
        ];
        for (place, bytes) in places.into_iter().filter_map(|(place, bytes)| Some((place, bytes?))) {
            let help = "Bytes on the GPU, in the pool, and of an image that is parked in a store.";
            self.add("memory_bytes", help, &[("place", place)], bytes as f64);
        }
        for note in page.notes() {
            let help = "1 for each note that `cuwake status` shows, such as why a slow path is taken.";
            self.add("note", help, &[("reason", &note.word())], 1.0);
        }
    }

    fn history(&mut self, page: &Page) {
        for (name, help, field) in COUNTERS {
            self.add(name, help, &[], page.get(field) as f64);
        }
        for phase in Phase::ALL {
            let (help, seconds) = ("Time in each phase of the steps.", page.nanos_in(*phase) as f64 / 1e9);
            self.add("phase_seconds_total", help, &[("phase", phase.word())], seconds);
        }
    }

    fn last_cycle(&mut self, page: &Page) {
        let ways = [
            ("checkpoint", Field::CheckpointNanos, CopyStats::out(page)),
            ("restore", Field::RestoreNanos, CopyStats::back(page)),
        ];
        for (step, nanos, copying) in ways {
            if let nanos @ 1.. = page.get(nanos) {
                let help = "How long the step took in the last cycle.";
                self.add("last_step_seconds", help, &[("step", step)], nanos as f64 / 1e9);
            }
            if let Some(rate) = copying.gb_per_second() {
                let help = "The rate of the step's copy in the last cycle.";
                self.add("last_copy_bytes_per_second", help, &[("step", step)], rate * 1e9);
            }
        }
        let CycleStats { zero_bytes, unchanged_bytes, copied_bytes, saved_by_packing_bytes, .. } =
            CycleStats::of(page);
        let help = "What packing saved of the last checkpoint's bytes.";
        self.add("last_saved_by_packing_bytes", help, &[], saved_by_packing_bytes.unwrap_or(0) as f64);
        let help = "What the helper put on the GPU during the last restore.";
        self.add("last_overlapped_bytes", help, &[], page.get(Field::OverlappedBytes) as f64);
        for (kind, bytes) in [("zero", zero_bytes), ("unchanged", unchanged_bytes), ("copied", copied_bytes)]
        {
            let help = "What became of the last checkpoint's bytes.";
            self.add("last_image_bytes", help, &[("kind", kind)], bytes.unwrap_or(0) as f64);
        }
    }
}
