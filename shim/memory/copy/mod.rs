//! Moving bytes between the driver's bounce buffers and the pool: the kernels, and the workers that run them.

mod filling;
mod job;
mod kernels;
mod trial;
mod workers;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::filling::Filling;
pub use self::kernels::Kernels;
pub use self::trial::Trial;
pub use self::workers::CopyWorkers;

const SMALL_PAGE: usize = 4096;
