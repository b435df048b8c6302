//! Follows the channel groups in which the driver runs kernels, one for each context. A restore makes each again under
//! its old handle.
//!
//! This runs on the restore thread too, so it neither allocates nor waits long there.

use std::cell::Cell;
use std::ffi::{c_int, c_ulong, c_void};
use std::ops::Range;

use parking_lot::{Mutex, MutexGuard};

use super::pushes::{Pushes, TrapHandler};
use crate::abi::rm::{self, Allocation, Channel, Control};

const MOST_GROUPS: usize = 32;
/// A GPU has two.
const MOST_DOORBELLS: usize = 32;
const MOST_TRIES: usize = 100_000;
/// The requests from the setting of the mode to the end of a context's creation, with some to spare.
const MOST_LOOKS: u32 = 16;

pub type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

/// Where the driver's requests go.
#[derive(Clone, Copy)]
pub struct Device {
    pub ioctl: Ioctl,
    pub descriptor: c_int,
}

#[derive(Clone, Copy)]
pub struct ChannelGroup {
    handle: u32,
    device: Device,
    client: u32,
    /// From a restore until `take_restored`.
    is_restored: bool,
    /// A restore makes its channels before it lets them run.
    is_scheduled: bool,
    /// What the driver set when it made the group: its debugger's exception mask, its preemption mode and its time slice.
    pub settings: [Option<Setting>; 3],
    pub trap_handler: Option<TrapHandler>,
    /// With its handle. It is `None` for a class or layout that has not been tested.
    pub first_channel: Option<(u32, Channel)>,
    /// What the doorbell calls that channel.
    pub token: Option<u32>,
}

/// A control that can be made again.
#[derive(Clone, Copy)]
pub struct Setting {
    object: u32,
    command: u32,
    parameters: [u32; 8],
    size: u32,
}

#[derive(Clone, Copy)]
struct Doorbell {
    handle: u32,
    subdevice: u32,
    page: Option<usize>,
}

struct Table {
    groups: [Option<ChannelGroup>; MOST_GROUPS],
    /// Those that the restore thread has made, newest first.
    doorbells: [Option<Doorbell>; MOST_DOORBELLS],
}

thread_local! {
    /// It names no group, and comes just before the mode.
    static LAST_MASK: Cell<Option<Setting>> = const { Cell::new(None) };
    /// The group that this thread is making, and after how many more requests to look for its trap handler.
    static NEW_GROUP: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
    /// The object that this thread's next `mmap` of a device is for.
    static TO_BE_MAPPED: Cell<u32> = const { Cell::new(0) };
}

static TABLE: Mutex<Table> =
    Mutex::new(Table { groups: [None; MOST_GROUPS], doorbells: [None; MOST_DOORBELLS] });

/// It gives up in the end, since whoever holds the lock may have been stopped by CRIU.
fn table() -> Option<MutexGuard<'static, Table>> {
    (0..MOST_TRIES).find_map(|tries| {
        (tries > 0).then(std::thread::yield_now);
        TABLE.try_lock()
    })
}

fn with_group<T>(
    is_it: impl Fn(&ChannelGroup) -> bool,
    work: impl FnOnce(&mut ChannelGroup) -> T,
) -> Option<T> {
    table()?.groups.iter_mut().flatten().find(|group| is_it(group)).map(work)
}

/// # Safety
/// The device's `ioctl` must just have succeeded with these arguments.
pub unsafe fn after_ioctl(
    device: Device,
    request: c_ulong,
    arguments: *const c_void,
    is_restore_thread: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match request {
            rm::ALLOCATE => {
                allocated(device, arguments.cast::<Allocation>().read_unaligned(), is_restore_thread)
            }
            rm::CONTROL => controlled(arguments.cast::<Control>().read_unaligned(), is_restore_thread),
            rm::MAP if is_restore_thread => TO_BE_MAPPED.set(arguments.cast::<u32>().add(2).read_unaligned()),
            rm::FREE if !is_restore_thread => {
                let handle = arguments.cast::<u32>().add(2).read_unaligned();
                for place in table().iter_mut().flat_map(|table| &mut table.groups) {
                    place.take_if(|group| group.handle == handle);
                }
            }
            _ => {}
        }
    }
}

/// # Safety
/// With a status of 0, it must have had the parameters of its class.
unsafe fn allocated(device: Device, allocation: Allocation, is_restore_thread: bool) {
    let Allocation { client, parent, handle, class, parameters, status: 0, .. } = allocation else { return };
    if class == rm::DOORBELL_PAGE && is_restore_thread {
        let Some(mut table) = table() else { return };
        let old = table.doorbells.iter().position(|it| it.is_some_and(|it| it.handle == handle));
        table.doorbells[..=old.unwrap_or(MOST_DOORBELLS - 1)].rotate_right(1);
        table.doorbells[0] = Some(Doorbell { handle, subdevice: parent, page: None });
    } else if class == rm::CHANNEL && !parameters.is_null() {
        // SAFETY: the caller's promise.
        let channel = unsafe { parameters.cast::<Channel>().read_unaligned() };
        let first = Some((handle, channel)).filter(|_| channel.has_controls_after_ring());
        with_group(|it| it.handle == parent, |group| group.first_channel = group.first_channel.or(first));
    } else if class == rm::CHANNEL_GROUP
        && !parameters.is_null()
        // SAFETY: the caller's promise.
        && unsafe { parameters.add(3).read_unaligned() } == rm::GRAPHICS_ENGINE
    {
        let Some(mut table) = table() else { return };
        let own = table.groups.iter().position(|it| it.is_some_and(|it| it.handle == handle));
        let Some(place) = own.or_else(|| table.groups.iter().position(Option::is_none)) else { return };
        let old = table.groups[place].filter(|_| is_restore_thread);
        table.groups[place] = Some(ChannelGroup {
            handle,
            device,
            client,
            is_restored: is_restore_thread,
            is_scheduled: false,
            settings: old.map_or([None; 3], |old| old.settings),
            trap_handler: old.and_then(|old| old.trap_handler),
            first_channel: None,
            token: None,
        });
    }
}

