//! Where a store is, and what becomes of an image whose process has ended.

use std::fs;
use std::path::Path;

use crate::parking::{files_below, listed, park, store};
use crate::rig::{CUWAKE, Rig, finish, on_simulator, skip};

#[test]
fn a_relative_store_and_cache_outlast_the_working_directory() {
    on_simulator(|rig| {
        let (mut subject, job) = (rig.subject("model"), rig.dir.path().join("job"));
        fs::create_dir(&job).unwrap();
        let mut command = rig.command(&*CUWAKE);
        command.args(["checkpoint", "model", "--to", "../store"]).env("CUWAKE_STORE_CACHE", "../cache");
        finish(command.current_dir(&job)).success();
        fs::remove_dir(job).unwrap();
        assert!(!files_below(&rig.dir.path().join("cache")).is_empty());
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn verify_does_not_pass_a_store_that_is_not_there() {
    on_simulator(|rig| {
        let store = store(rig);
        rig.cuwake("snapshot verify").exits(1, &["there is no store at"]);
        assert!(!store.exists());
    });
}

/// Runs `test` with a store, on a host that has no CRIU as far as the commands can see.
fn without_criu(test: impl FnOnce(&Rig, &Path)) {
    on_simulator(|rig| {
        let dirs = ["/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin"];
        if dirs.iter().any(|dir| Path::new(dir).join("criu").exists()) {
            return skip("a host where CRIU is not installed");
        }
        test(rig.set("PATH", "/usr/bin:/bin"), &store(rig));
    });
}

fn kinds(rig: &Rig) -> Vec<String> {
    let mut kinds: Vec<_> =
        listed(rig, "kind").iter().map(|kind| kind.as_str().unwrap().to_owned()).collect();
    kinds.sort();
    kinds
}

#[test]
fn the_image_of_a_dead_process_is_freed_by_a_removal_or_the_next_save() {
    without_criu(|rig, store| {
        let mut living = rig.subject("living");
        rig.cuwake("checkpoint living --to").success();
        for command in ["snapshot remove --keep 0 parked-", "checkpoint living --to"] {
            let dead = rig.subject("model");
            park(rig);
            drop(dead);
            let before = files_below(store);
            assert_eq!(kinds(rig), ["parked", "spare"]);
            assert_eq!(files_below(store), before);

            rig.cuwake(command).success();
            let on_disk =
                files_below(&store.join("chunks")).into_iter().map(|it| it.metadata().unwrap().len());
            assert_eq!(listed(rig, "stored_bytes"), [on_disk.sum::<u64>()]);
        }
        rig.cuwake("restore living").success();
        living.assert_intact();
    });
}

#[test]
fn an_image_stays_while_one_of_its_processes_lives_or_cannot_be_seen() {
    without_criu(|rig, _| {
        let [mut first, second] = rig.ranks::<2>("model");
        park(rig);
        second.signal(rustix::process::Signal::KILL);
        let remove = ["snapshot", "remove", "--keep", "0", "parked-"];
        finish(rig.command(&*CUWAKE).args(remove)).success();
        for flags in [&["--pid", "--fork", "--mount-proc"][..], &["--pid", "--fork"]] {
            if let Some(mut inside) = rig.unshare(flags) {
                finish(inside.arg(&*CUWAKE).args(remove)).success();
            }
        }
        for descriptors in 4..12 {
            finish(rig.command("prlimit").arg(format!("--nofile={descriptors}")).arg(&*CUWAKE).args(remove));
        }
        assert_eq!(kinds(rig), ["parked"]);
        rig.cuwake("restore model").success();
        first.assert_intact();
    });
}

#[test]
fn an_image_that_a_dump_by_criu_may_need_takes_force() {
    on_simulator(|rig| {
        let (_store, subject) = (store(rig), rig.subject("model"));
        crate::snapshot_faults::stand_in_for_criu(rig, "exit 1");
        park(rig);
        drop(subject);
        let name = listed(rig, "name")[0].as_str().unwrap().to_owned();
        rig.cuwake("snapshot remove --keep 0 parked-").exits(0, &[&name, "CRIU may have dumped it"]);
        rig.cuwake(&format!("snapshot remove {name}")).exits(3, &["CRIU may have dumped it"]);
        rig.cuwake(&format!("snapshot remove {name} --force")).success();
        assert!(kinds(rig).is_empty());
    });
}
