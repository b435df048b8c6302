//! The formats and types that the shim, the simulated driver and the command share. Nothing here may use the
//! command's dependencies.

pub mod cuda;
pub mod device;
pub mod digest;
pub mod helper;
pub mod idle;
pub mod journal;
mod memory;
mod notes;
pub mod opens;
pub mod packing;
pub mod page;
pub mod peer;
mod pieces;
pub mod protocol;
pub mod pushbuffer;
pub mod rm;
pub mod settings;
pub mod starts;
pub mod units;

/// Every property test runs from one fixed seed, so a failure repeats.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xc0da),
        failure_persistence: None,
        ..Default::default()
    }
}
