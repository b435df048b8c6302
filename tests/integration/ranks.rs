//! Ranks whose collectives really wait for each other stop together and come back together, whatever fails.

use std::time::Duration;

use cuwake::os::process::Process;
use rustix::process::Signal;

use crate::rig::{CUWAKE, Rig, on_each_driver, on_simulator, program, wait_until};
use crate::snapshots::{self, OffTheGpu, with_criu};
use crate::subject::Subject;

/// Eight ranks that spin may share two cores with other tests, and take longer to stop than the default allows.
const CHECKPOINT: &str = "checkpoint ranks --lock-timeout 45s";
/// Each call that a rank makes for a checkpoint or a restore, in order.
const LEAVING: [&str; 7] = ["lock", "unlock", "unmap", "release", "upload", "download", "checkpoint"];
const RETURNING: [&str; 9] =
    ["restore", "unlock", "create", "map", "access", "upload", "lock", "export", "import"];

pub struct Ranks {
    pub leader: Subject,
    pids: Vec<u32>,
    tree: Vec<Process>,
}

impl Ranks {
    /// They are at rest until told to go.
    pub fn start(rig: &Rig, count: usize, how: &str, depth: usize) -> Self {
        Self::start_with(rig, count, how, depth, 2)
    }

    pub fn start_with(rig: &Rig, count: usize, how: &str, depth: usize, mebibytes: u64) -> Self {
        let gpus = if rig.simulated { count } else { 1 };
        let arguments = format!(
            "run --name ranks --engine direct -- {} {count} {gpus} {how} {depth} {mebibytes}",
            program("ranks")
        );
        rig.set("CUWAKE_SIM_GPUS", gpus.to_string());
        let leader = Subject::start(rig.command(&*CUWAKE).args(arguments.split(' ')));
        let pids = leader.next_line().split(' ').map(|pid| pid.parse().unwrap()).collect();
        let tree = Process::trees(Vec::from_iter(Process::find(leader.pid as i32).unwrap())).unwrap();
        Self { leader, pids, tree }
    }

    /// Each finds its data whole, and they finish more collectives with every count right.
    #[track_caller]
    pub fn assert_intact(&mut self) {
        assert_eq!(self.leader.ask("survivors"), self.pids.len().to_string());
        self.leader.tell("go");
    }
}

/// Ranks outlive their leader by a moment, and would keep the name from the next ones.
impl Drop for Ranks {
    fn drop(&mut self) {
        let _ = Process::kill_all(&self.tree);
    }
}

