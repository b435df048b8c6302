//! Requests to the resource manager in `nvidia.ko`, laid out as in NVIDIA's open kernel modules.

use std::ffi::c_ulong;

/// The whole `ioctl` numbers.
pub const ALLOCATE: c_ulong = 0xc030_462b;
pub const CONTROL: c_ulong = 0xc020_462a;
pub const FREE: c_ulong = 0xc010_4629;

/// The classes `NV01_MEMORY_LOCAL_USER`, `NV20_SUBDEVICE_0` and `KEPLER_CHANNEL_GROUP_A`.
pub const DEVICE_MEMORY: u32 = 0x40;
pub const SUBDEVICE: u32 = 0x2080;
pub const CHANNEL_GROUP: u32 = 0xa06c;

/// `NV2080_ENGINE_TYPE_GRAPHICS`, which also runs kernels.
pub const GRAPHICS_ENGINE: u32 = 1;
/// `NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE`.
pub const SET_PREEMPTION_MODE: u32 = 0x2080_1210;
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
    size: u32,
    pub status: u32,
}

impl Control {
    pub fn set_preemption_mode(client: u32, subdevice: u32, mode: &mut PreemptionMode) -> Self {
        let (parameters, size) = (std::ptr::from_mut(mode).cast(), size_of::<PreemptionMode>() as u32);
        Self {
            client,
            object: subdevice,
            command: SET_PREEMPTION_MODE,
            flags: 0,
            parameters,
            size,
            status: 0,
        }
    }
}

/// `NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PreemptionMode {
    pub flags: u32,
    pub channel_group: u32,
    graphics: u32,
    pub compute: u32,
    route: [u64; 2],
}

impl PreemptionMode {
    pub const SETS_COMPUTE: u32 = 1;

    pub fn new(channel_group: u32, compute: u32) -> Self {
        Self { flags: Self::SETS_COMPUTE, channel_group, graphics: 0, compute, route: [0; 2] }
    }
}

const _: () =
    assert!(size_of::<Allocation>() == 48 && size_of::<Control>() == 32 && size_of::<PreemptionMode>() == 32);
