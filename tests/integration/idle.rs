//! `CUWAKE_IDLE`: leaving the GPU, waking at the next call, and making room for each other.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{CUWAKE, MIB, Rig, on_each_driver, on_simulator, program, simulated_gpu, wait_until};
use crate::subject::Subject;

const SHORT: &str = "200ms";
/// Several times that.
const A_WHILE: Duration = Duration::from_millis(800);

fn launch(rig: &Rig, name: &str, idle: &str) -> Subject {
    Subject::start(rig.command(&*CUWAKE).args(["run", "--name", name, "--idle", idle, &program("subject")]))
}

pub fn sleeps(rig: &Rig, target: impl std::fmt::Display) -> bool {
    rig.statuses(target)
        .iter()
        .all(|status| status["wakes_by_itself"] == true && status["state"] == "checkpointed")
}

#[track_caller]
fn wait_for_sleep(rig: &Rig, target: impl std::fmt::Display + Copy) {
    wait_until("it has left", || sleeps(rig, target));
}

fn cycles(rig: &Rig, name: &str) -> u64 {
    rig.status(name)["last_cycle"]["number"].as_u64().unwrap_or(0)
}

/// The runs of the command that shims have started.
fn steps(rig: &Rig) -> Vec<i32> {
    let is_step = |pid: &i32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.windows(6).any(|it| it == b"\0idle\0"))
    };
    rig.processes().into_iter().filter(is_step).collect()
}

#[test]
fn an_idle_program_leaves_and_its_next_call_brings_it_back_but_a_watchdog_does_neither() {
    on_each_driver(|rig| {
        let mut subject = launch(rig, "model", SHORT).loaded();
        subject.tell("watch");
        for _ in 0..2 {
            wait_for_sleep(rig, "model");
            let before = cycles(rig, "model");
            sleep(A_WHILE);
            assert!(sleeps(rig, "model") && cycles(rig, "model") == before && steps(rig).is_empty());
            subject.assert_intact();
        }
        subject.tell("stop");
        wait_for_sleep(rig, "model");
        assert_eq!(subject.stderr(), "");
        subject.finish();
    });
}

#[test]
fn the_variable_alone_covers_a_program_with_nothing_but_a_context() {
    on_simulator(|rig| {
        let path = format!("{}:{}", CUWAKE.parent().unwrap().display(), std::env::var("PATH").unwrap());
        let start = |path: &str| {
            let mut python = rig.preloaded("/usr/bin/python3");
            let script = "import ctypes as c, sys; d, x = c.CDLL('libcuda.so.1'), c.c_void_p(); d.cuInit(0)\n\
                          d.cuDevicePrimaryCtxRetain(c.byref(x), 0); d.cuCtxSetCurrent(x)\n\
                          for _ in sys.stdin: print(d.cuCtxSynchronize(), flush=True)";
            Subject::start(python.args(["-c", script]).env("CUWAKE_IDLE", SHORT).env("PATH", path))
        };
        let (mut subject, mut without_command) = (start(&path), start("/nowhere"));
        without_command.tell("");
        for _ in 0..2 {
            subject.tell("");
            wait_for_sleep(rig, subject.pid);
        }
        assert!(
            without_command.stderr().contains("cuwake is not on PATH") && !sleeps(rig, without_command.pid)
        );
        rig.cuwake("run --idle 2m --engine staged true").exits(2, &["needs the direct engine"]);
    });
}

#[test]
fn a_call_to_nvml_that_the_driver_holds_wakes_the_program() {
    on_each_driver(|rig| {
        let mut subject = launch(rig, "model", SHORT).loaded();
        subject.tell("nvml");
        wait_for_sleep(rig, "model");
        subject.tell("nvml").assert_intact();
    });
}

#[test]
fn the_steps_take_the_arguments_that_released_shims_give() {
    on_simulator(|rig| {
        for step in ["leave 500".to_owned(), "wake".to_owned(), format!("room {} 1024", simulated_gpu(0))] {
            rig.cuwake(&format!("idle 7 {step}")).success();
        }
    });
}

#[test]
fn a_running_kernel_is_work_and_so_are_steady_calls() {
    on_each_driver(|rig| {
        let mut subject = launch(rig, "model", "2s").loaded();
        subject.tell("queue-spin 4000");
        let before = cycles(rig, "model");
        sleep(Duration::from_secs(3));
        subject.tell("count 1");
        sleep(Duration::from_secs(4));
        assert_eq!(cycles(rig, "model"), before);
        subject.tell("stop").assert_intact();
    });
}

#[test]
fn a_checkpoint_that_a_person_asked_for_stays_until_they_restore_it() {
    on_simulator(|rig| {
        let mut subject = launch(rig, "model", "500ms").loaded();
        for is_asleep in [false, true] {
            is_asleep.then(|| wait_for_sleep(rig, "model"));
            rig.cuwake("checkpoint model").success();
            subject.send("check");
            sleep(A_WHILE);
            assert_eq!(
                [&rig.status("model")["state"], &rig.status("model")["wakes_by_itself"]],
                [&serde_json::json!("checkpointed"), &false.into()]
            );
            rig.cuwake("restore model").success();
            assert_eq!(subject.next_line(), "0");
        }
        // Another tool may bring it back too.
        wait_for_sleep(rig, "model");
        rig.cuda_checkpoint(&format!("--toggle --pid {}", subject.pid)).success();
        subject.assert_intact();
    });
}

