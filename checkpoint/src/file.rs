//! Where a checkpoint's bytes are: on disk, in the hub, or in the caller's memory.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ftgen_core::disk;

use crate::error::{error, require};
use crate::{CheckpointError, Result};

/// The most shards that a checkpoint may have.
pub(crate) const MAX_SHARDS: usize = 4096;
/// Files past these are opened for each read, since a process may usually have only 1,024.
const MOST_KEPT_OPEN: usize = 256;

static KEPT_OPEN: AtomicUsize = AtomicUsize::new(0);

/// A folder of a checkpoint's files.
pub(crate) trait Folder: Sync {
    /// `None` if there is no such file.
    fn find(&self, name: &str) -> Result<Option<Arc<dyn Data>>>;

    /// Its files' names, sorted.
    fn names(&self) -> Result<Vec<String>>;

    /// A file that the checkpoint names.
    fn shard(&self, name: &str) -> Result<Arc<dyn Data>> {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        require!(inside, Malformed, "the shard {name:?} lies outside the model's folder");
        self.find(name)?.ok_or_else(|| error!(NotFound, "the shard {name:?} is missing; finish the download"))
    }
}

/// A file's bytes.
pub(crate) trait Data: Send + Sync {
    fn name(&self) -> Cow<'_, str>;

    fn len(&self) -> u64;

    /// A range that lies within the file. Copies rather than maps, so that the checkpoint never counts as resident.
    fn read(&self, offset: u64, len: usize) -> Result<Cow<'_, [u8]>>;

    /// Whether [`Data::release`] gives memory back, after which the range cannot be read.
    fn is_released_by_packing(&self) -> bool {
        false
    }

    /// The range has been packed.
    fn release(&self, _range: std::ops::Range<usize>) {}

    /// Where it lies on this machine, or will once it is downloaded.
    fn path(&self) -> Option<&Path> {
        None
    }

    /// Bytes that [`Data::download`] has yet to fetch.
    fn missing_bytes(&self) -> u64 {
        0
    }

    /// Brings the whole file to this machine, and tells how many bytes each step adds.
    fn download(&self, _advance: &dyn Fn(u64)) -> Result<()> {
        Ok(())
    }
}

impl dyn Data + '_ {
    /// Up to `len` bytes from the start. Refuses what stands in for a file that was never downloaded.
    pub(crate) fn head(&self, len: usize) -> Result<Cow<'_, [u8]>> {
        require!(self.len() > 0, Malformed, "the file is empty; download it again");
        let head = self.read(0, self.len().min(len as u64) as usize)?;
        require!(
            !head.starts_with(b"version https://git-lfs"),
            Malformed,
            "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
        );
        Ok(head)
    }

    /// Refuses a file that ends before `end`.
    pub(crate) fn require_len(&self, end: u64) -> Result<()> {
        let len = self.len();
        require!(
            end <= len,
            Malformed,
            "the file is truncated: it has {len} of {end} bytes; is its download unfinished?"
        );
        Ok(())
    }
}

pub(crate) struct LocalFolder(pub PathBuf);

impl Folder for LocalFolder {
    fn find(&self, name: &str) -> Result<Option<Arc<dyn Data>>> {
        let path = self.0.join(name);
        let is_there = path.is_symlink() || path.try_exists().map_err(CheckpointError::io(&path))?;
        Ok(if is_there { Some(Arc::new(LocalFile::open(&path)?)) } else { None })
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries = self.0.read_dir().map_err(CheckpointError::io(&self.0))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        // macOS leaves a hidden twin of each file on foreign disks.
        let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        names.sort();
        Ok(names)
    }
}

pub(crate) struct LocalFile {
    path: PathBuf,
    kept: Option<File>,
    /// As it was opened.
    metadata: Metadata,
}

impl LocalFile {
    pub fn open(path: &Path) -> Result<Self> {
        let io = CheckpointError::io(path);
        let dangles = path.is_symlink() && !path.exists();
        require!(!dangles, NotFound, "{} is a link to a missing file; is its download unfinished?", path.display());
        // Opening a pipe would wait for a writer.
        require!(path.metadata().map_err(&io)?.is_file(), Malformed, "{} is not a regular file", path.display());
        let file = File::open(path).map_err(&io)?;
        let (metadata, path) = (file.metadata().map_err(&io)?, std::path::absolute(path).map_err(&io)?);
        let one_more = |kept| (kept < MOST_KEPT_OPEN).then_some(kept + 1);
        let kept = KEPT_OPEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok().map(|_| file);
        Ok(Self { path, kept, metadata })
    }

    /// The same version of the file, for [direct reads](disk::open_direct) if its file system has them.
    pub fn direct(&self) -> Result<Self> {
        let opened = disk::open_direct(&self.path).or_else(|cause| {
            tracing::warn!("{} is read through the page cache: {cause}", self.path.display());
            self.with_file(File::try_clone)
        });
        let kept = Some(opened?);
        KEPT_OPEN.fetch_add(1, Ordering::Relaxed);
        Ok(Self { path: self.path.clone(), kept, metadata: self.metadata.clone() })
    }

    /// If it is kept open, as one for direct reads always is.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.kept.as_ref().map(File::as_fd)
    }

    /// Fails if the file has changed since it was opened, so that no model is a mixture of two.
    pub fn with_file<T>(&self, read: impl FnOnce(&File) -> std::io::Result<T>) -> Result<T> {
        let io = CheckpointError::io(&self.path);
        let file = match &self.kept {
            Some(file) => file,
            None => &File::open(&self.path).map_err(&io)?,
        };
        let result = read(file);
        let version = |of: &Metadata| (of.dev(), of.ino(), of.len(), of.mtime(), of.mtime_nsec());
        let (now, path) = (file.metadata().map_err(&io)?, self.path.display());
        require!(now.len() >= self.len(), Malformed, "{path} was truncated after it was opened");
        require!(
            version(&now) == version(&self.metadata),
            Malformed,
            "{path} changed while it was being read; run again"
        );
        result.map_err(io)
    }

    pub fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.with_file(|file| file.read_exact_at(bytes, offset))
    }
}

impl Drop for LocalFile {
    fn drop(&mut self) {
        KEPT_OPEN.fetch_sub(self.kept.is_some().into(), Ordering::Relaxed);
    }
}

impl Data for LocalFile {
    fn name(&self) -> Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }

    fn len(&self) -> u64 {
        self.metadata.len()
    }

    fn read(&self, offset: u64, len: usize) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; len];
        self.read_into(offset, &mut bytes)?;
        Ok(bytes.into())
    }

    fn path(&self) -> Option<&Path> {
        Some(&self.path)
    }
}
