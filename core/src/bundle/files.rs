//! A bundle on disk: `manifest.json` beside each unit's source and binary.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Bundle, Key, Unit};
use crate::disk::{digest, write_atomically};
use crate::{Error, Result};

/// Covers the manifest, the plans, the kernels' arguments and the packed layout.
const VERSION: u64 = 1;
pub(super) const MANIFEST: &str = "manifest.json";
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
pub(super) struct Entry {
    #[serde(flatten)]
    pub key: Key,
    pub plan: serde_json::Value,
    pub source: File,
    pub binary: Option<File>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct File {
    pub name: String,
    pub sha256: String,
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

    /// The files of the bundle in a folder, as far as its manifest can be read.
    #[doc(hidden)]
    pub fn files(folder: &Path) -> Vec<PathBuf> {
        let entries = read_entries(folder).unwrap_or_default();
        let names = entries.iter().flat_map(Entry::files).map(|file| file.name.as_str());
        names.chain([MANIFEST]).map(|name| folder.join(name)).collect()
    }
}

impl Entry {
    pub fn files(&self) -> impl Iterator<Item = &File> {
        [&self.source].into_iter().chain(&self.binary)
    }
}

impl File {
    pub fn is_local(&self) -> bool {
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

pub(super) fn read_entries(folder: &Path) -> Result<Vec<Entry>> {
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

pub(super) fn write_manifest(folder: &Path, entries: &[Entry]) -> Result<()> {
    // Through text, so that the checksum sees floats as a reader will parse them.
    let text = serde_json::to_string(entries).expect("entries have only plain data");
    let units = serde_json::from_str(&text).expect("the text was just written");
    let generator = concat!("ftgen ", env!("CARGO_PKG_VERSION")).to_owned();
    let manifest = Manifest { version: VERSION, generator, sha256: checksum(&units), units };
    let text = serde_json::to_string_pretty(&manifest).expect("a manifest has only plain data");
    write_atomically(&folder.join(MANIFEST), (text + "\n").as_bytes())
}

fn checksum(units: &serde_json::Value) -> String {
    let mut units = units.clone();
    units.sort_all_objects();
    digest(units.to_string().as_bytes())
}

fn damaged(folder: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Bundle(format!("the bundle {} is damaged: {cause}; run `ftgen build` again", folder.display()))
}
