//! `--trace`, and `bench --tune`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::metrics::{AWKWARD_NAME, rename};
use crate::rig::{Finished, Rig, finish, number, on_each_driver, on_simulator};

struct Trace(Vec<Value>);

fn traced(rig: &Rig, command: &str) -> (Finished, Trace) {
    let path = rig.dir.path().join("trace.json");
    let finished = rig.cuwake(&format!("{command} --trace {}", path.display()));
    let file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let trace = Trace(file["traceEvents"].as_array().unwrap().clone());
    trace.assert_nested();
    trace.assert_whole_in_perfetto(&path);
    (finished, trace)
}

fn trace_of(rig: &Rig, command: &str) -> Trace {
    let (finished, trace) = traced(rig, command);
    finished.success();
    trace
}

fn interval(span: &Value) -> (u64, u64) {
    (number(&span["ts"]), number(&span["ts"]) + number(&span["dur"]))
}

impl Trace {
    fn events(&self, kind: &str) -> impl Iterator<Item = &Value> + Clone {
        self.0.iter().filter(move |event| event["ph"] == kind)
    }

    /// A process's spans in order, with a run of equal titles as one.
    fn titles(&self, pid: u32) -> String {
        let spans = self.events("X").filter(|span| span["pid"] == pid);
        let mut titles: Vec<_> = spans.map(|span| span["name"].as_str().unwrap()).collect();
        titles.dedup();
        titles.join(", ")
    }

    fn counters(&self) -> BTreeSet<&str> {
        self.events("C").map(|event| event["name"].as_str().unwrap()).collect()
    }

    fn process_names(&self) -> Vec<&str> {
        let names = self.events("M").filter(|event| event["name"] == "process_name");
        let mut names: Vec<_> = names.map(|event| event["args"]["name"].as_str().unwrap()).collect();
        names.dedup();
        names
    }

    /// Only if a trace processor is given. Neither Debian nor conda-forge has one for CI to install.
    fn assert_whole_in_perfetto(&self, path: &Path) {
        let Some(processor) = env::var_os("TEST_TRACE_PROCESSOR") else { return };
        let rows = |query: &str| -> Vec<String> {
            let table = finish(Command::new(&processor).args(["-Q", query]).arg(path)).success().stdout;
            table.lines().skip_while(|line| line.is_empty()).skip(1).map(String::from).collect()
        };
        assert_eq!(rows("select name from stats where value > 0 and severity != 'info'"), [""; 0]);
        // A span that does not nest is moved off its thread's own track.
        let spans = "select count(*) from slice join thread_track t on track_id = t.id \
                     where t.type = 'thread_execution'";
        assert_eq!(rows(spans), [self.events("X").count().to_string()]);
        assert_eq!(rows("select count(*) from counter"), [self.events("C").count().to_string()]);
        let hex = |name: &str| name.bytes().map(|byte| format!("{byte:02X}")).collect::<String>();
        let names = rows("select hex(name) from process");
        for name in self.process_names() {
            assert!(names.contains(&format!("\"{}\"", hex(name))), "{name}");
        }
    }

    /// To Perfetto, a span that only partly overlaps another on its track is an error.
    fn assert_nested(&self) {
        for a in self.events("X") {
            for b in self.events("X").filter(|b| b["tid"] == a["tid"]) {
                let ((a_start, a_end), (b_start, b_end)) = (interval(a), interval(b));
                assert!(!(a_start < b_start && b_start < a_end && a_end < b_end), "{a} and {b}");
            }
        }
    }
}