fn states(rig: &Rig) -> Vec<String> {
    rig.statuses("ranks").iter().map(|status| status["state"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn busy_ranks_are_stopped_at_any_moment() {
    on_each_driver(|rig| {
        let shapes = [(2, "vmm", 1), (2, "legacy", 32), (2, "host", 4), (4, "legacy", 8), (8, "vmm", 4)];
        for (count, how, depth) in shapes.into_iter().filter(|shape| rig.simulated || shape.0 == 2) {
            let mut ranks = Ranks::start(rig, count, how, depth);
            for cycle in 0..4 {
                ranks.assert_intact();
                std::thread::sleep(Duration::from_micros(cycle * 1700));
                rig.cuwake(CHECKPOINT).success();
                rig.statuses("ranks").iter().for_each(|status| assert_eq!(status["gpu_bytes"], 0));
                rig.cuwake("restore ranks").success();
            }
            ranks.assert_intact();
        }
    });
}

#[test]
fn ranks_that_cannot_be_stopped_in_time_carry_on() {
    on_simulator(|rig| {
        let mut ranks = Ranks::start(rig, 3, "vmm", 4);
        ranks.assert_intact();
        // One is stuck in a call, so the others wait in a collective.
        let stuck = rig.fault_in(ranks.pids[1], "wait", "hold");
        stuck.wait_until_reached();
        rig.cuwake("checkpoint ranks --lock-timeout 1s").exits(1, &["lock's timeout", "running, as before"]);
        assert!(!rig.events().iter().any(|event| event.ends_with(" lock")));
        drop(stuck);
        ranks.assert_intact();
    });
}

#[test]
fn independent_workers_with_long_launches_are_stopped_too() {
    on_simulator(|rig| {
        let mut workers = rig.set("CUWAKE_ENGINE", "direct").ranks::<2>("model");
        for worker in &mut workers {
            worker.tell("keep-spinning 240");
            std::thread::sleep(Duration::from_millis(120));
        }
        rig.cuwake("checkpoint model").success();
        rig.cuwake("restore model").success();
        workers.iter_mut().for_each(Subject::assert_intact);
    });
}

#[test]
fn no_rank_lets_go_until_all_have_stopped_and_none_runs_until_all_are_back() {
    on_simulator(|rig| {
        let mut ranks = Ranks::start(rig, 2, "vmm", 4);
        let [slow, other] = ranks.pids[..] else { panic!() };
        for (command, phase, too_early) in [("checkpoint", "lock", "unmap"), ("restore", "import", "wait")] {
            (command == "checkpoint").then(|| ranks.assert_intact());
            let hold = rig.fault_in(slow, phase, "hold");
            let running = rig.start_cuwake(&format!("{command} ranks --lock-timeout 45s"));
            hold.wait_until_reached();
            std::thread::sleep(Duration::from_millis(200));
            let watch = rig.fault_in(other, too_early, "once 0");
            std::thread::sleep(Duration::from_millis(200));
            assert!(!watch.is_spent(), "{command}");
            drop(hold);
            running.finish().success();
        }
        ranks.assert_intact();
    });
}

#[test]
fn a_command_that_is_killed_at_any_step_leaves_all_ranks_restorable() {
    on_simulator(|rig| {
        for count in [2, 4, 8] {
            let mut ranks = Ranks::start(rig, count, "vmm", 2);
            let steps = LEAVING
                .map(|phase| ("checkpoint", phase))
                .into_iter()
                .chain(RETURNING.map(|it| ("restore", it)));
            for (index, (command, phase)) in steps.enumerate() {
                ranks.assert_intact();
                (command == "restore").then(|| rig.cuwake(CHECKPOINT).success());
                let hold = rig.fault_in(ranks.pids[index % count], phase, "hold");
                let running = rig.start_cuwake(&format!("{command} ranks --lock-timeout 45s"));
                hold.wait_until_reached();
                drop(running);
                drop(hold);
                wait_until("none is left locked", || {
                    states(rig).iter().all(|it| it == "running" || it == "checkpointed")
                });
                rig.cuwake("restore ranks").success();
            }
            ranks.assert_intact();
        }
    });
}

#[test]
fn an_error_in_any_rank_at_any_step_leaves_all_as_they_were() {
    on_simulator(|rig| {
        for (count, how) in [(2, "host"), (4, "legacy"), (8, "vmm")] {
            let mut ranks = Ranks::start(rig, count, how, 2);
            // Every rank of two, and each in turn of more.
            let turns = |index: usize| if count == 2 { vec![0, 1] } else { vec![index % count] };
            for (index, phase) in LEAVING.into_iter().enumerate() {
                for rank in turns(index) {
                    ranks.assert_intact();
                    let fault = rig.fault_in(ranks.pids[rank], phase, "once 999");
                    // After a failed scan the staged engine would stand in, and that is refused.
                    rig.cuwake(CHECKPOINT)
                        .exits(if phase == "upload" { 3 } else { 1 }, &[&ranks.pids[rank].to_string()]);
                    assert!(
                        fault.is_spent() && states(rig).iter().all(|state| state == "running"),
                        "{phase}"
                    );
                }
            }
            ranks.assert_intact();
            rig.cuwake(CHECKPOINT).success();
            for (index, phase) in RETURNING.into_iter().enumerate() {
                for rank in turns(index + LEAVING.len()) {
                    let fault = rig.fault_in(ranks.pids[rank], phase, "once 999");
                    let failed = rig.cuwake("restore ranks").exits(1, &[]);
                    assert!(fault.is_spent(), "{phase}: {}", failed.stderr);
                    rig.cuwake("restore ranks").success();
                    ranks.assert_intact();
                    rig.cuwake(CHECKPOINT).success();
                }
            }
        }
    });
}

#[test]
fn the_death_of_a_rank_at_any_step_leaves_the_others_running_with_their_data() {
    on_simulator(|rig| {
        let steps =
            LEAVING.map(|phase| ("checkpoint", phase)).into_iter().chain(RETURNING.map(|it| ("restore", it)));
        for (index, (command, phase)) in steps.enumerate() {
            let count = [2, 4, 8][index % 3];
            let mut ranks = Ranks::start(rig, count, "vmm", 2);
            ranks.leader.tell("go").tell("rest");
            (command == "restore").then(|| rig.cuwake(CHECKPOINT).success());
            let _death = rig.fault_in(ranks.pids[index % count], phase, "die");
            rig.cuwake(&format!("{command} ranks --lock-timeout 45s")).exits(1, &["exited"]);
            // It says so if the dead rank's buffer is gone.
            let restore = rig.cuwake("restore ranks");
            assert!(restore.code == Some(0) || restore.stderr.contains("is running"), "{phase}: {restore:?}");
            assert_eq!(ranks.leader.ask("survivors"), (count - 1).to_string(), "{command} {phase}");
            ranks.leader.signal(Signal::KILL);
            wait_until("they are gone", || rig.processes().is_empty());
        }
    });
}

#[test]
fn ranks_are_parked_in_a_store_and_swapped() {
    on_simulator(|rig| {
        let mut ranks = Ranks::start(rig.set("CUWAKE_STORE", rig.dir.path().join("store")), 2, "host", 2);
        let mut other = rig.subject("other");
        ranks.assert_intact();
        rig.cuwake("checkpoint ranks --to").success();
        rig.cuwake("swap other ranks").success();
        ranks.assert_intact();
        rig.cuwake("swap ranks other").success();
        other.assert_intact();
        rig.cuwake("restore ranks").success();
        ranks.assert_intact();
    });
}

#[test]
fn ranks_start_from_a_snapshot() {
    on_each_driver(|rig| {
        let Some(_) = with_criu(rig) else { return };
        for how in ["host", "legacy"] {
            let mut ranks = Ranks::start(rig, 2, how, 2);
            ranks.assert_intact();
            rig.cuwake(&format!("snapshot save ranks {how} --end")).success();
            ranks.leader = snapshots::start(rig, how);
            let off_the_gpu = OffTheGpu(rig, "ranks");
            ranks.assert_intact();
            rig.cuwake(CHECKPOINT).success();
            rig.cuwake("restore ranks").success();
            ranks.assert_intact();
            drop(off_the_gpu);
            ranks.leader.signal(Signal::TERM);
            ranks.leader.exit_code();
        }
    });
}

#[test]
fn one_process_copies_for_all_its_gpus_at_once() {
    on_simulator(|rig| {
        let subject = rig.set("CUWAKE_SIM_GPUS", "3").set("CUWAKE_THREADS", "1").direct_subject("model");
        let mut subject = subject.loaded_on(1).loaded_on(2);
        for (command, phase) in [("checkpoint", "unmap"), ("restore", "upload")] {
            let hold = rig.fault(&subject, phase, "hold");
            let running = rig.start_cuwake(&format!("{command} model"));
            wait_until("all three have begun", || hold.times_reached() == 3);
            drop(hold);
            running.finish().success();
        }
        subject.tell("peers").tell("check");
    });
}
