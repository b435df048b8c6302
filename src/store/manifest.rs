//! What a saved image or snapshot consists of.
//!
//! ```text
//! cuwake-manifest VERSION BLAKE3-OF-THE-REST \n JSON
//! ```
//!
//! Within a version, fields may be added if a reader can do without them. One that names chunks needs a new
//! version, since an older sweep would free those.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::chunk::{CHUNK, Hash};
use super::liveness::Owner;

pub const FOLDER: &str = "manifests";
/// How the names of stored images start.
pub const STORED_PREFIX: &str = "parked-";
/// Room for about 2 TiB of chunks.
pub const LARGEST: usize = 64 << 20;
const MAGIC: &str = "cuwake-manifest";
const VERSION: u32 = 1;
const LONGEST_NAME: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Seconds since 1970.
    pub created: f64,
    pub target: String,
    /// Ties the images to the processes that gave them up.
    pub token: String,
    /// A process may be waiting for these images, and have no other copy.
    pub in_use: bool,
    /// Of a stored image: one for each of `processes`, or none if they are not all known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owners: Vec<Owner>,
    pub processes: Vec<Images>,
    pub snapshot: Option<Snapshot>,
}

/// What one process held for the GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    pub extents: Vec<Extent>,
    /// The UUID of its GPU, if it had just one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// The shim's number for it.
    pub id: u32,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub length: u64,
    /// One for each 2 MiB; `None` is zeros.
    pub chunks: Vec<Option<Hash>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub host: Host,
    /// What the processes have mapped or open, which must be the same wherever they start.
    pub needed_files: Vec<NeededFile>,
    /// CRIU's images, and the contents of the files in `/dev/shm`.
    pub files: Vec<File>,
    pub root_pid: i32,
    /// Threads included.
    pub highest_pid: i32,
    pub target_name: Option<String>,
    pub runtime_dirs: Vec<String>,
    /// Where the tree has Unix sockets bound, the shims' apart.
    pub socket_paths: Vec<String>,
    /// The standard streams, which a start replaces with its own.
    pub streams: Vec<Stream>,
    /// The TCP ports of the highest process that listens.
    #[serde(default)]
    pub ports: Vec<u16>,
    /// Those that the tree had open for writing.
    #[serde(default)]
    pub written_files: Vec<NeededFile>,
    /// Those that it only appended to, which may have grown since.
    #[serde(default)]
    pub appended_files: Vec<NeededFile>,
    /// What `cuwake run --for-snapshot` was given. Empty if that is not known.
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub automatic: Option<Automatic>,
}

/// What an automatic snapshot depends on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Automatic {
    /// What it was launched with, each by what users call it. A variable has a hash in place of its value.
    pub key: BTreeMap<String, String>,
    pub read_files: Vec<NeededFile>,
    /// Where each program and library lies that it has reached through a link.
    pub links: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub architecture: String,
    /// The instruction sets that the program may have chosen to use.
    pub cpu_features: Vec<String>,
    pub driver: String,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub model: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NeededFile {
    pub path: String,
    pub bytes: u64,
    /// Nanoseconds since 1970. The hash is compared only if this differs.
    pub modified: i64,
    /// The inode's time of change, which no one can set. If it is known, the hash is compared if this differs too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<i64>,
    /// BLAKE3, in hexadecimal.
    pub hash: String,
    /// Its name among `files`, for the shim, which a host with a later cuwake would lack.
    pub saved_as: Option<String>,
    /// The user and group of a file that is saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub name: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub descriptor: u8,
    /// As CRIU's `--inherit-fd` names it, or `tty`.
    pub resource: String,
}

impl Content {
    /// The length of each of the chunks that `length` bytes make.
    pub fn lengths(length: u64) -> impl Iterator<Item = usize> {
        (0..length).step_by(CHUNK).map(move |offset| (length - offset).min(CHUNK as u64) as usize)
    }

    pub fn pieces(&self) -> impl Iterator<Item = (Option<Hash>, usize)> {
        self.chunks.iter().copied().zip(Self::lengths(self.length))
    }

    /// Each that is not zeros, with its length.
    pub fn stored_chunks(&self) -> impl Iterator<Item = (Hash, usize)> {
        self.pieces().filter_map(|(hash, length)| Some((hash?, length)))
    }

    /// Less the zeros.
    pub fn data_bytes(&self) -> u64 {
        self.stored_chunks().map(|(_, length)| length as u64).sum()
    }
}

