//! Who uses an exporter's memory. The roster is a memfd on which each holder locks single bytes, so the kernel keeps
//! it true when a process dies or closes a descriptor, and no message can be missed.
//!
//! A ticket that stands for a descriptor is the roster opened once more, with the serial as its file offset.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use super::ticket::{MAGIC, Ticket};
use crate::abi::cuda::MemoryProperties;
use crate::abi::peer::PeerId;
use crate::shim::sys::fork::CloseInChild;

/// Each kind of mark has this many bytes to lock.
const SPAN: u64 = 1 << PeerId::BITS;

#[derive(Clone, Copy)]
pub enum Mark {
    /// A ticket or an import keeps this serial's memory.
    Holds(u64),
    /// This process has imports.
    Imports(PeerId),
    /// The driver may have some of them mapped or open in it.
    Attached(PeerId),
    ExporterLives,
}

impl Mark {
    fn byte(self) -> Range<u64> {
        let (kind, index) = match self {
            Self::Holds(serial) => (0, serial),
            Self::Imports(peer) => (1, peer.0),
            Self::Attached(peer) => (2, peer.0),
            Self::ExporterLives => (3, 0),
        };
        let start = kind * SPAN + index % SPAN;
        start..start + 1
    }
}

/// One process's open description of a roster. It sees every mark but its own.
pub struct Roster {
    _descriptor: CloseInChild,
    file: File,
}

impl From<OwnedFd> for Roster {
    fn from(descriptor: OwnedFd) -> Self {
        Self { _descriptor: CloseInChild::new(descriptor.as_raw_fd()), file: descriptor.into() }
    }
}

impl Roster {
    pub fn create(exporter: PeerId) -> io::Result<Self> {
        // SAFETY: the name is a C string. This is a raw call because glibc had no wrapper before 2.27.
        let mut file = match unsafe {
            libc::syscall(libc::SYS_memfd_create, c"cuwake-roster".as_ptr(), libc::MFD_CLOEXEC)
        } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new and ours.
            descriptor => unsafe { File::from_raw_fd(descriptor as RawFd) },
        };
        file.write_all([MAGIC, exporter.0.to_le_bytes()].as_flattened())?;
        let roster = Self::from(OwnedFd::from(file));
        roster.set(Mark::ExporterLives).map(|()| roster)
    }

    /// A new description, with no marks.
    pub fn reopen(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))
    }

    /// Like the driver's descriptor, it keeps the memory until its last copy is closed.
    pub fn ticket(&self, serial: u64) -> io::Result<OwnedFd> {
        let mut file = self.reopen()?;
        file.seek(SeekFrom::Start(serial))?;
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, Mark::Holds(serial).byte()).map(|_| file.into())
    }

    pub fn set(&self, mark: Mark) -> io::Result<()> {
        lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, mark.byte()).map(drop)
    }

    /// A mark that stays only keeps memory for longer, or makes a checkpoint fail.
    pub fn clear(&self, mark: Mark) {
        let _ = lock(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, mark.byte());
    }

    /// True too if the kernel does not say, which is the safe answer for each kind.
    pub fn has(&self, mark: Mark) -> bool {
        !matches!(self.any_in(mark.byte()), Ok(None))
    }

    /// Every process that has set this kind of mark.
    pub fn peers(&self, kind: fn(PeerId) -> Mark) -> io::Result<Vec<PeerId>> {
        let first = kind(PeerId(0)).byte().start;
        let (mut found, mut unsearched) = (Vec::new(), Vec::from_iter(Some(first..first + SPAN)));
        while let Some(range) = unsearched.pop() {
            if let Some(byte) = self.any_in(range.clone())? {
                found.push(PeerId(byte - first));
                unsearched
                    .extend([range.start..byte, byte + 1..range.end].into_iter().filter(|it| !it.is_empty()));
            }
        }
        Ok(found)
    }

    fn any_in(&self, range: Range<u64>) -> io::Result<Option<u64>> {
        let found = lock(&self.file, libc::F_OFD_GETLK, libc::F_WRLCK, range.clone())?;
        Ok((c_int::from(found.l_type) != libc::F_UNLCK).then(|| range.start.max(found.l_start as u64)))
    }
}

fn lock(file: &File, command: c_int, kind: c_int, range: Range<u64>) -> io::Result<libc::flock> {
    let (l_start, l_len) = (range.start as i64, (range.end - range.start) as i64);
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: `lock` is the argument that these commands take.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For the arguments of `cuMemImportFromShareableHandle`. `None` for a handle of the driver's.
pub fn ticket_in(shared: usize, kind: c_int) -> Option<Ticket> {
    let descriptor = (kind == MemoryProperties::DESCRIPTOR).then_some(shared as RawFd)?;
    let mut header = [[0u8; 8]; 2];
    // SAFETY: the kernel writes at most the header, and neither call changes the file or its offset.
    let (read, serial) = unsafe {
        (
            libc::pread(descriptor, header.as_mut_ptr().cast(), 16, 0),
            libc::lseek(descriptor, 0, libc::SEEK_CUR),
        )
    };
    let ticket = Ticket { exporter: PeerId(u64::from_le_bytes(header[1])), serial: serial as u64 };
    (read == 16 && header[0] == MAGIC && serial > 0).then_some(ticket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_last_as_long_as_their_holders() {
        let roster = Roster::create(PeerId(7)).unwrap();
        let ids = [5, SPAN - 1, 0, 6].map(PeerId);
        let mut importers = Vec::from(ids.map(|id| {
            let importer = Roster::from(OwnedFd::from(roster.reopen().unwrap()));
            importer.set(Mark::Imports(id)).map(|()| importer).unwrap()
        }));
        importers.pop();
        let mut found = roster.peers(Mark::Imports).unwrap();
        found.sort();
        assert_eq!(found, [0, 5, SPAN - 1].map(PeerId));
        assert_eq!(roster.peers(Mark::Attached).unwrap(), []);

        let ticket = roster.ticket(9).unwrap();
        assert_eq!(
            ticket_in(ticket.as_raw_fd() as usize, MemoryProperties::DESCRIPTOR),
            Some(Ticket { exporter: PeerId(7), serial: 9 })
        );
        assert!(roster.has(Mark::Holds(9)) && !roster.has(Mark::Holds(8)));
        drop(ticket);
        assert!(!roster.has(Mark::Holds(9)) && importers[0].has(Mark::ExporterLives));
        drop(roster);
        assert!(!importers[0].has(Mark::ExporterLives));
    }
}
