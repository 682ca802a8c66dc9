//! Emulated allocations, between guard pages.

const GUARD: usize = 1 << 20;
const PAGE: usize = 1 << 16;
const ALIGNMENT: usize = 256;
/// Fresh device memory holds NaN and -1.
const POISON: u8 = 0xff;

/// Zeroed memory that ends as close to a guard page as alignment allows, and costs nothing until it is touched.
pub struct Pages {
    mapping: usize,
    mapped: usize,
    pub bytes: usize,
}

impl Pages {
    pub fn new(bytes: usize) -> Self {
        let mapped = bytes.next_multiple_of(PAGE) + 2 * GUARD;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping is fresh, and only its inside is opened.
        let mapping = unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), mapped, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(mapping.add(GUARD), mapped - 2 * GUARD, libc::PROT_READ | libc::PROT_WRITE), 0);
            mapping as usize
        };
        let mut pages = Self { mapping, mapped, bytes };
        pages.padded()[bytes..].fill(POISON);
        pages
    }

    /// Fills the start, so that a huge allocation stays sparse.
    pub fn poisoned(mut self) -> Self {
        self.padded().chunks_mut(1 << 26).take(1).for_each(|start| start.fill(POISON));
        self
    }

    pub fn start(&self) -> *mut u8 {
        (self.mapping + self.mapped - GUARD - self.bytes.next_multiple_of(ALIGNMENT)) as *mut u8
    }

    /// Whether something wrote between the end and the guard page.
    pub fn overran(&mut self) -> bool {
        let bytes = self.bytes;
        self.padded()[bytes..].iter().any(|&byte| byte != POISON)
    }

    fn padded(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are mapped, and no stream is using them.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes.next_multiple_of(ALIGNMENT)) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.mapping as *mut _, self.mapped) };
    }
}
