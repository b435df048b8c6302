//! What cuwake assumes of the driver, without the shim. On a GPU, these hold the simulator to the real thing.

use crate::rig::{MIB, on_each_driver, on_simulator};
use crate::subject::Subject;

#[test]
fn a_step_in_the_wrong_state_is_401_and_changes_nothing() {
    on_each_driver(|rig| {
        let mut subject = rig.subject_without_shim();
        assert_eq!(rig.outside(subject.pid, "checkpoint restore unlock state"), "401 401 401 running");
        assert_eq!(rig.outside(subject.pid, "lock lock restore state"), "0 401 401 locked");
        assert_eq!(rig.outside(subject.pid, "checkpoint checkpoint unlock state"), "0 401 401 checkpointed");
        assert_eq!(rig.outside(subject.pid, "restore state unlock state"), "0 locked 0 running");
        subject.assert_intact();
    });
}

#[test]
fn a_process_without_cuda_is_3_and_a_dead_one_is_304() {
    on_each_driver(|rig| {
        let mut subject = Subject::start(&mut rig.command(crate::rig::program("subject")));
        let pid = subject.ask("pid").parse().unwrap();
        assert_eq!(rig.outside(pid, "state"), "3");
        subject.tell("init");
        assert_eq!(rig.outside(pid, "lock checkpoint restore unlock"), "0 0 0 0");
        subject.finish();
        assert_eq!(rig.outside(pid, "state"), "304");
    });
}

#[test]
fn a_restore_onto_a_full_gpu_loses_the_process_for_good() {
    on_simulator(|rig| {
        let subject = rig.subject_without_shim();
        assert_eq!(rig.outside(subject.pid, "lock checkpoint"), "0 0");
        let mut neighbour = rig.subject_without_shim();
        neighbour.tell(&format!("leave {MIB}"));
        assert_eq!(rig.outside(subject.pid, "restore"), "2");
        neighbour.finish();
        assert_eq!(rig.outside(subject.pid, "restore unlock state"), "304 401 checkpointed");
    });
}

#[test]
fn an_ipc_importer_checkpoints_and_never_comes_back() {
    on_simulator(|rig| {
        let (mut exporter, mut importer) = (rig.subject_without_shim(), rig.subject_without_shim());
        importer.tell(&format!("import-ipc {}", exporter.ask("export")));
        assert_eq!(rig.outside(importer.pid, "lock checkpoint restore unlock"), "0 0 1 401");
        assert_eq!(rig.outside(exporter.pid, "lock checkpoint restore unlock"), "0 0 0 0");
    });
}

#[test]
fn after_the_staging_mmap_fails_only_unlock_works() {
    on_simulator(|rig| {
        let mut subject = rig.subject_without_shim();
        let _fault = rig.fault(&subject, "checkpoint-copy", "once 2");
        assert_eq!(rig.outside(subject.pid, "lock checkpoint checkpoint unlock"), "0 2 999 0");
        subject.assert_intact();
    });
}

#[test]
fn a_device_map_that_is_no_permutation_of_the_visible_gpus_is_1_and_loses_nothing() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_SIM_GPUS", "2").subject_without_shim();
        assert_eq!(
            rig.outside(subject.pid, "lock checkpoint restore-with-bad-map restore unlock"),
            "0 0 1 0 0"
        );
        subject.assert_intact();
    });
}
