//! Catches the program's CUDA calls: `watch` records what they do, and `gate` holds them.

pub mod gate;
pub mod gpus;
pub mod loader;
pub mod opens;
pub mod starts;
pub mod watch;
