//! Reads what the driver has pushed to a channel. That goes through a pipe, so that memory which the CPU cannot reach
//! reads as nothing.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;

use crate::abi::pushbuffer::{self, Entry, NOP, SCRATCH, TRAP_HANDLER, WRITE_REGISTER};
use crate::abi::rm::Channel;

/// Every push that matters here is shorter.
const MOST_WORDS: usize = 64;
const ENTRIES_A_READ: usize = 16;

/// A command, padded to the size of a write to memory.
pub type Padded = [u32; 6];

pub struct Pushes(PipeReader, PipeWriter);

impl Pushes {
    pub fn open() -> Option<Self> {
        io::pipe().ok().map(|(reader, writer)| Self(reader, writer))
    }

    /// Those before the first unused one. After a ring has wrapped around, that is all of them.
    pub fn entries(&self, channel: Channel) -> Vec<Entry> {
        let starts = (0..channel.entries as usize).step_by(ENTRIES_A_READ);
        let parts = starts.map(|start| self.read(channel.ring as usize + 8 * start, 8 * ENTRIES_A_READ));
        let entries = parts
            .flat_map(|part| Vec::from_iter(part.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it))));
        entries.take_while(|entry| *entry != 0).map(Entry).collect()
    }

    pub fn words(&self, entry: Entry) -> Vec<u32> {
        let bytes = self.read(entry.address(), 4 * entry.words().min(MOST_WORDS));
        bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect()
    }

    /// The command that names a context's trap handler, and the two in the next push that turn it on.
    pub fn trap_handler(&self, channel: Channel) -> Option<[Padded; 3]> {
        let find = |push: &[u32], method, words| {
            let mut commands = pushbuffer::commands(push).map(|command| &push[command.words]);
            let command = commands.find(|command| command[0] == pushbuffer::header(method, words))?;
            Some(std::array::from_fn(|index| command.get(index).copied().unwrap_or(NOP)))
        };
        let pushes = Vec::from_iter(self.entries(channel).into_iter().map(|entry| self.words(entry)));
        pushes.windows(2).find_map(|pair| {
            Some([
                find(&pair[0], TRAP_HANDLER, 2)?,
                find(&pair[1], SCRATCH, 3)?,
                find(&pair[1], WRITE_REGISTER, 1)?,
            ])
        })
    }

    fn read(&self, address: usize, length: usize) -> Vec<u8> {
        // SAFETY: the kernel checks the address. The pipe is empty, and holds a page at least.
        let written = unsafe { libc::write(self.1.as_raw_fd(), address as _, length.min(4096)) };
        let mut bytes = vec![0; written.max(0) as usize];
        (&self.0).read_exact(&mut bytes).map_or(Vec::new(), |()| bytes)
    }
}
