//! Restores that copy through the helper while the driver rebuilds the context.

use std::time::Instant;

use rustix::process::Signal;

use crate::ranks::Ranks;
use crate::rig::{MIB, Rig, Running, number, on_each_driver, on_simulator, simulated_gpu, wait_until};
use crate::subject::Subject;

fn start_helper(rig: &Rig, gpus: usize) -> Running {
    let helper = rig.start_cuwake("helper");
    wait_until("the helper is on the GPU", || helper.stderr().matches("helping").count() == gpus);
    helper
}

/// With packed blocks too, and enough zeros for a buffer that holds all the data.
fn model(rig: &Rig) -> Subject {
    let mut subject = rig.direct_subject("model");
    subject.tell(&format!("weights {}", 8 * MIB)).tell(&format!("zeros {}", 64 * MIB));
    subject
}

/// Holds the driver's restore until the helper has begun and `meanwhile` has run. Returns the bytes that it brought, or
/// `None` if it never began.
fn restore(
    rig: &Rig,
    subject: &Subject,
    helper: &Running,
    flags: &str,
    meanwhile: impl FnOnce(),
) -> Option<u64> {
    let (driver, copy) =
        (rig.fault(subject, "restore", "hold"), rig.fault_in(helper.pid(), "upload", "hold"));
    let command = rig.start_cuwake(&format!("restore {} --json {flags}", subject.pid));
    let began = Instant::now();
    wait_until("the helper has begun or is too late", || {
        copy.times_reached() > 0 || began.elapsed().as_secs() > 5
    });
    let has_begun = (copy.times_reached() > 0).then(meanwhile);
    drop((copy, driver));
    let report = command.finish().json();
    let processes = report["processes"].as_array().unwrap();
    has_begun.map(|()| processes.iter().map(|process| number(&process["overlapped_bytes"])).sum())
}

/// A restore gives up on a helper that a busy host has held up, so a test of the helper's part may need several.
fn until_helped(mut cycle: impl FnMut() -> bool) {
    assert!((0..10).any(|_| cycle()), "the helper had no part in any restore");
}

#[test]
fn blocks_arrive_during_the_driver_s_restore_and_nothing_stays_imported() {
    on_each_driver(|rig| {
        let (mut subject, helper) = (model(rig), start_helper(rig, 1));
        rig.cuwake("helper").exits(1, &["has a helper already"]);
        let mut cycle = || {
            rig.cuwake("checkpoint model").success();
            if rig.simulated {
                restore(rig, &subject, &helper, "", || ());
            } else {
                rig.cuwake("restore model").success();
            }
            subject.assert_intact();
            number(&rig.status("model")["last_cycle"]["overlapped_bytes"]) > 0
        };
        (0..3).for_each(|_| until_helped(&mut cycle));
        assert_eq!(rig.outside(subject.pid, "lock checkpoint restore unlock"), "0 0 0 0");
        subject.assert_intact();
        assert_eq!(subject.stderr(), "");
    });
}

#[test]
fn the_restore_completes_if_the_helper_dies_or_stops() {
    on_simulator(|rig| {
        let mut subject = model(rig);
        for signal in [Signal::KILL, Signal::STOP] {
            let helper = start_helper(rig, 1);
            until_helped(|| {
                rig.cuwake("checkpoint model").success();
                let overlapped = restore(rig, &subject, &helper, "", || helper.signal(signal));
                overlapped.inspect(|bytes| assert_eq!(*bytes, 0)).is_some()
            });
            subject.assert_intact();
            rig.cycle(&mut subject);
        }
    });
}

#[test]
fn a_failure_or_a_wrong_bit_on_either_side_costs_only_time() {
    on_simulator(|rig| {
        let (mut subject, helper) = (model(rig), start_helper(rig, 1));
        let in_helper = ["flip-bit", "export", "wait"].map(|call| (helper.pid(), call));
        let in_target = ["import", "reserve", "map", "access", "unpack"].map(|call| (subject.pid, call));
        for (pid, call) in in_helper.into_iter().chain(in_target) {
            until_helped(|| {
                rig.cuwake("checkpoint model").success();
                let fault = rig.fault_in(pid, call, "once 999");
                let is_spent = restore(rig, &subject, &helper, "", || ()).is_some() && fault.is_spent();
                drop(fault);
                subject.assert_intact();
                is_spent
            });
        }
        assert_eq!(rig.status("model")["hazards"], serde_json::json!([]));
    });
}

#[test]
fn the_helper_leaves_if_its_context_is_all_that_is_in_the_way() {
    on_simulator(|rig| {
        let mut subject = model(rig.set("CUWAKE_SIM_MEMORY", "3GiB"));
        subject.tell(&format!("zeros {}", 128 * MIB));
        let needed = number(&rig.status("model")["gpu_bytes"]);
        for is_from_outside in [false, true] {
            rig.cuwake("checkpoint model").success();
            let (_helper, mut hog) = (start_helper(rig, 1), rig.subject_without_shim());
            // The command's check has a margin of 64 MiB.
            hog.tell(&format!("leave {}", needed + if is_from_outside { 0 } else { 64 * MIB } - 8 * MIB));
            if is_from_outside {
                assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
            } else {
                rig.cuwake("restore model").success();
            }
            subject.assert_intact();
        }
    });
}

#[test]
fn the_helper_leaves_for_a_restore_that_waits_in_the_driver() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_MEMORY", "3GiB").subject("staged");
        subject.tell(&format!("zeros {}", 256 * MIB));
        let needed = number(&rig.status("staged")["gpu_bytes"]);
        rig.cuwake("checkpoint staged").success();
        let (_helper, mut hog) = (start_helper(rig, 1), rig.subject_without_shim());
        hog.tell(&format!("leave {}", needed - 8 * MIB));
        assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
        subject.assert_intact();
    });
}

#[test]
fn its_buffer_comes_out_of_the_restore_s_own_memory() {
    on_simulator(|rig| {
        let mut subject = model(rig.set("CUWAKE_SIM_MEMORY", "3GiB"));
        subject.tell(&format!("zeros {}", 128 * MIB));
        let (needed, helper) = (number(&rig.status("model")["gpu_bytes"]), start_helper(rig, 1));
        until_helped(|| {
            rig.cuwake("checkpoint model").success();
            let mut hog = rig.subject_without_shim();
            hog.tell(&format!("leave {}", needed + 2 * MIB));
            let overlapped = restore(rig, &subject, &helper, "--force", || ());
            drop(hog);
            subject.assert_intact();
            overlapped.is_some_and(|bytes| bytes > 0)
        });
    });
}

#[test]
fn each_rank_goes_through_its_own_gpu_s_helper_even_after_a_move() {
    on_simulator(|rig| {
        let mut subject = model(rig.set("CUWAKE_SIM_GPUS", "2"));
        let helper = start_helper(rig, 2);
        let mut gpus = [0, 1].map(simulated_gpu);
        until_helped(|| {
            rig.cuwake("checkpoint model").success();
            let flags = format!("--device-map {}", gpus.join("="));
            gpus.reverse();
            restore(rig, &subject, &helper, &flags, || ()).is_some()
        });
        subject.assert_intact();
        let mut ranks = Ranks::start(rig, 2, "vmm", 4);
        rig.cuwake("checkpoint ranks").success();
        rig.cuwake("restore ranks").success();
        ranks.assert_intact();
    });
}
