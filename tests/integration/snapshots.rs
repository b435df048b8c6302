//! `cuwake snapshot`, with real CRIU.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rustix::process::Signal;

use crate::cycles::count_at;
use crate::parking::{damage, files_below, kill_at_every_stage, listed, store};
use crate::rig::{
    CUWAKE, Finished, MIB, Rig, counter_example, finish, number, on_each_driver, on_simulator, program, skip,
    wait_until,
};
use crate::s3::Server;
use crate::subject::Subject;

/// Puts CRIU on the rig's `PATH` and gives it a store.
pub fn with_criu(rig: &Rig) -> Option<PathBuf> {
    let Some(criu) = env::var_os("TEST_CRIU_DIR") else {
        skip("root and TEST_CRIU_DIR, from scripts/build-criu.sh");
        return None;
    };
    rig.set("PATH", format!("{}:{}", criu.display(), env::var("PATH").unwrap()));
    Some(store(rig))
}

/// A started snapshot, which has the command's stdin and stdout.
pub fn start(rig: &Rig, arguments: &str) -> Subject {
    let subject =
        Subject::start(rig.command(&*CUWAKE).args(["snapshot", "start"]).args(arguments.split(' ')));
    wait_until("it has started, or failed to", || {
        subject.stderr().split_once("cuwake: ").is_some_and(|(_, rest)| rest.contains('\n'))
    });
    assert!(subject.stderr().contains("cuwake: started"), "{}", subject.stderr());
    subject
}

/// For a start that should fail. Its stdin stays open, or the program would exit first.
fn attempt(command: &mut Command) -> Finished {
    let mut subject = Subject::start(command);
    Finished { code: subject.exit_code(), stdout: String::new(), stderr: subject.stderr() }
}

/// Killing a restored process that holds the GPU is reported to freeze some hosts, so this checkpoints it when
/// dropped, after a failure too.
pub struct OffTheGpu<'a>(pub &'a Rig, pub &'a str);

impl Drop for OffTheGpu<'_> {
    fn drop(&mut self) {
        self.0.cuwake(&format!("checkpoint {}", self.1));
    }
}

#[test]
fn a_snapshot_starts_again_and_again_as_it_was_saved() {
    let run = |rig: &Rig, mut original: Subject| {
        if with_criu(rig).is_none() {
            return;
        }
        original.tell("count 2").tell("share");
        let pid = original.ask("pid");
        let first = rig.cuwake("snapshot save model team/one:1 --json").json();
        // CRIU has not dumped the images too.
        assert!(number(&first["stored_bytes"]) < 2 * number(&first["written_gpu_bytes"]), "{first}");
        original.tell("check").tell("check-shared");
        rig.cuwake("snapshot start team/one:1").exits(3, &["runs already"]);
        original.tell("refill").tell("unshare");
        drop(original);

        for _ in 0..2 {
            let mut started = start(rig, "team/one:1");
            let off_the_gpu = OffTheGpu(rig, "model");
            assert_eq!(started.ask("pid"), pid);
            started.tell("stop").tell("check-shared").assert_intact();
            assert_eq!(rig.status("model")["state"], "running");
            rig.cuwake("checkpoint model --to").success();
            rig.cuwake("restore model").success();
            started.tell("unshare").assert_intact();
            drop(off_the_gpu);
            assert_eq!(rig.status("model")["state"], "checkpointed");
            started.signal(Signal::TERM);
            assert_eq!(started.exit_code(), Some(128 + 15));
        }
        assert!(rig.statuses("").is_empty());
        rig.cuwake("snapshot verify").success();
    };
    on_each_driver(|rig| run(rig, rig.subject("model")));
    on_each_driver(|rig| run(rig, rig.direct_subject("model")));
}

#[test]
fn a_tree_starts_beside_the_original_whose_pids_it_has() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        // Two processes with no CUDA, and one with.
        let script = format!("sleep 600 & {}; kill $!", program("subject"));
        let mut original = Subject::start(rig.preloaded("sh").args(["-c", &script])).loaded();
        rig.cuwake(&format!("checkpoint {}", original.pid)).success();
        rig.cuwake(&format!("snapshot save {} model", original.pid)).success();
        assert_eq!(rig.status(original.pid)["state"], "checkpointed");

        let mut started = start(rig, "model");
        rig.cuwake(&format!("restore {}", original.pid)).success();
        assert_eq!(started.ask("pid"), original.ask("pid"));
        for subject in [&mut started, &mut original] {
            subject.assert_intact();
        }
        assert_eq!(rig.statuses("").len(), 2);
        rig.cuwake("snapshot save model again").exits(3, &["nsenter"]);
        started.finish();

        // With a socket of its own, the copy would take that.
        original.tell(&format!("bind {}", rig.dir.path().join("its.sock").display()));
        rig.cuwake(&format!("snapshot save {} model", original.pid)).success();
        rig.cuwake("snapshot start model").exits(3, &["its.sock, which is in use"]);
        original.finish();
        start(rig, "model").finish();
    });
}

