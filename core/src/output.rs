//! Files that users name as outputs. None replaces an input, a pipe, a device or a link.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::disk::{folder_of, follow_links};
use crate::os::pending::PendingFile;
use crate::{Error, Result};

/// The files that some work reads, known by more than their names, and what each is to it.
#[derive(Clone, Debug, Default)]
pub struct Inputs(Vec<((u64, u64), &'static str)>);

/// A pipe or a terminal may well be both read and written.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
}

impl Inputs {
    /// `role` completes "FILE is ...".
    pub fn with<P: AsRef<Path>>(mut self, role: &'static str, paths: impl IntoIterator<Item = P>) -> Self {
        self.0.extend(paths.into_iter().filter_map(|path| Some((identity(path.as_ref())?, role))));
        self
    }

    fn role_of(&self, path: &Path) -> Option<&'static str> {
        let file = identity(path)?;
        self.0.iter().find(|(input, _)| *input == file).map(|(_, role)| *role)
    }
}

/// Make it before the work, so that a bad path is refused before the work too.
pub struct Output {
    path: PathBuf,
    /// Absent for a stream, which is opened only when there is something to write: a pipe waits for its reader.
    pending: Option<PendingFile>,
}

impl Output {
    pub fn new(path: &Path, inputs: &Inputs) -> Result<Self> {
        let refuse = |why: &str| Err(Error::Input(format!("{} {why}", path.display())));
        if let Some(role) = inputs.role_of(path) {
            return refuse(&format!("is {role}; choose another output"));
        }
        // /dev/stdout leads to a file that the shell has opened, perhaps to append.
        let is_descriptor = |link: &Path| folder_of(link).canonicalize().is_ok_and(|folder| folder.ends_with("fd"));
        let is_open_already = path.read_link().is_ok_and(|link| is_descriptor(path) || is_descriptor(&link));
        match path.metadata() {
            Ok(old) if old.is_dir() => return refuse("is a folder, not a regular file"),
            Ok(old) if !old.is_file() || is_open_already => return Ok(Self { path: path.into(), pending: None }),
            Ok(old) if old.permissions().readonly() => return refuse("is read-only"),
            _ => {}
        }
        let target = follow_links(path);
        if !folder_of(&target).is_dir() {
            return refuse(&format!("cannot be written: the folder {} does not exist", folder_of(&target).display()));
        }
        Ok(Self { path: path.into(), pending: Some(PendingFile::beside(&target).map_err(Error::io(path))?) })
    }

    /// The new file, to be written in any order before [`Output::finish`]. A stream has none.
    pub fn file(&self) -> Option<&File> {
        self.pending.as_ref().map(|pending| &pending.file)
    }

    /// Writes from the start, and finishes.
    pub fn write_with(self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let written = match self.file() {
            Some(file) => write(file),
            None => File::options().append(true).open(&self.path).and_then(|stream| write(&stream)),
        };
        written.map_err(Error::io(&self.path))?;
        self.finish()
    }

    /// A file with several names is overwritten in place, since a new one would have only this name.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        if self.pending.is_some() && self.path.metadata().is_ok_and(|old| old.nlink() > 1) {
            return std::fs::write(&self.path, bytes).map_err(Error::io(&self.path));
        }
        self.write_with(|mut file| file.write_all(bytes))
    }

    /// The file appears whole.
    pub fn finish(self) -> Result<()> {
        let finish = |pending: PendingFile| pending.finish(&follow_links(&self.path));
        self.pending.map_or(Ok(()), finish).map_err(Error::io(&self.path))
    }
}
