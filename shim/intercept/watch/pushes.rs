//! Reads what the driver has pushed to a channel. That goes through a pipe, so that memory which the CPU cannot reach
//! reads as nothing.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;

use crate::abi::pushbuffer::{self, Entry, SCRATCH, TRAP_HANDLER, WRITE_REGISTER};
use crate::abi::rm::Channel;

/// Every push that matters here is shorter.
const MOST_WORDS: usize = 64;
const ENTRIES_A_READ: usize = 16;

/// The command that names a context's trap handler, and the two that turn it on.
#[derive(Clone, Copy)]
pub struct TrapHandler {
    pub words: [u32; Self::WORDS],
    /// Of the push that the first was in.
    pub entry: Entry,
}

impl TrapHandler {
    pub const WORDS: usize = 9;
}

pub struct Pushes(PipeReader, PipeWriter);

impl Pushes {
    pub fn open() -> Option<Self> {
        io::pipe().ok().map(|(reader, writer)| Self(reader, writer))
    }

    /// Those before the first unused one. After a ring has wrapped around, that is all of them.
    fn entries(&self, channel: Channel) -> Vec<Entry> {
        let starts = (0..channel.entries as usize).step_by(ENTRIES_A_READ);
        let parts = starts.map(|start| self.read(channel.ring as usize + 8 * start, 8 * ENTRIES_A_READ));
        let entries = parts
            .flat_map(|part| Vec::from_iter(part.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it))));
        entries.take_while(|entry| *entry != 0).map(Entry).collect()
    }

    fn words(&self, entry: Entry) -> Vec<u32> {
        let bytes = self.read(entry.address(), 4 * entry.words().min(MOST_WORDS));
        bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect()
    }

    /// They are in two pushes in a row.
    pub fn trap_handler(&self, channel: Channel) -> Option<TrapHandler> {
        let find = |push: &[u32], method, words| {
            let mut commands = pushbuffer::commands(push).map(|command| &push[command.words]);
            commands.find(|command| command[0] == pushbuffer::header(method, words)).map(<[u32]>::to_vec)
        };
        let pushes =
            Vec::from_iter(self.entries(channel).into_iter().map(|entry| (entry, self.words(entry))));
        pushes.array_windows().find_map(|[(entry, first), (_, second)]| {
            let commands =
                [find(first, TRAP_HANDLER, 2)?, find(second, SCRATCH, 3)?, find(second, WRITE_REGISTER, 1)?];
            Some(TrapHandler { words: commands.concat().try_into().ok()?, entry: *entry })
        })
    }

    /// Does not allocate.
    pub fn can_read(&self, address: usize, length: usize) -> bool {
        let (first_of_each_page, last) = ((address..address + length).step_by(4096), address + length - 4);
        first_of_each_page.chain([last]).all(|word| {
            // SAFETY: the kernel checks the address.
            let written = unsafe { libc::write(self.1.as_raw_fd(), word as _, 4) };
            written == 4 && (&self.0).read_exact(&mut [0; 4]).is_ok()
        })
    }

    fn read(&self, address: usize, length: usize) -> Vec<u8> {
        // SAFETY: the kernel checks the address. The pipe is empty, and holds a page at least.
        let written = unsafe { libc::write(self.1.as_raw_fd(), address as _, length.min(4096)) };
        let mut bytes = vec![0; written.max(0) as usize];
        (&self.0).read_exact(&mut bytes).map_or(Vec::new(), |()| bytes)
    }
}