#[test]
fn a_server_that_was_saved_from_a_terminal_starts_detached_and_on_another_gpu() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let counter = counter_example();
        let launch = format!("{} run --name model {counter} 0 & wait", CUWAKE.display());
        let terminal = Subject::start(rig.set("CUWAKE_SIM_GPUS", "2").command("script").args([
            "-qc",
            &launch,
            "/dev/null",
        ]));
        let address = terminal.next_line().replace("listening on ", "");
        let count = || count_at(address.trim())();
        assert_eq!(count(), "101\n");
        rig.cuwake("snapshot save model counter --end").success();
        assert!(rig.statuses("").is_empty());
        assert_eq!(listed(rig, "name"), ["counter"]);

        let map = format!("{}={}", crate::rig::simulated_gpu(0), crate::rig::simulated_gpu(1));
        let report = rig.cuwake(&format!("snapshot start counter --detach --json --device-map {map}")).json();
        let status = rig.status("model");
        let counted = count();
        rustix::process::kill_process(
            rustix::process::Pid::from_raw(number(&report["pid"]) as i32).unwrap(),
            Signal::KILL,
        )
        .unwrap();
        assert_eq!((counted, &status["pid"]), ("102\n".to_owned(), &report["pid"]));
        assert_eq!(status["gpus"][0], crate::rig::simulated_gpu(1));
    });
}

/// Probes and a front's kept connections are always there at a save.
#[test]
fn connections_inside_the_tree_start_whole_and_those_that_lead_outside_start_closed() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let service = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = service.local_addr().unwrap().port().to_string();
        let original = Subject::start(rig.preloaded(program("connections")).arg(port));
        let address = format!("127.0.0.1:{}", original.next_line());
        let _client = TcpStream::connect(&address).unwrap();
        assert_eq!(original.next_line(), "ready");
        rig.cuwake(&format!("snapshot save {} model --even-if-busy", original.pid)).success();
        let inside = [
            "plain words:open",
            "mapped words:open",
            "half-closed words:ended",
            "half-open reply:open",
            "writer-left words:ended",
            "both-finished words:ended",
        ];
        let expect = |mut subject: Subject, others: [&str; 3]| {
            let mut lines = vec![subject.ask("")];
            lines.resize_with(inside.len() + others.len(), || subject.next_line());
            assert_eq!(lines, [&inside[..], &others].concat());
            subject.finish();
        };
        rig.cuwake("snapshot start model").exits(1, &[&format!("{address}, which is in use")]);
        expect(original, ["outgoing :open", "incoming :open", "unaccepted :open"]);
        for _ in 0..3 {
            expect(start(rig, "model"), ["outgoing :ended", "incoming :ended", "unaccepted :reset"]);
        }
    });
}

#[test]
fn io_uring_is_refused_by_name_and_can_be_turned_off_for_one_launch() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let mut with_ring = rig.subject("ring");
        // Some hosts have none anyway.
        if with_ring.ask("io-uring") == "0" {
            rig.cuwake("snapshot save ring ring").exits(3, &["io_uring", "--for-snapshot"]);
        }
        let launch = ["run", "--name", "model", "--for-snapshot", &program("subject")];
        let mut original = Subject::start(rig.command(&*CUWAKE).args(launch)).loaded();
        assert_eq!(original.ask("io-uring"), libc::ENOSYS.to_string());
        rig.cuwake("snapshot save model model --end").success();
        let mut started = start(rig, "model");
        assert_eq!(started.ask("io-uring"), libc::ENOSYS.to_string());
        started.finish();
    });
}

