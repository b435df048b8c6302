//! Each context's channel, as far as compute preemption goes. As in driver 580, a new context gets a preemption mode
//! and a trap handler, and a restored one gets neither. Nothing here allocates.

use std::sync::Mutex;

use super::config::{CONFIG, MOST_GPUS};
use super::outcome::Outcome;
use crate::abi::cuda::CudaError;
use crate::abi::pushbuffer::{self, Entry, NOP, SCRATCH, SEMAPHORE, TRAP_HANDLER, WRITE_REGISTER, header};
use crate::abi::rm;

const ENTRIES: usize = 1024;
const WORDS_A_PUSH: usize = 8;
/// An entry has 40 bits for an address.
const LOW_ADDRESS: usize = 0x80_0000_0000;
const HANDLER: [u32; 2] = [0x7f3f, 0x1b75_4700];
const TURN_ON: [u32; 3] = [0, 1, 1];
const HANDLER_REGISTER: u32 = 0x42_4684;
/// Preemption at any instruction.
pub const CILP: u32 = 2;

struct Memory {
    ring: [u64; ENTRIES],
    pushes: [[u32; WORDS_A_PUSH]; ENTRIES],
}

pub struct Channel {
    memory: Option<&'static mut Memory>,
    pushed: usize,
    read: usize,
    pub is_enabled: bool,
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
        read: 0,
        is_enabled: true,
        mode: 0,
        handler: [0; 2],
        scratch: [0; 3],
        handles_traps: false,
    };

    /// Empties it, and returns the parameters of its allocation.
    pub fn reset(&mut self, device: usize) -> Outcome<rm::Channel> {
        let memory = self.memory.take().or_else(|| {
            let (wish, protection) = (LOW_ADDRESS + (device << 20), libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the mapping is new, and stays.
            unsafe {
                let mapped = libc::mmap(wish as _, size_of::<Memory>(), protection, flags, -1, 0);
                (mapped != libc::MAP_FAILED).then(|| &mut *mapped.cast::<Memory>())
            }
        });
        let memory = memory.ok_or(CudaError::OUT_OF_MEMORY)?;
        memory.ring.fill(0);
        let ring = if CONFIG.hidden_channels { 4096 } else { memory.ring.as_ptr() as u64 };
        *self = Self { memory: Some(memory), ..Self::NEW };
        Ok(rm::Channel::new(ring, ENTRIES as u32))
    }

    pub fn set_trap_handler(&mut self) -> Outcome {
        self.push(&[&[header(TRAP_HANDLER, 2)], &HANDLER])?;
        self.push(&[&[header(SCRATCH, 3)], &TURN_ON, &[header(WRITE_REGISTER, 1), HANDLER_REGISTER]])
    }

    /// As the loading of many kernels does.
    pub fn wrap_around(&mut self) -> Outcome {
        (0..ENTRIES).try_for_each(|_| self.push(&[&[NOP]])).and_then(|()| self.run(|_, _| Ok(())))
    }

    pub fn write(&mut self, address: u64, value: u32) -> Outcome {
        self.push(&[&[header(SEMAPHORE, 5), address as u32, (address >> 32) as u32, value, 0, 1]])
    }

    pub fn is_preemptible(&self) -> bool {
        self.mode == CILP && self.handler == HANDLER && self.handles_traps
    }

    fn push(&mut self, parts: &[&[u32]]) -> Outcome {
        let (memory, index) =
            (self.memory.as_mut().ok_or(CudaError::INVALID_CONTEXT)?, self.pushed % ENTRIES);
        let words = memory.pushes[index].iter_mut().zip(parts.iter().copied().flatten());
        let count = words.map(|(to, from)| *to = *from).count();
        memory.ring[index] = Entry::new(memory.pushes[index].as_ptr() as usize, count).0;
        self.pushed += 1;
        Ok(())
    }

    /// Reads what has been pushed, unless it is stopped. `write` stores a word at an address.
    pub fn run(&mut self, write: impl Fn(usize, u32) -> Outcome) -> Outcome {
        while self.is_enabled && self.read < self.pushed {
            self.run_next(&write)?;
        }
        Ok(())
    }

    fn run_next(&mut self, write: impl Fn(usize, u32) -> Outcome) -> Outcome {
        let (memory, index) = (self.memory.as_ref().ok_or(CudaError::INVALID_CONTEXT)?, self.read % ENTRIES);
        // SAFETY: it is our own memory. The shim may have written to it.
        let push = unsafe { (&raw const memory.pushes[index]).read_volatile() };
        let push = &push[..Entry(memory.ring[index]).words()];
        self.read += 1;
        for command in pushbuffer::commands(push) {
            match (command.method, &push[command.words][1..]) {
                (0, []) => {}
                (TRAP_HANDLER, &[high, low]) => self.handler = [high, low],
                (SCRATCH, &[first, value, mask]) => self.scratch = [first, value, mask],
                (WRITE_REGISTER, &[HANDLER_REGISTER]) => self.handles_traps = self.scratch == TURN_ON,
                (SEMAPHORE, &[low, high, value, ..]) => write((high as usize) << 32 | low as usize, value)?,
                _ => return Err(CudaError::ILLEGAL_ADDRESS),
            }
        }
        Ok(())
    }
}
