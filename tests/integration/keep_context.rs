//! Checkpoints that leave the context, and perhaps some memory, on the GPU.

use rustix::process::Signal;

use crate::direct::{DATA, LARGE};
use crate::parking::{park, store};
use crate::ranks::Ranks;
use crate::rig::{MIB, Rig, number, on_each_driver, on_simulator, simulated_gpu};
use crate::subject::Subject;

/// Its state, and whether it has kept its context.
fn standing(rig: &Rig, target: &str) -> (String, bool) {
    let status = rig.status(target);
    (status["state"].as_str().unwrap().to_owned(), status["keeps_context"] == true)
}

#[track_caller]
fn assert_kept(rig: &Rig, target: &str) {
    assert_eq!(standing(rig, target), ("checkpointed".to_owned(), true));
}

/// Returns the direct engine's bytes that stay.
fn checkpoint(rig: &Rig, flags: &str) -> Option<u64> {
    rig.cuwake(&format!("checkpoint model --json {flags}")).json()["kept_bytes"].as_u64()
}

fn restore(rig: &Rig, subject: &mut Subject) {
    rig.cuwake("restore model").success();
    assert_eq!(standing(rig, "model"), ("running".to_owned(), false));
    subject.assert_intact();
}

#[test]
fn the_memory_leaves_without_the_driver_s_checkpoint_and_a_plain_one_frees_the_rest() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        subject.tell("count 2");
        let on_gpu = || number(&rig.status("model")["gpu_bytes"]);
        let before = on_gpu();
        for frees_the_rest in [false, true, false] {
            assert_eq!(checkpoint(rig, "--keep-context"), Some(0));
            assert_kept(rig, "model");
            assert_eq!((rig.state(&subject), on_gpu()), ("running".to_owned(), before - LARGE));
            assert_eq!(rig.cuwake("checkpoint model --keep-context --json").json()["changed"], false);
            if frees_the_rest {
                assert_eq!(checkpoint(rig, ""), None);
                assert_eq!((rig.state(&subject), on_gpu()), ("checkpointed".to_owned(), 0));
            }
            restore(rig, &mut subject);
        }
        subject.tell("stop");
        assert_eq!(subject.stderr(), "");
    });
}

#[test]
fn free_takes_zeros_then_what_is_saved_then_the_rest() {
    on_each_driver(|rig| {
        let mut subject = rig.direct_subject("model");
        rig.cycle(&mut subject);
        checkpoint(rig, "");
        rig.cuwake("restore model").success();
        subject.tell("refill-last");
        let free = |size: u64| {
            let report = rig.cuwake(&format!("checkpoint model --json --free {size}")).json();
            (report["kept_bytes"].as_u64(), number(&report["processes"][0]["copied_bytes"]))
        };
        assert_eq!(free(26 * MIB), (Some(DATA), 0));
        assert_eq!(free(DATA - 16 * MIB), (Some(16 * MIB), 0));
        assert_eq!(free(MIB), (Some(0), 16 * MIB));
        assert_eq!(free(MIB).0, None);
        restore(rig, &mut subject);
    });
}

#[test]
fn it_needs_the_direct_engine_and_the_same_gpu_and_free_does_not() {
    on_simulator(|rig| {
        let mut staged = rig.set("CUWAKE_SIM_GPUS", "2").subject("staged");
        rig.cuwake("checkpoint staged --keep-context").exits(3, &["--engine direct"]);
        rig.cuwake("checkpoint staged --keep-context --to /nowhere").exits(2, &["cannot be used with"]);
        rig.cuwake("checkpoint staged --free 1M").success();
        assert_eq!(rig.state(&staged), "checkpointed");
        rig.cuwake("restore staged").success();
        staged.assert_intact();

        let mut subject = rig.direct_subject("model");
        assert!(rig.cuwake("checkpoint model --free 1M").success().stdout.contains("left its context and"));
        rig.cuwake(&format!("restore model --device-map {}={}", simulated_gpu(0), simulated_gpu(1)))
            .exits(3, &["cannot change GPUs"]);
        restore(rig, &mut subject);
    });
}

#[test]
fn its_restore_needs_room_for_what_has_left_and_no_more() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_MEMORY", "1GiB").direct_subject("model");
        checkpoint(rig, "--keep-context");
        let mut hog = rig.subject_without_shim();
        hog.tell(&format!("leave {}", LARGE - 2 * MIB));
        rig.cuwake("restore model").exits(3, &["2 MiB short"]);
        rig.cuwake("restore model --force").exits(1, &["nothing is lost", "checkpointed, as before"]);
        hog.tell("give-back").tell(&format!("leave {LARGE}"));
        restore(rig, &mut subject);
    });
}

