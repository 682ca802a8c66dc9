//! Experts on disk: a cache of records in RAM, whose misses are read from a packed file while the hits are computed.

mod readers;
mod ring;
mod slots;
mod worth;

use std::ptr::null;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ftgen_checkpoint::Model;
use ftgen_core::{Size, interrupt};
use serde::Serialize;

use self::readers::{Read, Readers};
use self::slots::Slots;
use self::worth::Worth;
use crate::memory::HostMemory;
use crate::store::Records;
use crate::{Error, Options, Result};

const MOST_EARLY_READS: usize = 8;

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
    /// Experts that were read.
    pub reads: u64,
    /// Those of them that were read before their step, for a guess.
    pub early_reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// The time in which some read was under way.
    pub reading_seconds: f64,
    /// Whether reads go through io_uring. Where that is denied, threads make them.
    pub io_uring: bool,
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
    /// How many of its others are being read.
    awaited: usize,
    /// Those that are in slots and not computed yet.
    arrived: Vec<usize>,
    /// By expert: the record of each of those.
    records: Vec<*const u8>,
    /// The layer that was last guessed for, and the guesses that RAM lacked.
    guesses: (usize, Vec<usize>),
    worth: Worth,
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
            awaited: 0,
            guesses: (0, Vec::new()),
            worth: Worth::default(),
            arrived: Vec::with_capacity(most),
            records: vec![null(); most],
        }))
    }

    pub fn bytes(&self) -> u64 {
        self.slots.memory.size() as u64
    }

    pub fn report(&self) -> DiskReport {
        let (reading_seconds, io_uring) = (self.readers.busy_time().as_secs_f64(), self.readers.has_ring());
        DiskReport { reading_seconds, io_uring, ..self.report }
    }

    pub fn memory(&self) -> Arc<HostMemory> {
        self.slots.memory.clone()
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
        self.worth.stepped(Instant::now());
        self.settle_guesses()?;
        for guess in self.guesses.1.drain(..).filter(|_| self.guesses.0 == layer) {
            self.worth.proved(ids.contains(&(guess as i32)));
        }
        self.missing.clear();
        self.awaited = self.slots.route(layer, ids, tokens, &mut self.arrived, &mut self.missing);
        self.missing.reverse();
        self.report.hits += self.arrived.len() as u64;
        let served = self.compute_all(layer, &mut compute);
        if served.is_err() {
            // The next step starts with no read under way and no slot held.
            while self.readers.under_way() > 0 && self.readers.check().is_ok() {
                let _ = self.receive();
            }
            self.release(layer);
        }
        served
    }

    /// Starts reading those of a layer's likely experts that RAM lacks, as far as that pays.
    pub fn expect(&mut self, layer: usize, guesses: impl Iterator<Item = usize>) {
        // The next step reports a disk that is stuck.
        let Ok(()) = self.settle_guesses() else { return };
        let room = self.slots.room_for_guesses(layer).min(MOST_EARLY_READS).saturating_sub(self.readers.under_way());
        self.guesses = (layer, guesses.filter(|&expert| self.slots.lacks(layer, expert)).take(room).collect());
        self.worth.guessed(Instant::now());
        let DiskReport { reads, reading_seconds, .. } = self.report();
        let mut guesses = self.guesses.1.clone();
        guesses.truncate(self.worth.reads(reading_seconds / reads as f64));
        for expert in guesses {
            if self.slots.lacks(layer, expert) && self.start_read(layer, expert) {
                self.slots.mark_as_guess(layer, expert);
                self.report.early_reads += 1;
            }
        }
    }

    /// Takes in the guesses that have arrived. No step is running.
    fn settle_guesses(&mut self) -> Result<()> {
        if self.readers.check()? {
            self.slots.forget_guesses();
        }
        while self.readers.has_answer() {
            self.receive()?;
        }
        Ok(())
    }

    fn compute_all(&mut self, layer: usize, compute: &mut impl FnMut(&[*const u8]) -> Result<()>) -> Result<()> {
        while !(self.missing.is_empty() && self.arrived.is_empty() && self.awaited == 0) {
            interrupt::check()?;
            self.start_reads(layer);
            if self.arrived.is_empty() {
                self.receive()?;
                while self.readers.has_answer() {
                    self.receive()?;
                }
                // The disk goes on while these are computed.
                self.start_reads(layer);
            }
            if self.arrived.is_empty() {
                continue;
            }
            self.arrived.iter().for_each(|&expert| self.records[expert] = self.slots.record(layer, expert));
            compute(&self.records)?;
            self.release(layer);
        }
        Ok(())
    }

    fn start_reads(&mut self, layer: usize) {
        while self.missing.last().copied().is_some_and(|expert| self.start_read(layer, expert)) {
            self.missing.pop();
            self.awaited += 1;
        }
    }

    /// Returns false while no reader or no slot is free.
    fn start_read(&mut self, layer: usize, expert: usize) -> bool {
        let Some(bytes) = self.readers.has_room().then(|| self.slots.take_for(layer, expert)).flatten() else {
            return false;
        };
        self.report.reads += 1;
        self.report.read_bytes += bytes.len() as u64;
        let (source, memory) = (self.sources[layer].clone(), self.memory());
        // SAFETY: the slot is held, so nothing else touches it until the read has been answered.
        unsafe { self.readers.read(Read { source, layer, expert, memory, bytes }) };
        true
    }

    /// Waits for a read. One that fails is an error only if the running step needs it.
    fn receive(&mut self) -> Result<()> {
        let ((layer, expert), outcome) = self.readers.answer(self.deadline)?;
        let is_awaited = !self.slots.take_guess_mark(layer, expert);
        self.awaited -= usize::from(is_awaited);
        match outcome {
            Ok(()) if is_awaited => self.arrived.push(expert),
            Ok(()) => self.slots.release(layer, expert),
            Err(_) => self.slots.forget(layer, expert),
        }
        if is_awaited { outcome.map_err(Error::from) } else { Ok(()) }
    }

    fn release(&mut self, layer: usize) {
        for expert in self.arrived.drain(..) {
            self.records[expert] = null();
            self.slots.release(layer, expert);
        }
    }
}
