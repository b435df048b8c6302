//! Makes this process's status page.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::PermissionsExt;

use super::fork;
use crate::abi::cuda;
use crate::abi::page::{self, Field, MappedPage, Page, Text};
use crate::abi::settings::Settings;

pub fn create(settings: &Settings) -> &'static Page {
    let status: &'static Page = match in_memfd() {
        Ok(mapped) => Box::leak(Box::new(mapped)),
        // The command then asks for the page over the socket.
        Err(_) => {
            let page = Box::leak(Box::new(Page::blank()));
            page.set(Field::Magic, page::MAGIC);
            page
        }
    };
    if let Some(file) = std::env::var_os(cuda::JOB_VARIABLE).filter(|file| !file.is_empty()) {
        status.set(Field::InJob, 1);
        status.set(Field::Job, cuda::job_id(file.as_encoded_bytes()));
    }
    status.set_text(Text::Name, settings.name.as_deref().unwrap_or_default());
    status.set_text(Text::ShimVersion, env!("CARGO_PKG_VERSION"));
    // The pid is written last, since readers ignore a page that has none.
    status.set(Field::Pid, std::process::id().into());
    status
}

fn in_memfd() -> io::Result<MappedPage> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string. This is a raw call because glibc had no wrapper before 2.27.
    let file = match unsafe { libc::syscall(libc::SYS_memfd_create, page::MEMFD_NAME.as_ptr(), flags) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new and ours.
        descriptor => unsafe { File::from_raw_fd(descriptor as i32) },
    };
    file.set_len(page::SIZE as u64)?;
    file.set_permissions(PermissionsExt::from_mode(0o600))?;
    // SAFETY: the descriptor is open, and this takes no pointer.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mapped = MappedPage::map(&file)?;
    mapped.set(Field::Magic, page::MAGIC);
    // The descriptor is how other processes find the page, so it stays open for good.
    std::mem::forget(fork::CloseInChild::new(file.into_raw_fd()));
    Ok(mapped)
}
