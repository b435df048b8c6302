//! What the status page can say about a process that its user should know.

/// Why something took a slower path, or went unwatched. The metrics show these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    EngineOff = 0,
    NoCheckpointApi = 1,
    ImportsNotRebound = 2,
    StagingNotSeen = 3,
    PoolUnavailable = 4,
    UnhookedWrites = 5,
    UnexpectedRelease = 6,
    HugetlbFellBack = 7,
    NoSocket = 8,
    UnwatchedCalls = 9,
    InternalError = 10,
    GateIncomplete = 11,
    DirectUnavailable = 12,
    DirectFellBack = 13,
    IpcRefused = 14,
    WaitsToReturn = 15,
    WaitsForMemory = 16,
    UntestedDriver = 17,
    WaitsForPeer = 18,
    SharedMemoryLost = 19,
    MulticastHidden = 20,
    HandleNeedsDirect = 21,
    CopyDamaged = 22,
    WakesByItself = 23,
}

impl Note {
    pub(super) const ALL: [Self; 24] = [
        Self::EngineOff,
        Self::NoCheckpointApi,
        Self::ImportsNotRebound,
        Self::StagingNotSeen,
        Self::PoolUnavailable,
        Self::UnhookedWrites,
        Self::UnexpectedRelease,
        Self::HugetlbFellBack,
        Self::NoSocket,
        Self::UnwatchedCalls,
        Self::InternalError,
        Self::GateIncomplete,
        Self::DirectUnavailable,
        Self::DirectFellBack,
        Self::IpcRefused,
        Self::WaitsToReturn,
        Self::WaitsForMemory,
        Self::UntestedDriver,
        Self::WaitsForPeer,
        Self::SharedMemoryLost,
        Self::MulticastHidden,
        Self::HandleNeedsDirect,
        Self::CopyDamaged,
        Self::WakesByItself,
    ];

    /// True if the driver did the copy alone.
    pub fn bypasses_pool(self) -> bool {
        matches!(
            self,
            Self::EngineOff | Self::ImportsNotRebound | Self::StagingNotSeen | Self::PoolUnavailable
        )
    }

    /// True if that happened, or the staged engine stood in for the direct one.
    pub fn slows_checkpoints(self) -> bool {
        self.bypasses_pool()
            || matches!(self, Self::GateIncomplete | Self::DirectUnavailable | Self::DirectFellBack)
    }

    /// As in `engine_off`.
    pub fn word(self) -> String {
        let name = format!("{self:?}");
        let part = |(at, letter): (usize, char)| {
            (at > 0 && letter.is_uppercase()).then_some('_').into_iter().chain(letter.to_lowercase())
        };
        name.char_indices().flat_map(part).collect()
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::EngineOff => "the driver copies alone, because CUWAKE_ENGINE is off",
            Self::NoCheckpointApi => "this driver has no checkpoint API; install driver 570 or later",
            Self::ImportsNotRebound => {
                "the driver copies alone, because libcuda's imports could not be rebound"
            }
            Self::StagingNotSeen => "the driver copied alone, because its staging buffer was not recognised",
            Self::PoolUnavailable => "the driver copied alone, because the kernel refused to map the pool",
            Self::UnhookedWrites => {
                "the driver did not write each byte of the image once through memcpy, so the pool is not reused"
            }
            Self::UnexpectedRelease => {
                "the driver gave its buffer up in an unknown way, so the pool is not reused"
            }
            Self::HugetlbFellBack => {
                "hugetlb pages could not be had, so ordinary pages are used; check vm.nr_hugepages and the cgroup's hugetlb limit"
            }
            Self::NoSocket => {
                "there is no control socket, so the process is driven from outside; check CUWAKE_RUNTIME_DIR"
            }
            Self::UnwatchedCalls => {
                "some of the program's CUDA calls were not watched, so shared or managed memory may go unseen"
            }
            Self::InternalError => {
                "the shim met an internal error and left a call to the driver; please report it"
            }
            Self::GateIncomplete => {
                "the staged engine stands in for the direct one, which could not gate every CUDA call; set CUWAKE_ENGINE before libcuda is loaded"
            }
            Self::DirectUnavailable => {
                "the staged engine stands in for the direct one, which could not be set up on this GPU; CUWAKE_LOG=info says why"
            }
            Self::DirectFellBack => {
                "the staged engine took the last checkpoint, because the direct one could not prepare it; CUWAKE_LOG=info says why"
            }
            Self::IpcRefused => {
                "cuIpcGetMemHandle failed, because the direct engine could not share its memory that way; set CUWAKE_ENGINE=staged"
            }
            Self::WaitsToReturn => {
                "its memory could not be put back on the GPU yet, so its CUDA calls wait; free GPU memory, and it carries on by itself"
            }
            Self::WaitsForMemory => {
                "its restore waits for GPU memory that another program holds; free some, and it carries on by itself"
            }
            Self::UntestedDriver => {
                "cuwake has not been tested with this driver, so the pool is cleared before each checkpoint"
            }
            Self::WaitsForPeer => {
                "its CUDA calls wait for memory that another process shares with it; restore that one, and it carries on by itself"
            }
            Self::SharedMemoryLost => {
                "memory that it had imported went with an exporter that died during a checkpoint, and using it is a CUDA error"
            }
            Self::MulticastHidden => {
                "its libraries were told that the GPU has no multicast, which a restore cannot bring back, so they use peer-to-peer copies"
            }
            Self::HandleNeedsDirect => {
                "it could not open memory from a process with the direct engine; start this one with `--engine direct` too"
            }
            Self::WakesByItself => "it was idle, and comes back at its next CUDA call",
            Self::CopyDamaged => {
                "some of its memory came back twice with other bytes than it left with, so it stays off the GPU; check the host's memory and the GPU"
            }
        }
    }
}

/// Memory that the driver cannot bring back. Each has this word of the page, which counts its live objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    IpcImport = 64,
    VmmImport = 65,
    Managed = 66,
    Multicast = 67,
    /// An allocation of the direct engine's that a network card may hold.
    Rdma = 68,
    GraphicsImport = 69,
    /// These three may hold the direct engine's memory. They are looked for when a command takes the lease.
    Peermem = 70,
    GdrCopy = 71,
    GpuDirectStorage = 63,
    /// The direct engine's imports, exports and host memory, which only it can bring back.
    Shared = 55,
    HostVmm = 56,
}

impl Hazard {
    pub const ALL: [Self; 11] = [
        Self::IpcImport,
        Self::VmmImport,
        Self::Managed,
        Self::Multicast,
        Self::Rdma,
        Self::GraphicsImport,
        Self::Peermem,
        Self::GdrCopy,
        Self::GpuDirectStorage,
        Self::Shared,
        Self::HostVmm,
    ];

    pub fn description(self) -> &'static str {
        match self {
            Self::IpcImport => "imported IPC memory",
            Self::VmmImport => "imported VMM memory",
            Self::Managed => "managed memory",
            Self::Multicast => "multicast memory",
            Self::Rdma => "memory exported for RDMA",
            Self::GraphicsImport => "an import from Vulkan or OpenGL",
            Self::Peermem => "memory that nvidia-peermem may have registered",
            Self::GdrCopy => "memory that GDRCopy may have registered",
            Self::GpuDirectStorage => "memory that GPUDirect Storage may have registered",
            Self::Shared => "memory that it shares with other processes or the CPU",
            Self::HostVmm => "host memory from the VMM API",
        }
    }
}
