//! The direct engine packs numbers without losing a bit, and checks what it brings back.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use cuwake::abi::page::Field;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use crate::direct::DATA;
use crate::parking::{park, store};
use crate::rig::{MIB, Rig, number, on_each_driver, on_simulator};
use crate::subject::Subject;

const WEIGHTS: u64 = 64 * MIB;

fn with_weights(rig: &Rig) -> Subject {
    let mut subject = rig.direct_subject("model");
    subject.tell(&format!("weights {WEIGHTS}"));
    subject
}

fn checkpoint(rig: &Rig) -> Value {
    rig.cuwake("checkpoint model --json").json()["processes"][0].take()
}

#[test]
fn weights_are_packed_once_and_noise_is_not() {
    on_each_driver(|rig| {
        let mut subject = with_weights(rig);
        for unchanged in [0, DATA + WEIGHTS] {
            let report = checkpoint(rig);
            assert_eq!(number(&report["unchanged_bytes"]), unchanged);
            // The last block of one allocation is nearly all zeros.
            let saved = number(&report["saved_by_packing_bytes"]);
            assert!((WEIGHTS * 28 / 100..WEIGHTS * 32 / 100 + 4 * MIB).contains(&saved), "{saved}");
            assert!(subject.page().get(Field::BlockCacheBytes) <= DATA + WEIGHTS * 72 / 100);
            rig.cuwake("restore model").success();
            subject.tell("check");
        }
        assert!(rig.cuwake("status model").success().stdout.contains("packing saved"));
        assert_eq!((subject.page().get(Field::BlocksCopiedAgain), subject.stderr()), (0, String::new()));
    });
}

#[test]
fn packed_blocks_go_to_a_store_as_they_are_and_only_once() {
    on_simulator(|rig| {
        store(rig);
        let mut subject = rig.direct_subject("model");
        let mut unchanged = 0;
        for _ in 0..2 {
            unchanged = park(rig);
            rig.cuwake("restore model").success();
        }
        subject.tell(&format!("weights {WEIGHTS}"));
        for most in [WEIGHTS * 72 / 100 + 2 * MIB, MIB] {
            let written = park(rig);
            assert!(written <= unchanged + most, "{written} against {unchanged}");
            rig.cuwake("restore model").success();
            subject.tell("check");
        }
    });
}

/// Numbers of this width whose exponents fall away from `top`. One in `rarity` is an infinity or no number, and as many
/// are denormal or any bits at all.
fn numbers((width, mantissa): (u32, u32), top: u32, rarity: u64, bytes: usize) -> Vec<u8> {
    let all_ones = (1 << (width - 1 - mantissa)) - 1;
    let mut random = blake3::Hasher::new().update(&bytes.to_le_bytes()).finalize_xof();
    let mut dice = vec![0; bytes * 8];
    random.fill(&mut dice);
    let value = |dice: &[u8; 8]| {
        let dice = u64::from_le_bytes(*dice);
        let exponent = match (dice >> 40) % rarity {
            0 => all_ones,
            1 => 0,
            2 => (dice >> 32) as u32 & all_ones,
            _ => (top & all_ones).saturating_sub((dice >> 16).trailing_zeros()),
        };
        let bits = dice as u32 & !(all_ones << mantissa) | exponent << mantissa;
        bits.to_le_bytes().into_iter().take(width as usize / 8)
    };
    dice.as_chunks().0.iter().flat_map(value).take(bytes).collect()
}

#[test]
fn every_bit_of_any_numbers_comes_back_from_the_gpu_s_own_unpacking() {
    on_each_driver(|rig| {
        let mut subject = rig.set("CUWAKE_ENGINE", "direct").launch("model");
        subject.tell("context 0");
        let forms = proptest::sample::select(vec![(16, 7), (16, 10), (8, 3), (8, 2)]);
        let run = (forms, 0..256u32, 4..600u64, 1..3usize << 20, prop_oneof![Just(0usize), 0..100_000usize]);
        let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() });
        let (path, mut saved) = (rig.dir.path().join("numbers"), 0);
        for _ in 0..if rig.simulated { 5 } else { 20 } {
            let runs = proptest::collection::vec(&run, 1..5).new_tree(&mut runner).unwrap().current();
            let bytes =
                |&(form, top, rarity, length, zeros)| [numbers(form, top, rarity, length), vec![0; zeros]];
            fs::write(&path, runs.iter().flat_map(bytes).collect::<Vec<_>>().concat()).unwrap();
            subject.ask(&format!("upload {}", path.display()));
            saved += number(&checkpoint(rig)["saved_by_packing_bytes"]);
            rig.cuwake("restore model").success();
            subject.tell(&format!("compare {}", path.display()));
        }
        assert!(saved > 4 * MIB && subject.page().get(Field::BlocksCopiedAgain) == 0);
    });
}

