//! Finds kernel modules through which another device may have registered the engine's pages. A registration makes no
//! CUDA call, so an open device file is taken as a sign of one.

use std::path::Path;
use std::{fs, io};

use crate::abi::page::{Hazard, Page};

const KINDS: [Hazard; 3] = [Hazard::Peermem, Hazard::GdrCopy, Hazard::GpuDirectStorage];

fn kind_of(file: &Path) -> io::Result<Option<Hazard>> {
    let name = file.as_os_str().as_encoded_bytes();
    let has_peermem = || {
        Ok::<_, io::Error>(
            fs::exists("/sys/module/nvidia_peermem")? || fs::exists("/sys/module/nv_peer_mem")?,
        )
    };
    Ok(if name.starts_with(b"/dev/gdrdrv") {
        Some(Hazard::GdrCopy)
    } else if name.starts_with(b"/dev/nvidia-fs") {
        Some(Hazard::GpuDirectStorage)
    } else {
        (name.starts_with(b"/dev/infiniband/uverbs") && has_peermem()?).then_some(Hazard::Peermem)
    })
}

fn find() -> io::Result<Vec<Hazard>> {
    let mut found = Vec::new();
    for descriptor in fs::read_dir("/proc/self/fd")? {
        match fs::read_link(descriptor?.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => found.extend(kind_of(&file?)?),
        }
    }
    Ok(found)
}

/// Shows the registrations as hazards on the status page. If the open files cannot be listed, it shows every kind.
pub fn publish(status: &Page) {
    let found = find().unwrap_or(KINDS.to_vec());
    KINDS.into_iter().for_each(|kind| status.set_hazard(kind, found.contains(&kind)));
}

pub fn withdraw(status: &Page) {
    KINDS.into_iter().for_each(|kind| status.set_hazard(kind, false));
}
