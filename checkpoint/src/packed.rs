//! The packed file: every expert's record, ready to be mapped.
//!
//! ```text
//! | "FTGENPAK" | version: u32 | header bytes: u32 | SHA-256 of the header | header (JSON) | routers | layer | layer | ... |
//! ```
//!
//! A layer is its experts' records in order, from the next multiple of 64 KiB. Sizes follow from the header's specs, so
//! any change to the record layout needs a new version. The header has a CRC-32 of each record. Readers pass over members
//! that they do not know, so adding one needs no new version. A file with routers is of version 2, since they move the
//! layers; one without is of version 1.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use ftgen_core::output::Output;
use ftgen_core::workers;
use ftgen_formats::RecordLayout;
use memmap2::Mmap;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{error, require};
use crate::file::{Data, LocalFile};
use crate::model::{Weights, check_layers};
use crate::options::Parameters;
use crate::records::{MappedLayer, PackedFile};
use crate::router::PackedRouter;
use crate::{CheckpointError, Description, Layer, Model, ModelOptions, Result};

pub(crate) const MAGIC: &[u8] = b"FTGENPAK";
const VERSION: u32 = 2;
const PREAMBLE_BYTES: usize = 48;
const MAX_HEADER_BYTES: usize = 16 << 20;
/// The largest page size in common use.
const LAYER_ALIGNMENT: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    architecture: String,
    synthetic: bool,
    layers: Vec<Layer>,
    #[serde(default)]
    description: Description,
    /// For each layer, eight hexadecimal digits an expert: the header's size is known before they are.
    #[serde(default)]
    checksums: Option<Vec<String>>,
    /// In the order in which they follow it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    routers: Vec<PackedRouter>,
}

fn version_for(routers: &[PackedRouter]) -> u32 {
    if routers.is_empty() { 1 } else { VERSION }
}

impl Header {
    /// With what comes before it.
    fn to_bytes(&self) -> Vec<u8> {
        let text = serde_json::to_vec(self).expect("specs are plain data");
        let lengths = [version_for(&self.routers), text.len() as u32].map(u32::to_le_bytes);
        [MAGIC, lengths.as_flattened(), &Sha256::digest(&text), &text].concat()
    }

    fn set_checksums(&mut self, sums: &[Vec<u32>]) {
        self.checksums =
            Some(sums.iter().map(|layer| layer.iter().map(|sum| format!("{sum:08x}")).collect()).collect());
    }
}

/// `front_bytes` are those before the first layer's padding.
fn layer_ranges(front_bytes: usize, layers: &[Layer]) -> Vec<Range<usize>> {
    let mut end = front_bytes;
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
        (1..=VERSION).contains(&version),
        Unsupported,
        "packed file version {version}; this ftgen reads 1 to {VERSION}: pack it again"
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
    let Header { architecture, synthetic, mut layers, description, checksums, routers } =
        serde_json::from_slice(&text).map_err(|cause| error!(Malformed, "the header is invalid: {cause}"))?;
    for Layer { spec, .. } in &mut layers {
        let limit =
            spec.activation.limit().filter(|&limit| limit < f32::MAX).map(|limit| ("the packed file".into(), limit));
        spec.activation =
            options.choose_activation(Ok(spec.activation), &Parameters { limit, ..Parameters::default() })?;
        spec.weight_on_input |= options.weight_on_input;
    }
    check_layers(&architecture, &layers)?;
    let own_version = version_for(&routers);
    require!(version == own_version, Malformed, "it claims version {version}, and its header is of {own_version}");
    let (mut front_bytes, mut placed) = (PREAMBLE_BYTES + header_bytes, BTreeMap::new());
    for router in routers {
        let layer = layers.iter().find(|layer| layer.number == router.layer);
        let bytes = router.bytes(&layer.ok_or_else(|| error!(Malformed, "a router is of no layer"))?.spec);
        placed.insert(router.layer, (front_bytes as u64, router));
        front_bytes += bytes;
    }
    let ranges = layer_ranges(front_bytes, &layers);
    let end = ranges.last().map_or(0, |last| last.end as u64);
    data.require_len(end)?;
    require!(data.len() == end, Malformed, "the file has {} bytes, but its header describes {end}", data.len());
    // SAFETY: ftgen replaces a packed file by renaming, never in place. As with any mapped model, nothing else may
    // change it while it is in use.
    let mapping = Arc::new(file.with_file(|file| unsafe { Mmap::map(file) })?);
    let mapped = ranges.into_iter().map(|range| MappedLayer { memory: mapping.clone(), range }).collect();
    let weights = Weights::Packed(Box::new(PackedFile { file, synthetic, layers: mapped, checksums, routers: placed }));
    Ok(Model::new(&architecture, layers, weights)?.described(description))
}

