//! Which records RAM holds: those used most, counting recent steps most, as in the GPU's cache.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ftgen_core::Size;
use ftgen_core::abi::step::DECAY_STEPS;

use crate::memory::HostMemory;
use crate::store::Records;
use crate::{Error, Result};

pub struct Slots {
    pub memory: Arc<HostMemory>,
    slots: Vec<Slot>,
    layers: Vec<Layer>,
}

struct Slot {
    bytes: Range<usize>,
    /// A layer and one of its experts.
    holder: Option<(usize, usize)>,
    /// The running step needs it, or is reading into it.
    is_held: bool,
    /// It is being read into for a guess, and no step has routed to it yet.
    is_guess: bool,
}

struct Layer {
    /// The slots of its records' size, which such layers share.
    pool: Range<usize>,
    owned: Range<usize>,
    /// By expert.
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    slot: Option<usize>,
    score: f32,
    /// Its routes in the step that is being counted.
    routes: u32,
}

impl Slots {
    /// Each size of record has one slot, and a share of the rest of the budget like its share of the model.
    pub fn new(layers: &[Arc<Records>], budget: usize, nodes: &[usize]) -> Result<Self> {
        let mut counts = BTreeMap::new();
        layers.iter().for_each(|records| *counts.entry(records.layout.bytes).or_insert(0) += records.owned.len());
        let (least, all): (usize, usize) = (counts.keys().sum(), counts.iter().map(|(size, count)| size * count).sum());
        let Some(spare) = budget.checked_sub(least) else {
            let (budget, least) = (Size(budget as u64), Size(least as u64));
            return Err(Error::Memory(format!("{budget} of RAM for the experts is too little; they need {least}")));
        };
        let (mut slots, mut pools, mut end) = (Vec::new(), BTreeMap::new(), 0);
        for (&size, &count) in &counts {
            let share = (spare as u128 * (count - 1) as u128 / (all - least).max(1) as u128) as usize;
            let first = slots.len();
            for _ in 0..count.min(1 + share) {
                slots.push(Slot { bytes: end..end + size, holder: None, is_held: false, is_guess: false });
                end += size;
            }
            pools.insert(size, first..slots.len());
        }
        let layer = |records: &Arc<Records>| Layer {
            pool: pools[&records.layout.bytes].clone(),
            owned: records.owned.clone(),
            entries: vec![Entry::default(); records.spec.experts],
        };
        Ok(Self {
            memory: Arc::new(HostMemory::on_nodes(end, nodes)?),
            slots,
            layers: layers.iter().map(layer).collect(),
        })
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// Counts a step's routes, and lists its experts in rising order. The slots of the `hits` are then held.
    /// Returns how many others are on their way already.
    pub fn route(
        &mut self,
        layer: usize,
        ids: &[i32],
        tokens: usize,
        hits: &mut Vec<usize>,
        misses: &mut Vec<usize>,
    ) -> usize {
        let mut arriving = 0;
        let Layer { owned, entries, .. } = &mut self.layers[layer];
        for expert in ids.iter().map(|&id| id as usize).filter(|expert| owned.contains(expert)) {
            entries[expert].routes += 1;
        }
        for (expert, entry) in entries.iter_mut().enumerate() {
            // A whole prompt weighs as much as one token. It would otherwise lift each layer over all the later ones,
            // and push their experts out just before they are needed.
            let routes = std::mem::take(&mut entry.routes);
            entry.score += routes as f32 / tokens as f32 - entry.score / DECAY_STEPS as f32;
            match entry.slot {
                _ if routes == 0 => {}
                Some(slot) if std::mem::take(&mut self.slots[slot].is_guess) => arriving += 1,
                Some(slot) => {
                    self.slots[slot].is_held = true;
                    hits.push(expert);
                }
                None => misses.push(expert),
            }
        }
        arriving
    }

    /// Gives an expert the slot of the least used one, and holds it. `None` while all are held.
    pub fn take_for(&mut self, layer: usize, expert: usize) -> Option<Range<usize>> {
        let score = |&slot: &usize| self.slots[slot].holder.map_or(-1.0, |(l, e)| self.layers[l].entries[e].score);
        let free = self.layers[layer].pool.clone().filter(|&slot| !self.slots[slot].is_held);
        let (_, number) = free.map(|slot| (score(&slot), slot)).min_by(|a, b| a.0.total_cmp(&b.0))?;
        let slot = &mut self.slots[number];
        if let Some((layer, evicted)) = slot.holder.replace((layer, expert)) {
            self.layers[layer].entries[evicted].slot = None;
        }
        (slot.is_held, self.layers[layer].entries[expert].slot) = (true, Some(number));
        Some(slot.bytes.clone())
    }

    pub fn lacks(&self, layer: usize, expert: usize) -> bool {
        self.layers[layer].owned.contains(&expert) && self.layers[layer].entries[expert].slot.is_none()
    }

    /// The most slots that a layer's guesses may hold.
    pub fn room_for_guesses(&self, layer: usize) -> usize {
        self.layers[layer].pool.len() / 4
    }

    pub fn mark_as_guess(&mut self, layer: usize, expert: usize) {
        let slot = self.slot_of(layer, expert);
        self.slots[slot].is_guess = true;
    }

    /// Whether an expert that has arrived was read for a guess alone.
    pub fn take_guess_mark(&mut self, layer: usize, expert: usize) -> bool {
        let slot = self.slot_of(layer, expert);
        std::mem::take(&mut self.slots[slot].is_guess)
    }

    /// Empties the slots of the guesses, whose reads will never be answered.
    pub fn forget_guesses(&mut self) {
        for slot in 0..self.slots.len() {
            if let Some((layer, expert)) =
                self.slots[slot].holder.filter(|_| std::mem::take(&mut self.slots[slot].is_guess))
            {
                self.forget(layer, expert);
            }
        }
    }

    fn slot_of(&self, layer: usize, expert: usize) -> usize {
        self.layers[layer].entries[expert].slot.expect("a held slot stays its expert's")
    }

    /// Of an expert whose slot is held.
    pub fn record(&self, layer: usize, expert: usize) -> *const u8 {
        self.memory.start().wrapping_add(self.slots[self.slot_of(layer, expert)].bytes.start)
    }

    pub fn release(&mut self, layer: usize, expert: usize) {
        let slot = self.slot_of(layer, expert);
        self.slots[slot].is_held = false;
    }

    /// Empties a held slot whose read has failed.
    pub fn forget(&mut self, layer: usize, expert: usize) {
        let slot = self.slot_of(layer, expert);
        (self.slots[slot].holder, self.slots[slot].is_held) = (None, false);
        self.layers[layer].entries[expert].slot = None;
    }
}
