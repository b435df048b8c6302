//! The shim inside other people's programs.

use std::fs;

use crate::rig::{
    MIB, Rig, SHIM, build, finish, number, on_each_driver, on_simulator, program, skip, wait_until,
};
use crate::subject::{Subject, descriptors_of};

#[test]
fn without_cuda_there_is_no_output_thread_or_descriptor() {
    let python = "import ctypes, os; ctypes.CDLL('libcuda.so.1').cuInit; print(len(os.listdir('/proc/self/task')), os.listdir('/proc/self/fd'))";
    let commands: [&[&str]; 3] =
        [&["true"], &["sh", "-c", "ls /proc/$$/task | wc -l; ls /proc/self/fd"], &["python3", "-c", python]];
    on_simulator(|rig| {
        rig.set("CUWAKE_LOG", "debug").set("CUWAKE_POOL", "nonsense");
        for command in commands {
            if rig.command(command[0]).args(&command[1..]).output().is_err() {
                return skip(command[0]);
            }
            let alone = finish(rig.command(command[0]).args(&command[1..])).success();
            let preloaded = finish(rig.preloaded(command[0]).args(&command[1..])).success();
            assert_eq!((preloaded.stdout, preloaded.stderr), (alone.stdout, String::new()));
        }
        assert!(!rig.runtime_dir().exists());
    });
}

#[test]
fn cuda_is_seen_to_start_by_every_route_and_in_a_child_forked_before_it() {
    let plugin =
        build("tests/programs/plugin.c", "libstarter.so", &["-shared", "-fPIC", "-DSTART_IN_CONSTRUCTOR"]);
    on_each_driver(|rig| {
        rig.set("PLUGIN", &plugin);
        for route in ["dlsym", "proc-address", "fork", "constructor"] {
            let subject = Subject::start(rig.preloaded(program("routes")).arg(route));
            let pid = subject.next_line();
            let report = rig.cuwake(&format!("checkpoint {} --json", subject.pid)).json();
            assert_eq!(report["processes"][0]["pid"].to_string(), pid);
            assert!(number(&report["bytes"]) > 0, "{route}: {report}");
            assert_eq!(rig.status(&pid)["gpus"].as_array().unwrap().len(), 1);
            rig.cuwake(&format!("restore {pid}")).success();
            subject.finish();
        }
    });
}

#[test]
fn a_process_without_the_shim_is_found_when_it_has_opened_nvml_first() {
    on_simulator(|rig| {
        let subject = Subject::start(&mut rig.command(program("nvml_first")));
        assert_eq!(subject.next_line(), "0");
        rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
        assert_eq!(rig.state(&subject), "checkpointed");
        rig.cuwake(&format!("restore {}", subject.pid)).success();
        subject.finish();
    });
}

/// As vLLM's API server does, and then its engine.
#[test]
fn a_process_that_only_uses_nvml_is_a_quiet_target_and_its_forked_child_gets_the_whole_shim() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_LOG", "debug").launch("model");
        subject.tell("nvml");
        for command in ["checkpoint model", "restore model"] {
            let done = rig.cuwake(command).success();
            assert!(done.stdout.contains("0 B in") && done.stderr.is_empty(), "{done:?}");
        }
        assert!(
            subject.stderr().is_empty() && subject.threads().iter().all(|(name, _)| name != "cuwake-copy")
        );

        let child: u32 = subject.ask("become-child").parse().unwrap();
        let mut subject = subject.loaded();
        let report = rig.cuwake("checkpoint model --json").json();
        let sizes: Vec<_> =
            [subject.pid, child].map(|pid| number(&rig.status_of(pid)["image_bytes"]) > 0).into();
        assert_eq!((sizes, &report["unchecked"]), (vec![false, true], &serde_json::json!([])));
        rig.cuwake("restore model").success();
        subject.assert_intact();
        subject.finish();
        assert!(rig.files_left().is_empty());
    });
}

#[test]
fn another_allocator_may_be_preloaded_before_or_after_us() {
    for allocator in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        on_simulator(|rig| {
            if !finish(rig.command("true").env("LD_PRELOAD", allocator)).stderr.is_empty() {
                return skip(allocator);
            }
            for preloads in [format!("{allocator}:{}", *SHIM), format!("{}:{allocator}", *SHIM)] {
                let mut subject =
                    Subject::start(rig.command(program("subject")).env("LD_PRELOAD", preloads)).loaded();
                assert_eq!(rig.cycle(&mut subject)["path"], "staged");
            }
        });
    }
}

