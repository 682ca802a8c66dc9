//! From a model to its records in host memory.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ftgen_checkpoint::{Layer, MappedLayer};
use ftgen_core::Size;
use ftgen_formats::{LayerSpec, RecordLayout};

use crate::cpu::placement::Placement;
use crate::host_cache::PackedLayer;
use crate::store::Records;
use crate::{Error, Model, Options, Result, memory};

/// How far loading has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// `downloading`, then `loading`.
    pub stage: &'static str,
    /// Bytes of this stage so far.
    pub done: u64,
    /// Bytes of this stage in all.
    pub total: u64,
}

/// The experts of a layer that the options give this instance.
pub fn owned(spec: &LayerSpec, options: &Options) -> Result<Range<usize>> {
    let range = options.experts.clone().unwrap_or(0..spec.experts);
    if range.is_empty() || range.end > spec.experts {
        return Err(Error::Input(format!("experts {range:?} are not a part of the layer's 0..{}", spec.experts)));
    }
    Ok(range)
}

pub fn owned_bytes(spec: &LayerSpec, options: &Options) -> Result<u64> {
    Ok((owned(spec, options)?.len() * RecordLayout::new(spec).bytes) as u64)
}

/// Reads the chosen layers' owned experts, in parallel, or maps them if the model is a packed file.
pub fn records(model: &Model, options: &Options, progress: &(dyn Fn(Progress) + Sync)) -> Result<Vec<Arc<Records>>> {
    let (layers, checkpoint) = (model.chosen_layers(options)?, &model.checkpoint);
    let mut mappings = Vec::new();
    let mut total = 0;
    for layer in &layers {
        let (mapping, bytes) = (checkpoint.mapped(layer.number)?, owned_bytes(&layer.spec, options)?);
        total += if mapping.is_some() { 0 } else { bytes };
        mappings.push(mapping);
    }
    check_fit(total.saturating_sub(checkpoint.bytes_freed_by_packing()), memory::available())?;
    let direct = options.host_bytes.map(|_| checkpoint.for_direct_reads()).transpose()?.flatten().map(Arc::new);
    let numbers: Vec<_> = layers.iter().map(|layer| layer.number).collect();
    let (seating, done) = (Placement::from(options).resolve()?, AtomicU64::new(0));
    let load = |(Layer { number, spec }, mapping): (&Layer, Option<MappedLayer>)| {
        let owned = owned(spec, options)?;
        if let Some(layer) = mapping {
            let record_bytes = layer.len() / spec.experts;
            let bytes = owned.start * record_bytes..owned.end * record_bytes;
            let mut records = Records::mapping(spec, owned, MappedPart { layer, bytes });
            records.packed = direct.clone().map(|file| PackedLayer { file, number: *number });
            return Ok(records);
        }
        Records::build_on(&seating.nodes, spec, owned, |expert, record| {
            checkpoint.pack_expert(*number, expert, record)?;
            let bytes = record.len() as u64;
            progress(Progress { stage: "loading", done: done.fetch_add(bytes, Ordering::Relaxed) + bytes, total });
            Ok(())
        })
    };
    seating.load(|| {
        checkpoint.download(&numbers, &|done, total| progress(Progress { stage: "downloading", done, total }))?;
        let with_router = |(layer, mapping): (&Layer, _)| {
            let mut records = load((layer, mapping))?;
            records.router = options.guesses().then(|| checkpoint.router(layer.number)).flatten().map(Arc::new);
            Ok(Arc::new(records))
        };
        layers.into_iter().zip(mappings).map(with_router).collect()
    })
}

pub fn check_fit(needed: u64, available: Option<u64>) -> Result<()> {
    let Some(available) = available.filter(|&available| needed > available) else { return Ok(()) };
    Err(Error::Memory(format!(
        "the experts need {} of memory, and {} are available. {}; or load fewer layers or a smaller format",
        Size(needed),
        Size(available),
        advice_to_pack(needed)
    )))
}

pub fn advice_to_pack(bytes: u64) -> String {
    let size = Size(bytes);
    format!("`ftgen pack MODEL -o FILE` writes them to a file of {size}, from which they are read on demand")
}

struct MappedPart {
    layer: MappedLayer,
    bytes: Range<usize>,
}

impl Deref for MappedPart {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.layer[self.bytes.clone()]
    }
}
