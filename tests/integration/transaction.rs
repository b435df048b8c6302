//! A named fault at each phase of a transaction, and where it leaves every process.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::thread::sleep;
use std::time::Duration;

use cuwake::os::cpus;
use cuwake::os::runtime_dir::user_id;
use rustix::process::Signal;

use crate::rig::{
    CUWAKE, MIB, Rig, SIMULATOR, finish, on_each_driver, on_simulator, program, skip, wait_until,
};
use crate::subject::Subject;

/// Each phase, the command that goes through it, and the states before and after that command.
const PHASES: [(&str, &str, &str, &str); 6] = [
    ("lock", "checkpoint", "running", "checkpointed"),
    ("checkpoint", "checkpoint", "running", "checkpointed"),
    ("checkpoint-copy", "checkpoint", "running", "checkpointed"),
    ("restore", "restore", "checkpointed", "running"),
    ("restore-copy", "restore", "checkpointed", "running"),
    ("unlock", "restore", "checkpointed", "running"),
];

fn bring_to(rig: &Rig, state: &str) {
    rig.cuwake(if state == "running" { "restore model" } else { "checkpoint model" }).success();
}

fn line(rank: &Subject, standing: &str) -> String {
    format!("\n  pid {} (subject): {standing}", rank.pid)
}

#[test]
fn when_rank_2_of_4_fails_all_go_back_with_a_line_each() {
    on_simulator(|rig| {
        let mut ranks = rig.ranks::<4>("model");
        for (phase, command, before, _) in PHASES {
            bring_to(rig, before);
            let fault = rig.fault(&ranks[2], phase, "error 999");
            let failed = format!(
                "failed on pid {} (subject): the driver answered CUDA_ERROR_UNKNOWN (999)",
                ranks[2].pid
            );
            let report = rig.cuwake(&format!("{command} model")).exits(1, &[&failed]).stderr;
            for rank in &ranks {
                assert!(report.contains(&line(rank, &format!("{before}, as before"))), "{phase}: {report}");
                assert_eq!(rig.state(rank), before, "{phase}");
            }
            drop(fault);
            bring_to(rig, "running");
            ranks.iter_mut().for_each(Subject::assert_intact);
        }
    });
}

#[test]
fn a_rank_that_the_driver_loses_is_named_and_the_rest_go_back() {
    for (phase, command, before, code, why) in [
        ("checkpoint-copy", "checkpoint", "running", 801, "has given it up"),
        ("restore", "restore", "checkpointed", 2, "too full"),
    ] {
        on_simulator(|rig| {
            let [first, second] = rig.ranks("model");
            bring_to(rig, before);
            let _fault = rig.fault(&second, phase, &format!("lose {code}"));
            let command = format!("{command} model");
            rig.cuwake(&command).exits(
                1,
                &[&line(&second, "it is lost"), why, &line(&first, &format!("{before}, as before"))],
            );
            rig.cuwake(&command).exits(1, &["is lost"]);
            assert_eq!(rig.state(&first), before);
        });
    }
}

#[test]
fn a_rollback_does_not_restore_into_memory_that_was_taken_meanwhile() {
    on_simulator(|rig| {
        let [mut first, second] = rig.ranks("model");
        let mut neighbour = rig.subject("neighbour");
        let fault = rig.fault(&second, "checkpoint", "hold");
        let checkpoint = rig.start_cuwake("checkpoint model --force");
        wait_until("the first rank is off", || rig.state(&first) == "checkpointed");
        neighbour.tell(&format!("leave {MIB}"));
        let failure = rig.fault(&second, "checkpoint", "error 999");
        checkpoint
            .finish()
            .exits(1, &["bringing it back was refused", &line(&first, "checkpointed, but was running")]);
        drop((fault, failure, neighbour));
        bring_to(rig, "running");
        first.assert_intact();
    });
}

