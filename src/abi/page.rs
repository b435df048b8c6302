//! The status page: 4 KiB that the shim keeps current and the command reads, even while the target is frozen.
//!
//! It is a sealed memfd, reached through `/proc/PID/fd`. Unlike a named file it travels inside a CRIU dump
//! and goes when the process goes. The layout is 512 little-endian words. A word keeps its index and meaning
//! for good, and one that an older shim does not know reads as zero.

use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memmap2::{MmapOptions, MmapRaw};

use super::cuda::{GpuPair, State, Uuid, mapped};
pub use super::notes::{Hazard, Note};

pub const MEMFD_NAME: &std::ffi::CStr = c"cuwake-status";
pub const SIZE: usize = WORDS * 8;
pub const MAGIC: u64 = u64::from_le_bytes(*b"CUWAKEp1");
const WORDS: usize = 512;

#[derive(Clone, Copy)]
pub enum Field {
    Magic = 0,
    /// As the process sees it, so that a page inherited by a child is not taken for the child's.
    Pid = 1,
    /// The last `State` that the shim saw. A lock taken from outside does not show here.
    State = 2,
    /// A set of `Note`s.
    Notes = 3,
    Threads = 4,
    /// Bytes still to preallocate.
    PoolPending = 5,
    /// Bytes of host memory that the pool holds, by its own count.
    PoolBytes = 6,
    /// The size of the image that is held, or else of the last one: what a restore needs on the GPU.
    ImageBytes = 7,
    Checkpoints = 8,
    /// Wall-clock nanoseconds at which the last checkpoint began to copy.
    CheckpointedAt = 9,
    /// Bytes copied out so far, how many of them were zeros that took no memory, and the time from the
    /// first copy to the last.
    OutBytes = 10,
    OutZeroBytes = 11,
    OutNanos = 12,
    InBytes = 13,
    InNanos = 14,
    /// How long the driver's whole call took; 0 if it was made from outside.
    CheckpointNanos = 15,
    RestoreNanos = 16,
    /// 1 if the process belongs to a driver job, in which IPC memory can be checkpointed.
    InJob = 17,
    /// 1 while a restore that came over the socket is under way.
    Restoring = 18,
    /// 1 if the pool takes hugetlb pages when enough are free.
    TakesHugetlb = 19,
    /// 1 once a restore has been seen to fail for good.
    Lost = 20,
    /// 1 if the direct engine runs.
    DirectEngine = 21,
    /// The bytes of its allocations, and those of them that have no GPU memory behind them now.
    DirectBytes = 22,
    DirectOffloaded = 23,
    /// 1 while a command holds the gate shut, so that a checkpoint would be a direct one.
    DirectHeld = 24,
    /// The host memory that this checkpoint would add for those allocations.
    DirectNeeds = 25,
    /// Of `PoolBytes`, what the direct engine holds.
    BlockCacheBytes = 26,
    /// What the direct engine took off the GPU in the last checkpoint, on top of `ImageBytes`: all of it, the
    /// zeros, what had a current copy, and what it has copied so far.
    DirectImageBytes = 27,
    DirectZeroBytes = 28,
    DirectUnchangedBytes = 29,
    DirectOutBytes = 30,
    DirectOutNanos = 31,
    DirectInBytes = 32,
    DirectInNanos = 33,
    /// What the checkpoint that the last lock readied must copy, once packed. The first release has 1 here.
    DirectUnsaved = 34,
    /// 1 while they are there, as this process of the manifest that `Text::Store` and `Text::Manifest` name.
    Stored = 35,
    StoredAs = 36,
    /// 1 while a restore from outside waits for them.
    AwaitsImage = 37,
    /// How many the journal has been given.
    Spans = 38,
    /// When the latest staged copy began, and the pool's latest work on a staging buffer, by `journal::now`.
    CopyBegan = 39,
    PoolBegan = 40,
    PoolEnded = 41,
    /// These three count steps that came over the socket: restores, their page faults, and the checkpoints that
    /// took a slower path than the one chosen.
    Restores = 42,
    RestoreFaults = 43,
    SlowCheckpoints = 44,
    /// Steps that failed. The command adds those that it took from outside.
    DriverErrors = 45,
    /// The command counts each on one process of the target.
    Refusals = 46,
    /// The size of the staging buffer while there is one whose restore would wait for GPU memory.
    GuardedBytes = 47,
    /// The `job_id` of the process's job.
    Job = 48,
    /// 1 if the shim sees libcuda's mappings, and so all managed memory.
    SeesMappings = 49,
    /// For a command that sees no GPU: the whole size of those in use, and 1 if one is under MIG, or under MPS.
    GpuBytes = 50,
    Mig = 51,
    Mps = 52,
    /// 1 while cuwake itself asks for a checkpoint, having made its checks or been told to skip them.
    OwnCheckpoint = 53,
    /// The direct engine's `PeerId`, if it can pause and share. Words 55 and 56 are `Hazard`s.
    PeerId = 54,
    /// Of `DirectImageBytes`, what the blocks that are not zeros take in host memory.
    DirectPackedBytes = 57,
    /// 1 while it is checkpointed with its contexts, and perhaps some of its memory, left on the GPU.
    KeepsContext = 58,
    /// Over all restores, those that did not have their digest at first.
    BlocksCopiedAgain = 59,
    /// 1 while it is `Stored` with only the block cache in the store, which may come back a window at a time.
    Streamed = 60,
    /// 1 if the shim can give its contexts compute preemption back after a restore.
    RestoresPreemption = 61,
    /// Of `DirectInBytes`, what the helper put on the GPU during the driver's restore.
    OverlappedBytes = 62,
    /// Of `BlockCacheBytes`, what the GPU can read where it lies.
    PinnedBytes = 127,
}

