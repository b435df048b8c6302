//! What a start does beside CRIU: the weights' way onto the GPU, copies, and the rules that it keeps.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::http::{self, Answer};
use crate::port::free_port;
use crate::rig::{
    CUWAKE, MIB, Rig, finish, number, on_each_driver, on_simulator, program, simulated_gpu, wait_until,
};
use crate::snapshots::{OffTheGpu, start, with_criu};
use crate::subject::Subject;

pub fn local(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// The toy model's first token, if it answers.
pub fn token_at(port: u16) -> Option<String> {
    let text = http::send(local(port), "POST /v1/completions", "", b"{}")
        .and_then(Answer::on)
        .and_then(Answer::text);
    Some(serde_json::from_str::<Value>(&text.ok()?).ok()?["choices"][0]["text"].as_str()?.to_owned())
}

/// For a command that has started a snapshot, and becomes its stand-in.
pub fn wait_until_it_takes_signals(pid: u32) {
    let status = || procfs::process::Process::new(pid as i32).unwrap().status().unwrap();
    wait_until("it takes signals", || status().sigcgt >> (libc::SIGUSR2 - 1) & 1 == 1);
}

/// The toy model `a`, and its port.
fn toy(rig: &Rig) -> (Subject, u16) {
    let port = free_port();
    let launch = format!("run --name a --engine direct --for-snapshot {} a {port} 16", program("model"));
    let model = Subject::start(rig.command(&*CUWAKE).args(launch.split(' ')));
    wait_until("it answers", || token_at(port).is_some());
    (model, port)
}

#[test]
fn the_weights_reach_the_gpu_without_passing_through_the_process() {
    on_each_driver(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let mut original = rig.direct_subject("model");
        original.tell(&format!("weights {}", 24 * MIB));
        rig.cuwake("snapshot save model model --end").success();
        let trace = rig.dir.path().join("trace.json");
        let mut started = start(rig, &format!("model --trace {}", trace.display()));
        let _off_the_gpu = OffTheGpu(rig, "model");
        started.assert_intact();
        let status = rig.status("model");
        assert!(number(&status["last_cycle"]["overlapped_bytes"]) >= 80 * MIB, "{status}");
        assert!(status["parked"].is_null());
        for span in [
            "read the weights onto the GPU",
            "CRIU makes the processes",
            "fill their memory",
            "unpack the weights",
        ] {
            assert!(fs::read_to_string(&trace).unwrap().contains(span), "{span}");
        }
        rig.cuwake("checkpoint model").success();
        rig.cuwake("restore model").success();
        started.assert_intact();
    });
}

#[test]
fn a_target_that_fills_its_gpu_starts_beside_the_buffer_of_its_weights() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let mut original = rig.set("CUWAKE_SIM_MEMORY", "400MiB").direct_subject("model");
        // As a cache that is barely used: it has data, and does not fit until the buffer is freed.
        original.tell(&format!("zeros {}", 280 * MIB)).tell("toggle-bit 99");
        rig.cuwake("snapshot save model model --end").success();
        let mut started = start(rig, "model");
        started.tell("toggle-bit 99").assert_intact();
        assert!(number(&rig.status("model")["last_cycle"]["overlapped_bytes"]) > 0);
        assert!(!started.stderr().contains("warning"), "{}", started.stderr());
        started.finish();
    });
}

#[test]
fn weights_that_cannot_be_taken_from_the_buffer_are_read_again() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let original = rig.direct_subject("model");
        rig.cuwake("snapshot save model model --end").success();
        // It has its old pid in its own namespace.
        let _fault = rig.fault(&original, "import", "error 2");
        let mut started = Subject::start(rig.command(&*CUWAKE).args(["snapshot", "start", "model"]));
        wait_until("it has started", || started.stderr().contains("started model"));
        assert!(started.stderr().contains("read a second time"), "{}", started.stderr());
        started.assert_intact();
        started.finish();
    });
}

