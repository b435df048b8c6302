//! One connection that carries pieces of an image to or from a shim.

use std::time::Duration;

use anyhow::{Context, bail};

use crate::abi::protocol::{Extent, Piece, Reply, Request, SavedBlock, StoredPlace};
use crate::store::manifest::Content;
use crate::store::{Buffer, CHUNK};
use crate::target::{Connection, Member};

/// No request involves the driver, but freeing a large pool takes a while.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct ImageConnection<'a> {
    member: &'a Member,
    /// Made with the first request, since the shim drops a new client that is silent. It is dropped after an error,
    /// since the shim would take the next request for the rest of a piece.
    connection: Option<Connection>,
    buffer: Buffer,
}

/// Each with its length.
pub fn pieces_of(extent: &Extent) -> Vec<(Piece, usize)> {
    (0..).map(|index| Piece { extent: extent.id, index }).zip(Content::lengths(extent.length)).collect()
}

impl<'a> ImageConnection<'a> {
    pub fn to(member: &'a Member) -> anyhow::Result<Self> {
        Ok(Self { member, connection: None, buffer: Buffer::new(CHUNK)? })
    }

    fn call(&mut self, request: &Request, bytes: &[u8]) -> anyhow::Result<Reply> {
        let member = self.member;
        let connection = self.connection.take().or_else(|| connect(member));
        let mut connection = connection.with_context(|| gone_or(member, "its control socket is gone"))?;
        let reply = connection
            .call_with(request, bytes, PATIENCE, || member.is_alive())
            .with_context(|| gone_or(member, "its shim does not answer"))?;
        self.connection = Some(connection);
        Ok(reply)
    }

    /// The checkpoint's number, and its images.
    pub fn extents(&mut self) -> anyhow::Result<(u64, Vec<Extent>)> {
        match self.call(&Request::Extents, &[])? {
            Reply::Extents { checkpoint, extents } => Ok((checkpoint, extents)),
            _ => bail!(
                "it has no image that can be moved: a restore has begun, or the driver wrote it in an unknown way"
            ),
        }
    }

    /// `None` for a piece that is known to be zeros.
    pub fn read(&mut self, (piece, length): (Piece, usize)) -> anyhow::Result<Option<&[u8]>> {
        match self.call(&Request::Read(piece), &[])? {
            Reply::Bytes(0) => Ok(None),
            Reply::Bytes(sent) if sent as usize == length => self.receive(length).map(Some),
            _ => bail!("someone else has begun to restore it"),
        }
    }

    /// One of the direct engine's blocks, unpacked. `None` past the last, or if the shim is one that does not pack.
    pub fn block(&mut self, index: u32) -> anyhow::Result<Option<(SavedBlock, &[u8])>> {
        let Reply::Block(block) = self.call(&Request::Block(index), &[])? else { return Ok(None) };
        Ok(Some((block, self.receive(CHUNK)?)))
    }

    fn receive(&mut self, length: usize) -> anyhow::Result<&[u8]> {
        let mut connection = self.connection.take().context("it is not connected")?;
        let received = connection.receive(self.buffer.resized(length), PATIENCE);
        received.with_context(|| gone_or(self.member, "its shim stopped sending"))?;
        self.connection = Some(connection);
        Ok(&self.buffer)
    }

    pub fn release(&mut self, place: StoredPlace) -> anyhow::Result<()> {
        self.expect_done(&Request::Release(place), &[], "someone else has begun to restore it")
    }

    /// No bytes stand for zeros.
    pub fn write(&mut self, token: [u8; 16], piece: Piece, bytes: &[u8]) -> anyhow::Result<()> {
        let request = Request::Write { token, piece, length: bytes.len() as u32 };
        self.expect_done(&request, bytes, "the manifest does not fit the image that it gave up")
    }

    pub fn finish_fetch(&mut self, token: [u8; 16]) -> anyhow::Result<()> {
        self.expect_done(
            &Request::FinishFetch { token },
            &[],
            "the manifest lacks part of the image that it gave up",
        )
    }

    /// Returns false if its shim is too old.
    pub fn fetch_all_but_blocks(&mut self, token: [u8; 16]) -> anyhow::Result<bool> {
        Ok(self.call(&Request::FetchAllButBlocks { token }, &[])? == Reply::Done)
    }

    fn expect_done(
        &mut self,
        request: &Request,
        bytes: &[u8],
        otherwise: &'static str,
    ) -> anyhow::Result<()> {
        if self.call(request, bytes)? == Reply::Done { Ok(()) } else { bail!(otherwise) }
    }
}

/// A shim makes its socket again within a second, if someone has removed it.
fn connect(member: &Member) -> Option<Connection> {
    let again = |_| {
        std::thread::sleep(Duration::from_millis(100));
        member.connect()
    };
    let connection = member.connect().or_else(|| (0..30).take_while(|_| member.is_alive()).find_map(again));
    connection.inspect(Connection::widen)
}

fn gone_or(member: &Member, otherwise: &'static str) -> &'static str {
    if member.is_alive() { otherwise } else { "target exited" }
}
