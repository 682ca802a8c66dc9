//! A loaded model: the type that engines call.

use std::ffi::c_void;
use std::sync::Arc;

use ftgen_checkpoint::{MemoryTensor, Router};
use ftgen_core::os::process::forks;
use ftgen_core::output::{self, Inputs};

use crate::cpu::{CpuExecutor, Output};
use crate::gpu::GpuExecutor;
use crate::gpu::cache::sizing::CacheSize;
use crate::host_cache::HostCache;
use crate::load::{self, Progress};
use crate::setup::Setup;
use crate::store::Records;
use crate::trace::Recorder;
use crate::{
    Bundle, DeviceArray, DeviceStep, Error, HostStep, Layer, Model, Options, Report, Result, Statistics, Step, Threads,
};

/// A model's expert layers, loaded and ready to run. Instances share nothing, so a process may hold several.
pub struct Experts {
    engine: Engine,
    layers: Vec<Layer>,
    records: Vec<Arc<Records>>,
    routers: Vec<Option<Arc<Router>>>,
    uses_routers: bool,
    /// The part of the report that never changes.
    report: Report,
    steps: u64,
    tokens: u64,
    model_files: Inputs,
    trace: Option<Recorder>,
}

enum Engine {
    Cpu(Box<CpuExecutor>, Option<Box<HostCache>>),
    Gpu(OnGpu),
}

/// Neither the driver nor the executor's threads survive a fork, so a child must not even free them.
struct OnGpu {
    executor: Option<Box<GpuExecutor>>,
    forks: u32,
}

impl OnGpu {
    fn get(&mut self) -> Result<&mut GpuExecutor> {
        let forked = "the experts were loaded on a GPU before a fork, which its driver does not survive; start the \
                      process with `spawn`, and load them there";
        self.executor.as_deref_mut().filter(|_| self.forks == forks()).ok_or_else(|| Error::Unavailable(forked.into()))
    }
}

impl Drop for OnGpu {
    fn drop(&mut self) {
        if self.forks != forks() {
            std::mem::forget(self.executor.take());
        }
    }
}

impl Experts {
    /// Reads the model's experts, to run them with a bundle that `ftgen build` made for it.
    ///
    /// ```no_run
    /// use ftgen_runtime::{Bundle, Experts, HostStep, Model, Options};
    ///
    /// let model = Model::open("model.gguf")?;
    /// let mut experts = Experts::load(&model, &Bundle::open("kernels")?, &Options::default())?;
    /// let (x, mut y) = (vec![0.5; 2048], vec![0.0; 2048]);
    /// experts.forward(0, &HostStep { x: &x, ids: &[3, 17], weights: &[0.6, 0.4] }, &mut y)?;
    /// # Ok::<(), ftgen_runtime::Error>(())
    /// ```
    pub fn load(model: &Model, bundle: &Bundle, options: &Options) -> Result<Self> {
        Self::load_with_progress(model, bundle, options, &|_| {})
    }

