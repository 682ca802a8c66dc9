//! The GPU's cache of experts: pools of slots, and the maps that ensure keeps on the device.

pub mod sizing;
pub mod usage;

use std::ops::Range;

use super::driver::{Buffer, DevicePtr, Stream};
use super::step::StepKernels;
use super::step::abi::{self, EnsureArguments, Entry, FetchArguments, PoolState, PublishArguments, Slot, Stats};
use crate::{DeviceArray, DeviceStep, Dtype, Error, Policy, Result};

/// How many of a step's missing experts are fetched. Those with the best scores go first.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fetch {
    /// All of them, up to this many.
    AtMost(usize),
    /// This share of them, from 0 to 1, rounded to the nearest count.
    Fraction(f32),
}

impl Fetch {
    /// As many as fit.
    pub const ALL: Self = Self::AtMost(usize::MAX);

    /// The cap, and the fraction in fixed point.
    fn terms(self) -> (u32, u32) {
        match self {
            Self::AtMost(cap) => (cap.min(abi::MOST_FETCHES as usize) as u32, abi::WHOLE),
            Self::Fraction(share) => (abi::MOST_FETCHES, (share.clamp(0.0, 1.0) * abi::WHOLE as f32).round() as u32),
        }
    }

    #[doc(hidden)]
    pub fn count(self, misses: usize) -> usize {
        let (cap, fraction) = self.terms();
        cap.min((misses as u32 * fraction + abi::WHOLE / 2) / abi::WHOLE) as usize
    }
}

#[derive(Clone, Debug)]
pub struct CachedLayer {
    pub experts: usize,
    pub owned: Range<usize>,
    /// Pools are numbered from 0, and a pool's layers have records of one size.
    pub pool: usize,
    pub record_bytes: usize,
}

/// What one launch of ensure does.
#[derive(Clone, Copy, Debug)]
pub struct Ensure {
    pub fetch: Fetch,
    /// The most that there is room for on the way.
    pub room: usize,
    /// An [`abi::Balance`] that picks the count, within the cap; or 0.
    pub balance: DevicePtr,
    pub clamp: bool,
    pub weights: bool,
    pub stats: bool,
    /// Takes the routes that the previous launch left over.
    pub later_wave: bool,
    pub publish: PublishArguments,
}

impl Ensure {
    pub fn new(fetch: Fetch) -> Self {
        let publish = PublishArguments::default();
        Self {
            fetch,
            room: usize::MAX,
            balance: 0,
            clamp: false,
            weights: false,
            stats: true,
            later_wave: false,
            publish,
        }
    }
}

/// The device's address of the pinned memory that fetch reads.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// All of a layer's owned records.
    Records(DevicePtr),
    /// Those that ensure listed, in its order.
    Staged(DevicePtr),
}

/// An expert, as (layer, index among the layer's owned experts).
pub type Expert = (usize, usize);

pub struct SlotPool {
    pub slots: usize,
    /// Its layers' experts: it never needs more slots.
    pub capacity: usize,
    pub record_bytes: usize,
    pub records: Buffer,
    /// The slots that were filled when it was last assigned.
    residents: usize,
    generation: u32,
    /// This and `table` never move, so that a graph from before a resize finds out.
    pub state: Buffer,
    pub table: Buffer,
}

impl SlotPool {
    /// Nothing can miss.
    pub fn holds_all(&self) -> bool {
        self.residents == self.capacity
    }
}

pub struct SlotCache {
    kernels: StepKernels,
    policy: Policy,
    pub layers: Vec<CachedLayer>,
    pub pools: Vec<SlotPool>,
    /// Each layer's first entry, then the number of entries.
    first_entries: Vec<usize>,
    pub entries: Buffer,
    /// The total, then each layer's.
    pub stats: Buffer,
    pub most_routes: usize,
    pub route_slots: Buffer,
    pub gpu_weights: Buffer,
    pub cpu_ids: Buffer,
    /// For combine: where each route's row is, over all waves.
    pub sources: Buffer,
    pub fetches: Buffer,
}