#[derive(Clone, Copy)]
pub enum Text {
    Name,
    Socket,
    /// The copy kernel and cache hint in use.
    Kernel,
    ShimVersion,
    /// Where the images are, or last were.
    Store,
    Manifest,
}

impl Text {
    pub fn capacity(self) -> usize {
        8 * self.words().len()
    }

    fn words(self) -> Range<usize> {
        match self {
            Self::Name => 72..80,
            Self::Socket => 80..94,
            Self::Kernel => 94..98,
            Self::ShimVersion => 98..102,
            Self::Store => 256..384,
            Self::Manifest => 384..400,
        }
    }
}

/// The token of that manifest.
const TOKEN: Range<usize> = 102..104;
/// Two words a GPU on which the process made a context.
const GPUS: Range<usize> = 128..192;
/// Start and end of each address range that the pool owns.
const RANGES: Range<usize> = 192..224;
/// Two words a GPU that the process can see. It is empty if they do not all fit.
const VISIBLE_GPUS: Range<usize> = 224..256;
/// The `journal`'s.
pub(super) const PHASE_TOTALS: Range<usize> = 104..127;
pub(super) const SPANS: Range<usize> = 400..512;

#[repr(C)]
pub struct Page([AtomicU64; WORDS]);

impl Page {
    pub fn blank() -> Self {
        Self([const { AtomicU64::new(0) }; WORDS])
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let page = Self::blank();
        page.overwrite(bytes);
        page
    }

    pub fn overwrite(&self, bytes: &[u8]) {
        store_bytes(&self.0, bytes);
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        load_bytes(&self.0)
    }

    pub(super) fn words(&self, range: Range<usize>) -> &[AtomicU64] {
        &self.0[range]
    }

    pub fn get(&self, field: Field) -> u64 {
        self.0[field as usize].load(Relaxed)
    }

    pub fn set(&self, field: Field, value: u64) {
        self.0[field as usize].store(value, Relaxed);
    }

    pub fn add(&self, field: Field, amount: u64) {
        self.0[field as usize].fetch_add(amount, Relaxed);
    }

