//! When models leave the GPU and the host's memory, and how they come back.

use super::*;
use crate::parking::listed;

#[test]
fn an_idle_model_is_parked_despite_probes_and_many_requests_share_one_wake() {
    on_site(1, "idle = 300ms", |mut site| {
        let _serve = site.model("a", "").serve();
        let probe =
            || ["/health", "/v1/models", "/metrics", "/version"].map(|path| http::get(site.address, path).0);
        wait_until("it is parked", || probe()[3] == 503 && site.health("a")["state"] == "parked");
        assert_eq!(probe(), [200, 200, 200, 503]);
        assert_eq!(site.rig.status("a")["gpu_bytes"], 0);

        let hold = site.rig.fault_in(site.pid("a"), "restore", "hold");
        let waiting: Vec<_> = (0..20).map(|_| site.post("a", "").unwrap()).collect();
        site.wait_for("a", "waiting", 20);
        assert_eq!(site.scrape().find("serve_queue_depth", &[]), Some(20.0));
        drop(hold);
        waiting.into_iter().for_each(|connection| assert_completes(connection, "a", 1));
        let scrape = site.scrape();
        assert_eq!(scrape.find("serve_wake_seconds_count", &[]), Some(1.0));
        assert_eq!(scrape.find("restores_total", &[&format!("pid=\"{}\"", site.pid("a"))]), Some(1.0));
        scrape.check_with_promtool(site.rig);
    });
}

#[test]
fn a_model_keeps_the_gpu_until_its_last_request_ends_and_takes_no_new_one() {
    on_site(1, "idle = 50ms\nmin_stay = 0", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        let mut stream = site.stream("a");
        let for_b = site.post("b", "").unwrap();
        site.wait_for("b", "waiting", 1);
        // Far past its idle time, and the time that serve needs to see that b wants the GPU.
        (0..200).for_each(|_| assert!(stream.chunk().unwrap().is_some()));
        let for_a = site.post("a", "").unwrap();
        site.wait_for("a", "waiting", 1);
        assert_eq!((site.health("a")["state"].clone(), site.count("b asked")), ("awake".into(), 0));

        drop(stream);
        assert_completes(for_a, "a", 1);
        assert_eq!(site.count("b answered"), 1);
        assert_completes(for_b, "b", 1);
    });
}

#[test]
fn the_least_recently_used_model_makes_room() {
    on_site(2, "min_stay = 0", |mut site| {
        let _serve = site.model("a", "").model("b", "").model("c", "").serve();
        let states = || ["a", "b", "c"].map(|name| site.health(name)["state"].clone());
        ["c", "a", "c", "b"].into_iter().for_each(|name| site.ask(name));
        assert_eq!(states(), ["parked", "awake", "awake"]);
        site.ask("a");
        assert_eq!(states(), ["awake", "awake", "parked"]);
    });
}

#[test]
fn models_keep_their_contexts_through_switches_until_they_are_idle() {
    on_site(1, "min_stay = 0\nidle = 1h", |mut site| {
        // Room for both contexts, and the memory of one model.
        site.rig.set("CUWAKE_SIM_MEMORY", "250MiB");
        let command = format!("command = '{}'", Site::command().replace("} 16", "} 128"));
        let _serve = site.custom_model("a", &command).custom_model("b", &command).serve();
        ["a", "b", "a"].into_iter().for_each(|name| site.ask(name));
        site.rig.record_events();
        ["b", "a", "b"].into_iter().for_each(|name| site.ask(name));
        assert!(
            !site.rig.events().iter().any(|event| event.contains("checkpoint") || event.contains("restore"))
        );
        assert_eq!(
            (site.health("a")["state"].clone(), site.rig.status("a")["keeps_context"].clone()),
            ("parked".into(), true.into())
        );
        fs::write(site.path("models.toml"), site.text.replace("1h", "100ms")).unwrap();
        site.operate("reload");
        wait_until("the GPU is free", || {
            ["a", "b"].iter().all(|name| site.rig.status(name)["gpu_bytes"] == 0)
        });
        site.ask("a");
    });
}

#[test]
fn serve_is_the_helper_of_its_models_gpus() {
    on_site(1, "idle = 50ms", |mut site| {
        site.rig.set("CUWAKE_SIM_MEMORY", "3GiB");
        let _serve = site.model("a", "").serve();
        site.wait_for("a", "state", "parked");
        site.rig.cuwake("helper").exits(1, &["has a helper already"]);
        site.ask("a");
    });
}

#[test]
fn a_switch_that_fails_leaves_both_models_in_service() {
    on_site(1, "min_stay = 0", |mut site| {
        site.rig.set("CUWAKE_SIM_MEMORY", "250MiB");
        let command = format!("command = '{}'", Site::command().replace("} 16", "} 128"));
        let _serve = site.custom_model("a", &command).custom_model("b", &command).serve();
        ["a", "b", "a"].into_iter().for_each(|name| site.ask(name));
        let pids = ["a", "b"].map(|name| site.pid(name));
        for (pid, call, next) in [(pids[0], "unmap", "b"), (pids[0], "create", "a")] {
            let fault = site.rig.fault_in(pid, call, "once 999");
            site.ask(next);
            assert!(fault.is_spent());
        }
        assert_eq!(["a", "b"].map(|name| site.pid(name)), pids);
    });
}

