//! Each check: the refusal, that nothing changed, and the way out.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use crate::rig::{
    CUWAKE, Finished, MIB, Rig, SIMULATOR, finish, number, on_each_driver, on_simulator, simulated_gpu,
};
use crate::subject::Subject;

#[test]
fn a_restore_onto_a_full_gpu_is_refused_and_succeeds_once_there_is_just_enough_room() {
    on_each_driver(|rig| {
        let [mut subject, mut neighbour] = ["model", "neighbour"].map(|name| rig.subject(name));
        subject.tell(&format!("random {}", 256 * MIB));
        let holder = format!("pid {} (subject) holds", neighbour.pid);
        for by_cuwake in [true, false] {
            match by_cuwake {
                true => drop(rig.cuwake("checkpoint model").success()),
                false => assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0"),
            }
            let image = number(&rig.status("model")["image_bytes"]);
            neighbour.tell(&format!("leave {}", image - 32 * MIB));
            rig.cuwake("restore model").exits(3, &["refused: GPU 0 is", "MiB short", &holder, "--wait"]);
            rig.cuda_checkpoint(&format!("--toggle --pid {}", subject.pid)).exits(1, &["short"]);
            rig.cuda_checkpoint(&format!("--action restore --pid {}", subject.pid)).exits(1, &["short"]);
            neighbour.tell("give-back").tell(&format!("leave {}", image + 72 * MIB));
            rig.cuwake("restore model").success();
            subject.assert_intact();
            neighbour.tell("give-back");
        }
    });
}

#[test]
fn wait_outlasts_a_full_gpu_even_for_a_process_without_the_shim() {
    on_each_driver(|rig| {
        let (mut subject, mut neighbour) = (rig.subject_without_shim(), rig.subject("neighbour"));
        rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
        neighbour.tell(&format!("leave {}", 48 * MIB));
        let mut patient = rig.start_cuwake(&format!("restore {} --wait", subject.pid));
        sleep(Duration::from_millis(300));
        assert!(!patient.is_done());
        neighbour.tell("give-back");
        patient.finish().success();
        subject.assert_intact();

        rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
        neighbour.tell(&format!("leave {}", 48 * MIB));
        rig.cuwake(&format!("restore {} --wait 200ms", subject.pid)).exits(3, &["short"]);
        neighbour.finish();
        rig.cuwake(&format!("restore {}", subject.pid)).success();
    });
}

#[test]
fn a_process_that_fills_its_gpu_may_come_back_to_it() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_MEMORY", "61MiB").subject("model");
        rig.cycle(&mut subject);
        assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
        rig.cuwake("restore model").success();
    });
}

#[test]
fn ranks_that_share_a_gpu_must_fit_together() {
    on_simulator(|rig| {
        let mut first = rig.subject("model");
        let (_second, mut neighbour) = (first.spawn(rig).loaded(), rig.subject("neighbour"));
        // What fitted before fits again, however tightly.
        neighbour.tell(&format!("leave {}", 40 * MIB));
        for command in ["checkpoint model", "restore model"] {
            rig.cuwake(command).success();
        }
        neighbour.tell("give-back");
        rig.cuwake("checkpoint model").success();
        neighbour.tell(&format!("leave {}", 130 * MIB));
        rig.cuwake("restore model").exits(3, &["the restore needs 184 MiB and 130 MiB is free"]);
    });
}

pub fn assert_refused_and_running(rig: &Rig, subject: &mut Subject, phrases: &[&str]) {
    rig.cuwake(&format!("checkpoint {}", subject.pid)).exits(3, phrases);
    for flags in ["--toggle", "--action lock"] {
        rig.cuda_checkpoint(&format!("{flags} --pid {}", subject.pid)).exits(1, phrases);
    }
    assert_eq!(rig.state(subject), "running");
    subject.assert_intact();
}

