//! The operations on a target: launch, checkpoint, restore, swap and status. They take plain options, return plain
//! reports and print nothing.

pub mod cache;
pub mod checks;
pub mod cycle;
pub mod embedded;
pub mod helper;
pub mod idle;
pub mod launch;
pub mod observer;
pub mod options;
pub mod progress;
pub mod report;
pub mod single;
pub mod status;
pub mod stored;
pub mod swap;
pub mod transaction;
