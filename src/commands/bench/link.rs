//! The GPU's side of `ftgen bench bw`: the link's ceilings, and real steps in which every route misses the cache.

use std::sync::Arc;

use anyhow::Result;
use ftgen_runtime::cpu::CpuExecutor;
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::driver::{Device, Graph, Stream, Transfer};
use ftgen_runtime::profile::{Bandwidth, Hardware, Overlap, Served};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Backend, Bundle, DeviceStep, Options};

use super::measure::{interleave, median};
use super::replay::Replay;

const COPY_BYTES: usize = 64 << 20;
/// Steps in a burst, which takes some milliseconds.
const STEPS: usize = 64;
const ROUNDS: usize = 5;

/// GB/s of plain copies between pinned memory and the card: [to it, from it].
pub fn ceilings(device: &Device) -> Result<[f64; 2]> {
    let (host, card, stream) = (device.pinned(COPY_BYTES)?, device.allocate(COPY_BYTES)?, device.stream()?);
    let ways = [
        Transfer::ToDevice { to: card.ptr(), from: host.host() },
        Transfer::ToHost { to: host.host(), from: card.ptr() },
    ];
    // SAFETY: both buffers have that size, and outlive the wait in `time`.
    let copy = |way: usize| Ok(stream.time(|| unsafe { stream.copy(ways[way], COPY_BYTES) })?.as_secs_f64());
    let seconds = interleave(ways.len(), ROUNDS, copy)?;
    Ok([0, 1].map(|way| COPY_BYTES as f64 / seconds[way] / 1e9))
}

/// What is needed to run one kind of layer on both processors.
pub struct Sides<'a> {
    pub device: &'a Device,
    pub gpu_bundle: &'a Bundle,
    pub cpu_bundle: &'a Bundle,
    pub options: &'a Options,
    pub layers: &'a [Arc<Records>],
}

/// Steps of one token that walk through the experts, past a cache too small to keep them.
struct Burst {
    graph: Option<Graph>,
    executor: GpuExecutor,
    buffers: StepBuffers,
    steps: Vec<(usize, DeviceStep)>,
    stream: Stream,
    experts: usize,
    /// The routes so far, so that each burst goes on to other experts.
    routed: usize,
}

impl Sides<'_> {
    pub fn measure(&self, cpu: &mut CpuExecutor) -> Result<Bandwidth> {
        let (spec, mut replay) = (&self.layers[0].spec, Replay::uniform(&self.layers[0].spec, 1));
        let gbps = |experts: f64, micros: f64| experts * spec.source_bytes() as f64 / micros / 1e3;
        // The link does not mind a warm cache, and pinning takes time.
        let mut fetching = Burst::new(self, &self.layers[..1], spec.top_k, None)?;
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let (cpu_alone, link_alone) = (replay.time(cpu, self.layers, STEPS)?, fetching.time(|| Ok(false))?);
            let mut cpu_steps = Vec::new();
            let link_shared = fetching.time(|| {
                cpu_steps.push(replay.step(cpu, self.layers, cpu_steps.len())?);
                Ok(true)
            })?;
            rounds.push([cpu_alone, link_alone, median(cpu_steps), link_shared]);
        }
        let (computed, fetched) = (spec.top_k as f64, fetching.misses()?);
        let rate = |experts, column: usize| gbps(experts, median(rounds.iter().map(|round| round[column])));
        let cpu_gbps = rate(computed, 0);
        drop(fetching);

        // One route a step, all left to the CPU: what its bytes do not explain is the step's fixed cost.
        let helper = CpuExecutor::new(self.cpu_bundle, &GpuExecutor::cpu_options(self.options)?)?;
        let mut computing = Burst::new(self, self.layers, 1, Some(helper))?;
        let step_us = interleave(1, ROUNDS, |_| computing.time(|| Ok(false)))?[0];
        let fixed_us = (step_us - gbps(computing.misses()?, 1.0) / cpu_gbps).max(0.0);
        Ok(Bandwidth {
            hardware: Hardware::new(self.options, Some(&self.device.info().name))?,
            layer: Served::from(spec),
            cpu_gbps,
            link_gbps: rate(fetched, 1),
            overlap: Some(Overlap { cpu_gbps: rate(computed, 2), link_gbps: rate(fetched, 3), fixed_us }),
        })
    }
}

