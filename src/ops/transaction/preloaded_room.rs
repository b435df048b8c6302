//! Finds room for members whose blocks are on the GPU already, in buffers that their restores will free.

use std::time::Duration;

use super::{GpuLocks, Handle, Transaction};
use crate::abi::page::Field;
use crate::ops::options::RestoreOptions;

impl Transaction<'_> {
    /// The locks on the GPUs, if the target fits now. Otherwise the buffers are freed, since another may need the room.
    pub(super) fn room_beside_preloaded(&mut self, restore_options: &RestoreOptions) -> Option<GpuLocks> {
        // No more than is mapped after the driver's restore, which must fit beside the buffer.
        let share = |handle: &Handle| {
            let preloaded = handle.preloaded.as_ref()?;
            Some((preloaded.gpu, preloaded.bytes.min(handle.member.field(Field::DirectOffloaded))))
        };
        self.checks.freed_by_restore = self.handles.iter().filter_map(share).collect();
        self.checks.freed_by_restore.first()?;
        let at_once = RestoreOptions { wait: Duration::ZERO, device_map: restore_options.device_map.clone() };
        let locks = self.wait_for_room(&self.off_gpu(), &[], &at_once, self.checks.are_skipped()).ok();
        self.checks.freed_by_restore.clear();
        if locks.is_none() {
            self.handles.iter_mut().for_each(|handle| handle.preloaded = None);
        }
        locks
    }
}
