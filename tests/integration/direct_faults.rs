//! The direct engine when a call fails, a command dies, or someone else takes a step.

use cuwake::abi::page::{Field, Page};
use rustix::process::Signal;

use crate::direct::{DATA, LARGE};
use crate::rig::{Fault, MIB, Rig, number, on_each_driver, on_simulator, program, wait_until};
use crate::subject::Subject;

/// Fails one call of that kind after another during `attempt`, until one attempt makes fewer.
fn fail_each(
    rig: &Rig,
    subject: &mut Subject,
    call: &str,
    mut attempt: impl FnMut(&mut Subject, &dyn Fn() -> bool),
) {
    // The calls for one block are much like those for the next.
    for spared in (0..8).chain((8..).step_by(5)) {
        let fault = rig.fault(subject, call, &format!("once 2 {spared}"));
        attempt(subject, &|| fault.is_spent());
        assert!(!rig.events().iter().any(|event| event.ends_with("bad-release")));
        if !fault.is_spent() {
            return assert!(spared > 0, "there was no {call}");
        }
    }
}

fn on_gpu(rig: &Rig) -> u64 {
    number(&rig.status("model")["gpu_bytes"])
}

#[test]
fn a_checkpoint_survives_the_failure_of_any_call() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        let before = on_gpu(rig);
        for call in ["upload", "download", "wait", "unmap", "release"] {
            fail_each(rig, &mut subject, call, |subject, has_failed| {
                let result = rig.cuwake("checkpoint model");
                let failed_here = has_failed();
                match result.code {
                    Some(0) => {
                        assert_eq!(
                            failed_here,
                            result.stderr.contains("the staged engine took"),
                            "{result:?}"
                        );
                        // The fault may be left for the restore.
                        if rig.cuwake("restore model").code != Some(0) {
                            rig.cuwake("restore model").success();
                        }
                    }
                    _ => _ = result.exits(1, &["the direct engine could not move", "running, as before"]),
                }
                assert_eq!(on_gpu(rig), before);
                subject.assert_intact();
            });
        }
    });
}

#[test]
fn a_restore_survives_the_failure_of_any_call() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        let before = on_gpu(rig);
        for call in ["create", "map", "access", "clear", "upload"] {
            rig.cuwake("checkpoint model").success();
            fail_each(rig, &mut subject, call, |subject, has_failed| {
                let result = rig.cuwake("restore model");
                if has_failed() {
                    result.exits(1, &["nothing is lost", "checkpointed, as before"]);
                    assert_eq!(on_gpu(rig), 0);
                    rig.cuwake("restore model").success();
                    assert_eq!(on_gpu(rig), before);
                    subject.assert_intact();
                    rig.cuwake("checkpoint model").success();
                }
            });
            subject.assert_intact();
        }
    });
}

#[test]
fn an_allocation_that_the_engine_cannot_make_is_the_driver_s() {
    on_simulator(|rig| {
        for call in ["register", "module", "stream", "upload", "reserve", "create", "map", "access"] {
            let mut subject = rig.set("CUWAKE_ENGINE", "direct").launch(call);
            let _fault = rig.fault(&subject, call, if call == "module" { "once 2 1" } else { "once 2" });
            // The one that fails is the first, of a single word.
            subject
                .tell("context 0")
                .tell(&format!("random {}", 16 * MIB))
                .tell(&format!("random {}", 18 * MIB));
            assert_eq!(number(&rig.cycle(&mut subject)["direct_bytes"]), 34 * MIB, "{call}");
        }
    });
}

#[test]
fn when_the_driver_s_checkpoint_fails_the_bytes_that_had_left_are_put_back() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        subject.tell("count 2");
        for phase in ["checkpoint", "checkpoint-copy"] {
            let _fault = rig.fault(&subject, phase, "once 999");
            rig.cuwake("checkpoint model").exits(1, &["running, as before"]);
            subject.assert_intact();
        }
        subject.tell("stop");
    });
}

#[test]
fn a_rank_that_fails_takes_the_others_back_with_it() {
    on_simulator(|rig| {
        let mut ranks = rig.set("CUWAKE_ENGINE", "direct").ranks::<2>("model");
        ranks.iter_mut().for_each(|rank| _ = rank.tell(&format!("random {}", 16 * MIB)));
        let fault = rig.fault(&ranks[1], "unmap", "once 999 1");
        rig.cuwake("checkpoint model").exits(1, &["running, as before"]);
        drop(fault);
        ranks.iter_mut().for_each(Subject::assert_intact);

        rig.cuwake("checkpoint model").success();
        let fault = rig.fault(&ranks[1], "create", "once 2");
        rig.cuwake("restore model").exits(1, &["nothing is lost"]);
        drop(fault);
        for status in rig.statuses("model") {
            assert_eq!(
                (&status["state"], number(&status["last_cycle"]["direct_bytes"])),
                (&"checkpointed".into(), 64 * MIB)
            );
        }
        rig.cuwake("restore model").success();
        ranks.iter_mut().for_each(Subject::assert_intact);
    });
}

