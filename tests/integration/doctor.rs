//! `cuwake doctor`.

use std::fs;

use serde_json::Value;

use crate::refusals::without_functions;
use crate::rig::{CUWAKE, Rig, finish, on_each_driver, on_simulator, program};

/// The finding on `topic`, from a doctor that runs under a restriction of `tests/programs/restrict.c`.
fn finding(rig: &Rig, restriction: &str, topic: &str) -> Value {
    let doctor =
        finish(rig.command(program("restrict")).arg(restriction).arg(&*CUWAKE).args(["doctor", "--json"]));
    let report: Value = serde_json::from_str(&doctor.stdout).unwrap();
    assert_eq!(doctor.code == Some(0), report["ready"]);
    report["findings"].as_array().unwrap().iter().find(|finding| finding["topic"] == topic).unwrap().clone()
}

#[track_caller]
fn assert_finds(finding: Value, verdict: &str, fix: &str) {
    assert!(finding["verdict"] == verdict && finding["fix"].as_str().unwrap().contains(fix), "{finding}");
}

#[test]
fn a_working_host_is_ready_and_every_topic_has_a_line() {
    on_each_driver(|rig| {
        let report = rig.cuwake("doctor").success().stdout;
        for topic in ["with the checkpoint API", "PCIe", "numa", "huge pages", "cpus", "memory", "criu"] {
            assert!(report.contains(topic), "{topic} in {report}");
        }
    });
}

#[test]
fn each_problem_comes_with_its_fix() {
    on_simulator(|rig| {
        rig.set("CUWAKE_SIM_QUIRKS", "narrow-link,mig").set("CUWAKE_SIM_MEMORY", "8TiB");
        assert_finds(finding(rig, "none", "link"), "warn", "can do x16");
        assert_finds(finding(rig, "none", "gpu"), "warn", "MIG");
        assert_finds(finding(rig, "none", "memory"), "warn", "would be refused");
        assert_finds(finding(rig, "one-cpu", "cpus"), "warn", "more CPUs");
        assert_finds(finding(rig.set("CUWAKE_THREADS", "0"), "none", "setup"), "fail", "CUWAKE_THREADS");
        without_functions(rig, "cuCheckpoint");
        assert_finds(finding(rig, "none", "driver"), "fail", "570 or later");
    });
}

#[test]
fn criu_must_be_recent_and_must_find_our_link() {
    on_simulator(|rig| {
        let install = |version: &str| {
            let script = "printf '#!/bin/sh\\necho Version: %s\\n' $1 >$0/criu; /bin/chmod +x $0/criu";
            finish(rig.command("/bin/sh").args(["-c", script]).arg(rig.link_dir()).arg(version)).success();
        };
        assert_finds(finding(rig.set("PATH", rig.link_dir()), "none", "criu"), "warn", "install CRIU 4.2");
        install("4.1.1");
        assert_finds(finding(rig, "none", "criu"), "warn", "older ones fail");
        install("4.10");
        assert_eq!(finding(rig, "none", "criu")["verdict"], "ok");
        fs::remove_file(rig.link_dir().join("cuda-checkpoint")).unwrap();
        assert_finds(finding(rig, "none", "criu"), "warn", "ln -s");
    });
}
