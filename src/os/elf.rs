//! The loader's view of a loaded library: what it imports and exports, and how to point either elsewhere.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use libc::{Elf64_Phdr, Elf64_Sym};
use parking_lot::Mutex;

const DT_PLTRELSZ: i64 = 2;
const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_SONAME: i64 = 14;
const DT_JMPREL: i64 = 23;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const STT_FUNC: u8 = 2;
/// `GLOB_DAT` and `JUMP_SLOT`.
const TABLE_KINDS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };
/// A pointer in an initialised variable.
const VARIABLE_KIND: u32 = if cfg!(target_arch = "x86_64") { 1 } else { 257 };

/// A library's variable, which the loader has copied into the executable.
const COPY_KIND: u32 = if cfg!(target_arch = "x86_64") { 5 } else { 1024 };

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

/// A pointer in a library, which may be read-only.
pub struct Slot {
    word: &'static AtomicUsize,
    /// What the word is relative to.
    base: usize,
    protection: c_int,
}

impl Slot {
    pub fn target(&self) -> usize {
        self.word.load(SeqCst).wrapping_add(self.base)
    }

    /// # Safety
    /// `function` must be able to stand in for the old target, on any thread, from now on.
    pub unsafe fn rebind(&self, function: usize) -> bool {
        // Another thread could take the right to write away again.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock();
        let page = page_start(self.word.as_ptr() as usize) as *mut c_void;
        let is_writable = self.protection & libc::PROT_WRITE != 0;
        // SAFETY: the page loses no right meanwhile, and ends with the protection that it had.
        let protect = |protection| is_writable || unsafe { libc::mprotect(page, 1, protection) } == 0;
        let may_write = protect(self.protection | libc::PROT_WRITE);
        if may_write {
            self.word.store(function.wrapping_sub(self.base), SeqCst);
            protect(self.protection);
        }
        may_write
    }
}

pub struct Import {
    pub name: &'static CStr,
    /// `None` where it cannot be rebound: unaligned, or in a variable that each thread has a copy of.
    pub slot: Option<Slot>,
    /// The library may write it too.
    pub is_variable: bool,
}

