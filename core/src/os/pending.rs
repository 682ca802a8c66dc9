//! An output file that appears whole or not at all, even if the process is killed.

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use tempfile::{Builder, TempPath};

use crate::disk::folder_of;

const PREFIX: &str = ".ftgen-pending";

pub struct PendingFile {
    pub file: File,
    /// Only where the file system has no files without names.
    name: Option<TempPath>,
}

impl PendingFile {
    pub fn beside(target: &Path) -> io::Result<Self> {
        let folder = folder_of(target);
        let nameless = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder);
        if let Some(file) = nameless.ok().filter(|file| Path::new(&own_path(file)).exists()) {
            return Ok(Self { file, name: None });
        }
        let named = Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        // The error would name the temporary file.
        let (file, name) = named.map_err(|cause| cause.kind())?.into_parts();
        Ok(Self { file, name: Some(name) })
    }

    /// A file that is replaced passes its mode on.
    pub fn finish(self, target: &Path) -> io::Result<()> {
        if let Ok(old) = target.metadata() {
            self.file.set_permissions(old.permissions())?;
        }
        self.file.sync_all()?;
        if self.name.is_none() && link(&self.file, target).is_ok() {
            return Ok(());
        }
        // A link cannot replace a file, so it takes another name first.
        let link = || Builder::new().prefix(PREFIX).make_in(folder_of(target), |name| link(&self.file, name));
        let name = self.name.map_or_else(|| link().map(|linked| linked.into_temp_path()), Ok)?;
        Ok(name.persist(target)?)
    }
}

fn own_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn link(file: &File, name: &Path) -> io::Result<()> {
    let (old, new) = (CString::new(own_path(file))?, CString::new(name.as_os_str().as_bytes())?);
    // SAFETY: both are C strings that outlive the call.
    let status =
        unsafe { libc::linkat(libc::AT_FDCWD, old.as_ptr(), libc::AT_FDCWD, new.as_ptr(), libc::AT_SYMLINK_FOLLOW) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
