//! The experts' weights in host memory.

use std::ops::{Deref, Range};
use std::sync::Arc;

use ftgen_checkpoint::Router;
use ftgen_core::{interrupt, workers};
use ftgen_formats::{LayerSpec, RecordLayout};
use rayon::prelude::*;

use crate::Result;
use crate::host_cache::PackedLayer;
use crate::memory::HostMemory;

/// One layer's records, one after another, for the experts that this instance owns.
pub struct Records {
    pub spec: LayerSpec,
    pub layout: RecordLayout,
    pub owned: Range<usize>,
    /// They are a read-only mapping of a packed file rather than the process's own memory.
    pub mapped: bool,
    /// That file, if a cache in RAM is to read them rather than the mapping.
    pub packed: Option<PackedLayer>,
    /// Where guesses are made with it.
    pub router: Option<Arc<Router>>,
    memory: Box<dyn Deref<Target = [u8]> + Send + Sync>,
}

impl Records {
    /// Calls `pack` for each owned expert's record, in parallel.
    pub fn build(
        spec: &LayerSpec,
        owned: Range<usize>,
        pack: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Self> {
        Self::build_on(&[], spec, owned, pack)
    }

    /// Like `build`, on the NUMA nodes of the threads that will read the records.
    pub fn build_on(
        nodes: &[usize],
        spec: &LayerSpec,
        owned: Range<usize>,
        pack: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let layout = RecordLayout::new(spec);
        let mut memory = HostMemory::on_nodes(owned.len() * layout.bytes, nodes)?;
        let records = memory.par_chunks_mut(layout.bytes).zip(owned.clone());
        workers::run(|| {
            records.try_for_each(|(record, expert)| interrupt::check().and_then(|()| pack(expert, record)))
        })?;
        Ok(Self {
            spec: spec.clone(),
            layout,
            owned,
            mapped: false,
            packed: None,
            router: None,
            memory: Box::new(memory),
        })
    }

    /// Uses a mapping of the owned experts' records as it is.
    pub fn mapping(
        spec: &LayerSpec,
        owned: Range<usize>,
        map: impl Deref<Target = [u8]> + Send + Sync + 'static,
    ) -> Self {
        let layout = RecordLayout::new(spec);
        assert_eq!(map.len(), owned.len() * layout.bytes, "a mapping of other records");
        Self { spec: spec.clone(), layout, owned, mapped: true, packed: None, router: None, memory: Box::new(map) }
    }

    /// The layer's first `count` experts, each random.
    pub fn random(spec: &LayerSpec, seed: u64, count: usize) -> Result<Self> {
        let layout = RecordLayout::new(spec);
        Self::build(spec, 0..count, |expert, record| {
            layout.synthesize(seed << 16 | expert as u64, record);
            Ok(())
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    /// The record of an owned expert.
    pub fn record(&self, expert: usize) -> &[u8] {
        &self.bytes()[(expert - self.owned.start) * self.layout.bytes..][..self.layout.bytes]
    }
}
