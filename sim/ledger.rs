//! Who holds how much of each GPU, in a file that all simulated processes share.
//!
//! A process owns a row for as long as it holds that row's lock, so its memory is free once it dies.
//! Nothing here allocates, since the restore thread uses it.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use super::config::{CONFIG, MOST_GPUS};
use super::outcome::Outcome;
use crate::abi::cuda::CudaError;

pub type Usage = [u64; MOST_GPUS];

/// Row 0 is only the lock on the whole ledger.
const ROWS: std::ops::Range<usize> = 1..64;
const ROW_BYTES: usize = 8 * (1 + MOST_GPUS);

static PATH: LazyLock<CString> =
    LazyLock::new(|| CString::new(CONFIG.dir.join("ledger").into_os_string().into_vec()).unwrap_or_default());

pub struct Ledger {
    file: File,
    row: Option<usize>,
}

impl Ledger {
    pub fn open() -> Outcome<Self> {
        // SAFETY: the path is a C string, and the descriptor is new and ours.
        unsafe {
            match libc::open(PATH.as_ptr(), libc::O_RDWR | libc::O_CREAT | libc::O_CLOEXEC, 0o666) {
                -1 => Err(CudaError::OPERATING_SYSTEM),
                descriptor => Ok(Self { file: File::from_raw_fd(descriptor), row: None }),
            }
        }
    }

    /// Returns the lock's type afterwards, or `None` if the call failed.
    fn lock(&self, command: i32, kind: i32, row: usize) -> Option<i32> {
        let mut lock = libc::flock { l_type: kind as _, l_whence: 0, l_start: row as _, l_len: 1, l_pid: 0 };
        // SAFETY: `lock` is the argument that these commands take.
        (unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) } == 0).then_some(lock.l_type.into())
    }

    /// The pid and usage of every other live process.
    pub fn others(&self) -> impl Iterator<Item = (u32, Usage)> {
        ROWS.filter(|row| self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, *row) == Some(libc::F_WRLCK)).map(
            |row| {
                let mut bytes = [0; ROW_BYTES];
                let _ = self.file.read_exact_at(&mut bytes, (row * ROW_BYTES) as u64);
                let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
                (word(0) as u32, std::array::from_fn(|gpu| word(1 + gpu)))
            },
        )
    }

    pub fn used_by_others(&self, gpu: usize) -> u64 {
        self.others().map(|(_, usage)| usage[gpu]).sum()
    }

    /// Makes `usage` this process's share, if it fits.
    pub fn claim(&mut self, usage: Usage) -> Outcome {
        while self.lock(libc::F_OFD_SETLKW, libc::F_WRLCK, 0).is_none() {}
        let fits = (0..CONFIG.gpus).all(|gpu| self.used_by_others(gpu) + usage[gpu] <= CONFIG.gpu_bytes);
        let free_row =
            || ROWS.into_iter().find(|row| self.lock(libc::F_OFD_SETLK, libc::F_WRLCK, *row).is_some());
        let row = fits.then(|| self.row.or_else(free_row)).flatten();
        if let Some(row) = row {
            let mut bytes = [0; ROW_BYTES];
            for (chunk, word) in
                bytes.as_chunks_mut().0.iter_mut().zip([std::process::id().into()].into_iter().chain(usage))
            {
                *chunk = u64::to_ne_bytes(word);
            }
            let _ = self.file.write_all_at(&bytes, (row * ROW_BYTES) as u64);
            self.row = Some(row);
        }
        self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, 0);
        row.map(drop).ok_or(CudaError::OUT_OF_MEMORY)
    }
}

/// A forked child shares the descriptor, so closing it would not be enough.
impl Drop for Ledger {
    fn drop(&mut self) {
        self.row.and_then(|row| self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, row));
    }
}
