//! The step of the backends that keep a cache: ensure (and publish), fetch, the expert kernels, combine.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::Layer;
use super::pinning::Pinned;
use super::staging::Staging;
use crate::cpu::{CpuExecutor, Output};
use crate::gpu::cache::sizing::{self, CacheSize};
use crate::gpu::cache::{CachedLayer, Ensure, Fetch, SlotCache, Source, usage};
use crate::gpu::decode::DecodeKernels;
use crate::gpu::driver::{Buffer, DevicePtr, Stream, Transfer};
use crate::gpu::handshake::proof::{self, Proved};
use crate::gpu::handshake::{Capacity, Handshake, Request, Work};
use crate::gpu::step::abi::{self, Balance, CombineArguments};
use crate::gpu::step::{Parts, StepKernels};
use crate::step::ExpertWork;
use crate::store::Records;
use crate::{DeviceArray, DeviceStep, Dtype, Error, Options, Pools, Result};
use ftgen_core::os::threads::bind_thread;

/// The share of the free memory that the cache takes by default; the engine needs the rest.
const DEFAULT_SHARE: f64 = 0.8;
/// Guesses that the split starts from: both sides' rates together in bytes per ns, the link's share of that,
/// and what either side takes beyond its bytes.
const JOINT_RATE: f64 = 100.0;
const LINK_SHARE: f64 = 0.35;
const FIXED_NS: f32 = 9000.0;

/// Called on the serving thread after the CPU's share of a step, with the time that it took.
pub type CpuHook = Box<dyn FnMut(Duration) + Send>;

pub struct CpuSide {
    pub executor: CpuExecutor,
    hook: Option<CpuHook>,
}

/// Who helps the link.
pub enum Helper {
    Nobody,
    /// `hybrid`: the CPU computes what is not fetched.
    Cpu {
        handshake: Handshake,
        side: Arc<Mutex<CpuSide>>,
        fraction: Option<f32>,
        balances: Buffer,
    },
    /// `offload` with layers that are not pinned.
    Staging(Staging),
}

pub struct Cached {
    kernels: StepKernels,
    pub cache: SlotCache,
    pub helper: Helper,
    pub records: Vec<Arc<Records>>,
    kinds: Vec<usize>,
    pub pinned: Vec<Option<Pinned>>,
    /// The GPU's weighted row of each route.
    rows: Buffer,
    most_tokens: usize,
    /// The failed launch after which no step may run.
    broken: OnceLock<String>,
    pub pin_note: Option<String>,
    pub size_note: Option<String>,
}

impl Cached {
    pub fn new(
        kernels: &StepKernels,
        layers: &[Layer],
        cpu: Option<CpuExecutor>,
        options: &Options,
    ) -> Result<(Self, Proved)> {
        let device = &kernels.device;
        let records: Vec<_> = layers.iter().map(|layer| layer.records.clone()).collect();
        let capacity = Capacity::of(records.iter().map(|layer| &layer.spec), options.max_decode_tokens);
        let Capacity { tokens, routes, hidden } = capacity;
        let mut cache = SlotCache::new(kernels, options.policy, cached_layers(&records, options.pools), routes)?;
        if let Some(path) = &options.usage {
            for (layer, uses) in usage::read(path, &cache.layers)?.iter().enumerate() {
                cache.remember(layer, uses, records[layer].spec.top_k)?;
            }
        }

        // The handshake's few pages are pinned before the weights can use up a quota.
        let deadline = options.deadline();
        let mut proved = proof::choose(kernels, cpu.is_some().then_some(options.wait))?;
        let mut helper = match (cpu, proved.wait) {
            (Some(executor), Some(wait)) => {
                let side = Arc::new(Mutex::new(CpuSide { executor, hook: None }));
                let sizes = records.iter().map(|layer| layer.spec.hidden);
                let work = compute(side.clone(), records.clone());
                let handshake = Handshake::new(kernels, capacity, sizes.collect(), wait, deadline, work)?;
                let balances = device.zeroed(layers.len() * size_of::<Balance>())?;
                Helper::Cpu { handshake, side, fraction: options.fetch_fraction, balances }
            }
            _ => Helper::Nobody,
        };
        let (mut pinned, refusal) = pin(kernels, &records);
        if refusal.is_some() && matches!(helper, Helper::Nobody) {
            // Makes room under the quota for the staging buffer.
            pinned.iter_mut().rfind(|layer| layer.is_some()).map(Option::take);
            proved = proof::choose(kernels, Some(options.wait))?;
            helper =
                Helper::Staging(Staging::new(kernels, records.clone(), proved.wait.unwrap_or_default(), deadline)?);
        }
        let pin_note = refusal.map(|error| {
            let (count, all) = (pinned.iter().filter(|layer| layer.is_none()).count(), pinned.len());
            let fate =
                if matches!(helper, Helper::Staging(_)) { "go through a staging buffer" } else { "run on the CPU" };
            format!("{count} of {all} layers are not pinned, so their misses {fate} ({error})")
        });

        let (kinds, rows) = (layers.iter().map(|layer| layer.kind).collect(), device.allocate(4 * routes * hidden)?);
        let (kernels, size_note) = (kernels.clone(), None);
        let mut cached = Self {
            kernels,
            cache,
            helper,
            records,
            kinds,
            pinned,
            rows,
            most_tokens: tokens,
            broken: OnceLock::new(),
            pin_note,
            size_note,
        };
        cached.start_split(LINK_SHARE)?;
        cached.resize(match (options.slots, options.cache_bytes) {
            (Some(slots), _) => CacheSize::Slots(slots),
            (_, Some(bytes)) => CacheSize::Bytes(bytes),
            _ => CacheSize::Bytes((device.free_bytes()? as f64 * DEFAULT_SHARE) as usize),
        })?;
        Ok((cached, proved))
    }

