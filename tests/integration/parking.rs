//! `checkpoint --to` and the way back, whatever becomes of the store or the command.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{MIB, Rig, finish, number, on_each_driver, on_simulator, program, skip, wait_until};
use crate::s3::Server;
use crate::subject::Subject;

/// Makes it the rig's `CUWAKE_STORE`.
pub fn store(rig: &Rig) -> PathBuf {
    let store = rig.dir.path().join("store");
    rig.set("CUWAKE_STORE", &store);
    store
}

pub fn files_below(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

pub fn listed(rig: &Rig, field: &str) -> Vec<Value> {
    let list = rig.cuwake("snapshot list --json").json();
    list["snapshots"].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

/// Returns the bytes that it wrote.
pub fn park(rig: &Rig) -> u64 {
    number(&rig.cuwake("checkpoint model --json --to").json()["stored"]["written_bytes"])
}

#[test]
fn a_stored_target_holds_no_image_and_comes_back_whole() {
    let run = |rig: &Rig, mut subject: Subject| {
        store(rig);
        let at_first = subject.resident_bytes();
        for _ in 0..3 {
            park(rig);
            let status = rig.status("model");
            assert_eq!((&status["state"], number(&status["pool"]["bytes"])), (&"checkpointed".into(), 0));
            assert!(status["parked"]["name"].is_string() && subject.resident_bytes() < at_first + 16 * MIB);
            assert_eq!((listed(rig, "kind"), park(rig)), (vec!["parked".into()], 0));
            rig.cuwake("restore model").success();
            assert_eq!(
                (listed(rig, "kind"), &rig.status("model")["parked"]),
                (vec!["spare".into()], &Value::Null)
            );
            subject.tell("check").tell("flip");
        }
        rig.cycle(&mut subject);
    };
    on_each_driver(|rig| run(rig, rig.subject("model")));
    on_each_driver(|rig| run(rig, rig.set("CUWAKE_POOL", "96MiB").direct_subject("model")));
    on_simulator(|rig| {
        run(
            rig,
            rig.set("CUWAKE_SIM_QUIRKS", "fixed-mmap")
                .set("CUWAKE_AFTER_RESTORE", "release")
                .direct_subject("model"),
        )
    });
}

#[test]
fn hugetlb_pages_are_given_up_too() {
    on_simulator(|rig| {
        if crate::rig::free_hugetlb() < 256 * MIB {
            return skip("128 free pages in vm.nr_hugepages");
        }
        let (_store, mut subject) = (store(rig), rig.set("CUWAKE_PAGES", "hugetlb").direct_subject("model"));
        // The second cycle's block cache is larger, so its pages move.
        for more in [16, 18] {
            assert!(rig.cycle(&mut subject)["notes"].as_array().unwrap().is_empty());
            subject.tell(&format!("random {}", more * MIB));
        }
        park(rig);
        assert_eq!(rig.status("model")["pool"]["bytes"], 0);
        rig.cuwake("restore model").success();
        subject.assert_intact();
        rig.cycle(&mut subject);
    });
}

#[test]
fn a_second_save_writes_what_has_changed_and_frees_what_is_outdated() {
    on_each_driver(|rig| {
        let (store, mut subject) = (store(rig), rig.direct_subject("model"));
        subject.tell(&format!("random {}", 128 * MIB));
        let first = park(rig);
        rig.cuwake("restore model").success();
        subject.tell("toggle-bit 5");
        // The driver's own state changes too.
        let second = park(rig);
        assert!(first > 180 * MIB && (2 * MIB..16 * MIB).contains(&second), "{first} {second}");
        let on_disk: u64 =
            files_below(&store.join("chunks")).iter().map(|file| file.metadata().unwrap().len()).sum();
        assert_eq!(listed(rig, "stored_bytes"), [on_disk]);
        rig.cuwake("restore model").success();
        subject.tell("toggle-bit 5").tell("check");
    });
}

#[test]
fn ranks_and_a_staged_checkpoint_of_a_direct_process_can_be_stored_too() {
    on_simulator(|rig| {
        store(rig);
        let mut ranks = rig.set("CUWAKE_ENGINE", "direct").ranks::<2>("model");
        ranks[0].tell(&format!("random {}", 16 * MIB));
        let mut bare = ranks[0].spawn(rig);
        bare.tell("init");
        rig.cuwake("checkpoint model").success();
        rig.cuwake("restore model").success();
        // Its copies from that cycle are dropped with the rest, and must not count as current afterwards.
        assert_eq!(rig.outside(ranks[0].pid, "lock checkpoint"), "0 0");
        park(rig);
        rig.cuwake(&format!("restore {}", ranks[1].pid)).success();
        assert_eq!(listed(rig, "kind"), ["parked"]);
        for command in ["restore", "checkpoint", "restore"] {
            rig.cuwake(&format!("{command} model")).success();
        }
        ranks.iter_mut().for_each(Subject::assert_intact);
        assert_eq!(listed(rig, "kind"), ["spare"]);
    });
}

/// Each way in which a file of the store can be wrong, and what the error then says.
pub fn damage(store: &Path, manifest: &str, mut attempt: impl FnMut(&str)) {
    let manifest = store.join("manifests").join(manifest);
    let named = fs::read_to_string(&manifest).unwrap();
    let is_named = |file: &PathBuf| named.contains(file.file_name().unwrap().to_str().unwrap());
    let chunk = files_below(&store.join("chunks"))
        .into_iter()
        .filter(is_named)
        .max_by_key(|file| file.metadata().unwrap().len())
        .unwrap();
    type Change = fn(&mut Vec<u8>);
    let changes: [(&Path, Change, &str); 7] = [
        (&chunk, |bytes| bytes[12_345] ^= 4, "is damaged"),
        (&chunk, |bytes| bytes.truncate(4096), "is damaged"),
        (&chunk, Vec::clear, "is missing"),
        (&manifest, |bytes| bytes[200] ^= 1, "checksum is wrong"),
        (&manifest, |bytes| bytes[16] = b'2', "upgrade cuwake"),
        (&manifest, |bytes| bytes.resize(65 << 20, b' '), "larger than any"),
        (&manifest, Vec::clear, "there is no"),
    ];
    for (file, change, complaint) in changes {
        let good = fs::read(file).unwrap();
        let mut bad = good.clone();
        change(&mut bad);
        if bad.is_empty() { fs::remove_file(file) } else { fs::write(file, bad) }.unwrap();
        attempt(complaint);
        fs::write(file, good).unwrap();
    }
}

#[test]
fn no_wrong_byte_is_taken_and_the_target_waits_for_another_try() {
    on_simulator(|rig| {
        let (store, mut subject) = (store(rig), rig.direct_subject("model"));
        park(rig);
        let name = listed(rig, "name")[0].as_str().unwrap().to_owned();
        damage(&store, &name, |complaint| {
            rig.cuwake("restore model").exits(1, &[complaint, "ready for another try"]);
            assert_eq!(rig.state(&subject), "checkpointed");
        });
        rig.cuwake(&format!("snapshot remove {name}")).exits(3, &["only copy", "--force"]);
        rig.cuwake("snapshot remove --keep 0 parked-").success();
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn another_process_s_image_is_never_taken() {
    on_simulator(|rig| {
        let (store, _subjects) = (store(rig).join("manifests"), [rig.subject("model"), rig.subject("other")]);
        let [ours, theirs] = ["model", "other"].map(|name| {
            let report = rig.cuwake(&format!("checkpoint {name} --json --to")).json();
            store.join(report["stored"]["name"].as_str().unwrap())
        });
        fs::copy(theirs, ours).unwrap();
        rig.cuwake("restore model").exits(1, &["another process's image"]);
    });
}

#[test]
fn a_restore_from_outside_waits_for_the_image_and_the_flags_fetch_it() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        let pid = subject.pid;
        store(rig);
        park(rig);
        std::thread::scope(|scope| {
            let outsider = scope.spawn(|| rig.outside(pid, "restore unlock"));
            wait_until("it says what it needs", || subject.stderr().contains("run `cuwake restore`"));
            rig.cuwake("checkpoint model").exits(3, &["waits for its image"]);
            assert!(rig.status("model")["notes"].to_string().contains("a restore waits"));
            // Either of the two may be the one that unlocks.
            rig.cuwake("restore model");
            assert!(outsider.join().unwrap().starts_with("0 "));
        });
        subject.assert_intact();
        park(rig);
        rig.cuda_checkpoint(&format!("--toggle --pid {pid}")).success();
        subject.assert_intact();
    });
}

#[test]
fn a_stored_target_comes_back_after_a_cleaner_has_emptied_the_runtime_directory() {
    on_simulator(|rig| {
        let (_store, mut subject) = (store(rig), rig.subject("model"));
        park(rig);
        subject.while_stopped(|| fs::remove_dir_all(rig.runtime_dir()).unwrap());
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn swap_brings_a_stored_target_in() {
    on_simulator(|rig| {
        let (_store, mut subject, _other) = (store(rig), rig.subject("model"), rig.subject("other"));
        park(rig);
        rig.cuwake("swap other model").success();
        subject.assert_intact();
    });
}

#[test]
fn an_image_stays_in_memory_if_the_store_cannot_take_it_or_it_cannot_wait() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        rig.cuwake("checkpoint model --to").exits(2, &["CUWAKE_STORE"]);
        rig.cuwake("checkpoint model --to ftp://there").exits(2, &["no kind of store"]);
        rig.cuwake("checkpoint model --to /proc/none").exits(1, &["cannot write to /proc/none"]);
        assert_eq!(rig.state(&subject), "running");
        let bare = rig.subject_without_shim();
        rig.cuwake(&format!("checkpoint {} --to /proc/none", bare.pid)).exits(3, &["without the shim"]);

        let store = store(rig);
        if let Some(mut command) = on_a_small_disk(rig, &store, "8m") {
            finish(command.args(["checkpoint", "model", "--to"]))
                .exits(1, &["the disk is full", "nothing is lost"]);
            rig.cuwake("restore model").success();
            subject.assert_intact();
        }

        let mut unhooked =
            Subject::start(rig.preloaded(program("subject")).env("CUWAKE_SIM_QUIRKS", "inline-copies"))
                .loaded();
        rig.cuwake(&format!("checkpoint {} --to", unhooked.pid)).exits(1, &["unknown way"]);
        rig.cuwake(&format!("restore {}", unhooked.pid)).success();
        unhooked.assert_intact();
    });
}

/// The command, in a namespace where `dir` holds only this much.
fn on_a_small_disk(rig: &Rig, dir: &Path, size: &str) -> Option<std::process::Command> {
    fs::create_dir_all(dir).unwrap();
    let mut command = rig.unshare(&["--mount"])?;
    let script = format!("mount -t tmpfs -o size={size} small \"$0\" && exec \"$@\"");
    command.args(["sh", "-c", &script]).arg(dir).arg(&*crate::rig::CUWAKE);
    Some(command)
}

/// Runs `command` and kills it after ever longer times, until it ends first.
pub fn kill_at_every_stage(rig: &Rig, command: &str, mut then: impl FnMut()) {
    let mut delay = std::time::Duration::from_millis(4);
    loop {
        let mut running = rig.start_cuwake(command);
        std::thread::sleep(delay);
        let was_done = running.is_done();
        if was_done {
            running.finish().success();
        } else {
            running.signal(Signal::KILL);
            running.finish();
        }
        then();
        if was_done {
            return;
        }
        delay = delay * 5 / 4 + std::time::Duration::from_millis(3);
    }
}

#[test]
fn a_command_that_is_killed_at_any_stage_loses_nothing() {
    on_simulator(|rig| {
        let (_store, mut subject) = (store(rig), rig.direct_subject("model"));
        kill_at_every_stage(rig, "checkpoint model --to", || {
            rig.cuwake("restore model").success();
            subject.assert_intact();
        });
        park(rig);
        kill_at_every_stage(rig, "restore model", || {
            rig.cuwake("restore model").success();
            subject.assert_intact();
            park(rig);
        });
        rig.cuwake("snapshot verify").success();
    });
}

#[test]
fn a_bucket_serves_as_a_store_behind_a_cache_and_through_an_outage() {
    on_simulator(|rig| {
        let Some(mut server) = Server::start(rig) else { return };
        let mut subject = rig.set("CUWAKE_STORE", "s3://models/a/b").direct_subject("model");
        let first = park(rig);
        rig.cuwake("snapshot verify").success();

        server.stop();
        rig.cuwake("restore model")
            .exits(1, &["s3://models/a/b", "the server is up", "ready for another try"]);
        // This one outlasts the outage.
        let waiting = rig.start_cuwake("restore model");
        server.resume();
        if waiting.finish().code != Some(0) {
            rig.cuwake("restore model").success();
        }
        subject.tell("check");

        let cache = rig.dir.path().join("cache");
        rig.set("CUWAKE_STORE_CACHE", &cache).set("CUWAKE_STORE_CACHE_SIZE", "20MiB");
        assert!(park(rig) < first / 4);
        rig.cuwake("restore model").success();
        subject.assert_intact();
        let cached: u64 = files_below(&cache).iter().map(|file| file.metadata().unwrap().len()).sum();
        assert!((16 * MIB..=20 * MIB).contains(&cached), "{cached}");
        assert!(
            number(&rig.cuwake("snapshot remove --keep 0 parked- --json").json()["freed_bytes"])
                >= first * 3 / 4
        );
        assert!(listed(rig, "name").is_empty());
    });
}