/// # Safety
/// With a status of 0, its parameters must have that size.
unsafe fn controlled(control: Control, is_restore_thread: bool) {
    use rm::{GET_TOKEN, SCHEDULE, SET_EXCEPTION_MASK, SET_PREEMPTION_MODE, SET_TIME_SLICE};
    let Control { object, command, parameters: given, size: size @ 1..=32, status: 0, .. } = control else {
        return;
    };
    if ![GET_TOKEN, SCHEDULE, SET_EXCEPTION_MASK, SET_PREEMPTION_MODE, SET_TIME_SLICE].contains(&command) {
        return;
    }
    let mut parameters = [0; 8];
    // SAFETY: the caller's promise, and they fit.
    unsafe { given.cast::<u8>().copy_to(parameters.as_mut_ptr().cast(), size as usize) };
    let setting = Some(Setting { object, command, parameters, size });
    let update =
        |handle, update: &dyn Fn(&mut ChannelGroup)| _ = with_group(|it| it.handle == handle, update);
    match (command, is_restore_thread) {
        (GET_TOKEN, _) => {
            let is_first = |it: &ChannelGroup| it.first_channel.is_some_and(|(handle, _)| handle == object);
            with_group(is_first, |group| group.token = Some(parameters[0]));
        }
        (SCHEDULE, _) => update(object, &|group| group.is_scheduled = parameters[0] as u8 != 0),
        // A driver that does this in a restore needs no help.
        (SET_PREEMPTION_MODE, true) => update(parameters[1], &|group| group.is_restored = false),
        (_, true) => {}
        (SET_EXCEPTION_MASK, _) => LAST_MASK.set(setting),
        (SET_TIME_SLICE, _) => update(object, &|group| group.settings[2] = setting),
        _ => {
            update(parameters[1], &|group| group.settings = [LAST_MASK.take(), setting, None]);
            NEW_GROUP.set((parameters[1], MOST_LOOKS));
        }
    }
}

/// After the restore thread has mapped a device.
pub fn mapped(addresses: Range<usize>) {
    let handle = TO_BE_MAPPED.take();
    for doorbell in table().iter_mut().flat_map(|table| table.doorbells.iter_mut().flatten()) {
        if doorbell.handle == handle && addresses.len() == rm::DOORBELL_PAGE_BYTES {
            doorbell.page = Some(addresses.start);
        }
    }
}

/// Before the restore thread unmaps anything. Only that thread runs between a restore and its `take_restored`.
pub fn unmapping(addresses: Range<usize>) {
    for doorbell in table().iter_mut().flat_map(|table| table.doorbells.iter_mut().flatten()) {
        doorbell.page.take_if(|page| addresses.contains(page));
    }
}

pub fn doorbell_page(group: &ChannelGroup) -> Option<usize> {
    // The mode was set on the group's subdevice.
    let subdevice = group.settings[1]?.object;
    table()?.doorbells.iter().flatten().filter(|it| it.subdevice == subdevice).find_map(|it| it.page)
}

/// After a request from any thread but the restore thread. Later would be too late: a program that loads many kernels
/// overwrites the first pushes.
pub fn look_for_trap_handler() {
    let (handle, looks @ 1..) = NEW_GROUP.get() else { return };
    let channel = with_group(|it| it.handle == handle, |group| group.first_channel).flatten();
    let found = channel.and_then(|(_, channel)| Pushes::open()?.trap_handler(channel));
    NEW_GROUP.set((handle, if found.is_some() { 0 } else { looks - 1 }));
    with_group(|it| it.handle == handle, |group| group.trap_handler = found);
}

/// True if there is one with compute preemption, and the trap handler of each such is known.
pub fn are_all_understood() -> bool {
    table().is_some_and(|table| {
        let mut preemptible =
            table.groups.iter().flatten().filter(|group| group.settings[1].is_some()).peekable();
        preemptible.peek().is_some() && preemptible.all(|group| group.trap_handler.is_some())
    })
}

/// One that had compute preemption, and that a restore has made again since this last returned it.
pub fn take_restored() -> Option<ChannelGroup> {
    let is_due = |it: &ChannelGroup| it.is_restored && it.is_scheduled && it.settings[1].is_some();
    with_group(is_due, |group| std::mem::replace(group, ChannelGroup { is_restored: false, ..*group }))
}

impl ChannelGroup {
    /// False if the kernel module refuses it.
    pub fn repeat(&self, Setting { object, command, parameters, size }: Setting) -> bool {
        let mut bytes = parameters.map(u32::to_ne_bytes);
        let mut control =
            Control::new(self.client, object, command, &mut bytes.as_flattened_mut()[..size as usize]);
        // SAFETY: that request takes a `Control`, and the kernel checks the size of its parameters.
        let result =
            unsafe { (self.device.ioctl)(self.device.descriptor, rm::CONTROL, (&raw mut control).cast()) };
        result == 0 && control.status == 0
    }
}
