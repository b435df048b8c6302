//! Fails each outside call of a command in turn: its system calls, which include the store's, and its calls to NVML.

use std::fs;

use crate::rig::{CUWAKE, Finished, MIB, Rig, build_alone, finish, on_simulator, program};
use crate::subject::Subject;

const ERRORS: [i32; 4] = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EIO];

struct Trial<'a> {
    rig: &'a Rig,
    random: u64,
}

impl Trial<'_> {
    fn pick(&mut self, below: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) as usize % below
    }

    fn subject(&self, has_shim: bool) -> Subject {
        let mut command = if has_shim {
            self.rig.preloaded(program("subject"))
        } else {
            self.rig.command(program("subject"))
        };
        let mut subject = Subject::start(&mut command);
        subject.tell("context 0").tell("random 65536");
        subject
    }

    /// Runs the command once for each call that it makes, with that call failing, and gives `judge` the outcome.
    fn fail_each_call(&mut self, arguments: &str, pids: &[u32], mut judge: impl FnMut(&Finished)) {
        let pids: String = pids.iter().map(|pid| format!(",{pid},")).collect();
        let (mut calls, mut failures) = (0, 0);
        loop {
            calls += 1;
            let (error, span) =
                (ERRORS[self.pick(ERRORS.len())], ["once", "once", "once", "onwards"][self.pick(4)]);
            let mut command = self.rig.command(build_alone("tests/programs/fail_call.c", "fail_call", &[]));
            command
                .args([&calls.to_string(), &error.to_string(), span, &pids])
                .arg(&*CUWAKE)
                .args(arguments.split(' '));
            let outcome = finish(&mut command);
            println!("{arguments}: call {calls} fails {span} with {error}: {outcome:?}");
            assert!(!outcome.stderr.contains("panicked"));
            judge(&outcome);
            failures += usize::from(outcome.code != Some(0));
            if !outcome.stdout.contains("failed a call") {
                break;
            }
        }
        assert!(calls > 100 && failures > 20, "{failures} of {calls} calls failed the command");

        let fault = self.rig.dir.path().join("fault-any-nvml");
        for spared in 0.. {
            fs::write(&fault, format!("once 999 {spared}")).unwrap();
            let outcome = self.rig.cuwake(arguments);
            println!("{arguments}: NVML's call {spared} fails: {outcome:?}");
            let was_not_reached = fs::remove_file(&fault).is_ok();
            judge(&outcome);
            if was_not_reached {
                return assert!(spared > 4);
            }
        }
    }
}

fn on_small_gpu(test: impl FnOnce(Trial)) {
    on_simulator(|rig| {
        rig.set("CUWAKE_SIM_CONTEXT", "12MiB").set("CUWAKE_SIM_MEMORY", "256MiB").set("CUWAKE_THREADS", "1");
        test(Trial { rig, random: 0xc0da });
    });
}

/// The exit code must tell the truth. If the process has moved, a plain command must bring every byte back.
/// Returns false if it has not moved.
#[track_caller]
fn assert_recovers(rig: &Rig, subject: &mut Subject, outcome: &Finished, [before, after]: [&str; 2]) -> bool {
    let state = rig.state(subject);
    match outcome.code {
        Some(0) => assert_eq!(state, after),
        Some(3) => assert_eq!(state, before),
        _ => {}
    }
    // A step whose answer was lost may still be under way.
    let has_moved = state != before || outcome.stderr.contains("may still finish");
    if has_moved {
        rig.cuwake(&format!("restore {}", subject.pid)).success();
        subject.assert_intact();
    }
    has_moved
}

fn assert_no_restore_was_tried(rig: &Rig, subject: &Subject, outcome: &Finished) {
    assert_ne!(outcome.code, Some(0));
    assert!(!rig.events().contains(&format!("{} restore", subject.pid)));
}

