//! Writes to another process's memory, which takes the right to trace it.

use std::io;

const MOST_PARTS: usize = libc::UIO_MAXIOV as usize;

/// Each part is an address there, and its bytes.
pub fn write(pid: i32, parts: &[(u64, &[u8])]) -> io::Result<()> {
    for parts in parts.chunks(MOST_PARTS) {
        let span = |start: usize, iov_len| libc::iovec { iov_base: start as *mut _, iov_len };
        let spans = |(address, bytes): &(u64, &[u8])| {
            (span(bytes.as_ptr() as usize, bytes.len()), span(*address as usize, bytes.len()))
        };
        let ((ours, theirs), count): ((Vec<_>, Vec<_>), _) =
            (parts.iter().map(spans).unzip(), parts.len() as u64);
        // SAFETY: the kernel only reads our memory, all of which is borrowed.
        match unsafe { libc::process_vm_writev(pid, ours.as_ptr(), count, theirs.as_ptr(), count, 0) } {
            -1 => return Err(io::Error::last_os_error()),
            written if written as usize == ours.iter().map(|span| span.iov_len).sum::<usize>() => {}
            _ => {
                return Err(io::Error::other(
                    "only part of it could be written; the host may be out of memory",
                ));
            }
        }
    }
    Ok(())
}
