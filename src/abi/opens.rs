//! The list of the files that a program opens before its automatic snapshot. Each record is
//!
//! ```text
//! Use: u8 | nanoseconds since 1970: i64 | an absolute path | 0
//! ```
//!
//! Whoever is to read the list holds a lock on it, and the shim stops adding to one that is not locked.

use std::ffi::CStr;

/// It holds the list's path.
pub const VARIABLE: &CStr = c"_CUWAKE_OPENS";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read = 1,
    /// Opened to be read and written.
    Update = 2,
    Overwrite = 3,
}

pub struct Record<'a> {
    pub used_to: Use,
    pub time: i64,
    pub path: &'a [u8],
}

pub fn head(used_to: Use, time: i64) -> [u8; 9] {
    let mut head = [used_to as u8; 9];
    head[1..].copy_from_slice(&time.to_le_bytes());
    head
}

/// `None` if the list is malformed.
pub fn records(mut list: &[u8]) -> Option<Vec<Record<'_>>> {
    let mut records = Vec::new();
    while !list.is_empty() {
        let ([kind, time @ ..], rest) = list.split_first_chunk::<9>()?;
        let used_to =
            [Use::Read, Use::Update, Use::Overwrite].into_iter().find(|known| *known as u8 == *kind)?;
        let path = CStr::from_bytes_until_nul(rest).ok()?.to_bytes();
        records.push(Record { used_to, time: i64::from_le_bytes(*time), path });
        list = &rest[path.len() + 1..];
    }
    Some(records)
}
