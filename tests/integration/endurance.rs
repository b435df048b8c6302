//! Many cycles, and commands killed at random moments.

use std::time::Instant;

use crate::rig::{MIB, on_each_driver, wait_until};
use crate::subject::Subject;

#[test]
fn killing_the_command_at_20_random_moments_loses_nothing() {
    on_each_driver(|rig| {
        let mut subject = rig.subject("model");
        subject.tell("count 2");
        let commands = ["checkpoint model", "restore model"];
        let lengths = commands.map(|command| {
            let started = Instant::now();
            rig.cuwake(command).success();
            started.elapsed()
        });
        let mut random = 0x5eed_u32;
        for which in [0, 1].repeat(10) {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let killed = rig.start_cuwake(commands[which]);
            std::thread::sleep(lengths[which].mul_f64(f64::from(random) / f64::from(u32::MAX)));
            drop(killed);
            wait_until("it is not locked", || rig.state(&subject) != "locked");
            rig.cuwake(commands[which]).success();
            if which == 1 {
                subject.assert_intact();
            }
        }
        subject.tell("stop");
    });
}

#[test]
fn many_cycles_under_load_keep_exact_counters_and_leak_nothing() {
    on_each_driver(|rig| {
        let mut subject = rig.launch("model");
        subject
            .tell("context 0")
            .tell(&format!("random {}", 3 * MIB))
            .tell(&format!("zeros {}", 4 * MIB))
            .tell("count 4");
        let cycles = 200;
        let run = |subject: &mut Subject, cycles| {
            for _ in 0..cycles {
                rig.cuwake("checkpoint model").success();
                rig.cuwake("restore model").success();
                subject.tell("check").tell("flip");
            }
            subject.settle();
            let mappings =
                std::fs::read_to_string(format!("/proc/{}/maps", subject.pid)).unwrap().lines().count();
            (subject.threads().len(), subject.descriptors().len(), mappings, subject.resident_bytes())
        };
        let (early, late) = (run(&mut subject, 10), run(&mut subject, cycles - 10));
        eprintln!(
            "threads, descriptors, mappings and bytes after 10 cycles: {early:?}; after {cycles}: {late:?}"
        );
        assert_eq!((late.0, late.1), (early.0, early.1));
        assert!(late.2 <= early.2 + 8 && late.3 <= early.3 + 4 * MIB);
        assert_eq!(rig.status("model")["last_cycle"]["number"], cycles);
        subject.tell("stop");
    });
}