#[test]
fn its_restore_does_without_nvml_where_the_shim_finds_room() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        checkpoint(rig, "--keep-context");
        std::fs::write(rig.dir.path().join("fault-any-nvml"), "error 999").unwrap();
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn a_failure_at_any_step_leaves_it_as_it_was() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        for call in ["download", "unmap"] {
            let _fault = rig.fault(&subject, call, "once 999 3");
            rig.cuwake("checkpoint model --keep-context").exits(1, &["running, as before"]);
            subject.assert_intact();
        }
        let deeper =
            ["lock", "unmap", "release", "checkpoint", "checkpoint-copy"].map(|call| ("checkpoint", call));
        for (command, call) in
            deeper.into_iter().chain(["create", "map", "clear"].map(|call| ("restore", call)))
        {
            checkpoint(rig, "--free 30M");
            let _fault = rig.fault(&subject, call, "once 999");
            rig.cuwake(&format!("{command} model")).exits(1, &["checkpointed, as before"]);
            assert_kept(rig, "model");
            restore(rig, &mut subject);
        }
    });
}

#[test]
fn a_command_that_is_killed_leaves_it_restorable() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        for (command, call) in
            [("checkpoint", "lock"), ("checkpoint", "upload"), ("checkpoint", "unmap"), ("restore", "create")]
        {
            checkpoint(rig, "--free 30M");
            let fault = rig.fault(&subject, call, "hold");
            let running = rig.start_cuwake(&format!("{command} model"));
            fault.wait_until_reached();
            running.signal(Signal::KILL);
            drop((running, fault));
            restore(rig, &mut subject);
        }
    });
}

#[test]
fn another_tool_or_a_store_may_take_the_rest() {
    on_each_driver(|rig| {
        store(rig);
        let mut subject = rig.direct_subject("model");
        for steps in ["lock", "lock checkpoint", "lock checkpoint restore", "lock checkpoint restore unlock"]
        {
            checkpoint(rig, "--free 30M");
            assert!(rig.outside(subject.pid, steps).split(' ').all(|answer| answer == "0"));
            restore(rig, &mut subject);
        }
        checkpoint(rig, "--free 30M");
        park(rig);
        assert_eq!(number(&rig.status("model")["gpu_bytes"]), 0);
        restore(rig, &mut subject);
    });
}

#[test]
fn the_cuda_checkpoint_flags_take_it_for_running_as_the_driver_does() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_MEMORY", "1GiB").direct_subject("model");
        let (mut hog, pid) = (rig.subject_without_shim(), subject.pid);
        let flags = |flags: &str| rig.cuda_checkpoint(&format!("{flags} --pid {pid}"));
        for [out, back] in [
            [&["--toggle"][..]; 2],
            [&["--action lock", "--action checkpoint"], &["--action restore", "--action unlock"]],
        ] {
            checkpoint(rig, "--free 30M");
            assert_eq!(flags("--get-state").success().stdout, "running\n");
            out.iter().for_each(|step| _ = flags(step).success());
            hog.tell(&format!("leave {LARGE}"));
            flags(back[0]).exits(1, &["short"]);
            hog.tell("give-back");
            back.iter().for_each(|step| _ = flags(step).success());
            subject.assert_intact();
        }
    });
}

#[test]
fn each_gpu_needs_room_for_its_own_share() {
    on_simulator(|rig| {
        let mut subject =
            rig.set("CUWAKE_SIM_GPUS", "2").set("CUWAKE_SIM_MEMORY", "1GiB").direct_subject("model");
        subject.tell("context 1").tell(&format!("random {}", 16 * MIB));
        checkpoint(rig, "--keep-context");
        let mut hog = rig.subject_without_shim();
        hog.tell(&format!("leave {DATA}"));
        rig.cuwake("restore model").exits(3, &["GPU 0 is 26 MiB short"]);
        hog.tell("give-back");
        rig.cuwake("restore model").success();
    });
}

#[test]
fn ranks_keep_their_contexts_and_share_again() {
    on_simulator(|rig| {
        for how in ["vmm", "legacy", "host"] {
            let mut ranks = Ranks::start(rig, 2, how, 4);
            for steps in [&["--keep-context"][..], &["--free 1M", "--keep-context"], &["--free 1M", ""]] {
                ranks.assert_intact();
                for flags in steps {
                    rig.cuwake(&format!("checkpoint ranks {flags}")).success();
                }
                rig.cuwake("restore ranks").success();
            }
            ranks.assert_intact();
        }
    });
}

#[test]
fn a_swap_frees_what_the_other_needs_and_a_twentieth_of_the_gpu() {
    on_simulator(|rig| {
        let mut model = rig.set("CUWAKE_SIM_MEMORY", "200MiB").direct_subject("model");
        checkpoint(rig, "--keep-context");
        let mut other = rig.direct_subject("other");
        // Each has 104 MiB, so 18 must go: the 24 of zeros, after the slab.
        assert_eq!(rig.cuwake("swap other model --json").json()["out"]["kept_bytes"], DATA);
        model.assert_intact();
        let fault = rig.fault(&other, "create", "error 2");
        rig.cuwake("swap model other").exits(1, &["model is back as it was"]);
        drop(fault);
        model.assert_intact();
        assert_kept(rig, "other");
        rig.cuwake("swap model other --free-all").success();
        assert_eq!(rig.state(&model), "checkpointed");
        other.assert_intact();
    });
}
