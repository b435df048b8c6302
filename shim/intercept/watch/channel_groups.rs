//! Follows the channel groups in which the driver runs kernels, one for each context. A restore makes each again under
//! its old handle.
//!
//! This runs on the restore thread too, so it neither allocates nor waits long there.

use std::cell::Cell;
use std::ffi::{c_int, c_ulong, c_void};

use parking_lot::Mutex;

use super::pushes::{Padded, Pushes};
use crate::abi::cuda::CudaError;
use crate::abi::rm::{self, Allocation, Channel, Control, DisableChannels};

const MOST_GROUPS: usize = 32;
const MOST_TRIES: usize = 100_000;
/// The limit of `CUDA_DEVICE_MAX_CONNECTIONS`.
const MOST_CHANNELS: usize = 32;
/// The requests from the setting of the mode to the end of a context's creation, with some to spare.
const MOST_LOOKS: u32 = 16;

pub type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

#[derive(Clone, Copy)]
pub struct ChannelGroup {
    pub handle: u32,
    /// From a restore until `finish_restore`.
    is_restored: bool,
    /// Whether `find_restored` has returned it before, and so it may have been left stopped.
    pub was_tried: bool,
    ioctl: Ioctl,
    descriptor: c_int,
    client: u32,
    /// What the driver set when it made the group: its debugger's exception mask, its preemption mode and its time slice.
    settings: [Option<Setting>; 3],
    trap_handler: Option<[Padded; 3]>,
    /// With their handles.
    channels: [Option<(u32, Channel)>; MOST_CHANNELS],
}

/// A control that can be made again.
#[derive(Clone, Copy)]
struct Setting {
    object: u32,
    command: u32,
    parameters: [u32; 8],
    size: u32,
}

thread_local! {
    /// It names no group, and comes just before the mode.
    static LAST_MASK: Cell<Option<Setting>> = const { Cell::new(None) };
    /// The group that this thread is making, and after how many more requests to look for its trap handler.
    static NEW_GROUP: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
}

static GROUPS: Mutex<[Option<ChannelGroup>; MOST_GROUPS]> = Mutex::new([None; MOST_GROUPS]);

/// # Safety
/// `ioctl` must just have succeeded with the rest.
pub unsafe fn after_ioctl(
    ioctl: Ioctl,
    descriptor: c_int,
    request: c_ulong,
    arguments: *const c_void,
    is_restore_thread: bool,
) {
    let change = |handle: u32, change: &dyn Fn(&mut Option<ChannelGroup>)| {
        // Whoever holds the lock may have been stopped by CRIU.
        let try_lock = || {
            (0..MOST_TRIES).find_map(|tries| {
                (tries > 0).then(std::thread::yield_now);
                GROUPS.try_lock()
            })
        };
        let Some(mut groups) = (if is_restore_thread { try_lock() } else { Some(GROUPS.lock()) }) else {
            return;
        };
        let own = groups.iter().position(|it| it.as_ref().is_some_and(|it| it.handle == handle));
        own.or_else(|| groups.iter().position(Option::is_none)).inspect(|place| change(&mut groups[*place]));
    };
    // SAFETY: the caller's promise. A request whose status is 0 has had the parameters of its class or command.
    unsafe {
        if request == rm::ALLOCATE
            && let Allocation { client, parent, handle, class, parameters, status: 0, .. } =
                arguments.cast::<Allocation>().read_unaligned()
            && !parameters.is_null()
        {
            if class == rm::CHANNEL_GROUP && parameters.add(3).read_unaligned() == rm::GRAPHICS_ENGINE {
                change(handle, &|place| {
                    let old = place.filter(|_| is_restore_thread);
                    let (settings, trap_handler) =
                        old.map_or(([None; 3], None), |old| (old.settings, old.trap_handler));
                    let (is_restored, channels) = (is_restore_thread, [None; MOST_CHANNELS]);
                    *place = Some(ChannelGroup {
                        handle,
                        is_restored,
                        was_tried: false,
                        ioctl,
                        descriptor,
                        client,
                        settings,
                        trap_handler,
                        channels,
                    });
                });
            } else if rm::CHANNELS.contains(&class) {
                let channel = parameters.cast::<Channel>().read_unaligned();
                change(parent, &|place| {
                    let mut channels = place.iter_mut().flat_map(|group| &mut group.channels);
                    channels
                        .find(|it| it.is_none())
                        .into_iter()
                        .for_each(|free| *free = Some((handle, channel)));
                });
            }
        } else if request == rm::CONTROL
            && let Control { object, command, parameters: given, size: size @ 1..=32, status: 0, .. } =
                arguments.cast::<Control>().read_unaligned()
            && [rm::SET_EXCEPTION_MASK, rm::SET_PREEMPTION_MODE, rm::SET_TIME_SLICE].contains(&command)
        {
            let mut parameters = [0; 8];
            given.cast::<u8>().copy_to(parameters.as_mut_ptr().cast(), size as usize);
            let setting = Some(Setting { object, command, parameters, size });
            let update = |handle, update: &dyn Fn(&mut ChannelGroup)| {
                change(handle, &|place| place.iter_mut().for_each(update));
            };
            match (command, is_restore_thread) {
                // A driver that does this in a restore needs no help.
                (rm::SET_PREEMPTION_MODE, true) => update(parameters[1], &|group| group.is_restored = false),
                (_, true) => {}
                (rm::SET_EXCEPTION_MASK, _) => LAST_MASK.set(setting),
                (rm::SET_TIME_SLICE, _) => update(object, &|group| group.settings[2] = setting),
                _ => {
                    update(parameters[1], &|group| group.settings = [LAST_MASK.take(), setting, None]);
                    NEW_GROUP.set((parameters[1], MOST_LOOKS));
                }
            }
        } else if request == rm::FREE && !is_restore_thread {
            change(arguments.cast::<u32>().add(2).read_unaligned(), &|place| *place = None);
        }
    }
}