#[test]
fn an_ipc_importer_is_refused_with_the_settings_that_avoid_it() {
    on_each_driver(|rig| {
        let [mut exporter, mut importer] = ["exporter", "importer"].map(|name| rig.subject(name));
        importer.tell(&format!("import-ipc {}", exporter.ask("export")));
        let phrases = [
            "imported IPC memory",
            "NCCL_P2P_DISABLE=1",
            "vLLM",
            "SGLang",
            "--disable-custom-all-reduce",
            "driver 610",
        ];
        assert_refused_and_running(rig, &mut importer, &phrases);
        assert_eq!(rig.status("importer")["hazards"][0], "imported IPC memory");
        rig.cycle(importer.tell("close-ipc"));
        rig.cycle(&mut exporter);
    });
}

#[test]
fn vmm_imports_managed_and_multicast_memory_are_refused_until_they_are_freed() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        for (make, free, phrases) in [
            // First, since a restored process cannot make one.
            ("multicast", "close-multicast", ["multicast memory", "NCCL_NVLS_ENABLE=0"]),
            ("import-vmm", "close-vmm", ["imported VMM memory", "NCCL_CUMEM_ENABLE=0"]),
            ("managed", "close-managed", ["managed memory", "cudaMalloc in place of"]),
        ] {
            // Freeing something else must not clear it.
            assert_refused_and_running(rig, subject.tell(make).tell("random 4096").tell("free"), &phrases);
            rig.cycle(subject.tell(free));
        }
    });
}

#[test]
fn memory_imported_between_the_check_and_the_lock_is_caught() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let fault = rig.fault(&subject, "lock", "hold");
        let checkpoint = rig.start_cuwake("checkpoint model");
        fault.wait_until_reached();
        subject.tell("managed");
        drop(fault);
        checkpoint.finish().exits(3, &["managed memory"]);
        subject.assert_intact();
    });
}

#[test]
fn force_overrides_the_checks() {
    on_simulator(|rig| {
        let [mut first, mut second] = ["first", "second"].map(|name| rig.subject(name));
        first.tell(&format!("import-ipc {}", second.ask("export")));
        rig.cuwake("checkpoint first --force").success();
        rig.cuwake("restore first").exits(1, &["it is lost", "imported IPC memory"]);
        assert_eq!(rig.status("first")["state"], "failed");
        rig.cuwake("checkpoint first").exits(1, &["is lost"]);
        second.tell("managed");
        rig.cuwake("checkpoint second --force=host-memory").exits(3, &["managed memory"]);
        rig.set("CUWAKE_FORCE", "yes please")
            .cuda_checkpoint(&format!("--toggle --pid {}", second.pid))
            .exits(1, &["expected all or host-memory", "managed memory"]);
        rig.set("CUWAKE_FORCE", "all")
            .cuda_checkpoint(&format!("--action lock --pid {}", second.pid))
            .success();
    });
}

#[test]
fn from_driver_610_a_job_may_share_ipc_memory_and_goes_one_at_a_time_in_order() {
    for (driver, job, advice) in [
        ("595", "job", Some("driver 610 or later")),
        ("610", "", Some("with this driver")),
        ("610", "job", None),
    ] {
        on_simulator(|rig| {
            if !job.is_empty() {
                rig.set("CUDA_CHECKPOINT_JOB_FILE", rig.dir.path().join(job));
            }
            let mut ranks = rig.set("CUWAKE_SIM_DRIVER", driver).ranks::<3>("model");
            let handle = ranks[0].ask("export");
            ranks[1].tell(&format!("import-ipc {handle}"));
            if let Some(advice) = advice {
                rig.cuwake("checkpoint model").exits(3, &[advice, "--launch-job"]);
                return;
            }
            // Another tool has taken the last rank off first, so it must come back first.
            assert_eq!(rig.outside(ranks[2].pid, "lock checkpoint"), "0 0");
            let _log = rig.fault(&ranks[0], "nothing", "");
            rig.cuwake("checkpoint model").success();
            rig.cuwake("restore model").success();
            let steps = |phase: &str, order: &[usize]| -> Vec<String> {
                let one = |rank: &usize| {
                    [phase.to_owned(), format!("{phase}-copy"), "done".to_owned()]
                        .map(|event| format!("{} {event}", ranks[*rank].pid))
                };
                order.iter().flat_map(one).collect()
            };
            let events = rig.events().join(",");
            for expected in [steps("checkpoint", &[0, 1]), steps("restore", &[2, 0, 1])] {
                assert!(events.contains(&expected.join(",")), "{events}");
            }
            ranks[1].tell("import-vmm");
            rig.cuwake("checkpoint model").exits(3, &["has imported VMM memory,"]);
        });
    }
}