impl SlotCache {
    /// A cache whose pools have no slots yet.
    pub fn new(kernels: &StepKernels, policy: Policy, layers: Vec<CachedLayer>, most_routes: usize) -> Result<Self> {
        let device = &kernels.device;
        if let Some(layer) = layers.iter().find(|layer| layer.owned.len() > kernels.plan.most_experts) {
            let (experts, most) = (layer.owned.len(), kernels.plan.most_experts);
            return Err(Error::Bundle(format!("the cache kernels were built for {most} experts, not {experts}")));
        }
        let mut first_entries = vec![0];
        for layer in &layers {
            first_entries.push(first_entries[first_entries.len() - 1] + layer.owned.len());
        }
        let pool = |number| {
            let members = || layers.iter().filter(move |layer| layer.pool == number);
            let capacity = members().map(|layer| layer.owned.len()).sum();
            Ok(SlotPool {
                slots: 0,
                capacity,
                record_bytes: members().next().map_or(0, |layer| layer.record_bytes),
                records: device.allocate(0)?,
                residents: 0,
                generation: 0,
                state: device.zeroed(size_of::<PoolState>())?,
                table: device.zeroed(capacity * size_of::<Slot>())?,
            })
        };
        let pools = layers.iter().map(|layer| layer.pool + 1).max().unwrap_or(0);
        Ok(Self {
            kernels: kernels.clone(),
            policy,
            pools: (0..pools).map(pool).collect::<Result<_>>()?,
            entries: device.upload(&vec![Entry { slot: -1, ..Entry::default() }; first_entries[layers.len()]])?,
            first_entries,
            stats: device.zeroed((1 + layers.len()) * size_of::<Stats>())?,
            layers,
            most_routes,
            route_slots: device.zeroed(4 * most_routes)?,
            gpu_weights: device.zeroed(4 * most_routes)?,
            cpu_ids: device.zeroed(4 * most_routes)?,
            sources: device.zeroed(4 * most_routes)?,
            fetches: device.zeroed(8 * (1 + abi::MOST_FETCHES as usize))?,
        })
    }

    pub fn pool_of(&self, layer: usize) -> &SlotPool {
        &self.pools[self.layers[layer].pool]
    }

    /// Gives a pool new slots, and books the first of them to `residents`, whose records the caller then copies in.
    /// Scores are kept. After a failure the pool has no slots. No step may be running.
    pub fn assign(&mut self, number: usize, slots: usize, residents: &[Expert]) -> Result<()> {
        let device = self.kernels.device.clone();
        // The old slots go first: the card may not hold both.
        self.pools[number].records = device.allocate(0)?;
        let slots = slots.min(self.pools[number].capacity);
        let allocated = device.allocate(slots * self.pools[number].record_bytes);
        let slots = if allocated.is_ok() { slots } else { 0 };

        let mut entries = self.entries.read::<Entry>()?;
        for layer in (0..self.layers.len()).filter(|&layer| self.layers[layer].pool == number) {
            entries[self.entry_range(layer)].iter_mut().for_each(|entry| entry.slot = -1);
        }
        let mut table = vec![Slot { holder: abi::NOBODY, score: 0 }; slots];
        for (slot, &(layer, expert)) in residents.iter().enumerate().take(slots) {
            let holder = self.first_entries[layer] + expert;
            entries[holder].slot = slot as i32;
            table[slot] = Slot { holder: holder as u32, score: entries[holder].score };
        }
        self.entries.write(0, &entries)?;
        let pool = &mut self.pools[number];
        (pool.slots, pool.residents, pool.generation) = (slots, residents.len().min(slots), pool.generation + 1);
        pool.table.write(0, &table)?;
        pool.state.write(0, &[slots as u32, pool.generation])?;
        pool.records = allocated.map_err(|error| Error::Memory(format!("the GPU cache does not fit: {error}")))?;
        Ok(())
    }

    fn entry_range(&self, layer: usize) -> Range<usize> {
        self.first_entries[layer]..self.first_entries[layer + 1]
    }

    /// The address of a layer's entries, and the index of the first among all layers'.
    pub fn entries_of(&self, layer: usize) -> (DevicePtr, u32) {
        (self.entries.at(self.first_entries[layer] * size_of::<Entry>()), self.first_entries[layer] as u32)
    }

    /// A copy of a layer's entries.
    pub fn entries(&self, layer: usize) -> Result<Vec<Entry>> {
        let mut entries = vec![Entry::default(); self.layers[layer].owned.len()];
        self.entries.read_into(self.first_entries[layer] * size_of::<Entry>(), &mut entries)?;
        Ok(entries)
    }

