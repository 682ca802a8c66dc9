//! Runs layers on a GPU: the `gpu`, `offload` and `hybrid` backends.

mod cached;
mod guesses;
mod misses;
mod order;
mod packing;
mod prompts;
mod report;
mod resident;
mod self_check;
mod sharing;
mod slots;
mod staging;

use std::sync::Arc;

use cached::Cached;
use ftgen_core::abi::ahead::MOST_GUESSES;
use order::StepOrder;
use packing::PackedRoutes;
use prompts::Prompts;
pub use prompts::most_overhead_bytes;
pub use report::GpuReport;
use resident::Resident;

use super::buffers::StepBuffers;
use super::cache::sizing::CacheSize;
use super::decode::DecodeKernels;
use super::driver::{Buffer, Device, Stream};
use super::handshake::proof::{self, Proved};
use super::host::{Host, no_cpu};
use super::step::StepKernels;
use crate::bundle::Problem;
use crate::cpu::CpuExecutor;
use crate::cpu::placement::Placement;
use crate::step::ExpertWork;
use crate::store::Records;
use crate::{Backend, Bundle, DeviceStep, Error, HostStep, Options, Result, Step, Threads, Wait};

/// Keeps a chunk's counts within 32 bits.
const MOST_DECODE_TOKENS: usize = 4096;

pub struct GpuExecutor {
    kernels: StepKernels,
    host: Arc<Host>,
    /// Each layer's kind. Layers of a kind have one problem, and share their expert kernels.
    kinds: Vec<usize>,
    decode: Vec<DecodeKernels>,
    max_decode_tokens: usize,
    prompts: Option<Prompts>,
    packed: PackedRoutes,
    weights: Weights,
    proved: Proved,
    order: StepOrder,
    /// The step between `submit` and `finish`.
    submitted: Option<Submitted>,
    /// For the calls that take host memory.
    own_stream: Arc<Stream>,
    guesses: Buffer,
    buffers: Option<StepBuffers>,
}

enum Weights {
    Resident(Vec<Resident>),
    Cached(Box<Cached>),
}

struct Submitted {
    layer: usize,
    stream: usize,
    /// The chunk that is yet to be combined.
    rest: Option<DeviceStep>,
}

impl GpuExecutor {
    /// The options for a hybrid executor's CPU side. Unless they say otherwise, a core is left to the caller's thread,
    /// which would else take turns with a worker while it waits for the stream.
    pub fn cpu_options(options: &Options) -> Result<Options> {
        let mut options = Options { openmp: false, ..options.clone() };
        if options.threads.is_none() && options.cores.is_none() {
            options.threads = Some((Placement::from(&options).resolve()?.threads() - 1).max(1));
        }
        Ok(options)
    }

    /// Steps name a layer by its index in `layers`. `hybrid` needs `cpu`, and the other backends ignore it.
    pub fn new(
        device: &Device,
        bundle: &Bundle,
        layers: Vec<Arc<Records>>,
        cpu: Option<CpuExecutor>,
        options: &Options,
    ) -> Result<Self> {
        Self::sharing(&Host::new(layers, cpu), device, bundle, options)
    }

    /// An executor for a host side that may serve other executors too.
    pub fn sharing(host: &Arc<Host>, device: &Device, bundle: &Bundle, options: &Options) -> Result<Self> {
        match options.backend {
            Backend::Auto | Backend::Cpu => Err(Error::Input(format!("{} is not a GPU backend", options.backend))),
            Backend::Hybrid if host.cpu().is_none() => Err(no_cpu()),
            _ => check_options(options),
        }?;
        if device.info().unproven {
            self_check::run(device, bundle, &host.layers, options)?;
        }
        Self::unchecked(host, device, bundle, options)
    }

