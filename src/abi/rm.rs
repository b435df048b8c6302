//! Requests to the resource manager in `nvidia.ko`, laid out as in NVIDIA's open kernel modules.

use std::ffi::c_ulong;

/// The whole `ioctl` numbers.
pub const ALLOCATE: c_ulong = 0xc030_462b;
pub const CONTROL: c_ulong = 0xc020_462a;
pub const FREE: c_ulong = 0xc010_4629;

/// The classes `NV01_MEMORY_LOCAL_USER` and `KEPLER_CHANNEL_GROUP_A`.
pub const DEVICE_MEMORY: u32 = 0x40;
pub const CHANNEL_GROUP: u32 = 0xa06c;
/// The channels of Volta to Hopper.
pub const CHANNELS: [u32; 4] = [0xc36f, 0xc46f, 0xc56f, 0xc86f];

/// `NV2080_ENGINE_TYPE_GRAPHICS`, which also runs kernels.
pub const GRAPHICS_ENGINE: u32 = 1;
/// `NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE`. Its words are flags, a channel group, and the modes of graphics
/// and of compute.
pub const SET_PREEMPTION_MODE: u32 = 0x2080_1210;
/// `NV83DE_CTRL_CMD_DEBUG_SET_EXCEPTION_MASK` and `NVA06C_CTRL_CMD_SET_TIMESLICE`.
pub const SET_EXCEPTION_MASK: u32 = 0x83de_0309;
pub const SET_TIME_SLICE: u32 = 0xa06c_0103;
/// `NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS`. Taking their group off the schedule does not stop them.
pub const DISABLE_CHANNELS: u32 = 0x2080_110b;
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
    unused: [u32; 2],
    /// The driver maps it for the CPU at the same address.
    pub ring: u64,
    pub entries: u32,
}

impl Channel {
    pub fn new(ring: u64, entries: u32) -> Self {
        Self { unused: [0; 2], ring, entries }
    }
}

/// `NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS`.
#[repr(C)]
pub struct DisableChannels {
    /// 0 enables them again.
    pub disables: u32,
    pub count: u32,
    unused: [u64; 2],
    clients: [u32; 64],
    pub channels: [u32; 64],
}

impl DisableChannels {
    pub fn new(disables: bool, client: u32, handles: impl Iterator<Item = u32>) -> Self {
        let mut channels = [0; 64];
        let count = channels.iter_mut().zip(handles).map(|(place, handle)| *place = handle).count() as u32;
        Self { disables: disables.into(), count, unused: [0; 2], clients: [client; 64], channels }
    }
}

const _: () = assert!(size_of::<DisableChannels>() == 536);
const _: () = assert!(size_of::<Allocation>() == 48 && size_of::<Control>() == 32);
