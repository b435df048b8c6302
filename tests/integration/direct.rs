//! The direct engine: what it skips, and that its allocations pass for the driver's own.

use serde_json::Value;

use crate::rig::{MIB, Rig, number, on_each_driver, on_simulator, program, simulated_gpu, wait_until};
use crate::subject::Subject;

/// Of what `Rig::direct_subject` allocates, in whole blocks: the random data, and all of it with the zeros and a
/// slab.
pub const DATA: u64 = (14 + 8 + 22 + 16) * MIB;
pub const LARGE: u64 = DATA + (24 + 2) * MIB;

fn last_cycle(status: &Value, field: &str) -> u64 {
    number(&status["last_cycle"][field])
}

/// Off the GPU and back with no byte changed afterwards. Returns what the checkpoint said of the process.
fn quiet_cycle(rig: &Rig, subject: &mut Subject) -> Value {
    let report = rig.cuwake(&format!("checkpoint --json {}", subject.pid)).json();
    rig.cuwake(&format!("restore {}", subject.pid)).success();
    subject.tell("check");
    report["processes"][0].clone()
}

#[test]
fn only_what_has_changed_and_is_not_zeros_is_copied() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        let first = quiet_cycle(rig, &mut subject);
        assert_eq!((&first["path"], number(&first["direct_bytes"])), (&"direct".into(), LARGE));
        assert_eq!(number(&first["unchanged_bytes"]), 0);
        assert!(number(&first["zero_bytes"]) >= 24 * MIB && number(&first["copied_bytes"]) >= DATA);
        let parts = ["zero_bytes", "unchanged_bytes", "copied_bytes"].map(|part| number(&first[part]));
        assert_eq!(parts.iter().sum::<u64>(), number(&first["bytes"]));

        assert_eq!(number(&quiet_cycle(rig, &mut subject)["unchanged_bytes"]), DATA);
        assert_eq!(
            number(&quiet_cycle(rig, subject.tell("refill-last"))["unchanged_bytes"]),
            DATA - 16 * MIB
        );
        // The data becomes zeros and the zeros data, and then back again.
        for _ in 0..2 {
            assert_eq!(number(&quiet_cycle(rig, subject.tell("flip"))["unchanged_bytes"]), 0);
        }
        let table = rig.cuwake("status model").success().stdout;
        assert!(table.contains("86 MiB direct and") && table.contains("0 B unchanged"), "{table}");
        assert_eq!(subject.stderr(), "");
    });
}

#[test]
fn a_single_changed_bit_is_copied_wherever_it_lies() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        quiet_cycle(rig, &mut subject);
        for bit in [0, 8 * 2 * MIB - 1, 8 * 2 * MIB, 8 * 7 * MIB + 12_345, 8 * 16 * MIB - 1] {
            for expected_wrong_words in ["1", "0"] {
                subject.tell(&format!("toggle-bit {bit}"));
                let report = rig.cuwake("checkpoint --json model").json();
                assert_eq!(number(&report["processes"][0]["unchanged_bytes"]), DATA - 2 * MIB);
                rig.cuwake("restore model").success();
                assert_eq!(subject.ask("check"), expected_wrong_words);
            }
        }
    });
}

#[test]
fn a_new_allocation_never_gets_the_copy_of_one_that_was_freed() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        let pool = |status: &Value| number(&status["pool"]["bytes"]);
        let first = rig.cycle(&mut subject);
        subject.tell("free").tell(&format!("zeros {}", 16 * MIB));
        quiet_cycle(rig, &mut subject);
        wait_until("its pages are freed", || pool(&rig.status("model")) < pool(&first) - 8 * MIB);
        subject.tell("free").tell(&format!("random {}", 16 * MIB));
        assert_eq!(number(&quiet_cycle(rig, &mut subject)["unchanged_bytes"]), DATA - 16 * MIB);
    });
}

#[test]
fn the_pool_s_settings_apply_to_its_copies() {
    on_simulator(|rig| {
        // Hugetlb pages that a copy leaves are freed, and not kept as spares.
        let mut subject = rig.set("CUWAKE_PAGES", "thp").set("CUWAKE_POOL", "128MiB").direct_subject("kept");
        wait_until("the pool is ready", || rig.status("kept")["pool"]["pending_bytes"] == 0);
        for _ in 0..3 {
            assert_eq!(number(&rig.cycle(&mut subject)["pool"]["bytes"]), 128 * MIB);
            subject.tell("flip");
        }

        let mut subject =
            rig.set("CUWAKE_POOL", "").set("CUWAKE_AFTER_RESTORE", "release").direct_subject("freed");
        for _ in 0..2 {
            assert_eq!(number(&quiet_cycle(rig, &mut subject)["unchanged_bytes"]), 0);
            wait_until("the pool is freed", || rig.status("freed")["pool"]["bytes"] == 0);
        }
    });
}

