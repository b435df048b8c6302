//! Gives a restored context its compute preemption back. Without it a kernel keeps the GPU until it ends, so two ranks
//! on one GPU wait for each other until one loses its context.
//!
//! Preemption needs a mode, and the context's trap handler. Driver 580 sets both only when it makes a context, and no
//! call sets the handler. So its three commands are read from the new context's channel. After a restore, they take the
//! place of three writes that the driver has pushed for us while the GPU was not reading.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::driver::{Driver, Handle, Outcome, made};
use crate::abi::pushbuffer::{self, Command, Entry, NOP, SCRATCH, SEMAPHORE, TRAP_HANDLER, WRITE_REGISTER};
use crate::abi::rm::Channel;
use crate::shim::intercept::watch::channel_groups::{self, ChannelGroup};
use crate::shim::sys::log::log;

/// The value of our writes, by which they are found.
const MARK: u32 = 0xc0da_7a11;
/// Every push that matters here is shorter.
const MOST_WORDS: usize = 64;
const WORDS_A_WRITE: usize = 6;
const ENTRIES_A_READ: usize = 16;

/// A stream of the current context, and a word of registered memory that it may write.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub driver: &'a Driver,
    pub stream: Handle,
    pub word: &'a AtomicU32,
}

pub struct TrapHandler {
    group: u32,
    commands: [Vec<u32>; 3],
}

impl TrapHandler {
    /// For a new context. `None` unless the driver's pushes are just as `install` needs them.
    pub fn learn(writer: Writer) -> Option<Self> {
        let rings = Rings::open().ok()?;
        channel_groups::preemptible().into_iter().find_map(|group| {
            let places = rings.places_of_writes(&group, writer);
            log!(Debug, "channel group {:#x} has our writes at {places:x?}", group.handle);
            writer.driver.cuStreamSynchronize(writer.stream).ok().and(places)?;
            let commands = group.channels().find_map(|channel| {
                let pushes = Vec::from_iter(rings.entries(channel).into_iter().map(|it| rings.push(it)));
                pushes.windows(2).find_map(|pair| handler_commands(&pair[0], &pair[1]))
            })?;
            Some(Self { group: group.handle, commands })
        })
    }

    /// Does nothing unless the context has been restored since the last call. False if it is left without preemption.
    pub fn install(&self, writer: Writer) -> Outcome<bool> {
        let Some(group) = channel_groups::find_restored(self.group) else { return Ok(true) };
        let Ok(rings) = Rings::open() else { return Ok(false) };
        // Whatever the driver waits for at a stream's first use must happen while the GPU reads.
        writer.write()?;
        writer.driver.cuStreamSynchronize(writer.stream)?;
        writer.word.store(0, SeqCst);
        let replaced = group.while_stopped(|| {
            let places = rings.places_of_writes(&group, writer).filter(|_| writer.word.load(SeqCst) == 0)?;
            for (address, command) in places.into_iter().zip(&self.commands) {
                let mut words = [NOP; WORDS_A_WRITE];
                words[..command.len()].copy_from_slice(command);
                // SAFETY: these are the words of our own write, which only the GPU reads, and it is not reading.
                unsafe { (address as *mut [u32; WORDS_A_WRITE]).write_volatile(words) };
            }
            std::sync::atomic::fence(SeqCst);
            Some(())
        })?;
        writer.write()?;
        writer.driver.cuStreamSynchronize(writer.stream)?;
        Ok(replaced.is_some() && group.repeat_settings())
    }
}

impl Writer<'_> {
    fn write(self) -> Outcome {
        let word =
            made(|word| self.driver.cuMemHostGetDevicePointer_v2(word, self.word.as_ptr() as usize, 0))?;
        self.driver.cuStreamWriteValue32_v2(self.stream, word, MARK, 0)
    }
}

/// One push names the handler, and the next turns it on.
fn handler_commands(first: &[u32], second: &[u32]) -> Option<[Vec<u32>; 3]> {
    let take = |push: &[u32], at: usize, method, words| {
        let command = push.get(at..=at + words)?;
        (command[0] == pushbuffer::header(method, words)).then(|| command.to_vec())
    };
    Some([
        take(first, 0, TRAP_HANDLER, 2)?,
        take(second, 0, SCRATCH, 3)?,
        take(second, 4, WRITE_REGISTER, 1)?,
    ])
}

/// Reads channels through a pipe, so that memory which the CPU cannot reach reads as nothing.
struct Rings(PipeReader, PipeWriter);

impl Rings {
    fn open() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self(reader, writer))
    }

    fn read(&self, address: usize, length: usize) -> Vec<u8> {
        // SAFETY: the kernel checks the address. The pipe is empty, and holds a page at least.
        let written = unsafe { libc::write(self.1.as_raw_fd(), address as _, length.min(4096)) };
        let mut bytes = vec![0; written.max(0) as usize];
        (&self.0).read_exact(&mut bytes).map_or(Vec::new(), |()| bytes)
    }

    /// Those before the first unused one.
    fn entries(&self, channel: Channel) -> Vec<Entry> {
        let starts = (0..channel.entries as usize).step_by(ENTRIES_A_READ);
        let parts = starts.map(|start| self.read(channel.ring as usize + 8 * start, 8 * ENTRIES_A_READ));
        let entries = parts
            .flat_map(|part| Vec::from_iter(part.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it))));
        entries.take_while(|entry| *entry != 0).map(Entry).collect()
    }

    fn push(&self, entry: Entry) -> Vec<u32> {
        let bytes = self.read(entry.address(), 4 * entry.words().min(MOST_WORDS));
        bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect()
    }

    /// Pushes three writes, and returns the address of each if one channel of `group` has them all.
    fn places_of_writes(&self, group: &ChannelGroup, writer: Writer) -> Option<[usize; 3]> {
        let before = Vec::from_iter(group.channels().map(|channel| self.entries(channel).len()));
        (0..3).try_for_each(|_| writer.write()).ok()?;
        group.channels().zip(before).find_map(|(channel, before)| {
            let mut places = Vec::new();
            for entry in self.entries(channel).into_iter().skip(before) {
                let push = self.push(entry);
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