#[test]
fn a_swap_that_fails_leaves_a_sleeping_program_able_to_wake() {
    on_simulator(|rig| {
        let (mut subject, other) = (launch(rig, "model", SHORT).loaded(), rig.subject("other"));
        rig.cuwake("checkpoint other").success();
        wait_for_sleep(rig, "model");
        let _fault = rig.fault(&other, "restore", "error 999");
        rig.cuwake("swap model other").exits(1, &["model is back as it was"]);
        assert!(sleeps(rig, "model"));
        subject.assert_intact();
    });
}

#[test]
fn without_room_it_waits_and_says_once_for_whom() {
    on_simulator(|rig| {
        let mut subject = launch(rig, "model", SHORT).loaded();
        let mut neighbour = rig.subject("neighbour");
        wait_for_sleep(rig, "model");
        neighbour.tell(&format!("leave {}", 32 * MIB));
        subject.send("check");
        wait_until("it says so", || {
            subject.stderr().contains(&format!("pid {} (subject) holds", neighbour.pid))
        });
        sleep(A_WHILE);
        neighbour.tell("give-back");
        assert_eq!((subject.next_line(), subject.stderr().lines().count()), ("0".to_owned(), 1));
    });
}

#[test]
fn a_program_that_may_not_be_checkpointed_stays_and_says_why_once() {
    on_simulator(|rig| {
        let mut subject = launch(rig, "model", "500ms");
        subject.tell("context 0").tell("managed");
        wait_until("it says so", || subject.stderr().contains("is idle, but stays on the GPU: refused"));
        sleep(2 * A_WHILE);
        assert_eq!(subject.stderr().matches("stays on the GPU").count(), 1);
        subject.tell("close-managed");
        wait_for_sleep(rig, "model");
    });
}

/// Two programs that are idle only for each other, on a GPU of 300 MiB.
fn two_programs(rig: &Rig) -> [Subject; 2] {
    ["a", "b"].map(|name| {
        let mut subject = launch(rig.set("CUWAKE_SIM_MEMORY", "300MiB"), name, "1h");
        subject.tell("context 0");
        subject
    })
}

#[test]
fn two_that_cannot_share_the_gpu_take_turns_and_what_can_never_fit_fails_at_once() {
    on_simulator(|rig| {
        let mut both = two_programs(rig);
        for subject in &mut both {
            subject.tell(&format!("random {}", 8 * MIB)).tell(&format!("zeros {}", 160 * MIB));
        }
        for turn in 0..4 {
            both[turn % 2].assert_intact();
            assert!(sleeps(rig, ["b", "a"][turn % 2]));
        }
        both[0].assert_intact();
        assert_eq!(both[0].ask(&format!("try-allocate {}", 200 * MIB)), "2");
    });
}

#[test]
fn an_allocation_waits_for_a_busy_program_and_two_that_wait_for_each_other_both_go_on() {
    on_simulator(|rig| {
        let [mut a, mut b] = two_programs(rig);
        a.tell(&format!("zeros {}", 100 * MIB)).tell("begin-capture");
        b.tell(&format!("zeros {}", 100 * MIB)).send(&format!("zeros {}", 100 * MIB));
        wait_until("it says so", || b.stderr().contains("b waits for a to go idle"));
        assert_eq!(cycles(rig, "a"), 0);
        a.send("end-capture");
        a.send(&format!("zeros {}", 100 * MIB));
        assert_eq!([a.next_line(), a.next_line(), b.next_line()], ["0"; 3]);
        [a, b].iter_mut().for_each(Subject::assert_intact);
    });
}

#[test]
fn processes_that_share_memory_leave_and_wake_together() {
    on_each_driver(|rig| {
        let mut exporter = launch(rig, "model", "500ms").loaded();
        let (mut importer, handle) = (exporter.spawn(rig).loaded(), exporter.ask("export"));
        importer.tell(&format!("import-ipc {handle}")).tell("begin-capture");
        let before = rig.status_of(exporter.pid)["last_cycle"]["number"].clone();
        sleep(2 * A_WHILE);
        assert_eq!(rig.status_of(exporter.pid)["last_cycle"]["number"], before);
        importer.tell("end-capture");
        for subject in [&mut importer, &mut exporter] {
            wait_for_sleep(rig, "model");
            subject.assert_intact();
        }
        // One that imports later wakes them.
        wait_for_sleep(rig, "model");
        rig.set("CUWAKE_ENGINE", "direct")
            .subject("other")
            .tell(&format!("import-ipc {handle}"))
            .tell("close-ipc");
        importer.tell("close-ipc");
    });
}

#[test]
fn a_step_that_is_killed_at_any_moment_is_taken_again() {
    on_simulator(|rig| {
        let mut subject = launch(rig, "model", SHORT).loaded();
        let kill_steps = || {
            steps(rig).into_iter().for_each(|pid| _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL))
        };
        for (phase, is_waking) in [
            ("lock", false),
            ("unmap", false),
            ("checkpoint", false),
            ("restore", true),
            ("create", true),
            ("unlock", true),
        ] {
            // An open capture keeps it on the GPU until the fault is in place.
            if is_waking {
                wait_for_sleep(rig, "model");
            } else {
                subject.tell("begin-capture");
            }
            let held = rig.fault(&subject, phase, "hold");
            if is_waking {
                subject.send("check");
            } else {
                subject.tell("end-capture");
            }
            held.wait_until_reached();
            kill_steps();
            drop(held);
            is_waking.then(|| assert_eq!(subject.next_line(), "0"));
            subject.assert_intact();
        }
        // Before it has reached the process.
        wait_for_sleep(rig, "model");
        let held = rig.dir.path().join("fault-any-nvml");
        fs::write(&held, "hold").unwrap();
        subject.send("check");
        wait_until("it runs", || !steps(rig).is_empty());
        kill_steps();
        fs::remove_file(held).unwrap();
        assert_eq!(subject.next_line(), "0");
    });
}
