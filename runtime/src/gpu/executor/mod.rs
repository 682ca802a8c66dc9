//! Runs layers on a GPU: the `gpu`, `offload` and `hybrid` backends.

mod cached;
mod host_step;
mod pinning;
mod prompts;
mod report;
mod self_check;
mod staging;

use std::sync::Arc;

use cached::Cached;
pub use cached::CpuHook;
pub use host_step::StepBuffers;
pub use pinning::Pinned;
use prompts::Prompts;
pub use report::GpuReport;

use super::cache::sizing::CacheSize;
use super::decode::DecodeKernels;
use super::driver::{Buffer, Device, Stream};
use super::handshake::proof::{self, Proved};
use super::step::StepKernels;
use crate::bundle::Problem;
use crate::cpu::CpuExecutor;
use crate::cpu::placement::Placement;
use crate::step::ExpertWork;
use crate::store::Records;
use crate::{Backend, Bundle, DeviceStep, Error, HostStep, Options, Result};

/// Keeps a chunk's counts within 32 bits.
const MOST_DECODE_TOKENS: usize = 4096;

pub struct GpuExecutor {
    kernels: StepKernels,
    /// The expert kernels of each distinct kind of layer.
    kinds: Vec<DecodeKernels>,
    prompts: Option<Prompts>,
    layers: Vec<Layer>,
    weights: Weights,
    proved: Proved,
    /// The step between `submit` and `finish`.
    submitted: Option<Submitted>,
    /// For `run_host`.
    own_stream: Arc<Stream>,
    buffers: Option<StepBuffers>,
}

struct Layer {
    records: Arc<Records>,
    kind: usize,
}

enum Weights {
    /// Each layer's owned records.
    Resident(Vec<Buffer>),
    Cached(Box<Cached>),
}

