//! Moving bytes between the driver's bounce buffers and the pool: the kernels, and the crew that runs them.

mod crew;
mod job;
mod kernels;
mod trial;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use crew::Crew;
pub use kernels::{Filling, Kernels};
pub use trial::Trial;

const SMALL_PAGE: usize = 4096;
