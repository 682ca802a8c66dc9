//! Records the routes of an instance's steps, as the file that `ftgen bench cache` replays.
//!
//! It is a safetensors file with `ids` `[tokens, layers, top_k]` and, once a router has guessed, `guess` of that shape.
//! Its header has a fixed size and is written again after each pass through the layers, so the file is whole without any
//! call at the end. The format allows no hole, so the room in which the ids grow is a third tensor.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ftgen_core::os::process::forks;
use ftgen_core::output::{Inputs, Output};

use crate::{Error, Layer, Result};

const HEADER_BYTES: usize = 512;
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
    /// Each layer's routes in the running pass, and its guesses.
    pass: Vec<Vec<i16>>,
    guesses: Vec<Vec<i16>>,
    /// Where the file's guesses begin, behind its header, if it has any.
    first_guess: Option<usize>,
    /// All that the file has, for when they must move.
    earlier_guesses: Vec<i16>,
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
        let (pass, guesses) = (vec![Vec::new(); layers.len()], vec![Vec::new(); layers.len()]);
        let mut recorder = Self {
            file,
            path: path.into(),
            forks: forks(),
            top_k,
            tokens: 0,
            pass,
            guesses,
            first_guess: None,
            earlier_guesses: Vec::new(),
        };
        recorder.append(&[], &[]).map_err(Error::io(path))?;
        output.finish().map(|()| recorder)
    }

    /// Notes a step of the layer at this index, and any guesses for the next layer. Both are (ids, how many a token has).
    /// A step with more routes than the model has is a warm-up, and is left out.
    pub fn add(&mut self, layer: usize, routes: (&[i32], usize), guesses: Option<(&[i32], usize)>) {
        if !(1..=self.top_k).contains(&routes.1) {
            return;
        }
        if self.pass[layer + 1..].iter().any(|later| !later.is_empty()) {
            self.end_pass();
        }
        let extend = |list: &mut Vec<i16>, (ids, each): (&[i32], usize)| {
            for token in ids.chunks(each) {
                let ids = token.iter().map(|&id| i16::try_from(id).unwrap_or(SKIPPED));
                list.extend(ids.chain(std::iter::repeat(SKIPPED)).take(self.top_k));
            }
        };
        extend(&mut self.pass[layer], routes);
        guesses.into_iter().for_each(|guesses| extend(&mut self.guesses[layer + 1], guesses));
        if layer + 1 == self.pass.len() {
            self.end_pass();
        }
    }

    fn end_pass(&mut self) {
        let tokens = self.pass.iter().map(Vec::len).fold(0, usize::max) / self.top_k;
        let by_token = |layers: &mut Vec<Vec<i16>>| {
            let (mut rows, count) = (vec![SKIPPED; tokens * layers.len() * self.top_k], layers.len());
            for (layer, ids) in layers.iter_mut().enumerate() {
                // A layer with fewer tokens has the last ones: engines give a prompt's last layer only those that they sample.
                let places = rows.chunks_mut(self.top_k).skip(layer).step_by(count).rev();
                places.zip(ids.rchunks(self.top_k)).for_each(|(place, routes)| place.copy_from_slice(routes));
                ids.clear();
            }
            rows
        };
        let (rows, guesses) = (by_token(&mut self.pass), by_token(&mut self.guesses));
        match self.append(&rows, &guesses) {
            Ok(()) => self.tokens += tokens,
            Err(cause) => {
                tracing::warn!("the trace {} ends after {} tokens: {cause}", self.path.display(), self.tokens);
                // What was written before stays readable.
                let _ = self.append(&[], &[]);
                self.file = None;
            }
        }
    }

    fn append(&mut self, rows: &[i16], guesses: &[i16]) -> io::Result<()> {
        // The child of a fork would write over its parent's rows.
        let Some(file) = self.file.as_ref().filter(|_| self.forks == forks()) else { return Ok(()) };
        let at = |offset: usize| (HEADER_BYTES + offset) as u64;
        let token_bytes = self.pass.len() * self.top_k * size_of::<i16>();
        let (before, bytes) = (self.tokens * token_bytes, self.tokens * token_bytes + size_of_val(rows));
        // The room doubles, so that a guess is moved only once or twice on average.
        if self.first_guess.map_or(guesses.iter().any(|&guess| guess != SKIPPED), |first| first < bytes) {
            self.earlier_guesses.resize(before / size_of::<i16>(), SKIPPED);
            file.write_all_at(bytemuck::cast_slice(&self.earlier_guesses), at(2 * bytes))?;
            self.first_guess = Some(2 * bytes);
        }
        let shape = [bytes / token_bytes.max(1), self.pass.len(), self.top_k];
        let tensor = |name: &str, shape: &[usize], start: usize, end: usize| {
            format!(r#""{name}":{{"dtype":"I16","shape":{shape:?},"data_offsets":[{start},{end}]}}"#)
        };
        let mut tensors = vec![tensor("ids", &shape, 0, bytes)];
        file.set_len(at(self.first_guess.unwrap_or(0) + bytes))?;
        file.write_all_at(bytemuck::cast_slice(rows), at(before))?;
        if let Some(first) = self.first_guess {
            file.write_all_at(bytemuck::cast_slice(guesses), at(first + before))?;
            self.earlier_guesses.extend(guesses);
            tensors.push(tensor("room", &[(first - bytes) / size_of::<i16>()], bytes, first));
            tensors.push(tensor("guess", &shape, first, first + bytes));
        }
        let (text, width) = (format!("{HEADER_START}{}}}", tensors.join(",")), HEADER_BYTES - 8);
        file.write_all_at(&[&(width as u64).to_le_bytes(), format!("{text:width$}").as_bytes()].concat(), 0)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.end_pass();
    }
}