    fn unchecked(host: &Arc<Host>, device: &Device, bundle: &Bundle, options: &Options) -> Result<Self> {
        let (mut problems, mut kinds) = (Vec::new(), Vec::new());
        for records in &host.layers {
            let problem = Problem { layer: records.spec.clone(), precision: options.precision };
            let known = problems.iter().position(|known| *known == problem);
            kinds.push(known.unwrap_or(problems.len()));
            if known.is_none() {
                problems.push(problem);
            }
        }
        let widest = problems.iter().max_by_key(|problem| problem.layer.experts);
        let kernels = StepKernels::new(device, bundle, widest.ok_or(Error::Input("there is no layer to run".into()))?)?;
        let load = |problem| DecodeKernels::new(device, bundle, problem, options.max_decode_tokens);
        let decode = problems.iter().map(load).collect::<Result<_>>()?;
        let prompts = Prompts::new(device, bundle, &problems, &host.layers, options)?;
        let packed = PackedRoutes::new(device)?;

        let (weights, proved) = if options.backend == Backend::Gpu {
            let ((layers, note), mut proved) =
                (Resident::load(&kernels, host, options)?, proof::choose(&kernels, None)?);
            proved.fallbacks.extend(note);
            (Weights::Resident(layers), proved)
        } else {
            let (cached, proved) = Cached::new(&kernels, host, &kinds, options)?;
            (Weights::Cached(Box::new(cached)), proved)
        };
        Ok(Self {
            kernels,
            host: host.clone(),
            kinds,
            decode,
            max_decode_tokens: options.max_decode_tokens,
            prompts,
            packed,
            weights,
            proved,
            order: StepOrder::new(device)?,
            submitted: None,
            own_stream: Arc::new(device.stream()?),
            guesses: device.allocate(size_of::<i32>() * MOST_GUESSES as usize)?,
            buffers: None,
        })
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub fn device(&self) -> &Device {
        &self.kernels.device
    }

    /// Starts a step on both processors. Other work may follow on the stream before [`Self::finish`]. An error of an
    /// earlier step that has not been returned yet is returned instead.
    ///
    /// # Safety
    ///
    /// The step's arrays hold what it says, and stay as they are until the stream has done `finish`'s work. They and
    /// the executor outlive that, in every replay if it is captured. No replay overlaps another step of this executor.
    pub unsafe fn submit(&mut self, layer: usize, step: &DeviceStep, stream: &Stream) -> Result<()> {
        // SAFETY: the two have one contract.
        unsafe { self.submit_strided(layer, &Step::from(*step), stream) }
    }

    /// # Safety
    ///
    /// As for [`Self::submit`].
    pub unsafe fn submit_strided(&mut self, layer: usize, step: &Step, stream: &Stream) -> Result<()> {
        self.check_is_finished()?;
        self.check()?;
        step.check_for_gpu(self.records(layer)?.spec.hidden)?;
        self.proved.admit(stream)?;
        self.order.begin(stream)?;
        // SAFETY: the step has been checked, and the caller vouches for its memory.
        let started = unsafe {
            match step.tokens {
                0 => Ok(None),
                _ if step.is_contiguous() => self.start(layer, &step.arrays(), step.threads, stream),
                _ => self.start_packed(layer, step, stream),
            }
        };
        // What was enqueued before a failure uses the buffers too.
        let rest = started.inspect_err(|_| drop(self.order.end(stream)))?;
        self.submitted = Some(Submitted { layer, stream: stream.raw(), rest });
        Ok(())
    }

    pub fn check_is_finished(&self) -> Result<()> {
        let unfinished = |_| Err(Error::Input("the previous step was submitted but not finished".into()));
        self.submitted.as_ref().map_or(Ok(()), unfinished)
    }

    /// Chunks of like size leave no short one, which would take other kernels than the rest.
    unsafe fn start_packed(&mut self, layer: usize, step: &Step, stream: &Stream) -> Result<Option<DeviceStep>> {
        let (hidden, chunks) =
            (self.host.layers[layer].spec.hidden, step.tokens.div_ceil(packing::MOST_ROUTES / step.top_k));
        let mut rest = None;
        for number in 0..chunks {
            let chunk = step.chunk(step.tokens * number / chunks..step.tokens * (number + 1) / chunks, hidden);
            // SAFETY: the chunk lies within the caller's arrays and fits the packed ones, whose last reader is before it.
            unsafe {
                self.combine(layer, rest, stream)?;
                let packed = self.packed.pack(&self.kernels, stream, &chunk)?;
                rest = self.start(layer, &packed, step.threads, stream)?;
            }
        }
        Ok(rest)
    }

    /// Returns the chunk that is yet to be combined.
    unsafe fn start(
        &mut self,
        layer: usize,
        step: &DeviceStep,
        threads: Threads,
        stream: &Stream,
    ) -> Result<Option<DeviceStep>> {
        let (records, kind) = (&self.host.layers[layer], self.kinds[layer]);
        let prompts = self.prompts.as_mut().filter(|_| step.tokens > self.max_decode_tokens);
        // SAFETY: the caller vouches for the step; the weights are this executor's own.
        unsafe {
            match (&self.weights, prompts) {
                _ if step.top_k == 0 => {
                    stream.fill(step.y.address, 0, step.tokens * records.spec.hidden * step.y.dtype.bytes())?;
                }
                (Weights::Resident(layers), prompts) => {
                    let work = ExpertWork {
                        step: *step,
                        records: layers[layer].address(),
                        present: records.owned.clone(),
                        id_limit: records.spec.experts,
                        fault: self.kernels.fault_word(),
                        per_route: false,
                    };
                    match prompts {
                        Some(prompts) => prompts.run_resident(stream, kind, &work)?,
                        None => self.decode[kind].enqueue(stream, &work)?,
                    }
                }
                (Weights::Cached(cached), Some(prompts)) if !stream.is_capturing()? => {
                    // The host plans the copies from what the cache holds. A failed step may have left rubbish in a
                    // slot, or a worker holding the CPU.
                    stream.synchronize()?;
                    cached.check()?;
                    prompts.stream(stream, (kind, layer), &self.host, cached, step, threads)?;
                }
                (Weights::Cached(cached), _) => return cached.submit(stream, layer, step, &self.decode[kind], threads),
            }
        }
        Ok(None)
    }

    /// Completes the submitted step: `y` is ready for what follows on the stream.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`], on the same stream.
    pub unsafe fn finish(&mut self, stream: &Stream) -> Result<()> {
        let Submitted { layer, rest, .. } =
            self.submitted.take().ok_or_else(|| Error::Input("no step has been submitted".into()))?;
        // SAFETY: the chunk is the one that was started on this stream.
        let combined = unsafe { self.combine(layer, rest, stream) };
        combined.and(self.order.end(stream))
    }

    /// `rest` is what [`Self::start`] last returned.
    unsafe fn combine(&self, layer: usize, rest: Option<DeviceStep>, stream: &Stream) -> Result<()> {
        match (rest, &self.weights) {
            // SAFETY: the cache returned this chunk.
            (Some(step), Weights::Cached(cached)) => unsafe { cached.finish(stream, layer, &step) },
            _ => Ok(()),
        }
    }

    /// Runs a step whose arrays are in host memory, and waits for it.
    pub fn run_host(&mut self, layer: usize, step: &HostStep, y: &mut [f32]) -> Result<()> {
        let (tokens, top_k) = step.shape(&self.records(layer)?.spec)?;
        if y.len() != step.x.len() {
            return Err(Error::Input(format!("the output has {} values, and needs {}", y.len(), step.x.len())));
        }
        let buffers = match self.buffers.take().filter(|buffers| buffers.holds(step)) {
            Some(buffers) => buffers,
            None => StepBuffers::new(self.device(), step.x.len(), step.ids.len())?,
        };
        let (stream, on_device) = (self.own_stream.clone(), buffers.step(tokens, top_k));
        // SAFETY: the buffers and the slices outlive the wait, which follows a failure too.
        let enqueued = unsafe {
            buffers
                .send(&stream, step)
                .and_then(|()| self.submit(layer, &on_device, &stream))
                .and_then(|()| self.finish(&stream))
                .and_then(|()| buffers.receive(&stream, y))
        };
        let waited = stream.synchronize();
        self.buffers = Some(buffers);
        enqueued.and(waited.map_err(Error::from)).and(self.check())
    }

    /// Returns what went wrong in the steps that the GPU has run so far. A CPU worker's failure is final.
    pub fn check(&self) -> Result<()> {
        if let Weights::Cached(cached) = &self.weights {
            cached.check()?;
        }
        self.kernels.take_fault()
    }

    /// Gives the cache another size, and fills it with the experts used most. No replay may be running, and graphs must
    /// be captured again: a replay of an older one touches no slot and is reported.
    pub fn resize(&mut self, size: CacheSize) -> Result<()> {
        if self.submitted.is_some() {
            return Err(Error::Input("the cache cannot be resized between submit and finish".into()));
        }
        self.order.synchronize()?;
        self.cached()?.slots.resize(size)
    }

    /// From now on, the CPU's share of every step is computed on that step's threads while it is submitted, which blocks.
    /// Our own threads then sleep. Returns false, and changes nothing, if the CPU has no share, or if the experts are on
    /// disk, where reads must start as soon as they are guessed.
    #[doc(hidden)]
    pub fn take_turns(&mut self) -> Result<bool> {
        self.check_is_finished()?;
        self.order.synchronize()?;
        self.check()?;
        let Weights::Cached(cached) = &mut self.weights else { return Ok(false) };
        let Some(sharing) = cached.policy.sharing.as_mut().filter(|_| !self.host.is_on_disk()) else {
            return Ok(false);
        };
        sharing.leave_to_caller();
        (self.proved.wait, self.proved.capturable) = (Some(Wait::Host), false);
        Ok(true)
    }

    /// How often each layer's experts have been routed to, for [`Options::usage`].
    pub fn uses(&mut self) -> Result<Vec<Vec<u64>>> {
        self.cached()?.slots.uses()
    }

    /// Starts the self-tuning split from a measured share of the misses for the link.
    pub fn start_split(&mut self, fetch_fraction: f64) -> Result<()> {
        self.cached()?.policy.sharing.iter().try_for_each(|sharing| sharing.start_from(fetch_fraction))
    }

    fn cached(&mut self) -> Result<&mut Cached> {
        match &mut self.weights {
            Weights::Cached(cached) => Ok(cached),
            Weights::Resident(_) => Err(Error::Input("the gpu backend has no cache: every expert is resident".into())),
        }
    }

    fn records(&self, layer: usize) -> Result<&Arc<Records>> {
        let layers = &self.host.layers;
        layers.get(layer).ok_or_else(|| Error::Input(format!("no layer {layer} among {}", layers.len())))
    }
}

/// Checks the options that only the GPU uses.
pub fn check_options(options: &Options) -> Result<()> {
    let Options { max_decode_tokens, fetch_fraction, deadline_ms, .. } = *options;
    if !(1..=MOST_DECODE_TOKENS).contains(&max_decode_tokens) {
        return Err(Error::Input(format!(
            "max_decode_tokens is {max_decode_tokens}; the limit is 1 to {MOST_DECODE_TOKENS}"
        )));
    }
    if let Some(fraction) = fetch_fraction.filter(|fraction| !(0.0..=1.0).contains(fraction)) {
        return Err(Error::Input(format!("the fetch fraction is {fraction}; it must be from 0 to 1")));
    }
    if deadline_ms == 0 {
        return Err(Error::Input("the deadline must be at least 1 ms".into()));
    }
    Ok(())
}
