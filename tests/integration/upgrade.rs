//! What the first release has checkpointed or stored, today's command brings back.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::rig::{Finished, MIB, Rig, finish, on_each_driver, program, report_skipped, skip};
use crate::snapshots::{OffTheGpu, start, with_criu};
use crate::subject::Subject;

/// It wrote format 1.
const FIRST_RELEASE: &str = "e5aecc9";

fn with_first_release(test: impl Fn(&Rig, &Path)) {
    let Some(old) = std::env::var_os("TEST_OLD_CUWAKE").map(PathBuf::from) else {
        let found = Command::new("git").args(["cat-file", "-e", FIRST_RELEASE]).output();
        return match found.is_ok_and(|output| output.status.success()) {
            true => skip("TEST_OLD_CUWAKE, from scripts/build-release.sh"),
            false => report_skipped("the git history"),
        };
    };
    on_each_driver(|rig| test(rig, &old));
}

#[track_caller]
fn run(rig: &Rig, old: &Path, arguments: &str) -> Finished {
    finish(rig.command(old).args(arguments.split(' '))).success()
}

fn launch(rig: &Rig, old: &Path, engine: &str) -> Subject {
    let arguments = ["run", "--name", engine, "--engine", engine, "--", &program("subject")];
    let mut subject = Subject::start(rig.command(old).args(arguments)).loaded();
    subject.tell(&format!("random {}", 20 * MIB));
    subject
}

#[test]
fn a_process_that_it_checkpointed_is_checked_and_comes_back() {
    with_first_release(|rig, old| {
        let mut neighbour = rig.subject_without_shim();
        let with_shim = ["staged", "direct", "off"].map(|engine| launch(rig, old, engine));
        for mut subject in with_shim.into_iter().chain([rig.subject_without_shim()]) {
            run(rig, old, &format!("checkpoint {}", subject.pid));
            neighbour.tell(&format!("leave {}", 32 * MIB));
            rig.cuwake(&format!("restore {}", subject.pid)).exits(3, &["short"]);
            neighbour.tell("give-back");
            rig.cuwake(&format!("restore {}", subject.pid)).success();
            subject.assert_intact();
            rig.cycle(&mut subject);
        }
    });
}

#[test]
fn a_store_that_it_wrote_opens_whole() {
    with_first_release(|rig, old| {
        rig.set("CUWAKE_STORE", rig.dir.path().join("store"));
        for engine in ["staged", "direct"] {
            let mut subject = launch(rig, old, engine);
            run(rig, old, &format!("checkpoint {engine} --to"));
            let listed = run(rig, old, "snapshot list --json").json();
            assert_eq!(rig.cuwake("snapshot list --json").json(), listed);
            rig.cuwake("snapshot verify").success();
            assert!(!rig.status(engine)["parked"].is_null());
            rig.cuwake(&format!("restore {engine}")).success();
            subject.assert_intact();
            // Its shim also hands today's command an image.
            rig.cuwake(&format!("checkpoint {engine} --to")).success();
            rig.cuwake(&format!("restore {engine}")).success();
            subject.assert_intact();
            rig.cuwake("snapshot remove --keep 0 parked-").success();
        }
    });
}

#[test]
fn a_snapshot_that_it_saved_starts_whole() {
    with_first_release(|rig, old| {
        let Some(_) = with_criu(rig) else { return };
        for engine in ["staged", "direct"] {
            let _original = launch(rig, old, engine);
            run(rig, old, &format!("snapshot save {engine} {engine} --end"));
            let (mut started, _off_the_gpu) = (start(rig, engine), OffTheGpu(rig, engine));
            started.assert_intact();
        }
    });
}