#[test]
fn a_staged_cycle_shows_each_phase_and_counter() {
    on_each_driver(|rig| {
        let mut subject = rig.subject("model");
        let out = trace_of(rig, "checkpoint model");
        assert_eq!(
            out.titles(subject.pid),
            "lock, driver lock, checkpoint, driver setup, pool, driver setup, copy out, driver teardown"
        );
        assert_eq!(
            Vec::from_iter(out.counters()),
            ["CPU", "GPU 0 memory", "copy rate", "host memory", "page faults"]
        );
        let values = |title: &str, unit: &str| {
            let events = out.events("C").filter(|event| event["name"] == title);
            events.map(|event| event["args"][unit].as_f64().unwrap()).collect::<Vec<_>>()
        };
        for (title, unit) in [("copy rate", "GB/s"), ("CPU", "cores"), ("page faults", "per second")] {
            assert!(values(title, unit).iter().any(|value| *value > 0.0), "{title}");
        }
        let left = *values("GPU 0 memory", "GiB").last().unwrap();
        assert!(left < 0.02, "{left} GiB are in use; is another program on the GPU?");

        assert_eq!(
            trace_of(rig, "restore model").titles(subject.pid),
            "restore, driver setup, copy in, driver teardown, pool, driver teardown, unlock, driver unlock"
        );
        subject.assert_intact();
    });
}

#[test]
fn a_swap_has_a_track_for_each_process_with_or_without_the_shim() {
    on_simulator(|rig| {
        let (direct, bare) = (rig.direct_subject("model"), rig.subject_without_shim());
        rig.cuwake(&format!("checkpoint {}", bare.pid)).success();
        rename(&direct, AWKWARD_NAME);
        let there = trace_of(rig, &format!("swap {} {} --free-all", direct.pid, bare.pid));
        assert_eq!(there.titles(bare.pid), "restore, unlock");
        let titles = there.titles(direct.pid);
        assert!(
            titles.starts_with(
                "lock, shut the gate, driver lock, driver unlock, digest, measure for packing, pool"
            ),
            "{titles}"
        );
        assert!(titles.contains("pool, direct copy out, unmap, driver lock, driver setup"), "{titles}");
        assert_eq!(there.process_names()[1], format!("{AWKWARD_NAME}: pid {} (subject)", direct.pid));

        let back = trace_of(rig, &format!("swap {} {}", bare.pid, direct.pid));
        assert!(back.titles(direct.pid).contains("direct copy in, map, unpack and verify"));
    });
}

#[test]
fn a_failure_is_traced_and_a_bad_path_changes_nothing() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        rig.cuwake("checkpoint model --trace /no/such/dir/trace.json").exits(2, &["--trace: cannot write"]);
        assert_eq!(rig.state(&subject), "running");

        let fault = rig.fault(&subject, "checkpoint", "error 2");
        let (finished, trace) = traced(rig, "checkpoint model");
        finished.exits(1, &["checkpoint failed"]);
        let failed: Vec<_> = trace.events("X").filter(|span| span["args"]["error"].is_string()).collect();
        assert_eq!((failed.len(), &failed[0]["name"]), (1, &"checkpoint".into()));
        assert!(trace.titles(subject.pid).ends_with("unlock, driver unlock"));
        drop(fault);

        rig.cuwake("checkpoint model --trace /dev/full").exits(0, &["the trace in /dev/full is incomplete"]);
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn bench_names_each_track_after_its_method() {
    on_simulator(|rig| {
        let trace = trace_of(rig, "bench --size 16MiB --cycles 1 --only driver,direct");
        let names: Vec<_> =
            trace.process_names().iter().map(|name| name.split(':').next().unwrap()).collect();
        assert_eq!(names, ["cuwake", "driver alone", "direct"]);
    });
}

#[test]
fn tuning_prints_only_variables_that_the_shim_takes() {
    on_simulator(|rig| {
        let tuned =
            rig.cuwake("bench --tune --size 8MiB --cycles 1").exits(0, &["SIMULATED", "CUWAKE_THREADS=auto"]);
        let variables: Vec<_> = tuned.stdout.lines().map(|line| line.split_once('=').unwrap()).collect();
        assert_eq!(
            Vec::from_iter(variables.iter().map(|(name, _)| *name)),
            ["CUWAKE_THREADS", "CUWAKE_CACHE", "CUWAKE_COPY"]
        );
        variables.iter().for_each(|(name, value)| _ = rig.set(name, value));
        assert_eq!(rig.cuwake("run -- true").success().stderr, "");
        rig.cuwake("bench --tune --only driver").exits(2, &["one engine"]);
    });
}