impl Model {
    /// Writes the packed file in parallel, calling `advance(bytes)` for each expert, and returns its size. A file appears
    /// whole or not at all.
    pub fn write_packed(&self, path: &Path, advance: &(dyn Fn(u64) + Sync)) -> Result<u64> {
        let (output, io) = (Output::new(path, &self.own_files())?, CheckpointError::io(path));
        let routers = self.layers().iter().filter_map(|layer| Some(self.router(layer.number)?.pack(layer.number)));
        let (routers, router_bytes): (Vec<_>, Vec<_>) = routers.unzip();
        let router_bytes = router_bytes.concat();
        let mut header = Header {
            routers,
            architecture: self.architecture().into(),
            synthetic: self.is_synthetic(),
            layers: self.layers().into(),
            description: self.description().clone(),
            checksums: None,
        };
        header.set_checksums(&self.layers().iter().map(|layer| vec![0; layer.spec.experts]).collect::<Vec<_>>());
        let header_bytes = header.to_bytes().len() - PREAMBLE_BYTES;
        require!(
            header_bytes <= MAX_HEADER_BYTES,
            Unsupported,
            "a header of {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}"
        );
        let ranges = layer_ranges(PREAMBLE_BYTES + header_bytes + router_bytes.len(), self.layers());

        let write = |index: usize, expert: usize, record: &[u8]| {
            if let Some(file) = output.file() {
                file.write_all_at(record, (ranges[index].start + expert * record.len()) as u64).map_err(&io)?;
                advance(record.len() as u64);
            }
            Ok(crc32fast::hash(record))
        };
        let layer = |index| self.map_records(index, |expert, record| write(index, expert, record));
        header.set_checksums(&workers::run(|| (0..ranges.len()).map(layer).collect::<Result<Vec<_>>>())?);
        let front = [header.to_bytes(), router_bytes].concat();
        match output.file() {
            Some(file) => file.write_all_at(&front, 0).map_err(&io).and_then(|()| Ok(output.finish()?))?,
            None => output.write_with(|stream| self.stream(&front, &ranges, stream, advance))?,
        }
        Ok(ranges.last().map_or(0, |last| last.end as u64))
    }

    /// A pipe needs the header first, so the records are packed a second time.
    fn stream(
        &self,
        front: &[u8],
        ranges: &[Range<usize>],
        mut stream: &File,
        advance: &dyn Fn(u64),
    ) -> io::Result<()> {
        stream.write_all(front)?;
        let mut written = front.len();
        for (layer, range) in self.layers().iter().zip(ranges) {
            io::copy(&mut io::repeat(0).take((range.start - written) as u64), &mut stream)?;
            let mut record = vec![0; range.len() / layer.spec.experts];
            for expert in 0..layer.spec.experts {
                self.pack_expert(layer.number, expert, &mut record).map_err(io::Error::other)?;
                stream.write_all(&record)?;
                advance(record.len() as u64);
            }
            written = range.end;
        }
        Ok(())
    }

    /// A packed file again, whose [`Model::pack_expert`] then fills no page cache, and needs a page-aligned record.
    pub fn for_direct_reads(&self) -> Result<Option<Self>> {
        let Weights::Packed(packed) = &self.weights else { return Ok(None) };
        let (layers, checksums) = (packed.layers.clone(), packed.checksums.clone());
        let (file, routers) = (packed.file.direct()?, BTreeMap::new());
        let weights = Weights::Packed(Box::new(PackedFile { file, layers, checksums, routers, ..**packed }));
        Self::new(self.architecture(), self.layers().into(), weights).map(Some)
    }

    /// Reads a packed file's layer, and fails where it does not match its checksums. Returns whether it has any.
    pub fn check_checksums(&self, number: usize) -> Result<bool> {
        let file = match &self.weights {
            Weights::Packed(file) if file.checksums.is_some() => file,
            _ => return Ok(false),
        };
        let index = self.index_of(number)?;
        file.router(&self.layers()[index]).map_err(|error| error.within(format_args!("layer {number}")))?;
        workers::run(|| self.map_records(index, |_, _| Ok(()))).map(|_| true)
    }

    /// Packs each of a layer's experts, in parallel.
    fn map_records<T: Send>(&self, index: usize, visit: impl Fn(usize, &[u8]) -> Result<T> + Sync) -> Result<Vec<T>> {
        let Layer { number, spec } = &self.layers()[index];
        let bytes = RecordLayout::new(spec).bytes;
        let pack = |record: &mut Vec<u8>, expert| {
            self.pack_expert(*number, expert, record).and_then(|()| visit(expert, record))
        };
        (0..spec.experts).into_par_iter().map_init(|| vec![0; bytes], pack).collect()
    }
}
