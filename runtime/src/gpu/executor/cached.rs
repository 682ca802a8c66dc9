//! The step of the backends that keep a cache: ensure (and publish), fetch, the expert kernels, combine.

use std::sync::{Arc, OnceLock};

use super::misses::{MissPolicy, Misses};
use super::sharing::Sharing;
use super::slots::Slots;
use crate::cpu::pool::Errand;
use crate::gpu::ahead::{Ahead, Courier, LookAhead};
use crate::gpu::cache::sizing::CacheSize;
use crate::gpu::cache::{Ensure, Fetch, Source};
use crate::gpu::decode::DecodeKernels;
use crate::gpu::driver::{Buffer, Stream};
use crate::gpu::handshake::Capacity;
use crate::gpu::handshake::proof::Proved;
use crate::gpu::host::Host;
use crate::gpu::step::abi::{CombineArguments, MOST_FETCHES};
use crate::gpu::step::{Parts, StepKernels, balance_for};
use crate::step::ExpertWork;
use crate::{DeviceArray, DeviceStep, Dtype, Error, Options, Result, Threads};

pub struct Cached {
    kernels: StepKernels,
    host: Arc<Host>,
    pub slots: Slots,
    pub policy: MissPolicy,
    pub look_ahead: Option<LookAhead>,
    /// The GPU's weighted row of each route.
    rows: Buffer,
    most_tokens: usize,
    /// The failed launch after which no step may run.
    broken: OnceLock<String>,
}

impl Cached {
    /// `kinds` has each layer's kind. The cache comes last, since it may take all the memory that is left.
    pub fn new(kernels: &StepKernels, host: &Arc<Host>, kinds: &[usize], options: &Options) -> Result<(Self, Proved)> {
        let Capacity { tokens, routes, hidden } =
            Capacity::of(host.layers.iter().map(|layer| &layer.spec), options.max_decode_tokens);
        let mut slots = Slots::new(kernels, host, routes, options)?;
        let (mut policy, proved) = MissPolicy::new(kernels, host, kinds, options)?;
        let mut look_ahead = policy.look_ahead(kernels, host, options)?;
        for (layer, records) in host.layers.iter().enumerate() {
            if let Some((look_ahead, router)) = look_ahead.as_mut().zip(records.router.as_ref()) {
                look_ahead.set_router(kernels, layer, router)?;
            }
        }
        let rows = kernels.device.allocate(4 * routes * hidden)?;
        slots.resize(CacheSize::of(options, kernels.device.free_bytes()?))?;
        let (kernels, host) = (kernels.clone(), host.clone());
        Ok((
            Self { kernels, host, slots, policy, look_ahead, rows, most_tokens: tokens, broken: OnceLock::new() },
            proved,
        ))
    }

    pub fn check(&self) -> Result<()> {
        match self.broken.get() {
            Some(cause) => Err(Error::Device(format!("an earlier step was abandoned half way: {cause}"))),
            None => self.policy.check(),
        }
    }

    /// Enqueues a step that has routes, in chunks. Returns the last chunk if it still needs [`Self::finish`].
    ///
    /// # Safety
    ///
    /// As for `GpuExecutor::submit`; `experts` are the layer's kernels.
    pub unsafe fn submit(
        &self,
        stream: &Stream,
        layer: usize,
        step: &DeviceStep,
        experts: &DecodeKernels,
        threads: Threads,
    ) -> Result<Option<DeviceStep>> {
        let cache = &self.slots.cache;
        if cache.pool_of(layer).slots == 0 && self.policy.needs_slots() {
            return Err(Error::Memory("the GPU cache has no slots since a resize failed; resize it again".into()));
        }
        self.policy.sharing.iter().for_each(Sharing::make_way);
        let size = self.most_tokens.min(cache.most_routes / step.top_k);
        let mut unfinished = None;
        for first in (0..step.tokens).step_by(size) {
            let chunk = step.chunk(first..step.tokens.min(first + size), self.host.layers[layer].spec.hidden);
            // SAFETY: a chunk lies within the caller's arrays, and fits the cache's, the handshake's and our buffers.
            unsafe {
                if let Some(previous) = &unfinished {
                    self.finish(stream, layer, previous)?;
                }
                let needs_combine =
                    self.start(stream, layer, &chunk, experts).inspect_err(|error| self.abandon(error))?;
                if let Some(sharing) = self.callers_share(layer) {
                    let courier = self.callers_courier(layer);
                    sharing.take_turn(stream, layer, threads, courier).inspect_err(|error| self.abandon(error))?;
                }
                unfinished = needs_combine.then_some(chunk);
            }
        }
        Ok(unfinished)
    }

    /// After a failed launch the maps may name records that never came, and the CPU may still be at work.
    fn abandon(&self, error: &Error) {
        self.broken.get_or_init(|| error.to_string());
    }

