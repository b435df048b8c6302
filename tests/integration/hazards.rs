//! Memory that the driver cannot bring back, however the program came by it.

use crate::refusals::assert_refused_and_running;
use crate::rig::{MIB, on_each_driver, on_simulator, program};
use crate::subject::Subject;

#[test]
fn managed_pools_and_graphics_imports_are_refused_until_they_are_freed() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        for (make, free, name) in [
            ("from-new-pool 2", "give-back", "managed memory"),
            ("from-default-pool 2", "give-back", "managed memory"),
            ("import-vulkan", "close-vulkan", "Vulkan or OpenGL"),
            ("import-opengl", "close-opengl", "Vulkan or OpenGL"),
        ] {
            assert_refused_and_running(rig, subject.tell(make), &[name]);
            rig.cycle(subject.tell(free));
        }
        rig.cycle(subject.tell("from-new-pool 1"));
    });
}

#[test]
fn a_managed_variable_is_refused_with_any_engine_and_without_the_shim() {
    on_simulator(|rig| {
        let with = |engine| rig.set("CUWAKE_ENGINE", engine).subject(engine);
        for mut subject in [with("staged"), with("direct"), with("off"), rig.subject_without_shim()] {
            rig.cycle(&mut subject);
            assert_refused_and_running(
                rig,
                subject.tell("managed-variable"),
                &["managed memory", "__managed__"],
            );
        }
    });
}

#[test]
fn a_second_context_is_not_taken_for_managed_memory() {
    on_each_driver(|rig| {
        for mut subject in [rig.set("CUWAKE_SIM_GPUS", "2").subject("model"), rig.subject_without_shim()] {
            rig.cycle(subject.tell(&format!("extra-context {}", u8::from(rig.simulated))));
            rig.cycle(&mut subject);
        }
    });
}

#[test]
fn memory_that_went_with_its_context_causes_no_refusal() {
    for engine in ["staged", "direct"] {
        on_each_driver(|rig| {
            let mut exporter = rig.subject("exporter");
            let mut makers = vec![format!("import-ipc {}", exporter.ask("export"))];
            if rig.simulated {
                makers.extend(["managed", "managed-variable", "import-opengl"].map(String::from));
            }
            for end in ["reset", "release"] {
                let mut subject = rig.set("CUWAKE_ENGINE", engine).subject(end);
                makers.iter().for_each(|make| _ = subject.tell(make));
                // Only the last release ends it.
                subject.tell("retain").tell("release");
                rig.cuwake(&format!("checkpoint {end}")).exits(3, &["imported IPC memory"]);
                subject.tell(end).tell("forget-blocks");
                rig.cycle(&mut subject.loaded());
            }
        });
    }
}

#[test]
fn the_direct_engine_refuses_memory_that_another_device_may_hold() {
    // Each stands for a device file, in a mount namespace of the program's own.
    let script =
        "mount -t tmpfs none /dev && mount -t tmpfs none /sys/module && mkdir /dev/infiniband $1 && exec $0";
    for (file, module, name) in [
        ("/dev/gdrdrv", "", Some("GDRCopy")),
        ("/dev/nvidia-fs3", "", Some("GPUDirect Storage")),
        ("/dev/infiniband/uverbs0", "/sys/module/nvidia_peermem", Some("nvidia-peermem")),
        ("/dev/infiniband/uverbs0", "", None),
    ] {
        on_simulator(|rig| {
            let Some(mut command) = rig.set("CUWAKE_ENGINE", "direct").unshare(&["--mount"]) else { return };
            command
                .args(["sh", "-c", script, &program("subject"), module])
                .env("LD_PRELOAD", &*crate::rig::SHIM);
            let mut subject = Subject::start(&mut command).loaded();
            subject.tell(&format!("random {}", 16 * MIB)).tell(&format!("open {file}"));
            if let Some(name) = name {
                rig.cuwake(&format!("checkpoint {}", subject.pid)).exits(3, &[name]);
                subject.tell("close");
            }
            rig.cycle(&mut subject);
        });
    }
}

#[test]
fn part_of_a_job_is_refused_both_ways() {
    on_simulator(|rig| {
        let _stranger = rig.set("CUDA_CHECKPOINT_JOB_FILE", rig.dir.path().join("other")).subject("other");
        let [mut first, mut second] =
            rig.set("CUDA_CHECKPOINT_JOB_FILE", rig.dir.path().join("job")).ranks("model");
        let phrases = [&format!("pid {} (subject) is in the same driver job", first.pid), "as a whole"];
        rig.cuwake(&format!("checkpoint {}", second.pid)).exits(3, &phrases);
        rig.cuwake("checkpoint model").success();
        rig.cuwake(&format!("restore {}", second.pid)).exits(3, &phrases);
        rig.cuwake("restore model").success();

        let outsider = rig.subject_without_shim();
        rig.cuwake("checkpoint model").exits(3, &[&format!("pid {} (subject) is in the same", outsider.pid)]);
        rig.cuda_checkpoint(&format!("--toggle -p {}", second.pid))
            .exits(0, &["not checked: that the rest of the job"]);
        rig.cuwake("restore model --force").success();
        first.assert_intact();
        second.assert_intact();
    });
}

#[test]
fn an_untested_driver_is_noted_and_cycles_all_the_same() {
    on_simulator(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_DRIVER", "610").subject("model");
        rig.cycle(&mut subject);
        assert!(
            rig.cycle(subject.tell("flip"))["notes"][0].as_str().unwrap().contains("the pool is cleared")
        );
    });
}