#[test]
fn a_session_from_outside_the_pid_namespace_is_left_or_refused_with_a_fix_that_works() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let counter = counter_example();
        let (cuwake, script) = (CUWAKE.display(), rig.dir.path().join("script"));
        let save_and_start = |launch: &str, has_terminal: bool| {
            let steps = format!(
                r#"rm -f "$0.log"; touch "$0.log"
                {launch} --name model {counter} 0 </dev/null >>"$0.log" 2>&1 &
                until grep -q listening "$0.log"; do sleep 0.01; done
                cat "$0.log" >&2
                {cuwake} snapshot save model model --end && {cuwake} snapshot start model --detach"#
            );
            fs::write(&script, steps).unwrap();
            let inside = format!("unshare --pid --kill-child --mount-proc bash {}", script.display());
            if !has_terminal {
                return finish(rig.command("setsid").args(inside.split(' ')));
            }
            let shown = finish(rig.command("script").args(["-qec", &inside, "/dev/null"]));
            Finished { stderr: shown.stdout.clone(), ..shown }
        };
        let refusal = ["refused", "outside this pid namespace", "setsid --wait cuwake run --for-snapshot"];
        let (plain, ready) = (format!("{cuwake} run"), format!("{cuwake} run --for-snapshot"));
        save_and_start(&plain, false).exits(3, &refusal);
        // With a terminal it stays where Ctrl-C reaches it.
        save_and_start(&ready, true).exits(3, &refusal).exits(3, &["warning: this launch"]);
        assert!(listed(rig, "name").is_empty());
        for (launch, has_terminal) in [(ready.clone(), false), (format!("setsid --wait {ready}"), true)] {
            assert!(
                !save_and_start(&launch, has_terminal)
                    .exits(0, &["started model"])
                    .stderr
                    .contains("warning")
            );
        }
    });
}

#[test]
fn a_host_that_differs_is_refused_up_front_and_or_starts_the_ordinary_way() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let copy = rig.dir.path().join("program");
        finish(rig.command("cp").arg(program("subject")).arg(&copy)).success();
        let _original = Subject::start(rig.preloaded(&copy).env("CUWAKE_NAME", "model")).loaded();
        rig.cuwake("snapshot save model model --end").success();

        let attempt = |variable: &str, value: &str| {
            attempt(rig.command(&*CUWAKE).args(["snapshot", "start", "model"]).env(variable, value))
        };
        attempt("CUWAKE_SIM_DRIVER", "595").exits(3, &["driver 580.0.0, and this host has 595.0.0"]);
        attempt("CUWAKE_SIM_GPUS", "0").exits(3, &["one more Simulated GPU"]);
        attempt("CUWAKE_SIM_MEMORY", "32MiB").exits(3, &["short"]);
        attempt("PATH", "/nowhere").exits(3, &["CRIU 4.2"]);
        assert!(rig.statuses("").is_empty());

        let mut bytes = fs::read(&copy).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&copy, bytes).unwrap();
        rig.cuwake("snapshot start model").exits(3, &[&format!("{} has changed", copy.display())]);
        for name in ["model", "missing"] {
            let ordinary = rig
                .cuwake(&format!("snapshot start {name} --or printenv CUWAKE_NAME"))
                .exits(0, &["the ordinary way"]);
            assert_eq!(ordinary.stdout.trim(), name);
        }
    });
}

/// A store with the snapshot `first`, and the target that it was saved from.
fn with_a_snapshot(rig: &Rig) -> Option<(PathBuf, Subject)> {
    let store = with_criu(rig)?;
    let subject = rig.subject("model");
    rig.cuwake("snapshot save model first").success();
    Some((store, subject))
}

fn starts_whole(rig: &Rig, name: &str) {
    let mut started = start(rig, name);
    started.assert_intact();
    started.finish();
}

#[test]
fn a_snapshot_brings_its_own_shim_and_is_started_only_from_a_private_store() {
    on_simulator(|rig| {
        let Some(store) = with_criu(rig) else { return };
        let data_home = rig.dir.path().join("data");
        let _original = rig.set("XDG_DATA_HOME", &data_home).subject("model");
        rig.cuwake("snapshot save model model --end").success();
        fs::remove_dir_all(&data_home).unwrap();
        starts_whole(rig, "model");
        finish(rig.command("chmod").arg("o+w").arg(store.join("manifests"))).success();
        rig.cuwake("snapshot start model").exits(3, &["another user may write"]);
    });
}

#[test]
fn a_damaged_snapshot_is_named_by_verify_and_never_started() {
    on_simulator(|rig| {
        let Some((store, _)) = with_a_snapshot(rig) else { return };
        damage(&store, "first", |complaint| {
            rig.cuwake("snapshot verify first").exits(1, &[complaint]);
            attempt(rig.command(&*CUWAKE).args(["snapshot", "start", "first"])).exits(1, &[complaint]);
            assert!(rig.statuses("").is_empty());
        });
        starts_whole(rig, "first");
    });
}

