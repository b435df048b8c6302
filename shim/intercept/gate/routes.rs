//! Makes every way into libcuda lead through the gate, when the direct engine is chosen.
//!
//! | Route | Closed by |
//! |---|---|
//! | `dlsym`, `dlvsym`, lazy imports, libraries loaded later | libcuda's symbol table, which now names thunks |
//! | Imports that the loader has bound already | rebinding them, before any of their code runs |
//! | `cuGetProcAddress` | `gated`, from `watch` |
//! | `cuGetExportTable` | `gate_table`, which rebinds the table's entries |

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::originals::{DRIVER, Driver, is_driver_code};
use super::sleep::Question;
use super::thunk::{self, Role};
use crate::abi::cuda;
use crate::abi::settings::{Engine, Settings};
use crate::os::elf::{Object, Slot};
use crate::shim::intercept::loader;
use crate::shim::sys;

/// The runtime and the driver check each other through this table. It reaches no memory, and is left as it is.
const HANDSHAKE_TABLE: [u8; 4] = [0xd4, 0x08, 0x20, 0x55];
/// The runtime finds its own data for a context through this one, in nearly every call.
const CONTEXT_STORAGE_TABLE: [u8; 4] = [0xc6, 0x93, 0x33, 0x6e];
/// A table's first word is its size in bytes, or else its first function.
const LARGEST_TABLE: usize = 1 << 16;

/// How the layers above add their own code around a thunk.
pub struct Wrappers {
    /// Given a function's name and its thunk, returns what the program should call.
    pub before_gate: fn(&CStr, usize) -> usize,
    /// Given a function's name and the driver's definition, returns what the thunk should call.
    pub behind_gate: fn(&CStr, usize) -> usize,
    /// True if `behind_gate` wraps some version of this unversioned name.
    pub needs_wrapper: fn(&CStr) -> bool,
}

static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static HAS_UNGATED: AtomicBool = AtomicBool::new(false);

/// Called as any library starts. If it is libcuda and the direct engine is chosen, closes the routes. For any other
/// library but NVML this reads only the loader's lists, since that library may be the allocator, and another thread may be
/// changing the environment.
pub fn library_starts(library: Object, wrappers: &Wrappers) {
    if library.soname().is_some_and(|name| name.to_bytes() == cuda::NVML_LIBRARY.as_bytes()) {
        sys::catch_panic(|| Settings::from_env().0.idle.and_then(|_| watch_nvml(library)));
    }
    let Some(libcuda) = Some(library).filter(is_libcuda) else { return };
    let is_chosen = || Settings::from_env().0.engine == Engine::Direct;
    if !HAS_STARTED.swap(true, SeqCst)
        && sys::catch_panic(|| !is_chosen() || close_routes(libcuda, wrappers).is_some()) != Some(true)
    {
        HAS_UNGATED.store(true, SeqCst);
    }
}

fn is_libcuda(object: &Object) -> bool {
    object.soname().is_some_and(|name| name.to_bytes() == cuda::LIBRARY.as_bytes())
}

fn is_api(name: &CStr) -> bool {
    matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..])
}

/// Starts libcuda before `dlsym` looks up one of its functions. A constructor may make such a look-up when libcuda is
/// loaded but has not started yet.
pub fn before_look_up(name: &CStr) {
    if HAS_STARTED.load(SeqCst) || !is_api(name) {
        return;
    }
    let mut is_loaded = false;
    // SAFETY: each object is used only while the loader shows it.
    unsafe { Object::visit_all(|object| is_loaded |= is_libcuda(&object)) };
    if is_loaded {
        // Opening libcuda runs its initialisation, and so `library_starts`.
        sys::catch_panic(loader::libcuda);
    }
}

fn close_routes(libcuda: Object, wrappers: &Wrappers) -> Option<()> {
    loader::libcuda()?;
    let exports: Vec<_> = libcuda.exports().filter(|(name, _)| is_api(name)).collect();
    let functions = exports.iter().map(|(name, slot)| (*name, slot.target())).collect();
    DRIVER.get_or_init(|| {
        Box::new(Driver {
            object: libcuda,
            code: libcuda.code(),
            functions,
            needs_wrapper: wrappers.needs_wrapper,
        })
    });

    rebind_all(libcuda, exports, |name, original| {
        let thunk = thunk::make(original, (wrappers.behind_gate)(name, original), Role::of(name))?;
        Some((wrappers.before_gate)(name, thunk))
    })
}

