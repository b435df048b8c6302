//! A check that cannot be made refuses, or is made another way.

use std::fs;

use crate::refusals::without_functions;
use crate::rig::{CUWAKE, MIB, Rig, SIMULATOR, finish, on_each_driver, on_simulator, program};
use crate::subject::Subject;

fn container(rig: &Rig) -> Option<std::process::Command> {
    rig.unshare(&["--pid", "--fork", "--mount-proc", "--kill-child"])
}

#[test]
fn an_nvml_that_fails_or_hangs_refuses_and_force_gets_past_it() {
    for (fault, cause) in [("error 999", "NVML has failed"), ("hold", "NVML does not answer")] {
        on_simulator(|rig| {
            let mut subject = rig.subject("model");
            fs::write(rig.dir.path().join("fault-any-nvml"), fault).unwrap();
            for (command, state) in [("checkpoint", "running"), ("restore", "checkpointed")] {
                let command = format!("{command} model --timeout 3s");
                rig.cuwake(&command).exits(3, &["cannot check", cause, "--force"]);
                assert_eq!(rig.status("model")["state"], state);
                rig.cuwake(&format!("{command} --force")).success();
            }
            subject.assert_intact();
        });
    }
}

#[test]
fn cuda_checkpoint_s_flags_refuse_too() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        without_functions(rig, "nvmlInit");
        rig.cuda_checkpoint(&format!("--toggle --pid {}", subject.pid)).exits(1, &["cannot check", "NVML"]);
        assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
        rig.cuda_checkpoint(&format!("--action restore --pid {}", subject.pid))
            .exits(1, &["cannot check", "NVML"]);
    });
}

fn uninstall_nvml(rig: &Rig) {
    fs::copy(format!("{}/libcuda.so.1", *SIMULATOR), rig.dir.path().join("libcuda.so.1")).unwrap();
    rig.set("LD_LIBRARY_PATH", rig.dir.path());
}

#[test]
fn where_nvml_is_not_installed_libcuda_makes_the_checks() {
    on_simulator(|rig| {
        // Larger than any host, so the whole GPU is no bound on the image.
        uninstall_nvml(rig.set("CUWAKE_SIM_MEMORY", "8TiB"));
        let mut neighbour = rig.subject_without_shim();
        for mut subject in [rig.subject("model"), rig.subject_without_shim()] {
            let [checkpoint, restore] =
                ["checkpoint", "restore"].map(|verb| format!("{verb} {}", subject.pid));
            rig.cuwake(&checkpoint).success();
            neighbour.tell(&format!("leave {}", 32 * MIB));
            rig.cuwake(&restore).exits(3, &["GPU 0 is short of"]);
            rig.cuwake(&format!("checkpoint {}", neighbour.pid)).exits(3, &["more of host memory"]);
            neighbour.tell("give-back");
            rig.cuwake(&restore).success();
            subject.assert_intact();
        }
        for (quirk, phrase) in [("mig", "split by MIG"), ("mps", "through MPS")] {
            rig.set("CUWAKE_SIM_QUIRKS", quirk)
                .cuwake(&format!("checkpoint {}", neighbour.pid))
                .exits(3, &[phrase]);
        }
    });
}

#[test]
fn a_process_without_the_shim_is_checked_against_its_image_when_its_record_is_gone_or_stale() {
    for quirks in ["", "unlisted"] {
        on_simulator(|rig| {
            rig.set("CUWAKE_SIM_QUIRKS", quirks).set("CUWAKE_SIM_MEMORY", "1GiB");
            let (mut subject, mut neighbour) = (rig.subject_without_shim(), rig.subject_without_shim());
            let [checkpoint, restore] =
                ["checkpoint", "restore"].map(|verb| format!("{verb} {}", subject.pid));
            rig.cuwake(&checkpoint).success();
            assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
            subject.tell(&format!("random {}", 100 * MIB));
            assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
            neighbour.tell(&format!("leave {}", 140 * MIB));
            rig.cuwake(&restore).exits(3, &["short"]);
            fs::remove_dir_all(rig.runtime_dir()).unwrap();
            rig.cuwake(&restore).exits(3, &["short"]);
            neighbour.tell("give-back");
            rig.cuwake(&restore).success();
            subject.assert_intact();
        });
    }
}