#[test]
fn copies_run_on_the_ports_and_gpus_that_they_are_given_and_end_apart() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let sockets = rig.dir.path().join("sockets");
        fs::create_dir(&sockets).unwrap();
        let (original, port) = toy(rig.set("CUWAKE_SIM_GPUS", "3").set("SOCKET", sockets.join("its.sock")));
        rig.cuwake("snapshot save a a").success();
        rig.cuwake(&format!("snapshot start a --port 1={}", free_port()))
            .exits(2, &[&format!("ports {{{port}}}")]);
        let mut copies = [1, 2].map(|gpu| {
            let port = free_port();
            (start(rig.set("CUDA_VISIBLE_DEVICES", gpu.to_string()), &format!("a --port {port}")), port, gpu)
        });
        for (_, port, gpu) in &copies {
            assert_eq!(token_at(*port).unwrap(), "a-0;");
            assert_eq!(rig.status(format!("a-{port}"))["gpus"][0], simulated_gpu(*gpu));
        }
        let taken = format!("snapshot start a --name other --port {}", copies[0].1);
        rig.cuwake(&taken).exits(1, &["choose another --port"]);
        copies.iter().for_each(|(copy, ..)| wait_until_it_takes_signals(copy.pid));
        copies[0].0.signal(Signal::TERM);
        assert_eq!(copies[0].0.exit_code(), Some(128 + 15));
        let answers = [copies[0].1, copies[1].1, port].map(token_at);
        assert_eq!(answers, [None, Some("a-0;".to_owned()), Some("a-0;".to_owned())]);
        std::os::unix::net::UnixStream::connect(sockets.join("its.sock")).unwrap();
        // A copy has the variables of the saved launch, and not its name.
        drop(original);
        rig.cuwake("checkpoint a").exits(1, &["no target is named"]);
        rig.cuwake("run --name a true").success();
        copies[1].0.signal(Signal::TERM);
        copies[1].0.exit_code();
    });
}

#[test]
fn a_save_waits_for_requests_in_flight_or_refuses() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let (original, port) = toy(rig);
        let ask = |body: &str| http::send(local(port), "POST /v1/completions", "", body.as_bytes()).unwrap();
        for endless in [r#"{"pause_ms":100000}"#, r#"{"stream":true,"max_tokens":100000,"pause_ms":20}"#] {
            let _open = ask(endless);
            // Longer than a connection that is only kept alive must be silent.
            rig.cuwake("snapshot save a a --wait 2500ms")
                .exits(3, &["still answering 127.0.0.1", "--even-if-busy"]);
        }

        // This one comes when the GPU is locked already.
        let held = rig.fault(&original, "checkpoint", "hold");
        let saving = rig.start_cuwake("snapshot save a a --end");
        held.wait_until_reached();
        let late = ask(r#"{"stream":true,"max_tokens":3}"#);
        drop(held);
        assert!(Answer::on(late).and_then(Answer::text).unwrap().contains("a-2;"));
        saving.finish().exits(0, &["came during the save"]);
        let mut started = start(rig, "a");
        token_at(port).unwrap();
        assert_eq!([started.next_line(), started.next_line()], ["a asked", "a answered"]);
        wait_until_it_takes_signals(started.pid);
        started.signal(Signal::TERM);
        started.exit_code();
    });
}

#[test]
fn a_start_refuses_a_file_that_has_changed_under_the_program_but_not_a_log_that_has_grown() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let [state, log] = ["state", "log"].map(|name| rig.dir.path().join(name));
        [&state, &log].iter().for_each(|file| fs::write(file, "one").unwrap());
        let script = format!("exec 7<>{} 8>>{} {}", state.display(), log.display(), program("subject"));
        let original = Subject::start(rig.preloaded("sh").args(["-c", &script])).loaded();
        rig.cuwake(&format!("snapshot save {} model --end", original.pid)).success();
        for file in [&state, &log] {
            fs::write(file, "two").unwrap();
            rig.cuwake("snapshot start model").exits(3, &[&format!("{} has changed", file.display())]);
            fs::write(file, "one").unwrap();
        }
        fs::write(&log, "one more").unwrap();
        start(rig, "model").finish();
    });
}

#[test]
fn a_signal_that_ends_a_started_tree_finds_it_off_the_gpu_and_one_that_lives_on_gets_it_back() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let script =
            format!("trap : TERM USR1; {} <&0 & while kill -0 $! 2>&-; do wait $!; done", program("subject"));
        let original = Subject::start(rig.preloaded("bash").args(["-c", &script])).loaded();
        rig.cuwake(&format!("snapshot save {} model --end", original.pid)).success();
        let mut started = start(rig, "model");
        wait_until_it_takes_signals(started.pid);
        rig.record_events();
        started.signal(Signal::USR1);
        started.assert_intact();
        assert_eq!(rig.events(), [""; 0]);
        started.signal(Signal::TERM);
        wait_until("it has left", || rig.status("model")["state"] == "checkpointed");
        started.assert_intact();
        assert!(started.stderr().contains("gets the GPU back"), "{}", started.stderr());
        started.finish();
    });
}

#[test]
fn a_signal_reaches_the_server_below_a_script() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let script = format!("{}; :", program("subject"));
        let mut launch = rig.preloaded("env");
        let original = Subject::start(launch.args(["--default-signal", "bash", "-c", &script])).loaded();
        rig.cuwake(&format!("snapshot save {} model --end", original.pid)).success();
        for signal in [Signal::INT, Signal::TERM] {
            let mut started = start(rig, "model");
            wait_until_it_takes_signals(started.pid);
            rig.record_events();
            started.signal(signal);
            assert_eq!(started.exit_code(), Some(128 + signal.as_raw()));
            assert!(
                rig.events().iter().any(|event| event.ends_with(" checkpoint")) && rig.processes().is_empty()
            );
        }
    });
}