struct Submitted {
    layer: usize,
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
        match options.backend {
            Backend::Auto | Backend::Cpu => Err(Error::Input(format!("{} is not a GPU backend", options.backend))),
            Backend::Hybrid if cpu.is_none() => Err(Error::Input("the hybrid backend needs CPU kernels".into())),
            _ => check_options(options),
        }?;
        if device.info().unproven {
            self_check::run(device, bundle, &layers, options)?;
        }
        Self::unchecked(device, bundle, layers, cpu, options)
    }

    fn unchecked(
        device: &Device,
        bundle: &Bundle,
        layers: Vec<Arc<Records>>,
        cpu: Option<CpuExecutor>,
        options: &Options,
    ) -> Result<Self> {
        let mut problems = Vec::new();
        let mut classify = |records: Arc<Records>| {
            let problem = Problem { layer: records.spec.clone(), precision: options.precision };
            let kind = problems.iter().position(|known| *known == problem).unwrap_or(problems.len());
            problems.extend((kind == problems.len()).then_some(problem));
            Layer { records, kind }
        };
        let layers: Vec<_> = layers.into_iter().map(&mut classify).collect();
        let widest = problems.iter().max_by_key(|problem| problem.layer.experts);
        let kernels = StepKernels::new(device, bundle, widest.ok_or(Error::Input("there is no layer to run".into()))?)?;
        let load = |problem| DecodeKernels::new(device, bundle, problem, options.max_decode_tokens);
        let kinds = problems.iter().map(load).collect::<Result<_>>()?;
        let prompts = Prompts::new(device, bundle, &problems, &layers, options)?;

        let (weights, proved) = if options.backend == Backend::Gpu {
            let buffers = layers.iter().map(|layer| pinning::upload(device, &layer.records)).collect::<Result<_>>()?;
            (Weights::Resident(buffers), proof::choose(&kernels, None)?)
        } else {
            let cpu = cpu.filter(|_| options.backend == Backend::Hybrid);
            let (cached, proved) = Cached::new(&kernels, &layers, cpu, options)?;
            (Weights::Cached(Box::new(cached)), proved)
        };
        let own_stream = Arc::new(device.stream()?);
        Ok(Self { kernels, kinds, prompts, layers, weights, proved, submitted: None, own_stream, buffers: None })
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
    /// the executor outlive that, in every replay if it is captured. Steps of one executor never overlap.
    pub unsafe fn submit(&mut self, layer: usize, step: &DeviceStep, stream: &Stream) -> Result<()> {
        if self.submitted.is_some() {
            return Err(Error::Input("the previous step was submitted but not finished".into()));
        }
        self.check()?;
        step.check()?;
        self.proved.admit(stream)?;
        self.layer(layer)?;
        // SAFETY: the caller's promise.
        let rest = if step.tokens == 0 { None } else { unsafe { self.start(layer, step, stream) }? };
        self.submitted = Some(Submitted { layer, rest });
        Ok(())
    }

    /// Returns the chunk that is yet to be combined.
    unsafe fn start(&mut self, number: usize, step: &DeviceStep, stream: &Stream) -> Result<Option<DeviceStep>> {
        let layer @ Layer { records, kind } = &self.layers[number];
        let prompts = self.prompts.as_mut().filter(|prompts| step.tokens > prompts.decode_tokens);
        // SAFETY: the caller's promise; the weights are this executor's own.
        unsafe {
            match (&self.weights, prompts) {
                _ if step.top_k == 0 => {
                    stream.fill(step.y.address, 0, step.tokens * records.spec.hidden * step.y.dtype.bytes())?;
                }
                (Weights::Resident(buffers), prompts) => {
                    let work = ExpertWork {
                        step: *step,
                        records: buffers[number].ptr(),
                        present: records.owned.clone(),
                        id_limit: records.spec.experts,
                        fault: self.kernels.fault_word(),
                        per_route: false,
                    };
                    match prompts {
                        Some(prompts) => prompts.run_resident(stream, layer, &work)?,
                        None => self.kinds[*kind].enqueue(stream, &work)?,
                    }
                }
                (Weights::Cached(cached), Some(prompts)) if !stream.is_capturing()? => {
                    prompts.stream(stream, cached, number, layer, step)?;
                }
                (Weights::Cached(cached), _) => return cached.submit(stream, number, step, &self.kinds[*kind]),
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
        match (self.submitted.take(), &self.weights) {
            (None, _) => Err(Error::Input("no step has been submitted".into())),
            // SAFETY: the caller's promise.
            (Some(Submitted { layer, rest: Some(step) }), Weights::Cached(cached)) => unsafe {
                cached.finish(stream, layer, &step)
            },
            _ => Ok(()),
        }
    }

    /// Runs a step whose arrays are in host memory, and waits for it.
    pub fn run_host(&mut self, layer: usize, step: &HostStep, y: &mut [f32]) -> Result<()> {
        let (tokens, top_k) = step.shape(&self.layer(layer)?.records.spec)?;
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

    /// Gives the cache another size, and fills it with the experts used most. No step may be running, and graphs must
    /// be captured again: a replay of an older one touches no slot and is reported.
    pub fn resize(&mut self, size: CacheSize) -> Result<()> {
        if self.submitted.is_some() {
            return Err(Error::Input("the cache cannot be resized between submit and finish".into()));
        }
        self.cached()?.resize(size)
    }

    /// Writes how often each expert has been routed to, for [`Options::usage`].
    pub fn save_usage(&mut self, path: &std::path::Path) -> Result<()> {
        super::cache::usage::write(path, self.cached()?.uses()?)
    }

    /// Starts the self-tuning split from a measured share of the misses for the link.
    pub fn start_split(&mut self, fetch_fraction: f64) -> Result<()> {
        self.cached()?.start_split(fetch_fraction)
    }

    /// Lets tests and benchmarks disturb the CPU side.
    pub fn after_cpu_work(&mut self, hook: CpuHook) -> Result<()> {
        self.cached().map(|cached| cached.after_cpu_work(hook))
    }

    fn cached(&mut self) -> Result<&mut Cached> {
        match &mut self.weights {
            Weights::Cached(cached) => Ok(cached),
            Weights::Resident(_) => Err(Error::Input("the gpu backend has no cache: every expert is resident".into())),
        }
    }

    fn layer(&self, layer: usize) -> Result<&Layer> {
        self.layers.get(layer).ok_or_else(|| Error::Input(format!("no layer {layer} among {}", self.layers.len())))
    }
}

/// Checks the options that only the GPU uses.
pub fn check_options(options: &Options) -> Result<()> {
    let Options { max_decode_tokens, fetch_fraction, deadline_ms, .. } = *options;
    Err(Error::Input(if !(1..=MOST_DECODE_TOKENS).contains(&max_decode_tokens) {
        format!("max_decode_tokens is {max_decode_tokens}; the limit is 1 to {MOST_DECODE_TOKENS}")
    } else if let Some(fraction) = fetch_fraction.filter(|fraction| !(0.0..=1.0).contains(fraction)) {
        format!("the fetch fraction is {fraction}; it must be from 0 to 1")
    } else if deadline_ms == 0 {
        "the deadline must be at least 1 ms".into()
    } else {
        return Ok(());
    }))
}