#[test]
fn a_command_that_is_killed_in_the_engine_s_work_leaves_nothing_stuck() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        for (command, call, during, after) in [
            ("checkpoint", "upload", None, "running"),
            ("checkpoint", "unmap", Some("checkpointing"), "checkpointed"),
            ("restore", "create", Some("restoring"), "running"),
        ] {
            let fault = rig.fault(&subject, call, "hold");
            let running = rig.start_cuwake(&format!("{command} model"));
            fault.wait_until_reached();
            during.inspect(|state| assert_eq!(rig.status("model")["state"], *state));
            running.signal(Signal::KILL);
            drop((running, fault));
            subject.settle();
            assert_eq!(rig.state(&subject), after);
        }
        subject.assert_intact();
    });
}

#[test]
fn a_checkpoint_from_outside_or_by_the_flags_is_staged() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        rig.cycle(&mut subject);
        let toggle = format!("--toggle --pid {}", subject.pid);
        for way in 0..3 {
            match way {
                0 => assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0"),
                1 => _ = rig.cuda_checkpoint(&toggle).success(),
                _ => {
                    assert_eq!(rig.outside(subject.pid, "lock"), "0");
                    rig.cuwake("checkpoint model").success();
                }
            }
            let cycle = &rig.status("model")["last_cycle"];
            assert!(number(&cycle["direct_bytes"]) == 0 && number(&cycle["bytes"]) > LARGE, "{cycle}");
            rig.cuwake("restore model").success();
            subject.assert_intact();
        }
        rig.cycle(&mut subject);
    });
}

#[test]
fn any_kind_of_restore_brings_a_direct_checkpoint_back() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        let pid = subject.pid;
        subject.tell("count 2");
        for way in 0..5 {
            assert_eq!(rig.cuwake("checkpoint --json model").json()["processes"][0]["path"], "direct");
            match way {
                0 => assert_eq!(rig.outside(pid, "restore unlock"), "0 0"),
                1 => _ = rig.cuda_checkpoint(&format!("--toggle --pid {pid}")).success(),
                2 => assert_eq!(
                    rig.outside(pid, "restore checkpoint restore unlock lock checkpoint restore unlock"),
                    ["0"; 8].join(" ")
                ),
                3 => {
                    rig.cuda_checkpoint(&format!("--action restore --pid {pid}")).success();
                    rig.cuwake("restore model").success();
                }
                _ => {
                    assert_eq!(rig.outside(pid, "restore"), "0");
                    rig.cuwake("checkpoint model").success();
                    rig.cuwake("restore model").success();
                }
            }
            subject.assert_intact();
        }
        subject.tell("stop");
    });
}

/// As under CRIU's plugin.
#[test]
fn the_driver_s_thread_alone_can_restore_and_the_memory_follows_once_the_rest_thaw() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        subject.tell("count 2");
        let pid = subject.pid.to_string();
        rig.cuwake("checkpoint model").success();
        subject.settle();
        let thread = rig.cuda_checkpoint(&format!("--get-restore-tid --pid {pid}")).success().stdout;
        let freezer = Subject::start(rig.command(program("freeze")).args([&pid, thread.trim()]));
        assert_eq!(freezer.next_line(), "frozen");
        for flags in ["--action restore", "--action checkpoint", "--action restore", "--action unlock"] {
            rig.cuda_checkpoint(&format!("{flags} --pid {pid}")).success();
        }
        freezer.finish();
        subject.tell("stop").assert_intact();
    });
}

/// The lock waits for the call that is `held`, and so comes right after it.
fn lock_from_outside_after(rig: &Rig, pid: u32, held: Fault) {
    std::thread::scope(|scope| {
        let events = rig.events().len();
        scope.spawn(|| assert_eq!(rig.outside(pid, "lock"), "0"));
        wait_until("the lock is asked for", || rig.events().len() > events);
        std::thread::sleep(std::time::Duration::from_millis(20));
        drop(held);
    });
}

