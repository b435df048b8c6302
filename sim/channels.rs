//! Each context's channel, as far as compute preemption goes. As in driver 580, a new context gets a preemption mode
//! and a trap handler, and a restored one gets neither. Nothing here allocates.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::config::{CONFIG, MOST_GPUS};
use super::outcome::Outcome;
use crate::abi::cuda::CudaError;
use crate::abi::pushbuffer::{
    self, DOORBELL, Entry, GET, NOP, PUT, SCRATCH, TRAP_HANDLER, WRITE_REGISTER, header,
};
use crate::abi::rm;

const ENTRIES: usize = 1024;
const WORDS_A_PUSH: usize = 16;
/// An entry has 40 bits for an address.
const LOW_ADDRESS: usize = 0x80_0000_0000;
const HANDLER: [u32; 2] = [0x7f3f, 0x1b75_4700];
const TURN_ON: [u32; 3] = [0, 1, 1];
const HANDLER_REGISTER: u32 = 0x42_4684;
/// Preemption at any instruction.
pub const CILP: u32 = 2;
pub const TOKEN: u32 = 0x1e;

#[repr(C)]
struct Memory {
    ring: [AtomicU64; ENTRIES],
    controls: [AtomicU32; 1024],
    pushes: [[AtomicU32; WORDS_A_PUSH]; ENTRIES],
}

pub struct Channel {
    memory: Option<&'static Memory>,
    /// The driver's own count, which it never checks against `PUT`.
    pushed: usize,
    /// The address of its page, while that is mapped.
    pub doorbell: Option<usize>,
    pub is_scheduled: bool,
    pub mode: u32,
    handler: [u32; 2],
    scratch: [u32; 3],
    handles_traps: bool,
}

static CHANNELS: [Mutex<Channel>; MOST_GPUS] = [const { Mutex::new(Channel::NEW) }; MOST_GPUS];

pub fn with<T>(device: usize, work: impl FnOnce(&mut Channel) -> T) -> T {
    work(&mut CHANNELS[device].lock().unwrap_or_else(std::sync::PoisonError::into_inner))
}

impl Channel {
    const NEW: Self = Self {
        memory: None,
        pushed: 0,
        doorbell: None,
        is_scheduled: false,
        mode: 0,
        handler: [0; 2],
        scratch: [0; 3],
        handles_traps: false,
    };

    /// Empties it, and returns the parameters of its allocation.
    pub fn reset(&mut self, device: usize) -> Outcome<rm::Channel> {
        let memory = self.memory.take().or_else(|| {
            let (wish, protection) = (LOW_ADDRESS + (device << 21), libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the mapping is new, and stays.
            unsafe {
                let mapped = libc::mmap(wish as _, size_of::<Memory>(), protection, flags, -1, 0);
                (mapped != libc::MAP_FAILED).then(|| &*mapped.cast::<Memory>())
            }
        });
        let memory = memory.ok_or(CudaError::OUT_OF_MEMORY)?;
        memory.ring.iter().for_each(|entry| entry.store(0, SeqCst));
        memory.controls.iter().for_each(|word| word.store(0, SeqCst));
        let ring = if CONFIG.hidden_channels { 0 } else { memory.ring.as_ptr() as u64 };
        *self = Self { memory: Some(memory), doorbell: self.doorbell, ..Self::NEW };
        Ok(rm::Channel::new(ring, ENTRIES as u32))
    }

    pub fn set_trap_handler(&mut self) -> Outcome {
        self.push(&[&[header(TRAP_HANDLER, 2)], &HANDLER])?;
        self.push(&[&[header(SCRATCH, 3)], &TURN_ON, &[header(WRITE_REGISTER, 1), HANDLER_REGISTER]])
    }

    /// As the loading of many kernels does.
    pub fn wrap_around(&mut self) -> Outcome {
        (0..ENTRIES).try_for_each(|_| self.push(&[&[NOP]]))
    }

    pub fn is_preemptible(&self) -> bool {
        self.mode == CILP && self.handler == HANDLER && self.handles_traps
    }

    /// The GPU reads it at once. If the ring is not as the driver left it, that is the end of the context.
    pub fn push(&mut self, parts: &[&[u32]]) -> Outcome {
        let (memory, index) = (self.memory.ok_or(CudaError::INVALID_CONTEXT)?, self.pushed % ENTRIES);
        if [GET, PUT].iter().any(|word| memory.controls[word / 4].load(SeqCst) != index as u32) {
            return Err(CudaError::ILLEGAL_ADDRESS);
        }
        let words = memory.pushes[index].iter().zip(parts.iter().copied().flatten());
        let count = words.map(|(to, from)| to.store(*from, SeqCst)).count();
        memory.ring[index].store(Entry::new(memory.pushes[index].as_ptr() as usize, count).0, SeqCst);
        self.pushed += 1;
        memory.controls[PUT / 4].store((self.pushed % ENTRIES) as u32, SeqCst);
        self.read(memory)
    }

    /// Reads what someone else has pushed, if they have rung for it.
    pub fn answer_doorbell(&mut self) -> Outcome {
        let Some((memory, page)) = self.memory.zip(self.doorbell).filter(|_| self.is_scheduled) else {
            return Ok(());
        };
        // SAFETY: the page is mapped.
        let rung = unsafe { AtomicU32::from_ptr((page + DOORBELL) as *mut u32) }.swap(0, SeqCst);
        if rung == TOKEN { self.read(memory) } else { Ok(()) }
    }

    fn read(&mut self, memory: &Memory) -> Outcome {
        let [get, put] = [GET, PUT].map(|word| &memory.controls[word / 4]);
        while get.load(SeqCst) != put.load(SeqCst) {
            let index = get.load(SeqCst) as usize;
            let entry = Entry(memory.ring[index].load(SeqCst));
            get.store(((index + 1) % ENTRIES) as u32, SeqCst);
            if entry != Entry::NOP {
                let push = memory.pushes.iter().find(|push| push.as_ptr() as usize == entry.address());
                let words = push.ok_or(CudaError::ILLEGAL_ADDRESS)?.each_ref().map(|word| word.load(SeqCst));
                self.execute(words.get(..entry.words()).ok_or(CudaError::ILLEGAL_ADDRESS)?)?;
            }
        }
        Ok(())
    }

    fn execute(&mut self, push: &[u32]) -> Outcome {
        for command in pushbuffer::commands(push) {
            match (command.method, &push[command.words][1..]) {
                (0, []) => {}
                (TRAP_HANDLER, &[high, low]) => self.handler = [high, low],
                (SCRATCH, &[first, value, mask]) => self.scratch = [first, value, mask],
                (WRITE_REGISTER, &[HANDLER_REGISTER]) => self.handles_traps = self.scratch == TURN_ON,
                _ => return Err(CudaError::ILLEGAL_ADDRESS),
            }
        }
        Ok(())
    }
}
