//! Stand-ins for libcuda's functions, whatever their signatures. Each takes its caller through the gate.
//!
//! A thunk keeps every argument register, copies the top of the caller's stack for the arguments that are there,
//! and makes a real call, since a jump could not count the caller out again.

use std::arch::naked_asm;
use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use super::sleep::{self, Question};
use super::{captures, originals};
use crate::abi::cuda::Code;
use crate::shim::sys;

/// Driver 595 has about 700 exports, and 3,500 entries in all its private tables.
const THUNKS: usize = 8192;
const STRIDE: usize = 16;
/// `cuTensorMapEncodeIm2col` has the most of any public call: 9 words on x86-64.
const STACK_BYTES: usize = 16 * 8;

const FREE: &[&str] = &[
    "cuCheckpoint",
    "cuInit",
    "cuGetProcAddress",
    "cuGetExportTable",
    "cuGetError",
    // The driver's lock lets these through too, and a host callback that the GPU waits for may make them.
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuDeviceGetCount",
];

/// Calls whose work may wait for another process, or be what one waits for.
const LAUNCHES: &[&str] =
    &["cuLaunch", "cuGraphLaunch", "cuStreamWaitValue", "cuStreamWriteValue", "cuStreamBatchMemOp"];

/// Calls that give the GPU no work, by the starts of their names.
const QUESTIONS: &[(&str, Question)] = &[
    ("cuEventQuery", Question::IsDone),
    ("cuStreamQuery", Question::IsDone),
    ("cuCtxGetDevice", Question::Device),
    ("cuMemGetInfo_v2", Question::Memory),
    ("cuDeviceGetAttribute", Question::Other),
    ("cuDeviceGetName", Question::Other),
    ("cuDevicePrimaryCtxGetState", Question::Other),
    ("cuDriverGetVersion", Question::Other),
    ("cuThreadExchangeStreamCaptureMode", Question::Other),
];

/// What a call means to the gate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Held,
    /// It reaches no memory, or it is how a checkpoint is asked for.
    Free,
    BeginsCapture,
    EndsCapture,
    Launches,
    Asks(Question),
}

impl Role {
    const ALL: [Self; 9] = [
        Self::Held,
        Self::Free,
        Self::BeginsCapture,
        Self::EndsCapture,
        Self::Launches,
        Self::Asks(Question::IsDone),
        Self::Asks(Question::Memory),
        Self::Asks(Question::Device),
        Self::Asks(Question::Other),
    ];

    /// By prefix, so that it holds for every version and stream flag.
    pub fn of(name: &CStr) -> Self {
        let name = name.to_str().unwrap_or_default();
        let is_any = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        if is_any(&["cuStreamBeginCapture", "cuStreamBeginRecapture"]) {
            Self::BeginsCapture
        } else if is_any(&["cuStreamEndCapture", "cuStreamDestroy"]) {
            Self::EndsCapture
        } else if is_any(LAUNCHES) {
            Self::Launches
        } else if is_any(FREE) {
            Self::Free
        } else {
            let question = QUESTIONS.iter().find(|(start, _)| name.starts_with(start));
            question.map_or(Self::Held, |(_, question)| Self::Asks(*question))
        }
    }
}

struct Slot {
    /// The driver's function; 0 while the slot is free.
    original: AtomicUsize,
    /// What the thunk calls: that function, or the engine's wrapper of it.
    target: AtomicUsize,
    role: AtomicU8,
}

static SLOTS: [Slot; THUNKS] =
    [const { Slot { original: AtomicUsize::new(0), target: AtomicUsize::new(0), role: AtomicU8::new(0) } };
        THUNKS];

fn address_of(index: usize) -> usize {
    (thunks as *const () as usize).next_multiple_of(STRIDE) + index * STRIDE
}

pub fn is_thunk(address: usize) -> bool {
    (address_of(0)..address_of(THUNKS)).contains(&address)
}

pub fn existing(original: usize) -> Option<usize> {
    let mut taken = SLOTS.iter().take_while(|slot| slot.original.load(Acquire) != 0);
    let is_ready = |slot: &Slot| slot.original.load(Acquire) == original && slot.target.load(Acquire) != 0;
    taken.position(is_ready).map(address_of)
}

