//! `cuwake run --auto-snapshot`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::parking::listed;
use crate::port::free_port;
use crate::rig::{CUWAKE, Rig, Running, SIMULATOR, on_simulator, program, wait_until};
use crate::snapshot_starts::token_at;
use crate::snapshots::with_criu;

struct Server<'a> {
    rig: &'a Rig,
    port: u16,
    /// A link, as in a model hub's cache.
    weights: PathBuf,
}

fn point(link: &Path, to: &Path) {
    let _ = fs::remove_file(link);
    std::os::unix::fs::symlink(to, link).unwrap();
}

fn on_server(test: impl FnOnce(&Server)) {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let weights = rig.dir.path().join("weights");
        fs::write(weights.with_extension("1"), "one").unwrap();
        point(&weights, "weights.1".as_ref());
        point(&rig.dir.path().join("model"), program("model").as_ref());
        let path = [rig.dir.path().as_os_str(), &rig.variable("PATH")].join(":".as_ref());
        rig.set("PATH", path);
        test(&Server { rig: rig.set("WEIGHTS", &weights), port: free_port(), weights });
    });
}

impl Server<'_> {
    fn launch(&self, flag: &str) -> Running {
        let launch = format!("run --name a --engine direct --auto-snapshot model a {} 16 {flag}", self.port);
        Running::start(self.rig.command(&*CUWAKE).args(launch.split(' ')))
    }

    /// Runs it until its saver is done, or its snapshot has started. Returns what it has said.
    #[track_caller]
    fn run(&self, flag: &str) -> String {
        let mut server = self.launch(flag);
        wait_until("it is up", || server.stderr().contains("cuwake: s") || server.is_done());
        assert_eq!(token_at(self.port).as_deref(), Some("a-0;"), "{}", server.stderr());
        let said = || server.stderr();
        wait_until("it is settled", || {
            self.rig.processes().len() == if said().contains("cuwake: saved") { 1 } else { 3 }
        });
        self.end();
        server.finish().stderr
    }

    fn end(&self) {
        wait_until("all have ended", || {
            let all = self.rig.processes();
            all.iter().for_each(|pid| _ = kill_process(Pid::from_raw(*pid).unwrap(), Signal::KILL));
            all.is_empty()
        });
    }

    #[track_caller]
    fn expect(&self, flag: &str, phrases: &[&str]) {
        let said = self.run(flag);
        assert!(phrases.iter().all(|phrase| said.contains(phrase)), "expected {phrases:?} in:\n{said}");
    }
}

#[test]
fn the_second_start_uses_the_snapshot_unless_something_that_it_depends_on_has_changed() {
    on_server(|server @ Server { rig, weights, .. }| {
        server.expect("-1", &["has no snapshot of this launch", "saved auto-a:"]);
        // Neither the session nor a file's times matter.
        fs::write(weights, "one").unwrap();
        rig.set("SSH_TTY", "/dev/pts/7");
        server.expect("-1", &["started auto-a:"]);

        server.expect("-2", &["is stale", "the command had `16 -1`, and has `16 -2`", "saved"]);
        rig.set("SETTING", "secret");
        let said = server.run("-2");
        assert!(said.contains("$SETTING is set") && !said.contains("secret"), "{said}");

        let (changed, time) =
            (format!("{} has changed", weights.display()), weights.metadata().unwrap().modified().unwrap());
        fs::write(weights, "two").unwrap();
        fs::File::open(weights).unwrap().set_modified(time).unwrap();
        server.expect("-2", &[&changed, "saved"]);
        fs::write(weights.with_extension("2"), "new").unwrap();
        point(weights, "weights.2".as_ref());
        server.expect("-2", &[&changed, "saved"]);
        assert_eq!(listed(rig, "name").len(), 3);

        rig.set("CUWAKE_SIM_DRIVER", "595").set("CUWAKE_STORE_BUDGET", "1MiB");
        server.expect("-2", &["the driver was 580.0.0, and is 595.0.0", "saved", "removed auto-a:"]);
        assert_eq!(listed(rig, "driver"), ["595.0.0"]);
        server.expect("-2", &["started auto-a:"]);
    });
}