#[test]
fn where_nvml_lists_no_process_only_the_gpu_that_it_left_must_have_room() {
    on_simulator(|rig| {
        rig.set("CUWAKE_SIM_QUIRKS", "unlisted").set("CUWAKE_SIM_GPUS", "2").set("CUWAKE_SIM_MEMORY", "1GiB");
        // It may have set the variable anew, as Python programs do, so its environment is not believed.
        let on_gpu = |gpu| {
            Subject::start(rig.command(program("subject")).env("CUDA_VISIBLE_DEVICES", "1")).loaded_on(gpu)
        };
        let (mut subject, mut beside, mut elsewhere) = (on_gpu(0), on_gpu(0), on_gpu(1));
        elsewhere.tell("leave 0");
        rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
        beside.tell("leave 0");
        rig.cuwake(&format!("restore {}", subject.pid)).exits(3, &["GPU 0 is"]);
        beside.tell("give-back");
        rig.cuwake(&format!("restore {}", subject.pid)).success();
        subject.assert_intact();
    });
}

#[test]
fn too_few_descriptors_are_named_as_the_cause() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        for arguments in ["checkpoint model".to_owned(), format!("--toggle --pid {}", subject.pid)] {
            let mut limited = rig.command("prlimit");
            let outcome = finish(limited.arg("--nofile=8").arg(&*CUWAKE).args(arguments.split(' ')));
            assert!(outcome.code != Some(0) && outcome.stderr.contains("ulimit -n"), "{outcome:?}");
        }
        assert_eq!(rig.state(&subject), "running");
    });
}

#[test]
fn a_sidecar_learns_from_the_shim_that_a_restore_has_failed_for_good() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        let sidecar = |command: &str| Some(finish(container(rig)?.arg(&*CUWAKE).args(command.split(' '))));
        let Some(checkpoint) = sidecar("checkpoint model") else { return };
        checkpoint.success();
        let _fault = rig.fault(&subject, "restore", "lose 2");
        sidecar("restore model").unwrap().exits(1, &["it is lost"]);
        let status = sidecar("status model --json").unwrap().json();
        assert_eq!(status["processes"][0]["state"], "failed");
        assert!(status["processes"][0]["notes"].to_string().contains("it is lost"));
    });
}

#[test]
fn a_lost_process_without_the_shim_is_shown_as_that() {
    on_simulator(|rig| {
        let subject = rig.subject_without_shim();
        rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
        let _fault = rig.fault(&subject, "restore", "lose 2");
        rig.cuwake(&format!("restore {}", subject.pid)).exits(1, &["it is lost"]);
        rig.wait_for_state(subject.pid, "failed");
    });
}

#[test]
fn a_request_that_once_fails_to_reach_the_driver_marks_nothing_as_lost() {
    on_simulator(|rig| {
        for mut subject in [rig.subject("model"), rig.subject_without_shim()] {
            rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
            let _fault = rig.fault(&subject, "restore", "once 304");
            rig.cuwake(&format!("restore {}", subject.pid)).success();
            rig.cycle(&mut subject);
        }
    });
}

#[test]
fn a_process_with_no_descriptors_to_spare_gets_more_from_its_shim_or_is_not_restored() {
    on_each_driver(|rig| {
        let set_limit = |subject: &Subject, limit: usize| {
            let arguments = [format!("--pid={}", subject.pid), format!("--nofile={limit}:")];
            finish(rig.command("prlimit").args(arguments)).success();
        };
        let mut subjects = [rig.subject("model"), rig.subject_without_shim()];
        for subject in &subjects {
            rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
            set_limit(subject, subject.descriptors().len() + 8);
        }
        assert_eq!(rig.outside(subjects[0].pid, "restore unlock"), "0 0");
        let restore = format!("restore {}", subjects[1].pid);
        rig.cuwake(&restore).exits(3, &["open files", "prlimit"]);
        set_limit(&subjects[1], 1024);
        rig.cuwake(&restore).success();
        subjects.iter_mut().for_each(Subject::assert_intact);
    });
}

#[test]
fn a_sidecar_that_sees_no_gpu_relies_on_the_shim() {
    on_simulator(|rig| {
        let mut plain = rig.set("CUWAKE_SIM_MEMORY", "256MiB").subject("plain");
        let _split = rig.set("CUWAKE_SIM_QUIRKS", "mig").subject("split");
        let sidecar = |command: &str| {
            Some(finish(container(rig)?.arg(&*CUWAKE).args(command.split(' ')).env("LD_LIBRARY_PATH", "")))
        };
        let Some(checkpoint) = sidecar("checkpoint plain") else { return };
        checkpoint.success();
        sidecar("restore plain").unwrap().exits(0, &["the restore would wait"]);
        plain.assert_intact();
        sidecar("checkpoint split").unwrap().exits(3, &["split by MIG"]);
    });
}
