//! A CRIU that hangs or cannot be run, and a snapshot that another user could have written.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use crate::parking::listed;
use crate::rig::{Rig, on_simulator, wait_until};
use crate::snapshots::with_criu;

/// Puts a shell script first on the rig's `PATH`, as `criu`.
pub fn stand_in_for_criu(rig: &Rig, script: &str) {
    let (dir, draft) = (rig.link_dir(), rig.dir.path().join("criu.sh"));
    fs::write(&draft, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&draft, PermissionsExt::from_mode(0o755)).unwrap();
    // By another process, since a child that another test forks meanwhile would hold it open for writing.
    crate::rig::finish(rig.command("cp").arg(draft).arg(dir.join("criu"))).success();
    rig.set("PATH", format!("{}:{}", dir.display(), env::var("PATH").unwrap()));
}

#[test]
fn a_criu_that_names_no_version_is_refused_with_the_cause() {
    on_simulator(|rig| {
        crate::parking::store(rig);
        for (script, cause) in [("exit 1", "names no version"), ("exec sleep 600", "no answer within 10s")] {
            stand_in_for_criu(rig, script);
            rig.cuwake("snapshot save model first").exits(3, &[cause]);
            assert_eq!(rig.processes(), [0; 0]);
        }
    });
}

#[test]
fn a_dump_or_a_restore_that_hangs_is_given_up_and_the_target_runs_on() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let mut subject = rig.subject("model");
        rig.cuwake("snapshot save model first").success();
        let hold = tempfile::NamedTempFile::new().unwrap();
        let wait = format!("while [ -e {} ]; do sleep 0.1; done", hold.path().display());
        stand_in_for_criu(rig, &format!("[ $1 = --version ] && exec echo Version: 4.2\n{wait}"));

        rig.cuwake("snapshot start first --name copy --timeout 1s").exits(1, &["within 1s", "--timeout"]);
        assert_eq!(rig.processes(), [subject.pid as i32]);
        rig.cuwake("snapshot save model second --timeout 5s")
            .exits(1, &["within 5s", "is left running", "It is as it was"]);
        subject.assert_intact();
        assert_eq!(listed(rig, "name"), ["first"]);
        drop(hold);
        wait_until("the dump has ended", || rig.processes() == [subject.pid as i32]);
    });
}

#[test]
fn another_user_s_manifest_is_not_started() {
    on_simulator(|rig| {
        let Some(store) = with_criu(rig) else { return };
        let _subject = rig.subject("model");
        rig.cuwake("snapshot save model first --end").success();
        std::os::unix::fs::chown(store.join("manifests/first"), Some(54321), None).unwrap();
        rig.cuwake("snapshot start first").exits(3, &["another user may write"]);
    });
}
