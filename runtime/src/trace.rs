//! Records the routes of an instance's steps, as the file that `ftgen bench cache` replays.
//!
//! It is a safetensors file with `ids` `[tokens, layers, top_k]`. Its header has a fixed size and is written again after
//! each pass through the layers, so the file is whole without any call at the end.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ftgen_core::os::process::forks;
use ftgen_core::output::{Inputs, Output};

use crate::{Error, Layer, Result};

const HEADER_BYTES: usize = 256;
const HEADER_START: &str = r#"{"__metadata__":{"format":"ftgen trace"},"#;
const SKIPPED: i16 = -1;

pub struct Recorder {
    /// Absent once a write has failed.
    file: Option<File>,
    path: PathBuf,
    forks: u32,
    top_k: usize,
    /// The tokens in the file.
    tokens: usize,
    /// Each layer's routes in the running pass.
    pass: Vec<Vec<i16>>,
}

/// Refuses a place that cannot take a trace, or has a file of another kind.
pub fn output(path: &Path) -> Result<Output> {
    let output = Output::new(path, &Inputs::default())?;
    let refuse = |why| Err(Error::Input(format!("{} {why}; choose another file for the trace", path.display())));
    if output.file().is_none() {
        return refuse("is not a regular file");
    }
    let mut front = Vec::new();
    if let Ok(old) = File::open(path) {
        old.take(HEADER_BYTES as u64).read_to_end(&mut front).map_err(Error::io(path))?;
    }
    let is_trace = front.get(8..).is_some_and(|text| text.starts_with(HEADER_START.as_bytes()));
    if front.is_empty() || is_trace { Ok(output) } else { refuse("exists, and is no trace that ftgen recorded") }
}

impl Recorder {
    pub fn new(path: &Path, layers: &[Layer]) -> Result<Self> {
        let (output, top_k) = (output(path)?, layers.iter().map(|layer| layer.top_k).fold(1, usize::max));
        let file = output.file().map(File::try_clone).transpose().map_err(Error::io(path))?;
        let pass = vec![Vec::new(); layers.len()];
        let recorder = Self { file, path: path.into(), forks: forks(), top_k, tokens: 0, pass };
        recorder.append(&[]).map_err(Error::io(path))?;
        output.finish().map(|()| recorder)
    }

    /// Notes a step of the layer at this index. One with more routes than the model has is a warm-up, and is left out.
    pub fn add(&mut self, layer: usize, ids: &[i32], top_k: usize) {
        if !(1..=self.top_k).contains(&top_k) {
            return;
        }
        if self.pass[layer + 1..].iter().any(|later| !later.is_empty()) {
            self.end_pass();
        }
        for token in ids.chunks(top_k) {
            let ids = token.iter().map(|&id| i16::try_from(id).unwrap_or(SKIPPED));
            self.pass[layer].extend(ids.chain(std::iter::repeat(SKIPPED)).take(self.top_k));
        }
        if layer + 1 == self.pass.len() {
            self.end_pass();
        }
    }

    fn end_pass(&mut self) {
        let tokens = self.pass.iter().map(Vec::len).fold(0, usize::max) / self.top_k;
        let mut rows = vec![SKIPPED; tokens * self.pass.len() * self.top_k];
        let layers = self.pass.len();
        for (layer, ids) in self.pass.iter_mut().enumerate() {
            // A layer with fewer tokens has the last ones: engines give a prompt's last layer only those that they sample.
            let places = rows.chunks_mut(self.top_k).skip(layer).step_by(layers).rev();
            places.zip(ids.rchunks(self.top_k)).for_each(|(place, routes)| place.copy_from_slice(routes));
            ids.clear();
        }
        match self.append(&rows) {
            Ok(()) => self.tokens += tokens,
            Err(cause) => {
                tracing::warn!("the trace {} ends after {} tokens: {cause}", self.path.display(), self.tokens);
                // What was written before stays readable.
                let _ = self.append(&[]);
                self.file = None;
            }
        }
    }

    fn append(&self, rows: &[i16]) -> io::Result<()> {
        // The child of a fork would write over its parent's rows.
        let Some(file) = self.file.as_ref().filter(|_| self.forks == forks()) else { return Ok(()) };
        let token_bytes = self.pass.len() * self.top_k * size_of::<i16>();
        let (before, bytes) = (self.tokens * token_bytes, self.tokens * token_bytes + size_of_val(rows));
        let shape = [bytes / token_bytes.max(1), self.pass.len(), self.top_k];
        let text = format!(r#"{HEADER_START}"ids":{{"dtype":"I16","shape":{shape:?},"data_offsets":[0,{bytes}]}}}}"#);
        let width = HEADER_BYTES - 8;
        file.set_len((HEADER_BYTES + bytes) as u64)?;
        file.write_all_at(bytemuck::cast_slice(rows), (HEADER_BYTES + before) as u64)?;
        file.write_all_at(&[&(width as u64).to_le_bytes(), format!("{text:width$}").as_bytes()].concat(), 0)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.end_pass();
    }
}