#[test]
fn a_gpu_that_is_filled_to_the_last_block_needs_no_room_to_pack_or_unpack() {
    on_each_driver(|rig| {
        let mut subject = with_weights(rig.set("CUWAKE_SIM_MEMORY", "200MiB"));
        subject.tell(if rig.simulated { "leave 0" } else { "fill-in-pieces" });
        for flags in ["--keep-context", "", ""] {
            rig.cuwake(&format!("checkpoint model {flags}")).success();
            rig.cuwake("restore model").success();
            subject.assert_intact();
        }
    });
}

#[test]
fn inspect_finds_bytes_in_packed_blocks_and_across_them() {
    on_simulator(|rig| {
        let (mut subject, path) = (rig.direct_subject("model"), rig.dir.path().join("numbers"));
        let bytes = numbers((16, 7), 120, 1000, 4 * MIB as usize);
        fs::write(&path, &bytes).unwrap();
        let address: u64 = subject.ask(&format!("upload {}", path.display())).parse().unwrap();
        for flags in ["--keep-context", ""] {
            rig.cuwake(&format!("checkpoint model {flags}")).success();
            for offset in [1001, 2 * MIB - 5] {
                let hex: String =
                    bytes[offset as usize..][..16].iter().map(|byte| format!("{byte:02x}")).collect();
                let found = rig.cuwake(&format!("inspect model --json --find {hex}")).json();
                let image = found["images"].as_array().unwrap().last().unwrap();
                assert_eq!(image["gpu_matches"], serde_json::json!([address + offset]));
                assert_eq!((&image["matches"], &image["match_count"]), (&serde_json::json!([]), &1.into()));
            }
        }
    });
}

#[test]
fn a_block_that_arrives_wrong_is_copied_again() {
    on_simulator(|rig| {
        let mut subject = with_weights(rig);
        // The GPU's unpacking may always be wrong, since the second try does without it.
        let flips = (0..52).step_by(7).map(|spared| ("flip-bit", format!("once 1 {spared}")));
        for (call, action) in flips.chain([("unpack", "error 1".to_owned())]) {
            checkpoint(rig);
            let before = subject.page().get(Field::BlocksCopiedAgain);
            let fault = rig.fault(&subject, call, &action);
            rig.cuwake("restore model").success();
            assert!(fault.is_spent() || call == "unpack", "{action}");
            drop(fault);
            assert!(subject.page().get(Field::BlocksCopiedAgain) > before, "{call} {action}");
            subject.tell("check");
        }
    });
}

#[test]
fn a_damaged_copy_never_reaches_the_program_and_is_kept() {
    on_simulator(|rig| {
        let mut subject = with_weights(rig);
        let memory =
            File::options().read(true).write(true).open(format!("/proc/{}/mem", subject.pid)).unwrap();
        for (flags, offset) in [("", MIB), ("--keep-context", DATA + MIB)] {
            rig.cuwake(&format!("checkpoint model {flags}")).success();
            let images = rig.cuwake("inspect model --json").json();
            let address = number(&images["images"].as_array().unwrap().last().unwrap()["address"]) + offset;
            let flip = || {
                let mut byte = [0];
                memory.read_exact_at(&mut byte, address).unwrap();
                memory.write_all_at(&[byte[0] ^ 1], address).unwrap();
            };
            flip();
            rig.cuwake("restore model").exits(1, &["came back twice", "checkpointed, as before"]);
            assert!(rig.status("model")["notes"].to_string().contains("came back twice"));
            flip();
            rig.cuwake("restore model").success();
            subject.tell("check");
            assert_eq!(rig.status("model")["notes"], serde_json::json!([]));
        }
    });
}

#[test]
fn a_block_that_changes_or_does_not_unpack_fails_the_checkpoint_and_not_the_restore() {
    on_simulator(|rig| {
        let mut subject = with_weights(rig);
        for (call, wrong_words) in [("pack", "0"), ("flip-bit", "1")] {
            let _fault =
                rig.fault(subject.tell("refill").tell(&format!("weights {WEIGHTS}")), call, "once 1 3");
            rig.cuwake("checkpoint model").exits(1, &["changed while it was copied", "running, as before"]);
            assert_eq!(subject.ask("check"), wrong_words);
        }
        rig.cycle(subject.tell("refill"));
    });
}
