//! The cache's policy in plain Rust. `ftgen bench cache` replays traces through it, and ensure is tested against it.

use std::cmp::Reverse;

use ftgen_core::abi::step::{DECAY_STEPS, EXPERT_BITS, MOST_USES, Stats, USE_SCORE};

use crate::Policy;
use crate::cache::Fetch;

/// One pool of slots, shared by layers that have the same number of experts.
pub struct CacheModel {
    policy: Policy,
    experts: usize,
    clock: u32,
    /// Per layer and expert.
    scores: Vec<u32>,
    /// Per layer and expert.
    pub slot_of: Vec<Option<usize>>,
    /// Per slot: `layer * experts + expert`.
    pub holders: Vec<Option<usize>>,
    /// Per layer.
    pub stats: Vec<Stats>,
}

impl CacheModel {
    pub fn new(policy: Policy, layers: usize, experts: usize, slots: usize) -> Self {
        let entries = layers * experts;
        Self {
            policy,
            experts,
            clock: 0,
            scores: vec![0; entries],
            slot_of: vec![None; entries],
            holders: vec![None; slots.min(entries)],
            stats: vec![Stats::default(); layers],
        }
    }

    /// Runs a step, and returns each route's slot: none if it is skipped or left to the CPU.
    pub fn step(&mut self, layer: usize, ids: &[i32], fetch: Fetch) -> Vec<Option<usize>> {
        self.step_after(&[], layer, ids, fetch)
    }

    /// The first `count` distinct experts among these guesses that a layer's slots lack.
    #[doc(hidden)]
    pub fn uncached(&self, layer: usize, guesses: impl Iterator<Item = i32>, count: usize) -> Vec<usize> {
        let mut chosen = Vec::new();
        for expert in guesses.filter_map(|id| usize::try_from(id).ok()) {
            let is_cached = expert < self.experts && self.slot_of[layer * self.experts + expert].is_some();
            if chosen.len() < count && !is_cached && !chosen.contains(&expert) {
                chosen.push(expert);
            }
        }
        chosen
    }

    /// A step whose `early` experts have been fetched into spare slots. Those that it routes to enter the cache.
    #[doc(hidden)]
    pub fn step_after(&mut self, early: &[usize], layer: usize, ids: &[i32], fetch: Fetch) -> Vec<Option<usize>> {
        let entry_of = |&id: &i32| (0..self.experts as i32).contains(&id).then(|| layer * self.experts + id as usize);
        let routes: Vec<_> = ids.iter().map(entry_of).collect();
        let first = layer * self.experts;
        let mut uses = vec![0; self.experts];
        for entry in routes.iter().flatten() {
            uses[entry - first] = MOST_USES.min(uses[entry - first] + 1);
        }

        self.clock = self.clock.wrapping_add(1);
        for (score, &uses) in self.scores[first..].iter_mut().zip(&uses) {
            if self.policy != Policy::Lru {
                *score = *score - *score / DECAY_STEPS + uses * USE_SCORE;
            } else if uses > 0 {
                *score = self.clock;
            }
        }

        let active = (first..first + self.experts).filter(|entry| uses[entry - first] > 0);
        let (hits, mut misses): (Vec<_>, Vec<_>) = active.partition(|&entry| self.slot_of[entry].is_some());
        misses.sort_by_key(|&entry| match self.policy {
            Policy::Lru => Reverse(uses[entry - first]),
            _ => Reverse(self.scores[entry] >> EXPERT_BITS),
        });
        misses.sort_by_key(|entry| !early.contains(&(entry - first)));
        let arrived = misses.partition_point(|entry| early.contains(&(entry - first)));
        let victims = self.victims(&hits, arrived + fetch.count(misses.len() - arrived));
        for (&entry, &slot) in misses.iter().zip(&victims) {
            if let Some(evicted) = self.holders[slot].replace(entry) {
                self.slot_of[evicted] = None;
            }
            self.slot_of[entry] = Some(slot);
        }

        let stats = &mut self.stats[layer];
        stats.active += (hits.len() + misses.len()) as u64;
        stats.missing += misses.len() as u64;
        stats.fetched += victims.len() as u64;
        stats.calls += 1;
        routes.into_iter().map(|entry| self.slot_of[entry?]).collect()
    }

    /// Up to `count` slots of lowest score, in order, apart from those of the running step.
    fn victims(&self, hits: &[usize], count: usize) -> Vec<usize> {
        if count == 0 {
            return Vec::new();
        }
        let origin = if self.policy == Policy::Lru { self.clock.wrapping_add(1) } else { 0 };
        let key = |(slot, holder): (usize, &Option<usize>)| match *holder {
            Some(entry) if hits.binary_search(&entry).is_ok() => None,
            holder => Some((holder.map_or(0, |entry| self.scores[entry]).wrapping_sub(origin), slot)),
        };
        let mut keys: Vec<_> = self.holders.iter().enumerate().filter_map(key).collect();
        if count < keys.len() {
            keys.select_nth_unstable(count);
            keys.truncate(count);
        }
        keys.sort_unstable();
        keys.into_iter().map(|(_, slot)| slot).collect()
    }
}
