//! Where the weights of a model that is not mapped came from, so that they can be given up and read again.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use crate::ggml::{Buffer, Node};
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
    let is_gguf = |file: &File| {
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"GGUF"
    };
    let paths = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    // Opening one adds to the folder, so the list comes first.
    let paths: Vec<_> = paths.filter(|path| path.is_file()).collect();
    let files = paths.iter().flat_map(File::open).filter(is_gguf);
    let files = files.map(|file| ModelFile { file: Arc::new(file), offsets: None }).collect();
    lock(&FILES).insert(buffer, files);
}

pub fn forget(buffer: Buffer) {
    lock(&FILES).remove(&buffer);
}

impl ModelFile {
    fn find(&mut self, name: &str) -> Option<Origin> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let read = || ftgen_checkpoint::gguf_tensor_offsets(Path::new(&path)).unwrap_or_default();
        Some(Origin { offset: *self.offsets.get_or_insert_with(read).get(name)?, file: self.file.clone() })
    }
}

pub struct Origin {
    file: Arc<File>,
    offset: u64,
}

impl Origin {
    /// `None` unless a file has the tensor's very bytes, since another model's may have been open too.
    pub fn of(weights: Node, bytes: &[u8]) -> Option<Self> {
        let mut files = lock(&FILES);
        let mut named = files.get_mut(&weights.buffer?)?.iter_mut().filter_map(|file| file.find(weights.name()));
        named.find(|origin| origin.holds(bytes))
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
