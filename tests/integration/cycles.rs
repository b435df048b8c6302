//! Checkpoint and restore with the pool and the copy workers: the bytes, and the memory that they take.

use std::io::Read;

use rustix::process::Signal;

use crate::rig::{CUWAKE, MIB, Rig, counter_example, number, on_each_driver, on_simulator, wait_until};
use crate::subject::Subject;

#[test]
fn every_byte_survives_as_the_image_grows_shrinks_and_trades_data_for_zeros() {
    on_each_driver(|rig| {
        let mut subject = rig.subject("model");
        subject.tell("pin");
        for change in ["check", "flip", &format!("random {}", 33 * MIB + 8), "flip", "free"] {
            subject.tell(change);
            let parked = rig.cycle(&mut subject);
            assert_eq!((&parked["path"], &parked["gpu_bytes"]), (&"staged".into(), &0.into()));
            assert_eq!(parked["notes"], serde_json::json!([]));
        }
        assert_eq!(subject.stderr(), "");
    });
}

fn cycles_with(rig: &Rig, variables: &[(&str, &str)]) -> serde_json::Value {
    variables.iter().for_each(|(name, value)| _ = rig.set(name, value));
    let mut subject = rig.subject("model");
    rig.cycle(&mut subject);
    rig.cycle(subject.tell("flip"));
    rig.cycle(subject.tell(&format!("random {}", 9 * MIB)))
}

#[test]
fn the_shim_spares_the_driver_its_search_for_low_addresses() {
    on_simulator(|rig| {
        cycles_with(rig.set("CUWAKE_SIM_QUIRKS", "low-buffers"), &[]);
        let _unhooked = rig.set("CUWAKE_ENGINE", "off").subject("unhooked");
        rig.cuwake("checkpoint unhooked").exits(1, &["OPERATING_SYSTEM"]);
    });
}

#[test]
fn every_byte_survives_whatever_the_settings_and_the_driver_s_habits() {
    let settings: [&[(&str, &str)]; 6] = [
        &[("CUWAKE_POOL", "32MiB")],
        &[("CUWAKE_POOL", "200MiB"), ("CUWAKE_PAGES", "thp"), ("CUWAKE_THREADS", "5")],
        &[("CUWAKE_PAGES", "small"), ("CUWAKE_THREADS", "1")],
        &[("CUWAKE_PAGES", "hugetlb"), ("CUWAKE_COPY", "portable")],
        &[("CUWAKE_AFTER_RESTORE", "release"), ("CUWAKE_POOL", "16MiB")],
        &[("CUWAKE_CACHE", "keep"), ("CUWAKE_THREADS", "64")],
    ];
    for (index, variables) in settings.into_iter().enumerate() {
        for quirks in
            ["", "fixed-mmap", if index % 2 == 0 { "inline-copies" } else { "fixed-mmap,inline-copies" }]
        {
            on_simulator(|rig| {
                let parked = cycles_with(rig.set("CUWAKE_SIM_QUIRKS", quirks), variables);
                assert_eq!(parked["path"], "staged");
                assert_eq!(parked["notes"].to_string().contains("through memcpy"), quirks.contains("inline"));
            });
        }
    }
}

#[test]
fn with_the_engine_off_the_driver_copies_alone_and_status_says_so() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_ENGINE", "off").subject("model");
        let parked = rig.cycle(&mut subject);
        assert_eq!(parked["path"], "driver");
        assert!(parked["notes"][0].as_str().unwrap().contains("CUWAKE_ENGINE is off"));
        assert!(subject.threads().iter().all(|(name, _)| name != "cuwake-copy"));
    });
}

#[test]
fn zeros_take_no_memory_and_the_pool_follows_the_image() {
    on_each_driver(|rig| {
        let mut subject = rig.subject("model");
        let mut pool_after = |change: &str| number(&rig.cycle(subject.tell(change))["pool"]["bytes"]);
        let base = pool_after("check");
        assert!(pool_after(&format!("zeros {}", 256 * MIB)) < base + 16 * MIB);
        assert!(pool_after(&format!("random {}", 128 * MIB)) > base + 112 * MIB);
        assert!(pool_after("free") < base + 16 * MIB);
    });
}

#[test]
fn release_frees_the_pool_after_a_restore() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_AFTER_RESTORE", "release").subject("model");
        rig.cycle(&mut subject);
        let before = subject.tell(&format!("random {}", 128 * MIB)).resident_bytes();
        assert!(number(&rig.cycle(&mut subject)["pool"]["bytes"]) > 128 * MIB);
        wait_until("the pool is freed", || subject.resident_bytes() < before + 32 * MIB);
        assert_eq!(rig.status("model")["pool"]["bytes"], 0);
    });
}

#[test]
fn the_pool_is_preallocated_only_in_a_process_with_a_context() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_POOL", "96MiB").launch("model");
        subject.tell("init");
        let pool = || rig.status("model")["pool"].clone();
        assert_eq!((number(&pool()["bytes"]), number(&pool()["pending_bytes"])), (0, 0));
        subject.tell("context 0");
        wait_until("the pool is ready", || pool()["pending_bytes"] == 0);
        assert_eq!(pool()["bytes"], 96 * MIB);
    });
}