#[test]
fn a_change_in_the_drivers_cache_leaves_a_snapshot_fresh() {
    on_server(|server @ Server { rig, .. }| {
        let index = rig.dir.path().join(".nv/ComputeCache/index");
        fs::create_dir_all(index.parent().unwrap()).unwrap();
        fs::write(&index, "one").unwrap();
        rig.set("WEIGHTS", &index);
        server.expect("-1", &["saved"]);
        fs::write(&index, "two").unwrap();
        server.expect("-1", &["started auto-a:"]);
    });
}

#[test]
fn a_file_that_is_replaced_after_it_was_read_is_not_saved_as_if_the_server_had_it() {
    for is_in_place in [true, false] {
        on_server(|server @ Server { rig, weights, .. }| {
            let (go, other) = (rig.dir.path().join("go"), weights.with_extension("2"));
            // A file's times move on only with the kernel's tick.
            let tick = || std::thread::sleep(Duration::from_millis(20));
            tick();
            fs::write(&other, "two").unwrap();
            rig.set("WAIT_FOR", &go);
            let running = server.launch("-1");
            wait_until("it has read it", || rig.statuses("").len() == 1);
            tick();
            if is_in_place {
                fs::write(weights, "two").unwrap();
            } else {
                point(weights, &other);
            }
            fs::write(go, "").unwrap();
            running.wait_to_say("has changed since it was read");
            assert_eq!((token_at(server.port).unwrap(), listed(rig, "name").len()), ("a-0;".to_owned(), 0));
        });
    }
}

#[test]
fn a_link_that_leads_to_another_program_or_library_makes_a_snapshot_stale() {
    on_server(|server @ Server { rig, .. }| {
        let dir = rig.dir.path();
        let originals = [program("model"), format!("{}/libcuda.so.1", *SIMULATOR)];
        let links = ["model", "libcuda.so.1"].map(|name| dir.join(name));
        links.iter().zip(&originals).for_each(|(link, original)| point(link, original.as_ref()));
        rig.set("LD_LIBRARY_PATH", format!("{}:{}", dir.display(), *SIMULATOR));
        server.expect("-1", &["saved"]);
        for (link, original) in links.iter().zip(originals) {
            let copy = link.with_extension("new");
            crate::rig::finish(rig.command("cp").arg(original).arg(&copy)).success();
            point(link, &copy);
            server.expect("-1", &[&format!("and leads to {}", copy.display()), "saved"]);
        }
    });
}

#[test]
fn a_saver_that_is_killed_at_any_moment_leaves_the_server_and_the_earlier_snapshot_whole() {
    on_server(|server @ Server { rig, port, .. }| {
        server.expect("-1", &["saved"]);
        let mut delay = Duration::ZERO;
        loop {
            let running = server.launch("-2");
            let is_saver = |pid: &i32| {
                fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.ends_with(b"-saver\0"))
            };
            wait_until("it listens", || std::net::TcpStream::connect(("127.0.0.1", *port)).is_ok());
            std::thread::sleep(delay);
            let saver = rig.processes().into_iter().find(is_saver);
            saver.inspect(|pid| _ = kill_process(Pid::from_raw(*pid).unwrap(), Signal::KILL));
            wait_until("CRIU has let go", || rig.processes().len() == 1);
            rig.cuwake("restore a").success();
            assert_eq!(token_at(*port).unwrap(), "a-0;");
            rig.cuwake("snapshot verify").success();
            server.end();
            drop(running);
            if listed(rig, "kind").iter().filter(|kind| **kind == "snapshot").count() == 2 {
                break;
            }
            delay = delay * 4 / 3 + Duration::from_millis(30);
        }
        ["-1", "-2"].into_iter().for_each(|flag| server.expect(flag, &["started"]));
    });
}
