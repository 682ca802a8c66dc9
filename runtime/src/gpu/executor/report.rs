//! What a GPU executor is doing, and what it had to fall back on.

use serde::Serialize;

use super::{GpuExecutor, Prompts, Resident, Weights};
use crate::gpu::ahead::LookAheadReport;
use crate::gpu::step::abi::Stats;
use crate::{Result, Wait};

/// The GPU's part of a report. Counts cover the steps that the GPU has finished.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuReport {
    /// The card's name.
    pub device: String,
    /// The experts that each pool holds; on the `gpu` backend, each layer.
    pub slots: Vec<usize>,
    /// Device memory that holds experts.
    pub cache_bytes: usize,
    /// Device memory in which long prompts run.
    pub workspace_bytes: usize,
    /// The largest batch that takes the decode kernels.
    pub max_decode_tokens: usize,
    /// Host memory that is pinned for the GPU to read.
    pub pinned_bytes: usize,
    /// The share of the routed experts that were resident.
    pub hit_rate: Option<f64>,
    /// The split: the share of the misses that were fetched. The CPU computed the others.
    pub fetch_share: Option<f64>,
    /// The cache's counters.
    pub total: Stats,
    /// The same for each layer.
    pub layers: Vec<Stats>,
    /// What looking ahead has achieved, unless it is off.
    pub look_ahead: Option<LookAheadReport>,
    /// How the GPU waits for the CPU, if it does.
    pub wait: Option<Wait>,
    /// Whether steps may be captured in a graph.
    pub capturable: bool,
    /// A [`crate::Report`] lists these among its own.
    #[doc(hidden)]
    #[serde(skip)]
    pub fallbacks: Vec<String>,
}

impl GpuExecutor {
    pub fn report(&self) -> Result<GpuReport> {
        let (mut fallbacks, mut look_ahead) = (self.proved.fallbacks.clone(), None);
        fallbacks.extend(self.prompts.iter().flat_map(Prompts::fallbacks));
        let (slots, cache_bytes, pinned_bytes, stats) = match &self.weights {
            Weights::Resident(layers) => {
                let slots = self.host.layers.iter().map(|records| records.owned.len()).collect();
                let (copied, in_place): (Vec<_>, Vec<_>) = layers.iter().map(Resident::bytes).unzip();
                (slots, copied.iter().sum(), in_place.iter().sum(), vec![Stats::default()])
            }
            Weights::Cached(cached) => {
                let (cache, policy) = (&cached.slots.cache, &cached.policy);
                fallbacks.extend(policy.note.iter().chain(&cached.slots.note).cloned());
                fallbacks.extend(cached.check().err().map(|error| error.to_string()));
                look_ahead = cached.look_ahead.as_ref().map(|own| own.report()).transpose()?;
                let bytes = cache.pools.iter().map(|pool| pool.records.bytes()).sum();
                (cache.pools.iter().map(|pool| pool.slots).collect(), bytes, policy.pinned_bytes(), cache.stats.read()?)
            }
        };
        Ok(GpuReport {
            device: self.device().info().name.clone(),
            slots,
            cache_bytes,
            workspace_bytes: self.prompts.as_ref().map_or(0, |prompts| prompts.workspace.bytes()),
            max_decode_tokens: self.max_decode_tokens,
            pinned_bytes,
            hit_rate: stats[0].hit_rate(),
            fetch_share: stats[0].fetch_share(),
            total: stats[0],
            layers: stats[1..].to_vec(),
            look_ahead,
            wait: self.proved.wait,
            capturable: self.proved.capturable,
            fallbacks,
        })
    }
}