/// The driver holds NVML's calls too while the process is checkpointed, so with `CUWAKE_IDLE` the gate must see them.
fn watch_nvml(nvml: Object) -> Option<()> {
    loader::LIBNVML.handle()?;
    let exports = nvml.exports().filter(|(name, _)| name.to_bytes().starts_with(b"nvml"));
    rebind_all(nvml, exports.collect(), |_, original| thunk::make(original, original, Role::Free))
}

/// Points `exports` of `library`, and every import of them that is bound already, at their entry points.
fn rebind_all(
    library: Object,
    exports: Vec<(&CStr, Slot)>,
    entry_point_of: impl Fn(&CStr, usize) -> Option<usize>,
) -> Option<()> {
    let (mut entry_points, mut names) = (BTreeMap::new(), BTreeSet::new());
    for (name, slot) in exports {
        let original = slot.target();
        let entry_point = entry_point_of(name, original)?;
        entry_points.insert(original, entry_point);
        names.insert(name);
        // SAFETY: the entry point calls the same function, with the same arguments.
        unsafe { slot.rebind(entry_point) }.then_some(())?;
    }
    let mut all_rebound = true;
    let rebind_imports = |object: Object| {
        // The first test is only quicker.
        let is_ours = |name: &CStr| {
            matches!(name.to_bytes(), [b'c', b'u', ..] | [b'n', b'v', ..]) && names.contains(name)
        };
        let imports = object.imports().filter(|import| is_ours(import.name));
        for slot in imports
            .map(|import| import.slot)
            .chain(object.copied_words().map(Some))
            .filter(|_| object != library)
        {
            let rebind = |slot: Slot| {
                // SAFETY: as above.
                entry_points
                    .get(&slot.target())
                    .is_none_or(|entry_point| unsafe { slot.rebind(*entry_point) })
            };
            all_rebound &= slot.is_some_and(rebind);
        }
    };
    // SAFETY: each object is used only while the loader shows it.
    unsafe { Object::visit_all(rebind_imports) };
    all_rebound.then_some(())
}

/// False if the engine was chosen after libcuda was loaded, or some function was handed out without a thunk.
pub fn are_all_closed() -> bool {
    DRIVER.get().is_some() && !HAS_UNGATED.load(SeqCst)
}

/// What to hand out for `function`, which the driver calls `name`.
pub fn gated(name: &CStr, function: usize) -> usize {
    gated_as(name, Role::of(name), function)
}

fn gated_as(name: &CStr, role: Role, function: usize) -> usize {
    let Some(driver) = DRIVER.get().filter(|_| is_driver_code(function)) else { return function };
    // The engine has no wrapper for a variant that libcuda does not export.
    let unexported = || (!(driver.needs_wrapper)(name)).then(|| thunk::make(function, function, role))?;
    thunk::existing(function).or_else(unexported).unwrap_or_else(|| {
        found_ungated();
        function
    })
}

/// Records that the program gets a function with no thunk. That rules out further direct checkpoints, and this call
/// waits for one that has begun.
fn found_ungated() {
    HAS_UNGATED.store(true, SeqCst);
    if super::enter() {
        super::leave();
    }
}

/// Gates a private table in place, since its users compare its address with the driver's.
pub fn gate_table(id: &[u8; 16], table: usize) -> usize {
    if let Some(driver) = DRIVER.get().filter(|_| !id.starts_with(&HANDSHAKE_TABLE)) {
        let role =
            if id.starts_with(&CONTEXT_STORAGE_TABLE) { Role::Asks(Question::Other) } else { Role::Held };
        gate_entries(driver, table, role);
    }
    table
}

fn gate_entries(driver: &Driver, table: usize, role: Role) {
    let Some(first) = driver.object.slot(table).map(|slot| slot.target()) else { return found_ungated() };
    let has_size = first < LARGEST_TABLE;
    let words = (table..table + if has_size { first } else { LARGEST_TABLE }).step_by(8);
    // Another thread may be gating the same table.
    let is_function = |word| is_driver_code(word) || thunk::is_thunk(word);
    for slot in words.map_while(|word| driver.object.slot(word)) {
        let function = slot.target();
        if !has_size && !is_function(function) {
            break;
        }
        let entry_point = gated_as(c"", role, function);
        // SAFETY: a thunk ends in the same function, with the same arguments.
        if entry_point != function && !unsafe { slot.rebind(entry_point) } {
            found_ungated();
        }
    }
}
