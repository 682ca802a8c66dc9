//! This process: its libraries, signals and permissions.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

pub use libloading::os::unix::Library;

/// Files that this process has mapped, such as its libraries.
pub fn mapped_files() -> Vec<PathBuf> {
    maps().lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

fn maps() -> String {
    String::from_utf8_lossy(&std::fs::read("/proc/self/maps").unwrap_or_default()).into_owned()
}

/// What lies at an address.
pub struct Mapping {
    pub is_shared: bool,
    /// The file by its real path, and the address's place in it.
    pub file: Option<(PathBuf, u64)>,
}

pub fn mapping_at(address: usize) -> Option<Mapping> {
    let holding = |line: &str| {
        let mut words = line.split(' ');
        let (start, end) = words.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let (is_shared, offset) = (words.next()?.ends_with('s'), u64::from_str_radix(words.next()?, 16).ok()?);
        let file = || Some((line[line.find('/')?..].into(), offset + (address - range.start) as u64));
        range.contains(&address).then(|| Mapping { is_shared, file: file() })
    };
    maps().lines().find_map(holding)
}

/// The program or library that this code is a part of, by its real path.
pub fn own_file() -> Option<PathBuf> {
    Some(mapping_at(own_file as *const () as usize)?.file?.0)
}

/// The program or library that holds an address.
pub fn file_of(address: usize) -> Option<PathBuf> {
    // SAFETY: the struct is plain data, the address is not read, and the name is the loader's own string.
    unsafe {
        let mut owner: libc::Dl_info = std::mem::zeroed();
        let known = libc::dladdr(address as *const c_void, &mut owner) != 0;
        known.then(|| OsStr::from_bytes(CStr::from_ptr(owner.dli_fname).to_bytes()).into())
    }
}

/// A library that this process has loaded already. Its symbols include those of the libraries that it needs.
pub fn loaded_library(path: &Path) -> Option<Library> {
    // SAFETY: RTLD_NOLOAD runs no initializer.
    unsafe { Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// The program's global symbols.
pub fn program() -> Library {
    Library::this()
}

/// Has a function run when the process exits, before the handlers that were there first.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: a library's handlers run before it is unloaded.
    unsafe { libc::atexit(handler) };
}

/// How many forks lie between this process and the one that first called this. Threads do not survive one.
pub fn forks() -> u32 {
    static FORKS: AtomicU32 = AtomicU32::new(0);
    static COUNTING: Once = Once::new();
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only counts, and the C library forgets it if we are unloaded.
    COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    FORKS.load(Ordering::Relaxed)
}

/// Lets a closed pipe end the process. Rust ignores that signal, which would make `ftgen emit | head` panic.
pub fn die_of_closed_pipes() {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

/// Linux kills a process that touches AMX tiles without having asked. The grant covers all its threads.
pub fn permit_tiles() -> Result<(), String> {
    #[cfg(target_arch = "x86_64")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the call takes no pointer.
        if unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } != 0 {
            let cause = std::io::Error::last_os_error();
            return Err(format!("the OS did not grant AMX, which needs Linux 5.16 or later: {cause}"));
        }
    }
    Ok(())
}
