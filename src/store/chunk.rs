//! One chunk: its name, and its two forms at rest. A file as long as the chunk holds it plain, and a shorter one
//! holds a zstd frame.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::backend::Backend;
use super::buffer::{Buffer, Unfit};

pub const CHUNK: usize = crate::abi::protocol::PIECE;
pub const FOLDER: &str = "chunks";
/// Compression must save a quarter. Weights shrink by less, and would only start more slowly.
const WORTHWHILE: (usize, usize) = (3, 4);
const SAMPLE: usize = 16 << 10;
const LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Hash(blake3::Hash);

/// False for zeros.
pub fn has_data(bytes: &[u8]) -> bool {
    bytes.chunks(1024).any(|run| run.iter().fold(0, |all, byte| all | byte) != 0)
}

impl Hash {
    /// `None` for zeros.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        has_data(bytes).then(|| Self(blake3::hash(bytes)))
    }

    pub(super) fn key(self) -> String {
        let hex = self.0.to_hex();
        format!("{FOLDER}/{}/{hex}", &hex[..2])
    }

    /// From an object's name within the folder.
    pub(super) fn named(name: &str) -> Option<Self> {
        blake3::Hash::from_hex(name.split_once('/')?.1).ok().map(Self)
    }
}

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        hash.0.to_hex().to_string()
    }
}

impl TryFrom<String> for Hash {
    type Error = blake3::HexError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        blake3::Hash::from_hex(hex).map(Self)
    }
}

pub enum Flaw {
    Missing,
    Damaged,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "is missing",
            Self::Damaged => "is damaged: its bytes do not match its name",
        })
    }
}

/// What one thread works with.
pub struct Scratch {
    pub plain: Buffer,
    packed: Buffer,
    is_packed: bool,
    packer: zstd::bulk::Compressor<'static>,
    unpacker: zstd::bulk::Decompressor<'static>,
}

impl Scratch {
    pub fn new() -> std::io::Result<Self> {
        let (packer, unpacker) = (zstd::bulk::Compressor::new(LEVEL)?, zstd::bulk::Decompressor::new()?);
        Ok(Self {
            plain: Buffer::new(CHUNK)?,
            packed: Buffer::new(CHUNK)?,
            is_packed: false,
            packer,
            unpacker,
        })
    }

    /// The form in which to store `bytes`.
    pub fn pack<'a>(&'a mut self, bytes: &'a [u8]) -> anyhow::Result<&'a [u8]> {
        // zstd fails when the result does not fit, which is the test.
        let mut shrink = |bytes: &[u8]| {
            self.packer
                .compress_to_buffer(bytes, self.packed.resized(bytes.len() * WORTHWHILE.0 / WORTHWHILE.1))
                .ok()
        };
        let mut samples = bytes.chunks(SAMPLE).step_by(CHUNK / SAMPLE / 8);
        let packed = samples.any(|sample| shrink(sample).is_some()).then(|| shrink(bytes)).flatten();
        Ok(packed.map_or(bytes, |length| self.packed.resized(length)))
    }

    /// Leaves the chunk in `plain`, unchecked.
    fn fetch(&mut self, backend: &dyn Backend, hash: Hash, length: usize) -> anyhow::Result<Option<Flaw>> {
        match backend.get(&hash.key(), &mut self.plain) {
            Ok(false) => return Ok(Some(Flaw::Missing)),
            Err(error) if error.is::<Unfit>() => return Ok(Some(Flaw::Damaged)),
            other => other?,
        };
        self.is_packed = self.plain.len() != length;
        if self.is_packed {
            std::mem::swap(&mut self.plain, &mut self.packed);
            if self.unpacker.decompress_to_buffer(&self.packed, self.plain.resized(length)).ok()
                != Some(length)
            {
                return Ok(Some(Flaw::Damaged));
            }
        }
        Ok(None)
    }

    pub(super) fn load(
        &mut self,
        backend: &dyn Backend,
        hash: Hash,
        length: usize,
    ) -> anyhow::Result<Option<Flaw>> {
        let flaw = self.fetch(backend, hash, length)?;
        Ok(flaw.or_else(|| (blake3::hash(&self.plain) != hash.0).then_some(Flaw::Damaged)))
    }

    pub(super) fn finds_stored(
        &mut self,
        backend: &dyn Backend,
        hash: Hash,
        bytes: &[u8],
    ) -> anyhow::Result<bool> {
        Ok(self.fetch(backend, hash, bytes.len())?.is_none() && *self.plain == *bytes)
    }

    /// What the last `load` read.
    pub(super) fn as_stored(&self) -> &[u8] {
        if self.is_packed { &self.packed } else { &self.plain }
    }
}
