//! The command line: arguments, output and exit codes.

use std::fs;
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use crate::rig::{CUWAKE, MIB, SHIM, finish, number, on_each_driver, on_simulator};
use crate::subject::Subject;

#[test]
fn run_becomes_the_program_and_keeps_other_preloads() {
    on_simulator(|rig| {
        let script = "echo $$ $LD_PRELOAD $CUWAKE_NAME $CUWAKE_POOL \"$@\"";
        let mut command = rig.command(&*CUWAKE);
        command.args(["run", "--name", "a", "--pool", "1G", "sh", "-c", script, "sh", "--name", "b"]);
        let shell = Subject::start(
            command.env("LD_PRELOAD", format!("libm.so.6 {}", *SHIM)).env("CUWAKE_POOL", "2G"),
        );
        assert_eq!(shell.next_line(), format!("{} {}:libm.so.6 a 1G --name b", shell.pid, *SHIM));
        assert_eq!(finish(rig.command(&*CUWAKE).args(["run", "--", "sh", "-c", "exit 9"])).code, Some(9));
    });
}

#[test]
fn run_refuses_bad_settings_before_it_starts_anything() {
    on_simulator(|rig| {
        rig.cuwake("run --pool 16 -- true").exits(2, &["CUWAKE_POOL=\"16\": add a unit, as in 16GiB"]);
        rig.cuwake("run --engine turbo -- true").exits(2, &["expected one of staged, direct, off"]);
        rig.cuwake("run --name 42 -- true").exits(2, &["taken for a pid"]);
        rig.cuwake("run -- no-such-program").exits(127, &["cannot run no-such-program"]);
        rig.cuwake("run").exits(2, &["<COMMAND>"]);
        rig.set("CUWAKE_POLL", "1G").cuwake("run true").exits(0, &["CUWAKE_POLL is not a setting"]);
        rig.set("CUWAKE_PAGES", "big").cuwake("run true").exits(2, &["CUWAKE_PAGES"]);
    });
}

#[test]
fn a_name_belongs_to_one_launch_at_a_time() {
    on_simulator(|rig| {
        let mut first = rig.launch("model");
        first.ask("pid");
        rig.cuwake("run --name model true").exits(3, &[&format!("taken by pid {}", first.pid)]);
        rig.cuwake("checkpoint model").exits(1, &["no process of model has started CUDA"]);
        first.tell("init");
        rig.cuwake("checkpoint modle")
            .exits(1, &["no target is named \"modle\"", "the names there are model"]);
        first.finish();
        rig.cuwake(&format!("run --name model {} run true", CUWAKE.display())).success();
        rig.cuwake("restore --wait model").exits(2, &["put it before --wait"]);
        rig.cuwake("restore 99999999999").exits(1, &["there is no process"]);
    });
}

#[test]
fn lib_writes_the_shim_once_and_mends_it() {
    on_simulator(|rig| {
        let path = rig.set("XDG_DATA_HOME", rig.dir.path()).cuwake("lib").success().stdout;
        let path = path.trim();
        assert!(path.starts_with(rig.dir.path().to_str().unwrap()));
        let written = fs::metadata(path).unwrap().modified().unwrap();
        rig.cuwake("lib").success();
        assert_eq!(fs::metadata(path).unwrap().modified().unwrap(), written);
        fs::write(path, "cut short").unwrap();
        rig.cuwake("lib").success();
        assert!(fs::read(path).unwrap() == fs::read(&*SHIM).unwrap());
    });
}

#[test]
fn checkpoint_and_restore_close_with_one_line_and_may_be_repeated() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        for (command, done, state) in
            [("checkpoint", "checkpointed", "checkpointed"), ("restore", "restored", "running")]
        {
            let first = rig.cuwake(&format!("{command} model")).success();
            assert!(
                first.stdout.starts_with(&format!("{done} model: 60 MiB in "))
                    && first.stdout.ends_with(" GB/s\n"),
                "{first:?}"
            );
            assert_eq!(first.stderr, "");
            assert_eq!(
                rig.cuwake(&format!("{command} model")).success().stdout,
                format!("model is already {state}\n")
            );
            assert_eq!(rig.cuwake(&format!("{command} model --json")).json()["changed"], false);
            let table = rig.cuwake("status").success().stdout;
            let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
            assert_eq!(row[..4], ["model", &subject.pid.to_string(), "subject", state]);
        }
        subject.assert_intact();
    });
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        let (mut screen, mut terminal) = (-1, -1);
        let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: openpty writes two new descriptors, which we then own.
        let (mut screen, terminal) = unsafe {
            assert_eq!(
                libc::openpty(&mut screen, &mut terminal, std::ptr::null_mut(), std::ptr::null(), &size),
                0
            );
            [screen, terminal].iter().for_each(|end| _ = libc::fcntl(*end, libc::F_SETFD, libc::FD_CLOEXEC));
            (fs::File::from_raw_fd(screen), OwnedFd::from_raw_fd(terminal))
        };
        let fault = rig.fault(&subject, "checkpoint-copy", "hold");
        let mut command = rig.command(&*CUWAKE);
        command.args(["checkpoint", "model"]).env("TERM", "xterm").stdout(std::process::Stdio::null());
        let mut checkpoint = command.stderr(terminal).spawn().unwrap();
        let mut shown = String::new();
        while !shown.contains("4.12 MiB/60.01 MiB") {
            let mut bytes = [0; 256];
            let length = screen.read(&mut bytes).unwrap();
            shown += &String::from_utf8_lossy(&bytes[..length]);
            assert!(shown.len() < 50_000, "{shown}");
        }
        drop(fault);
        assert!(checkpoint.wait().unwrap().success() && shown.contains("checkpointing ["));
    });
}

