//! Messages on the control socket. A client sends a request and reads one reply, any number of times.
//!
//! ```text
//! "CUWK" | version: u16 | kind: u16 | length: u32 | payload of at most 4096 bytes      (little-endian)
//! ```
//!
//! The header never changes, and a kind keeps its number and meaning. A shim answers a version or kind that
//! it does not know with `Unsupported`, so a newer command can fall back to what that shim speaks.

#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::cuda::{Code, CudaError, GpuPair, State, Step, Uuid, check, code_of};
use super::idle::Idleness;
use super::peer::Peer;
use super::pieces::Fields;
pub use super::pieces::{BLOCK_CACHE, Extent, PIECE, Piece, SavedBlock, StoredPlace, Window};

pub const VERSION: u16 = 1;
pub const MAX_PAYLOAD: usize = 4096;
pub const MOST_PEERS: usize = MAX_PAYLOAD / 8;
const MAGIC: &[u8; 4] = b"CUWK";

/// What a paused process may do before it is held again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admit {
    Nothing = 0,
    /// In each context that was idle.
    OneLaunch = 1,
    /// For a few milliseconds.
    Everything = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheAnswer {
    Dropped = 0,
    Busy = 1,
    Failed = 2,
    NoListener = 3,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// A copy of the status page, for a client that cannot see the process.
    Page,
    State,
    /// Waits for the sole right to take steps. It ends with the connection, or after `lease_ms` of silence,
    /// and a lock that those steps left is then undone.
    Begin {
        wait_ms: u32,
        lease_ms: u32,
    },
    /// The copy threads take one in `cpu_sharers` of the CPUs.
    Step {
        step: Step,
        cpu_sharers: u32,
    },
    /// The lock was there before this connection, and stays after it.
    KeepLock,
    /// Closes every connection that holds no lease, since CRIU cannot dump one.
    DropClients,
    /// From here on, a lock readies a checkpoint by the direct engine, if the process has it.
    AllowDirect,
    /// The images of a checkpointed process.
    Extents,
    Read(Piece),
    /// Frees the images. Until `FinishFetch`, a restore waits.
    Release(StoredPlace),
    /// `length` bytes follow the frame: the whole piece, or none for zeros.
    Write {
        token: [u8; 16],
        piece: Piece,
        length: u32,
    },
    FinishFetch {
        token: [u8; 16],
    },
    /// The host memory that the process may still take, for a client that cannot see its cgroups.
    Headroom,
    /// Holds the direct engine's gate until the next lock, and waits that long for the process to be idle.
    Pause {
        admit: Admit,
        wait_us: u32,
    },
    /// Ends a pause that no lock has followed.
    Resume,
    /// The processes that it shares memory with.
    Peers,
    /// Before a checkpoint, lets go of what is shared. After a restore, `Attach` takes it up again.
    Detach,
    Attach,
    /// As `AllowDirect`, but the checkpoint frees only this much, or all the allocations, and leaves the contexts.
    KeepContext {
        bytes: u64,
    },
    /// The Nth of the direct engine's blocks that are off the GPU and not zeros, by their addresses there.
    Block(u32),
    /// After a lock, fills these pieces for `Read`, and frees those before them. It answers with the extent.
    SaveWindow(Window),
    /// The store has every piece. The block cache is freed, and the checkpoint then copies nothing.
    Streamed(StoredPlace),
    /// Puts pieces that `Write` has brought on the GPU, and frees them.
    LoadWindow(Window),
    /// Asks the program to turn its cache into zeros.
    DropCache {
        wait_ms: u32,
    },
    /// Whether it has kept its contexts, and each of their GPUs has that much free.
    HasRoom {
        bytes: u64,
    },
    /// The restore that follows at once takes its GPU memory as another target frees it.
    AwaitMemory,
    /// As `FinishFetch`, but the block cache stays in the store, as if it had been streamed there.
    FetchAllButBlocks {
        token: [u8; 16],
    },
    /// In place of every `LoadWindow`. One byte follows the frame, with the descriptor of a copy of the block cache on
    /// the GPU.
    LoadPreloaded,
    /// A process without `CUWAKE_IDLE` declines it.
    Idleness,
    /// If it has been idle for that long, it holds its calls, and the checkpoint that follows ends with its next one.
    Sleep {
        idle_ms: u64,
    },
    /// For a rollback: the sleep goes on, which this session's `AllowDirect` or `KeepContext` has ended.
    ResumeSleep,
    /// As `AwaitMemory`, where the other has little to copy, so that the driver's clearing of its memory lags behind.
    AwaitClearing,
    /// On a second connection, during such a restore: the other has freed all that it will.
    NoMoreMemory,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Page(Vec<u8>),
    /// The driver's answer: the state that the process is now in.
    State(Result<State, CudaError>),
    /// The direct engine's part of a step failed. Unlike some of the driver's errors, this loses nothing.
    DirectFailed(CudaError),
    Extents {
        checkpoint: u64,
        extents: Vec<Extent>,
    },
    /// That many follow the frame: the whole piece, or none for zeros.
    Bytes(u32),
    /// In ordinary pages, and in hugetlb pages.
    Headroom {
        bytes: u64,
        hugetlb: u64,
    },
    Paused {
        is_idle: bool,
    },
    Peers(Vec<Peer>),
    /// The block's plain bytes follow the frame.
    Block(SavedBlock),
    Cache(CacheAnswer),
    Idleness(Idleness),
    /// The images are not in the state that the request needs.
    Declined,
    /// Another connection holds the lease, or this one holds none.
    Busy,
    Unsupported {
        newest_version: u16,
    },
}