    fn misses(&self, layer: usize) -> Misses<'_> {
        if self.slots.cache.pool_of(layer).holds_all() { Misses::Impossible } else { self.policy.of(layer) }
    }

    /// The CPU's part in a layer's steps, if it has one and the caller's threads compute it.
    fn callers_share(&self, layer: usize) -> Option<&Sharing> {
        let is_shared = || matches!(self.misses(layer), Misses::Shared { .. });
        self.policy.sharing.as_ref().filter(|sharing| sharing.handshake.is_left_to_caller() && is_shared())
    }

    /// The courier, where no thread of ours watches it.
    fn callers_courier(&self, layer: usize) -> Option<&Arc<Courier>> {
        self.callers_share(layer).and(self.look_ahead.as_ref()).map(|look_ahead| &look_ahead.courier)
    }

    /// `None` for a step that does not look ahead.
    fn ahead(&self, layer: usize, waves: usize) -> Option<Ahead<'_>> {
        let suits = waves == 1 && !matches!(self.misses(layer), Misses::Impossible);
        self.look_ahead.as_ref().filter(|_| suits)?.at(&self.slots.cache, layer)
    }

    /// Whether the expert kernels write `y` beside their rows, which spares combine its work if nothing has missed.
    fn sums_early(&self, layer: usize, step: &DeviceStep) -> bool {
        let is_shared = matches!(self.misses(layer), Misses::Shared { staging: None, .. });
        is_shared && step.tokens == 1 && self.slots.cache.pool_of(layer).slots > 0 && self.kernels.takes_sums()
    }

    /// Everything but combine. Returns whether that is needed.
    unsafe fn start(&self, stream: &Stream, layer: usize, step: &DeviceStep, experts: &DecodeKernels) -> Result<bool> {
        let (cache, misses) = (&self.slots.cache, self.misses(layer));
        let pool = cache.pool_of(layer);
        // The host cannot know how many experts are routed, so it enqueues the waves that the most would need.
        let in_waves_of = |cap: usize| {
            let most = (step.tokens * step.top_k).min(cache.layers[layer].owned.len());
            (Ensure::new(Fetch::AtMost(cap)), most.div_ceil(cap.min(pool.slots)))
        };
        let (how, waves) = match misses {
            Misses::Impossible => (Ensure::new(Fetch::ALL), 1),
            Misses::Fetched(_) => in_waves_of(MOST_FETCHES as usize),
            Misses::Staged(staging) => in_waves_of(staging.records),
            Misses::Shared { handshake, staging, fetch, balance, .. } => {
                let publish = handshake.arguments(layer, step, cache.cpu_ids.ptr());
                let room = staging.map_or(usize::MAX, |staging| staging.records);
                let balance = balance_for(balance, step.tokens);
                (Ensure { room, balance, publish, ..Ensure::new(fetch) }, 1)
            }
        };

        // With one source of rows, and none that can be spoiled, the expert kernels add them up themselves.
        let per_route = matches!(misses, Misses::Shared { .. }) || waves > 1 || self.policy.spoiled_word().is_some();
        let ids = DeviceArray { address: cache.route_slots.ptr(), dtype: Dtype::I32 };
        let y = if per_route { DeviceArray { address: self.rows.ptr(), dtype: Dtype::F32 } } else { step.y };
        let work = ExpertWork {
            step: DeviceStep { ids, y, ..*step },
            records: pool.records.ptr(),
            present: 0..pool.slots,
            id_limit: pool.slots,
            fault: self.kernels.fault_word(),
            per_route,
        };
        for wave in 0..waves {
            let source = || match misses {
                Misses::Impossible => Ok(None),
                Misses::Fetched(from) => Ok(Some(from)),
                Misses::Staged(staging) | Misses::Shared { staging: Some(staging), .. } => {
                    // SAFETY: ensure has just run with the staging buffer's cap.
                    unsafe { staging.stage(stream, layer, cache) }.map(Some)
                }
                Misses::Shared { from, .. } => Ok(from),
            };
            // SAFETY: the caller vouches for the step; every other address is of a buffer that `self` owns. Without a
            // source, ensure lists nothing to fetch.
            unsafe {
                if let Some(ahead) = self.ahead(layer, waves) {
                    ahead.ensure(stream, cache.ensure_arguments(layer, step, &how), pool.slots)?;
                    let source = source()?.unwrap_or(Source::Records(0));
                    ahead.fetch(stream, cache.fetch_arguments(layer, source, how.balance), step)?;
                } else {
                    cache.ensure(stream, layer, step, &Ensure { later_wave: wave > 0, ..how })?;
                    source()?.map_or(Ok(()), |source| cache.fetch(stream, layer, source, how.balance))?;
                }
                if self.sums_early(layer, step) {
                    experts.enqueue_with_sum(stream, &work, step.y)?;
                } else if pool.slots > 0 {
                    experts.enqueue(stream, &work)?;
                }
            }
        }
        Ok(per_route)
    }

    /// # Safety
    ///
    /// `step` is what [`Self::submit`] returned.
    pub unsafe fn finish(&self, stream: &Stream, layer: usize, step: &DeviceStep) -> Result<()> {
        let (sources, gpu_rows) = (self.slots.cache.sources.ptr(), self.rows.ptr());
        let (hidden, spoiled) = (self.host.layers[layer].spec.hidden, self.policy.spoiled_word().unwrap_or(0));
        let parts = Parts { hidden, sources, gpu_rows, spoiled, ..Parts::default() };
        // SAFETY: the step was started on this stream, and its arrays are still valid.
        let combined = unsafe {
            match self.misses(layer) {
                Misses::Shared { handshake, balance, .. } => {
                    let outlook = self.ahead(layer, 1).map_or(0, |ahead| ahead.outlook());
                    let balance = balance_for(balance, step.tokens);
                    let is_summed = self.sums_early(layer, step);
                    handshake.combine(stream, step, &Parts { balance, outlook, is_summed, ..parts })
                }
                _ => self.kernels.combine(stream, step, &parts, CombineArguments::default()),
            }
        };
        // If the link is still fetching, the forecast comes later, and is sent while the host waits for the next step.
        self.callers_courier(layer).inspect(|courier| courier.run());
        combined.inspect_err(|error| self.abandon(error))
    }
}
