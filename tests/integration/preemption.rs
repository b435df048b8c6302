//! A restored process still takes turns on the GPU in the middle of a kernel.

use std::time::{Duration, Instant};

use crate::rig::{on_real_gpu, on_simulator};

#[test]
fn the_shim_turns_preemption_back_on_whoever_restores() {
    on_simulator(|rig| {
        let all = [
            (rig.subject_without_shim(), false),
            (rig.subject("staged"), true),
            (rig.direct_subject("direct"), true),
        ];
        for (mut subject, is_preemptible) in all {
            for is_from_outside in [false, true] {
                if is_from_outside {
                    rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
                    assert_eq!(rig.outside(subject.pid, "restore unlock"), "0 0");
                } else {
                    rig.cycle(&mut subject);
                }
                rig.record_events();
                subject.tell("queue-spin 1").tell("sync");
                assert_eq!(
                    rig.events().iter().any(|event| event.ends_with("blocked-the-gpu")),
                    !is_preemptible
                );
            }
        }
    });
}

#[test]
fn nccl_s_ranks_on_one_gpu_are_refused_only_where_it_cannot() {
    for (quirks, driver) in [("", "580"), ("hidden-channels", "580"), ("", "610")] {
        on_simulator(|rig| {
            rig.set("NCCL_MULTI_RANK_GPU_ENABLE", "1")
                .set("CUWAKE_SIM_QUIRKS", quirks)
                .set("CUWAKE_SIM_DRIVER", driver);
            let mut first = rig.subject("ranks");
            let second = first.spawn(rig).loaded_on(0);
            let mut ranks = [first, second];
            if (quirks, driver) == ("", "580") {
                rig.cuwake("checkpoint ranks").success();
                rig.cuwake("restore ranks").success();
            } else {
                rig.cuwake("checkpoint ranks").exits(3, &["compute preemption", "give each rank a GPU"]);
            }
            ranks.iter_mut().for_each(|rank| rank.assert_intact());
        });
    }
}

#[test]
fn a_neighbour_does_not_wait_for_a_restored_process_s_kernel() {
    // Well short of the time after which the GPU gives a context up.
    const KERNEL: Duration = Duration::from_secs(2);
    on_real_gpu(|rig| {
        let mut neighbour = rig.subject_without_shim();
        for mut subject in [rig.subject("staged"), rig.direct_subject("direct")] {
            rig.cycle(&mut subject);
            let launched = Instant::now();
            subject.tell(&format!("spin {}", KERNEL.as_millis()));
            neighbour.assert_intact();
            assert!(launched.elapsed() < KERNEL);
            subject.assert_intact();
        }
    });
}
