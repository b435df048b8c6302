//! Requests to the resource manager in `nvidia.ko`, laid out as in NVIDIA's open kernel modules.

use std::ffi::c_ulong;

/// The whole `ioctl` numbers.
pub const ALLOCATE: c_ulong = 0xc030_462b;
pub const CONTROL: c_ulong = 0xc020_462a;
pub const FREE: c_ulong = 0xc010_4629;
/// Readies an object, which is its third word, for the `mmap` that follows.
pub const MAP: c_ulong = 0xc038_464e;

/// The classes `NV01_MEMORY_LOCAL_USER` and `KEPLER_CHANNEL_GROUP_A`.
pub const DEVICE_MEMORY: u32 = 0x40;
pub const CHANNEL_GROUP: u32 = 0xa06c;
/// `HOPPER_CHANNEL_GPFIFO_A` and `HOPPER_USERMODE_A`.
pub const CHANNEL: u32 = 0xc86f;
pub const DOORBELL_PAGE: u32 = 0xc661;
pub const DOORBELL_PAGE_BYTES: usize = 0x1_0000;

/// `NV2080_ENGINE_TYPE_GRAPHICS`, which also runs kernels.
pub const GRAPHICS_ENGINE: u32 = 1;
/// `NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE`. Its words are flags, a channel group, and the modes of graphics
/// and of compute.
pub const SET_PREEMPTION_MODE: u32 = 0x2080_1210;
/// `NV83DE_CTRL_CMD_DEBUG_SET_EXCEPTION_MASK` and `NVA06C_CTRL_CMD_SET_TIMESLICE`.
pub const SET_EXCEPTION_MASK: u32 = 0x83de_0309;
pub const SET_TIME_SLICE: u32 = 0xa06c_0103;
/// `NVA06C_CTRL_CMD_GPFIFO_SCHEDULE` and `NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN`.
pub const SCHEDULE: u32 = 0xa06c_0101;
pub const GET_TOKEN: u32 = 0xc36f_0108;
/// `NV_ERR_NO_MEMORY`.
pub const NO_MEMORY: u32 = 0x51;

/// `NVOS64_PARAMETERS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Allocation {
    pub client: u32,
    pub parent: u32,
    /// With 0, the kernel picks one.
    pub handle: u32,
    pub class: u32,
    pub parameters: *mut u32,
    unused: [u32; 4],
    pub status: u32,
    padding: u32,
}

impl Allocation {
    pub fn new(client: u32, parent: u32, handle: u32, class: u32, parameters: *mut u32) -> Self {
        Self { client, parent, handle, class, parameters, unused: [0; 4], status: 0, padding: 0 }
    }
}

/// `NVOS54_PARAMETERS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Control {
    pub client: u32,
    pub object: u32,
    pub command: u32,
    flags: u32,
    pub parameters: *mut u32,
    pub size: u32,
    pub status: u32,
}

impl Control {
    pub fn new<T: ?Sized>(client: u32, object: u32, command: u32, parameters: &mut T) -> Self {
        let (size, parameters) = (size_of_val(parameters) as u32, std::ptr::from_mut(parameters).cast());
        Self { client, object, command, flags: 0, parameters, size, status: 0 }
    }
}

/// The start of `NV_CHANNEL_ALLOC_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Channel {
    error_memory: u32,
    ring_memory: u32,
    /// The driver maps it for the CPU at the same address.
    pub ring: u64,
    pub entries: u32,
    unused: [u32; 3],
    controls_memory: [u32; 8],
    controls_offset: u64,
}

impl Channel {
    /// With its control words after its ring.
    pub fn new(ring: u64, entries: u32) -> Self {
        let (error_memory, ring_memory, unused, controls_memory) = Default::default();
        let controls_offset = 8 * u64::from(entries);
        Self { error_memory, ring_memory, ring, entries, unused, controls_memory, controls_offset }
    }

    /// As driver 580 lays out the first channel of a context, whose memory is mapped at a multiple of 2 MiB.
    pub fn has_controls_after_ring(&self) -> bool {
        self.controls_memory[0] == self.ring_memory
            && self.controls_offset == self.ring % (2 << 20) + 8 * u64::from(self.entries)
    }
}

const _: () = assert!(std::mem::offset_of!(Channel, controls_offset) == 64);
const _: () = assert!(size_of::<Allocation>() == 48 && size_of::<Control>() == 32);
