//! Divides a budget among the pools, and picks what they start with.

use super::{CachedLayer, Expert};
use crate::Options;

/// The share of the free memory that experts take by default; the engine needs the rest.
const DEFAULT_SHARE: f64 = 0.8;

/// The size of the whole GPU cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheSize {
    /// A number of experts.
    Slots(usize),
    /// A number of bytes.
    Bytes(usize),
}

impl CacheSize {
    /// What the options ask for, on a card with so much free memory.
    pub fn of(options: &Options, free_bytes: usize) -> Self {
        match (options.slots, options.cache_bytes, options.reserve_bytes) {
            (Some(slots), ..) => Self::Slots(slots),
            (_, Some(bytes), _) => Self::Bytes(bytes),
            (.., Some(reserve)) => Self::Bytes(free_bytes.saturating_sub(reserve)),
            _ => Self::Bytes((free_bytes as f64 * DEFAULT_SHARE) as usize),
        }
    }
}

/// Each pool's experts, one per slot, from the least wanted to the most: among equal scores, low slots are evicted
/// first. `uses` has a count per layer and owned expert; where counts agree, layers get equal shares of their experts.
/// Every layer gets `least` experts before any gets more.
pub fn divide(layers: &[CachedLayer], size: CacheSize, uses: &[Vec<u64>], least: usize) -> Vec<Vec<Expert>> {
    let (mut left, cost): (_, fn(&CachedLayer) -> usize) = match size {
        CacheSize::Slots(slots) => (slots, |_| 1),
        CacheSize::Bytes(bytes) => (bytes, |layer| layer.record_bytes),
    };
    let mut ranked = Vec::new();
    for (layer, uses) in uses.iter().enumerate() {
        let mut experts: Vec<_> = (0..uses.len()).collect();
        experts.sort_by_key(|&expert| std::cmp::Reverse(uses[expert]));
        // A miss costs time in proportion to the bytes that its slot would take, so uses alone give the order.
        ranked.extend(experts.into_iter().enumerate().map(|(place, expert)| {
            ((place.min(least), std::cmp::Reverse(uses[expert]), (place << 20) / uses.len()), (layer, expert))
        }));
    }
    ranked.sort_unstable();

    let mut pools = vec![Vec::new(); layers.iter().map(|layer| layer.pool + 1).max().unwrap_or(0)];
    for (_, (layer, expert)) in ranked {
        if let Some(rest) = left.checked_sub(cost(&layers[layer])) {
            left = rest;
            pools[layers[layer].pool].push((layer, expert));
        }
    }
    pools.iter_mut().for_each(|pool| pool.reverse());
    pools
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(size: CacheSize, uses: &[Vec<u64>]) -> Vec<usize> {
        let layer = |pool, record_bytes| CachedLayer { experts: 8, owned: 0..8, pool, record_bytes };
        divide(&[layer(0, 100), layer(1, 300), layer(0, 100)], size, uses, 1).iter().map(Vec::len).collect()
    }

    #[test]
    fn layers_share_a_budget_equally() {
        let unused = vec![vec![0; 8]; 3];
        assert_eq!(slots(CacheSize::Slots(12), &unused), [8, 4]);
        assert_eq!(slots(CacheSize::Bytes(1099), &unused), [4, 2]);
        assert_eq!(slots(CacheSize::Bytes(usize::MAX), &unused), [16, 8]);
        assert_eq!(slots(CacheSize::Slots(0), &unused), [0, 0]);
    }

    #[test]
    fn a_layer_that_spreads_its_routes_gets_more() {
        let narrow = vec![0, 0, 0, 80, 0, 0, 0, 0];
        assert_eq!(slots(CacheSize::Slots(9), &[narrow.clone(), vec![10; 8], narrow]), [2, 7]);
    }
}
