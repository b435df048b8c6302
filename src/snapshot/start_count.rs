//! Tells each shim of a restored tree that this is a new start, and waits for the program's hooks.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use procfs::process::{MMPermissions, MMapPath};

use crate::abi::starts::{MARK, Starts};
use crate::ops::embedded::SHIM_FILE;
use crate::os::process::Process;

/// One process's `Starts`.
pub struct StartCount {
    pid: i32,
    memory: File,
    address: u64,
}

impl StartCount {
    /// Counts a start in each process whose shim knows of that. They must be stopped.
    pub fn raise(tree: &[Process]) -> anyhow::Result<Vec<Self>> {
        let counts = tree.iter().filter_map(|process| Self::find(process).transpose());
        let counts = counts.collect::<anyhow::Result<Vec<_>>>()?;
        for it in &counts {
            it.set(offset_of!(Starts, count), it.get(offset_of!(Starts, count))? + 1)?;
            it.set(offset_of!(Starts, finished_hooks), 0)?;
        }
        Ok(counts)
    }

    fn find(process: &Process) -> anyhow::Result<Option<Self>> {
        for map in process.mappings("maps")? {
            if map.perms.contains(MMPermissions::WRITE)
                && matches!(&map.pathname, MMapPath::Path(path) if path.ends_with(SHIM_FILE))
            {
                let memory = File::options().read(true).write(true).open(process.dir().join("mem"))?;
                let mut data = vec![0; (map.address.1 - map.address.0) as usize];
                memory.read_exact_at(&mut data, map.address.0)?;
                if let Some(at) = memchr::memmem::find(&data, &MARK) {
                    return Ok(Some(Self { pid: process.pid, memory, address: map.address.0 + at as u64 }));
                }
            }
        }
        Ok(None)
    }

    fn get(&self, field: usize) -> std::io::Result<u32> {
        let mut word = [0; 4];
        self.memory.read_exact_at(&mut word, self.address + field as u64).map(|()| u32::from_ne_bytes(word))
    }

    fn set(&self, field: usize, value: u32) -> std::io::Result<()> {
        self.memory.write_all_at(&value.to_ne_bytes(), self.address + field as u64)
    }

    pub fn wait_for_hooks(&self, deadline: Instant) {
        // One that has exited has none.
        let [hooks, finished] = [offset_of!(Starts, hooks), offset_of!(Starts, finished_hooks)];
        let hooks = self.get(hooks).unwrap_or(0);
        while self.get(finished).is_ok_and(|finished| finished < hooks) {
            if Instant::now() >= deadline {
                return tracing::warn!(
                    "a hook of pid {} is still running; --lock-timeout limits the wait",
                    self.pid
                );
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
