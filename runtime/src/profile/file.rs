//! The profile on disk.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Once;

use serde::Serialize;
use serde_json::Value;

use super::Profile;
use crate::{Error, Result, disk};

const VERSION: u64 = 1;

#[derive(Serialize)]
struct Stored<'a> {
    version: u64,
    #[serde(flatten)]
    profile: &'a Profile,
}

impl Profile {
    pub fn path() -> PathBuf {
        disk::cache_dir().join("profile.json")
    }

    pub fn load() -> Self {
        Self::load_from(&Self::path())
    }

    /// A profile is only advice, so one that cannot be used gives a warning and an empty one.
    pub fn load_from(path: &Path) -> Self {
        let loaded = read(path).and_then(|profile| profile.or_else(|_| lock(path).and_then(|_lock| recover(path))));
        loaded.unwrap_or_else(|error| {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("the profile is not used: {error}"));
            Self::default()
        })
    }

    /// Fails where [`Profile::update`] would, and stores nothing.
    pub fn check_writable() -> Result<()> {
        lock(&Self::path()).and_then(|_lock| recover(&Self::path())).map(drop)
    }

    pub fn update(change: impl FnOnce(&mut Self)) -> Result<()> {
        Self::update_at(&Self::path(), change)
    }

    /// Changes the file as it is now, so that other processes' entries are kept.
    pub fn update_at(path: &Path, change: impl FnOnce(&mut Self)) -> Result<()> {
        let _lock = lock(path)?;
        let mut profile = recover(path)?;
        change(&mut profile);
        let text = serde_json::to_string_pretty(&Stored { version: VERSION, profile: &profile });
        disk::write_atomically(path, (text.expect("a profile has only plain data") + "\n").as_bytes())
    }
}

/// The lock is on a file of its own, since writing replaces the profile's. The OS releases it if we are killed.
fn lock(path: &Path) -> Result<File> {
    let (folder, path) = (disk::folder_of(path), path.with_extension("lock"));
    std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
    File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(Error::io(&path))
}

/// The inner error means damage.
fn read(path: &Path) -> Result<serde_json::Result<Profile>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Ok(Profile::default())),
        bytes => bytes.map_err(Error::io(path))?,
    };
    let value = serde_json::from_slice::<Value>(&bytes);
    match value.as_ref().ok().map(|value| value["version"].as_u64()) {
        Some(Some(version)) if version > VERSION => Err(Error::Input(format!(
            "{} has version {version}, and this ftgen reads {VERSION}; upgrade ftgen or move the file",
            path.display()
        ))),
        Some(None) => Ok(Err(serde::de::Error::missing_field("version"))),
        _ => Ok(value.and_then(serde_json::from_value)),
    }
}

/// Reads the profile, or sets a damaged one aside. The caller holds the lock.
fn recover(path: &Path) -> Result<Profile> {
    read(path)?.or_else(|damage| {
        let mut names = (1..).map(|number| path.with_extension(format!("damaged-{number}.json")));
        let aside = names.find(|name| !name.exists()).expect("the names do not run out");
        std::fs::rename(path, &aside).map_err(Error::io(path))?;
        tracing::warn!("the profile is damaged ({damage}) and was moved to {}", aside.display());
        Ok(Profile::default())
    })
}
