//! One piece of work for the copy workers, and how a slice of it is done.

use std::ops::Range;
use std::slice;

use super::{Filling, Kernels, SMALL_PAGE};
use crate::shim::sys;

const HUGE_PAGE: usize = 2 << 20;
static ZEROS: [u8; 64 << 10] = [0; _];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Save,
    Load,
    LoadZeros,
    Scan,
    Clear,
    Populate,
    Touch,
}

pub const TASKS: [Task; 7] =
    [Task::Save, Task::Load, Task::LoadZeros, Task::Scan, Task::Clear, Task::Populate, Task::Touch];

#[derive(Clone, Copy)]
pub struct Job {
    pub task: Task,
    pub to: usize,
    pub from: usize,
    pub length: usize,
    pub evicts: bool,
    /// How a load leaves its bytes.
    pub filling: Filling,
}

impl Job {
    pub fn new(task: Task, to: usize, from: usize, length: usize) -> Self {
        Self { task, to, from, length, evicts: false, filling: Filling::Streamed }
    }

    pub fn copy(task: Task, to: &mut [u8], from: &[u8]) -> Self {
        assert_eq!(to.len(), from.len());
        Self::new(task, to.as_mut_ptr() as usize, from.as_ptr() as usize, to.len())
    }

    pub fn slice(self, index: usize, slices: usize) -> Range<usize> {
        let unit = if matches!(self.task, Task::Populate | Task::Touch) { HUGE_PAGE } else { SMALL_PAGE };
        let edge = |index: usize| (self.length.div_ceil(unit) * index / slices * unit).min(self.length);
        edge(index)..edge(index + 1)
    }

    /// Returns true if a scan found data, or a page could not be faulted in.
    ///
    /// # Safety
    /// The job's memory must still be lent by its poster, and no other thread may run the same `part`.
    pub unsafe fn run(self, part: Range<usize>, kernels: Kernels) -> bool {
        // SAFETY: each task makes only the slices that its poster passed in.
        let to = || unsafe { slice::from_raw_parts_mut((self.to + part.start) as *mut u8, part.len()) };
        // SAFETY: as above.
        let from = || unsafe { slice::from_raw_parts((self.from + part.start) as *const u8, part.len()) };
        let flush = || kernels.flush(if self.evicts { from() } else { &[] });
        match self.task {
            Task::Save => {
                kernels.copy(to(), from());
                flush();
            }
            Task::Load => kernels.fill(to(), from(), self.filling),
            Task::LoadZeros => {
                to().chunks_mut(ZEROS.len())
                    .for_each(|to| kernels.fill(to, &ZEROS[..to.len()], self.filling));
            }
            Task::Clear => kernels.clear(to()),
            Task::Scan if !kernels.is_zero(from()) => return true,
            Task::Scan => flush(),
            Task::Populate => return !sys::populate(to()),
            Task::Touch => sys::touch(to()),
        }
        false
    }

    /// Demotes the cache lines of `part`. This runs after the slice is marked done, so that the posting thread need
    /// not wait for it.
    pub fn demote_lines(self, part: Range<usize>, flagged: bool, kernels: Kernels) {
        if matches!(self.task, Task::Save | Task::Scan) && self.evicts && !flagged {
            kernels.demote(self.from + part.start..self.from + part.end);
        }
    }
}
