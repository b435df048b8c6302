//! Why a step failed on one member.

use std::fmt;

use crate::abi::cuda::CudaError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepError {
    Driver(CudaError),
    /// The driver has given the process up.
    Lost(CudaError),
    /// The direct engine's part of the step failed, which loses nothing.
    Direct(CudaError),
    Exited,
    NotPermitted,
    NoAnswer,
    /// The socket failed, with this `errno`.
    Disconnected(i32),
    NoThread,
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Driver(error) => write!(f, "the driver answered {error}"),
            Self::Lost(CudaError::OUT_OF_MEMORY) => f.write_str(
                "it is lost: the GPU was too full, and the driver never recovers from that; restart it",
            ),
            Self::Lost(CudaError::OPERATING_SYSTEM) => f.write_str(
                "it is lost: an earlier restore failed, and the driver never recovers from that; restart it",
            ),
            Self::Lost(CudaError::INVALID_VALUE) => f.write_str(
                "it is lost: the driver refused its image, as it does for imported IPC memory; restart it",
            ),
            Self::Lost(error) => {
                write!(f, "it is lost: the driver answered {error} and has given it up; restart it")
            }
            Self::Direct(error) => write!(f, "the direct engine could not move its memory: {error}"),
            Self::NoThread => f.write_str("this command cannot start a thread; raise its limit on processes"),
            Self::Disconnected(errno) => write!(
                f,
                "its socket failed: {}; it may still finish, so see `cuwake status`",
                std::io::Error::from_raw_os_error(errno)
            ),
            Self::Exited => f.write_str("target exited"),
            Self::NotPermitted => f.write_str("no permission to reach it; run this as its user or as root"),
            Self::NoAnswer => f.write_str("no answer in time; it may still finish, so see `cuwake status`"),
        }
    }
}