fn page_start(address: usize) -> usize {
    // SAFETY: getauxval only reads.
    address & !(unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize - 1)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Object {
    base: usize,
    headers: (usize, usize),
    path: usize,
}

impl Object {
    /// # Safety
    /// An object must stay loaded for as long as it, or anything from it, is used.
    pub unsafe fn visit_all(mut visitor: impl FnMut(Self)) {
        unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid description, and `visitor` is the one below.
            let (info, visitor) = unsafe { (&*info, &mut *visitor.cast::<&mut dyn FnMut(Object)>()) };
            let headers = (info.dlpi_phdr as usize, info.dlpi_phnum.into());
            visitor(Object { base: info.dlpi_addr as usize, headers, path: info.dlpi_name as usize });
            0
        }
        let mut visitor: &mut dyn FnMut(Self) = &mut visitor;
        // SAFETY: `visit` reads `visitor` as this type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
    }

    /// # Safety
    /// As for `visit_all`.
    pub unsafe fn containing(address: usize) -> Option<Self> {
        let mut found = None;
        // SAFETY: the loader keeps the others loaded while it shows them.
        unsafe { Self::visit_all(|object| found = found.or(object.protection_at(address).map(|_| object))) };
        found
    }

    /// As the loader opened it, with no link resolved. Empty for the program itself.
    pub fn path(self) -> &'static CStr {
        // SAFETY: it is the loader's own string, for an object that is still loaded.
        unsafe { CStr::from_ptr(self.path as *const _) }
    }

    fn headers(self) -> &'static [Elf64_Phdr] {
        // SAFETY: these are the loader's own, for an object that is still loaded.
        unsafe { slice::from_raw_parts(self.headers.0 as *const Elf64_Phdr, self.headers.1) }
    }

    fn segments(self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.headers().iter().filter(move |header| header.p_type == kind).map(move |header| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    /// From the first instruction to the last.
    pub fn code(self) -> Range<usize> {
        let code = self.segments(libc::PT_LOAD).filter(|(_, flags)| flags & libc::PF_X != 0);
        code.map(|(range, _)| range).reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    fn protection_at(self, address: usize) -> Option<c_int> {
        let (_, flags) = self.segments(libc::PT_LOAD).find(|(range, _)| range.contains(&address))?;
        let is_sealed = self
            .segments(libc::PT_GNU_RELRO)
            .any(|(range, _)| (page_start(range.start)..page_start(range.end)).contains(&address));
        let write = if flags & libc::PF_W != 0 && !is_sealed { libc::PROT_WRITE } else { 0 };
        Some(libc::PROT_READ | write | if flags & libc::PF_X != 0 { libc::PROT_EXEC } else { 0 })
    }

    /// The word at `address`, if it is aligned and lies in this object.
    pub fn slot(self, address: usize) -> Option<Slot> {
        let protection = self.protection_at(address).filter(|_| address.is_multiple_of(8))?;
        // SAFETY: the word is mapped and aligned.
        Some(Slot { word: unsafe { AtomicUsize::from_ptr(address as _) }, base: 0, protection })
    }

    fn value(self, tag: i64) -> Option<usize> {
        let (dynamic, _) = self.segments(libc::PT_DYNAMIC).next()?;
        // SAFETY: the loader mapped this segment, which is an array of these.
        let dynamic = unsafe {
            slice::from_raw_parts(dynamic.start as *const Dynamic, dynamic.len() / size_of::<Dynamic>())
        };
        Some(dynamic.iter().take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag)?.value)
    }

    /// glibc rebases these in place, unless the segment is read-only.
    fn pointer(self, tag: i64) -> Option<usize> {
        self.value(tag).map(|value| if value < self.base { value.wrapping_add(self.base) } else { value })
    }

    pub fn soname(self) -> Option<&'static CStr> {
        // SAFETY: the loader has read the same string.
        Some(unsafe { CStr::from_ptr((self.pointer(DT_STRTAB)? + self.value(DT_SONAME)?) as _) })
    }

    /// Gives a symbol and its name, for an index in the table.
    fn symbols(self) -> Option<impl Fn(usize) -> (*const Elf64_Sym, &'static CStr) + Copy> {
        let (symbols, strings) = (self.pointer(DT_SYMTAB)? as *const Elf64_Sym, self.pointer(DT_STRTAB)?);
        // SAFETY: its callers take their indices from the object's own tables.
        Some(move |index| unsafe {
            (symbols.add(index), CStr::from_ptr((strings + (*symbols.add(index)).st_name as usize) as _))
        })
    }

    fn relocations(self) -> impl Iterator<Item = &'static Relocation> {
        let table = move |(table, size)| {
            let (start, count) = (self.pointer(table)?, self.value(size)? / size_of::<Relocation>());
            // SAFETY: the loader has walked the same table.
            Some(unsafe { slice::from_raw_parts(start as *const Relocation, count) })
        };
        [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter().filter_map(table).flatten()
    }

    pub fn imports(self) -> impl Iterator<Item = Import> {
        let (symbols, per_thread) = (self.symbols(), self.per_thread_image());
        let is_import = |entry: &&Relocation| {
            (TABLE_KINDS.contains(&entry.kind) || entry.kind == VARIABLE_KIND) && entry.addend == 0
        };
        self.relocations().filter(is_import).filter_map(move |entry| {
            let address = self.base + entry.offset;
            let slot = self.slot(address).filter(|_| !per_thread.contains(&address));
            Some(Import {
                name: symbols?(entry.symbol as usize).1,
                slot,
                is_variable: entry.kind == VARIABLE_KIND,
            })
        })
    }

    /// What each thread's variables start as. The rest of that segment shares its addresses with other data.
    fn per_thread_image(self) -> Range<usize> {
        let image = self.headers().iter().find(|header| header.p_type == libc::PT_TLS);
        image.map_or(0..0, |header| {
            self.base + header.p_vaddr as usize..self.base + (header.p_vaddr + header.p_filesz) as usize
        })
    }

    /// Every word of the variables that it has taken over from libraries. Any may be one of their imports.
    pub fn copied_words(self) -> impl Iterator<Item = Slot> {
        let symbols = self.symbols();
        let variables = self.relocations().filter(|entry| entry.kind == COPY_KIND).filter_map(move |entry| {
            // SAFETY: the symbol is in the table.
            let size = unsafe { (*symbols?(entry.symbol as usize).0).st_size } as usize;
            Some(self.base + entry.offset..self.base + entry.offset + size / 8 * 8)
        });
        variables.flat_map(|words| words.step_by(8)).filter_map(move |word| self.slot(word))
    }

    /// The functions that it defines. Rebinding one changes the answer to every later look-up of its name.
    pub fn exports(self) -> impl Iterator<Item = (&'static CStr, Slot)> {
        let symbols = self.symbols();
        (0..self.symbol_count().unwrap_or(0)).filter_map(move |index| {
            let (symbol, name) = symbols?(index);
            // SAFETY: the symbol is in the table.
            let is_function = unsafe { (*symbol).st_info & 0xf == STT_FUNC && (*symbol).st_shndx != 0 };
            let value = symbol as usize + std::mem::offset_of!(Elf64_Sym, st_value);
            Some((name, Slot { base: self.base, ..self.slot(value).filter(|_| is_function)? }))
        })
    }

    /// Only the hash tables tell.
    fn symbol_count(self) -> Option<usize> {
        // SAFETY: the indices below stay within a table that the loader uses too.
        let word = |table: usize, index: usize| unsafe { *(table as *const u32).add(index) } as usize;
        if let Some(table) = self.pointer(DT_HASH) {
            return Some(word(table, 1));
        }
        let table = self.pointer(DT_GNU_HASH)?;
        let [buckets, first_symbol, bloom_words] = [0, 1, 2].map(|index| word(table, index));
        let first_bucket = 4 + 2 * bloom_words;
        let last_chain = (0..buckets).map(|bucket| word(table, first_bucket + bucket)).max()?;
        let ends_chain =
            |symbol: &usize| word(table, first_bucket + buckets + symbol - first_symbol) & 1 == 1;
        Some((Some(last_chain).filter(|chain| *chain != 0)?..).find(ends_chain)? + 1)
    }
}
