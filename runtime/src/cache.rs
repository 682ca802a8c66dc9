//! Ensure, fetch, publish and combine one by one, for engines that have their own expert kernels.
//!
//! ```no_run
//! use ftgen_runtime::cache::{CacheKernels, EnsureOptions, Fetch};
//! use ftgen_runtime::{Bundle, DeviceStep, Model, Options};
//!
//! # fn run(step: DeviceStep, stream: *mut std::ffi::c_void, pinned_records: u64) -> ftgen_runtime::Result<()> {
//! let mut options = Options::default();
//! options.slots = Some(1000);
//! let mut cache = CacheKernels::new(&Model::open("config.json")?, &Bundle::open("kernels")?, 1 << 20, &options)?;
//! cache.serve(|request| {
//!     // Fill `request.rows` for each route of `request.step` whose id is not -1.
//!     Ok(())
//! })?;
//! // SAFETY: the step's arrays and the records outlive the stream's work.
//! unsafe {
//!     let split = cache.ensure(0, &step, EnsureOptions::new(Fetch::Fraction(0.4)), stream)?;
//!     cache.publish(0, &step, split.cpu_ids, stream)?;
//!     cache.fetch(pinned_records, stream)?;
//!     // Launch your kernels on `split.records`, `split.slots` and `split.weights`, to write `step.y`.
//!     cache.combine(0, &step, split.cpu_ids, stream)
//! }
//! # }
//! ```

use std::ffi::c_void;

use crate::bundle::Problem;
pub use crate::gpu::cache::Fetch;
use crate::gpu::cache::{CachedLayer, Ensure, SlotCache, Source};
use crate::gpu::driver::{Device, Stream};
use crate::gpu::executor::check_options;
pub use crate::gpu::handshake::Request;
use crate::gpu::handshake::proof::{self, Proved};
use crate::gpu::handshake::{Capacity, Handshake};
use crate::gpu::step::{Parts, StepKernels};
use crate::{Bundle, CacheStats, DeviceStep, Error, Model, Options, Result, Wait, load};

/// What [`CacheKernels::ensure`] is to do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EnsureOptions {
    /// How many misses get a slot. The others' routes go to the CPU.
    pub fetch: Fetch,
    /// Gives routes that are not the GPU's slot 0 instead of -1, for kernels that read every slot.
    pub clamp: bool,
    /// Counts the step in [`CacheKernels::stats`].
    pub stats: bool,
}

impl EnsureOptions {
    /// Without clamping or counting.
    pub const fn new(fetch: Fetch) -> Self {
        Self { fetch, clamp: false, stats: false }
    }
}

/// Device addresses of what ensure leaves. They are the same after every call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The slots' records, one after another.
    pub records: u64,
    /// i32 per route: its slot, or -1.
    pub slots: u64,
    /// Per route, in the type of the step's weights: its weight, or 0 if it has no slot.
    pub weights: u64,
    /// i32 per route: its expert if the CPU is to compute it, or -1.
    pub cpu_ids: u64,
    /// Pairs of u32: (count, 0), then (expert, slot) for each record to fetch. Experts count from the first owned one.
    pub fetches: u64,
    /// Four u64 as in [`CacheStats`]: in total, then for each layer.
    pub stats: u64,
}

/// One pool of slots, which starts empty, for all of a model's layers. Layers are named by their index among the
/// chosen ones. The kernels allocate nothing and can be captured in a graph.
///
/// # Safety
///
/// For each `unsafe` method, `stream` is a live stream of this instance's context, or null. The arrays have the step's
/// shapes, and they and the instance outlive the stream's work, in every replay. Steps never overlap.
pub struct CacheKernels {
    kernels: StepKernels,
    cache: SlotCache,
    capacity: Capacity,
    hidden: Vec<usize>,
    options: Options,
    cpu: Option<(Handshake, Proved)>,
}

#[allow(clippy::missing_safety_doc)]
impl CacheKernels {
    /// `record_bytes` is the size of an expert in the engine's own layout, a multiple of 16. The model gives only its
    /// geometry. The options must give `slots`; `max_decode_tokens` bounds a step.
    pub fn new(model: &Model, bundle: &Bundle, record_bytes: usize, options: &Options) -> Result<Self> {
        let device = if options.current_context { Device::current()? } else { Device::open(options.device)? };
        Self::on(&device, model, bundle, record_bytes, options)
    }

    #[doc(hidden)]
    pub fn on(device: &Device, model: &Model, bundle: &Bundle, record_bytes: usize, options: &Options) -> Result<Self> {
        check_options(options)?;
        let slots = options.slots.ok_or_else(|| Error::Input("the options do not give the number of slots".into()))?;
        if !record_bytes.is_multiple_of(16) || record_bytes > ftgen_formats::limits::RECORD_BYTES {
            return Err(Error::Input(format!("a record has {record_bytes} bytes, not a multiple of 16 below 2 GiB")));
        }
        let specs: Vec<_> = model.chosen_layers(options)?.into_iter().map(|layer| layer.spec.clone()).collect();
        let widest = specs.iter().max_by_key(|spec| spec.experts).ok_or(Error::Input("no layer is chosen".into()))?;
        let kernels =
            StepKernels::new(device, bundle, &Problem { layer: widest.clone(), precision: options.precision })?;
        let layer =
            |spec| Ok(CachedLayer { owned: load::owned(spec, options)?, experts: spec.experts, pool: 0, record_bytes });
        let capacity = Capacity::of(specs.iter(), options.max_decode_tokens);
        let layers = specs.iter().map(layer).collect::<Result<_>>()?;
        let mut cache = SlotCache::new(&kernels, options.policy, layers, capacity.routes)?;
        cache.assign(0, slots, &[])?;
        let hidden = specs.iter().map(|spec| spec.hidden).collect();
        Ok(Self { kernels, cache, capacity, hidden, options: options.clone(), cpu: None })
    }

