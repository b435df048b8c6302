//! How the protocol speaks of images and their pieces.

/// An image travels in pieces of this size, but for its last.
pub const PIECE: usize = 2 << 20;
/// The id of the direct engine's copies. The staged engine's images count from 0.
pub const BLOCK_CACHE: u32 = 256;

/// One run of a process's memory that holds an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub id: u32,
    pub address: u64,
    pub length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub extent: u32,
    pub index: u32,
}

/// Pieces of the block cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: u32,
    pub end: u32,
}

impl Window {
    pub fn pages(self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }

    /// Those that no later window needs, once this one's blocks are back on the GPU.
    pub fn spent(self) -> std::ops::Range<usize> {
        self.start.saturating_sub(1) as usize..self.end.saturating_sub(1) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SavedBlock {
    /// Of all such blocks.
    pub count: u32,
    pub gpu_address: u64,
    /// In the block cache, unless it is packed.
    pub offset: Option<u64>,
}

/// Where the images of one checkpoint are now safe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredPlace {
    pub checkpoint: u64,
    pub token: [u8; 16],
    /// Its place in the manifest.
    pub process: u32,
    pub store: String,
    pub manifest: String,
}

/// Reads a payload from the front.
pub struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// `None` if `read` leaves anything over.
    pub fn exactly<T>(payload: &'a [u8], read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut fields = Self(payload);
        read(&mut fields).filter(|_| fields.0.is_empty())
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub fn word(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn long(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Option<String> {
        let length = self.word()? as usize;
        String::from_utf8(self.0.split_off(..length)?.to_vec()).ok()
    }
}

impl Extent {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        [&self.id.to_le_bytes()[..], &self.address.to_le_bytes(), &self.length.to_le_bytes()].concat()
    }

    pub(super) fn read(fields: &mut Fields) -> Option<Self> {
        // An address space is far smaller, and the command makes a list of the pieces.
        Some(Self {
            id: fields.word()?,
            address: fields.long()?,
            length: fields.long().filter(|length| *length < 1 << 44)?,
        })
    }
}

impl Piece {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        [self.extent.to_le_bytes(), self.index.to_le_bytes()].concat()
    }

    pub(super) fn read(fields: &mut Fields) -> Option<Self> {
        Some(Self { extent: fields.word()?, index: fields.word()? })
    }
}

impl SavedBlock {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let offset = self.offset.unwrap_or(u64::MAX);
        [&self.count.to_le_bytes()[..], &self.gpu_address.to_le_bytes(), &offset.to_le_bytes()].concat()
    }

    pub(super) fn read(fields: &mut Fields) -> Option<Self> {
        // As for an extent, the command makes a list of them.
        let (count, gpu_address) = (fields.word().filter(|count| *count < 1 << 23)?, fields.long()?);
        Some(Self { count, gpu_address, offset: Some(fields.long()?).filter(|offset| *offset != u64::MAX) })
    }
}

impl StoredPlace {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let text = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
        [
            &self.checkpoint.to_le_bytes()[..],
            &self.token,
            &self.process.to_le_bytes(),
            &text(&self.store),
            &text(&self.manifest),
        ]
        .concat()
    }

    pub(super) fn read(fields: &mut Fields) -> Option<Self> {
        Some(Self {
            checkpoint: fields.long()?,
            token: fields.array()?,
            process: fields.word()?,
            store: fields.text()?,
            manifest: fields.text()?,
        })
    }
}