impl Burst {
    /// With a `cpu`, it computes every miss; without, every miss is fetched.
    fn new(sides: &Sides, layers: &[Arc<Records>], top_k: usize, cpu: Option<CpuExecutor>) -> Result<Self> {
        let (spec, device, mut options) = (&layers[0].spec, sides.device, sides.options.clone());
        options.workspace_bytes = Some(0);
        options.slots = Some(top_k.min(spec.experts / 2).max(1));
        (options.backend, options.fetch_fraction) =
            if cpu.is_some() { (Backend::Hybrid, Some(0.0)) } else { (Backend::Offload, None) };
        let mut executor = GpuExecutor::new(device, sides.gpu_bundle, layers.to_vec(), cpu, &options)?;
        let sample = Sample::new(spec, STEPS, 0);
        let buffers = StepBuffers::new(device, sample.x.len(), sample.ids.len())?;
        buffers.x.write(0, &sample.x)?;
        buffers.weights.write(0, &sample.weights)?;
        let (stream, all) = (device.stream()?, buffers.step(STEPS, top_k));
        let steps: Vec<_> =
            (0..STEPS).map(|step| (step % layers.len(), all.chunk(step..step + 1, spec.hidden))).collect();
        let capturable = executor.report()?.capturable;
        let graph = capturable.then(|| stream.capture(|| enqueue(&mut executor, &steps, &stream))).transpose()?;
        Ok(Self { graph, executor, buffers, steps, stream, experts: spec.experts, routed: 0 })
    }

    fn top_k(&self) -> usize {
        self.steps[0].1.top_k
    }

    /// The µs of a step on the GPU's clock. `meanwhile` is called until the burst ends or it returns false.
    fn time(&mut self, mut meanwhile: impl FnMut() -> Result<bool>) -> Result<f64> {
        let routes = STEPS * self.top_k();
        let Self { executor, buffers, stream, .. } = self;
        let ids: Vec<_> = (self.routed..self.routed + routes).map(|route| (route % self.experts) as i32).collect();
        self.routed += routes;
        buffers.ids.write(0, &ids)?;
        let (start, end) = (stream.device().timed_event()?, stream.device().timed_event()?);
        let mut run = || {
            stream.record(&start)?;
            match &self.graph {
                // SAFETY: the graph's buffers and executor outlive the wait below.
                Some(graph) => unsafe { stream.replay(graph) }?,
                None => enqueue(executor, &self.steps, stream)?,
            }
            stream.record(&end)?;
            while meanwhile()? && !stream.is_idle()? {}
            anyhow::Ok(())
        };
        let ran = run();
        stream.synchronize()?;
        ran.and(Ok(executor.check()?))?;
        Ok(end.since(&start)?.as_secs_f64() * 1e6 / STEPS as f64)
    }

    /// The mean number of a step's routes that missed.
    fn misses(&self) -> Result<f64> {
        Ok(self.top_k() as f64 * (1.0 - self.executor.report()?.hit_rate.unwrap_or(0.0)))
    }
}

fn enqueue(executor: &mut GpuExecutor, steps: &[(usize, DeviceStep)], stream: &Stream) -> ftgen_runtime::Result<()> {
    // SAFETY: the steps lie in a burst's buffers, and a burst waits for its stream whenever it has run.
    steps.iter().try_for_each(|(layer, step)| unsafe {
        executor.submit(*layer, step, stream).and_then(|()| executor.finish(stream))
    })
}
