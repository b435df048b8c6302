//! Reloads, the routes under /cuwake/, and the log.

use super::*;

#[test]
fn a_reload_touches_only_what_has_changed_and_a_bad_file_changes_nothing() {
    on_site(4, "", |mut site| {
        site.model("same", "").model("tuned", "idle = 1h").model("changed", "env.A = 1").model("removed", "");
        let (serve, file) = (site.serve(), site.path("models.toml"));
        let pids = |site: &Site| ["same", "tuned"].map(|name| site.pid(name));
        let (before, removed) = (pids(&site), site.pid("removed") as i32);
        let reload = |site: &Site| site.rig.cuwake(&format!("serve {} --reload", file.display()));

        fs::write(&file, format!("{}prot = 1", site.text)).unwrap();
        serve.signal(Signal::HUP);
        serve.wait_to_say("unknown field `prot`");
        fs::write(&file, format!("store = '/tmp'\n{}", site.text)).unwrap();
        reload(&site).exits(1, &["only when serve starts", "Nothing has changed"]);

        let open = site.held("changed");
        site.text = site.text.replace("1h", "2h").replace("A = 1", "A = 2").replace("'removed'", "'added'");
        fs::write(&file, &site.text).unwrap();
        let changes = "reloaded: added added; removed removed; restarting changed; updated tuned\n";
        assert_eq!(reload(&site).success().stdout, changes);
        site.release();
        ["changed", "added", "same"].into_iter().for_each(|name| site.ask(name));
        assert_completes(open, "changed", 1);
        assert_rejected(site.post("removed", ""), 404, "there is no model");
        assert_eq!((pids(&site), site.count("changed started")), (before, 2));
        wait_until("it has ended", || !site.rig.processes().contains(&removed));
        assert_eq!(reload(&site).success().stdout, "reloaded: no model has changed\n");
    });
}

#[test]
fn check_reads_a_file_and_starts_nothing() {
    on_site(1, "", |mut site| {
        let file = site.model("a", "").path("models.toml");
        let check = |text: &str| {
            fs::write(&file, text).unwrap();
            site.rig.cuwake(&format!("serve --check {}", file.display()))
        };
        assert_eq!(check(&site.text).success().stdout, "it reads well, and has a\n");
        check(&format!("{}gpus = [3]", site.text)).exits(2, &["a names GPU 3, which this host lacks"]);
        site.rig.cuwake("serve --check /dev/zero").exits(2, &["larger than 1 MiB"]);
        assert_eq!((site.count("a started"), site.rig.files_left().len()), (0, 0));
    });
}

#[test]
fn routes_load_park_stop_and_pin_a_model_and_pass_any_path_to_it() {
    on_site(1, "min_stay = 0", |mut site| {
        let serve = site.model("team/a", "lazy = true").model("b", "").serve();
        assert_eq!(site.states(["team/a", "b"]), ["down", "awake"]);
        for (action, state) in [("load", "awake"), ("park", "parked"), ("stop", "down"), ("pin", "awake")] {
            assert_eq!(site.operate(&format!("{action}/team/a"))["state"], state);
        }
        site.impatiently(|| site.wait_for_refusal("b", "short"));
        assert_eq!(site.call("POST /cuwake/park/team%2Fa", "", "").0, 409);
        site.operate("unpin/team/a");
        site.ask("b");

        let passed =
            http::send(site.address, "POST /cuwake/upstream/team/a/any/path/?x=1", "", br#"{"model":"b"}"#);
        assert!(passed.and_then(Answer::on).unwrap().head.contains("x-path: post /any/path/?x=1 "));
        assert_eq!(site.states(["team/a", "b"]), ["awake", "parked"]);
        site.operate("stop/b");
        std::thread::sleep(std::time::Duration::from_millis(600));
        assert_eq!(site.states(["b"]), ["down"]);
        let is_logged = |line: &str| {
            line.contains("POST /any/path/ model=team/a status=200 wait=") && line.ends_with("reason=parked")
        };
        wait_until("the request is logged", || serve.stderr().lines().any(is_logged));
    });
}

#[test]
fn a_reload_adopts_a_model_that_an_earlier_serve_left() {
    on_site(2, "", |mut site| {
        let without = site.model("a", "").text.clone();
        let first = site.model("b", "").serve();
        let pid = site.pid("b");
        drop(first);
        let with = std::mem::replace(&mut site.text, without);
        let _serve = site.serve();
        fs::write(site.path("models.toml"), with).unwrap();
        site.operate("reload");
        site.ask("b");
        assert_eq!(site.pid("b"), pid);
    });
}

#[test]
fn a_request_that_a_stop_cuts_does_not_start_its_model_again() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        let open = site.held("a");
        site.impatiently(|| {
            site.call("POST /cuwake/stop/a", "", "");
            assert_rejected(Ok(open), 502, "was told to stop");
        });
        site.wait_for("a", "state", "down");
        assert_eq!(site.count("a started"), 1);
    });
}
