//! One model's trouble stays its own.

use std::io::Write;
use std::process::Stdio;

use super::*;

#[test]
fn a_model_that_hangs_or_is_stopped_gives_up_its_gpu() {
    on_site(1, "min_stay = 0\nhealth_timeout = 1s\nmax_wait = 24s", |mut site| {
        let serve = site.model("a", "").model("b", "").serve();
        let _open = site.post("a", r#","prompt":"freeze""#);
        site.wait_for("a", "in_flight", 1);
        site.ask("b");
        serve.wait_to_say("a: it has been unhealthy");
    });
    on_site(1, "min_stay = 0\nhealth_timeout = 100ms", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        rustix::process::kill_process(Pid::from_raw(site.pid("b") as i32).unwrap(), Signal::STOP).unwrap();
        site.ask("a");
        site.ask("b");
    });
}

#[test]
fn an_unhealthy_model_is_started_again() {
    on_site(1, "health_timeout = 100ms", |mut site| {
        let _serve = site.model("a", "").serve();
        assert_completes(site.post("a", r#","prompt":"sicken""#).unwrap(), "a", 1);
        wait_until("it has started again", || site.count("a started") == 2);
        site.ask("a");
    });
}

#[test]
fn a_model_that_freezes_in_the_driver_is_killed_once_another_waits() {
    on_site(1, "min_stay = 0\nhealth_timeout = 500ms", |mut site| {
        let serve = site.model("a", "").model("b", "").serve();
        let _frozen = site.rig.fault_in(site.pid("b"), "checkpoint", "hold");
        site.ask("a");
        serve.wait_to_say("b: it has been frozen in the driver");
        site.ask("b");
    });
}

#[test]
fn a_start_that_no_request_waits_for_gives_way_and_displaces_no_one_again() {
    on_site(1, "min_stay = 0\nmax_wait = 3s", |mut site| {
        let waits = format!("env.WAIT_FOR = {:?}", site.path("never"));
        site.model("a", "").model("never", &waits);
        let _serve = site.launch();
        site.wait_for("never", "state", "starting");
        site.ask_until_served("a");
        assert!(site.health("never")["error"].as_str().unwrap().contains("gave way"));
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(
            (site.states(["a", "never"]), site.count("never started")),
            (["awake", "down"].map(Value::from), 1)
        );
    });
}

#[test]
fn a_request_that_crashes_its_model_goes_again_alone() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        let others = [(); 3].map(|()| site.post("a", r#","pause_ms":300"#).unwrap());
        wait_until("it has them", || site.count("a asked") == 3);
        assert_rejected(site.post("a", r#","prompt":"crash""#), 502, "no answer in 2 tries");
        others.into_iter().for_each(|connection| assert_completes(connection, "a", 1));
    });
}

#[test]
fn a_log_that_no_one_reads_blocks_nothing() {
    on_site(1, "min_stay = 0", |mut site| {
        site.model("a", "").model("b", "");
        fs::write(site.path("models.toml"), &site.text).unwrap();
        let (_unread, mut log) = io::pipe().unwrap();
        log.write_all(&[b'\n'; 1 << 16]).unwrap();
        let mut command = site.rig.command(&*CUWAKE);
        let mut serve = command
            .arg("serve")
            .arg(site.path("models.toml"))
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap();
        wait_until("it listens", || std::net::TcpStream::connect(site.address).is_ok());
        ["a", "b", "a"].into_iter().for_each(|name| site.ask(name));
        rustix::process::kill_process(Pid::from_child(&serve), Signal::TERM).unwrap();
        wait_until("it exits", || serve.try_wait().unwrap().is_some());
        assert!(serve.wait().unwrap().success());
    });
}

#[test]
fn a_silent_model_with_a_request_open_is_spared_while_the_other_has_time() {
    on_site(1, "min_stay = 0\nhealth_timeout = 1s", |mut site| {
        let _serve = site.model("b", "").model("a", "").serve();
        let _open = site.post("a", r#","prompt":"freeze""#);
        site.wait_for("a", "in_flight", 1);
        let _waiting = site.post("b", "");
        std::thread::sleep(std::time::Duration::from_secs(13));
        assert_eq!(site.states(["a", "b"]), ["awake", "parked"]);
    });
}

#[test]
fn requests_that_go_again_one_by_one_may_outlast_max_wait() {
    on_site(1, "max_wait = 3s", |mut site| {
        let _serve = site.model("a", "").serve();
        let open = [(); 6].map(|()| site.post("a", r#","pause_ms":1000"#).unwrap());
        wait_until("it has them all", || site.count("a asked") == 6);
        kill(site.pid("a"));
        open.into_iter().for_each(|connection| assert_completes(connection, "a", 1));
    });
}

#[test]
fn an_answer_without_a_length_is_whole_only_if_its_server_lives() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        let text = |fields| site.post("a", fields).and_then(Answer::on).and_then(Answer::text).ok();
        assert_eq!(text(r#","prompt":"unframed""#).as_deref(), Some("some"));
        assert_eq!(text(r#","prompt":["unframed","then die"]"#), None);
    });
}

#[test]
fn a_stopped_model_is_started_again_for_its_own_requests() {
    on_site(1, "min_stay = 0\nhealth_timeout = 1s", |mut site| {
        let serve = site.model("parked", "").model("awake", "").serve();
        for name in ["awake", "parked"] {
            rustix::process::kill_process(Pid::from_raw(site.pid(name) as i32).unwrap(), Signal::STOP)
                .unwrap();
            site.ask(name);
            serve.wait_to_say(&format!("{name}: a signal has kept it stopped"));
        }
    });
}

#[test]
fn a_model_that_is_stopped_in_the_middle_of_its_parking_does_not_starve_its_gpu() {
    on_site(1, "min_stay = 0\nhealth_timeout = 1s\nmax_wait = 20s", |mut site| {
        let serve = site.model("a", "").model("b", "").serve();
        let (pid, held) = (site.pid("b"), site.rig.fault_in(site.pid("b"), "lock", "hold"));
        let waiting = site.post("a", "").unwrap();
        site.wait_for("b", "state", "parking");
        rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::STOP).unwrap();
        drop(held);
        assert_completes(waiting, "a", 1);
        serve.wait_to_say("b: a signal has kept it stopped");
        site.ask("b");
    });
}

#[test]
fn an_answer_that_never_ends_is_paused_for_another_model_and_goes_on_whole() {
    on_site(1, "min_stay = 0\nmax_wait = 4s", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        site.ask_until_served("a");
        let open = site.held("a");
        site.ask_until_served("b");
        site.release();
        assert_completes(open, "a", 1);
        assert_eq!([site.count("a started"), site.count("a asked")], [1, 2]);
    });
}

#[test]
fn clients_that_give_up_and_ask_again_still_get_the_gpu_and_a_paused_answer_gets_it_back() {
    on_site(1, "min_stay = 0\nmax_wait = 4s", |mut site| {
        let _serve = site.model("a", "").model("b", "priority = 1").serve();
        site.ask_until_served("a");
        let open = site.held("a");
        wait_until("b is awake", || {
            let _impatient = site.post("b", "");
            std::thread::sleep(std::time::Duration::from_millis(200));
            site.health("b")["state"] == "awake"
        });
        // It has the higher priority, and never lets go.
        let endless = site.post("b", r#","max_tokens":100000,"pause_ms":20"#);
        site.release();
        assert_completes(open, "a", 1);
        drop(endless);
    });
}

#[test]
fn a_model_that_cannot_be_parked_stays_while_the_others_fit_beside_it() {
    on_site(2, "idle = 50ms", |mut site| {
        let _serve = site.model("a", "").model("b", "engine = 'staged'\nidle = 1h").serve();
        let (pid, _fault) = (site.pid("b"), site.rig.fault_in(site.pid("b"), "checkpoint", "error 999"));
        (0..3).for_each(|_| assert_ne!(site.call("POST /cuwake/park/b", "", "").0, 200));
        site.wait_for("a", "state", "parked");
        ["a", "b"].into_iter().for_each(|name| site.ask(name));
        assert_eq!(site.pid("b"), pid);
    });
}

#[test]
fn an_engine_that_passes_its_health_check_and_makes_no_token_is_started_again() {
    on_site(2, "health_timeout = 100ms", |mut site| {
        let serve = site.model("slow", "").model("hung", "gpu_memory = 40M").serve();
        let slow = site.post("slow", r#","max_tokens":100000,"pause_ms":20"#);
        let hung = site.held("hung");
        serve.wait_to_say("hung: its engine has made no token for 4s");
        wait_until("it has the request again", || site.count("hung asked") == 2);
        site.release();
        assert_completes(hung, "hung", 1);
        assert_eq!([site.count("hung started"), site.count("slow started")], [2, 1]);
        drop(slow);
    });
}

#[test]
fn a_model_whose_parking_keeps_failing_is_ended_for_the_one_that_waits() {
    // The one stays awake, and the other keeps its context.
    for engine in ["staged", "direct"] {
        on_site(1, "min_stay = 0", |mut site| {
            let serve = site.model("a", "").model("b", &format!("engine = '{engine}'")).serve();
            let _fault = site.rig.fault_in(site.pid("b"), "checkpoint", "error 999");
            site.ask("a");
            serve.wait_to_say("b: it cannot be parked");
            site.ask("b");
        });
    }
}

#[test]
fn clients_of_a_model_that_never_starts_do_not_keep_another_from_the_gpu() {
    on_site(1, "min_stay = 0", |mut site| {
        let keys = format!("lazy = true\nstart_timeout = 3s\nenv.WAIT_FOR = {:?}", site.path("never"));
        let _serve = site.model("a", "").model("never", &keys).serve();
        let _waiting = site.post("never", "");
        wait_until("its start has failed", || site.jobs("never", "starting", "failed") == 1.0);
        (0..3).for_each(|_| site.ask("a"));
        assert_eq!(site.jobs("a", "parking", "done"), 1.0);
    });
}

#[test]
fn a_503_names_the_model_that_was_in_the_way() {
    on_site(1, "", |mut site| {
        let keys = format!("lazy = true\nenv.WAIT_FOR = {:?}", site.path("never"));
        let _serve = site.model("a", "min_stay = 0").model("never", &keys).serve();
        let _waiting = site.post("never", "");
        site.wait_for("never", "state", "starting");
        site.impatiently(|| site.wait_for_refusal("a", "behind never, which is starting"));
    });
}
