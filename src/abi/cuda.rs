//! The few CUDA types that cuwake needs, laid out as in `cuda.h`, and the driver's checkpoint API.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::num::NonZeroI32;
use std::str::FromStr;

use libloading::os::unix::Library;

pub use super::memory::{Access, IpcHandle, Location, MemoryProperties};

pub const LIBRARY: &str = "libcuda.so.1";
pub const NVML_LIBRARY: &str = "libnvidia-ml.so.1";
/// Set in the processes of a driver job, which `cuda-checkpoint --launch-job` starts.
pub const JOB_VARIABLE: &str = "CUDA_CHECKPOINT_JOB_FILE";
/// What `cuDriverGetVersion` says for driver 580, the one on which the shim has been tested.
pub const TESTED_VERSION: c_int = 13_000;

/// Tells one job from another by its `JOB_VARIABLE`, and is never 0. It is FNV-1a, since releases must agree on it.
pub fn job_id(file: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    file.trim_ascii().iter().fold(0xcbf2_9ce4_8422_2325, mix) | 1
}

/// `CUresult`.
pub type Code = c_int;

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaError(NonZeroI32);

macro_rules! errors {
    ($($name:ident = $code:literal),+ $(,)?) => {
        impl CudaError {
            $(pub const $name: Self = Self(NonZeroI32::new($code).unwrap());)+

            fn name(self) -> Option<&'static str> {
                match self.code() { $($code => Some(stringify!($name)),)+ _ => None }
            }
        }
    };
}

errors!(
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    ALREADY_MAPPED = 208,
    OPERATING_SYSTEM = 304,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    PEER_ACCESS_NOT_ENABLED = 705,
    CONTEXT_IS_DESTROYED = 709,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_NOT_READY = 802,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    UNKNOWN = 999,
);

impl CudaError {
    pub fn code(self) -> Code {
        self.0.get()
    }
}

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "CUDA_ERROR_{name} ({})", self.0),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

impl std::error::Error for CudaError {}

pub fn check(code: Code) -> Result<(), CudaError> {
    NonZeroI32::new(code).map_or(Ok(()), |code| Err(CudaError(code)))
}

pub fn code_of<T>(result: Result<T, CudaError>) -> Code {
    result.map_or_else(CudaError::code, |_| 0)
}

/// `CUprocessState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running = 0,
    Locked = 1,
    Checkpointed = 2,
    Failed = 3,
    Checkpointing = 4,
    Restoring = 5,
}

impl State {
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::Running, Self::Locked, Self::Checkpointed, Self::Failed, Self::Checkpointing, Self::Restoring]
            .into_iter()
            .find(|state| *state as u64 == number)
    }

    pub fn word(self) -> &'static str {
        ["running", "locked", "checkpointed", "failed", "checkpointing", "restoring"][self as usize]
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

/// A GPU's `CUuuid`, shown as `nvidia-smi -L` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (index, byte) in self.0.iter().enumerate() {
            write!(f, "{}{byte:02x}", if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" })?;
        }
        Ok(())
    }
}

impl FromStr for Uuid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().to_ascii_lowercase().trim_start_matches("gpu-").replace('-', "");
        let well_formed = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        let value = u128::from_str_radix(&digits, 16).ok().filter(|_| well_formed);
        value
            .map(|value| Self(value.to_be_bytes()))
            .ok_or_else(|| format!("{text:?} is not a GPU's UUID; `nvidia-smi -L` lists them"))
    }
}

/// `CUcheckpointGpuPair`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct GpuPair {
    pub old: Uuid,
    pub new: Uuid,
}

/// Where `gpu` ends up under `device_map`.
pub fn mapped(gpu: Uuid, device_map: &[GpuPair]) -> Uuid {
    device_map.iter().find(|pair| pair.old == gpu).map_or(gpu, |pair| pair.new)
}

/// `CUcheckpointLockArgs`. Zeroed, it also serves for checkpoint and unlock.
#[derive(Default)]
#[repr(C, align(8))]
pub struct LockArgs {
    pub timeout_ms: u32,
    reserved: [u32; 15],
}

/// `CUcheckpointRestoreArgs`.
#[repr(C)]
pub struct RestoreArgs {
    pub pairs: *const GpuPair,
    pub pair_count: u32,
    reserved: [u32; 13],
}

const _: () = assert!(size_of::<LockArgs>() == 64 && size_of::<RestoreArgs>() == 64);
const _: () = assert!(size_of::<GpuPair>() == 32 && std::mem::offset_of!(RestoreArgs, pair_count) == 8);

/// One call of the checkpoint API that changes a process's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A timeout of 0 waits for ever.
    Lock {
        timeout_ms: u32,
    },
    Checkpoint,
    Restore {
        device_map: Vec<GpuPair>,
    },
    Unlock,
}