#[test]
fn a_save_that_fails_leaves_the_target_running_and_the_earlier_snapshot_whole() {
    on_simulator(|rig| {
        let Some((store, mut subject)) = with_a_snapshot(rig) else { return };
        subject.tell("refill");
        let small = SmallDisk::over(&store.join("chunks"));
        rig.cuwake("snapshot save model first").exits(1, &["the disk is full", "It is as it was"]);
        drop(small);
        subject.tell("check").tell("undumpable");
        rig.cuwake("snapshot save model first")
            .exits(1, &["CRIU cannot dump it", "Error", "It is as it was"]);
        subject.assert_intact();
        assert_eq!(listed(rig, "name"), ["first"]);
        drop(subject);
        starts_whole(rig, "first");
    });
}

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn over(dir: &Path) -> Self {
        rustix::mount::mount("small", dir, "tmpfs", rustix::mount::MountFlags::empty(), Some(c"size=8m"))
            .unwrap();
        Self(dir.to_owned())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::DETACH);
    }
}

#[test]
fn save_start_and_remove_may_be_killed_at_any_stage() {
    on_simulator(|rig| {
        let Some((store, mut subject)) = with_a_snapshot(rig) else { return };
        kill_at_every_stage(rig, "snapshot save model second", || {
            // CRIU finishes by itself, and the process is stopped until then.
            wait_until("it can be restored", || rig.cuwake("restore model").code == Some(0));
            subject.assert_intact();
            rig.cuwake("snapshot verify first").success();
        });
        subject.tell("linger");
        rig.cuwake("snapshot save model lingering --end").success();
        kill_at_every_stage(rig, "snapshot start lingering --detach", || {
            // It is either gone, or can be restored.
            wait_until("nothing is left", || {
                for pid in rig.statuses("").iter().map(|status| number(&status["pid"])) {
                    if rig.cuwake(&format!("restore {pid}")).code == Some(0) {
                        let _ = rustix::process::kill_process(
                            rustix::process::Pid::from_raw(pid as i32).unwrap(),
                            Signal::KILL,
                        );
                    }
                }

                // CRIU may be at work still, on a tree that has no name yet.
                rig.processes().is_empty()
                    && rig.cuwake("restore model").stderr.contains("no target is named")
            });
        });
        starts_whole(rig, "second");
        kill_at_every_stage(rig, "snapshot remove --keep 0 --force parked- second lingering", || {
            _ = rig.cuwake("snapshot verify").success()
        });
        starts_whole(rig, "first");
        let on_disk: u64 =
            files_below(&store.join("chunks")).iter().map(|file| file.metadata().unwrap().len()).sum();
        assert_eq!(listed(rig, "stored_bytes"), [on_disk]);
    });
}

#[test]
fn removal_keeps_the_newest_and_what_they_share() {
    on_simulator(|rig| {
        let Some((_, subject)) = with_a_snapshot(rig) else { return };
        for name in ["nightly-b", "nightly-a", "nightly-c"] {
            let report = rig.cuwake(&format!("snapshot save model {name} --json")).json();
            assert!(number(&report["written_gpu_bytes"]) < number(&report["gpu_bytes"]) / 2);
        }
        drop(subject);
        rig.cuwake("snapshot remove first nothing").exits(3, &["there is no nothing"]);
        rig.cuwake("snapshot remove ../first").exits(2, &["letter or digit first"]);
        assert!(number(&rig.cuwake("snapshot remove --keep 2 nightly- --json").json()["freed_bytes"]) > 0);
        assert_eq!(listed(rig, "name"), ["first", "nightly-a", "nightly-c"]);
        rig.cuwake("snapshot remove first nightly-c").success();
        starts_whole(rig, "nightly-a");
    });
}

#[test]
fn a_snapshot_in_a_bucket_outlives_an_outage_in_the_middle_of_a_save() {
    on_simulator(|rig| {
        let Some(mut server) = with_criu(rig).and_then(|_| Server::start(rig)) else { return };
        let mut subject = rig.set("CUWAKE_STORE", "s3://models").subject("model");
        rig.cuwake("snapshot save model first").success();
        let fault = rig.fault(subject.tell("refill"), "checkpoint", "hold");
        let saving = rig.start_cuwake("snapshot save model first");
        fault.wait_until_reached();
        server.stop();
        drop(fault);
        saving.finish().exits(1, &["cannot write to s3://models", "It is as it was"]);
        subject.assert_intact();
        drop(subject);
        server.resume();
        starts_whole(rig, "first");
    });
}

/// Every later release must open this store.
#[test]
fn the_first_format_still_opens() {
    on_simulator(|rig| {
        rig.set("CUWAKE_STORE", "tests/fixtures/store-v1");
        assert_eq!(rig.cuwake("snapshot verify").success().stdout.matches("is whole").count(), 2);
        assert_eq!(listed(rig, "kind"), ["snapshot", "parked"]);
        assert_eq!(listed(rig, "gpu_bytes"), [2 * MIB + 300; 2]);
        assert!(rig.cuwake("snapshot list").success().stdout.contains("580.178.04"));
    });
}
