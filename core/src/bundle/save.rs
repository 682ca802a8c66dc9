//! Writing a bundle over another, so that the folder has a whole one at every moment.
//!
//! The manifest is replaced in one step, but the files that it names are not. So the new files first get interim names,
//! and a manifest that lists those. Only then are the plain names rewritten. The next save removes what a kill leaves.

use std::collections::BTreeSet;
use std::path::Path;

use super::files::{Entry, File, MANIFEST, read_entries, write_manifest};
use super::{Bundle, Unit};
use crate::disk::{digest, write_atomically};
use crate::{Error, Result};

/// The files of `PendingFile` begin alike.
const LEFTOVER: &str = ".ftgen-";
const INTERIM: &str = ".ftgen-new-";

impl Bundle {
    /// Writes the bundle into a folder, in place of any bundle there. Other files stay.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.replace(folder.as_ref()).map(drop)
    }

    /// [`Bundle::save`], returning the names of the old bundle's files that it has removed.
    #[doc(hidden)]
    pub fn replace(&self, folder: &Path) -> Result<Vec<String>> {
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        // Two builds into one folder take turns.
        let lock = std::fs::File::open(folder).map_err(Error::io(folder))?;
        lock.lock().map_err(Error::io(folder))?;
        let mut old = self.old_files(folder)?;
        let written = self.write(folder, true).and_then(|()| self.write(folder, false));
        let current = read_entries(folder).unwrap_or_default();
        let is_stale = |name: &String| current.iter().flat_map(Entry::files).all(|file| file.name != *name);
        let names =
            folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
        for leftover in names.filter(|name| name.starts_with(LEFTOVER)).filter(is_stale) {
            let _ = std::fs::remove_file(folder.join(leftover));
        }
        written?;
        old.retain(|name| is_stale(name) && std::fs::remove_file(folder.join(name)).is_ok());
        Ok(old.into_iter().collect())
    }

    /// The plain names of the bundle that is there. Refuses a folder in which another file would be overwritten.
    fn old_files(&self, folder: &Path) -> Result<BTreeSet<String>> {
        let foreign = |name: &str| {
            Error::Input(format!("{} is not ftgen's; move it, or choose another folder", folder.join(name).display()))
        };
        let has_manifest = folder.join(MANIFEST).symlink_metadata().is_ok();
        // Even a damaged manifest still begins with its generator.
        let is_ours = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains("\"ftgen ");
        if has_manifest && !(folder.join(MANIFEST).is_file() && std::fs::read(folder.join(MANIFEST)).is_ok_and(is_ours))
        {
            return Err(foreign(MANIFEST));
        }
        let entries = read_entries(folder);
        let files = entries.iter().flatten().flat_map(Entry::files).filter(|file| file.is_local());
        let old: BTreeSet<_> = files.map(|file| plain_name(&file.name).to_owned()).collect();
        for (name, bytes) in self.units.iter().flat_map(|unit| files_of(unit).into_iter().flatten()) {
            let path = folder.join(&name);
            let was_ours = old.contains(&name) || (has_manifest && entries.is_err());
            let is_replaceable = || path.is_file() && (was_ours || std::fs::read(&path).is_ok_and(|own| own == bytes));
            if path.symlink_metadata().is_ok() && !is_replaceable() {
                return Err(foreign(&name));
            }
        }
        Ok(old)
    }

    /// Files that are in place already are left alone.
    fn write(&self, folder: &Path, interim: bool) -> Result<()> {
        let write_file = |(name, bytes): (String, &[u8])| {
            let (sha256, is_there) = (digest(bytes), std::fs::read(folder.join(&name)).is_ok_and(|own| own == bytes));
            // With the checksum, it cannot be a name that an interim manifest lists for other bytes.
            let name = if interim && !is_there { format!("{INTERIM}{}-{name}", &sha256[..8]) } else { name };
            if !is_there {
                write_atomically(&folder.join(&name), bytes)?;
            }
            Result::<_>::Ok(File { name, sha256 })
        };
        let write_unit = |unit: &Unit| {
            let [source, binary] = files_of(unit).map(|file| file.map(write_file).transpose());
            let source = source?.expect("every unit has a source");
            Ok(Entry { key: unit.key.clone(), plan: unit.plan.clone(), source, binary: binary? })
        };
        write_manifest(folder, &self.units.iter().map(write_unit).collect::<Result<Vec<_>>>()?)
    }
}

/// The names and bytes of its source and its binary.
fn files_of(unit: &Unit) -> [Option<(String, &[u8])>; 2] {
    let (stem, (source, binary)) = (unit.key.name(), unit.key.extensions());
    let binary = unit.binary.as_deref().map(|bytes| (format!("{stem}.{binary}"), bytes));
    [Some((format!("{stem}.{source}"), unit.source.as_bytes())), binary]
}

fn plain_name(name: &str) -> &str {
    name.strip_prefix(INTERIM).and_then(|rest| rest.split_once('-')).map_or(name, |(_, plain)| plain)
}