#[test]
fn a_rollback_does_not_checkpoint_a_rank_that_has_imported_memory_meanwhile() {
    on_simulator(|rig| {
        let [mut first, second] = rig.ranks("model");
        bring_to(rig, "checkpointed");
        let _held = rig.fault(&second, "unlock", "hold");
        let restore = rig.start_cuwake("restore model");
        first.tell("import-vmm");
        let _failure = rig.fault(&second, "unlock", "once 999");
        restore
            .finish()
            .exits(1, &["taking it off again was refused", &line(&first, "running, but was checkpointed")]);
        first.assert_intact();
    });
}

#[test]
fn transient_errors_are_retried_a_bounded_number_of_times() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        for (phase, command, before, after) in PHASES {
            bring_to(rig, before);
            let _fault = rig.fault(&subject, phase, "once 46");
            rig.cuwake(&format!("{command} model")).success();
            assert_eq!(rig.state(&subject), after);
        }
        let _fault = rig.fault(&subject, "checkpoint", "error 802");
        rig.cuwake("checkpoint model").exits(1, &["CUDA_ERROR_SYSTEM_NOT_READY"]);
        assert_eq!(rig.events().iter().filter(|event| event.ends_with(" checkpoint")).count(), 4);
        subject.assert_intact();
    });
}

#[test]
fn a_kernel_that_outlasts_the_lock_leaves_all_running_and_is_named() {
    on_each_driver(|rig| {
        let mut idle = rig.subject("model");
        let mut busy = idle.spawn(rig).loaded();
        busy.tell("spin 6000");
        let stuck = format!("lock failed on pid {}", busy.pid);
        rig.cuwake("checkpoint model --lock-timeout 300ms")
            .exits(1, &[&stuck, "outlasted", &line(&idle, "running, as before")]);
        assert_eq!([rig.state(&idle), rig.state(&busy)], ["running", "running"]);
        idle.assert_intact();
        busy.assert_intact();
    });
}

#[test]
fn when_one_rank_s_lock_blocks_another_all_are_let_go_and_tried_again() {
    on_simulator(|rig| {
        let [first, second] = rig.ranks("model");
        let _fault = rig.fault(&second, "lock", "once 600");
        bring_to(rig, "checkpointed");
        let events = rig.events();
        let of_first = events.iter().filter_map(|event| event.strip_prefix(&format!("{} ", first.pid)));
        assert_eq!(
            of_first.filter(|phase| *phase != "done").collect::<Vec<_>>(),
            ["lock", "unlock", "lock", "checkpoint", "checkpoint-copy"]
        );
    });
}

#[test]
fn a_step_that_hangs_meets_its_deadline_and_the_shim_settles_it_later() {
    on_simulator(|rig| {
        let [mut first, mut second] = rig.ranks("model");
        for (phase, command, before, _) in PHASES {
            bring_to(rig, before);
            let fault = rig.fault(&second, phase, "hold");
            let command = format!("{command} model --timeout 3s --lock-timeout 30ms");
            rig.cuwake(&command).exits(
                1,
                &[&line(&second, "no answer in time"), &line(&first, &format!("{before}, as before"))],
            );
            drop(fault);
            wait_until("it is not locked", || rig.state(&second) != "locked");
        }
        bring_to(rig, "running");
        first.assert_intact();
        second.assert_intact();
    });
}

#[test]
fn a_target_that_dies_is_reported_and_leaves_nothing_behind() {
    for (phase, command, before, _) in PHASES {
        for has_shim in [true, false] {
            on_simulator(|rig| {
                let mut subject = if has_shim { rig.subject("model") } else { rig.subject_without_shim() };
                subject.ask("fork stays");
                if before == "checkpointed" {
                    rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
                }
                let _fault = rig.fault(&subject, phase, "die");
                rig.cuwake(&format!("{command} {}", subject.pid))
                    .exits(1, &[&line(&subject, "target exited")]);
                assert_eq!(rig.files_left(), [""; 0].map(std::path::PathBuf::from), "{phase}");
            });
        }
    }
}

