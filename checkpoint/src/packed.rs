//! The packed file: every expert's record, ready to be mapped.
//!
//! ```text
//! | "FTGENPAK" | version: u32 | header bytes: u32 | SHA-256 of the header | header (JSON) | layer | layer | ... |
//! ```
//!
//! A layer is its experts' records in order, from the next multiple of 64 KiB. Sizes follow from the header's specs, so
//! any change to the record layout needs a new version.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use ftgen_core::os::pending::PendingFile;
use ftgen_formats::RecordLayout;
use memmap2::Mmap;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{error, require};
use crate::file::{Data, LocalFile};
use crate::model::{Weights, check_layers};
use crate::records::{MappedLayer, PackedFile};
use crate::{CheckpointError, Layer, Model, ModelOptions, Result};

pub(crate) const MAGIC: &[u8] = b"FTGENPAK";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = 48;
const MAX_HEADER_BYTES: usize = 16 << 20;
/// The largest page size in common use.
const LAYER_ALIGNMENT: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    architecture: String,
    synthetic: bool,
    layers: Vec<Layer>,
}

fn layer_ranges(header_bytes: usize, layers: &[Layer]) -> Vec<Range<usize>> {
    let mut end = PREAMBLE_BYTES + header_bytes;
    let place = |layer: &Layer| {
        let start = end.next_multiple_of(LAYER_ALIGNMENT);
        end = start + layer.spec.experts * RecordLayout::new(&layer.spec).bytes;
        start..end
    };
    layers.iter().map(place).collect()
}

pub(crate) fn open(path: &Path, options: &ModelOptions) -> Result<Model> {
    let file = LocalFile::open(path)?;
    let data: &dyn Data = &file;
    data.require_len(PREAMBLE_BYTES as u64)?;
    let preamble = data.read(0, PREAMBLE_BYTES)?;
    let [version, header_bytes] = [2, 3].map(|word| u32::from_le_bytes(preamble.as_chunks().0[word]));
    require!(
        version == VERSION,
        Unsupported,
        "packed file version {version}; this ftgen reads {VERSION}: pack it again"
    );
    let header_bytes = header_bytes as usize;
    require!(
        header_bytes <= MAX_HEADER_BYTES,
        Malformed,
        "a header of {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}"
    );
    data.require_len((PREAMBLE_BYTES + header_bytes) as u64)?;
    let text = data.read(PREAMBLE_BYTES as u64, header_bytes)?;
    require!(Sha256::digest(&text)[..] == preamble[16..], Malformed, "the header is damaged; pack the model again");
    let Header { architecture, synthetic, mut layers } =
        serde_json::from_slice(&text).map_err(|cause| error!(Malformed, "the header is invalid: {cause}"))?;
    for Layer { spec, .. } in &mut layers {
        spec.activation = options.choose_activation(Ok(spec.activation))?;
        spec.weight_on_input |= options.weight_on_input;
    }
    check_layers(&architecture, &layers)?;
    let ranges = layer_ranges(header_bytes, &layers);
    let end = ranges.last().map_or(0, |last| last.end as u64);
    data.require_len(end)?;
    require!(data.len() == end, Malformed, "the file has {} bytes, but its header describes {end}", data.len());
    // SAFETY: ftgen replaces a packed file by renaming, never in place. As with any mapped model, nothing else may
    // change it while it is in use.
    let mapping = Arc::new(unsafe { Mmap::map(&file.file) }.map_err(CheckpointError::io(path))?);
    let mapped = ranges.into_iter().map(|range| MappedLayer { memory: mapping.clone(), range }).collect();
    Model::new(&architecture, layers, Weights::Packed(PackedFile { file, synthetic, layers: mapped }))
}

impl Model {
    /// Writes the packed file in parallel, calling `advance(bytes)` for each expert, and returns its size. The file
    /// appears whole or not at all.
    pub fn write_packed(&self, path: &Path, advance: &(dyn Fn(u64) + Sync)) -> Result<u64> {
        let io = CheckpointError::io(path);
        // Through a link, so that the link's target is what gets replaced.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        require!(target.is_file() || !target.exists(), BadOptions, "{} is not a regular file", path.display());
        require!(!self.is_read_from(&target), BadOptions, "{} is a file of the model itself", path.display());
        let header = Header {
            architecture: self.architecture().into(),
            synthetic: self.is_synthetic(),
            layers: self.layers().into(),
        };
        let text = serde_json::to_vec(&header).expect("specs are plain data");
        let ranges = layer_ranges(text.len(), self.layers());

        let pending = PendingFile::beside(&target).map_err(&io)?;
        let file = &pending.file;
        for (layer, range) in self.layers().iter().zip(&ranges) {
            let bytes = range.len() / layer.spec.experts;
            let write = |record: &mut Vec<u8>, expert: usize| {
                self.pack_expert(layer.number, expert, record)?;
                file.write_all_at(record, (range.start + expert * bytes) as u64).map_err(&io)?;
                advance(bytes as u64);
                Ok::<_, CheckpointError>(())
            };
            (0..layer.spec.experts).into_par_iter().try_for_each_init(|| vec![0; bytes], write)?;
        }
        let lengths = [VERSION, text.len() as u32].map(u32::to_le_bytes);
        let front = [MAGIC, lengths.as_flattened(), &Sha256::digest(&text), &text].concat();
        file.write_all_at(&front, 0).and_then(|()| pending.finish(&target)).map_err(&io)?;
        Ok(ranges.last().map_or(0, |last| last.end as u64))
    }
}
