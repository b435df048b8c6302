//! The real shim and command, end to end. `docs/testing.md` says how to choose the driver.

mod rig;
mod subject;

mod commands;
mod control_socket;
mod cycles;
mod driver_contract;
mod host_process;
