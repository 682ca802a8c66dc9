//! Host memory for weights and workspaces.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::FromRawFd;
use std::sync::Once;

use memmap2::{Advice, Mmap, MmapMut, MmapOptions};

use super::process::mapping_at;
use super::topology::{System, mask_of};
use crate::{Error, Result};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed, page-aligned memory, in huge pages where the system grants them.
pub struct HostMemory {
    map: MmapMut,
    used: Range<usize>,
    /// The address of its first used byte.
    start: usize,
}

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        // Only aligned spans become huge pages. The slack around them is never touched, so it costs nothing.
        let alignment = if bytes < HUGE_PAGE_BYTES { 1 } else { HUGE_PAGE_BYTES };
        let mut map = MmapMut::map_anon(bytes.saturating_add(alignment - 1))
            .map_err(|error| Error::Memory(format!("cannot allocate {bytes} bytes of host memory: {error}")))?;
        let start = map.as_ptr().align_offset(alignment);
        // `huge_page_note` reports a system that has none.
        let _ = map.advise_range(Advice::HugePage, start, bytes);
        Ok(Self { start: map.as_mut_ptr() as usize + start, map, used: start..start + bytes })
    }

    /// For parts that several threads write at once. It makes no reference to the whole.
    pub fn start(&self) -> *mut u8 {
        self.start as *mut u8
    }

    pub fn size(&self) -> usize {
        self.used.len()
    }

    /// Memory spread evenly over the NUMA nodes whose threads will read it. A denial is only a warning.
    pub fn on_nodes(bytes: usize, nodes: &[usize]) -> Result<Self> {
        let memory = Self::new(bytes)?;
        if !nodes.is_empty() && bytes > 0 {
            let mask = mask_of(nodes);
            // Unlike MPOL_BIND, this falls back to other nodes when these are full.
            const MPOL_INTERLEAVE: usize = 3;
            let (start, bits) = (memory.as_ptr(), 8 * size_of_val(&mask));
            // SAFETY: the range is ours, and `bits` is the mask's size.
            if unsafe { libc::syscall(libc::SYS_mbind, start, bytes, MPOL_INTERLEAVE, mask.as_ptr(), bits, 0) } != 0 {
                static WARNING: Once = Once::new();
                let cause = std::io::Error::last_os_error();
                WARNING.call_once(|| tracing::warn!("cannot place the weights on NUMA nodes {nodes:?}: {cause}"));
            }
        }
        Ok(memory)
    }
}

/// A copy of machine code that can be run.
pub fn executable(code: &[u8]) -> io::Result<Mmap> {
    let mut memory = MmapMut::map_anon(code.len())?;
    memory.copy_from_slice(code);
    #[cfg(target_arch = "aarch64")]
    {
        unsafe extern "C" {
            fn __clear_cache(start: *const u8, end: *const u8);
        }
        let range = memory.as_ptr_range();
        // SAFETY: the range is mapped. Arm's instruction cache does not see stores by itself.
        unsafe { __clear_cache(range.start, range.end) };
    }
    memory.make_exec().or_else(|_| executable_file(code))
}

/// Where memory that has been writable may never run, as under systemd's `MemoryDenyWriteExecute`, a file still may.
fn executable_file(code: &[u8]) -> io::Result<Mmap> {
    // SAFETY: the name ends in NUL, and the new descriptor is ours alone.
    let mut file = match unsafe { libc::memfd_create(c"ftgen-kernels".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: as above.
        descriptor => unsafe { File::from_raw_fd(descriptor) },
    };
    file.write_all(code)?;
    // SAFETY: the file has no name, and is closed after this.
    unsafe { MmapOptions::new().map_exec(&file) }
}

/// The start and the length of the whole pages within `bytes`, which may be none.
fn whole_pages(bytes: &[u8]) -> (*mut libc::c_void, usize) {
    // SAFETY: the call has no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let Range { start, end } = bytes.as_ptr_range();
    let (start, end) = (start.addr().next_multiple_of(page), end.addr() / page * page);
    (start as *mut _, end.saturating_sub(start))
}

/// Gives the whole pages within `bytes` back to the system, locked ones too. Those of a mapped file are read again when
/// they are next touched, and any others become zero. Returns false if they stay.
///
/// # Safety
///
/// The bytes are a mapping that does not differ from its file, or nothing relies on their values any more.
pub unsafe fn discard(bytes: &[u8]) -> bool {
    let (start, length) = whole_pages(bytes);
    // SAFETY: the pages lie within the bytes.
    let give_back = || unsafe { libc::madvise(start, length, libc::MADV_DONTNEED) } == 0;
    // SAFETY: as above, and unlocking changes no value.
    let unlock = || unsafe { libc::munlock(start, length) } == 0;
    give_back() || (unlock() && give_back())
}

/// Returns the heap's free pages to the system. glibc would keep much of what a compiler has freed.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's locks, and touches no block that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Gives back the code and constants of the loaded libraries whose file names begin with these words. Each page is read
/// again when it is next touched.
pub fn discard_library_pages(mut words: &[&str]) {
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _size: usize, words: *mut c_void) -> c_int {
        // SAFETY: `words` is the argument below. The loader keeps the library loaded during this call, and nobody has
        // written the segments that are not writable, so they equal their file.
        unsafe {
            let (library, words) = (&*library, *words.cast::<&[&str]>());
            let path = CStr::from_ptr(library.dlpi_name).to_bytes();
            let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            if !words.iter().any(|word| name.starts_with(word.as_bytes())) {
                return 0;
            }
            for segment in std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) {
                if segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_W == 0 {
                    let start = (library.dlpi_addr + segment.p_vaddr) as *const u8;
                    discard(std::slice::from_raw_parts(start, segment.p_filesz as usize));
                }
            }
        }
        0
    }
    // SAFETY: the words outlive the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut words).cast()) };
}

/// Whether some of the whole pages within `bytes` are locked in RAM.
pub fn is_locked(bytes: &[u8]) -> bool {
    let (start, length) = whole_pages(bytes);
    // SAFETY: on Linux, this flag only looks for a lock.
    let refused = unsafe { libc::msync(start, length, libc::MS_INVALIDATE) } != 0;
    refused && io::Error::last_os_error().raw_os_error() == Some(libc::EBUSY)
}

/// Keeps `bytes` out of swap until they are unmapped.
pub fn lock_in_ram(bytes: &[u8]) -> io::Result<()> {
    // SAFETY: the bytes are mapped, and keep their values.
    match unsafe { libc::mlock(bytes.as_ptr().cast(), bytes.len()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether an address lies in a shared mapping, whose pages outlive [`discard`].
pub fn is_shared_mapping(address: usize) -> bool {
    mapping_at(address).is_some_and(|mapping| mapping.is_shared)
}

/// The bytes that this process can still allocate, within its cgroup's limit.
pub fn available() -> Option<u64> {
    System::this().available_memory()
}

/// Why weights are in small pages, if they are.
pub fn huge_page_note() -> Option<String> {
    const SWITCH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let granted = std::fs::read_to_string(SWITCH).is_ok_and(|modes| !modes.contains("[never]"));
    (!granted).then(|| format!("huge pages are off, which slows the CPU kernels; write `madvise` to {SWITCH}"))
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }
}

/// Starts reading the bytes into this core's cache.
pub fn pull_into_cache(bytes: &[u8]) {
    for line in bytes.chunks(64) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction. Aimed at L2, it has more reads under way than loads do.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.as_ptr().cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        std::hint::black_box(line[0]);
    }
}