impl Manifest {
    /// False if its owners are not known.
    pub fn all_owners(&self, test: impl Fn(&Owner) -> bool) -> bool {
        !self.owners.is_empty() && self.owners.len() == self.processes.len() && self.owners.iter().all(test)
    }

    /// A stored image that no process can ever take.
    pub fn is_abandoned(&self) -> bool {
        self.snapshot.is_none() && self.all_owners(Owner::is_gone_for_good)
    }

    /// It may be a process's only copy.
    pub fn is_needed(&self) -> bool {
        self.in_use && !self.is_abandoned()
    }

    pub fn images(&self) -> impl Iterator<Item = &Content> {
        self.processes.iter().flat_map(|process| &process.extents).map(|extent| &extent.content)
    }

    pub fn files(&self) -> impl Iterator<Item = &Content> {
        self.snapshot.iter().flat_map(|snapshot| &snapshot.files).map(|file| &file.content)
    }

    /// Each with its length. One may come several times.
    pub fn chunks(&self) -> impl Iterator<Item = (Hash, usize)> {
        self.files().chain(self.images()).flat_map(Content::stored_chunks)
    }

    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        let body = serde_json::to_vec(self)?;
        let bytes = [format!("{MAGIC} {VERSION} {}\n", blake3::hash(&body)).as_bytes(), &body].concat();
        // Nothing is written that could not be read.
        ensure!(bytes.len() <= LARGEST, "its manifest would be larger than {LARGEST} bytes");
        self.check().map(|()| bytes)
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let end = bytes.iter().take(256).position(|byte| *byte == b'\n').unwrap_or(0);
        let mut words = str::from_utf8(&bytes[..end]).unwrap_or_default().split(' ');
        let (Some(MAGIC), Some(Ok(version))) = (words.next(), words.next().map(str::parse::<u32>)) else {
            bail!("it is not a manifest");
        };
        ensure!(
            version <= VERSION,
            "it has format {version}, and this cuwake reads up to {VERSION}; upgrade cuwake"
        );
        let body = &bytes[end + 1..];
        ensure!(
            version > 0 && words.next() == Some(&blake3::hash(body).to_hex()),
            "it is damaged: its checksum is wrong"
        );
        let manifest: Self = serde_json::from_slice(body).context("it is malformed")?;
        manifest.check().context("it is malformed").map(|()| manifest)
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(token_bytes(&self.token).is_some(), "its token is not 32 hexadecimal digits");
        for content in self.files().chain(self.images()) {
            ensure!(
                content.length.div_ceil(CHUNK as u64) == content.chunks.len() as u64,
                "a length does not match its chunks"
            );
        }
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        for File { name, .. } in &snapshot.files {
            ensure!(is_plain_file_name(name), "{name:?} is not a plain file name");
        }
        for dir in &snapshot.runtime_dirs {
            ensure!(
                dir.starts_with('/') && dir.len() > 1 && !dir.contains(".."),
                "{dir:?} is no runtime directory"
            );
        }
        ensure!(
            snapshot.streams.iter().all(|stream| stream.descriptor <= 2),
            "a stream is not a standard one"
        );
        ensure!((2..=snapshot.highest_pid).contains(&snapshot.root_pid), "its pids are out of range");
        Ok(())
    }
}

pub fn is_plain_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
}

pub fn new_token() -> anyhow::Result<String> {
    let mut bytes = [0; 16];
    ensure!(
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())? == 16,
        "the kernel gave too few random bytes"
    );
    Ok(token_text(bytes))
}

pub fn token_text(bytes: [u8; 16]) -> String {
    format!("{:032x}", u128::from_be_bytes(bytes))
}

pub fn token_bytes(token: &str) -> Option<[u8; 16]> {
    u128::from_str_radix(token, 16).ok().map(u128::to_be_bytes).filter(|bytes| token_text(*bytes) == token)
}

/// For the command line.
pub fn parse_name(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:".contains(c);
    match text.len() <= LONGEST_NAME
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_allowed)
    {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "expected up to {LONGEST_NAME} letters, digits and . _ - / : with a letter or digit first"
        )),
    }
}

/// One flat folder, so that `a` and `a/b` can both be names.
pub(super) fn key(name: &str) -> String {
    format!("{FOLDER}/{}", name.replace('/', "="))
}

pub(super) fn name_at(object: &str) -> Option<String> {
    parse_name(&object.replace('=', "/")).ok().filter(|_| !object.contains('/'))
}