#[test]
fn a_command_that_is_killed_leaves_no_lock_and_the_next_one_finishes() {
    on_simulator(|rig| {
        let mut ranks = rig.ranks::<2>("model");
        for (phase, command, before, after) in PHASES {
            bring_to(rig, before);
            let fault = rig.fault(&ranks[1], phase, "hold");
            let killed = rig.start_cuwake(&format!("{command} model"));
            fault.wait_until_reached();
            drop(killed);
            drop(fault);
            wait_until("none is locked", || ranks.iter().all(|rank| rig.state(rank) != "locked"));
            rig.cuwake(&format!("{command} model")).success();
            assert!(ranks.iter().all(|rank| rig.state(rank) == after), "{phase}");
            bring_to(rig, "running");
            ranks.iter_mut().for_each(Subject::assert_intact);
        }
    });
}

#[test]
fn without_the_shim_ctrl_c_waits_and_a_lock_left_by_a_kill_is_finished_next_time() {
    on_simulator(|rig| {
        let mut subject = rig.subject_without_shim();
        for (signal, state) in [(Signal::INT, "checkpointed"), (Signal::KILL, "locked")] {
            let fault = rig.fault(&subject, "lock", "hold");
            let checkpoint = rig.start_cuwake(&format!("checkpoint {}", subject.pid));
            fault.wait_until_reached();
            checkpoint.signal(signal);
            sleep(Duration::from_millis(50));
            drop(fault);
            checkpoint.finish();
            assert_eq!(rig.state(&subject), state);
            rig.cuwake(&format!("restore {}", subject.pid)).success();
            subject.assert_intact();
        }
    });
}

#[test]
fn a_lock_taken_by_someone_else_outlasts_a_failed_transaction() {
    on_simulator(|rig| {
        let [first, second] = rig.ranks("model");
        assert_eq!(rig.outside(first.pid, "lock"), "0");
        let _fault = rig.fault(&second, "checkpoint-copy", "error 999");
        rig.cuwake("checkpoint model").exits(1, &[&line(&first, "locked, as before")]);
        first.settle();
        assert_eq!([rig.state(&first), rig.state(&second)], ["locked", "running"]);
    });
}

#[test]
fn the_driver_s_304_becomes_three_different_messages() {
    on_simulator(|rig| {
        let lost = rig.subject_without_shim();
        let _fault = rig.fault(&lost, "restore", "lose 2");
        assert_eq!(rig.outside(lost.pid, "lock checkpoint restore"), "0 0 2");
        let restore = format!("--action restore --pid {}", lost.pid);
        rig.cuwake(&restore).exits(1, &["it is lost: an earlier restore failed"]);

        if user_id() == 0 {
            // The checkout may lie where another user cannot read.
            let [cuwake, libcuda] = ["cuwake", "libcuda.so.1"].map(|name| rig.dir.path().join(name));
            finish(
                rig.command("cp")
                    .arg(&*CUWAKE)
                    .arg(format!("{}/libcuda.so.1", *SIMULATOR))
                    .arg(rig.dir.path()),
            )
            .success();
            for path in [rig.dir.path(), &cuwake, &libcuda] {
                fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
            }
            for command in
                [restore.clone(), format!("restore {}", lost.pid), format!("--get-state -p {}", lost.pid)]
            {
                let mut stranger = rig.command(&cuwake);
                finish(stranger.uid(65534).env("LD_LIBRARY_PATH", rig.dir.path()).args(command.split(' ')))
                    .exits(1, &["no permission"]);
            }
        } else {
            skip("root");
        }

        drop(lost);
        rig.cuwake(&restore).exits(1, &["target exited"]);
    });
}

#[test]
fn two_commands_on_one_target_take_turns() {
    for has_shim in [true, false] {
        on_simulator(|rig| {
            let mut subject = if has_shim { rig.subject("model") } else { rig.subject_without_shim() };
            let fault = rig.fault(&subject, "checkpoint-copy", "hold");
            let checkpoint = rig.start_cuwake(&format!("checkpoint {}", subject.pid));
            fault.wait_until_reached();
            let mut restore = rig.start_cuwake(&format!("restore {} --json", subject.pid));
            rig.cuwake(&format!("restore {} --timeout 200ms", subject.pid))
                .exits(3, &["another command is still at work"]);
            assert!(!restore.is_done());
            drop(fault);
            checkpoint.finish().success();
            assert_eq!(restore.finish().json()["changed"], true);
            subject.assert_intact();
        });
    }
}