/// All that `tests/programs/allocator.c` prints, with a cycle at each pause.
fn transcript(rig: &Rig, engine: &str, arguments: &[&str]) -> Vec<String> {
    let mut subject =
        Subject::start(rig.preloaded(program("allocator")).args(arguments).env("CUWAKE_ENGINE", engine));
    let mut lines = vec![subject.next_line()];
    while let Some(last) = lines.last().filter(|line| *line != "done") {
        assert!(!last.contains("failed"), "{engine}: {lines:#?}");
        if last != "pause" {
            lines.push(subject.next_line());
            continue;
        }
        let report = rig.cuwake(&format!("checkpoint --json {}", subject.pid)).json();
        assert_eq!(report["processes"][0]["path"], engine, "{lines:#?}");
        rig.cuwake(&format!("restore {}", subject.pid)).success();
        lines.push(subject.ask(""));
    }
    lines
}

#[test]
fn its_allocations_behave_as_the_driver_s_own() {
    on_each_driver(|rig| {
        let [own, ours] = ["staged", "direct"].map(|engine| transcript(rig, engine, &[]));
        own.iter().zip(&ours).for_each(|(own, ours)| assert_eq!(own, ours));
        for expected in [
            "piece 1: 0 wrong, rights 3, same handle 1",
            "piece 2: 0 wrong, rights 1",
            "through its twin: 0",
            "small ones: 0 wrong, 48",
            "free behind a launch: 0, then 0",
            "the graph counted 1",
            "1099512676352 bytes: 2",
        ] {
            assert!(ours.iter().any(|line| line.starts_with(expected)), "{expected}: {ours:#?}");
        }
    });
}

#[test]
fn peers_have_access_whenever_it_was_enabled_and_after_a_restore() {
    on_simulator(|rig| {
        let [own, ours] = ["staged", "direct"]
            .map(|engine| transcript(rig.set("CUWAKE_SIM_GPUS", "2"), engine, &["peers"]));
        assert_eq!(own, ours);
        assert_eq!(
            ours[3..7],
            [
                "counted 2, 2 and 2",
                "enabling again: 704",
                "copying without access: 0, 2",
                "after disabling: 700"
            ]
        );
    });
}

#[test]
fn the_program_s_own_vmm_memory_is_moved_like_the_rest() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        let staged = |status: &Value| last_cycle(status, "bytes") - last_cycle(status, "direct_bytes");
        let before = rig.cycle(&mut subject);
        let after = rig.cycle(subject.tell(&format!("own-vmm {}", 32 * MIB)));
        assert_eq!(
            (last_cycle(&after, "direct_bytes"), staged(&after) - staged(&before)),
            (LARGE + 32 * MIB, 0)
        );
        assert_eq!(number(&after["gpu_bytes"]), 0);
        assert_eq!(number(&after["image_bytes"]), last_cycle(&after, "bytes"));
    });
}

#[test]
fn memory_that_was_exported_for_rdma_is_refused_until_it_is_freed() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        subject.tell("rdma").tell("rdma");
        rig.cuwake("checkpoint model").exits(3, &["memory exported for RDMA", "network card"]);
        rig.cycle(subject.tell("free"));
    });
}

#[test]
fn a_restore_needs_room_for_both_engines_and_follows_a_device_map() {
    on_simulator(|rig| {
        let mut subject =
            rig.set("CUWAKE_SIM_GPUS", "2").set("CUWAKE_SIM_MEMORY", "1GiB").direct_subject("model");
        rig.cuwake("checkpoint model").success();
        let mut hog = rig.subject_without_shim();
        hog.tell(&format!("leave {}", 128 * MIB));
        rig.cuwake("restore model").exits(3, &["short", &hog.pid.to_string()]);
        rig.cuwake(&format!("restore model --device-map {}={}", simulated_gpu(0), simulated_gpu(1)))
            .success();
        assert_eq!(rig.status("model")["gpus"][0], simulated_gpu(1));
        subject.assert_intact();
        rig.cycle(&mut subject);
    });
}

#[test]
fn the_staged_engine_stands_in_if_direct_is_chosen_after_the_driver_is_loaded() {
    on_each_driver(|rig| {
        let mut subject = rig.launch("model");
        subject.tell("choose direct");
        let mut subject = subject.loaded();
        let status = rig.cycle(&mut subject);
        assert_eq!((&status["path"], last_cycle(&status, "direct_bytes")), (&"staged".into(), 0));
        assert!(subject.stderr().contains("before libcuda is loaded"), "{}", subject.stderr());
    });
}
