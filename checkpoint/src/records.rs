//! Layers whose records are already packed: in a file, or in memory after a hand-over.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ftgen_formats::RecordLayout;

use crate::error::require;
use crate::file::{Data, LocalFile};
use crate::model::Weights;
use crate::router::PackedRouter;
use crate::{Layer, Model, Result, Router};

/// A layer's records, one after another from a page boundary, in read-only memory that instances share.
#[derive(Clone)]
pub struct MappedLayer {
    pub(crate) memory: Arc<dyn Deref<Target = [u8]> + Send + Sync>,
    pub(crate) range: Range<usize>,
}

impl std::fmt::Debug for MappedLayer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_tuple("MappedLayer").field(&self.range).finish()
    }
}

impl Deref for MappedLayer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }
}

pub(crate) struct PackedFile {
    pub file: LocalFile,
    pub synthetic: bool,
    pub layers: Vec<MappedLayer>,
    /// As in the header. Not every file has them.
    pub checksums: Option<Vec<String>>,
    /// By layer number, with their offsets.
    pub routers: BTreeMap<usize, (u64, PackedRouter)>,
}

impl PackedFile {
    pub fn layer(&self, index: usize, layout: &RecordLayout) -> Result<MappedLayer> {
        self.layers[index].chunks(layout.bytes).try_for_each(|record| check_record(layout, record))?;
        Ok(self.layers[index].clone())
    }

    pub fn router(&self, layer: &Layer) -> Result<Option<Router>> {
        let Some((offset, router)) = self.routers.get(&layer.number) else { return Ok(None) };
        router.unpack(&self.file.read(*offset, router.bytes(&layer.spec))?, &layer.spec).map(Some)
    }

    /// Reads past the mapping, whose pages would stay resident beside the copy.
    pub fn copy_record(&self, index: usize, layout: &RecordLayout, expert: usize, record: &mut [u8]) -> Result<()> {
        self.file.read_into(self.offset(index, layout, expert), record)?;
        self.check(index, layout, expert, record)
    }

    fn offset(&self, index: usize, layout: &RecordLayout, expert: usize) -> u64 {
        (self.layers[index].range.start + expert * layout.bytes) as u64
    }

    fn check(&self, index: usize, layout: &RecordLayout, expert: usize, record: &[u8]) -> Result<()> {
        let stored = |sums: &[String]| u32::from_str_radix(sums.get(index)?.get(8 * expert..8 * expert + 8)?, 16).ok();
        let is_intact = self.checksums.as_ref().is_none_or(|sums| stored(sums) == Some(crc32fast::hash(record)));
        require!(
            is_intact,
            Malformed,
            "the weights are damaged: they do not match their checksum; copy or pack the model again"
        );
        check_record(layout, record)
    }
}

/// For a caller that reads a packed file's records by itself.
impl Model {
    fn packed_layer(&self, number: usize) -> Option<(&PackedFile, usize)> {
        let Weights::Packed(packed) = &self.weights else { return None };
        Some((packed, self.index_of(number).ok()?))
    }

    /// The open file that has an expert's record, and its offset there.
    pub fn place_of(&self, number: usize, expert: usize) -> Option<(BorrowedFd<'_>, u64)> {
        let (packed, index) = self.packed_layer(number)?;
        Some((packed.file.descriptor()?, packed.offset(index, &self.layouts[index], expert)))
    }

    /// Whether [`Model::pack_expert`] would have accepted what was read from there. If not, it says why.
    pub fn is_intact(&self, number: usize, expert: usize, record: &[u8]) -> bool {
        self.packed_layer(number).is_some_and(|(packed, index)| {
            let is_unchanged = packed.file.with_file(|_| Ok(())).is_ok();
            is_unchanged && packed.check(index, &self.layouts[index], expert, record).is_ok()
        })
    }
}

fn check_record(layout: &RecordLayout, record: &[u8]) -> Result<()> {
    require!(layout.has_valid_orders(record), Malformed, "a column order is damaged; pack the model again");
    Ok(())
}