#[test]
fn two_restores_onto_one_gpu_take_turns_even_if_the_first_command_is_killed() {
    for (kill, flags) in [(false, "restore"), (true, "restore"), (true, "--action restore --pid")] {
        on_simulator(|rig| {
            // Room for either, and not for both.
            rig.set("CUWAKE_SIM_MEMORY", "100MiB");
            let [mut first, second] = ["first", "second"].map(|name| {
                let subject = rig.subject(name);
                rig.cuwake(&format!("checkpoint {name}")).success();
                subject
            });
            let fault = rig.fault(&first, "restore", "hold");
            let holder = rig.start_cuwake(&format!("{flags} {}", first.pid));
            fault.wait_until_reached();
            let holder = Some(holder).filter(|_| !kill);
            let mut waiter = rig.start_cuwake("restore second");
            sleep(Duration::from_millis(300));
            assert!(!waiter.is_done());
            drop(fault);
            waiter.finish().exits(3, &["short"]);
            holder.map(|holder| holder.finish().success());
            rig.cuwake("restore first").success();
            first.assert_intact();
            assert_eq!(rig.state(&second), "checkpointed");
        });
    }
}

#[test]
fn ranks_copy_at_the_same_time_and_share_the_cpus() {
    on_simulator(|rig| {
        let ranks = rig.ranks::<2>("model");
        let faults = ranks.each_ref().map(|rank| rig.fault(rank, "checkpoint-copy", "hold"));
        let checkpoint = rig.start_cuwake("checkpoint model");
        faults.iter().for_each(|fault| fault.wait_until_reached());
        drop(faults);
        checkpoint.finish().success();
        let threads: Vec<_> =
            rig.statuses("model").iter().map(|status| status["pool"]["threads"].clone()).collect();
        assert_eq!(threads, [cpus::copy_threads(cpus::usable(), 2); 2]);
    });
}

#[test]
fn two_targets_that_are_each_pid_1_are_told_apart_from_the_host_and_from_a_sidecar() {
    on_simulator(|rig| {
        let container = || rig.unshare(&["--pid", "--fork", "--mount-proc", "--kill-child"]);
        let start = |name| {
            Some(
                Subject::start(container()?.arg(&*CUWAKE).args(["run", "--name", name, &program("subject")]))
                    .loaded(),
            )
        };
        let (Some(mut first), Some(mut second)) = (start("first"), start("second")) else { return };
        assert_eq!([first.ask("pid"), second.ask("pid")], ["1", "1"]);
        let states = || ["first", "second"].map(|name| rig.status(name)["state"].clone());
        let sidecar =
            |command: &str| finish(container().unwrap().arg(&*CUWAKE).args(command.split(' '))).success();

        rig.cuwake("checkpoint first").success();
        assert_eq!(states(), ["checkpointed", "running"]);
        sidecar("swap second first");
        assert_eq!(states(), ["running", "checkpointed"]);
        rig.cuwake(&format!("restore {}", second.pid)).success();
        first.assert_intact();
        second.assert_intact();
    });
}

#[test]
fn a_process_without_the_shim_takes_the_slow_path_and_says_what_went_unchecked() {
    on_each_driver(|rig| {
        let mut subject = rig.subject_without_shim();
        let notes = [
            "runs without the shim, so the driver copies alone",
            "not checked: imported, multicast or host VMM memory",
        ];
        rig.cuwake(&format!("checkpoint {}", subject.pid)).exits(0, &notes);
        assert_eq!(rig.status(subject.pid)["path"], "driver");
        let report = rig.cuwake(&format!("restore {} --json", subject.pid)).json();
        assert_eq!(
            (&report["unchecked"], &report["bytes"]),
            (&serde_json::json!([]), &serde_json::Value::Null)
        );
        subject.assert_intact();

        assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
        rig.cuwake(&format!("restore {}", subject.pid)).success();
        assert!(rig.files_left().is_empty());
    });
}