/// After a request from any thread but the restore thread. Later would be too late: a program that loads many kernels
/// overwrites the first pushes.
pub fn look_for_trap_handler() {
    let (handle, looks @ 1..) = NEW_GROUP.get() else { return };
    let group = preemptible().into_iter().find(|group| group.handle == handle);
    let found = group.and_then(|group| group.trap_handler());
    NEW_GROUP.set((handle, if found.is_some() { 0 } else { looks - 1 }));
    with_group(handle, |group| group.trap_handler = found);
}

fn with_group<T>(handle: u32, work: impl FnOnce(&mut ChannelGroup) -> T) -> Option<T> {
    GROUPS.lock().iter_mut().flatten().find(|group| group.handle == handle).map(work)
}

/// Those that were made with compute preemption.
pub fn preemptible() -> Vec<ChannelGroup> {
    GROUPS.lock().iter().flatten().filter(|group| group.settings[1].is_some()).copied().collect()
}

pub fn find_restored(handle: u32) -> Option<ChannelGroup> {
    let take = |group: &mut ChannelGroup| {
        group.is_restored.then(|| std::mem::replace(group, ChannelGroup { was_tried: true, ..*group }))
    };
    with_group(handle, take)?
}

pub fn finish_restore(handle: u32) {
    with_group(handle, |group| group.is_restored = false);
}

impl ChannelGroup {
    pub fn channels(&self) -> impl Iterator<Item = Channel> {
        self.channels.iter().flatten().map(|(_, channel)| *channel)
    }

    /// The commands that set it up.
    pub fn trap_handler(&self) -> Option<[Padded; 3]> {
        self.trap_handler.or_else(|| {
            let pushes = Pushes::open()?;
            self.channels().find_map(|channel| pushes.trap_handler(channel))
        })
    }

    /// Runs `work` while the GPU reads nothing that is pushed, or not at all. The error is a group that stays stopped.
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> Option<T>) -> Result<Option<T>, CudaError> {
        let disable = |disables| {
            let handles = self.channels.iter().flatten().map(|(handle, _)| *handle);
            let mut parameters = DisableChannels::new(disables, self.client, handles);
            // The mode was set on the group's subdevice.
            self.settings[1]
                .is_some_and(|mode| self.control(mode.object, rm::DISABLE_CHANNELS, &mut parameters))
        };
        let is_stopped = disable(true);
        let result = is_stopped.then(work).flatten();
        // A refusal may have come after some channels were stopped.
        if disable(false) || !is_stopped { Ok(result) } else { Err(CudaError::OPERATING_SYSTEM) }
    }

    pub fn repeat_settings(&self) -> bool {
        self.settings.into_iter().flatten().all(|Setting { object, command, parameters, size }| {
            let mut bytes = parameters.map(u32::to_ne_bytes);
            self.control(object, command, &mut bytes.as_flattened_mut()[..size as usize])
        })
    }

    /// False if the kernel module refuses it.
    fn control<T: ?Sized>(&self, object: u32, command: u32, parameters: &mut T) -> bool {
        let mut control = Control::new(self.client, object, command, parameters);
        // SAFETY: that request takes a `Control`, and the kernel checks the size of its parameters.
        let result = unsafe { (self.ioctl)(self.descriptor, rm::CONTROL, (&raw mut control).cast()) };
        result == 0 && control.status == 0
    }
}