/// `None` if all are taken.
pub fn make(original: usize, target: usize, role: Role) -> Option<usize> {
    let claim = |slot: &Slot| {
        slot.original.load(Relaxed) == 0
            && slot.original.compare_exchange(0, original, SeqCst, SeqCst).is_ok()
    };
    let index = SLOTS.iter().position(claim)?;
    SLOTS[index].role.store(Role::ALL.iter().position(|known| *known == role)? as u8, Relaxed);
    SLOTS[index].target.store(target, Release);
    Some(address_of(index))
}

const COUNTED: usize = 1;
const BEGAN: usize = 2;
const ENDING: usize = 4;
const WORKS: usize = 8;
const PASSING: usize = 16;

/// Returned in two registers.
#[repr(C)]
struct Dispatch {
    target: usize,
    /// What `after` has to finish.
    pending: usize,
}

extern "C" fn before(first_argument: usize, index: usize, caller: usize) -> Dispatch {
    let slot = &SLOTS[index];
    let (mut target, role) = (slot.target.load(Acquire), Role::ALL[usize::from(slot.role.load(Relaxed))]);
    // The driver uses its private tables too: inside a call that was counted, or on a thread of its own.
    if originals::is_driver_code(caller) {
        return Dispatch { target, pending: 0 };
    }
    let (may_sleep, is_work) = (sleep::is_enabled(), !matches!(role, Role::Free | Role::Asks(_)));
    if let Some(dispatch) =
        (may_sleep && !is_work && super::meets_sleep()).then(|| while_asleep(role, target)).flatten()
    {
        return dispatch;
    } else if role == Role::Free {
        return Dispatch { target, pending: 0 };
    } else if may_sleep && role == Role::Asks(Question::Memory) {
        target = sleep::ask_memory as *const () as usize;
    }
    let is_counted = if role == Role::Launches { super::enter_to_launch() } else { super::enter() };
    let counted = match (is_counted, may_sleep && is_work) {
        (true, true) => COUNTED | WORKS,
        (true, false) => COUNTED,
        (false, _) => 0,
    };
    let capture = match role {
        Role::BeginsCapture => sys::catch_panic(captures::before_begin).map(|()| BEGAN),
        Role::EndsCapture if super::is_capturing() => {
            sys::catch_panic(|| if captures::before_end(first_argument) { ENDING } else { 0 })
        }
        _ => None,
    };
    Dispatch { target, pending: counted | capture.unwrap_or(0) }
}

/// For a call that is no work. `None` if it needs a wake all the same.
fn while_asleep(role: Role, target: usize) -> Option<Dispatch> {
    let answer = if let Role::Asks(question) = role { sleep::answer_to(question) } else { None };
    match answer {
        Some(target) => Some(Dispatch { target, pending: 0 }),
        None if role == Role::Asks(Question::Memory) => None,
        None => {
            sleep::begin_passing();
            Some(Dispatch { target, pending: PASSING })
        }
    }
}

extern "C" fn after(first_argument: usize, pending: usize, code: Code) {
    if pending & BEGAN != 0 {
        sys::catch_panic(|| captures::after_begin(first_argument, code));
    } else if pending & ENDING != 0 {
        sys::catch_panic(|| captures::after_end(first_argument, code));
    }
    if pending & WORKS != 0 {
        sleep::note_work();
    } else if pending & PASSING != 0 {
        sleep::end_passing();
    }
    if pending & COUNTED != 0 {
        super::leave();
    }
}

/// One stub for each slot. It puts the slot's index in a scratch register and jumps to `pass`.
#[unsafe(naked)]
unsafe extern "C" fn thunks() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".set .Lcuwake_place, 0",
        ".rept {count}",
        ".balign {stride}", "endbr64", "movl $.Lcuwake_place, %r11d", "jmp {pass}",
        ".set .Lcuwake_place, .Lcuwake_place + 1",
        ".endr",
        count = const THUNKS, stride = const STRIDE, pass = sym pass, options(att_syntax),
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".set .Lcuwake_place, 0",
        ".rept {count}",
        ".balign {stride}", "hint #34", "movz x17, #.Lcuwake_place", "b {pass}",
        ".set .Lcuwake_place, .Lcuwake_place + 1",
        ".endr",
        count = const THUNKS, stride = const STRIDE, pass = sym pass,
    );
}