    /// Starts a layer from a history of its experts' uses, with the scores that those would have led to.
    pub fn remember(&mut self, layer: usize, uses: &[u64], top_k: usize) -> Result<()> {
        let total = uses.iter().map(|&uses| uses as f64).sum::<f64>().max(1.0);
        let steady = if self.policy == Policy::Lru { 0 } else { abi::USE_SCORE * abi::DECAY_STEPS * top_k as u32 };
        let entry = |&uses| Entry { slot: -1, score: (uses as f64 / total * f64::from(steady)) as u32, uses };
        let entries: Vec<_> = uses.iter().map(entry).collect();
        Ok(self.entries.write(self.first_entries[layer] * size_of::<Entry>(), &entries)?)
    }

    /// The expert in each slot of a pool.
    pub fn holders(&self, pool: usize) -> Result<Vec<Option<Expert>>> {
        let expert = |slot: &Slot| {
            let layer = self.first_entries.partition_point(|&first| first <= slot.holder as usize) - 1;
            (slot.holder != abi::NOBODY).then(|| (layer, slot.holder as usize - self.first_entries[layer]))
        };
        Ok(self.pools[pool].table.read::<Slot>()?[..self.pools[pool].slots].iter().map(expert).collect())
    }

    /// Fills `route_slots`, `cpu_ids` and `fetches`, and on request `gpu_weights`.
    ///
    /// # Safety
    ///
    /// The step has at most `most_routes` routes. Its arrays, and the addresses in `how`, outlive the work.
    pub unsafe fn ensure(&self, stream: &Stream, layer: usize, step: &DeviceStep, how: &Ensure) -> Result<()> {
        // SAFETY: the caller's promise; the other addresses are this cache's own.
        unsafe { self.kernels.ensure(stream, &self.ensure_arguments(layer, step, how), self.pool_of(layer).slots) }
    }

    pub fn ensure_arguments(&self, layer: usize, step: &DeviceStep, how: &Ensure) -> EnsureArguments {
        let (entries, first_entry) = self.entries_of(layer);
        let (shape, pool) = (&self.layers[layer], self.pool_of(layer));
        let left_over = DeviceArray { address: self.cpu_ids.ptr(), dtype: Dtype::I32 };
        let ids = if how.later_wave { left_over } else { step.ids };
        let (cap, fraction) = how.fetch.terms();
        EnsureArguments {
            pool: pool.state.ptr(),
            slots: pool.table.ptr(),
            entries,
            ids: ids.address,
            weights: step.weights.address,
            route_slots: self.route_slots.ptr(),
            gpu_weights: if how.weights { self.gpu_weights.ptr() } else { 0 },
            cpu_ids: self.cpu_ids.ptr(),
            sources: self.sources.ptr(),
            fetches: self.fetches.ptr(),
            total_stats: if how.stats { self.stats.ptr() } else { 0 },
            layer_stats: self.stats.at((1 + layer) * size_of::<Stats>()),
            balance: how.balance,
            fault: self.kernels.fault_word(),
            publish: how.publish,
            ids_dtype: ids.dtype as u32,
            weights_dtype: step.weights.dtype as u32,
            routes: (step.tokens * step.top_k) as u32,
            experts: shape.experts as u32,
            first_owned: shape.owned.start as u32,
            owned: shape.owned.len() as u32,
            first_entry,
            generation: pool.generation,
            cap: how.room.min(cap as usize) as u32,
            fraction,
            lru: u32::from(self.policy == Policy::Lru),
            clamp: how.clamp.into(),
            later_wave: how.later_wave.into(),
        }
    }

    /// Copies what the last ensure listed.
    ///
    /// # Safety
    ///
    /// `from` holds that layer's records. It and `balance` outlive the work.
    pub unsafe fn fetch(&self, stream: &Stream, layer: usize, from: Source, balance: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promise; ensure lists only owned experts and this pool's slots.
        unsafe { self.kernels.fetch(stream, &self.fetch_arguments(layer, from, balance)) }
    }

    pub fn fetch_arguments(&self, layer: usize, from: Source, balance: DevicePtr) -> FetchArguments {
        let pool = self.pool_of(layer);
        let (cache, record_words) = (pool.records.ptr(), (pool.record_bytes / 16) as u32);
        let (Source::Records(host) | Source::Staged(host)) = from;
        let staged = matches!(from, Source::Staged(_)).into();
        FetchArguments { fetches: self.fetches.ptr(), host, cache, balance, record_words, staged }
    }
}
