//! The list of the files that a program opens before its automatic snapshot. Each record is
//!
//! ```text
//! Use: u8 | the time: i64 | the file's ctime: i64 | an absolute path | 0
//! ```
//!
//! Times are nanoseconds since 1970, little-endian.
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
    /// Run as a program, or loaded as a library.
    Load = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub used_to: Use,
    pub time: i64,
    /// It also tells the file from another that the path has led to since.
    pub changed: i64,
    pub path: &'a [u8],
}

impl Record<'_> {
    /// All that comes before the path.
    pub fn head(&self) -> [u8; 17] {
        let mut head = [self.used_to as u8; 17];
        head[1..9].copy_from_slice(&self.time.to_le_bytes());
        head[9..].copy_from_slice(&self.changed.to_le_bytes());
        head
    }
}

/// `None` if the list is malformed.
pub fn records(mut list: &[u8]) -> Option<Vec<Record<'_>>> {
    let mut records = Vec::new();
    while !list.is_empty() {
        let (kind, rest) = list.split_first()?;
        let (time, rest) = rest.split_first_chunk()?;
        let (changed, rest) = rest.split_first_chunk()?;
        let uses = [Use::Read, Use::Update, Use::Overwrite, Use::Load];
        let used_to = uses.into_iter().find(|known| *known as u8 == *kind)?;
        let path = CStr::from_bytes_until_nul(rest).ok()?.to_bytes();
        let [time, changed] = [*time, *changed].map(i64::from_le_bytes);
        records.push(Record { used_to, time, changed, path });
        list = &rest[path.len() + 1..];
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_its_bytes_and_a_cut_one_is_malformed() {
        let record = Record { used_to: Use::Load, time: 0x0201, changed: 3, path: b"/a" };
        let bytes = b"\x04\x01\x02\0\0\0\0\0\0\x03\0\0\0\0\0\0\0/a\0";
        assert_eq!(record.head(), bytes[..17]);
        assert_eq!(records(&bytes.repeat(2)), Some(vec![record; 2]));
        assert!((1..bytes.len()).all(|length| records(&bytes[..length]).is_none()));
    }
}
