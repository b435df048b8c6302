//! A restore that finds the GPU full waits inside the process, whoever asked for it.

use std::thread::sleep;
use std::time::Duration;

use crate::rig::{MIB, Rig, Running, on_each_driver, on_simulator, program, wait_until};
use crate::subject::Subject;

const WAITS: &str = "its restore waits for GPU memory";

fn wait_until_it_waits(rig: &Rig, subject: &Subject) {
    wait_until("status says why", || {
        let status = rig.status(subject.pid);
        status["state"] == "restoring" && status["notes"].to_string().contains(WAITS)
    });
}

#[test]
fn a_restore_onto_a_full_gpu_finishes_once_there_is_room() {
    for engine in ["staged", "direct", "off"] {
        on_each_driver(|rig| {
            let mut neighbour = rig.subject_without_shim();
            let mut subject = rig.set("CUWAKE_ENGINE", engine).subject("model");
            let pid = subject.pid.to_string();
            for is_from_outside in [true, false] {
                rig.cuwake("checkpoint model").success();
                neighbour.tell(&format!("leave {}", 8 * MIB));
                let mut restore = match is_from_outside {
                    true => Running::start(rig.command(program("outside")).args([&pid, "restore", "unlock"])),
                    false => rig.start_cuwake("restore model --force"),
                };
                wait_until_it_waits(rig, &subject);
                match is_from_outside {
                    true => drop(rig.cuwake("restore model").exits(3, &[WAITS])),
                    false => restore.wait_to_say(WAITS),
                }
                assert!(!restore.is_done());
                neighbour.tell("give-back");
                restore.finish().success();
                subject.assert_intact();
                assert!(!rig.status("model")["notes"].to_string().contains(WAITS));
            }
        });
    }
}

#[test]
fn memory_that_is_taken_between_the_check_and_the_restore_only_delays_it() {
    on_simulator(|rig| {
        let [mut subject, mut neighbour] = ["model", "neighbour"].map(|name| rig.subject(name));
        rig.cuwake("checkpoint model").success();
        let hold = rig.fault(&subject, "restore", "hold");
        let restore = rig.start_cuwake("restore model --timeout 2s");
        hold.wait_until_reached();
        neighbour.tell(&format!("leave {MIB}"));
        drop(hold);
        restore.finish().exits(1, &["it may still finish"]);
        // With no command left, the shim unlocks it too.
        neighbour.tell("give-back");
        subject.assert_intact();
    });
}

/// Nearly every one of the driver's allocations then fails at least once.
#[test]
fn memory_that_comes_back_a_little_at_a_time_is_enough() {
    on_each_driver(|rig| {
        let (mut subject, mut neighbour) = (rig.subject("model"), rig.subject_without_shim());
        rig.cuwake("checkpoint model").success();
        neighbour.tell("fill-in-pieces");
        let mut restore = rig.start_cuwake("restore model --force");
        wait_until_it_waits(rig, &subject);
        while !restore.is_done() {
            neighbour.tell("free-piece");
            sleep(Duration::from_millis(15));
        }
        restore.finish().success();
        neighbour.finish();
        rig.cycle(subject.tell("check"));
    });
}

#[test]
fn an_allocation_after_the_image_has_been_copied_back_waits_too() {
    on_simulator(|rig| {
        let [mut subject, _other] = ["model", "other"].map(|name| rig.subject(name));
        ["model", "other"]
            .into_iter()
            .for_each(|name| _ = rig.cuwake(&format!("checkpoint {name}")).success());
        let no_memory = rig.fault(&subject, "channels", "error 2");
        let restore = rig.start_cuwake("restore model");
        wait_until_it_waits(rig, &subject);
        rig.cuwake("restore other").exits(3, &["waits for memory on that GPU", "cuwake checkpoint"]);
        drop(no_memory);
        restore.finish().success();
        subject.assert_intact();
    });
}

#[test]
fn the_program_s_own_allocation_still_fails_and_a_checkpoint_never_waits() {
    on_each_driver(|rig| {
        let (mut subject, mut neighbour) = (rig.subject("model"), rig.subject_without_shim());
        rig.cycle(&mut subject);
        neighbour.tell("fill-in-pieces");
        assert_eq!(subject.ask(&format!("try-allocate {}", 64 * MIB)), "2");
        let _no_memory = rig.fault(&subject, "checkpoint-buffers", "error 2");
        rig.cuwake("checkpoint model --timeout 20s").exits(1, &["OUT_OF_MEMORY", "running, as before"]);
        subject.assert_intact();
    });
}

#[test]
fn another_tool_s_checkpoint_of_an_importer_is_declined_and_a_forced_one_is_not() {
    on_each_driver(|rig| {
        let [mut exporter, mut importer] = ["exporter", "importer"].map(|name| rig.subject(name));
        let import = format!("import-ipc {}", exporter.ask("export"));
        assert_eq!(rig.outside(importer.tell(&import).pid, "lock checkpoint unlock"), "0 2 0");
        importer.assert_intact();
        assert!(importer.stderr().contains("declined a checkpoint"));

        let mut forced = rig.subject("forced");
        let pid = forced.tell(&import).pid;
        for action in ["lock", "checkpoint"] {
            rig.cuda_checkpoint(&format!("--action {action} --pid {pid} --force")).success();
        }
    });
}
