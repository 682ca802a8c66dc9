//! A hub repository as a folder. Headers are read in place, by range; weights go to the standard hub cache:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION            the commit
//!                     blobs/HASH               a file; HASH.incomplete while it arrives
//!                     snapshots/COMMIT/FILE    a link to its blob
//!                     .no_exist/COMMIT/FILE    a file known to be absent
//! ```

mod client;

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};

use self::client::{Client, Listing, is_hash};
use crate::error::{error, require};
use crate::file::{Data, Folder, LocalFile, LocalFolder};
use crate::{CheckpointError, Result};

/// Transfers in a row that may bring nothing before a download is given up.
const ATTEMPTS: usize = 3;

/// One revision of a repository. A revision that the cache knows is used without asking for a newer one.
pub(crate) struct Snapshot {
    client: Arc<Client>,
    repository: String,
    revision: String,
    cache: PathBuf,
    commit: OnceLock<String>,
}

impl Snapshot {
    pub fn new(repository: &str, revision: &str) -> Result<Self> {
        let plain = revision.split('/').all(|word| !word.is_empty() && !word.starts_with('.'));
        require!(plain, BadOptions, "{revision:?} is no branch, tag or commit");
        let cache = client::cache_folder().join(format!("models--{}", repository.replace('/', "--")));
        let named = fs::read_to_string(cache.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let commit = if is_hash(named.trim()) { named.trim().to_owned().into() } else { OnceLock::new() };
        let client = Arc::new(Client::from_environment());
        Ok(Self { client, repository: repository.into(), revision: revision.into(), cache, commit })
    }
}

/// The cache may be read-only, and its notes only save requests.
fn note(path: &Path, text: &str) {
    if let Err(cause) = create_parent(path).and_then(|()| fs::write(path, text)) {
        tracing::debug!("cannot write {}: {cause}", path.display());
    }
}

fn create_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

impl Folder for Snapshot {
    fn find(&self, name: &str) -> Result<Option<Arc<dyn Data>>> {
        let snapshot = |commit: &str| self.cache.join("snapshots").join(commit);
        let absence = self.commit.get().map(|commit| self.cache.join(".no_exist").join(commit).join(name));
        if let Some(folder) = self.commit.get().map(|commit| snapshot(commit)) {
            // A cached index shows that there is no single file, which saves asking.
            let is_sharded = folder.join(format!("{name}.index.json")).exists();
            if folder.join(name).exists() || is_sharded || self.client.offline {
                return LocalFolder(folder).find(name);
            }
        }
        if absence.as_ref().is_some_and(|path| path.exists()) {
            return Ok(None);
        }
        require!(
            !self.client.offline,
            NotFound,
            "no such folder, it is not in the hub cache, and HF_HUB_OFFLINE is set"
        );
        let revision = self.commit.get().unwrap_or(&self.revision);
        let Some(listing) = self.client.list(&self.client.url(&self.repository, revision, name))? else {
            let advice = "a GGUF model is named OWNER/MODEL/FILE.gguf";
            let unknown =
                || error!(NotFound, "no such folder, and the hub has no {name} at that name and revision; {advice}");
            note(&absence.ok_or_else(unknown)?, "");
            return Ok(None);
        };
        let commit = self.commit.get_or_init(|| {
            note(&self.cache.join("refs").join(&self.revision), &listing.commit);
            listing.commit.clone()
        });
        let (url, link) = (self.client.url(&self.repository, commit, name), snapshot(commit).join(name));
        let (client, cache) = (self.client.clone(), self.cache.clone());
        Ok(Some(Arc::new(RemoteFile { client, url, name: name.into(), listing, cache, link, local: OnceLock::new() })))
    }
}

struct RemoteFile {
    client: Arc<Client>,
    url: String,
    name: String,
    listing: Listing,
    cache: PathBuf,
    link: PathBuf,
    local: OnceLock<LocalFile>,
}

impl RemoteFile {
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
        let (mut hash, mut done, mut buffer) = (Sha256::new(), 0, vec![0; 1 << 20]);
        while let count @ 1.. = file.read(&mut buffer).map_err(&io)? {
            hash.update(&buffer[..count]);
            done += count as u64;
        }
        let mut failures = 0;
        while done < len {
            require!(failures < ATTEMPTS, Hub, "{} broke off at {done} of {len} bytes; run again to resume", self.name);
            failures += 1;
            let mut body = self.client.get(&self.url, done..len)?;
            while let Ok(count @ 1..) = body.read(&mut buffer) {
                file.write_all(&buffer[..count]).map_err(&io)?;
                hash.update(&buffer[..count]);
                (done, failures) = (done + count as u64, 0);
                advance(count as u64);
            }
        }
        let hash: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        if done > len || hash.len() == self.listing.hash.len() && !hash.eq_ignore_ascii_case(&self.listing.hash) {
            fs::remove_file(&partial).map_err(&io)?;
            return Err(error!(Hub, "{} arrived damaged: its checksum is not the hub's; run again", self.name));
        }
        file.sync_all().and_then(|()| fs::rename(&partial, self.blob(""))).map_err(&io)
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
        let mut bytes = vec![0; len];
        if len > 0 {
            let transfer = self.client.get(&self.url, offset..offset + len as u64)?.read_exact(&mut bytes);
            transfer.map_err(|cause| error!(Hub, "the transfer broke off: {cause}"))?;
        }
        Ok(bytes.into())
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
        self.link_blob().map_err(CheckpointError::io(&self.link))?;
        let local = LocalFile::open(&self.blob(""))?;
        self.local.get_or_init(|| local);
        Ok(())
    }
}