#[test]
fn mig_and_mps_are_refused_with_or_without_the_shim() {
    for (quirk, phrases) in
        [("mig", ["split by MIG", "whole GPU"]), ("mps", ["through MPS", "stop the MPS daemon"])]
    {
        on_simulator(|rig| {
            rig.set("CUWAKE_SIM_QUIRKS", quirk);
            assert_refused_and_running(rig, &mut rig.subject("model"), &phrases);
            assert_refused_and_running(rig, &mut rig.subject_without_shim(), &phrases);
        });
    }
}

/// Makes the simulated driver one that lacks every function whose name starts with `prefix`.
pub fn without_functions(rig: &Rig, prefix: &str) {
    let mut library = fs::read(format!("{}/libcuda.so.1", *SIMULATOR)).unwrap();
    for at in 0..library.len() {
        if library[at..].starts_with(prefix.as_bytes()) {
            library[at] = b'_';
        }
    }
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
        fs::write(rig.dir.path().join(name), &library).unwrap();
    }
    rig.set("LD_LIBRARY_PATH", rig.dir.path());
}

#[test]
fn a_driver_without_the_api_is_refused_and_the_program_runs_on() {
    on_simulator(|rig| {
        without_functions(rig, "cuCheckpoint");
        for mut subject in [rig.subject("model"), rig.subject_without_shim()] {
            rig.cuwake(&format!("checkpoint {}", subject.pid)).exits(3, &["no checkpoint API", "570"]);
            subject.assert_intact();
        }
    });
}

/// Checkpoints `subject` with a made-up cgroup tree shown to the command in place of the host's. The limit is on
/// the group `limited`, which holds 100 MiB, `cache` of it page cache.
fn checkpoint_under_limit(
    rig: &Rig,
    subject: &Subject,
    v1: bool,
    limited: &str,
    limit: u64,
    cache: u64,
) -> Option<Finished> {
    let root = tempfile::tempdir_in(&rig.dir).unwrap();
    let (group, mount, files, key) = match v1 {
        true => (
            "4:memory:/pod/app",
            "cgroup cgroup rw,memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes"],
            "total_inactive_file",
        ),
        false => ("0::/pod/app", "cgroup2 cgroup2 rw", ["memory.max", "memory.current"], "inactive_file"),
    };
    fs::create_dir_all(root.path().join("pod/app")).unwrap();
    for (name, text) in [
        (format!("{limited}/{}", files[0]), (limit * MIB).to_string()),
        (format!("{limited}/{}", files[1]), (100 * MIB).to_string()),
        (format!("{limited}/memory.stat"), format!("{key} {}", cache * MIB)),
        ("cgroup".to_owned(), group.to_owned()),
        ("mountinfo".to_owned(), format!("1 1 0:1 / {} rw - {mount}", root.path().display())),
    ] {
        fs::write(root.path().join(name), text + "\n").unwrap();
    }
    let script = "mount --bind $1/cgroup /proc/$2/cgroup && mount --bind $1/mountinfo /proc/$$/mountinfo && exec $0 checkpoint $2";
    in_mount_namespace(rig, script, root.path(), subject)
}