#[test]
fn bench_times_every_method_and_says_whether_it_was_simulated() {
    on_each_driver(|rig| {
        let report = rig.cuwake("bench --size 24MiB --zeros 64MiB --cycles 1 --json").json();
        assert_eq!(report["simulated"], rig.simulated);
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(
            rows.iter().map(|row| &row["method"]).collect::<Vec<_>>(),
            [
                "driver",
                "pool",
                "threads",
                "preallocated",
                "direct",
                "direct-preallocated",
                "overlap",
                "keep-context"
            ]
        );
        assert_eq!((&rows[0]["warm"]["speedup"], &rows[1]["threads"]), (&1.0.into(), &1.into()));
        assert!(number(&rows[2]["warm"]["pool_bytes"]) + 64 * MIB < number(&report["image_bytes"]));
        assert!(rig.files_left().is_empty());
    });
}

#[test]
fn bench_shows_what_the_direct_engine_skips_in_a_server() {
    on_each_driver(|rig| {
        let bench = |workload| {
            let flags = format!("--workload {workload} --size 24MiB --cache 32MiB --only direct --cycles 1");
            rig.cuwake(&format!("bench {flags} --json")).json()["rows"][0].clone()
        };
        let bytes = |row: &serde_json::Value, cycle: &str, field: &str| number(&row[cycle][field]);
        let [changing, unused, filled] = ["changing", "server", "server-filled"].map(bench);
        assert_eq!(bytes(&unused, "first", "unchanged_bytes"), 0);
        assert!(bytes(&bench("server --bf16"), "warm", "saved_by_packing_bytes") > 24 * MIB * 28 / 100);
        assert_eq!(
            [&changing, &unused, &filled].map(|row| bytes(row, "warm", "unchanged_bytes") / MIB),
            [0, 24, 54]
        );
        assert!(bytes(&unused, "warm", "zero_bytes") >= bytes(&filled, "warm", "zero_bytes") + 26 * MIB);
    });
}

#[test]
fn bench_falls_back_to_the_simulated_driver_and_says_so() {
    on_simulator(|rig| {
        let flag = if std::path::Path::new("/dev/nvidiactl").exists() { "--simulate" } else { "" };
        let table = rig
            .set("LD_LIBRARY_PATH", "")
            .cuwake(&format!("bench --size 8MiB --cycles 1 --only driver,threads {flag}"))
            .success()
            .stdout;
        assert!(table.starts_with("SIMULATED: these are not GPU figures"), "{table}");
        assert!(table.contains("link limit") && table.contains("held the GPU open"));
        rig.cuwake("bench --size 8TiB --simulate").exits(3, &["of host memory", "lower --size"]);
        rig.set("CUWAKE_SIM_MEMORY", "32MiB")
            .cuwake("bench --size 64MiB --simulate")
            .exits(1, &["cannot put 64 MiB on the GPU"]);
    });
}

#[test]
fn completions_and_manual_pages_offer_the_public_commands() {
    on_simulator(|rig| {
        let script = rig.dir.path().join("cuwake.bash");
        std::fs::write(&script, rig.cuwake("completions bash").success().stdout).unwrap();
        let complete = |line: &str| {
            let (last, word) = (line.split(' ').count() - 1, line.rsplit(' ').next().unwrap());
            let call = format!(
                "COMP_WORDS=({line}) COMP_CWORD={last}; _cuwake cuwake {word}; echo ${{COMPREPLY[*]}}"
            );
            let call = format!("source {}; {call}", script.display());
            crate::rig::finish(rig.command("bash").args(["-c", &call])).success().stdout
        };
        assert_eq!([complete("cuwake sn"), complete("cuwake restore --wa")], ["snapshot\n", "--wait\n"]);

        assert!(rig.cuwake("man").success().stdout.contains("Exit codes"));
        let pages = rig.dir.path().join("man/man1");
        rig.cuwake(&format!("man {}", pages.display())).success();
        assert!(std::fs::read_to_string(pages.join("cuwake-snapshot-start.1")).unwrap().contains("detach"));
        assert!(!pages.join("cuwake-bench-worker.1").exists());
        rig.cuwake("man /proc/nowhere").exits(1, &["cannot write to /proc/nowhere"]);
    });
}

/// A started program shares these streams, and could otherwise write into the middle of a line.
#[test]
fn each_message_is_one_write() {
    on_simulator(|rig| {
        let writes = |arguments: &[&str]| {
            // Datagrams keep writes apart.
            let (ours, theirs) = UnixDatagram::pair().unwrap();
            let stream = || OwnedFd::from(theirs.try_clone().unwrap());
            rig.command(&*CUWAKE).args(arguments).stdout(stream()).stderr(stream()).status().unwrap();
            ours.set_nonblocking(true).unwrap();
            let mut buffer = vec![0; 1 << 16];
            std::iter::from_fn(|| {
                let length = ours.recv(&mut buffer).ok()?;
                Some(String::from_utf8(buffer[..length].to_vec()).unwrap())
            })
            .collect::<Vec<_>>()
        };
        for (arguments, phrase) in [
            (&["run", "--", "no-such-program"][..], "cuwake: cannot run"),
            (&["status", "--json"], "processes"),
        ] {
            let writes = writes(arguments);
            assert!(
                matches!(&writes[..], [only] if only.contains(phrase) && only.ends_with('\n')),
                "{writes:?}"
            );
        }
    });
}
