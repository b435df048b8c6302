//! Points one loaded library's imports at other functions, by writing its global offset table.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
/// `GLOB_DAT` and `JUMP_SLOT`.
const IMPORT_KINDS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: i64,
}

pub struct Import {
    pub name: &'static CStr,
    slot: &'static AtomicUsize,
    read_only: bool,
}

impl Import {
    pub fn target(&self) -> usize {
        self.slot.load(SeqCst)
    }

    /// # Safety
    /// `function` must be able to stand in for the import, on any thread, from now on.
    pub unsafe fn rebind(&self, function: usize) -> bool {
        let page = (self.slot.as_ptr() as usize & !(page_size() - 1)) as *mut c_void;
        // SAFETY: the page holds only relocated data, and ends with the protection that it had.
        let protect =
            |protection| !self.read_only || unsafe { libc::mprotect(page, page_size(), protection) } == 0;
        let writable = protect(libc::PROT_READ | libc::PROT_WRITE);
        if writable {
            self.slot.store(function, SeqCst);
            protect(libc::PROT_READ);
        }
        writable
    }
}

fn page_size() -> usize {
    // SAFETY: this only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

struct Object {
    base: usize,
    headers: &'static [libc::Elf64_Phdr],
}

impl Object {
    fn containing(address: usize) -> Option<Self> {
        unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid description, and `search` is the pair below.
            let (object, (address, found)) = unsafe {
                let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                (
                    Object { base: (*info).dlpi_addr as usize, headers },
                    &mut *search.cast::<(usize, Option<Object>)>(),
                )
            };
            if object.segments(libc::PT_LOAD).any(|segment| segment.contains(address)) {
                *found = Some(object);
            }
            found.is_some().into()
        }
        let mut search = (address, None);
        // SAFETY: `visit` reads `search` as this type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.base + header.p_vaddr as usize;
            start..start + header.p_memsz as usize
        })
    }
}

/// The imported functions of the library that contains `address`.
///
/// # Safety
/// That library must stay loaded for good.
pub unsafe fn imports(address: usize) -> Option<Vec<Import>> {
    let object = Object::containing(address)?;
    let dynamic = object.segments(libc::PT_DYNAMIC).next()?;
    // SAFETY: the loader mapped this segment, which is an array of these.
    let dynamic = unsafe {
        slice::from_raw_parts(dynamic.start as *const Dynamic, dynamic.len() / size_of::<Dynamic>())
    };
    let value = |tag| {
        dynamic.iter().take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag).map(|e| e.value)
    };
    // glibc rebases these in place, unless the segment is read-only.
    let pointer = |tag| value(tag).map(|value| if value < object.base { value + object.base } else { value });
    let (symbols, strings) = (pointer(DT_SYMTAB)? as *const libc::Elf64_Sym, pointer(DT_STRTAB)?);
    let page_start = |address: usize| address & !(page_size() - 1);
    let read_only =
        object.segments(libc::PT_GNU_RELRO).next().map_or(0..0, |r| page_start(r.start)..page_start(r.end));

    let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter().filter_map(|(table, size)| {
        // SAFETY: the loader has walked the same table.
        Some(unsafe {
            slice::from_raw_parts(
                pointer(table)? as *const Relocation,
                value(size)? / size_of::<Relocation>(),
            )
        })
    });
    let imports = tables
        .flatten()
        .filter(|entry| IMPORT_KINDS.contains(&entry.kind) && entry.addend == 0)
        .map(|entry| {
            let slot = object.base + entry.offset;
            // SAFETY: the loader has resolved this symbol's name and written this aligned slot.
            unsafe {
                let name =
                    CStr::from_ptr((strings + (*symbols.add(entry.symbol as usize)).st_name as usize) as _);
                Import { name, slot: AtomicUsize::from_ptr(slot as _), read_only: read_only.contains(&slot) }
            }
        });
    Some(imports.collect())
}