    /// Starts the thread that answers [`Self::publish`] by calling `work`. It first proves the options' way of waiting,
    /// and returns the way that works. It may be called once.
    pub fn serve(&mut self, work: impl FnMut(Request<'_>) -> Result<()> + Send + 'static) -> Result<Wait> {
        if self.cpu.is_some() {
            return Err(Error::Input("the CPU side is being served already".into()));
        }
        let proved = proof::choose(&self.kernels, Some(self.options.wait))?;
        proved.fallbacks.iter().for_each(|fallback| tracing::warn!("{fallback}"));
        let (wait, hidden) = (proved.wait.unwrap_or_default(), self.hidden.clone());
        let handshake = Handshake::for_rows(&self.kernels, self.capacity, hidden, wait, self.options.deadline(), work)?;
        self.cpu = Some((handshake, proved));
        Ok(wait)
    }

    /// In one launch: updates the cache, picks at most 512 misses to fetch, and splits the routes. Slots that the step
    /// uses are never evicted. It reads the step's ids and weights.
    pub unsafe fn ensure(
        &mut self,
        layer: usize,
        step: &DeviceStep,
        options: EnsureOptions,
        stream: *mut c_void,
    ) -> Result<Split> {
        let how = Ensure { clamp: options.clamp, stats: options.stats, weights: true, ..Ensure::new(options.fetch) };
        // SAFETY: the caller's promise; the step is within the capacity.
        unsafe { self.cache.ensure(&self.admit(layer, step, stream)?, layer, step, &how) }?;
        let SlotCache { route_slots, gpu_weights, cpu_ids, fetches, stats, pools, .. } = &self.cache;
        let [records, slots, weights, cpu_ids, fetches, stats] =
            [&pools[0].records, route_slots, gpu_weights, cpu_ids, fetches, stats].map(|buffer| buffer.ptr());
        Ok(Split { records, slots, weights, cpu_ids, fetches, stats })
    }

    /// Copies the records that the last ensure listed. `records` is the device's address of that layer's owned records,
    /// one after another in pinned memory, aligned to 16 bytes.
    pub unsafe fn fetch(&mut self, records: u64, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise. Every layer has the same pool.
        unsafe { self.cache.fetch(&self.kernels.device.adopt_stream(stream as usize), 0, Source::Records(records), 0) }
    }

    /// Hands the CPU the step's inputs, unless every one of `cpu_ids` is -1. Follow it with [`Self::combine`].
    pub unsafe fn publish(&mut self, layer: usize, step: &DeviceStep, cpu_ids: u64, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise; the step is within the capacity.
        unsafe {
            let stream = self.admit(layer, step, stream)?;
            self.handshake(&stream)?.publish(&stream, layer, step, cpu_ids)
        }
    }

    /// Waits for the published step, and adds the CPU's rows to `y` in route order. A token whose rows do not come
    /// within the deadline becomes NaN.
    pub unsafe fn combine(&mut self, layer: usize, step: &DeviceStep, cpu_ids: u64, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise; the step is within the capacity.
        unsafe {
            let stream = self.admit(layer, step, stream)?;
            let parts = Parts { hidden: self.hidden[layer], sources: cpu_ids, ..Parts::default() };
            self.handshake(&stream)?.combine(&stream, step, &parts)
        }
    }

    /// Reports a fault of the steps that have finished: an id out of range, or a worker that failed or was late.
    pub fn check(&mut self) -> Result<()> {
        self.cpu.iter().try_for_each(|(handshake, _)| handshake.check())?;
        self.kernels.take_fault()
    }

    /// The counters of the steps that have finished: the total, then each layer's.
    pub fn stats(&self) -> Result<Vec<CacheStats>> {
        Ok(self.cache.stats.read()?)
    }

    unsafe fn admit(&self, layer: usize, step: &DeviceStep, stream: *mut c_void) -> Result<Stream> {
        step.check()?;
        let Capacity { tokens, routes, .. } = self.capacity;
        if layer >= self.hidden.len() {
            return Err(Error::Input(format!("no layer {layer} among {}", self.hidden.len())));
        }
        if step.tokens > tokens || step.tokens * step.top_k > routes {
            return Err(Error::Input(format!(
                "a step may have {tokens} tokens and {routes} routes; raise max_decode_tokens"
            )));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { self.kernels.device.adopt_stream(stream as usize) })
    }

    fn handshake(&self, stream: &Stream) -> Result<&Handshake> {
        let (handshake, proved) = self.cpu.as_ref().ok_or_else(|| Error::Input("call `serve` first".into()))?;
        proved.admit(stream).map(|()| handshake)
    }
}
