//! The block cache is pinned for a process that keeps coming back to its context.

use std::time::Duration;
use std::{fs, thread};

use cuwake::abi::page::Field;

use crate::direct::DATA;
use crate::parking::{park, store};
use crate::rig::{MIB, Rig, number, on_each_driver, on_simulator, wait_until};
use crate::subject::Subject;
use crate::swap::swap_with_a_wrong_upload;

/// The shim begins to pin 0.25 s after a checkpoint.
const PAST_THE_PAUSE: Duration = Duration::from_millis(600);

fn keep_context(rig: &Rig) {
    rig.cuwake("checkpoint model --keep-context").success();
}

#[track_caller]
fn restore(rig: &Rig, subject: &mut Subject) {
    rig.cuwake("restore model").success();
    subject.tell("check");
    assert_eq!(subject.page().get(Field::BlocksCopiedAgain), 0);
}

/// Its next checkpoint that keeps the context leads to pins.
fn returned(rig: &Rig) -> Subject {
    let mut subject = rig.direct_subject("model");
    keep_context(rig);
    restore(rig, &mut subject);
    subject
}

/// Returns how much that is.
fn keep_and_pin(rig: &Rig, subject: &Subject) -> u64 {
    keep_context(rig);
    let pinned = || subject.page().get(Field::PinnedBytes);
    wait_until("the block cache is pinned", || pinned() == subject.page().get(Field::BlockCacheBytes));
    pinned()
}

#[track_caller]
fn assert_no_pins(rig: &Rig, subject: &mut Subject) {
    keep_context(rig);
    thread::sleep(PAST_THE_PAUSE);
    assert_eq!(subject.page().get(Field::PinnedBytes), 0);
    restore(rig, subject);
}

/// A child that shared these pages would cost a copy of each.
fn forks_leave_the_pool_out(subject: &Subject) -> bool {
    let pool = subject.page().pool_ranges();
    let smaps = fs::read_to_string(format!("/proc/{}/smaps", subject.pid)).unwrap();
    let starts = smaps.lines().filter_map(|line| u64::from_str_radix(line.split_once('-')?.0, 16).ok());
    let flags = smaps.lines().filter(|line| line.starts_with("VmFlags"));
    starts
        .zip(flags)
        .all(|(start, flags)| flags.contains(" dc") || !pool.iter().any(|it| it.contains(&start)))
}

#[test]
fn from_its_second_return_on_the_gpu_reads_the_block_cache_where_it_lies() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_LOG", "debug").direct_subject("model");
        assert_no_pins(rig, &mut subject);
        assert!(!subject.stderr().contains("filled the ring 0 times"));
        let pinned = keep_and_pin(rig, &subject);
        assert!(pinned > DATA / 2);
        assert_eq!(number(&rig.status("model")["pool"]["pinned_bytes"]), pinned);
        restore(rig, &mut subject);
        assert!(subject.stderr().contains("filled the ring 0 times"));

        rig.cuwake("checkpoint model").success();
        assert_eq!(subject.page().get(Field::PinnedBytes), 0);
        assert!(forks_leave_the_pool_out(&subject));
        restore(rig, &mut subject);
        assert_no_pins(rig, &mut subject);
    });
}

#[test]
fn the_pins_follow_a_cache_that_changes_grows_and_shrinks() {
    on_each_driver(|rig| {
        let mut subject = returned(rig);
        let at_first = keep_and_pin(rig, &subject);
        restore(rig, &mut subject);

        // Packed blocks lie across the ends of the runs.
        subject.tell("refill").tell(&format!("weights {}", 128 * MIB));
        let fault = rig.fault(&subject, "unregister", "once 999");
        assert!(keep_and_pin(rig, &subject) > DATA + 64 * MIB);
        assert!(!fault.is_spent(), "growing has moved the cache");
        drop(fault);
        restore(rig, &mut subject);

        // This is past the room that was left.
        subject.tell(&format!("random {}", 128 * MIB));
        keep_context(rig);
        restore(rig, &mut subject);
        assert!(keep_and_pin(rig, &subject) > DATA + 192 * MIB);
        restore(rig, &mut subject);

        subject.tell("free").tell("free");
        keep_context(rig);
        let sizes = || [Field::PinnedBytes, Field::BlockCacheBytes].map(|it| subject.page().get(it));
        wait_until("the pages without copies are freed", || sizes() == [at_first; 2]);
        restore(rig, &mut subject);
    });
}

#[test]
fn another_tool_may_checkpoint_a_process_with_pins_and_a_store_may_then_take_it() {
    on_each_driver(|rig| {
        store(rig);
        let mut subject = returned(rig);
        for is_stored in [false, true] {
            let pinned = keep_and_pin(rig, &subject);
            assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
            if is_stored {
                park(rig);
                assert_eq!(subject.page().get(Field::BlockCacheBytes), pinned);
            }
            restore(rig, &mut subject);
            subject.tell("refill");
        }
        keep_and_pin(rig, &subject);
        restore(rig, &mut subject);
    });
}

