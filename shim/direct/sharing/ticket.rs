//! What the program gets in place of the driver's handle to shared memory or an event. The driver's would name
//! memory that a checkpoint frees, whereas a ticket can be redeemed at any time.

use crate::abi::cuda::IpcHandle;
use crate::abi::peer::PeerId;

/// Starts a ticket in either form. The last byte is the version of everything that peers tell each other.
pub const MAGIC: [u8; 8] = *b"CUWAKEt1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub exporter: PeerId,
    /// The exporter's number for the allocation or event. It is never 0, and never used again.
    pub serial: u64,
}

/// A ticket in the 64 bytes of an IPC handle, with the part of the allocation that it is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IpcTicket {
    pub ticket: Ticket,
    pub offset: u64,
    /// 0 for an event.
    pub size: u64,
}

impl IpcTicket {
    pub fn to_handle(self) -> IpcHandle {
        let Ticket { exporter, serial } = self.ticket;
        IpcHandle::from_words([
            u64::from_le_bytes(MAGIC),
            exporter.0,
            serial,
            self.offset,
            self.size,
            0,
            0,
            0,
        ])
    }

    /// `None` for a handle of the driver's.
    pub fn read(handle: &IpcHandle) -> Option<Self> {
        let [magic, exporter, serial, offset, size, ..] = handle.words();
        let ticket = Ticket { exporter: PeerId(exporter), serial };
        (magic.to_le_bytes() == MAGIC).then_some(Self { ticket, offset, size })
    }
}
