//! `cuwake metrics`, and the alert rules.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::http;
use crate::parking::store;
use crate::rig::{MIB, Rig, finish, on_each_driver, on_simulator, skip, wait_until};
use crate::subject::Subject;

pub const AWKWARD_NAME: &str = r#"a"} 1 \n é{x="\"#;

/// The shim takes no such name, but a process can write anything to its own page.
pub fn rename(subject: &Subject, name: &str) {
    let page = fs::File::options().write(true).open(subject.status_page()).unwrap();
    page.write_all_at(format!("{name}\0").as_bytes(), 576).unwrap();
}

pub struct Scrape(pub String);

impl Scrape {
    fn of(rig: &Rig) -> Self {
        Self(rig.cuwake("metrics").success().stdout)
    }

    /// The one series of that name whose labels hold each of `labels`.
    #[track_caller]
    pub fn find(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let is_it = |line: &&str| {
            line.starts_with(&format!("cuwake_{name}{{")) && labels.iter().all(|label| line.contains(label))
        };
        let lines: Vec<_> = self.0.lines().filter(is_it).collect();
        assert!(lines.len() < 2, "{lines:#?}");
        Some(lines.first()?.rsplit(' ').next()?.parse().unwrap())
    }

    /// Other tests' processes are on this host too.
    #[track_caller]
    fn value(&self, subject: &Subject, name: &str, label: &str) -> f64 {
        let pid = format!("pid=\"{}\"", subject.pid);
        self.find(name, &[&pid, label]).unwrap_or_else(|| panic!("no {name} with {label} in:\n{}", self.0))
    }

    pub fn check_with_promtool(&self, rig: &Rig) {
        let path = rig.dir.path().join("scrape");
        fs::write(&path, &self.0).unwrap();
        promtool(&format!("check metrics < {}", path.display()));
    }
}

fn promtool(arguments: &str) {
    match std::env::var("TEST_PROMTOOL") {
        Ok(path) => {
            _ = finish(Command::new("sh").args(["-c", &format!("\"$0\" {arguments}"), &path])).success()
        }
        Err(_) => skip("TEST_PROMTOOL, the path of Prometheus's promtool"),
    }
}

#[test]
fn the_series_follow_a_target_to_the_host_a_store_and_back() {
    on_each_driver(|rig| {
        let (_store, subject) = (store(rig), rig.direct_subject("model"));
        let places = |scrape: &Scrape| {
            ["gpu", "host", "store"]
                .map(|place| scrape.value(&subject, "memory_bytes", place) > (32 * MIB) as f64)
        };
        let running = Scrape::of(rig);
        assert_eq!(running.value(&subject, "state", "running"), 1.0);
        assert_eq!(running.value(&subject, "process_info", r#"path="direct""#), 1.0);
        assert_eq!(places(&running), [true, false, false]);

        let report = rig.cuwake("checkpoint model --json").json();
        let out = Scrape::of(rig);
        assert_eq!(["running", "checkpointed"].map(|state| out.value(&subject, "state", state)), [0.0, 1.0]);
        assert_eq!(places(&out), [false, true, false]);
        assert_eq!(
            Some(out.value(&subject, "last_image_bytes", "zero")),
            report["processes"][0]["zero_bytes"].as_f64()
        );
        assert_eq!(out.value(&subject, "phase_seconds_total", r#""copy_in""#), 0.0);

        let name = rig.cuwake("checkpoint model --to --json").json()["stored"]["name"].to_string();
        let parked = Scrape::of(rig);
        assert_eq!(places(&parked), [false, false, true]);
        let [data, stored, ratio] = ["gpu_bytes", "stored_bytes", "compression_ratio"]
            .map(|figure| parked.find(&format!("snapshot_{figure}"), &[&name]).unwrap());
        assert!(stored > (32 * MIB) as f64 && ratio == data / stored);
        parked.check_with_promtool(rig);

        rig.cuwake("restore model").success();
        let back = Scrape::of(rig);
        for phase in
            ["lock", "digest", "pool", "direct_copy_out", "copy_out", "restore_setup", "copy_in", "unlock"]
        {
            assert!(back.value(&subject, "phase_seconds_total", &format!("\"{phase}\"")) > 0.0, "{phase}");
        }
        assert!(back.value(&subject, "last_copy_bytes_per_second", "restore") > 1e6);
        assert!(back.value(&subject, "restore_page_faults_total", "") > 0.0);
        let counters = ["checkpoints", "restores", "slow_checkpoints", "driver_errors", "refusals"];
        assert_eq!(
            counters.map(|name| back.value(&subject, &format!("{name}_total"), "")),
            [1.0, 1.0, 0.0, 0.0, 0.0]
        );
        back.check_with_promtool(rig);
    });
}

#[test]
fn errors_refusals_and_slow_paths_are_counted_once() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_ENGINE", "off").subject("slow");
        let fault = rig.fault(&subject, "lock", "error 999");
        rig.cuwake("checkpoint slow").exits(1, &[]);
        rig.cuda_checkpoint(&format!("--action lock --pid {}", subject.pid)).exits(1, &[]);
        drop(fault);
        rig.cycle(&mut subject);
        subject.stop();
        rig.cuwake("checkpoint slow").exits(3, &["is stopped"]);

        let scrape = Scrape::of(rig);
        let counts = ["driver_errors", "refusals", "slow_checkpoints"]
            .map(|name| scrape.value(&subject, &format!("{name}_total"), ""));
        assert_eq!(counts, [2.0, 1.0, 1.0]);
        assert_eq!(scrape.value(&subject, "note", r#"reason="engine_off""#), 1.0);
        assert!(scrape.value(&subject, "phase_seconds_total", "driver_alone") > 0.0);
    });
}

#[test]
fn a_name_stays_text_and_a_target_of_any_runtime_directory_is_served() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        rename(&subject, AWKWARD_NAME);
        rig.set("CUWAKE_RUNTIME_DIR", rig.dir.path().join("elsewhere"));
        fs::write(rig.dir.path().join("file"), "").unwrap();
        let mut exporter =
            rig.start_cuwake(&format!("metrics --listen 0 --store {}/file", rig.dir.path().display()));
        let address = exporter.address();
        assert!(address.ip().is_loopback());
        let scrape = || Scrape(http::get(address, "/metrics").1);

        let escaped = r#"target="a\"} 1 \\n é{x=\"\\""#;
        assert_eq!(scrape().value(&subject, "checkpoints_total", escaped), 0.0);
        wait_until("the store counts as down", || scrape().find("store_up", &[]) == Some(0.0));
        scrape().check_with_promtool(rig);
        assert_eq!(http::get(address, "/").0, 404);
        rig.cuwake(&format!("metrics --listen {address}")).exits(1, &["cannot listen on", "in use"]);
        rig.cuwake("metrics --listen :80").exits(2, &["expected a port"]);

        let pid = format!("pid=\"{}\"", subject.pid);
        drop(subject);
        assert_eq!(scrape().find("checkpoints_total", &[&pid]), None);
    });
}

#[test]
fn the_alert_rules_fire_when_they_should() {
    promtool("check rules examples/alerts.yml");
    promtool("test rules tests/fixtures/alerts-test.yml");
}