#[test]
fn a_model_that_cannot_drop_its_cache_is_parked_with_it() {
    on_site(1, "idle = 50ms", |mut site| {
        let serve = site.model("a", "drop_cache = true").serve();
        site.wait_for("a", "state", "parked");
        serve.wait_to_say("a: it keeps its cache");
        site.ask("a");
    });
}

#[test]
fn models_that_the_host_cannot_hold_are_swapped_through_the_store() {
    on_site(1, "min_stay = 0", |mut site| {
        let Some(mut cuwake) = crate::streaming::with_free_memory(site.rig, 60) else { return };
        cuwake.env("CUWAKE_SIM_MEMORY", "120MiB").env("CUWAKE_PAGES", "thp");
        site.text += &format!("store = {:?}\n", site.path("store"));
        let command = format!("command = '{}'", Site::command().replace("} 16", "} 80"));
        let _serve = site.custom_model("a", &command).custom_model("b", &command).launch_with(&mut cuwake);
        ["a", "b", "a", "b"].into_iter().for_each(|name| site.ask(name));
        assert_eq!((site.health("a")["state"].clone(), site.count("a started")), ("stored".into(), 1));
    });
}

#[test]
fn models_start_one_at_a_time_and_beside_each_other_if_their_size_is_known() {
    on_site(2, "", |mut site| {
        site.model("a", &format!("env.WAIT_FOR = {:?}", site.path("go"))).model("b", "gpu_memory = 40M");
        let _serve = site.launch();
        wait_until("a has started", || site.count("a started") == 1);
        let for_b = site.post("b", "").unwrap();
        site.wait_for("b", "waiting", 1);
        assert_eq!(site.health("b")["state"], "down");
        fs::write(site.path("go"), "").unwrap();
        assert_completes(for_b, "b", 1);
        assert_eq!(site.jobs("a", "parking", "done"), 0.0);
    });
}

#[test]
fn past_the_budget_images_go_to_the_store_and_none_is_left_there() {
    on_site(1, "min_stay = 0\nhost_memory = 60M", |mut site| {
        crate::parking::store(site.rig);
        let serve = site.model("a", "").model("b", "").model("c", "").serve();
        site.ask("c");
        site.ask("b");
        site.wait_for("a", "state", "stored");
        assert_eq!(site.health("c")["state"], "parked");
        site.ask("a");
        assert_eq!((site.health("c")["state"].clone(), site.count("a started")), ("stored".into(), 1));

        serve.signal(Signal::TERM);
        serve.finish().success();
        assert!(site.rig.processes().is_empty() && listed(site.rig, "name").is_empty());
    });
}

#[test]
fn a_relative_store_and_cache_outlast_the_working_directory_of_serve() {
    on_site(1, "min_stay = 0\nhost_memory = 1M\nstore = '../store'", |mut site| {
        let (job, cache) = (site.path("job"), site.path("cache"));
        fs::create_dir(&job).unwrap();
        site.model("a", "").model("b", "");
        let mut command = site.rig.command(&*CUWAKE);
        let _serve = site.launch_with(command.current_dir(&job).env("CUWAKE_STORE_CACHE", "../cache"));
        site.ask("a");
        site.ask("b");
        site.wait_for("a", "state", "stored");
        let variables = procfs::process::Process::new(site.pid("a") as i32).unwrap().environ().unwrap();
        assert_eq!(variables[std::ffi::OsStr::new("CUWAKE_STORE_CACHE")], cache);

        fs::remove_dir(job).unwrap();
        fs::remove_dir_all(&cache).unwrap();
        site.ask("a");
        assert!(site.count("a started") == 1 && cache.exists());
    });
}

#[test]
fn a_gpu_that_another_program_fills_gives_a_503_that_names_it_and_loses_nothing() {
    on_site(1, "idle = 50ms", |mut site| {
        let _serve = site.model("a", "").serve();
        site.wait_for("a", "state", "parked");
        let mut hog = site.rig.launch("hog");
        hog.tell("context 0");
        site.impatiently(|| site.wait_for_refusal("a", &format!("pid {} (subject) holds", hog.pid)));
        drop(hog);
        site.ask("a");
        assert_eq!(site.count("a started"), 1);
    });
}

#[test]
fn it_follows_what_other_commands_do_and_outlasts_a_failed_parking() {
    on_site(1, "idle = never\nmin_stay = 0", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        let mut stream = site.stream("b");
        site.rig.cuwake("checkpoint b").success();
        wait_until("the stream has woken it", || site.jobs("b", "waking", "done") == 1.0);
        assert!(stream.chunk().unwrap().is_some());
        drop(stream);

        let _fault = site.rig.fault_in(site.pid("b"), "checkpoint", "once 2");
        site.ask("a");
        assert_eq!(site.jobs("b", "parking", "failed"), 1.0);
        site.rig.cuwake("swap a b").success();
        site.wait_for("b", "state", "awake");
        site.wait_for("a", "state", "parked");
        site.ask("a");
        assert_eq!([site.count("a started"), site.count("b started")], [1, 1]);
    });
}
