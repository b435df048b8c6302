//! The direct engine's gate: every route is held, captures are not, and it opens again in time.

use crate::rig::{Rig, SIMULATOR, build, build_alone, on_each_driver, on_simulator, program, wait_until};
use crate::subject::Subject;

fn count_through_cycles(rig: &Rig, command: &[&str], cycles: usize, path: &str) {
    let mut subject =
        Subject::start(rig.preloaded(command[0]).args(&command[1..]).env("CUWAKE_ENGINE", "direct"));
    assert_eq!(subject.next_line(), "ready");
    for _ in 0..cycles {
        let report = rig.cuwake(&format!("checkpoint --json {}", subject.pid)).json();
        assert_eq!(report["processes"][0]["path"], path, "{report}");
        rig.cuwake(&format!("restore {}", subject.pid)).success();
    }
    assert_eq!(subject.ask(""), "checked");
    subject.finish();
}

#[test]
fn launches_and_graphs_by_every_route_count_exactly_through_100_cycles() {
    on_each_driver(|rig| count_through_cycles(rig, &[&program("traffic")], 100, "direct"));
}

#[test]
fn the_routes_are_held_however_the_program_was_linked_or_loaded() {
    on_each_driver(|rig| {
        let source = "tests/programs/traffic.c";
        count_through_cycles(rig, &[&build(source, "traffic-fixed", &["-no-pie", "-fno-pic"])], 3, "direct");
        count_through_cycles(
            rig,
            &[&build(source, "traffic-now", &["-fno-plt", "-Wl,-z,now,-z,relro"])],
            3,
            "direct",
        );
        count_through_cycles(
            rig,
            &[&program("host"), &build(source, "traffic.so", &["-shared", "-fPIC"])],
            3,
            "direct",
        );
    });
}

#[test]
fn a_library_may_use_the_driver_before_the_loader_has_started_it() {
    on_each_driver(|rig| {
        for first in ["LOOK_UP", "INIT"] {
            // It is linked after the driver and does not name it, so it starts first.
            let flags = ["-shared", "-fPIC", &format!("-D{first}_FIRST")];
            let library = build_alone("tests/programs/early_library.c", &format!("early-{first}.so"), &flags);
            let flags = ["-DEARLY_LIBRARY", "-L", &SIMULATOR, "-l:libcuda.so.1", &library];
            let program = build("tests/programs/traffic.c", &format!("traffic-{first}"), &flags);
            count_through_cycles(rig, &[&program], 3, "direct");
        }
    });
}

#[test]
fn an_import_that_cannot_be_rebound_makes_every_checkpoint_a_staged_one() {
    on_each_driver(|rig| {
        let program = build("tests/programs/traffic.c", "traffic-threads", &["-DIN_EACH_THREAD"]);
        count_through_cycles(rig, &[&program], 1, "staged");
    });
}

#[test]
fn a_checkpoint_waits_for_a_capture_or_times_out_and_the_capture_succeeds() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        subject.tell("begin-capture");
        rig.cuwake("checkpoint model --lock-timeout 200ms")
            .exits(1, &["graph capture", "running, as before"]);

        let mut waiting = rig.start_cuwake("checkpoint model");
        wait_until("the command is served", || {
            subject.threads().iter().any(|(name, _)| name == "cuwake-client")
        });
        std::thread::sleep(std::time::Duration::from_millis(300));
        assert!(!waiting.is_done());
        subject.tell("capture-more").tell("end-capture");
        assert!(waiting.finish().success().stdout.contains("checkpointed"));
        rig.cuwake("restore model").success();
        assert_eq!(subject.ask("replay"), "2");
        subject.assert_intact();
    });
}

#[test]
fn work_that_outlasts_the_timeout_leaves_the_gate_open_and_shorter_work_is_saved() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        // One is queued on the GPU. The other keeps a call in flight.
        for request in ["queue-spin 4000", "wait-for-spin 4000"] {
            subject.tell(request);
            rig.cuwake("checkpoint model --lock-timeout 100ms")
                .exits(1, &["outlasted", "running, as before"]);
            subject.tell("sync").assert_intact();
        }
        subject.tell("queue-spin 300");
        rig.cuwake("checkpoint model").success();
        rig.cuwake("restore model").success();
        subject.tell("sync").assert_intact();
    });
}

#[test]
fn a_thread_may_wait_at_the_gate_with_the_loader_s_lock() {
    on_each_driver(|rig| {
        let plugin = build("tests/programs/eager_plugin.c", "eager_plugin.so", &["-shared", "-fPIC"]);
        let mut subject = rig.direct_subject("model");
        rig.cuwake("checkpoint model").success();
        subject.tell(&format!("load {plugin}"));
        rig.cuwake("restore model --timeout 20s").success();
        subject.assert_intact();
    });
}

#[test]
fn a_child_that_is_forked_behind_the_shut_gate_is_not_held() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        rig.cuwake("checkpoint model").success();
        subject.ask("fork calls");
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}
