//! The slot cache of a host's layers: how large it is, and what it starts with.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::gpu::cache::sizing::{self, CacheSize};
use crate::gpu::cache::{CachedLayer, Expert, SlotCache, usage};
use crate::gpu::driver::{Device, DevicePtr, Stream, Transfer};
use crate::gpu::host::Host;
use crate::gpu::step::StepKernels;
use crate::store::Records;
use crate::{Backend, Options, Pools, Result};

pub struct Slots {
    pub cache: SlotCache,
    device: Device,
    host: Arc<Host>,
    needs_slots: bool,
    /// Why the cache has another size than was asked.
    pub note: Option<String>,
}

impl Slots {
    /// Without any slot yet, for steps of up to so many routes.
    pub fn new(kernels: &StepKernels, host: &Arc<Host>, routes: usize, options: &Options) -> Result<Self> {
        let mut cache = SlotCache::new(kernels, options.policy, cached_layers(&host.layers, options.pools), routes)?;
        if let Some(path) = &options.usage {
            let uses = usage::read(path, host.all_layers().iter().map(|layer| layer.owned.len()))?;
            for (layer, &index) in host.indices.iter().enumerate() {
                cache.remember(layer, &uses[index], host.layers[layer].spec.top_k)?;
            }
        }
        let needs_slots = options.backend != Backend::Hybrid;
        Ok(Self { cache, device: kernels.device.clone(), host: host.clone(), needs_slots, note: None })
    }

    pub fn resize(&mut self, size: CacheSize) -> Result<()> {
        let top_k = self.host.layers.iter().map(|layer| layer.spec.top_k).fold(1, usize::max);
        let pools = sizing::divide(&self.cache.layers, size, &self.uses()?, top_k);
        let stream = self.device.stream()?;
        // Every pool lets go first, since one may grow at another's cost.
        (0..pools.len()).try_for_each(|pool| self.cache.assign(pool, 0, &[]))?;
        self.note = None;
        for (number, residents) in pools.iter().enumerate() {
            let needs_slot = residents.is_empty() && self.needs_slots;
            if needs_slot {
                self.note = Some("the cache is larger than was asked: offload needs a slot in each pool".into());
            }
            self.cache.assign(number, residents.len().max(needs_slot.into()), residents)?;
            if let Err(error) = self.fill(number, residents, &stream) {
                self.cache.assign(number, 0, &[])?;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Copies each of the residents to the slot of its number.
    fn fill(&self, pool: usize, residents: &[Expert], stream: &Stream) -> Result<()> {
        let (pool, mut slots) = (&self.cache.pools[pool], vec![BTreeMap::new(); self.host.layers.len()]);
        residents.iter().enumerate().for_each(|(slot, &(layer, expert))| _ = slots[layer].insert(expert, slot));
        for (layer, slots) in slots.iter().enumerate().filter(|(_, slots)| !slots.is_empty()) {
            // A cache in RAM need not keep them, so they count for next to nothing there.
            self.host.read(layer, &Vec::from_iter(slots.keys().copied()), usize::MAX, |records| {
                let copied = records.iter().try_for_each(|(expert, record)| {
                    let transfer =
                        Transfer::ToDevice { to: pool.records.at(slots[expert] * record.len()), from: record.as_ptr() };
                    // SAFETY: a slot holds a record, and both outlive the wait.
                    unsafe { stream.copy(transfer, record.len()) }
                });
                Ok(stream.synchronize().and(copied)?)
            })?;
        }
        Ok(())
    }

    pub fn uses(&self) -> Result<Vec<Vec<u64>>> {
        let uses = |layer| Ok(self.cache.entries(layer)?.iter().map(|entry| entry.uses).collect());
        (0..self.host.layers.len()).map(uses).collect()
    }

    /// For each of a layer's owned experts, its record's address on the card, or 0. No step may be running.
    pub fn resident(&self, layer: usize) -> Result<Vec<DevicePtr>> {
        let pool = self.cache.pool_of(layer);
        if pool.slots == 0 {
            return Ok(vec![0; self.host.layers[layer].owned.len()]);
        }
        let address = |slot: i32| usize::try_from(slot).map_or(0, |slot| pool.records.at(slot * pool.record_bytes));
        Ok(self.cache.entries(layer)?.iter().map(|entry| address(entry.slot)).collect())
    }
}

fn cached_layers(records: &[Arc<Records>], pools: Pools) -> Vec<CachedLayer> {
    let mut layers: Vec<CachedLayer> = Vec::new();
    for layer in records {
        let twin = records[..layers.len()].iter().position(|other| other.layout == layer.layout);
        let new = layers.iter().map(|layer| layer.pool + 1).max().unwrap_or(0);
        let pool = twin.filter(|_| pools == Pools::PerLayout).map_or(new, |twin| layers[twin].pool);
        let (experts, owned, record_bytes) = (layer.spec.experts, layer.owned.clone(), layer.layout.bytes);
        layers.push(CachedLayer { experts, owned, pool, record_bytes });
    }
    layers
}
