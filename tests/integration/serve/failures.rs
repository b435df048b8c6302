//! Models that die or fail, and a serve that does.

use std::net::TcpListener;

use super::*;

#[test]
fn a_request_outlives_its_model_until_the_answer_has_begun() {
    on_site(1, "", |mut site| {
        // The shell lives on, as vLLM's API server does for a while.
        let _serve = site
            .custom_model("a", &format!("command = ['sh', '-c', '{}; sleep 600']", Site::command()))
            .serve();
        let model = number(&site.rig.status("a")["pid"]) as u32;
        let (shell, mut begun) = (site.pid("a"), site.stream("a"));
        let silent = site.post("a", r#","stream":true,"pause_ms":3000"#).unwrap();
        wait_until("the model has both", || site.count("a asked") == 2);
        kill(model);

        assert!(
            std::iter::repeat_with(|| begun.chunk())
                .find(|chunk| !matches!(chunk, Ok(Some(_))))
                .unwrap()
                .is_err()
        );
        assert_completes(silent, "a", 1);
        assert!(!site.rig.processes().contains(&(shell as i32)));

        assert_rejected(site.post("a", r#","prompt":"crash""#), 502, "a gave no answer in 2 tries");
        site.ask("a");
        assert_eq!(site.count("a started"), 4);
    });
}

#[test]
fn a_request_that_a_model_got_is_sent_again_only_if_the_model_dies() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        for (prompt, asked) in [("hang up", 1), ("head only", 2)] {
            assert_rejected(site.post("a", &format!(r#","prompt":"{prompt}""#)), 502, "not sent again");
            assert_eq!([site.count("a asked"), site.count("a started")], [asked, 1]);
        }
        assert_rejected(site.post("a", r#","prompt":"fade""#), 502, "a gave no answer in 2 tries");
        assert_eq!(site.count("a asked"), 4);
        site.ask("a");
    });
}

#[test]
fn a_failed_wake_is_tried_again_and_then_the_model_is_started_afresh() {
    on_site(1, "idle = 50ms", |mut site| {
        let _serve = site.model("a", "").serve();
        for (fault, starts) in [("once 999", 1), ("error 999", 2), ("lose 2", 3), ("die", 4)] {
            site.wait_for("a", "state", "parked");
            let _fault = site.rig.fault_in(site.pid("a"), "restore", fault);
            site.ask("a");
            assert_eq!(site.count("a started"), starts, "{fault}");
        }
        assert_eq!(site.rig.statuses("").len(), 1);
    });
}

#[test]
fn a_model_that_cannot_start_says_why_and_holds_no_other_up() {
    on_site(2, "min_stay = 0\nmax_wait = 1s", |mut site| {
        let stranger = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
        let mut taken = site.rig.launch("taken");
        taken.tell("init");
        let never = site.path("never");
        site.custom_model("missing", "command = 'no-such-server'")
            .model("squatted", &format!("port = {}", stranger.local_addr().unwrap().port()))
            .model("slow", &format!("start_timeout = 100ms\nenv.WAIT_FOR = {never:?}"))
            .custom_model(
                "bare",
                &format!("start_timeout = 500ms\ncommand = 'env -u LD_PRELOAD {}'", Site::command()),
            )
            .model("taken", "")
            .model("good", "");
        let serve = site.serve();
        site.wait_for_refusal("missing", "its process has exited");
        site.wait_for_refusal("squatted", "something else listens on port");
        site.wait_for_refusal("slow", "it was not ready within 100ms");
        site.wait_for_refusal("bare", "must pass LD_PRELOAD on");
        wait_until("the back-off has grown", || site.jobs("missing", "starting", "failed") >= 5.0);
        assert_rejected(site.post("missing", ""), 503, "missing ");
        site.ask_until_served("good");

        serve.signal(Signal::INT);
        serve.finish().exits(0, &["missing: it exited with code 127"]);
        // It had the name, but serve did not start it.
        assert_eq!(site.rig.processes(), [taken.pid as i32]);
    });
}

#[test]
fn the_next_serve_adopts_its_models_after_a_cleaner_has_emptied_the_runtime_directory() {
    on_site(1, "", |mut site| {
        let serve = site.model("a", "").serve();
        let (pid, lock_file) = (site.pid("a"), site.rig.runtime_dir().join("serve-a"));
        let text = fs::read(&lock_file).unwrap();
        fs::remove_file(&lock_file).unwrap();
        wait_until("it is made again", || fs::read(&lock_file).is_ok_and(|found| found == text));
        drop(serve);
        let _serve = site.serve();
        assert_eq!(site.pid("a"), pid);
    });
}

#[test]
fn the_next_serve_adopts_the_models_in_any_state() {
    on_site(1, "min_stay = 0", |mut site| {
        site.model("a", &format!("env.WAIT_FOR = {:?}", site.path("go"))).model("b", "");
        let serve = site.launch();
        wait_until("a is starting", || site.count("a started") == 1);
        drop(serve);
        fs::write(site.path("go"), "").unwrap();
        let mut serve = site.serve();
        let pids = ["a", "b"].map(|name| site.pid(name));

        for (model, phase) in
            [(1, "lock"), (1, "checkpoint-copy"), (0, "restore"), (0, "restore-copy"), (0, "unlock")]
        {
            site.ask("b");
            let hold = site.rig.fault_in(pids[model], phase, "hold");
            let _cut = site.post("a", "");
            hold.wait_until_reached();
            drop(serve);
            serve = site.launch();
            drop(hold);
            site.ask("a");
        }
        site.rig.cuwake(&format!("checkpoint b --to {}", site.path("store").display())).success();
        drop(serve);
        let _serve = site.serve();
        assert_eq!(["a", "b"].map(|name| site.health(name)["state"].clone()), ["awake", "stored"]);
        site.ask("b");
        assert_eq!((["a", "b"].map(|name| site.pid(name)), site.count("a started")), (pids, 1));
    });
}

#[test]
fn a_stop_lets_open_requests_end_and_may_keep_the_models() {
    on_site(1, "keep_models = true", |mut site| {
        let serve = site.model("a", "").serve();
        let (pid, open) = (site.pid("a"), site.held("a"));
        serve.signal(Signal::TERM);
        serve.wait_to_say("stopping");
        site.release();
        assert_completes(open, "a", 1);
        serve.finish().success();
        let _serve = site.serve();
        assert_eq!(site.pid("a"), pid);
    });
}

#[test]
fn a_record_that_names_a_stranger_s_session_is_passed_over() {
    on_site(1, "", |mut site| {
        let mut stranger = crate::subject::Subject::start(site.rig.command("setsid").arg(program("subject")));
        assert_eq!(stranger.ask("pid"), stranger.pid.to_string());
        fs::create_dir_all(site.rig.runtime_dir()).unwrap();
        fs::write(site.rig.runtime_dir().join("serve-a"), format!("1 {}\n", stranger.pid)).unwrap();
        let serve = site.model("a", "").serve();
        site.ask("a");
        serve.signal(Signal::TERM);
        serve.finish().success();
        stranger.finish();
    });
}

#[test]
fn a_model_starts_from_its_snapshot_again_and_again_or_else_the_ordinary_way() {
    on_site(1, "idle = 200ms\nmin_stay = 0", |mut site| {
        let Some(_) = crate::snapshots::with_criu(site.rig) else { return };
        let serve = site.model("a", "snapshot = 'saved'").serve();
        site.wait_for("a", "state", "parked");
        site.rig.cuwake("snapshot save a saved").success();
        site.ask("a");
        for _ in 0..2 {
            kill(number(&site.rig.status("a")["pid"]) as u32);
            site.ask("a");
            site.wait_for("a", "state", "parked");
            site.ask("a");
        }
        drop(serve);
        let serve = site.serve();
        site.ask("a");
        assert_eq!(site.count("a started"), 1);
        serve.signal(Signal::TERM);
        serve.finish().success();
        assert!(site.rig.processes().is_empty());
        site.rig.cuwake("snapshot verify saved").success();
    });
}

#[test]
fn ranks_from_a_snapshot_leave_the_gpu_together_before_they_are_ended() {
    on_site(8, "", |mut site| {
        let Some(_) = crate::snapshots::with_criu(site.rig) else { return };
        // Side by side, below a shell that has no CUDA.
        let ranks =
            format!("(echo go; sleep 600) | {} 2 1 vmm 4 2 & {}; :", program("ranks"), Site::command());
        let _serve =
            site.custom_model("a", &format!("snapshot = 'saved'\ncommand = ['sh', '-c', '{ranks}']")).serve();
        wait_until("the ranks are at work", || site.count("0") == 1);
        site.rig.cuwake("snapshot save a saved").success();
        site.operate("stop/a");
        site.ask("a");
        site.rig.record_events();
        site.operate("stop/a");
        let checkpoints = site.rig.events().iter().filter(|event| event.ends_with(" checkpoint")).count();
        assert_eq!((checkpoints, site.count("a started")), (3, 1));
    });
}

#[test]
fn a_model_starts_from_its_snapshot_after_an_upgrade_has_replaced_the_command() {
    on_site(1, "", |mut site| {
        let Some(_) = crate::snapshots::with_criu(site.rig) else { return };
        site.model("a", "snapshot = 'saved'");
        let installed = site.path("cuwake");
        crate::rig::finish(site.rig.command("cp").arg(&*CUWAKE).arg(&installed)).success();
        let _serve = site.launch_with(&mut site.rig.command(&installed));
        site.ask("a");
        site.rig.cuwake("snapshot save a saved").success();

        fs::remove_file(&installed).unwrap();
        fs::write(&installed, "another release").unwrap();
        kill(site.pid("a"));
        site.ask("a");
        assert_eq!(site.count("a started"), 1);
        assert_eq!(site.jobs("a", "starting", "done"), 2.0);
    });
}

#[test]
fn a_model_that_is_stopped_for_less_than_health_timeout_is_not_lost() {
    on_site(1, "idle = 50ms\nhealth_timeout = 1h", |mut site| {
        let serve = site.model("a", "").serve();
        site.wait_for("a", "state", "parked");
        let pid = Pid::from_raw(site.pid("a") as i32).unwrap();
        rustix::process::kill_process(pid, Signal::STOP).unwrap();
        site.impatiently(|| site.wait_for_refusal("a", "is stopped; continue it"));
        drop(serve);
        let _serve = site.launch();
        site.impatiently(|| site.wait_for_refusal("a", "is stopped; continue it"));
        rustix::process::kill_process(pid, Signal::CONT).unwrap();
        site.ask("a");
        assert_eq!(site.count("a started"), 1);
    });
}

#[test]
fn a_flood_of_connections_costs_no_model() {
    on_site(1, "idle = 500ms", |mut site| {
        site.model("a", "");
        let _serve = site.launch_with(site.rig.command("prlimit").arg("--nofile=128").arg(&*CUWAKE));
        site.ask("a");
        let flood: Vec<_> = (0..200).map(|_| std::net::TcpStream::connect(site.address).unwrap()).collect();
        wait_until("it is parked meanwhile", || site.rig.status("a")["state"] == "checkpointed");
        drop(flood);
        site.ask("a");
        assert_eq!(site.count("a started"), 1);
    });
}

#[test]
fn a_default_port_moves_on_past_one_that_is_in_use() {
    on_site(1, "", |mut site| {
        let _taken = TcpListener::bind(("127.0.0.1", site.address.port() + 1)).unwrap();
        site.text += &format!("[[model]]\nname = 'a'\ncommand = '{}'", Site::command());
        let _serve = site.serve();
        site.ask("a");
    });
}