    pub fn resize(&mut self, size: CacheSize) -> Result<()> {
        let top_k = self.records.iter().map(|layer| layer.spec.top_k).fold(1, usize::max);
        let pools = sizing::divide(&self.cache.layers, size, &self.uses()?, top_k);
        let stream = self.kernels.device.stream()?;
        // Every pool lets go first, since one may grow at another's cost.
        (0..pools.len()).try_for_each(|pool| self.cache.assign(pool, 0, &[]))?;
        self.size_note = None;
        for (number, residents) in pools.iter().enumerate() {
            let needs_slot = residents.is_empty() && !matches!(self.helper, Helper::Cpu { .. });
            if needs_slot {
                self.size_note = Some("the cache is larger than was asked: offload needs a slot in each pool".into());
            }
            self.cache.assign(number, residents.len().max(needs_slot.into()), residents)?;
            let pool = &self.cache.pools[number];
            let copied = residents.iter().enumerate().try_for_each(|(slot, &(layer, expert))| {
                let from = self.records[layer].bytes()[expert * pool.record_bytes..].as_ptr();
                // SAFETY: a slot holds a record, and both outlive the wait.
                unsafe {
                    stream.copy(
                        Transfer::ToDevice { to: pool.records.at(slot * pool.record_bytes), from },
                        pool.record_bytes,
                    )
                }
            });
            if let Err(error) = stream.synchronize().and(copied) {
                self.cache.assign(number, 0, &[])?;
                return Err(error.into());
            }
        }
        Ok(())
    }

    pub fn uses(&self) -> Result<Vec<Vec<u64>>> {
        let uses = |layer| Ok(self.cache.entries(layer)?.iter().map(|entry| entry.uses).collect());
        (0..self.records.len()).map(uses).collect()
    }

    pub fn start_split(&mut self, link_share: f64) -> Result<()> {
        let Helper::Cpu { balances, .. } = &self.helper else { return Ok(()) };
        let link_share = if link_share.is_nan() { LINK_SHARE } else { link_share.clamp(0.05, 0.95) };
        let mut models = vec![Balance::default(); self.records.len()];
        for (records, &kind) in self.records.iter().zip(&self.kinds) {
            let each = |share: f64| (records.layout.bytes as f64 / (JOINT_RATE * share)) as f32;
            let (link_each, cpu_each) = (each(link_share), each(1.0 - link_share));
            models[kind] =
                Balance { link_each, cpu_each, cpu_fixed: FIXED_NS, gpu_fixed: FIXED_NS, ..Balance::default() };
        }
        Ok(balances.write(0, &models)?)
    }

    pub fn after_cpu_work(&mut self, hook: CpuHook) {
        if let Helper::Cpu { side, .. } = &self.helper {
            lock(side).hook = Some(hook);
        }
    }

