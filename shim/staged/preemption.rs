//! Gives a restored context its compute preemption back. Without it a kernel keeps the GPU until it ends, and one that
//! keeps a neighbour waiting for about 10 s costs the program its context.
//!
//! Preemption needs a mode, and the context's trap handler. Driver 580 sets both only when it makes a context, and no
//! call sets the handler. So the driver's own commands for it are pushed again, while the process is still locked. The
//! driver counts its pushes, so the channel then goes once round its ring, back to where the driver left it.
//!
//! This runs on the restore thread, so nothing allocates.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::time::{Duration, Instant};

use crate::abi::pushbuffer::{DOORBELL, Entry, GET, PUT};
use crate::abi::rm::Channel;
use crate::shim::intercept::watch::channel_groups::{self, ChannelGroup, Setting};
use crate::shim::intercept::watch::pushes::{Pushes, TrapHandler};
use crate::shim::sys::log::log;

/// A neighbour may hold the GPU meanwhile. Otherwise it takes 0.1 ms.
const PATIENCE: Duration = Duration::from_secs(5);

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// False if a restore would leave one of the contexts without it.
pub fn can_be_restored() -> bool {
    !HAS_FAILED.load(SeqCst) && channel_groups::are_all_understood()
}

/// For the restore thread, when it has ended a request. Acts once on each context that a restore has made again.
pub fn restore() {
    let restored = std::iter::from_fn(channel_groups::take_restored);
    let Some(is_done) = restored.map(|group| push_again(&group).is_some()).reduce(|a, b| a && b) else {
        return;
    };
    // From now on other threads may unmap the doorbells, unseen.
    channel_groups::unmapping(0..usize::MAX);
    if !is_done {
        HAS_FAILED.store(true, SeqCst);
        log!(Info, "the restore has left a context without compute preemption");
    }
}

fn push_again(group: &ChannelGroup) -> Option<()> {
    let (TrapHandler { words, entry }, [mask, mode, time_slice]) = (group.trap_handler?, group.settings);
    let pushes = Pushes::open()?;
    let ring = IdleRing::of(group, &pushes)?;
    let place = entry.address() as *mut [u32; TrapHandler::WORDS];
    let repeat = |setting: Option<Setting>| setting.is_none_or(|setting| group.repeat(setting));
    pushes.can_read(place as usize, size_of_val(&words)).then_some(())?;
    // SAFETY: the driver keeps its pushes there, and has none under way while the process is locked.
    let old = unsafe {
        let old = place.read_volatile();
        place.write_volatile(words);
        old
    };
    ring.set_first(Entry::like(entry, words.len()));
    ring.put(1);
    let has_time_slice = repeat(time_slice);
    let is_read = ring.reaches(1, PATIENCE);
    ring.set_first(Entry::NOP);
    ring.put(0);
    let has_mode = is_read && repeat(mask) && repeat(mode);
    // Halfway round, the GPU would skip the driver's next push.
    ring.reaches(0, Duration::MAX);
    is_read.then_some(())?;
    // SAFETY: as above, and the GPU is long past it.
    unsafe { place.write_volatile(old) };
    (has_mode && has_time_slice).then_some(())
}

/// The ring of a channel that nothing has been pushed to. Its entries are all `NOP`.
struct IdleRing {
    channel: Channel,
    doorbell: usize,
    token: u32,
}

impl IdleRing {
    fn of(group: &ChannelGroup, pushes: &Pushes) -> Option<Self> {
        let (channel, token) = (group.first_channel?.1, group.token?);
        let ring = Self { channel, doorbell: channel_groups::doorbell_page(group)? + DOORBELL, token };
        let entries =
            || (0..channel.entries as usize).map(|index| (channel.ring as usize + 8 * index) as *const u64);
        let is_mapped =
            pushes.can_read(channel.ring as usize, ring.word(PUT) as usize + 4 - channel.ring as usize);
        // SAFETY: they can be read, and nothing unmaps them while the process is locked.
        let is_idle = is_mapped
            && unsafe {
                [ring.word(GET), ring.word(PUT)].iter().all(|word| word.read_volatile() == 0)
                    && entries().all(|entry| entry.read_volatile() == Entry::NOP.0)
            };
        is_idle.then_some(ring)
    }

    /// The channel's control words follow its ring.
    fn word(&self, offset: usize) -> *mut u32 {
        (self.channel.ring as usize + 8 * self.channel.entries as usize + offset) as *mut u32
    }

    fn set_first(&self, entry: Entry) {
        // SAFETY: `of` has found the ring mapped and idle.
        unsafe { (self.channel.ring as *mut u64).write_volatile(entry.0) };
    }

    /// Has the GPU read on to that entry.
    fn put(&self, index: u32) {
        for (word, value) in [(self.word(PUT), index), (self.doorbell as *mut u32, self.token)] {
            fence(SeqCst);
            // SAFETY: as above, and the hooks have seen the doorbell mapped, and not unmapped.
            unsafe { word.write_volatile(value) };
        }
    }

    fn reaches(&self, index: u32, patience: Duration) -> bool {
        let began = Instant::now();
        // SAFETY: as above.
        while unsafe { self.word(GET).read_volatile() } != index {
            if began.elapsed() > patience {
                return false;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        true
    }
}