#[derive(Debug)]
pub struct Frame {
    version: u16,
    kind: u16,
    payload: Vec<u8>,
}

impl Frame {
    fn new(kind: u16, words: &[u32]) -> Self {
        Self { version: VERSION, kind, payload: words.iter().flat_map(|word| word.to_le_bytes()).collect() }
    }

    fn of(kind: u16, parts: &[&[u8]]) -> Self {
        Self { version: VERSION, kind, payload: parts.concat() }
    }

    pub fn read(stream: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; 12];
        stream.read_exact(&mut header)?;
        let [m0, m1, m2, m3, v0, v1, k0, k1, length @ ..] = header;
        let length = u32::from_le_bytes(length) as usize;
        if [m0, m1, m2, m3] != *MAGIC || length > MAX_PAYLOAD {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "not a cuwake message"));
        }
        let mut payload = vec![0; length];
        stream.read_exact(&mut payload)?;
        Ok(Self { version: u16::from_le_bytes([v0, v1]), kind: u16::from_le_bytes([k0, k1]), payload })
    }

    pub fn write(&self, stream: &mut impl Write) -> io::Result<()> {
        let length = (self.payload.len() as u32).to_le_bytes();
        let parts: [&[u8]; 5] =
            [MAGIC, &self.version.to_le_bytes(), &self.kind.to_le_bytes(), &length, &self.payload];
        stream.write_all(&parts.concat())
    }

    /// The payload, if it is exactly `N` words.
    fn words<const N: usize>(&self) -> Option<[u32; N]> {
        let (words, []) = self.payload.as_chunks() else { return None };
        Some(<[[u8; 4]; N]>::try_from(words).ok()?.map(u32::from_le_bytes))
    }
}

/// A stream on which a whole message has one deadline, however slowly its bytes move.
pub struct Until<'a> {
    pub stream: &'a UnixStream,
    pub deadline: Instant,
}