    pub fn check(&self) -> Result<()> {
        if let Some(cause) = self.broken.get() {
            return Err(Error::Device(format!("an earlier step was abandoned half way: {cause}")));
        }
        match &self.helper {
            Helper::Nobody => Ok(()),
            Helper::Cpu { handshake, .. } | Helper::Staging(Staging { handshake, .. }) => handshake.check(),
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
    ) -> Result<Option<DeviceStep>> {
        if self.cache.pool_of(layer).slots == 0 && !matches!(self.helper, Helper::Cpu { .. }) {
            return Err(Error::Memory("the GPU cache has no slots since a resize failed; resize it again".into()));
        }
        let size = self.most_tokens.min(self.cache.most_routes / step.top_k);
        let mut rest = None;
        for first in (0..step.tokens).step_by(size) {
            let chunk = step.chunk(first..step.tokens.min(first + size), self.records[layer].spec.hidden);
            // SAFETY: the caller's promise; a chunk fits the cache's, the handshake's and this value's buffers.
            unsafe {
                rest.map_or(Ok(()), |previous| self.finish(stream, layer, &previous))?;
                rest = self
                    .start(stream, layer, &chunk, experts)
                    .inspect_err(|error| self.abandon(error))?
                    .then_some(chunk);
            }
        }
        Ok(rest)
    }

    /// After a failed launch the maps may name records that never came, and the CPU may still be at work.
    fn abandon(&self, error: &Error) {
        self.broken.get_or_init(|| error.to_string());
    }

    /// The CPU's end and the balance, if the CPU takes part in this layer's steps.
    fn cpu(&self, layer: usize) -> Option<(&Handshake, Fetch, DevicePtr)> {
        let pool = self.cache.pool_of(layer);
        let Helper::Cpu { handshake, fraction, balances, .. } = &self.helper else { return None };
        let (fetch, balance) = match fraction {
            _ if self.pinned[layer].is_none() => (Fetch::AtMost(0), 0),
            Some(fraction) => (Fetch::Fraction(*fraction), 0),
            None => (Fetch::ALL, balances.at(self.kinds[layer] * size_of::<Balance>())),
        };
        (!pool.holds_all()).then_some((handshake, fetch, balance))
    }

    /// Everything but combine. Returns whether that is needed.
    unsafe fn start(&self, stream: &Stream, layer: usize, step: &DeviceStep, experts: &DecodeKernels) -> Result<bool> {
        let (cache, pool) = (&self.cache, self.cache.pool_of(layer));
        let pinned = self.pinned[layer].as_ref().map(|pinned| Source::Records(pinned.address()));
        let staging = match &self.helper {
            Helper::Staging(staging) if pinned.is_none() && !pool.holds_all() => Some(staging),
            _ => None,
        };
        let (mut how, mut waves) = (Ensure::new(Fetch::ALL), 1);
        if let Some((handshake, fetch, balance)) = self.cpu(layer) {
            how = Ensure {
                balance,
                publish: handshake.arguments(layer, step, cache.cpu_ids.ptr()),
                ..Ensure::new(fetch)
            };
        } else if !pool.holds_all() {
            // The host cannot know how many experts are routed, so it enqueues the waves that the most would need.
            let cap = staging.map_or(abi::MOST_FETCHES as usize, |staging| staging.records);
            let most = (step.tokens * step.top_k).min(cache.layers[layer].owned.len());
            (how.fetch, waves) = (Fetch::AtMost(cap), most.div_ceil(cap.min(pool.slots)));
        }

        // With one source of rows, the expert kernels add them up themselves.
        let per_route = how.publish.channel != 0 || waves > 1 || matches!(self.helper, Helper::Staging(_));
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
            // SAFETY: the caller's promise.
            unsafe {
                cache.ensure(stream, layer, step, &Ensure { later_wave: wave > 0, ..how })?;
                let staged = staging.map(|staging| staging.stage(stream, layer, cache)).transpose()?;
                if let Some(source) = staged.or(pinned).filter(|_| !pool.holds_all()) {
                    cache.fetch(stream, layer, source, how.balance)?;
                }
                if pool.slots > 0 {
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
        let (sources, gpu_rows) = (self.cache.sources.ptr(), self.rows.ptr());
        let parts = Parts { hidden: self.records[layer].spec.hidden, sources, gpu_rows, balance: 0 };
        // A slot that the CPU failed to stage holds rubbish, whichever step comes to use it.
        let spoiled = if let Helper::Staging(staging) = &self.helper { staging.handshake.failure_word() } else { 0 };
        // SAFETY: the caller's promise.
        let combined = unsafe {
            match self.cpu(layer) {
                Some((handshake, _, balance)) => handshake.combine(stream, step, &Parts { balance, ..parts }),
                None => self.kernels.combine(stream, step, &parts, CombineArguments { spoiled, ..Default::default() }),
            }
        };
        combined.inspect_err(|error| self.abandon(error))
    }
}

pub fn lock(side: &Mutex<CpuSide>) -> MutexGuard<'_, CpuSide> {
    side.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The serving thread takes the seat that the pool leaves to its caller.
fn compute(side: Arc<Mutex<CpuSide>>, records: Vec<Arc<Records>>) -> Work {
    let mut seat = Some(lock(&side).executor.seating().cpus[0].clone());
    Box::new(move |Request { layer, step, rows }| {
        seat.take().inspect(|cpus| bind_thread(cpus));
        let (start, mut side) = (Instant::now(), lock(&side));
        side.executor.run(&records[layer], &step, Output::Routes(rows))?;
        side.hook.iter_mut().for_each(|hook| hook(start.elapsed()));
        Ok(())
    })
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

/// Pins each layer that can be, and returns the first refusal.
fn pin(kernels: &StepKernels, records: &[Arc<Records>]) -> (Vec<Option<Pinned>>, Option<Error>) {
    let mut refusal = None;
    let mut pin = |layer| Pinned::new(kernels, layer).map_err(|error| _ = refusal.get_or_insert(error)).ok();
    (records.iter().map(&mut pin).collect(), refusal)
}
