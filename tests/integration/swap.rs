//! `cuwake swap`.

use crate::rig::{MIB, Rig, on_each_driver, on_simulator, wait_until};
use crate::subject::Subject;

/// `in` is checkpointed and `out` is running, on a simulated GPU that holds only one of them.
fn pair(rig: &Rig) -> [Subject; 2] {
    let arriving = rig.set("CUWAKE_SIM_MEMORY", "100MiB").subject("in");
    rig.cuwake("checkpoint in").success();
    [rig.subject("out"), arriving]
}

#[test]
fn two_targets_trade_places() {
    on_each_driver(|rig| {
        let [mut leaving, mut arriving] = pair(rig);
        let report = rig.cuwake("swap out in --json").json();
        assert_eq!([&report["out"]["state"], &report["in"]["state"]], ["checkpointed", "running"]);
        arriving.assert_intact();
        assert_eq!(rig.cuwake("swap out in --json").json()["in"]["changed"], false);
        assert_eq!(rig.cuwake("swap in out").success().stdout.lines().count(), 2);
        leaving.assert_intact();
        rig.cuwake(&format!("swap out {}", leaving.pid)).exits(2, &["belongs to both"]);
        rig.cuwake("swap out missing").exits(1, &["no target is named"]);
        assert_eq!([rig.state(&leaving), rig.state(&arriving)], ["running", "checkpointed"]);
    });
}

#[test]
fn if_in_cannot_come_up_out_comes_back() {
    for (phase, action) in [
        ("restore", "error 999"),
        ("restore-copy", "lose 2"),
        ("restore-copy", "die"),
        ("unlock", "error 999"),
    ] {
        on_simulator(|rig| {
            let [mut leaving, arriving] = pair(rig);
            let _fault = rig.fault(&arriving, phase, action);
            rig.cuwake("swap out in").exits(1, &["cannot restore in", "out is back as it was"]);
            leaving.assert_intact();
        });
    }
}

#[test]
fn out_stays_off_while_in_may_still_arrive() {
    on_simulator(|rig| {
        let [leaving, mut arriving] = pair(rig);
        let fault = rig.fault(&arriving, "restore", "hold");
        rig.cuwake("swap out in --timeout 4s")
            .exits(1, &["no answer in time", "checkpointed, but was running"]);
        drop(fault);
        arriving.assert_intact();
        assert_eq!(rig.state(&leaving), "checkpointed");
    });
}

#[test]
fn a_swap_that_cannot_work_changes_nothing() {
    on_simulator(|rig| {
        let [mut leaving, arriving] = pair(rig);
        let _log = rig.fault(&leaving, "nothing", "");
        leaving.tell("managed");
        rig.cuwake("swap out in").exits(3, &["managed memory"]);
        leaving.tell("close-managed").tell("free").tell("free").tell("free");
        let mut neighbour = rig.launch("neighbour");
        neighbour.tell("context 0").tell(&format!("leave {MIB}"));
        rig.cuwake("swap out in")
            .exits(3, &["even after the swap, GPU 0 is", &format!("pid {}", neighbour.pid)]);
        assert_eq!((rig.events(), rig.state(&arriving)), (vec![], "checkpointed".to_owned()));
    });
}

#[test]
fn opposite_swaps_at_once_take_turns() {
    on_simulator(|rig| {
        let mut subjects = pair(rig);
        let swaps: Vec<_> =
            ["swap out in", "swap in out"].repeat(4).into_iter().map(|swap| rig.start_cuwake(swap)).collect();
        swaps.into_iter().for_each(|swap| drop(swap.finish().success()));
        for (subject, swap) in subjects.iter_mut().zip(["swap in out", "swap out in"]) {
            rig.cuwake(swap).success();
            subject.assert_intact();
        }
    });
}

/// `in` has kept its context, and the GPU holds the memory of only one.
fn direct_pair(rig: &Rig) -> [Subject; 2] {
    let arriving = rig.set("CUWAKE_SIM_MEMORY", "140MiB").direct_subject("in");
    rig.cuwake("checkpoint in --keep-context").success();
    [rig.direct_subject("out"), arriving]
}

#[test]
fn with_contexts_kept_one_copies_in_while_the_other_copies_out() {
    on_simulator(|rig| {
        let [mut leaving, mut arriving] = direct_pair(rig);
        let faults = [rig.fault(&leaving, "download", "hold"), rig.fault(&arriving, "upload", "hold")];
        let swap = rig.start_cuwake("swap out in");
        faults.iter().for_each(|fault| fault.wait_until_reached());
        drop(faults);
        swap.finish().success();
        arriving.assert_intact();
        rig.cuwake("swap in out").success();
        leaving.assert_intact();
    });
}