impl Until<'_> {
    fn left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.left()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Until<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.left()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Request {
    pub fn encode(&self) -> Frame {
        match *self {
            Self::Page => Frame::new(1, &[]),
            Self::State => Frame::new(2, &[]),
            Self::Begin { wait_ms, lease_ms } => Frame::new(3, &[wait_ms, lease_ms]),
            Self::Step { step: Step::Lock { timeout_ms }, cpu_sharers } => {
                Frame::new(4, &[cpu_sharers, timeout_ms])
            }
            Self::Step { step: Step::Checkpoint, cpu_sharers } => Frame::new(5, &[cpu_sharers]),
            Self::Step { step: Step::Restore { ref device_map }, cpu_sharers } => {
                let mut frame = Frame::new(6, &[cpu_sharers]);
                frame.payload.extend(device_map.iter().flat_map(|pair| [pair.old.0, pair.new.0]).flatten());
                frame
            }
            Self::Step { step: Step::Unlock, cpu_sharers } => Frame::new(7, &[cpu_sharers]),
            Self::KeepLock => Frame::new(8, &[]),
            Self::DropClients => Frame::new(9, &[]),
            Self::AllowDirect => Frame::new(10, &[]),
            Self::Extents => Frame::new(11, &[]),
            Self::Read(piece) => Frame::of(12, &[&piece.to_bytes()]),
            Self::Release(ref place) => Frame::of(13, &[&place.to_bytes()]),
            Self::Write { token, piece, length } => {
                Frame::of(14, &[&token, &piece.to_bytes(), &length.to_le_bytes()])
            }
            Self::FinishFetch { token } => Frame::of(15, &[&token]),
            Self::Headroom => Frame::new(16, &[]),
            Self::Pause { admit, wait_us } => Frame::new(17, &[admit as u32, wait_us]),
            Self::Peers => Frame::new(18, &[]),
            Self::Detach => Frame::new(19, &[]),
            Self::Attach => Frame::new(20, &[]),
            Self::Resume => Frame::new(21, &[]),
            Self::KeepContext { bytes } => Frame::of(22, &[&bytes.to_le_bytes()]),
            Self::Block(index) => Frame::new(23, &[index]),
            Self::DropCache { wait_ms } => Frame::new(24, &[wait_ms]),
            Self::SaveWindow(Window { start, end }) => Frame::new(25, &[start, end]),
            Self::Streamed(ref place) => Frame::of(26, &[&place.to_bytes()]),
            Self::LoadWindow(Window { start, end }) => Frame::new(27, &[start, end]),
            Self::HasRoom { bytes } => Frame::of(28, &[&bytes.to_le_bytes()]),
            Self::AwaitMemory => Frame::new(29, &[]),
            Self::FetchAllButBlocks { token } => Frame::of(30, &[&token]),
            Self::LoadPreloaded => Frame::new(31, &[]),
            Self::Idleness => Frame::new(32, &[]),
            Self::Sleep { idle_ms } => Frame::of(33, &[&idle_ms.to_le_bytes()]),
            Self::ResumeSleep => Frame::new(34, &[]),
            Self::AwaitClearing => Frame::new(35, &[]),
            Self::NoMoreMemory => Frame::new(36, &[]),
        }
    }

    pub fn decode(frame: &Frame) -> Option<Self> {
        if frame.version != VERSION {
            return None;
        }
        match frame.kind {
            1 => frame.words().map(|[]| Self::Page),
            2 => frame.words().map(|[]| Self::State),
            3 => frame.words().map(|[wait_ms, lease_ms]| Self::Begin { wait_ms, lease_ms }),
            4 => frame
                .words()
                .map(|[cpu_sharers, timeout_ms]| Self::Step { step: Step::Lock { timeout_ms }, cpu_sharers }),
            5 => frame.words().map(|[cpu_sharers]| Self::Step { step: Step::Checkpoint, cpu_sharers }),
            6 => {
                let (sharers, pairs) = frame.payload.split_first_chunk()?;
                let (uuids, []) = pairs.as_chunks() else { return None };
                let (pairs, []) = uuids.as_chunks() else { return None };
                let device_map =
                    pairs.iter().map(|&[old, new]| GpuPair { old: Uuid(old), new: Uuid(new) }).collect();
                Some(Self::Step {
                    step: Step::Restore { device_map },
                    cpu_sharers: u32::from_le_bytes(*sharers),
                })
            }
            7 => frame.words().map(|[cpu_sharers]| Self::Step { step: Step::Unlock, cpu_sharers }),
            8 => frame.words().map(|[]| Self::KeepLock),
            9 => frame.words().map(|[]| Self::DropClients),
            10 => frame.words().map(|[]| Self::AllowDirect),
            11 => frame.words().map(|[]| Self::Extents),
            12 => Fields::exactly(&frame.payload, Piece::read).map(Self::Read),
            13 => Fields::exactly(&frame.payload, StoredPlace::read).map(Self::Release),
            14 => Fields::exactly(&frame.payload, |fields| {
                let (token, piece) = (fields.array()?, Piece::read(fields)?);
                Some(Self::Write {
                    token,
                    piece,
                    length: fields.word().filter(|length| *length as usize <= PIECE)?,
                })
            }),
            15 => Fields::exactly(&frame.payload, Fields::array).map(|token| Self::FinishFetch { token }),
            16 => frame.words().map(|[]| Self::Headroom),
            17 => frame.words().and_then(|[admit, wait_us]| {
                let admit = *[Admit::Nothing, Admit::OneLaunch, Admit::Everything].get(admit as usize)?;
                Some(Self::Pause { admit, wait_us })
            }),
            18 => frame.words().map(|[]| Self::Peers),
            19 => frame.words().map(|[]| Self::Detach),
            20 => frame.words().map(|[]| Self::Attach),
            21 => frame.words().map(|[]| Self::Resume),
            22 => Fields::exactly(&frame.payload, Fields::long).map(|bytes| Self::KeepContext { bytes }),
            23 => frame.words().map(|[index]| Self::Block(index)),
            24 => frame.words().map(|[wait_ms]| Self::DropCache { wait_ms }),
            25 => frame.words().map(|[start, end]| Self::SaveWindow(Window { start, end })),
            26 => Fields::exactly(&frame.payload, StoredPlace::read).map(Self::Streamed),
            27 => frame.words().map(|[start, end]| Self::LoadWindow(Window { start, end })),
            28 => Fields::exactly(&frame.payload, Fields::long).map(|bytes| Self::HasRoom { bytes }),
            29 => frame.words().map(|[]| Self::AwaitMemory),
            30 => {
                Fields::exactly(&frame.payload, Fields::array).map(|token| Self::FetchAllButBlocks { token })
            }
            31 => frame.words().map(|[]| Self::LoadPreloaded),
            32 => frame.words().map(|[]| Self::Idleness),
            33 => Fields::exactly(&frame.payload, Fields::long).map(|idle_ms| Self::Sleep { idle_ms }),
            34 => frame.words().map(|[]| Self::ResumeSleep),
            35 => frame.words().map(|[]| Self::AwaitClearing),
            36 => frame.words().map(|[]| Self::NoMoreMemory),
            _ => None,
        }
    }
}