#[test]
fn every_look_up_answers_as_it_would_without_us() {
    let link = |digit: &str| {
        build(
            "tests/programs/chain.c",
            &format!("libchain{digit}.so"),
            &["-shared", "-fPIC", &format!("-DLINK={digit}")],
        )
    };
    let [first, second, last] = ["1", "2", "3"].map(link);
    let lookups = build("tests/programs/lookups.c", "lookups", &[&last]);
    let plugin = build("tests/programs/plugin.c", "libplugin.so", &["-shared", "-fPIC"]);
    on_each_driver(|rig| {
        rig.set("PLUGIN", &plugin);
        let run = |preloads: &[&str]| {
            finish(rig.command(&lookups).env("LD_PRELOAD", preloads.join(":"))).success().stdout
        };
        let alone = run(&[&first, &second]);
        for expected in [
            "chain: 321",
            "links it: 1",
            "default cuInit: missing",
            "default cuInit: cuInit",
            "0 cuMemFreeAsync_ptsz",
            "0 1 null",
        ] {
            assert!(alone.contains(expected), "{expected} in {alone}");
        }
        for preloads in [[&SHIM, &first, &second], [&first, &SHIM, &second], [&first, &second, &SHIM]] {
            let preloaded = run(&preloads.map(|path| path.as_str()));
            preloaded.lines().zip(alone.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
            assert_eq!(preloaded.len(), alone.len());
        }
    });
}

#[test]
fn other_mappings_come_and_go_untouched_during_cycles() {
    for quirks in ["", "fixed-mmap"] {
        on_simulator(|rig| {
            let mut subject =
                rig.set("CUWAKE_SIM_QUIRKS", quirks).set("CUWAKE_POOL", "24MiB").subject("model");
            subject.tell("churn").tell("pin");
            for cycle in 1..=12 {
                let change =
                    if cycle % 2 == 0 { "free".to_owned() } else { format!("random {}", cycle * MIB) };
                // Pinned memory is mapped with the staging buffer's flags, and must not count as a checkpoint.
                assert_eq!(rig.cycle(subject.tell("flip").tell(&change))["last_cycle"]["number"], cycle);
            }
            subject.tell("stop");
        });
    }
}

#[test]
fn workers_forked_after_cuda_starts_get_nothing_of_ours() {
    on_each_driver(|rig| {
        let mut subject = rig.subject("model");
        let pool = rig.cycle(&mut subject)["pool"]["bytes"].clone();
        subject.ask("fork exits");
        let worker: u32 = subject.ask("fork stays").parse().unwrap();
        let socket = rig.files_left()[0].display().to_string();
        let sockets = fs::read_to_string("/proc/net/unix").unwrap();
        let inode =
            sockets.lines().find(|line| line.ends_with(&socket)).unwrap().split_whitespace().nth(6).unwrap();
        let is_ours = |link: &String| link.contains("cuwake-status") || *link == format!("socket:[{inode}]");
        assert_eq!(subject.descriptors().iter().filter(|link| is_ours(link)).count(), 2);
        wait_until("the worker has closed them", || !descriptors_of(worker).iter().any(is_ours));

        // Huge-page mappings that are not passed on: the worker must have none of them.
        let pools = |pid| {
            fs::read_to_string(format!("/proc/{pid}/smaps"))
                .unwrap()
                .lines()
                .filter(|line| line.starts_with("VmFlags") && line.contains(" dc") && line.contains(" hg"))
                .count()
        };
        assert!(pools(subject.pid) > 0 && pools(worker) == 0);
        assert!(number(&rig.cycle(&mut subject)["pool"]["bytes"]).abs_diff(number(&pool)) < 8 * MIB);
        assert_eq!(rig.files_left().len(), 1);
    });
}

/// Two cycles under a restriction of `tests/programs/restrict.c`. Returns the last status.
fn restricted(rig: &Rig, restriction: &str) -> serde_json::Value {
    let mut subject =
        Subject::start(rig.preloaded(program("restrict")).args([restriction, &program("subject")])).loaded();
    wait_until("the pool is ready", || rig.status(subject.pid)["pool"]["pending_bytes"] == 0);
    rig.cycle(&mut subject);
    let parked = rig.cycle(subject.tell("flip").tell(&format!("random {}", 5 * MIB)));
    assert_eq!(parked["path"], "staged");
    parked
}

#[test]
fn status_shows_the_measured_share_of_huge_pages() {
    on_simulator(|rig| {
        rig.set("CUWAKE_PAGES", "thp");
        assert_eq!(restricted(rig, "no-thp")["pool"]["huge_share"], 0.0);
        if fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .map_or(true, |mode| mode.contains("[never]"))
        {
            return skip("transparent huge pages");
        }
        assert!(restricted(rig, "nothing")["pool"]["huge_share"].as_f64().unwrap() > 0.0);
    });
}

#[test]
fn hugetlb_is_used_if_it_can_be_faulted_in_and_falls_back_if_not() {
    for pool in ["auto", "24MiB"] {
        on_simulator(|rig| {
            rig.set("CUWAKE_PAGES", "hugetlb").set("CUWAKE_POOL", pool);
            assert!(
                restricted(rig, "no-populate")["notes"]
                    .to_string()
                    .contains("hugetlb pages could not be had")
            );
            if crate::rig::free_hugetlb() < 256 * MIB {
                return skip("128 free pages in vm.nr_hugepages");
            }
            // With transparent ones off, any huge page is hugetlb.
            assert!(restricted(rig, "no-thp")["pool"]["huge_share"].as_f64().unwrap() > 0.9);
        });
    }
}

#[test]
fn a_sandbox_may_hide_what_is_resident_or_only_claim_to_free_a_page() {
    on_simulator(|rig| {
        rig.set("CUWAKE_PAGES", "thp");
        let [hidden, deaf] = ["no-mincore", "deaf-discard"].map(|restriction| restricted(rig, restriction));
        let zeros = |status: &serde_json::Value| crate::rig::number(&status["last_cycle"]["zero_bytes"]);
        assert!(zeros(&hidden) >= zeros(&deaf) + 12 * MIB, "{hidden} {deaf}");
    });
}

#[test]
fn mremap_may_be_refused() {
    for quirks in ["", "fixed-mmap"] {
        on_simulator(|rig| {
            rig.set("CUWAKE_POOL", "24MiB").set("CUWAKE_PAGES", "thp").set("CUWAKE_SIM_QUIRKS", quirks);
            assert_eq!(restricted(rig, "no-mremap")["notes"], serde_json::json!([]));
        });
    }
}

#[test]
fn the_gpu_s_numa_node_is_preferred_and_never_required() {
    let show_node = "d=/sys/bus/pci/devices; mount -t tmpfs none $d && mkdir $d/ffff:00:00.0 && echo $0 >$d/ffff:00:00.0/numa_node && exec \"$@\"";
    for (node, restriction, is_preferred) in [
        ("0", "nothing", true),
        ("0", "no-mempolicy", false),
        ("-1", "nothing", false),
        ("900", "nothing", false),
    ] {
        on_simulator(|rig| {
            let Some(mut command) = rig.unshare(&["--mount"]) else { return };
            command.args([
                "sh",
                "-c",
                show_node,
                node,
                &program("restrict"),
                restriction,
                &program("subject"),
            ]);
            let mut subject = Subject::start(command.env("LD_PRELOAD", &*SHIM)).loaded();
            assert_eq!(rig.cycle(&mut subject)["notes"], serde_json::json!([]));
            // A kernel without NUMA has no such file.
            if let Ok(policies) = fs::read_to_string(format!("/proc/{}/numa_maps", subject.pid)) {
                assert_eq!(
                    (policies.contains(" prefer:0 "), policies.contains(" bind:")),
                    (is_preferred, false)
                );
            }
        });
    }
}

#[test]
fn the_copy_workers_follow_the_affinity_mask() {
    on_simulator(|rig| assert_eq!(restricted(rig, "one-cpu")["pool"]["threads"], 1));
}

#[test]
fn a_bad_value_gives_one_warning_and_the_default() {
    on_simulator(|rig| {
        let mut command = rig.preloaded(program("subject"));
        let mut subject =
            Subject::start(command.env("CUWAKE_THREADS", "lots").env("CUWAKE_POOL", "8TiB")).loaded();
        wait_until("the pool is given up", || rig.status(subject.pid)["pool"]["pending_bytes"] == 0);
        assert_eq!(rig.cycle(subject.tell("init"))["path"], "staged");
        let stderr = subject.stderr();
        let [threads, pool] = stderr.lines().collect::<Vec<_>>()[..] else { panic!("{stderr}") };
        assert!(
            threads.ends_with(
                "CUWAKE_THREADS=\"lots\": expected auto or a number from 1 to 64; using the default"
            )
        );
        assert!(pool.contains("CUWAKE_POOL asks for") && pool.ends_with("using auto"));
    });
}

#[test]
fn an_unusable_runtime_directory_costs_only_the_socket() {
    on_simulator(|rig| {
        let mut command = rig.preloaded(program("subject"));
        let mut subject = Subject::start(command.env("CUWAKE_RUNTIME_DIR", "/proc/nowhere")).loaded();
        assert!(subject.stderr().contains("no control socket: cannot use /proc/nowhere"));
        assert_eq!(rig.cycle(&mut subject)["path"], "staged");
    });
}

#[test]
fn libraries_may_be_loaded_while_another_thread_changes_the_environment() {
    on_simulator(|rig| {
        let library = build("tests/programs/restless.c", "restless.so", &["-shared", "-fPIC"]);
        finish(rig.preloaded(program("restless")).arg(library)).success();
    });
}