/// The one that leaves keeps its memory until the other's kernel has uploaded a wrong byte.
pub fn swap_with_a_wrong_upload(rig: &Rig, leaving: &Subject, arriving: &Subject) {
    let (unmap, upload) =
        (rig.fault(leaving, "unmap", "hold"), rig.fault(arriving, "upload-kernel", "once 1"));
    let swap = rig.start_cuwake(&format!("swap {} {}", leaving.pid, arriving.pid));
    wait_until("the kernel has uploaded a wrong byte", || upload.is_spent());
    drop(unmap);
    swap.finish().success();
}

#[test]
fn while_the_driver_clears_what_has_left_a_kernel_uploads_and_is_checked() {
    on_simulator(|rig| {
        // With more lanes, each could wait for its next move before it finishes its first.
        let [mut leaving, mut arriving] = direct_pair(rig.set("CUWAKE_THREADS", "1"));
        // After these two, neither has anything to copy out.
        rig.cuwake("swap out in").success();
        rig.cuwake("swap in out").success();
        swap_with_a_wrong_upload(rig, &leaving, &arriving);
        assert!(arriving.stderr().contains("1 blocks came back wrong"));
        arriving.tell("check");

        let upload = rig.fault(&leaving, "upload-kernel", "once 1");
        rig.cuwake("checkpoint in --keep-context").success();
        rig.cuwake("restore out").success();
        assert!(!upload.is_spent());
        leaving.assert_intact();
    });
}

#[test]
fn a_failure_while_both_copy_loses_neither() {
    on_simulator(|rig| {
        let [mut leaving, mut arriving] = direct_pair(rig);
        // The restore is tried again once the other has left.
        let fault = rig.fault(&arriving, "create", "once 999 1");
        rig.cuwake("swap out in").success();
        assert!(fault.is_spent());
        arriving.assert_intact();

        let fault = rig.fault(&arriving, "unmap", "once 999 2");
        rig.cuwake("swap in out").exits(1, &["running, as before"]);
        drop(fault);
        arriving.assert_intact();
        assert_eq!(rig.status("out")["state"], "checkpointed");

        let faults = [rig.fault(&arriving, "download", "hold"), rig.fault(&leaving, "upload", "hold")];
        let swap = rig.start_cuwake("swap in out");
        faults.iter().for_each(|fault| fault.wait_until_reached());
        drop((swap, faults));
        rig.cuwake("swap in out").success();
        leaving.assert_intact();
        rig.cuwake("swap out in").success();
        arriving.assert_intact();
    });
}

#[test]
fn if_in_dies_while_both_copy_out_comes_back() {
    on_simulator(|rig| {
        let [mut leaving, arriving] = direct_pair(rig);
        let _fault = rig.fault(&arriving, "create", "die");
        rig.cuwake("swap out in").exits(1, &["cannot restore in", "out is back as it was"]);
        leaving.assert_intact();
    });
}

#[test]
fn in_shows_that_it_waits_for_out_and_stops_when_that_fails() {
    on_simulator(|rig| {
        let [mut leaving, mut arriving] = direct_pair(rig);
        let is_waiting = || rig.status("in")["notes"].to_string().contains("waits for GPU memory");
        let (hold, _error) =
            (rig.fault(&leaving, "unmap", "hold"), rig.fault(&leaving, "release", "once 999"));
        let swap = rig.start_cuwake("swap out in");
        wait_until("it waits", is_waiting);
        drop(hold);
        swap.finish().exits(1, &["running, as before"]);
        assert!(!is_waiting());
        leaving.assert_intact();
        rig.cuwake("swap out in").success();
        arriving.assert_intact();
    });
}

#[test]
fn if_out_frees_too_little_on_one_gpu_in_does_not_wait_for_more() {
    on_simulator(|rig| {
        rig.set("CUWAKE_SIM_GPUS", "2").set("CUWAKE_SIM_MEMORY", "400MiB").set("CUWAKE_ENGINE", "direct");
        let start = |name, loads: &[(u32, &str, u64)]| {
            let mut subject = rig.launch(name);
            for (gpu, kind, count) in loads {
                subject.tell(&format!("context {gpu}"));
                (0..*count).for_each(|_| _ = subject.tell(&format!("{kind} {}", 32 * MIB)));
            }
            subject
        };
        let mut arriving = start("in", &[(1, "random", 2), (1, "zeros", 7)]);
        rig.cuwake("checkpoint in --keep-context").success();
        let _leaving = start("out", &[(0, "zeros", 11), (1, "zeros", 4)]);
        // A wait for memory that never comes would outlast this.
        rig.cuwake("swap out in --timeout 9s").success();
        arriving.tell("check");
    });
}
