//! A file of the hub: read by range until it is downloaded, and checked against the hub's hash when it is.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use ftgen_core::interrupt;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{ATTEMPTS, Client, Listing};
use super::create_parent;
use crate::error::{error, require};
use crate::file::{Data, LocalFile};
use crate::{CheckpointError, Result};

/// The hub's storage refuses very large ranges.
const RANGE_BYTES: u64 = 256 << 20;

pub(super) struct RemoteFile {
    client: Arc<Client>,
    url: String,
    name: String,
    listing: Listing,
    cache: PathBuf,
    link: PathBuf,
    local: OnceLock<LocalFile>,
    /// The offset, length and CRC-32 of each range that was read before the file could be checked.
    unchecked: Mutex<Vec<(u64, usize, u32)>>,
}

/// The hub names a large file by its SHA-256, and a small one as Git does.
enum Hasher {
    Plain(Sha256),
    Git(Sha1),
}

impl Hasher {
    fn new(listing: &Listing) -> Self {
        match listing.hash.len() {
            40 => Self::Git(Sha1::new_with_prefix(format!("blob {}\0", listing.len))),
            _ => Self::Plain(Sha256::new()),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Plain(hash) => hash.update(bytes),
            Self::Git(hash) => hash.update(bytes),
        }
    }

    fn finish(self) -> String {
        let bytes = match self {
            Self::Plain(hash) => hash.finalize().to_vec(),
            Self::Git(hash) => hash.finalize().to_vec(),
        };
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl RemoteFile {
    pub fn new(
        client: Arc<Client>,
        url: String,
        name: &str,
        listing: Listing,
        cache: &Path,
        snapshot: &Path,
    ) -> Result<Self> {
        let (name, cache, link) = (name.to_owned(), cache.to_owned(), snapshot.join(name));
        let file =
            Self { client, url, name, listing, cache, link, local: OnceLock::new(), unchecked: Mutex::default() };
        // An earlier commit may have had the same file.
        if file.blob("").exists() {
            file.adopt_blob()?;
        }
        Ok(file)
    }

    fn blob(&self, extension: &str) -> PathBuf {
        self.cache.join("blobs").join(&self.listing.hash).with_extension(extension)
    }

    /// The lock that the hub's own client takes, so that no two threads or processes fetch one blob.
    fn lock(&self) -> Result<File> {
        let folder = self.cache.with_file_name(".locks").join(self.cache.file_name().unwrap_or_default());
        let path = folder.join(format!("{}.lock", self.listing.hash));
        let lock = create_parent(&path).and_then(|()| File::create(&path));
        lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(CheckpointError::io(&path))
    }

    /// Appends to what an earlier attempt left, and hashes it all.
    fn fetch_blob(&self, advance: &dyn Fn(u64)) -> Result<()> {
        let (partial, len) = (self.blob("incomplete"), self.listing.len);
        let io = CheckpointError::io(&partial);
        create_parent(&partial).map_err(&io)?;
        let mut file = File::options().read(true).append(true).create(true).open(&partial).map_err(&io)?;
        let (mut hash, mut done, mut buffer) = (Hasher::new(&self.listing), 0, vec![0; 1 << 20]);
        while let count @ 1.. = file.read(&mut buffer).map_err(&io)? {
            interrupt::check()?;
            hash.update(&buffer[..count]);
            done += count as u64;
        }
        let mut failures = 0;
        while done < len {
            require!(failures < ATTEMPTS, Hub, "{} broke off at {done} of {len} bytes; run again to resume", self.name);
            failures += 1;
            let mut body = self.client.get(&self.url, done..len.min(done + RANGE_BYTES))?.take(len - done);
            while let Ok(count @ 1..) = body.read(&mut buffer) {
                file.write_all(&buffer[..count]).map_err(&io)?;
                hash.update(&buffer[..count]);
                (done, failures) = (done + count as u64, 0);
                advance(count as u64);
                interrupt::check()?;
            }
        }
        if done > len || !hash.finish().eq_ignore_ascii_case(&self.listing.hash) {
            fs::remove_file(&partial).map_err(&io)?;
            return Err(error!(Hub, "{} arrived damaged: its checksum is not the hub's; run again", self.name));
        }
        file.sync_all().and_then(|()| fs::rename(&partial, self.blob(""))).map_err(&io)
    }

    /// Reads from the blob from now on, if what was read before agrees with it.
    fn adopt_blob(&self) -> Result<()> {
        if let Err(cause) = self.link_blob() {
            tracing::debug!("cannot write {}: {cause}", self.link.display());
        }
        let local = LocalFile::open(&self.blob(""))?;
        for &(offset, len, sum) in self.unchecked.lock().expect("nothing panics under it").iter() {
            let agrees = crc32fast::hash(&local.read(offset, len)?) == sum;
            require!(agrees, Hub, "the header of {} arrived damaged; run again, to use the checked copy", self.name);
        }
        self.local.get_or_init(|| local);
        Ok(())
    }

    fn link_blob(&self) -> std::io::Result<()> {
        let up = "../".repeat(2 + self.name.matches('/').count());
        create_parent(&self.link)?;
        match std::os::unix::fs::symlink(format!("{up}blobs/{}", self.listing.hash), &self.link) {
            Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }
}

impl Data for RemoteFile {
    fn name(&self) -> Cow<'_, str> {
        self.name.as_str().into()
    }

    fn len(&self) -> u64 {
        self.listing.len
    }

    fn read(&self, offset: u64, len: usize) -> Result<Cow<'_, [u8]>> {
        if let Some(local) = self.local.get() {
            return local.read(offset, len);
        }
        let (mut bytes, end) = (Vec::with_capacity(len), offset + len as u64);
        let mut failures = 0;
        while bytes.len() < len {
            require!(failures < ATTEMPTS, Hub, "the transfer of {} broke off", self.name);
            let start = offset + bytes.len() as u64;
            // What a broken transfer has brought is kept.
            let _ = self.client.get(&self.url, start..end)?.take(end - start).read_to_end(&mut bytes);
            failures = if offset + bytes.len() as u64 > start { 0 } else { failures + 1 };
        }
        self.unchecked.lock().expect("nothing panics under it").push((offset, len, crc32fast::hash(&bytes)));
        Ok(bytes.into())
    }

    fn path(&self) -> Option<&Path> {
        Some(&self.link)
    }

    fn missing_bytes(&self) -> u64 {
        let present = ["", "incomplete"].iter().find_map(|extension| self.blob(extension).metadata().ok());
        self.listing.len.saturating_sub(present.map_or(0, |present| present.len()))
    }

    fn download(&self, advance: &dyn Fn(u64)) -> Result<()> {
        if self.local.get().is_some() {
            return Ok(());
        }
        let _lock = self.lock()?;
        if !self.blob("").exists() {
            self.fetch_blob(advance)?;
        }
        self.adopt_blob()
    }
}
