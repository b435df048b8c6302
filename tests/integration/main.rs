//! The real shim and command, end to end. `docs/testing.md` says how to choose the driver.

mod bucket;
mod http;
mod port;
mod rig;
mod subject;

mod build_script;
mod commands;
mod control_socket;
mod criu;
mod cuda_checkpoint;
mod cycles;
mod direct;
mod direct_faults;
mod direct_gate;
mod doctor;
mod driver_contract;
mod endurance;
mod frameworks;
mod host_process;
mod inspect;
mod metrics;
mod parking;
mod refusals;
mod s3;
mod s3_faults;
mod serve;
mod snapshot_faults;
mod snapshots;
mod stores;
mod swap;
mod trace;
mod transaction;