#[test]
fn checkpoint_on_a_gpu_that_is_full_and_not() {
    for has_shim in [true, false] {
        on_small_gpu(|mut trial| {
            let (rig, mut subject, mut neighbour) =
                (trial.rig, trial.subject(has_shim), trial.subject(false));
            // On a full one, a rollback has no room to spare.
            let mut is_full = false;
            trial.fail_each_call(&format!("checkpoint {}", subject.pid), &[subject.pid], |outcome| {
                _ = is_full.then(|| neighbour.tell("give-back"));
                assert_recovers(rig, &mut subject, outcome, ["running", "checkpointed"]);
                is_full = !is_full;
                _ = is_full.then(|| neighbour.tell(&format!("leave {MIB}")));
            });
            subject.assert_intact();
        });
    }
}

#[test]
fn restore_with_room_and_without() {
    for has_shim in [true, false] {
        on_small_gpu(|mut trial| {
            let (rig, mut subject, mut neighbour) =
                (trial.rig, trial.subject(has_shim), trial.subject(false));
            let pid = subject.pid;
            let [checkpoint, restore] = ["checkpoint", "restore"].map(|verb| format!("{verb} {pid}"));
            rig.cuwake(&checkpoint).success();
            trial.fail_each_call(&restore, &[pid], |outcome| {
                if assert_recovers(rig, &mut subject, outcome, ["checkpointed", "running"]) {
                    rig.cuwake(&checkpoint).success();
                }
            });
            neighbour.tell(&format!("leave {MIB}"));
            let _log = rig.fault(&subject, "nothing", "");
            trial.fail_each_call(&restore, &[pid], |outcome| {
                assert_no_restore_was_tried(rig, &subject, outcome)
            });
            neighbour.finish();
            rig.cuwake(&restore).success();
            subject.assert_intact();
        });
    }
}

#[test]
fn swap_with_room_and_without() {
    on_small_gpu(|mut trial| {
        let (rig, mut neighbour) = (trial.rig, trial.subject(false));
        let (mut leaving, mut arriving) = (trial.subject(true), trial.subject(false));
        // It is larger than what the other one frees.
        arriving.tell(&format!("zeros {}", 2 * MIB));
        let (pids, checkpoint) = ([leaving.pid, arriving.pid], format!("checkpoint {}", arriving.pid));
        let swap = format!("swap {} {}", leaving.pid, arriving.pid);
        rig.cuwake(&checkpoint).success();
        trial.fail_each_call(&swap, &pids, |outcome| {
            assert_recovers(rig, &mut leaving, outcome, ["running", "checkpointed"]);
            if assert_recovers(rig, &mut arriving, outcome, ["checkpointed", "running"]) {
                rig.cuwake(&checkpoint).success();
            }
        });
        neighbour.tell(&format!("leave {MIB}"));
        let _log = rig.fault(&arriving, "nothing", "");
        trial.fail_each_call(&swap, &pids, |outcome| assert_no_restore_was_tried(rig, &arriving, outcome));
        neighbour.finish();
        rig.cuwake(&swap).success();
        rig.cuwake(&format!("restore {}", leaving.pid)).success();
        leaving.assert_intact();
        arriving.assert_intact();
    });
}

#[test]
fn parking_in_a_store_and_coming_back() {
    on_small_gpu(|mut trial| {
        let (rig, mut subject) = (trial.rig, trial.subject(true));
        let pid = subject.pid;
        let store = rig.dir.path().join("store");
        let park = format!("checkpoint {pid} --to {}", store.display());
        trial.fail_each_call(&park, &[pid], |outcome| {
            assert_recovers(rig, &mut subject, outcome, ["running", "checkpointed"]);
            // What each failure leaves there would add calls to the next run, without end.
            let _ = fs::remove_dir_all(&store);
        });
        rig.cuwake(&park).success();
        trial.fail_each_call(&format!("restore {pid}"), &[pid], |outcome| {
            // Some of the image may be in memory by now, which the next try must cope with.
            if assert_recovers(rig, &mut subject, outcome, ["checkpointed", "running"])
                || rig.status(pid)["parked"].is_null()
            {
                fs::remove_dir_all(&store).unwrap();
                rig.cuwake(&park).success();
            }
        });
        rig.cuwake(&format!("restore {pid}")).success();
        subject.assert_intact();
    });
}