#[test]
fn a_lock_from_outside_may_come_in_the_middle_of_the_engine_s_work() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        for (command, call) in [("checkpoint", "upload"), ("checkpoint", "unmap"), ("restore", "create")] {
            if command == "restore" {
                rig.cuwake("checkpoint model").success();
            }
            let fault = rig.fault(&subject, call, "hold");
            let ours = rig.start_cuwake(&format!("{command} model"));
            fault.wait_until_reached();
            lock_from_outside_after(rig, subject.pid, fault);
            ours.finish().exits(1, &[]);
            // The rollback may have lifted that lock.
            rig.outside(subject.pid, "checkpoint");
            rig.cuwake("restore model").success();
            subject.assert_intact();
        }
    });
}

#[test]
fn after_a_restore_from_outside_onto_a_crowded_gpu_it_waits_for_room() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_MEMORY", "1GiB").direct_subject("model");
        let staged = number(&rig.cuwake("checkpoint --json model").json()["bytes"]) - LARGE;
        let mut hog = rig.subject_without_shim();
        hog.tell(&format!("leave {}", staged + DATA));
        assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
        wait_until("it says why it waits", || subject.stderr().contains("free GPU memory"));
        assert_eq!(rig.status("model")["state"], "restoring");
        rig.cuwake("restore model").exits(3, &["carries on by itself"]);
        hog.tell("give-back");
        subject.assert_intact();
        assert_eq!(rig.status("model")["notes"], serde_json::json!([]));
    });
}

#[test]
fn memory_that_may_come_back_at_any_moment_is_not_room_for_another_restore() {
    on_simulator(|rig| {
        let mut other = rig.set("CUWAKE_SIM_MEMORY", "160MiB").subject("other");
        other.tell(&format!("zeros {}", 32 * MIB));
        rig.cuwake("checkpoint other").success();
        let mut subject = rig.direct_subject("model");
        let fault = rig.fault(&subject, "checkpoint", "hold");
        let failing = rig.start_cuwake("checkpoint model");
        fault.wait_until_reached();
        rig.cuwake("restore other").exits(3, &[&format!("pid {} (subject) holds 104 MiB", subject.pid)]);
        let _fault = rig.fault(&subject, "checkpoint", "once 999");
        failing.finish().exits(1, &["running, as before"]);
        subject.assert_intact();
        rig.cuwake("swap model other").success();
        other.assert_intact();
    });
}

#[test]
fn each_gpu_s_room_is_still_checked_after_the_memory_failed_to_come_back() {
    on_simulator(|rig| {
        let mut subject =
            rig.set("CUWAKE_SIM_GPUS", "2").set("CUWAKE_SIM_MEMORY", "1GiB").direct_subject("model");
        subject.tell("context 1").tell(&format!("random {}", 16 * MIB));
        let mut hog = Subject::start(&mut rig.command(program("subject"))).loaded_on(1);
        rig.cuwake("checkpoint model").success();
        let _fault = rig.fault(&subject, "create", "once 2");
        rig.cuwake("restore model").exits(1, &["nothing is lost"]);
        // And after the driver alone has been there and back.
        rig.cuda_checkpoint(&format!("--action restore --pid {}", subject.pid)).success();
        rig.cuwake("checkpoint model").success();
        hog.tell(&format!("leave {MIB}"));
        rig.cuwake("restore model").exits(3, &["short"]);
        hog.tell("give-back");
        rig.cuwake("restore model").success();
    });
}

#[test]
fn a_checkpoint_from_outside_may_catch_the_memory_halfway_back() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        let bytes = rig.cuwake("checkpoint --json model").json()["bytes"].clone();
        let fault = rig.fault(&subject, "clear", "hold");
        assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
        fault.wait_until_reached();
        lock_from_outside_after(rig, subject.pid, fault);
        assert_eq!(rig.outside(subject.pid, "checkpoint"), "0");
        assert_eq!(rig.status("model")["image_bytes"], bytes);
        rig.cuwake("restore model --timeout 20s").success();
        subject.assert_intact();
    });
}

#[test]
fn pages_that_a_failed_checkpoint_never_filled_are_not_counted_as_the_pool_s() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        let _fault = rig.fault(&subject, "download", "once 999 2");
        rig.cuwake("checkpoint model").exits(1, &["running, as before"]);
        let page = std::fs::read(subject.status_page()).unwrap();
        assert_eq!(Page::from_bytes(&page).get(Field::PoolBytes), 0);
        rig.cycle(&mut subject);
    });
}
