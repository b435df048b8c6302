//! The CUDA types that describe memory, laid out as in `cuda.h`.

use std::ffi::c_int;

/// `CUmemLocation`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Location {
    kind: c_int,
    /// On the host, a NUMA node.
    pub device: c_int,
}

impl Location {
    const DEVICE: c_int = 1;
    const HOST: c_int = 2;
    const HOST_NUMA: c_int = 3;
    pub const ON_HOST: Self = Self { kind: Self::HOST, device: 0 };

    pub const fn of(device: c_int) -> Self {
        Self { kind: Self::DEVICE, device }
    }

    pub fn is_host(self) -> bool {
        matches!(self.kind, Self::HOST | Self::HOST_NUMA)
    }
}

/// `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryProperties {
    kind: c_int,
    pub handle_kinds: c_int,
    pub location: Location,
    windows_only: usize,
    compression: u8,
    pub is_rdma_capable: u8,
    pub usage: u16,
    reserved: [u8; 4],
}

impl MemoryProperties {
    /// `CUmemAllocationHandleType`.
    pub const DESCRIPTOR: c_int = 1;
    pub const FABRIC: c_int = 8;
    const PINNED: c_int = 1;
    const USED_FOR_TILES: u16 = 1;

    pub const fn on(device: c_int) -> Self {
        Self {
            kind: Self::PINNED,
            handle_kinds: 0,
            location: Location::of(device),
            windows_only: 0,
            compression: 0,
            is_rdma_capable: 0,
            usage: 0,
            reserved: [0; 4],
        }
    }

    /// False for memory that is not mapped at addresses, such as a sparse array's tiles.
    pub fn is_plain(&self) -> bool {
        self.kind == Self::PINNED && self.usage & Self::USED_FOR_TILES == 0
    }

    pub fn can_be_exported(&self) -> bool {
        self.handle_kinds & Self::DESCRIPTOR != 0
    }
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub rights: c_int,
}

impl Access {
    pub const NONE: c_int = 0;
    pub const READ_WRITE: c_int = 3;

    pub fn full(device: c_int) -> Self {
        Self { location: Location::of(device), rights: Self::READ_WRITE }
    }
}

/// `CUipcMemHandle` and `CUipcEventHandle`, which are passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    pub fn from_words(words: [u64; 8]) -> Self {
        Self(std::array::from_fn(|index| words[index / 8].to_le_bytes()[index % 8]))
    }

    pub fn words(&self) -> [u64; 8] {
        std::array::from_fn(|index| u64::from_le_bytes(self.0.as_chunks().0[index]))
    }
}

impl Default for IpcHandle {
    fn default() -> Self {
        Self([0; 64])
    }
}

const _: () = assert!(size_of::<MemoryProperties>() == 32 && size_of::<Access>() == 12);
