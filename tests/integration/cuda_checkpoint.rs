//! Standing in for `cuda-checkpoint`, as CRIU's plugin and gVisor call it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use rustix::process::Signal;

use crate::control_socket::connect;
use crate::rig::{
    CUWAKE, Rig, SHIM, build, finish, number, on_each_driver, on_simulator, program, simulated_gpu,
};
use crate::subject::Subject;

/// All that a call prints, on both streams.
#[track_caller]
fn answer(rig: &Rig, flags: &str, pid: impl std::fmt::Display) -> String {
    let finished = rig.cuda_checkpoint(&format!("{flags} --pid {pid}")).success();
    finished.stdout + &finished.stderr
}

#[test]
fn each_flag_prints_what_nvidia_s_does_even_with_the_shim_preloaded_into_the_command() {
    on_each_driver(|rig| {
        let subjects = [rig.subject("model"), rig.subject_without_shim()];
        rig.set("LD_PRELOAD", &*SHIM).set("CUWAKE_LOG", "debug").set("CUWAKE_RUNTIME_DIR", "not a path");
        for (mut subject, has_shim) in subjects.into_iter().zip([true, false]) {
            let pid = subject.pid;
            let thread: u32 =
                answer(rig, "--get-restore-tid", pid).strip_suffix('\n').unwrap().parse().unwrap();
            assert!(
                fs::read_to_string(format!("/proc/{pid}/task/{thread}/comm")).unwrap().starts_with("cuda")
            );
            for (flags, state) in [
                ("--action lock --timeout 5000", "locked"),
                ("--action checkpoint", "checkpointed"),
                ("--action restore", "locked"),
                ("--action unlock", "running"),
                ("--toggle", "checkpointed"),
                ("--toggle", "running"),
            ] {
                let step = rig.cuda_checkpoint(&format!("{flags} --pid {pid}")).success();
                let is_unchecked =
                    !has_shim && matches!(state, "locked" | "checkpointed") && !flags.contains("restore");
                assert_eq!((&*step.stdout, step.stderr.is_empty()), ("", !is_unchecked), "{step:?}");
                assert!(step.stderr.lines().all(|line| line.contains("not checked: imported")));
                assert_eq!(answer(rig, "--get-state", thread), format!("{state}\n"));
            }
            subject.assert_intact();
        }
    });
}

#[test]
fn the_command_is_no_target_even_under_the_target_s_own_environment() {
    on_each_driver(|rig| {
        let subject = rig.subject("model");
        rig.set("LD_PRELOAD", &*SHIM).set("CUWAKE_NAME", "model");
        for command in ["checkpoint", "restore"] {
            let report = rig.cuwake(&format!("{command} model --json")).json();
            assert_eq!(
                (report["processes"].as_array().unwrap().len(), &report["processes"][0]["pid"]),
                (1, &subject.pid.into())
            );
        }
    });
}

#[test]
fn the_flags_work_under_any_name_and_act_on_one_pid() {
    on_simulator(|rig| {
        let [parent, child] = rig.ranks("model");
        rig.cuwake(&format!("-p {} -t 100 --action=lock", parent.pid)).success();
        assert_eq!([rig.state(&parent), rig.state(&child)], ["locked", "running"]);
        rig.cuwake("--nope").exits(2, &["Usage: cuwake"]);
        assert!(rig.cuwake("-h").success().stdout.contains("doctor"));
        // CRIU's plugin looks for this in the first 2,047 bytes.
        for help in [rig.cuwake("-h"), rig.cuda_checkpoint("-h"), rig.cuda_checkpoint("--help")] {
            assert!(help.success().stdout.find("--action").unwrap() < 2000);
        }
    });
}

#[test]
fn every_failure_exits_1_and_changes_nothing() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let pid = subject.pid;
        for usage in [
            "",
            "--toggle",
            "--pid 1",
            "--action fly --pid 1",
            "--toggle --get-state --pid 1",
            "--toggle --pid x",
            "--nope",
            "status",
        ] {
            assert_eq!(rig.cuda_checkpoint(usage).exits(1, &["--"]).stdout, "", "{usage}");
        }
        rig.cuda_checkpoint(&format!("--get-restore-tid --pid {}", std::process::id()))
            .exits(1, &["has not started CUDA"]);
        for action in ["checkpoint", "restore", "unlock"] {
            rig.cuda_checkpoint(&format!("--action {action} --pid {pid}")).exits(1, &["it is running, not"]);
        }
        subject.stop();
        for flags in ["--get-state", "--toggle", "--action lock"] {
            rig.cuda_checkpoint(&format!("{flags} --pid {pid}")).exits(1, &["is stopped", "kill -CONT"]);
        }
        subject.signal(Signal::CONT);
        subject.tell("spin 4000");
        rig.cuda_checkpoint(&format!("--action lock --pid {pid} --timeout 50")).exits(1, &["outlasted"]);
        answer(rig, "--action lock --timeout 0", pid);
        rig.cuda_checkpoint(&format!("--toggle --pid {pid}")).exits(1, &["it is locked"]);
        subject.settle();
        assert_eq!(rig.state(&subject), "locked", "this lock is no lease");
    });
}