    pub fn subtract(&self, field: Field, amount: u64) {
        self.0[field as usize].fetch_sub(amount, Relaxed);
    }

    /// Forgets the last cycle's figures. The direct engine's stay while its memory is offloaded, as part of this one.
    pub fn clear_cycle(&self) {
        use Field::*;
        for field in
            [ImageBytes, OutBytes, OutZeroBytes, OutNanos, InBytes, InNanos, CheckpointNanos, RestoreNanos]
        {
            self.set(field, 0);
        }
        if self.get(DirectOffloaded) == 0 {
            self.clear_direct_cycle();
        }
    }

    /// Counts a checkpoint.
    pub fn begin_cycle(&self) {
        self.clear_cycle();
        self.add(Field::Checkpoints, 1);
        self.stamp_checkpoint();
    }

    pub fn clear_direct_cycle(&self) {
        self.0[Field::DirectImageBytes as usize..=Field::DirectInNanos as usize]
            .iter()
            .for_each(|word| word.store(0, Relaxed));
        self.set(Field::DirectPackedBytes, 0);
        self.set(Field::OverlappedBytes, 0);
    }

    /// True while only a store has the direct engine's copies.
    pub fn is_streamed(&self) -> bool {
        self.get(Field::Streamed) != 0
    }

    pub fn state(&self) -> State {
        State::from_number(self.get(Field::State)).unwrap_or(State::Failed)
    }

    pub fn set_state(&self, state: State) {
        self.set(Field::State, state as u64);
    }

    /// Returns true if the note is new.
    pub fn note(&self, note: Note) -> bool {
        self.0[Field::Notes as usize].fetch_or(1 << note as u32, Relaxed) & 1 << note as u32 == 0
    }

    pub fn withdraw(&self, note: Note) {
        self.0[Field::Notes as usize].fetch_and(!(1 << note as u32), Relaxed);
    }

    pub fn notes(&self) -> impl Iterator<Item = Note> + use<> {
        let notes = self.get(Field::Notes);
        Note::ALL.into_iter().filter(move |note| notes & 1 << *note as u32 != 0)
    }

    pub fn count_hazard(&self, hazard: Hazard, change: i64) {
        self.0[hazard as usize].fetch_add(change as u64, SeqCst);
    }

    pub fn set_hazard(&self, hazard: Hazard, is_present: bool) {
        self.0[hazard as usize].store(is_present.into(), SeqCst);
    }

    pub fn has_hazard(&self, hazard: Hazard) -> bool {
        self.0[hazard as usize].load(SeqCst) != 0
    }

    pub fn hazards(&self) -> Vec<Hazard> {
        Hazard::ALL.into_iter().filter(|hazard| self.has_hazard(*hazard)).collect()
    }

    pub fn text(&self, text: Text) -> Option<String> {
        let bytes = load_bytes(&self.0[text.words()]);
        let bytes = bytes.split(|byte| *byte == 0).next().filter(|bytes| !bytes.is_empty())?;
        Some(String::from_utf8_lossy(bytes).replace(char::is_control, "?"))
    }

    pub fn set_text(&self, text: Text, value: &str) {
        store_bytes(&self.0[text.words()], value.as_bytes());
    }

    pub fn token(&self) -> [u8; 16] {
        load_bytes(&self.0[TOKEN]).try_into().unwrap_or_default()
    }

    pub fn set_token(&self, token: [u8; 16]) {
        store_bytes(&self.0[TOKEN], &token);
    }

    pub fn gpus(&self) -> Vec<Uuid> {
        load_uuids(&self.0[GPUS])
    }

    /// Does not allocate.
    pub fn gpu_count(&self) -> u64 {
        self.0[GPUS].chunks(2).filter(|uuid| uuid.iter().any(|word| word.load(Relaxed) != 0)).count() as u64
    }

    pub fn set_gpus(&self, gpus: impl IntoIterator<Item = Uuid>) {
        store_uuids(&self.0[GPUS], gpus);
    }

