//! CRIU cannot dump an io_uring, and libuv opens one whatever it is told. So a launch can be denied them.

use anyhow::{Context, bail};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

use super::failure::refused;
use super::links;
use super::process::Process;

/// For this process and all that it starts, the kernel then seems to have none. Programs fall back to epoll.
pub fn deny() -> anyhow::Result<()> {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    // The call has this number in every ABI, so the architecture needs no check.
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, std::mem::offset_of!(libc::seccomp_data, nr) as u32),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_io_uring_setup as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // This is no sandbox, so it need not slow the program down with a sandbox's mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads the filter.
    let install =
        || unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &filter) } == 0;
    // Only root may have a filter and still gain privileges.
    let is_installed = install() || (rustix::thread::set_no_new_privs(true).is_ok() && install());
    is_installed
        .then_some(())
        .ok_or_else(std::io::Error::last_os_error)
        .context("cannot turn io_uring off; set the sysctl kernel.io_uring_disabled=2 instead")
}

pub fn check(tree: &[Process]) -> anyhow::Result<()> {
    for process @ Process { pid, command, .. } in tree {
        let links = links::all_in(&process.dir().join("fd"))
            .map_err(|error| refused(format!("cannot tell whether pid {pid} uses io_uring: {error:#}")))?;
        if links.iter().any(|(_, target)| target.as_os_str() == "anon_inode:[io_uring]") {
            bail!(refused(format!(
                "pid {pid} ({command}) uses io_uring, which CRIU cannot dump; start it with `cuwake run --for-snapshot`"
            )));
        }
    }
    Ok(())
}