#[test]
fn the_restore_thread_finishes_alone_while_another_is_stopped_inside_malloc() {
    let allocator = build("tests/programs/one_lock_malloc.c", "libonelock.so", &["-shared", "-fPIC"]);
    let run = |rig: &Rig, pool: &str| {
        let mut command = rig.set("CUWAKE_POOL", pool).set("CUWAKE_LOG", "debug").command(program("subject"));
        let mut subject =
            Subject::start(command.env("LD_PRELOAD", format!("{}:{allocator}", *SHIM))).loaded();
        let (pid, thread) = (subject.pid.to_string(), answer(rig, "--get-restore-tid", subject.pid));
        answer(rig, "--action lock", &pid);
        subject.settle();
        // The real driver's own thread allocates.
        if rig.simulated {
            subject.tell("hold-malloc");
        }
        let freezer = Subject::start(rig.command(program("freeze")).args([&pid, thread.trim()]));
        assert_eq!(freezer.next_line(), "frozen");
        for flags in ["--action checkpoint", "--action restore", "--action unlock", "--toggle", "--toggle"] {
            assert_eq!(answer(rig, flags, &pid), "");
        }
        let frozen = rig.status(&pid);
        assert!(
            frozen["last_cycle"]["number"] == 2 && number(&frozen["last_cycle"]["zero_bytes"]) > 0,
            "{frozen}"
        );
        freezer.finish();
        if rig.simulated {
            subject.signal(Signal::USR1);
        }
        subject.assert_intact();
        rig.cycle(&mut subject);
    };
    on_each_driver(|rig| run(rig, "32MiB"));
    on_simulator(|rig| {
        run(rig.set("CUWAKE_AFTER_RESTORE", "release").set("CUWAKE_SIM_QUIRKS", "fixed-mmap"), "auto")
    });
}

#[test]
fn everything_works_when_the_socket_is_dead_or_gone_or_speaks_another_version() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let socket = rig.files_left().remove(0);
        // In one step, since the shim makes a socket again that it finds missing.
        let replace_socket = || {
            let draft = rig.dir.path().join("draft");
            let listener = UnixListener::bind(&draft).unwrap();
            fs::rename(draft, &socket).unwrap();
            listener
        };
        let mut check = || {
            assert_eq!(answer(rig, "--get-state", subject.pid), "running\n");
            answer(rig, "--get-restore-tid", subject.pid);
            answer(rig, "--toggle", subject.pid);
            assert_eq!(rig.status("")["state"], "checkpointed");
            rig.cuwake("restore model").success();
            assert_eq!(rig.cycle(&mut subject)["path"], "staged");
        };
        drop(replace_socket());
        check();

        let stranger = replace_socket();
        std::thread::spawn(move || {
            for mut client in stranger.incoming().flatten() {
                let _ = client.read(&mut [0; 64]).and_then(|_| client.write_all(b"CUWK\x09\0\xff\0\0\0\0\0"));
            }
        });
        check();

        fs::remove_file(&socket).unwrap();
        check();
    });
}

#[test]
fn a_lock_clears_idle_clients_off_the_socket() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        let descriptors = subject.descriptors().len();
        let _idle = connect(rig);
        answer(rig, "--action lock", subject.pid);
        assert_eq!(subject.descriptors().len(), descriptors);
    });
}

#[test]
fn a_device_map_reaches_the_driver() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_GPUS", "2").subject("model");
        let mut neighbour = rig.subject("neighbour");
        let [zero, one] = [0, 1].map(simulated_gpu);
        answer(rig, "--toggle", subject.pid);
        neighbour.tell("leave 0");
        answer(rig, &format!("--action restore -d {zero}={one},{one}={zero}"), subject.pid);
        answer(rig, "--action unlock", subject.pid);
        subject.assert_intact();
        assert_eq!(rig.status("model")["gpus"], serde_json::json!([one]));
    });
}

#[test]
fn launch_job_is_handed_to_nvidia_s_command() {
    on_simulator(|rig| {
        let launch = |path: String| {
            finish(rig.command(&*CUWAKE).env("PATH", path).args(["--launch-job", "python", "-p", "x"]))
        };
        launch(rig.link_dir().display().to_string()).exits(1, &["needs NVIDIA's own"]);
        let theirs = rig.dir.path().join("cuda-checkpoint");
        finish(rig.command("sh").args(["-c", "printf '#!/bin/sh\\necho \"$@\"\\n' >\"$0\""]).arg(&theirs))
            .success();
        fs::set_permissions(&theirs, PermissionsExt::from_mode(0o755)).unwrap();
        let output =
            launch(format!("{}:{}", rig.link_dir().display(), rig.dir.path().display())).success().stdout;
        assert_eq!(output, "--launch-job python -p x\n");
    });
}
