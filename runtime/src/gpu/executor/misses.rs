//! The miss policy: what becomes of a routed expert that the cache lacks.

use std::sync::Arc;

use super::sharing::Sharing;
use super::staging::Staging;
use crate::gpu::ahead::{Courier, LookAhead, Rounds};
use crate::gpu::cache::{Fetch, Source};
use crate::gpu::driver::{DevicePtr, Registration};
use crate::gpu::handshake::Handshake;
use crate::gpu::handshake::proof::{self, Proved};
use crate::gpu::host::Host;
use crate::gpu::pinning::Pinned;
use crate::gpu::step::StepKernels;
use crate::memory::HostMemory;
use crate::{Backend, Options, Policy, Result, Wait};

pub struct MissPolicy {
    /// On `hybrid`.
    pub sharing: Option<Sharing>,
    /// With experts on disk, or on `offload` if some layers are not pinned.
    staging: Option<Staging>,
    pinned: Vec<Option<Arc<Pinned>>>,
    /// The cache in RAM, where prompts are sent from. The registration is dropped first.
    ram: Option<(Registration, Arc<HostMemory>)>,
    /// On `offload`, for its polling thread alone.
    forecasts: Option<Handshake>,
    /// Why some layers are not pinned.
    pub note: Option<String>,
}

/// What one layer's steps do about their misses.
#[derive(Clone, Copy)]
pub enum Misses<'a> {
    /// The pool holds every expert.
    Impossible,
    /// All are fetched from the pinned records.
    Fetched(Source),
    /// All are fetched, once the CPU has copied them to pinned memory.
    Staged(&'a Staging),
    /// Some are fetched, if the layer is pinned or staged, and the CPU computes the others.
    Shared {
        handshake: &'a Handshake,
        from: Option<Source>,
        staging: Option<&'a Staging>,
        fetch: Fetch,
        balance: DevicePtr,
    },
}

impl MissPolicy {
    /// `kinds` has each layer's kind.
    pub fn new(kernels: &StepKernels, host: &Arc<Host>, kinds: &[usize], options: &Options) -> Result<(Self, Proved)> {
        // The handshake's few pages are pinned before the weights can use up a quota.
        let mut proved = proof::choose(kernels, (options.backend == Backend::Hybrid).then_some(options.wait))?;
        let sharing = proved.wait.map(|wait| Sharing::new(kernels, host, kinds, wait, options)).transpose()?;
        let mut policy = Self { sharing, staging: None, pinned: Vec::new(), ram: None, forecasts: None, note: None };
        let mut refusals = Vec::new();
        for layer in 0..host.layers.len() {
            let pinned =
                (!host.is_on_disk()).then(|| host.pin(layer, kernels).map_err(|error| refusals.push(error)).ok());
            policy.pinned.push(pinned.flatten());
        }
        if !refusals.is_empty() {
            policy.give_some_back();
        }
        if host.is_on_disk() || (policy.sharing.is_none() && !refusals.is_empty()) {
            if policy.sharing.is_none() {
                proved = proof::choose(kernels, Some(options.wait))?;
            }
            policy.staging = Some(Staging::new(kernels, host, proved.wait.unwrap_or_default(), options)?);
        }
        if let Some(memory) = host.disk().map(|disk| disk.memory()) {
            // SAFETY: the memory outlives the registration. Copies work without one too, only slower.
            policy.ram = unsafe { kernels.device.register(&memory) }.ok().map(|registration| (registration, memory));
        }
        let Some(refusal) = refusals.first() else { return Ok((policy, proved)) };
        let (count, all) = (policy.pinned.iter().filter(|layer| layer.is_none()).count(), policy.pinned.len());
        let fate = if policy.staging.is_some() { "go through a staging buffer" } else { "run on the CPU" };
        policy.note = Some(format!("{count} of {all} layers are not pinned, so their misses {fate} ({refusal})"));
        Ok((policy, proved))
    }

    /// A quota that stopped us, such as WSL2's, would stop the engine's own pinning too, and our staging buffer's.
    fn give_some_back(&mut self) {
        const MOST_BYTES: usize = 3 << 30;
        let bytes = |layer: &Arc<Pinned>| layer.records.bytes().len();
        let mut owed = MOST_BYTES.min(self.pinned.iter().flatten().map(bytes).sum::<usize>() / 8);
        for layer in self.pinned.iter_mut().rev() {
            if owed > 0 {
                owed = owed.saturating_sub(layer.take().as_ref().map_or(0, bytes));
            }
        }
    }

    /// Starts the host's end of looking ahead. `None` if the options or the bundle rule it out.
    pub fn look_ahead(
        &mut self,
        kernels: &StepKernels,
        host: &Arc<Host>,
        options: &Options,
    ) -> Result<Option<LookAhead>> {
        let Some(ahead) = kernels.ahead.as_ref().filter(|_| options.look_ahead) else { return Ok(None) };
        let courier = Arc::new(Courier::new(&kernels.device, host, self.pinned.iter().flatten().cloned().collect())?);
        let poller = match &self.sharing {
            Some(sharing) => &sharing.handshake,
            None => self.forecasts.insert(Handshake::for_staging(
                kernels,
                0,
                0,
                Wait::Host,
                options.deadline(),
                |_| Ok(()),
            )?),
        };
        poller.add_sideline(Rounds::new(&courier, self.sharing.is_some()));
        let balance = |layer| self.sharing.as_ref().map_or(0, |sharing| sharing.balance(layer));
        let layers = self.pinned.iter().enumerate().map(|(layer, pinned)| (pinned.is_some(), balance(layer)));
        // A fixed split is the user's word on what is fetched, and `offload` admits every miss anyway.
        let refills = self.sharing.is_some() && options.fetch_fraction.is_none() && options.policy == Policy::Decayed;
        LookAhead::new(kernels, ahead, host, courier, layers, refills).map(Some)
    }

    /// For a layer that can miss.
    pub fn of(&self, layer: usize) -> Misses<'_> {
        let from = self.pinned[layer].as_ref().map(|pinned| Source::Records(pinned.address()));
        if let Some(sharing) = &self.sharing {
            let staging = self.staging.as_ref();
            let (fetch, balance) =
                if from.is_some() || staging.is_some() { sharing.split(layer) } else { (Fetch::AtMost(0), 0) };
            return Misses::Shared { handshake: &sharing.handshake, from, staging, fetch, balance };
        }
        from.map_or_else(
            || Misses::Staged(self.staging.as_ref().expect("an unpinned layer is staged")),
            Misses::Fetched,
        )
    }

    /// Whether an expert can run only from a slot.
    pub fn needs_slots(&self) -> bool {
        self.sharing.is_none()
    }

    /// The device's address of a word that is set once a slot may hold rubbish, because the CPU failed to stage it.
    pub fn spoiled_word(&self) -> Option<DevicePtr> {
        self.staging.as_ref().map(|staging| staging.handshake.failure_word())
    }

    pub fn pinned_bytes(&self) -> usize {
        let records = self.pinned.iter().flatten().map(|layer| layer.records.bytes().len());
        let ram = self.ram.iter().map(|(_, memory)| memory.size());
        records.chain(ram).chain(self.staging.iter().map(|staging| staging.buffer.bytes())).sum()
    }

    /// The failure of the CPU's end, if it has failed.
    pub fn check(&self) -> Result<()> {
        self.sharing.iter().try_for_each(|sharing| sharing.handshake.check())?;
        self.staging.iter().try_for_each(|staging| staging.handshake.check())
    }
}
