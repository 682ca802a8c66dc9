//! A hub repository as a folder. Headers are read in place, by range; weights go to the standard hub cache:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION            the commit
//!                     blobs/HASH               a file; HASH.incomplete while it arrives
//!                     snapshots/COMMIT/FILE    a link to its blob
//!                     .no_exist/COMMIT/FILE    a file known to be absent
//! ```

mod client;
mod environment;
mod remote_file;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use self::client::{Client, Listing, is_hash};
use self::remote_file::RemoteFile;
use crate::Result;
use crate::error::{error, require};
use crate::file::{Data, Folder, LocalFolder};

/// One revision of a repository.
pub(crate) struct Snapshot {
    client: Arc<Client>,
    repository: String,
    revision: String,
    cache: PathBuf,
    /// Settled by the first request, so that all files are of one commit.
    commit: OnceLock<Commit>,
}

struct Commit {
    hash: String,
    /// The hub is not to be asked, or does not answer.
    is_offline: bool,
}

impl Snapshot {
    pub fn new(repository: &str, revision: &str) -> Result<Self> {
        let plain = revision.split('/').all(|word| !word.is_empty() && !word.starts_with('.'));
        require!(plain, BadOptions, "{revision:?} is no branch, tag or commit");
        let cache = environment::cache_folder().join(format!("models--{}", repository.replace('/', "--")));
        let client = Arc::new(Client::from_environment()?);
        let snapshot =
            Self { client, repository: repository.into(), revision: revision.into(), cache, commit: OnceLock::new() };
        if environment::is_offline() || is_hash(revision) {
            let absent = || error!(NotFound, "no such folder, it is not in the hub cache, and HF_HUB_OFFLINE is set");
            let hash = snapshot.cached_commit().ok_or_else(absent)?;
            snapshot.commit.get_or_init(|| Commit { hash, is_offline: environment::is_offline() });
        }
        Ok(snapshot)
    }

    fn cached_commit(&self) -> Option<String> {
        let named = fs::read_to_string(self.cache.join("refs").join(&self.revision)).unwrap_or(self.revision.clone());
        Some(named.trim().to_owned()).filter(|hash| is_hash(hash))
    }

    fn folder(&self, commit: &Commit) -> PathBuf {
        self.cache.join("snapshots").join(&commit.hash)
    }

    /// Asks for a file, and so learns where the revision now stands. The answer is `None` if the hub gave none.
    fn resolve(&self, name: &str) -> Result<(&Commit, Option<Option<Listing>>)> {
        if let Some(commit) = self.commit.get() {
            return Ok((commit, None));
        }
        let (commit, answer) =
            match (self.client.list(&self.client.url(&self.repository, &self.revision, name)), self.cached_commit()) {
                (Ok((Some(hash), listing)), _) => {
                    note(&self.cache.join("refs").join(&self.revision), &hash);
                    (Commit { hash, is_offline: false }, Some(listing))
                }
                (Ok((None, _)), _) => {
                    let advice = "a GGUF model is named OWNER/MODEL/FILE.gguf";
                    return Err(error!(
                        NotFound,
                        "no such folder, and the hub has no {name} at that name and revision; {advice}"
                    ));
                }
                (Err(crate::CheckpointError::Hub(cause)), Some(hash)) => {
                    tracing::warn!(
                        "using the cached {}, which may be out of date: {}",
                        self.repository,
                        cause.trim_start_matches("no such folder, and ")
                    );
                    (Commit { hash, is_offline: true }, None)
                }
                (Err(error), _) => return Err(error),
            };
        Ok((self.commit.get_or_init(|| commit), answer))
    }
}

/// The cache may be read-only, and its notes only save requests.
fn note(path: &Path, text: &str) {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return;
    }
    let written = create_parent(path).map_err(ftgen_core::Error::io(path));
    if let Err(cause) = written.and_then(|()| ftgen_core::disk::write_atomically(path, text.as_bytes())) {
        tracing::debug!("cannot write to the hub cache: {cause}");
    }
}

fn create_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

impl Folder for Snapshot {
    fn find(&self, name: &str) -> Result<Option<Arc<dyn Data>>> {
        let (commit, answer) = self.resolve(name)?;
        let (folder, absence) = (self.folder(commit), self.cache.join(".no_exist").join(&commit.hash).join(name));
        // A cached index shows that there is no single file, which saves asking.
        let is_sharded = folder.join(format!("{name}.index.json")).exists();
        if folder.join(name).exists() || is_sharded || absence.exists() || commit.is_offline {
            return LocalFolder(folder).find(name);
        }
        let url = self.client.url(&self.repository, &commit.hash, name);
        let Some(listing) = answer.map_or_else(|| self.client.list(&url).map(|(_, listing)| listing), Ok)? else {
            note(&absence, "");
            return Ok(None);
        };
        Ok(Some(Arc::new(RemoteFile::new(self.client.clone(), url, name, listing, &self.cache, &folder)?)))
    }

    fn names(&self) -> Result<Vec<String>> {
        let cached = self.cached_commit().map(|hash| self.cache.join("snapshots").join(hash));
        let listed = match self.commit.get() {
            Some(Commit { is_offline: true, .. }) => Err(error!(NotFound, "it is not in the hub cache")),
            commit => self.client.files(&self.repository, commit.map_or(&self.revision, |commit| &commit.hash)),
        };
        let mut names = listed.or_else(|error| {
            cached.map(|folder| cached_names(&folder)).filter(|names| !names.is_empty()).ok_or(error)
        })?;
        names.retain(|name| name.split('/').all(|word| !word.is_empty() && !word.starts_with('.')));
        names.sort();
        Ok(names)
    }
}

/// With those in its folders.
fn cached_names(folder: &Path) -> Vec<String> {
    let below = |name: String| match folder.join(&name) {
        inner if inner.is_dir() && !inner.is_symlink() => {
            cached_names(&inner).iter().map(|rest| format!("{name}/{rest}")).collect()
        }
        _ => vec![name],
    };
    LocalFolder(folder.to_owned()).names().unwrap_or_default().into_iter().flat_map(below).collect()
}
