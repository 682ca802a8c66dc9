//! A loaded model: the type that engines call.

use std::ffi::c_void;
use std::sync::Arc;

use ftgen_checkpoint::{MemoryTensor, Router};
use ftgen_core::abi::ahead::MOST_GUESSING_TOKENS;
use ftgen_core::output::{self, Inputs};

use crate::cpu::{CpuExecutor, Output};
use crate::gpu::GpuExecutor;
use crate::gpu::cache::sizing::CacheSize;
use crate::gpu::cards::Cards;
use crate::gpu::host::Host;
use crate::host_cache::HostCache;
use crate::load::{self, Progress};
use crate::setup::Setup;
use crate::store::Records;
use crate::trace::Recorder;
use crate::{
    Bundle, CacheStats, DeviceArray, DeviceStep, Error, HostStep, Layer, Model, Options, Report, Result, Statistics,
    Step, Threads,
};

/// A model's expert layers, loaded and ready to run. Instances share nothing, so a process may hold several.
pub struct Experts {
    engine: Engine,
    layers: Vec<Layer>,
    records: Vec<Arc<Records>>,
    routers: Vec<Option<Arc<Router>>>,
    uses_routers: bool,
    looks_ahead: bool,
    /// For each layer, whether the engine guesses for it.
    is_prefetched: Vec<bool>,
    /// The part of the report that never changes.
    report: Report,
    steps: u64,
    tokens: u64,
    model_files: Inputs,
    trace: Option<Recorder>,
}

