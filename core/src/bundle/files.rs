//! A bundle on disk: `manifest.json` beside each unit's source and binary.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use super::{Bundle, Key, Unit};
use crate::disk::{digest, folder_of, write_atomically};
use crate::{Error, Result};

/// Covers the manifest, the plans, the kernels' arguments and the packed layout.
const VERSION: u64 = 1;
const MANIFEST: &str = "manifest.json";
const MANIFEST_LIMIT: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u64,
    generator: String,
    /// Of `units`, as compact JSON with sorted keys.
    sha256: String,
    units: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    key: Key,
    plan: serde_json::Value,
    source: File,
    binary: Option<File>,
}

#[derive(Serialize, Deserialize)]
struct File {
    name: String,
    sha256: String,
}

impl Bundle {
    /// Reads the folder that `ftgen build` wrote, and checks its version and every checksum.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let read_unit = |Entry { key, plan, source, binary }| {
            key.problem.layer.validate().map_err(|error| damaged(folder, error))?;
            let source = String::from_utf8(source.read(folder)?).map_err(|error| damaged(folder, error))?;
            Ok(Unit { key, plan, source, binary: binary.map(|file| file.read(folder)).transpose()? })
        };
        Ok(Self { units: read_entries(folder)?.into_iter().map(read_unit).collect::<Result<_>>()? })
    }

    /// Writes the bundle into a folder, in place of any bundle there. Other files stay.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        if folder.exists() {
            return self.replace_in(folder);
        }
        // A new folder appears whole or not at all.
        let parent = folder_of(folder);
        std::fs::create_dir_all(parent).map_err(Error::io(parent))?;
        let staging = tempfile::tempdir_in(parent).map_err(Error::io(parent))?;
        let staged = staging.path().join("bundle");
        std::fs::create_dir(&staged).map_err(Error::io(folder))?;
        self.write(&staged)?;
        match std::fs::rename(staged, folder) {
            Err(_) if folder.is_dir() => self.replace_in(folder),
            renamed => renamed.map_err(Error::io(folder)),
        }
    }

    fn replace_in(&self, folder: &Path) -> Result<()> {
        // Two builds into one folder take turns.
        let lock = std::fs::File::open(folder).map_err(Error::io(folder))?;
        lock.lock().map_err(Error::io(folder))?;
        let manifest = folder.join(MANIFEST);
        let ours = |json: serde_json::Value| json["generator"].as_str().is_some_and(|name| name.starts_with("ftgen"));
        if manifest.exists() && read_json(folder).is_ok_and(|json| !ours(json)) {
            return Err(Error::Input(format!("{} is not ftgen's; choose another folder", manifest.display())));
        }
        let old = read_entries(folder).unwrap_or_default();
        let new = self.write(folder)?;
        for stale in old.iter().flat_map(Entry::files) {
            if stale.is_local() && !new.iter().flat_map(Entry::files).any(|file| file.name == stale.name) {
                let _ = std::fs::remove_file(folder.join(&stale.name));
            }
        }
        Ok(())
    }

    fn write(&self, folder: &Path) -> Result<Vec<Entry>> {
        let write_unit = |unit: &Unit| {
            let write = |extension: &str, bytes: &[u8]| {
                let name = format!("{}.{extension}", unit.key.name());
                write_atomically(&folder.join(&name), bytes).map(|()| File { name, sha256: digest(bytes) })
            };
            let (source, binary) = unit.key.extensions();
            let source = write(source, unit.source.as_bytes())?;
            let binary = unit.binary.as_ref().map(|bytes| write(binary, bytes)).transpose()?;
            Ok(Entry { key: unit.key.clone(), plan: unit.plan.clone(), source, binary })
        };
        let entries = self.units.iter().map(write_unit).collect::<Result<Vec<_>>>()?;
        // Through text, so that the checksum sees floats as a reader will parse them.
        let text = serde_json::to_string(&entries).expect("entries have only plain data");
        let units = serde_json::from_str(&text).expect("the text was just written");
        let generator = concat!("ftgen ", env!("CARGO_PKG_VERSION")).to_owned();
        let manifest = Manifest { version: VERSION, generator, sha256: checksum(&units), units };
        let text = serde_json::to_string_pretty(&manifest).expect("a manifest has only plain data");
        write_atomically(&folder.join(MANIFEST), (text + "\n").as_bytes())?;
        Ok(entries)
    }
}

impl Entry {
    fn files(&self) -> impl Iterator<Item = &File> {
        [&self.source].into_iter().chain(&self.binary)
    }
}

impl File {
    fn is_local(&self) -> bool {
        matches!(Path::new(&self.name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
    }

    fn read(&self, folder: &Path) -> Result<Vec<u8>> {
        let name = &self.name;
        if !self.is_local() {
            return Err(damaged(folder, format!("{name:?} lies outside it")));
        }
        let bytes = std::fs::read(folder.join(name)).map_err(|error| damaged(folder, format!("{name}: {error}")))?;
        if digest(&bytes) != self.sha256 {
            return Err(damaged(folder, format!("the checksum of {name} does not match")));
        }
        Ok(bytes)
    }
}

fn read_json(folder: &Path) -> Result<serde_json::Value> {
    let path = folder.join(MANIFEST);
    let no_bundle = |error| Error::Bundle(format!("{} is no bundle: {MANIFEST}: {error}", folder.display()));
    if path.metadata().map_err(no_bundle)?.len() > MANIFEST_LIMIT {
        return Err(damaged(folder, format!("{MANIFEST} is larger than {} MiB", MANIFEST_LIMIT >> 20)));
    }
    let bytes = std::fs::read(&path).map_err(no_bundle)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|error| damaged(folder, format!("{MANIFEST}: {error}")))
}

fn read_entries(folder: &Path) -> Result<Vec<Entry>> {
    let json = read_json(folder)?;
    if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
        return Err(Error::Bundle(format!(
            "the bundle {} is from a newer ftgen: it has version {version}, and this one reads up to {VERSION}",
            folder.display()
        )));
    }
    let unreadable = |error| damaged(folder, format!("{MANIFEST}: {error}"));
    let manifest: Manifest = serde_json::from_value(json).map_err(unreadable)?;
    if manifest.version != VERSION || manifest.sha256 != checksum(&manifest.units) {
        return Err(damaged(folder, format!("the version or the checksum of {MANIFEST} does not match")));
    }
    serde_json::from_value(manifest.units).map_err(unreadable)
}

fn checksum(units: &serde_json::Value) -> String {
    let mut units = units.clone();
    units.sort_all_objects();
    digest(units.to_string().as_bytes())
}

fn damaged(folder: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Bundle(format!("the bundle {} is damaged: {cause}; run `ftgen build` again", folder.display()))
}