impl Reply {
    pub fn encode(&self) -> Frame {
        match self {
            Self::Done => Frame::new(128, &[]),
            Self::Page(bytes) => Frame { payload: bytes.clone(), ..Frame::new(129, &[]) },
            Self::State(result) => {
                Frame::new(130, &[code_of(*result) as u32, result.map_or(0, |state| state as u32)])
            }
            Self::Busy => Frame::new(131, &[]),
            Self::Extents { checkpoint, extents } => Frame::of(
                133,
                &[
                    &checkpoint.to_le_bytes(),
                    &extents.iter().copied().flat_map(Extent::to_bytes).collect::<Vec<_>>(),
                ],
            ),
            Self::Bytes(length) => Frame::new(134, &[*length]),
            Self::Declined => Frame::new(135, &[]),
            Self::Headroom { bytes, hugetlb } => {
                Frame::of(136, &[&bytes.to_le_bytes(), &hugetlb.to_le_bytes()])
            }
            Self::Paused { is_idle } => Frame::new(137, &[(*is_idle).into()]),
            Self::Peers(peers) => Frame::of(
                138,
                &[&peers.iter().flat_map(|peer| peer.to_word().to_le_bytes()).collect::<Vec<_>>()],
            ),
            Self::Block(block) => Frame::of(139, &[&block.to_bytes()]),
            Self::Cache(answer) => Frame::new(140, &[*answer as u32]),
            Self::Idleness(idleness) => Frame::of(141, &[&idleness.to_bytes()]),
            Self::DirectFailed(error) => Frame::new(132, &[error.code() as u32]),
            Self::Unsupported { newest_version } => {
                Frame { version: *newest_version, ..Frame::new(255, &[]) }
            }
        }
    }

    pub fn decode(frame: Frame) -> Option<Self> {
        match (frame.version, frame.kind) {
            (newest_version, 255) => Some(Self::Unsupported { newest_version }),
            (VERSION, 128) => Some(Self::Done),
            (VERSION, 129) => Some(Self::Page(frame.payload)),
            (VERSION, 130) => {
                let [code, state] = frame.words()?;
                let state = State::from_number(state.into())?;
                Some(Self::State(check(code as Code).map(|()| state)))
            }
            (VERSION, 131) => Some(Self::Busy),
            (VERSION, 133) => Fields::exactly(&frame.payload, |fields| {
                Some(Self::Extents {
                    checkpoint: fields.long()?,
                    extents: std::iter::from_fn(|| Extent::read(fields)).collect(),
                })
            }),
            (VERSION, 134) => frame.words().map(|[length]| Self::Bytes(length)),
            (VERSION, 135) => Some(Self::Declined),
            (VERSION, 136) => Fields::exactly(&frame.payload, |fields| {
                Some(Self::Headroom { bytes: fields.long()?, hugetlb: fields.long()? })
            }),
            (VERSION, 137) => frame.words().map(|[is_idle]| Self::Paused { is_idle: is_idle != 0 }),
            (VERSION, 138) => Fields::exactly(&frame.payload, |fields| {
                Some(Self::Peers(std::iter::from_fn(|| fields.long()).map(Peer::from_word).collect()))
            }),
            (VERSION, 139) => Fields::exactly(&frame.payload, SavedBlock::read).map(Self::Block),
            (VERSION, 140) => frame.words().and_then(|[answer]| {
                use CacheAnswer::*;
                [Dropped, Busy, Failed, NoListener].get(answer as usize).copied().map(Self::Cache)
            }),
            (VERSION, 141) => Fields::exactly(&frame.payload, Idleness::read).map(Self::Idleness),
            (VERSION, 132) => {
                frame.words().and_then(|[code]| check(code as Code).err()).map(Self::DirectFailed)
            }
            _ => None,
        }
    }
}