#[test]
fn a_checkpoint_from_outside_goes_through_the_pool_and_either_side_can_finish_it() {
    on_each_driver(|rig| {
        let mut subject = rig.subject("model");
        assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
        let parked = rig.status("model");
        assert_eq!(parked["state"], "checkpointed");
        assert!(
            number(&parked["last_cycle"]["zero_bytes"]) > 20 * MIB
                && number(&parked["image_bytes"]) > 44 * MIB
        );
        rig.cuwake("restore model").success();
        subject.assert_intact();

        rig.cuwake("checkpoint model").success();
        assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
        subject.assert_intact();
    });
}

#[test]
fn a_tree_s_targets_are_exactly_its_cuda_processes() {
    on_each_driver(|rig| {
        let mut launcher = rig.launch("model");
        let (mut engine, mut front, mut plain) =
            (launcher.spawn(rig).loaded(), launcher.spawn(rig), launcher.spawn(rig));
        front.tell("init");
        plain.ask("pid");
        engine.ask("fork zombie");
        engine.ask("fork stays");
        let bystander = rig.subject("other");

        for target in ["model".to_owned(), launcher.pid.to_string()] {
            let report = rig.cuwake(&format!("checkpoint {target} --json")).json();
            let mut pids: Vec<_> = report["processes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|process| number(&process["pid"]))
                .collect();
            pids.retain(|pid| ![engine.pid, front.pid].contains(&(*pid as u32)));
            assert_eq!((report["processes"].as_array().unwrap().len(), pids), (2, vec![]));
            assert_eq!(
                [&engine, &front, &bystander].map(|subject| rig.state(subject)),
                ["checkpointed", "checkpointed", "running"]
            );
            rig.cuwake(&format!("restore {target}")).success();
            engine.assert_intact();
        }
    });
}

#[test]
fn status_reads_a_frozen_process_and_one_in_the_middle_of_a_copy() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let fault = rig.fault(&subject, "checkpoint-copy", "hold");
        let checkpoint = rig.start_cuwake("checkpoint model");
        fault.wait_until_reached();
        assert_eq!(rig.status("model")["state"], "checkpointing");
        drop(fault);
        checkpoint.finish().success();

        subject.stop();
        let frozen = rig.status("model");
        assert!(frozen["state"] == "checkpointed" && number(&frozen["image_bytes"]) > 60 * MIB, "{frozen}");
        rig.cuwake("restore model").exits(3, &["is stopped", "kill -CONT"]);
        subject.signal(Signal::CONT);
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn the_shim_s_threads_sleep_while_the_program_runs() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_THREADS", "3").subject("model");
        rig.cycle(&mut subject);
        subject.settle();
        // A thread that spins or polls never stays asleep with the same count of context switches. The control thread
        // looks for its socket each second.
        let activity = |subject: &Subject| {
            let ours = subject
                .threads()
                .into_iter()
                .filter(|(name, _)| name.starts_with("cuwake") && name != "cuwake-control");
            let status = ours
                .map(|(_, task)| std::fs::read_to_string(task.join("status")).unwrap())
                .collect::<String>();
            status
                .lines()
                .filter(|line| line.starts_with("State") || line.contains("ctxt"))
                .collect::<Vec<_>>()
                .join("\n")
        };
        let mut asleep = String::new();
        wait_until("all three sleep", || {
            std::mem::replace(&mut asleep, activity(&subject)) == asleep
                && asleep.matches("sleeping").count() == 3
        });
        let control_switches = |subject: &Subject| {
            let (_, task) = subject.threads().into_iter().find(|(name, _)| name == "cuwake-control").unwrap();
            let status = <procfs::process::Status as procfs::FromRead>::from_file(task.join("status"));
            status.unwrap().voluntary_ctxt_switches.unwrap()
        };
        let (began, before) = (std::time::Instant::now(), control_switches(&subject));
        subject.tell("count 2");
        std::thread::sleep(std::time::Duration::from_millis(300));
        subject.tell("stop");
        assert_eq!(activity(&subject), asleep);
        assert!(control_switches(&subject) - before <= 2 * (began.elapsed().as_secs() + 1));
    });
}

/// Connects to the counter example at once, and returns a function that waits for its reply.
pub fn count_at(address: &str) -> impl FnOnce() -> String + use<> {
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(crate::rig::PATIENCE)).unwrap();
    move || {
        let mut reply = String::new();
        stream.read_to_string(&mut reply).map(|_| reply).unwrap()
    }
}

#[test]
fn the_counter_example_keeps_its_count_through_a_cycle() {
    on_each_driver(|rig| {
        let counter = counter_example();
        let server =
            Subject::start(rig.command(&*CUWAKE).args(["run", "--name", "counter", "--", &counter, "0"]));
        let address = server.next_line().replace("listening on ", "");
        assert_eq!(count_at(&address)(), "101\n");
        rig.cuwake("checkpoint counter").success();
        let waiting = count_at(&address);
        rig.cuwake("restore counter").success();
        assert_eq!(waiting(), "102\n");
    });
}