impl Step {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Lock { .. } => "lock",
            Self::Checkpoint => "checkpoint",
            Self::Restore { .. } => "restore",
            Self::Unlock => "unlock",
        }
    }

    pub fn starts_from(&self) -> State {
        match self {
            Self::Lock { .. } => State::Running,
            Self::Checkpoint | Self::Unlock => State::Locked,
            Self::Restore { .. } => State::Checkpointed,
        }
    }

    /// True if the driver gives a process up for good when this step fails with `error`, although it goes on calling
    /// it checkpointed.
    pub fn is_lost_by(&self, error: CudaError) -> bool {
        let Self::Restore { device_map } = self else { return false };
        // With a device map, "invalid value" may be about the map.
        matches!(error, CudaError::OUT_OF_MEMORY | CudaError::OPERATING_SYSTEM | CudaError::NOT_SUPPORTED)
            || (error == CudaError::INVALID_VALUE && device_map.is_empty())
    }

    pub fn leads_to(&self) -> State {
        match self {
            Self::Lock { .. } | Self::Restore { .. } => State::Locked,
            Self::Checkpoint => State::Checkpointed,
            Self::Unlock => State::Running,
        }
    }
}

type Action = unsafe extern "C" fn(c_int, *const c_void) -> Code;
type Query = unsafe extern "C" fn(c_int, *mut c_int) -> Code;

/// `cuCheckpointProcess*`. Each call works on the caller's pid or another's, and none needs `cuInit`.
#[derive(Clone, Copy)]
pub struct CheckpointApi {
    lock: Action,
    checkpoint: Action,
    restore: Action,
    unlock: Action,
    state: Query,
    restore_thread: Query,
}

impl CheckpointApi {
    /// `None` for a driver older than 570.
    pub fn find(libcuda: &'static Library) -> Option<Self> {
        // SAFETY: the types are those of cuda.h, and the library stays loaded for ever.
        unsafe {
            Some(Self {
                lock: *libcuda.get(b"cuCheckpointProcessLock\0").ok()?,
                checkpoint: *libcuda.get(b"cuCheckpointProcessCheckpoint\0").ok()?,
                restore: *libcuda.get(b"cuCheckpointProcessRestore\0").ok()?,
                unlock: *libcuda.get(b"cuCheckpointProcessUnlock\0").ok()?,
                state: *libcuda.get(b"cuCheckpointProcessGetState\0").ok()?,
                restore_thread: *libcuda.get(b"cuCheckpointProcessGetRestoreThreadId\0").ok()?,
            })
        }
    }

    pub fn take(&self, step: &Step, pid: i32) -> Result<(), CudaError> {
        fn call<Args>(action: Action, pid: i32, mut args: Args) -> Result<(), CudaError> {
            // SAFETY: `args` is the 64-byte struct that `action` takes, and outlives the call.
            check(unsafe { action(pid, (&raw mut args).cast()) })
        }
        match step {
            &Step::Lock { timeout_ms } => {
                call(self.lock, pid, LockArgs { timeout_ms, ..LockArgs::default() })
            }
            Step::Checkpoint => call(self.checkpoint, pid, LockArgs::default()),
            Step::Unlock => call(self.unlock, pid, LockArgs::default()),
            Step::Restore { device_map } => {
                let pairs = if device_map.is_empty() { std::ptr::null() } else { device_map.as_ptr() };
                call(
                    self.restore,
                    pid,
                    RestoreArgs { pairs, pair_count: device_map.len() as u32, reserved: [0; 13] },
                )
            }
        }
    }

    /// Waits while a step is under way in that process.
    pub fn state(&self, pid: i32) -> Result<State, CudaError> {
        State::from_number(Self::ask(self.state, pid)? as u64).ok_or(CudaError::UNKNOWN)
    }

    pub fn restore_thread(&self, pid: i32) -> Result<i32, CudaError> {
        Self::ask(self.restore_thread, pid)
    }

    fn ask(query: Query, pid: i32) -> Result<i32, CudaError> {
        let mut answer = 0;
        // SAFETY: both queries write one int.
        check(unsafe { query(pid, &mut answer) }).map(|()| answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uuids_round_trip_in_nvidia_smi_form() {
        let text = "GPU-00112233-4455-6677-8899-aabbccddeeff";
        let uuid: Uuid = text.parse().unwrap();
        assert_eq!((uuid.0[1], uuid.0[15]), (0x11, 0xff));
        assert_eq!(uuid.to_string(), text);
        assert_eq!(text[4..].to_uppercase().parse(), Ok(uuid));
        for bad in ["0", "GPU-0011", "+0112233445566778899aabbccddeeff"] {
            assert!(bad.parse::<Uuid>().is_err(), "{bad}");
        }
    }
}
