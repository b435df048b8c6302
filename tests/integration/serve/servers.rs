//! Servers with no GPU, with several, or that serve does not run.

use super::*;
use crate::rig::simulated_gpu;

#[test]
fn a_server_without_cuda_runs_beside_the_others_and_one_that_starts_it_late_gets_room_first() {
    on_site(1, "min_stay = 0", |mut site| {
        site.model("gpu", "").model("cpu", "env.CUDA = 'never'").model("late", "env.CUDA = 'late'");
        let _serve = site.model("declared", "env.CUDA = 'never'\ngpus = []").serve();
        ["gpu", "late", "cpu", "gpu", "late"].into_iter().for_each(|name| site.ask(name));
        ["cpu", "declared"].into_iter().for_each(|name| site.ask(name));
        assert_eq!(site.states(["gpu", "cpu", "late", "declared"]), ["parked", "awake", "awake", "awake"]);
        assert_eq!(site.count("late started"), 1);
    });
}

#[test]
fn a_server_that_runs_already_is_reached_by_its_url_and_left_alone() {
    on_site(1, "max_wait = 1s", |mut site| {
        let port = free_port();
        site.text += &format!("[[model]]\nname = 'far'\nurl = 'http://127.0.0.1:{port}/v1'\n");
        let serve = site.model("a", "").serve();
        assert_rejected(site.post("far", ""), 503, "/health does not answer");
        let mut far = Running::start(site.rig.command(program("model")).env("CUDA", "never").args([
            "far",
            &port.to_string(),
            "1",
        ]));
        wait_until("it is found", || site.health("far")["state"] == "awake");
        site.ask("far");
        assert_eq!(
            (site.states(["a"]), site.call("POST /cuwake/stop/far", "", "").0),
            (["awake".into()], 409)
        );
        serve.signal(Signal::TERM);
        serve.finish().success();
        assert!(!far.is_done());
    });
}

#[test]
fn a_command_whose_server_runs_elsewhere_is_refused_and_told_to_stop() {
    on_site(1, "", |mut site| {
        let (port, stopped) = (free_port(), site.path("stopped"));
        let client =
            format!("trap \"touch {}; exit\" TERM; echo client; sleep 600 & wait", stopped.display());
        let serve = site
            .custom_model("boxed", &format!("port = {port}\ncommand = ['sh', '-c', '{client}']"))
            .launch();
        wait_until("the client runs", || site.count("client") == 1);
        let _server =
            Running::start(site.rig.command(program("model")).args(["boxed", &port.to_string(), "1"]));
        wait_until("it is told to stop", || stopped.exists());
        serve.wait_to_say("its server is not below its command");
    });
}

#[test]
fn models_go_to_their_own_gpus_or_where_there_is_room_and_a_start_holds_up_no_other_gpu() {
    on_site(1, "", |mut site| {
        site.rig.set("CUWAKE_SIM_GPUS", "3");
        site.model("slow", &format!("gpus = 1\nenv.WAIT_FOR = {:?}", site.path("go")));
        let _serve = site.model("a", "gpu_count = 1").model("b", "gpu_count = 1").launch();
        ["a", "b"].into_iter().for_each(|name| site.ask(name));
        fs::write(site.path("go"), "").unwrap();
        site.ask("slow");
        let gpus = ["a", "slow", "b"].map(|name| site.rig.status(name)["gpus"][0].clone());
        assert_eq!(
            (gpus, site.states(["a", "b"])),
            ([0, 1, 2].map(|gpu| simulated_gpu(gpu).into()), ["awake"; 2].map(Value::from))
        );
    });
}

/// Leaves `a` parked on GPU 0, which `b` has taken, while GPU 1 is empty.
fn with_own_gpu_taken(test: impl FnOnce(&Site)) {
    on_site(1, "min_stay = 0", |mut site| {
        site.rig.set("CUWAKE_SIM_GPUS", "2");
        let _serve = site.model("a", "gpu_count = 1").model("b", "gpus = 0\nlazy = true").serve();
        site.ask("b");
        assert_eq!(site.states(["a", "b"]), ["parked", "awake"]);
        test(&site);
    });
}

#[test]
fn a_parked_model_wakes_on_another_gpu_rather_than_displace_one() {
    with_own_gpu_taken(|site| {
        let (pid, _open) = (site.pid("a"), site.stream("b"));
        for _ in 0..2 {
            site.ask("a");
            assert_eq!(site.states(["a", "b"]), ["awake"; 2]);
            assert_eq!((site.pid("a"), &site.rig.status("a")["gpus"][0]), (pid, &simulated_gpu(1).into()));
            site.operate("park/a");
        }
    });
}

#[test]
fn a_model_that_has_kept_its_context_frees_it_and_moves() {
    with_own_gpu_taken(|site| {
        site.operate("stop/b");
        site.ask("a");
        site.rig.cuwake("checkpoint a --keep-context").success();
        site.wait_for("a", "state", "parked");
        let mut other = site.rig.launch("other");
        other.tell("context 0").tell(&format!("random {}", 8 << 20));
        site.ask("a");
        assert_eq!(site.rig.status("a")["gpus"][0], simulated_gpu(1));
    });
}

#[test]
fn a_model_that_the_driver_will_not_move_wakes_where_it_was() {
    with_own_gpu_taken(|site| {
        let pid = site.pid("a");
        let _fault = site.rig.fault_in(pid, "restore", "once 1");
        site.ask("a");
        assert_eq!((site.pid("a"), &site.rig.status("a")["gpus"][0]), (pid, &simulated_gpu(0).into()));
    });
}

#[test]
fn a_model_starts_from_an_automatic_snapshot_until_its_command_changes() {
    on_site(1, "auto_snapshot = true\nmin_stay = 0", |mut site| {
        let Some(_) = crate::snapshots::with_criu(site.rig) else { return };
        let _serve = site.model("a", "").model("b", "auto_snapshot = false").launch();
        // It waits for the save, and spoils none.
        ["a", "b"].into_iter().for_each(|name| site.ask(name));
        site.operate("stop/a");
        site.ask("a");
        assert_eq!((site.count("a started"), crate::parking::listed(site.rig, "name").len()), (1, 1));
        fs::write(site.path("models.toml"), site.text.replacen(" 16'", " 14'", 1)).unwrap();
        site.operate("reload");
        site.ask("a");
        let log = fs::read_to_string(site.path("log")).unwrap();
        assert!(log.contains("14`") && site.count("a started") == 2, "{log}");
    });
}

#[test]
fn a_named_snapshot_serves_on_the_model_s_port_and_not_after_the_command_has_changed() {
    on_site(2, "", |mut site| {
        let Some(_) = crate::snapshots::with_criu(site.rig) else { return };
        let (old, new) = (format!("port = {}", free_port()), format!("port = {}", free_port()));
        let _serve = site.model("a", &format!("snapshot = 'saved'\n{old}")).serve();
        site.rig.cuwake("snapshot save a saved").success();
        for (from, to, starts) in [(&*old, &*new, 1), (" 16'", " 14'", 2)] {
            site.text = site.text.replace(from, to);
            fs::write(site.path("models.toml"), &site.text).unwrap();
            site.operate("reload");
            site.ask("a");
            assert_eq!(site.count("a started"), starts);
        }
        assert!(fs::read_to_string(site.path("log")).unwrap().contains("saved is stale: the command had"));
    });
}
