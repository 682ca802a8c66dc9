//! What looking ahead has achieved.

use ftgen_core::abi::ahead::{Outlook, RECORD_PARTS};
use serde::Serialize;

use super::LookAhead;
use crate::Result;

/// The counts are over the steps that had guesses, apart from `refills`. An expert counts once in a step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LookAheadReport {
    /// The layers whose routers it has.
    pub routers: usize,
    /// Device memory for experts that are fetched early.
    pub spare_bytes: usize,
    /// The median among the layers of the time that the link and the CPU are idle before a step.
    pub idle_us: f64,
    /// Routed experts.
    pub routed: u64,
    /// Those of them that had been guessed.
    pub recalled: u64,
    /// Routed experts that were not resident.
    pub missing: u64,
    /// How many of those had been fetched early, counting parts of experts.
    pub fetched_early: f64,
    /// How many of those the CPU had been told to read into its caches.
    pub warmed: u64,
    /// Experts that entered the cache in idle time, for being used often.
    pub refills: u64,
}

impl LookAheadReport {
    /// The share of the routed experts that had been guessed, if there were guesses.
    pub fn recall(&self) -> Option<f64> {
        (self.routed > 0).then(|| self.recalled as f64 / self.routed as f64)
    }
}

impl LookAhead {
    pub fn report(&self) -> Result<LookAheadReport> {
        let (counts, mut idle) = (self.outlook.read::<Outlook>()?[0].counts, self.idle.read::<f32>()?);
        idle.sort_by(f32::total_cmp);
        Ok(LookAheadReport {
            routers: self.layers.iter().filter(|layer| layer.router.is_some()).count(),
            spare_bytes: self.courier.spare_slots.bytes(),
            idle_us: f64::from(idle[idle.len() / 2]) / 1e3,
            routed: counts.routed,
            recalled: counts.recalled,
            missing: counts.missing,
            fetched_early: counts.early_parts as f64 / f64::from(RECORD_PARTS),
            warmed: counts.warmed,
            refills: counts.refills,
        })
    }
}