fn in_mount_namespace(rig: &Rig, script: &str, root: &Path, subject: &Subject) -> Option<Finished> {
    let mut command = rig.unshare(&["--mount"])?;
    Some(finish(command.args(["sh", "-c", script]).arg(&*CUWAKE).arg(root).arg(subject.pid.to_string())))
}

#[test]
fn hugetlb_pages_count_only_as_far_as_the_cgroup_lets_the_process_have_them() {
    on_simulator(|rig| {
        let (subject, root) = (rig.subject("model"), rig.dir.path().join("cgroups"));
        fs::create_dir_all(root.join("pod")).unwrap();
        let write = |name: &str, text: &str| fs::write(root.join(name), text).unwrap();
        write(
            "meminfo",
            "MemAvailable: 9000000 kB\nHugePages_Free: 500\nHugePages_Rsvd: 0\nHugepagesize: 2048 kB\n",
        );
        write("cgroup", "0::/pod\n");
        let mount_with = |options| {
            write("mountinfo", &format!("1 1 0:1 / {} rw - cgroup2 cgroup2 {options}\n", root.display()))
        };
        for (name, mib) in
            [("memory.max", 10), ("memory.current", 0), ("hugetlb.2MB.max", 100), ("hugetlb.2MB.current", 90)]
        {
            write(&format!("pod/{name}"), &(mib * MIB).to_string());
        }
        let script = "mount --bind $1/meminfo /proc/meminfo && mount --bind $1/cgroup /proc/$2/cgroup && \
                      mount --bind $1/mountinfo /proc/$$/mountinfo && exec $0 checkpoint $2";
        let checkpoint = || in_mount_namespace(rig, script, &root, &subject);
        mount_with("rw");
        let Some(outcome) = checkpoint() else { return };
        outcome.exits(3, &["more of host memory"]);
        write("pod/hugetlb.2MB.current", "0");
        mount_with("rw,memory_hugetlb_accounting");
        checkpoint().unwrap().exits(3, &["more of host memory"]);
        mount_with("rw");
        checkpoint().unwrap().success();
    });
}

#[test]
fn an_image_that_will_not_fit_under_a_cgroup_s_limit_is_refused_before_the_lock() {
    for (v1, limited) in [(true, "pod/app"), (true, "pod"), (false, "pod/app"), (false, "pod")] {
        on_simulator(|rig| {
            let mut subject = rig.set("CUWAKE_PAGES", "thp").subject("model");
            let _log = rig.fault(&subject, "nothing", "");
            let Some(tight) = checkpoint_under_limit(rig, &subject, v1, limited, 150, 0) else { return };
            tight.exits(
                3,
                &[
                    "76 MiB more of host memory, and 50 MiB is free",
                    &format!("{limited}/memory."),
                    "--force=host-memory",
                ],
            );
            assert_eq!(rig.events(), [""; 0]);
            checkpoint_under_limit(rig, &subject, v1, limited, 150, 40).unwrap().success();
            rig.cuwake("restore model").success();
            // The pool that it kept counts towards the next image.
            checkpoint_under_limit(rig, subject.tell("check"), v1, limited, 150, 0).unwrap().success();
        });
    }
}

#[test]
fn the_direct_engine_needs_host_memory_only_for_blocks_that_are_new_and_not_zeros() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_PAGES", "thp").direct_subject("model");
        subject.tell(&format!("zeros {}", 256 * MIB));
        // 34 MiB for the staged engine, which is all that is known before the lock, and 58 MiB of data.
        let Some(tight) = checkpoint_under_limit(rig, &subject, false, "pod", 170, 0) else { return };
        tight.exits(3, &["92 MiB more of host memory"]);
        checkpoint_under_limit(rig, subject.tell("check"), false, "pod", 200, 0).unwrap().success();
        rig.cuwake("restore model").success();
        checkpoint_under_limit(rig, subject.tell("refill"), false, "pod", 130, 0).unwrap().success();
    });
}