/// The frame holds the stack arguments, then the vector registers, then the others.
#[unsafe(naked)]
unsafe extern "C" fn pass() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp", ".cfi_def_cfa_offset 16", ".cfi_offset rbp, -16",
        "mov rbp, rsp", ".cfi_def_cfa_register rbp",
        "push rdi", "push rsi", "push rdx", "push rcx", "push r8", "push r9", "push rax", "push rax",
        "sub rsp, {stack} + 128",
        ".irp n, 0,1,2,3,4,5,6,7", "movaps [rsp + {stack} + 16 * \\n], xmm\\n", ".endr",
        "mov esi, r11d", "mov rdx, [rbp + 8]",
        "call {before}",
        "mov r11, rax", "mov [rbp - 64], rdx",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movups xmm\\n, [rbp + 16 + 16 * \\n]", "movaps [rsp + 16 * \\n], xmm\\n",
        "movaps xmm\\n, [rsp + {stack} + 16 * \\n]",
        ".endr",
        "mov rdi, [rbp - 8]", "mov rsi, [rbp - 16]", "mov rdx, [rbp - 24]", "mov rcx, [rbp - 32]",
        "mov r8, [rbp - 40]", "mov r9, [rbp - 48]", "mov rax, [rbp - 56]",
        "call r11",
        "mov [rbp - 56], rax", "mov [rbp - 24], rdx", "movaps [rsp], xmm0", "movaps [rsp + 16], xmm1",
        "mov rdi, [rbp - 8]", "mov rsi, [rbp - 64]", "mov edx, eax",
        "call {after}",
        "mov rax, [rbp - 56]", "mov rdx, [rbp - 24]", "movaps xmm0, [rsp]", "movaps xmm1, [rsp + 16]",
        "leave", ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        stack = const STACK_BYTES, before = sym before, after = sym after,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!", ".cfi_def_cfa_offset 16", ".cfi_offset x29, -16", ".cfi_offset x30, -8",
        "mov x29, sp", ".cfi_def_cfa_register x29",
        "sub sp, sp, #{stack} + 128 + 80",
        "stp x0, x1, [x29, #-80]", "stp x2, x3, [x29, #-64]", "stp x4, x5, [x29, #-48]",
        "stp x6, x7, [x29, #-32]", "str x8, [x29, #-16]",
        ".irp n, 0,1,2,3,4,5,6,7", "str q\\n, [sp, #{stack} + 16 * \\n]", ".endr",
        "mov x1, x17", "mov x2, x30",
        "bl {before}",
        "mov x16, x0", "str x1, [x29, #-8]",
        ".irp n, 0,1,2,3,4,5,6,7",
        "ldr q\\n, [x29, #16 + 16 * \\n]", "str q\\n, [sp, #16 * \\n]", "ldr q\\n, [sp, #{stack} + 16 * \\n]",
        ".endr",
        "ldp x0, x1, [x29, #-80]", "ldp x2, x3, [x29, #-64]", "ldp x4, x5, [x29, #-48]",
        "ldp x6, x7, [x29, #-32]", "ldr x8, [x29, #-16]",
        "blr x16",
        "stp x0, x1, [x29, #-64]", "stp q0, q1, [sp]", "stp q2, q3, [sp, #32]",
        "mov w2, w0", "ldr x0, [x29, #-80]", "ldr x1, [x29, #-8]",
        "bl {after}",
        "ldp x0, x1, [x29, #-64]", "ldp q0, q1, [sp]", "ldp q2, q3, [sp, #32]",
        "mov sp, x29", "ldp x29, x30, [sp], #16", ".cfi_def_cfa sp, 0",
        "ret",
        ".cfi_endproc",
        stack = const STACK_BYTES, before = sym before, after = sym after,
    );
}

const _: () = assert!(STACK_BYTES == 8 * 16, "`pass` copies eight vectors");
