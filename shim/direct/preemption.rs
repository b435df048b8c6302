//! Gives a restored context its compute preemption back. Without it a kernel keeps the GPU until it ends, so two ranks
//! on one GPU wait for each other until one loses its context.
//!
//! Preemption needs a mode, and the context's trap handler. Driver 580 sets both only when it makes a context, and no
//! call sets the handler. So the driver's own three commands for it are pushed again. They take the place of three
//! writes that the driver has pushed for us while the GPU was not reading.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::driver::{Driver, Handle, Outcome, made};
use crate::abi::pushbuffer::{self, Command, SEMAPHORE};
use crate::shim::intercept::watch::channel_groups::{self, ChannelGroup};
use crate::shim::intercept::watch::pushes::{Padded, Pushes};
use crate::shim::sys::log::log;

/// The value of our writes, by which they are found.
const MARK: u32 = 0xc0da_7a11;

/// A stream of the current context, and a word of registered memory that it may write.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub driver: &'a Driver,
    pub stream: Handle,
    pub word: &'a AtomicU32,
}

pub struct TrapHandler {
    group: u32,
    commands: [Padded; 3],
}

impl TrapHandler {
    /// Of the writer's context. `None` unless the driver's pushes are just as `install` needs them.
    pub fn find(writer: Writer) -> Option<Self> {
        let pushes = Pushes::open()?;
        channel_groups::preemptible().into_iter().find_map(|group| {
            let (places, commands) = (writer.write_three(&pushes, &group), group.trap_handler());
            log!(
                Debug,
                "channel group {:#x}: writes at {places:x?}, trap handler {commands:x?}",
                group.handle
            );
            writer
                .wait()
                .ok()
                .and(places)
                .and(commands)
                .map(|commands| Self { group: group.handle, commands })
        })
    }

    /// Acts once after each restore, unless it fails. False if the context is left without preemption.
    pub fn install(&self, writer: Writer) -> Outcome<bool> {
        let Some(group) = channel_groups::find_restored(self.group) else { return Ok(true) };
        if group.was_tried {
            group.while_stopped(|| Some(()))?;
        }
        self.push_again(writer, &group).inspect(|_| channel_groups::finish_restore(self.group))
    }

    fn push_again(&self, writer: Writer, group: &ChannelGroup) -> Outcome<bool> {
        let Some(pushes) = Pushes::open() else { return Ok(false) };
        // Whatever the driver waits for at a stream's first use must happen while the GPU reads.
        writer.write().and_then(|()| writer.wait())?;
        writer.word.store(0, SeqCst);
        let replaced = group.while_stopped(|| {
            let places = writer.write_three(&pushes, group).filter(|_| writer.word.load(SeqCst) == 0)?;
            for (address, command) in places.into_iter().zip(self.commands) {
                // SAFETY: these are the words of our own write, which only the GPU reads, and it is not reading.
                unsafe { (address as *mut Padded).write_volatile(command) };
            }
            std::sync::atomic::fence(SeqCst);
            Some(())
        })?;
        writer.write().and_then(|()| writer.wait())?;
        Ok(replaced.is_some() && group.repeat_settings())
    }
}

impl Writer<'_> {
    fn write(self) -> Outcome {
        let word =
            made(|word| self.driver.cuMemHostGetDevicePointer_v2(word, self.word.as_ptr() as usize, 0))?;
        self.driver.cuStreamWriteValue32_v2(self.stream, word, MARK, 0)
    }

    fn wait(self) -> Outcome {
        self.driver.cuStreamSynchronize(self.stream)
    }

    /// Returns the address of each write's command, if one channel of `group` has them all.
    fn write_three(self, pushes: &Pushes, group: &ChannelGroup) -> Option<[usize; 3]> {
        let before = Vec::from_iter(group.channels().map(|channel| pushes.entries(channel)));
        (0..3).try_for_each(|_| self.write()).ok()?;
        group.channels().zip(before).find_map(|(channel, before)| {
            let (entries, mut places) = (pushes.entries(channel).into_iter().enumerate(), Vec::new());
            for (_, entry) in entries.filter(|(index, entry)| before.get(*index) != Some(entry)) {
                let push = pushes.words(entry);
                let is_ours = |command: &Command| {
                    command.method == SEMAPHORE
                        && matches!(push[command.words.clone()], [_, _, _, MARK, _, _])
                };
                let writes = pushbuffer::commands(&push).filter(is_ours);
                places.extend(writes.map(|command| entry.address() + 4 * command.words.start));
            }
            places.try_into().ok()
        })
    }
}
