//! Files that other processes may read or write at the same moment.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::os::pending::PendingFile;
use crate::{Error, Result};

/// `$FTGEN_CACHE`, or `ftgen` in the user's cache folder.
pub fn cache_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("FTGEN_CACHE").unwrap_or_else(|| {
        let base = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        base.unwrap_or_else(std::env::temp_dir).join("ftgen")
    })
}

/// The folder that holds the path.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where a chain of symbolic links ends, whether or not something is there.
pub fn follow_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    let next = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MOST_LINKS).last().expect("the path itself")
}

/// Readers see the old file or the new one, whole, even if this process is killed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let target = follow_links(path);
        let mut pending = PendingFile::beside(&target)?;
        pending.file.write_all(bytes)?;
        pending.finish(&target)
    };
    write().map_err(Error::io(path))
}

/// Opens a file for reads that pass the page cache by. Their places, sizes and targets must be multiples of 4 KiB.
pub fn open_direct(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
}

/// SHA-256 in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns what `compile` gave for the same inputs before, or runs it and keeps the result. `inputs` must cover the
/// source, the options and the compiler. A damaged entry is made again, and a cache that cannot be written is skipped.
pub fn compile_cached(inputs: &[&str], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let key = digest(inputs.iter().map(|input| digest(input.as_bytes())).collect::<String>().as_bytes());
    let path = cache_dir().join("kernels").join(key);
    if let Ok(entry) = std::fs::read(&path)
        && let Some((checksum, binary)) = entry.split_first_chunk::<32>()
        && Sha256::digest(binary)[..] == checksum[..]
    {
        return Ok(binary.to_vec());
    }
    if !MAY_COMPILE.get() {
        return Err(Error::Unavailable("the kernel has not been compiled yet".into()));
    }
    crate::interrupt::check()?;
    let binary = compile().or_else(|error| crate::interrupt::check().and(Err(error)))?;
    let stored = std::fs::create_dir_all(folder_of(&path))
        .map_err(Error::io(folder_of(&path)))
        .and_then(|()| write_atomically(&path, &[&Sha256::digest(&binary)[..], &binary].concat()));
    if let Err(error) = stored {
        tracing::debug!("the kernel is not cached: {error}");
    }
    Ok(binary)
}

thread_local!(static MAY_COMPILE: Cell<bool> = const { Cell::new(true) });

/// Runs `work`, during which this thread's [`compile_cached`] fails for whatever is not in the cache.
pub fn without_compiling<T>(work: impl FnOnce() -> T) -> T {
    let outer = MAY_COMPILE.replace(false);
    let result = work();
    MAY_COMPILE.set(outer);
    result
}