#[test]
fn an_image_larger_than_the_host_is_refused() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_MEMORY", "8TiB").subject("model");
        assert_refused_and_running(rig, subject.tell("leave 0"), &["is free", "zeros take no memory"]);
    });
}

#[test]
fn a_device_map_is_checked_and_moves_the_process() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_GPUS", "2").subject("model");
        let mut neighbour = rig.subject("neighbour");
        let [zero, one, absent] = [0, 1, 5].map(simulated_gpu);
        rig.cuwake("checkpoint model").success();
        neighbour.tell("leave 0");
        let restore = |map: String| rig.cuwake(&format!("restore model --device-map {map}"));
        restore("0=1".into()).exits(2, &["not a GPU's UUID"]);
        restore(format!("{zero}={absent}")).exits(3, &["this host has no"]);
        restore(format!("{one}={one}")).exits(3, &["which the map must name"]);
        restore(format!("{zero}={one},{one}={one}")).exits(3, &["second time"]);
        restore(format!("{zero}={zero}")).exits(3, &["GPU 0 is", "short"]);
        rig.set("CUWAKE_SIM_DRIVER", "575");
        restore(format!("{zero}={one}")).exits(3, &["needs driver 580"]);
        rig.set("CUWAKE_SIM_DRIVER", "580");
        restore(format!("{zero}={one},{one}={zero}")).success();
        subject.assert_intact();

        // From now on it is the new GPU that counts, whoever checkpoints it.
        assert_eq!(rig.status("model")["gpus"], serde_json::json!([one]));
        assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
        rig.cuwake("restore model").success();
    });
}

#[test]
fn a_partial_device_map_is_completed_with_or_without_the_shim() {
    on_simulator(|rig| {
        rig.set("CUWAKE_SIM_GPUS", "4");
        for mut subject in [rig.subject("model"), rig.subject_without_shim()] {
            for (old, new) in [(0, 2), (2, 3)] {
                rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
                let map = format!("{}={}", simulated_gpu(old), simulated_gpu(new));
                rig.cuwake(&format!("restore {} --device-map {map}", subject.pid)).success();
                assert_eq!(rig.status(subject.pid)["gpus"], serde_json::json!([simulated_gpu(new)]));
                subject.assert_intact();
            }
        }
    });
}

#[test]
fn a_cgroup_that_cannot_be_seen_is_a_refusal_unless_the_shim_can_see_it() {
    on_simulator(|rig| {
        fs::write(rig.dir.path().join("cgroup"), "0::/../other\n").unwrap();
        fs::write(rig.dir.path().join("mountinfo"), "1 1 0:1 / /nowhere rw - cgroup2 cgroup2 rw\n").unwrap();
        let script = "mount --bind $1/cgroup /proc/$2/cgroup && mount --bind $1/mountinfo /proc/$$/mountinfo && exec $0 checkpoint $2";
        let Some(outcome) = in_mount_namespace(rig, script, rig.dir.path(), &rig.subject_without_shim())
        else {
            return;
        };
        outcome.exits(3, &["cannot check host memory", "its cgroup lies outside", "--force=host-memory"]);
        in_mount_namespace(rig, script, rig.dir.path(), &rig.subject("model")).unwrap().success();
    });
}

#[test]
fn a_device_map_can_be_tried_again_after_a_rollback_has_left_one_rank_moved() {
    on_simulator(|rig| {
        let mut first = rig.set("CUWAKE_SIM_GPUS", "2").subject("model");
        let mut second = first.spawn(rig).loaded();
        let restore = format!("restore model --device-map {}={}", simulated_gpu(0), simulated_gpu(1));
        rig.cuwake("checkpoint model").success();
        let _fault = rig.fault(&second, "restore", "once 999");
        rig.cuwake(&restore).exits(1, &["checkpointed, and now belongs to the new GPU"]);
        rig.cuwake(&restore).success();
        assert!(rig.statuses("model").iter().all(|status| status["gpus"][0] == simulated_gpu(1)));
        first.assert_intact();
        second.assert_intact();
    });
}
