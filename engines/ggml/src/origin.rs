//! Where the weights of a model that is not mapped came from, so that they can be given up and read again.

use std::collections::HashMap;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use crate::ggml::Buffer;
use crate::lock;

const COMPARED_BYTES: usize = 1 << 20;

/// It stays readable if it is renamed or removed, as a mapped one would.
struct ModelFile {
    file: Arc<File>,
    /// By the tensors' names. They are read when they are first needed.
    offsets: Option<HashMap<String, u64>>,
}

static FILES: LazyLock<Mutex<HashMap<Buffer, Vec<ModelFile>>>> = LazyLock::new(Mutex::default);

/// llama.cpp does not say which files it is loading into a buffer, but it has them open.
pub fn keep_open_files(buffer: Buffer) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // Opening one adds to the folder, so the list comes first.
    let models: Vec<RawFd> = descriptors.filter(|&descriptor| is_gguf(descriptor)).collect();
    let files = models.into_iter().map(path_of).flat_map(File::open);
    lock(&FILES).insert(buffer, files.map(|file| ModelFile { file: Arc::new(file), offsets: None }).collect());
}

fn path_of(descriptor: RawFd) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

/// It reads the program's own descriptor: closing a second one would end the program's locks on that file.
fn is_gguf(descriptor: RawFd) -> bool {
    /// The file may be open for direct reads.
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    // SAFETY: it is never closed here, and a read at an offset changes nothing, whatever the number names by then.
    let (file, mut page) = (ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) }), Page([0; 4096]));
    path_of(descriptor).is_file() && file.read_at(&mut page.0, 0).is_ok() && page.0.starts_with(b"GGUF")
}

pub fn forget(buffer: Buffer) {
    lock(&FILES).remove(&buffer);
}

impl ModelFile {
    fn find(&mut self, name: &str) -> Option<Origin> {
        let read = || ftgen_checkpoint::gguf_tensor_offsets(&path_of(self.file.as_raw_fd())).unwrap_or_default();
        Some(Origin { offset: *self.offsets.get_or_insert_with(read).get(name)?, file: self.file.clone() })
    }
}

pub struct Origin {
    file: Arc<File>,
    offset: u64,
}

impl Origin {
    /// `None` unless a file has the tensor's very bytes, since another model's may have been open too.
    pub fn of(buffer: Buffer, name: &str, bytes: &[u8]) -> Option<Self> {
        let mut files = lock(&FILES);
        files.get_mut(&buffer)?.iter_mut().filter_map(|file| file.find(name)).find(|origin| origin.holds(bytes))
    }

    fn holds(&self, bytes: &[u8]) -> bool {
        let mut stored = vec![0; COMPARED_BYTES];
        bytes.chunks(COMPARED_BYTES).zip((self.offset..).step_by(COMPARED_BYTES)).all(|(part, offset)| {
            self.file.read_exact_at(&mut stored[..part.len()], offset).is_ok() && stored[..part.len()] == *part
        })
    }

    pub fn read(&self, bytes: &mut [u8]) -> std::io::Result<()> {
        self.file.read_exact_at(bytes, self.offset)
    }
}