#[test]
fn a_pin_that_fails_or_is_under_way_loses_nothing() {
    on_simulator(|rig| {
        let mut subject = returned(rig);
        let fault = rig.fault(&subject, "register", "once 2");
        keep_context(rig);
        wait_until("the pin has failed", || fault.is_spent());
        restore(rig, &mut subject);

        let fault = rig.fault(&subject, "register", "hold");
        keep_context(rig);
        fault.wait_until_reached();
        let restoring = rig.start_cuwake("restore model");
        drop(fault);
        restoring.finish().success();
        subject.tell("check");

        // The driver holds the pin that comes after another tool's lock.
        subject.tell(&format!("random {DATA}"));
        keep_context(rig);
        assert_eq!(rig.outside(subject.pid, "lock"), "0");
        thread::sleep(PAST_THE_PAUSE);
        assert_eq!(rig.outside(subject.pid, "checkpoint"), "0");
        store(rig);
        park(rig);
        restore(rig, &mut subject);

        let _fault = rig.fault(&subject, "unregister", "error 999");
        rig.cuwake("checkpoint model").success();
        restore(rig, &mut subject);
        subject.assert_intact();
    });
}

#[test]
fn pinning_gives_way_to_a_checkpoint() {
    on_simulator(|rig| {
        let mut subject = returned(rig);
        subject.tell(&format!("random {}", 128 * MIB));
        let fault = rig.fault(&subject, "register", "hold");
        keep_context(rig);
        fault.wait_until_reached();
        let checkpoint = rig.start_cuwake("checkpoint model");
        wait_until("the command holds the gate", || subject.page().get(Field::DirectHeld) != 0);
        // The call that is held goes through, and a second one would fail.
        let next = rig.fault(&subject, "register", "once 999 1");
        checkpoint.finish().success();
        assert!(!next.is_spent());
        assert_eq!(subject.page().get(Field::PinnedBytes), 0);
        restore(rig, &mut subject);
    });
}

#[test]
fn a_plain_checkpoint_unpins_for_a_program_that_has_freed_everything() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_ENGINE", "direct").launch("model");
        subject.tell("context 0").tell(&format!("random {DATA}"));
        keep_context(rig);
        restore(rig, &mut subject);
        keep_and_pin(rig, &subject);
        restore(rig, &mut subject);
        subject.tell("free").tell("free-scratch");
        assert_eq!(subject.page().get(Field::DirectBytes), 0);
        rig.cuwake("checkpoint model").success();
        assert_eq!(subject.page().get(Field::PinnedBytes), 0);
        rig.cuwake("restore model").success();
        subject.tell("context 0").tell("check");
    });
}

#[test]
fn a_swap_s_kernel_reads_the_pins_and_is_checked() {
    on_simulator(|rig| {
        // Beside the other there is room for its data, which is one batch, and not for its zeros.
        let mut subject = returned(rig.set("CUWAKE_SIM_MEMORY", "196MiB").set("CUWAKE_THREADS", "1"));
        keep_and_pin(rig, &subject);
        let other = rig.direct_subject("other");
        // After these two, it has nothing to copy out.
        rig.cuwake("checkpoint other --keep-context").success();
        rig.cuwake("restore other").success();
        swap_with_a_wrong_upload(rig, &other, &subject);
        subject.tell("check");
        assert_eq!(subject.page().get(Field::BlocksCopiedAgain), 1);
    });
}

#[test]
fn the_pins_end_with_their_context() {
    on_each_driver(|rig| {
        let mut subject = returned(rig);
        keep_and_pin(rig, &subject);
        restore(rig, &mut subject);
        subject.tell("reset").tell("forget-blocks").tell("context 0").tell(&format!("random {DATA}"));
        assert_eq!(subject.page().get(Field::PinnedBytes), 0);
        assert_eq!(keep_and_pin(rig, &subject), DATA);
        restore(rig, &mut subject);
    });
}

#[test]
fn a_full_gpu_a_second_context_or_a_cache_that_is_released_gets_no_pins() {
    for requests in [&["leave 0"][..], &["context 1", "random 4194304", "free", "context 0"]] {
        on_simulator(|rig| {
            let mut subject = returned(rig.set("CUWAKE_SIM_MEMORY", "256MiB").set("CUWAKE_SIM_GPUS", "2"));
            keep_and_pin(rig, &subject);
            restore(rig, &mut subject);
            requests.iter().for_each(|request| _ = subject.tell(request));
            assert_no_pins(rig, &mut subject);
        });
    }
    on_simulator(|rig| assert_no_pins(rig, &mut returned(rig.set("CUWAKE_AFTER_RESTORE", "release"))));
}
