//! Small models, their executors, and the CPU's answer to compare with.

use std::sync::Arc;

use ftgen_codegen::{Family, Key, Problem};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::driver::{Graph, Stream};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Backend, Bundle, DeviceStep, Options, Precision, Result};
use ftgen_testkit::gpu::Card;
use ftgen_testkit::layers::assert_same_bits;

pub const BACKENDS: [Backend; 3] = [Backend::Gpu, Backend::Offload, Backend::Hybrid];

/// Each expert has scales and biases of its own, which must follow it into its slot.
pub fn small_layer() -> LayerSpec {
    let mut layer = LayerSpec::uniform("nvfp4", [64, 32, 12, 4]).unwrap();
    layer.down.bias = true;
    layer
}

pub fn problem(layer: &LayerSpec) -> Problem {
    Problem { layer: layer.clone(), precision: Precision::Fast }
}

pub fn options(backend: Backend, slots: usize) -> Options {
    let mut options = Options::default();
    (options.backend, options.slots, options.threads, options.max_decode_tokens) = (backend, Some(slots), Some(2), 4);
    // The emulator's timings would make the self-tuning split leave one side idle.
    options.fetch_fraction = Some(0.5);
    // Without a workspace, steps past the four tokens run as chunks of the decode kernels, which these tests are of.
    options.workspace_bytes = Some(0);
    options
}

pub struct Rig<'a> {
    pub card: &'a Card,
    pub layers: Vec<Arc<Records>>,
    pub bundle: Bundle,
    pub cpu: CpuExecutor,
}

impl<'a> Rig<'a> {
    pub fn small(card: &'a Card) -> Self {
        Self::new(card, &vec![small_layer(); 3])
    }

    pub fn new(card: &'a Card, specs: &[LayerSpec]) -> Self {
        let layer =
            |(seed, spec): (usize, &LayerSpec)| ftgen::measure::synthetic_records(spec, seed as u64, 16).unwrap();
        Self::with_records(card, specs.iter().enumerate().map(layer).collect())
    }

    pub fn with_records(card: &'a Card, layers: Vec<Records>) -> Self {
        let mut keys = Vec::new();
        for problem in layers.iter().map(|layer| problem(&layer.spec)) {
            if !keys.iter().any(|key: &Key| key.problem == problem) {
                keys.extend(
                    card.keys(&Family::GPU, &problem).into_iter().filter(|key| key.family != Family::GpuPrefill),
                );
                keys.push(Key { family: Family::Cpu, problem, target: Tier::best().name().into() });
            }
        }
        let bundle = card.bundle(&keys);
        let mut written_arithmetic = options(Backend::Cpu, 0);
        written_arithmetic.reproducible = true;
        let cpu = CpuExecutor::new(&bundle, &written_arithmetic).unwrap();
        Self { card, layers: layers.into_iter().map(Arc::new).collect(), bundle, cpu }
    }

    pub fn executor(&self, options: &Options) -> Result<GpuExecutor> {
        let cpu = (options.backend == Backend::Hybrid).then(|| CpuExecutor::new(&self.bundle, options).unwrap());
        GpuExecutor::new(self.card.device(), &self.bundle, self.layers.clone(), cpu, options)
    }

    pub fn sample(&self, layer: usize, tokens: usize, seed: u64) -> Sample {
        Sample::new(&self.layers[layer].spec, tokens, seed)
    }

    pub fn on_cpu(&mut self, layer: usize, sample: &Sample) -> Vec<f32> {
        let mut y = vec![f32::NAN; sample.x.len()];
        self.cpu.run(&self.layers[layer], &sample.step(), Output::Tokens(&mut y)).unwrap();
        y
    }

    #[track_caller]
    pub fn assert_runs(&mut self, executor: &mut GpuExecutor, layer: usize, sample: &Sample) -> Vec<f32> {
        let mut y = vec![f32::NAN; sample.x.len()];
        executor.run_host(layer, &sample.step(), &mut y).unwrap();
        assert_same_bits(&y, &self.on_cpu(layer, sample), &format!("{:?}", executor.report().unwrap()));
        y
    }

    /// Every layer in turn, at batch sizes up to and past the executor's chunk.
    #[track_caller]
    pub fn assert_serves(&mut self, executor: &mut GpuExecutor) {
        for (seed, tokens) in [1, 1, 3, 1, 6, 2].into_iter().enumerate() {
            let layer = seed % self.layers.len();
            self.assert_runs(executor, layer, &self.sample(layer, tokens, seed as u64));
        }
    }
}

/// A caller with its own stream and arrays.
pub struct Engine {
    pub stream: Stream,
    pub buffers: StepBuffers,
    pub step: DeviceStep,
}

impl Engine {
    pub fn new(card: &Card, layer: &LayerSpec, tokens: usize) -> Self {
        let buffers = StepBuffers::new(card.device(), tokens * layer.hidden, tokens * layer.top_k).unwrap();
        Self { stream: card.device().stream().unwrap(), step: buffers.step(tokens, layer.top_k), buffers }
    }

    pub fn load(&self, sample: &Sample) {
        self.buffers.x.write(0, &sample.x).unwrap();
        self.buffers.ids.write(0, &sample.ids).unwrap();
        self.buffers.weights.write(0, &sample.weights).unwrap();
    }

    pub fn enqueue(&self, executor: &mut GpuExecutor, layer: usize) -> Result<()> {
        // SAFETY: the tests wait for the stream before they drop anything.
        unsafe { executor.submit(layer, &self.step, &self.stream).and_then(|()| executor.finish(&self.stream)) }
    }

    pub fn capture(&self, executor: &mut GpuExecutor, layer: usize) -> Result<Graph> {
        self.stream.capture(|| self.enqueue(executor, layer))
    }

    pub fn replay(&self, graph: &Graph, sample: &Sample) -> Vec<f32> {
        self.load(sample);
        // SAFETY: the wait follows.
        unsafe { self.stream.replay(graph) }.unwrap();
        self.output()
    }

    pub fn output(&self) -> Vec<f32> {
        self.stream.synchronize().unwrap();
        self.buffers.y.read().unwrap()
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("no error, where one about {cause:?} is due")).to_string();
    assert!(error.contains(cause), "{error:?} does not mention {cause:?}");
}