    /// Empty if they are not known.
    pub fn visible_gpus(&self) -> Vec<Uuid> {
        load_uuids(&self.0[VISIBLE_GPUS])
    }

    pub fn set_visible_gpus(&self, gpus: Vec<Uuid>) {
        if 2 * gpus.len() <= VISIBLE_GPUS.len() {
            store_uuids(&self.0[VISIBLE_GPUS], gpus);
        }
    }

    pub fn move_gpus(&self, device_map: &[GpuPair]) {
        for words in [&self.0[GPUS], &self.0[VISIBLE_GPUS]] {
            store_uuids(words, load_uuids(words).into_iter().map(|gpu| mapped(gpu, device_map)));
        }
    }

    pub fn pool_ranges(&self) -> Vec<Range<u64>> {
        let ranges = self.0[RANGES].chunks(2).map(|pair| pair[0].load(Relaxed)..pair[1].load(Relaxed));
        ranges.filter(|range| !range.is_empty()).collect()
    }

    pub fn set_pool_range(&self, index: usize, range: Range<usize>) {
        if let Some([start, end]) = self.0[RANGES].chunks(2).nth(index) {
            start.store(range.start as u64, Relaxed);
            end.store(range.end as u64, Relaxed);
        }
    }
}

fn load_uuids(words: &[AtomicU64]) -> Vec<Uuid> {
    let bytes = load_bytes(words);
    bytes.as_chunks().0.iter().map(|uuid| Uuid(*uuid)).filter(|uuid| *uuid != Uuid::default()).collect()
}

fn store_uuids(words: &[AtomicU64], uuids: impl IntoIterator<Item = Uuid>) {
    store_bytes(words, &uuids.into_iter().flat_map(|uuid| uuid.0).collect::<Vec<_>>());
}

fn load_bytes(words: &[AtomicU64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect()
}

/// Cuts `bytes` to fit, and pads with zeros.
fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    let mut bytes = bytes.iter().copied();
    for word in words {
        word.store(u64::from_le_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0))), Relaxed);
    }
}

/// A page in its memfd.
pub struct MappedPage(MmapRaw);

impl MappedPage {
    pub fn map(file: &std::fs::File) -> std::io::Result<Self> {
        map_sealed(file, SIZE).map(Self)
    }
}

/// The error is `InvalidData` for a file that could shrink, which would raise `SIGBUS` in its reader.
pub(super) fn map_sealed(file: &std::fs::File, size: usize) -> std::io::Result<MmapRaw> {
    // SAFETY: the descriptor is open, and this takes no pointer.
    let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
    if seals < 0 || seals & libc::F_SEAL_SHRINK == 0 || file.metadata()?.len() != size as u64 {
        return Err(std::io::ErrorKind::InvalidData.into());
    }
    MmapOptions::new().len(size).map_raw(file)
}

impl Deref for MappedPage {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: the mapping is aligned, large enough and sealed against shrinking, and atomics may be
        // written by another process at any time.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Released shims write these offsets, so they must never move.
    #[test]
    fn the_layout_is_frozen() {
        let page = Page::blank();
        page.set(Field::ImageBytes, 0x0102);
        page.count_hazard(Hazard::Managed, 1);
        page.set_text(Text::Name, "llama");
        page.set_gpus([Uuid([9; 16])]);
        let bytes = page.to_bytes();
        assert_eq!(bytes.len(), SIZE);
        assert_eq!(bytes[56..58], [2, 1]);
        assert_eq!(bytes[528], 1);
        assert_eq!(&bytes[576..582], b"llama\0");
        assert_eq!(bytes[1024..1040], [9; 16]);

        let copy = Page::from_bytes(&bytes);
        assert_eq!(copy.text(Text::Name).as_deref(), Some("llama"));
        assert_eq!((copy.text(Text::Socket), copy.hazards()), (None, vec![Hazard::Managed]));
    }
}