    /// [`Experts::load`], calling `progress` from the threads that read the weights.
    pub fn load_with_progress(
        model: &Model,
        bundle: &Bundle,
        options: &Options,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self> {
        Self::load_for(Setup::choose(model, options, Some(bundle))?, model, bundle, progress)
    }

    #[doc(hidden)]
    pub fn load_for(
        setup: Setup,
        model: &Model,
        bundle: &Bundle,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self> {
        let numbers = model.chosen_layers(&setup.asked)?.into_iter().map(|layer| layer.number);
        let layers = numbers.zip(load::records(model, &setup.options(), progress)?).collect();
        Ok(Self { model_files: model.checkpoint.own_files(), ..Self::assemble(setup, layers, bundle)? })
    }

    /// `layers` holds (number, records), in rising order.
    #[doc(hidden)]
    pub fn assemble(setup: Setup, layers: Vec<(usize, Arc<Records>)>, bundle: &Bundle) -> Result<Self> {
        let options = &setup.options();
        let (layers, records): (Vec<_>, Vec<_>) =
            layers.into_iter().map(|(number, records)| (Layer::new(number, &records.spec), records)).unzip();
        let mut report = Report {
            backend: options.backend,
            precision: options.precision,
            host_bytes: records.iter().map(|records| records.bytes().len() as u64).sum(),
            fallbacks: setup.fallbacks.clone(),
            ..Report::default()
        };
        let cpu_options = if setup.device.is_some() { GpuExecutor::cpu_options(options)? } else { options.clone() };
        let cpu = setup.uses_cpu().then(|| CpuExecutor::new(bundle, &cpu_options)).transpose()?;
        if let Some(cpu) = &cpu {
            (report.isa, report.threads) = (Some(cpu.tier().name().to_owned()), cpu.threads());
            report.cores = std::collections::BTreeSet::from_iter(cpu.seating().cpus.concat()).into_iter().collect();
            report.fallbacks.extend(cpu.notes().iter().cloned().chain(crate::memory::huge_page_note()));
        }
        let engine = match (setup.device, cpu) {
            (None, Some(cpu)) => {
                let cache = |budget| HostCache::new(&records, budget, &cpu.seating().nodes, options.deadline());
                let cache = options.host_bytes.map(cache).transpose()?.flatten();
                if let Some(cache) = &cache {
                    let note = cache.note(std::mem::replace(&mut report.host_bytes, cache.bytes()));
                    if setup.asked.host_bytes.is_none() {
                        tracing::warn!("{note}");
                    }
                    report.fallbacks.push(note);
                }
                Engine::Cpu(Box::new(cpu), cache.map(Box::new))
            }
            (Some(device), cpu) => {
                let mut gpu = GpuExecutor::new(&device, bundle, records.clone(), cpu, options)?;
                setup.decided.fetch_fraction.map_or(Ok(()), |fraction| gpu.start_split(fraction))?;
                Engine::Gpu(OnGpu { executor: Some(Box::new(gpu)), forks: forks() })
            }
            _ => return Err(Error::Input(format!("the backend {} needs a GPU", report.backend))),
        };
        let trace = options.trace.as_deref().map(|path| Recorder::new(path, &layers)).transpose()?;
        let routers = records.iter().map(|records| records.router.clone()).collect();
        Ok(Self {
            engine,
            layers,
            records,
            routers,
            uses_routers: options.guesses(),
            report,
            steps: 0,
            tokens: 0,
            model_files: Inputs::default(),
            trace,
        })
    }

    /// The loaded layers, in rising order of their numbers.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The loaded layer with this number.
    pub fn layer(&self, number: usize) -> Result<&Layer> {
        Ok(&self.layers[self.index_of(number)?])
    }

    fn index_of(&self, number: usize) -> Result<usize> {
        let found = self.layers.binary_search_by_key(&number, |layer| layer.number);
        found.map_err(|_| Error::Input(format!("layer {number} has no experts, or was not loaded")))
    }

    /// Writes each token's weighted sum over its experts to `y`, `[tokens, hidden]`. It takes host memory on every
    /// backend, and any number of tokens.
    pub fn forward(&mut self, layer: usize, step: &HostStep, y: &mut [f32]) -> Result<()> {
        self.forward_on(Threads::default(), layer, step, y)
    }

    /// [`Experts::forward`] on some of the instance's threads, or on an engine's. Only the `cpu` backend heeds them.
    pub fn forward_on(&mut self, threads: Threads, layer: usize, step: &HostStep, y: &mut [f32]) -> Result<()> {
        let index = self.index_of(layer)?;
        if y.len() != step.x.len() {
            return Err(Error::Input(format!("y has {} values, and x has {}", y.len(), step.x.len())));
        }
        match &mut self.engine {
            Engine::Cpu(cpu, cache) => {
                let cache = cache.as_deref_mut().map(|cache| (cache, index));
                cpu.run_from(cache, threads, &self.records[index], step, Output::Tokens(y))?
            }
            Engine::Gpu(gpu) => gpu.get()?.run_host(index, step, y)?,
        }
        let tokens = y.len() / self.layers[index].hidden;
        self.record(index, step.x, step.ids, step.ids.len() / tokens.max(1));
        self.count(tokens);
        Ok(())
    }

    /// [`Experts::forward`] for arrays of any type and stride, in host memory.
    ///
    /// # Safety
    ///
    /// The arrays have the step's shapes. During the call, nothing else uses `y` or writes the others.
    pub unsafe fn run(&mut self, layer: usize, step: &Step) -> Result<()> {
        let Layer { hidden, experts, .. } = *self.layer(layer)?;
        // SAFETY: the caller vouches for the arrays.
        unsafe { step.on_host(hidden, experts, |host, y| self.forward_on(step.threads, layer, host, y)) }
    }

    /// [`Experts::start`] for contiguous arrays.
    ///
    /// # Safety
    ///
    /// As for [`Experts::start`].
    pub unsafe fn submit(&mut self, layer: usize, step: &DeviceStep, stream: *mut c_void) -> Result<()> {
        // SAFETY: the two have one contract.
        unsafe { self.start(layer, &Step::from(*step), stream) }
    }

    /// Starts a step whose arrays are in GPU memory, on the caller's CUDA or HIP stream. Follow it with
    /// [`Experts::wait`]; what the caller puts on the stream in between, such as a shared expert, overlaps the CPU's
    /// share. A decode step allocates nothing, never blocks the host, and can be captured in a graph.
    ///
    /// Steps may come on different streams: each waits for the one before.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this instance's context, or null. The arrays have the step's shapes and stay valid
    /// until the stream has passed the wait, in every replay. The instance does not see a graph's replays, so the caller
    /// keeps them from overlapping its other steps, and replays none after it is dropped or its cache resized.
    pub unsafe fn start(&mut self, layer: usize, step: &Step, stream: *mut c_void) -> Result<()> {
        let (index, is_traced) = (self.index_of(layer)?, self.trace.is_some());
        let Layer { hidden, experts, .. } = self.layers[index];
        let gpu = self.gpu()?;
        // SAFETY: the caller vouches for the stream, the arrays and the replays.
        let inputs = unsafe {
            let stream = gpu.device().adopt_stream(stream as usize);
            let inputs = is_traced.then(|| step.inputs_from_gpu(hidden, experts, &stream)).transpose()?;
            gpu.submit_strided(index, step, &stream)?;
            inputs
        };
        inputs.into_iter().for_each(|(x, ids)| self.record(index, &x, &ids, step.top_k));
        self.count(step.tokens);
        Ok(())
    }

    /// Adds a step to the trace, with what the next layer's router makes of its input.
    fn record(&mut self, index: usize, x: &[f32], ids: &[i32], top_k: usize) {
        let Some(trace) = &mut self.trace else { return };
        let next = self.layers.get(index + 1).filter(|next| next.hidden == self.layers[index].hidden);
        let guess = |(next, router): (&Layer, &Arc<Router>)| {
            (x.chunks(next.hidden).flat_map(|x| router.choose(x, next.top_k)).collect::<Vec<_>>(), next.top_k)
        };
        let guesses = next.and_then(|next| Some((next, self.routers[index + 1].as_ref()?))).map(guess);
        trace.add(index, (ids, top_k), guesses.as_ref().map(|(ids, each)| (&ids[..], *each)));
    }

    /// Whether [`Experts::set_router`] would change anything.
    #[doc(hidden)]
    pub fn uses_routers(&self) -> bool {
        self.uses_routers
    }

    fn count(&mut self, tokens: usize) {
        self.steps += 1;
        self.tokens += tokens as u64;
    }

    /// Makes the stream wait for the submitted step and complete its `y`.
    ///
    /// # Safety
    ///
    /// `stream` is the one on which the step was started.
    pub unsafe fn wait(&mut self, stream: *mut c_void) -> Result<()> {
        let gpu = self.gpu()?;
        // SAFETY: the caller's promise.
        unsafe { gpu.finish(&gpu.device().adopt_stream(stream as usize)) }
    }

    /// Gives a layer its router, where the model had none or the engine has a better one. The tensors are named as in a
    /// checkpoint, such as `blk.3.ffn_gate_inp.weight`, and are f32, f16 or bf16. Do not call it during a capture.
    pub fn set_router(&mut self, layer: usize, tensors: Vec<MemoryTensor>) -> Result<()> {
        let index = self.index_of(layer)?;
        let Layer { experts, hidden, .. } = self.layers[index];
        let absent =
            || Error::Input(format!("no tensor is a router's weights: floats of the shape [{experts}, {hidden}]"));
        let router = Router::from_tensors(tensors, &self.records[index].spec)?.ok_or_else(absent)?;
        if let Engine::Gpu(gpu) = &mut self.engine {
            gpu.get()?.set_router(index, &router)?;
        }
        self.routers[index] = Some(Arc::new(router));
        Ok(())
    }

    /// Says which experts the next step, which is of this layer, is likely to route to, the likeliest first. The first 32
    /// count, and any id is harmless. From then on the layer's router makes no guesses of its own.
    pub fn prefetch(&mut self, layer: usize, ids: &[i32]) -> Result<()> {
        let index = self.index_of(layer)?;
        match &mut self.engine {
            Engine::Gpu(gpu) => gpu.get()?.prefetch_host(index, ids),
            Engine::Cpu(..) => Ok(()),
        }
    }

    /// [`Experts::prefetch`] for `count` ids in GPU memory, on the caller's stream. It can be captured in a graph, and
    /// may come between the running step's start and its wait.
    ///
    /// # Safety
    ///
    /// As for [`Experts::start`].
    pub unsafe fn start_prefetch(
        &mut self,
        layer: usize,
        ids: DeviceArray,
        count: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        let index = self.index_of(layer)?;
        let gpu = self.gpu()?;
        // SAFETY: the caller's promise.
        unsafe { gpu.prefetch(index, ids, count, &gpu.device().adopt_stream(stream as usize)) }
    }

    /// Reports a fault of the GPU steps that have finished: an id out of range, or a worker that missed its deadline.
    pub fn check(&mut self) -> Result<()> {
        if let Engine::Gpu(gpu) = &mut self.engine { gpu.get()?.check() } else { Ok(()) }
    }

    /// Changes how many experts the GPU cache holds, between steps. The weights are not read again.
    pub fn resize_cache(&mut self, slots: usize) -> Result<()> {
        self.gpu()?.resize(CacheSize::Slots(slots))
    }

    /// Writes how often the GPU cache has seen each expert routed to, for [`Options::usage`].
    pub fn save_usage(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        let output = output::Output::new(path.as_ref(), &self.model_files)?;
        self.gpu()?.save_usage(output)
    }

    /// With a GPU, it reads the cache's counters: do not call it while a stream is being captured.
    pub fn report(&mut self) -> Result<Report> {
        let mut report = Report { steps: self.steps, ..self.report.clone() };
        match &mut self.engine {
            Engine::Cpu(_, cache) => report.disk = cache.as_deref().map(HostCache::report),
            Engine::Gpu(gpu) => report.fallbacks.append(&mut report.gpu.insert(gpu.get()?.report()?).fallbacks),
        }
        Ok(report)
    }

    /// The counters of the report. Like it, it must not be called while a stream is being captured.
    pub fn statistics(&mut self) -> Result<Statistics> {
        let cache = self.report()?.gpu.map(|gpu| gpu.total).unwrap_or_default();
        let (hits, misses, fetched) = (cache.active - cache.missing, cache.missing, cache.fetched);
        Ok(Statistics { steps: self.steps, tokens: self.tokens, hits, misses, fetched })
    }

    #[doc(hidden)]
    pub fn gpu(&mut self) -> Result<&mut GpuExecutor> {
        match &mut self.engine {
            Engine::Gpu(gpu) => gpu.get(),
            Engine::Cpu(..) => Err(no_gpu()),
        }
    }
}

fn no_gpu() -> Error {
    Error::Input("the backend cpu has no GPU: call `forward` with host memory, or load with another backend".into())
}