#[test]
fn a_start_that_is_interrupted_while_it_waits_for_room_leaves_nothing() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let _original = rig.set("CUWAKE_SIM_MEMORY", "1GiB").subject("model");
        rig.cuwake("snapshot save model model --end").success();
        let mut hog = rig.subject_without_shim();
        hog.tell("leave 0");
        let mut starting =
            Subject::start(rig.command(&*CUWAKE).args("snapshot start model --wait 10m".split(' ')));
        let has_images = |status: &Value| status["name"] == "model" && status["parked"].is_null();
        wait_until("it waits", || rig.statuses("").iter().any(has_images));
        std::thread::sleep(Duration::from_millis(200));
        starting.signal(Signal::TERM);
        starting.exit_code();
        wait_until("it has gone", || rig.processes() == [hog.pid as i32]);
    });
}

#[test]
fn a_start_refuses_a_changed_file_that_is_mapped_from_a_directory_in_dev_shm() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let weights = dir.path().join("weights");
        fs::write(&weights, "one").unwrap();
        let mut original = rig.subject("model");
        original.tell(&format!("map {}", weights.display()));
        rig.cuwake("snapshot save model model --end").success();
        fs::write(&weights, "two").unwrap();
        let trace = rig.dir.path().join("trace.json");
        rig.cuwake(&format!("snapshot start model --trace {} --or true", trace.display()))
            .exits(0, &["weights has changed", "the ordinary way"]);
        assert!(fs::read_to_string(trace).unwrap().contains("check the host"));
    });
}

#[test]
fn no_two_starts_draw_the_same_numbers() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let manual = fs::read_to_string("docs/snapshots.md").unwrap();
        let recipe = manual.split_once("```python\n").unwrap().1.split_once("```").unwrap().0;
        for (hook, distinct) in [("", [3, 3, 1, 1]), (recipe, [3, 3, 3, 1])] {
            let mut original =
                Subject::start(rig.preloaded("python3").args(["tests/programs/random_state.py", hook]));
            original.ask("");
            rig.cuwake(&format!("snapshot save {} model", original.pid)).success();
            let draw = |mut subject: Subject| (subject.ask(""), subject.finish()).0;
            let draws = [draw(original), draw(start(rig, "model")), draw(start(rig, "model"))];
            let kinds = |kind| BTreeSet::from_iter(draws.iter().map(|draw| draw.split(' ').nth(kind))).len();
            assert_eq!([0, 1, 2, 3].map(kinds), distinct, "{draws:?}");
        }
    });
}

#[test]
fn the_capabilities_of_the_kubernetes_example_are_enough_and_a_missing_one_is_named() {
    on_simulator(|rig| {
        let Some(_) = with_criu(rig) else { return };
        let example = fs::read_to_string("examples/kubernetes/deployment.yaml").unwrap();
        let listed = example.split_once("add: [").unwrap().1.split_once(']').unwrap().0.to_lowercase();
        let within = |dropped: &str, script: &str| {
            let kept = listed
                .split(',')
                .map(str::trim)
                .filter(|name| *name != dropped)
                .map(|name| format!(",+{name}"));
            let set = format!("--bounding-set=-all{}", String::from_iter(kept));
            finish(rig.command("setpriv").args([&set, "--inh-caps=-all", "sh", "-ec", script]))
        };
        let (cuwake, log, port) = (CUWAKE.display(), rig.dir.path().join("log"), free_port());
        let (log, model) = (log.display(), program("model"));
        let script = format!(
            "SOCKET={log}.d/sock; export SOCKET; mkdir {log}.d
            {cuwake} run --name a --engine direct --for-snapshot {model} a {port} 16 >>{log} 2>&1 &
            until curl -sf 127.0.0.1:{port}/health; do sleep 0.05; done
            {cuwake} snapshot save a a --end
            {cuwake} snapshot start a --port {0} >>{log} &
            until curl -sf -m 20 -d {{}} 127.0.0.1:{0}/v1/completions; do kill -0 $!; sleep 0.05; done
            while [ \"$(cut -d '' -f2 /proc/$!/cmdline)\" != snapshot-wait ]; do sleep 0.05; done; sleep 0.2
            kill $!; wait $! || true",
            free_port()
        );
        assert!(within("", &script).success().stdout.contains("a-0;"));
        within("net_admin", &format!("{cuwake} snapshot start a"))
            .exits(3, &["lacks the capabilities NET_ADMIN"]);
        let doctor = within("net_admin", &format!("{cuwake} doctor || true"));
        assert!(doctor.stdout.contains("lacks the capabilities NET_ADMIN"), "{}", doctor.stdout);
    });
}