enum Engine {
    Cpu(Box<CpuExecutor>, Option<Box<HostCache>>),
    Gpu(Cards),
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
        let cpu_options = if setup.device().is_some() { GpuExecutor::cpu_options(options)? } else { options.clone() };
        let cpu = setup.uses_cpu().then(|| CpuExecutor::new(bundle, &cpu_options)).transpose()?;
        if let Some(cpu) = &cpu {
            (report.isa, report.threads) = (Some(cpu.tier().name().to_owned()), cpu.threads());
            report.cores = std::collections::BTreeSet::from_iter(cpu.seating().cpus.concat()).into_iter().collect();
            report.fallbacks.extend(cpu.notes().iter().cloned().chain(crate::memory::huge_page_note()));
        }
        let nodes = cpu.as_ref().map_or(&[][..], |cpu| &cpu.seating().nodes);
        let cache = |budget| HostCache::new(&records, budget, nodes, options.deadline());
        let disk = options.host_bytes.map(cache).transpose()?.flatten();
        if let Some(cache) = &disk {
            let note = cache.note(std::mem::replace(&mut report.host_bytes, cache.bytes()));
            if setup.asked.host_bytes.is_none() {
                tracing::warn!("{note}");
            }
            report.fallbacks.push(note);
        }
        let engine = match (setup.device(), cpu) {
            (None, Some(cpu)) => Engine::Cpu(Box::new(cpu), disk.map(Box::new)),
            (Some(_), cpu) => Engine::Gpu(Cards::new(&setup, bundle, &Host::with_disk(records.clone(), cpu, disk))?),
            _ => return Err(Error::Input(format!("the backend {} needs a GPU", report.backend))),
        };
        let trace = options.trace.as_deref().map(|path| Recorder::new(path, &layers)).transpose()?;
        let is_prefetched = vec![false; layers.len()];
        let routers = records.iter().map(|records| records.router.clone()).collect();
        Ok(Self {
            engine,
            layers,
            records,
            routers,
            uses_routers: options.guesses(),
            looks_ahead: options.look_ahead,
            is_prefetched,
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
            Engine::Gpu(cards) => cards.for_step(index).and_then(|(gpu, index)| gpu.run_host(index, step, y))?,
        }
        let tokens = y.len() / self.layers[index].hidden;
        self.read_ahead(index, step.x);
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
    /// `stream` is a live stream of the context of the layer's GPU, or null. The arrays have the step's shapes and stay valid
    /// until the stream has passed the wait, in every replay. The instance does not see a graph's replays, so the caller
    /// keeps them from overlapping its other steps, and replays none after it is dropped or its cache resized.
    pub unsafe fn start(&mut self, layer: usize, step: &Step, stream: *mut c_void) -> Result<()> {
        let (index, is_traced) = (self.index_of(layer)?, self.trace.is_some());
        let Layer { hidden, experts, .. } = self.layers[index];
        let (gpu, own_index) = self.cards()?.for_step(index)?;
        // SAFETY: the caller vouches for the stream, the arrays and the replays.
        let inputs = unsafe {
            let stream = gpu.device().adopt_stream(stream as usize);
            let inputs = is_traced.then(|| step.inputs_from_gpu(hidden, experts, &stream)).transpose()?;
            gpu.submit_strided(own_index, step, &stream)?;
            inputs
        };
        inputs.into_iter().for_each(|(x, ids)| self.record(index, &x, &ids, step.top_k));
        self.count(step.tokens);
        Ok(())
    }

    /// What the next layer's router makes of each of a layer's tokens, and how many experts that is for each.
    fn guess(&self, index: usize, x: &[f32]) -> Option<(Vec<i32>, usize)> {
        let next = self.layers.get(index + 1).filter(|next| next.hidden == self.layers[index].hidden)?;
        let router = self.routers[index + 1].as_ref()?;
        Some((x.chunks(next.hidden).flat_map(|x| router.choose(x, next.top_k)).collect(), next.top_k))
    }

    /// On the `cpu` backend, starts the next layer's reads from disk.
    fn read_ahead(&mut self, index: usize, x: &[f32]) {
        let is_wanted = self.looks_ahead && self.is_prefetched.get(index + 1) == Some(&false);
        if !is_wanted || !matches!(self.engine, Engine::Cpu(_, Some(_))) {
            return;
        }
        let first_tokens = &x[..x.len().min(MOST_GUESSING_TOKENS as usize * self.layers[index].hidden)];
        if let (Some((guesses, _)), Engine::Cpu(_, Some(disk))) = (self.guess(index, first_tokens), &mut self.engine) {
            disk.expect(index + 1, guesses.into_iter().map(|id| id as usize));
        }
    }

    fn record(&mut self, index: usize, x: &[f32], ids: &[i32], top_k: usize) {
        let guesses = self.trace.as_ref().and_then(|_| self.guess(index, x));
        let guesses = guesses.as_ref().map(|(ids, each)| (&ids[..], *each));
        self.trace.iter_mut().for_each(|trace| trace.add(index, (ids, top_k), guesses));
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
        if let Engine::Gpu(cards) = &mut self.engine {
            cards.of(index).and_then(|(gpu, index)| gpu.set_router(index, &router))?;
        }
        self.routers[index] = Some(Arc::new(router));
        Ok(())
    }

    /// Says which experts the next step, which is of this layer, is likely to route to, the likeliest first. The first 32
    /// count, and any id is harmless. From then on the layer's router makes no guesses of its own.
    pub fn prefetch(&mut self, layer: usize, ids: &[i32]) -> Result<()> {
        let index = self.index_of(layer)?;
        self.is_prefetched[index] = true;
        match &mut self.engine {
            Engine::Gpu(cards) => return cards.of(index).and_then(|(gpu, index)| gpu.prefetch_host(index, ids)),
            Engine::Cpu(_, Some(disk)) if self.looks_ahead => disk.expect(index, ids.iter().map(|&id| id as usize)),
            Engine::Cpu(..) => {}
        }
        Ok(())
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
        let (gpu, index) = self.cards()?.of(index)?;
        // SAFETY: the caller's promise.
        unsafe { gpu.prefetch(index, ids, count, &gpu.device().adopt_stream(stream as usize)) }
    }

    /// Reports a fault of the GPU steps that have finished: an id out of range, or a worker that missed its deadline.
    pub fn check(&mut self) -> Result<()> {
        let Engine::Gpu(cards) = &mut self.engine else { return Ok(()) };
        cards.all()?.iter().try_for_each(GpuExecutor::check)
    }

    /// Changes how many experts each GPU's cache holds, between steps. The weights are not read again.
    pub fn resize_cache(&mut self, slots: usize) -> Result<()> {
        self.cards()?.all()?.iter_mut().try_for_each(|gpu| gpu.resize(CacheSize::Slots(slots)))
    }

    /// Writes how often the GPU cache has seen each expert routed to, for [`Options::usage`].
    pub fn save_usage(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        let output = output::Output::new(path.as_ref(), &self.model_files)?;
        self.cards()?.save_usage(output)
    }

    /// With a GPU, it reads the cache's counters: do not call it while a stream is being captured.
    pub fn report(&mut self) -> Result<Report> {
        let mut report = Report { steps: self.steps, ..self.report.clone() };
        match &mut self.engine {
            Engine::Cpu(_, cache) => report.disk = cache.as_deref().map(HostCache::report),
            Engine::Gpu(cards) => {
                report.other_gpus = cards.reports()?;
                report.other_gpus.iter_mut().for_each(|gpu| report.fallbacks.append(&mut gpu.fallbacks));
                report.gpu = Some(report.other_gpus.remove(0));
                report.disk = cards.host()?.disk().map(|disk| disk.report());
            }
        }
        Ok(report)
    }

    /// The counters of the report. Like it, it must not be called while a stream is being captured.
    pub fn statistics(&mut self) -> Result<Statistics> {
        let report = self.report()?;
        let sum = |count: fn(CacheStats) -> u64| {
            report.gpu.iter().chain(&report.other_gpus).map(|gpu| count(gpu.total)).sum()
        };
        let (hits, misses, fetched) =
            (sum(|own| own.active - own.missing), sum(|own| own.missing), sum(|own| own.fetched));
        Ok(Statistics { steps: self.steps, tokens: self.tokens, hits, misses, fetched })
    }

    /// The GPU that had the last step, or else the first.
    #[doc(hidden)]
    pub fn gpu(&mut self) -> Result<&mut GpuExecutor> {
        self.cards()?.latest()
    }

    #[doc(hidden)]
    pub fn cards(&mut self) -> Result<&mut Cards> {
        match &mut self.engine {
            Engine::Gpu(cards) => Ok(cards),
            Engine::Cpu(..) => Err(no_gpu()),
        }
    }
}

fn no_gpu() -> Error {
    Error::Input("the backend cpu has no GPU: call `forward` with host memory, or load with another backend".into())
}
