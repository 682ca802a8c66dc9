//! Experts on disk: a cache of records in RAM, whose misses are read from a packed file while the hits are computed.

mod readers;
mod slots;

use std::ptr::null;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ftgen_checkpoint::Model;
use ftgen_core::{Size, interrupt};
use serde::Serialize;

use self::readers::{Read, Readers};
use self::slots::Slots;
use crate::store::Records;
use crate::{Error, Options, Result};

/// Where a layer's records can be read one by one.
#[derive(Clone)]
pub struct PackedLayer {
    /// From [`Model::for_direct_reads`].
    pub file: Arc<Model>,
    pub number: usize,
}

/// What the cache of experts in RAM has done. An expert counts once in a step, however many routes it has.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DiskReport {
    /// The experts that RAM has room for.
    pub slots: usize,
    /// Routed experts that were in RAM.
    pub hits: u64,
    /// Routed experts that were read.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// The time in which some read was under way.
    pub reading_seconds: f64,
}

/// The RAM for experts of this many bytes, or `None` if they all stay there.
pub fn budget(bytes: u64, options: &Options, available: Option<u64>) -> Option<usize> {
    // The engine's other weights and its KV cache need some too, and so do the other ranks.
    let ranks = options.rank.map_or(1, |(_, count)| count.max(1));
    let unasked = available.filter(|&available| bytes > available).map(|available| available as usize / 4 * 3 / ranks);
    options.host_bytes.or(unasked).filter(|&budget| (budget as u64) < bytes)
}

pub struct HostCache {
    slots: Slots,
    readers: Readers,
    sources: Vec<PackedLayer>,
    deadline: Duration,
    /// The running step's experts that are yet to be read, the last first.
    missing: Vec<usize>,
    /// Those that are in slots and not computed yet.
    arrived: Vec<usize>,
    /// By expert: the record of each of those.
    records: Vec<*const u8>,
    report: DiskReport,
}

// SAFETY: the pointers lead into the cache's own memory.
unsafe impl Send for HostCache {}
// SAFETY: only methods that take `&mut self` follow them.
unsafe impl Sync for HostCache {}

impl HostCache {
    /// `None` unless every layer has a packed file.
    pub fn new(layers: &[Arc<Records>], budget: usize, nodes: &[usize], deadline: Duration) -> Result<Option<Self>> {
        let sources = layers.iter().map(|records| records.packed.clone()).collect::<Option<Vec<_>>>();
        let Some(sources) = sources else { return Ok(None) };
        let slots = Slots::new(layers, budget, nodes)?;
        let most = layers.iter().map(|records| records.spec.experts).fold(0, usize::max);
        Ok(Some(Self {
            report: DiskReport { slots: slots.count(), ..DiskReport::default() },
            readers: Readers::start(),
            slots,
            sources,
            deadline,
            missing: Vec::with_capacity(most),
            arrived: Vec::with_capacity(most),
            records: vec![null(); most],
        }))
    }

    pub fn bytes(&self) -> u64 {
        self.slots.memory.size() as u64
    }

    pub fn report(&self) -> DiskReport {
        self.report
    }

    /// The line that tells a user of it. `all` is the experts' bytes.
    pub fn note(&self, all: u64) -> String {
        let (held, all) = (Size(self.bytes()), Size(all));
        format!("RAM holds {held} of the experts' {all}, and the others are read from disk when they are routed to")
    }

    /// Calls `compute` until it has had each routed expert once: first those in RAM, then the others as they arrive. It
    /// gets their records by expert, and null for every other.
    pub fn serve(
        &mut self,
        layer: usize,
        ids: &[i32],
        tokens: usize,
        mut compute: impl FnMut(&[*const u8]) -> Result<()>,
    ) -> Result<()> {
        self.readers.check()?;
        self.missing.clear();
        self.slots.route(layer, ids, tokens, &mut self.arrived, &mut self.missing);
        self.missing.reverse();
        self.report.hits += self.arrived.len() as u64;
        let (start, misses) = (Instant::now(), !self.missing.is_empty());
        let served = self.compute_all(layer, &mut compute);
        if served.is_err() {
            // The next step starts with no read under way and no slot held.
            while self.readers.under_way() > 0 && self.readers.check().is_ok() {
                let _ = self.receive(layer);
            }
            self.release(layer);
        } else if misses {
            self.report.reading_seconds += self.readers.last_arrival().saturating_duration_since(start).as_secs_f64();
        }
        served
    }

    fn compute_all(&mut self, layer: usize, compute: &mut impl FnMut(&[*const u8]) -> Result<()>) -> Result<()> {
        while !(self.missing.is_empty() && self.arrived.is_empty() && self.readers.under_way() == 0) {
            interrupt::check()?;
            self.start_reads(layer);
            if self.arrived.is_empty() {
                self.receive(layer)?;
                while self.readers.has_answer() {
                    self.receive(layer)?;
                }
                // The disk goes on while these are computed.
                self.start_reads(layer);
            }
            self.arrived.iter().for_each(|&expert| self.records[expert] = self.slots.record(layer, expert));
            compute(&self.records)?;
            self.release(layer);
        }
        Ok(())
    }

    fn start_reads(&mut self, layer: usize) {
        while let Some(&expert) = self.missing.last().filter(|_| self.readers.has_room()) {
            let Some(bytes) = self.slots.take_for(layer, expert) else { return };
            self.missing.pop();
            self.report.reads += 1;
            self.report.read_bytes += bytes.len() as u64;
            let (source, memory) = (self.sources[layer].clone(), self.slots.memory.clone());
            // SAFETY: the slot is held, so nothing else touches it until the read has been answered.
            unsafe { self.readers.read(Read { source, expert, memory, bytes }) };
        }
    }

    fn receive(&mut self, layer: usize) -> Result<()> {
        let (expert, outcome) = self.readers.answer(self.deadline)?;
        match outcome {
            Ok(()) => self.arrived.push(expert),
            Err(_) => self.slots.forget(layer, expert),
        }
        outcome.map_err(Error::from)
    }

    fn release(&mut self, layer: usize) {
        for expert in self.arrived.drain(..) {
            self.records[expert] = null();
            self.slots.release(layer, expert);
        }
    }
}
