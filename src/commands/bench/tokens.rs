//! Passes through all of a model's layers, each with new routes. On a GPU a pass is one graph replay.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::driver::{Device, Graph, Stream, Transfer};
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::store::Records;
use ftgen_runtime::{DeviceStep, Experts, HostStep};

use super::guesses;
use super::measure::{median, micros};
use super::trace::Trace;

#[derive(Clone, Copy)]
pub enum Routes<'a> {
    Uniform,
    /// The same uniform routes in every pass.
    Repeated,
    Traced(&'a Trace),
}

/// What stands in for the rest of an engine.
#[derive(Clone, Copy, Default)]
pub struct Between {
    /// How long the GPU is kept busy before each layer.
    pub gap: Duration,
    /// The share of the right guesses that stay right. Without it, the inputs say nothing of the routes.
    pub kept_guesses: Option<f64>,
}

pub struct Tokens<'a> {
    between: Between,
    layers: &'a [(usize, Arc<Records>)],
    routes: Routes<'a>,
    batch: usize,
    top_k: usize,
    /// The inputs and weights of the widest layer; the others take their first values.
    sample: Sample,
    passes: usize,
    /// The last pass's ids, layer after layer, and its last layer's output.
    ids: Vec<i32>,
    y: Vec<f32>,
    gpu: Option<OnGpu>,
}

struct OnGpu {
    stream: Stream,
    /// The time of a pass's gaps alone.
    gaps_us: f64,
    /// Absent where the driver cannot replay steps.
    graph: Option<Graph>,
    buffers: StepBuffers,
}

impl<'a> Tokens<'a> {
    pub fn new(
        experts: &mut Experts,
        layers: &'a [(usize, Arc<Records>)],
        device: Option<&Device>,
        batch: usize,
        routes: Routes<'a>,
        between: Between,
    ) -> Result<Self> {
        let first = &layers[0].1.spec;
        let top_k = if let Routes::Traced(trace) = routes { trace.top_k } else { first.top_k };
        let hidden = layers.iter().map(|(_, records)| records.spec.hidden).fold(0, usize::max);
        let sample = Sample::new(&LayerSpec { hidden, top_k, experts: top_k, ..first.clone() }, batch, 0);
        let y = vec![f32::NAN; sample.x.len()];
        let mut tokens =
            Self { between, layers, routes, batch, top_k, sample, passes: 0, ids: Vec::new(), y, gpu: None };
        if let Some(device) = device {
            let buffers = StepBuffers::new(device, layers.len() * batch * hidden, layers.len() * batch * top_k)?;
            buffers.x.write(0, &tokens.sample.x.repeat(layers.len()))?;
            buffers.weights.write(0, &tokens.sample.weights)?;
            buffers.y.write(0, &tokens.y)?;
            let mut gpu = OnGpu { stream: device.stream()?, gaps_us: 0.0, graph: None, buffers };
            if !between.gap.is_zero() {
                let (executor, stream) = (experts.gpu()?, &gpu.stream);
                let gaps = stream.capture(|| layers.iter().try_for_each(|_| executor.linger(stream, between.gap)))?;
                // SAFETY: the graph touches no memory.
                let time = |_| stream.time(|| unsafe { stream.replay(&gaps).and(stream.replay(&gaps)) });
                let times = (0..9).map(time).collect::<Result<Vec<_>, _>>()?;
                gpu.gaps_us = median(times.iter().map(|time| time.as_secs_f64() * 1e6 / 2.0));
            }
            if experts.report()?.gpu.is_some_and(|gpu| gpu.capturable) {
                gpu.graph = Some(gpu.stream.capture(|| tokens.enqueue(experts, &gpu))?);
            }
            tokens.gpu = Some(gpu);
        }
        Ok(tokens)
    }

    /// Runs until a pass misses nothing, if that comes soon.
    pub fn settle(&mut self, experts: &mut Experts) -> Result<()> {
        let missing = |experts: &mut Experts| anyhow::Ok(experts.report()?.gpu.map(|gpu| gpu.total.missing));
        for _ in 0..100 {
            self.run(experts, 20)?;
            let before = missing(experts)?;
            self.run(experts, 1)?;
            if missing(experts)? == before {
                break;
            }
        }
        Ok(())
    }

    /// The µs of each of the next passes.
    pub fn run(&mut self, experts: &mut Experts, passes: usize) -> Result<Vec<f64>> {
        let first = self.passes;
        let ids: Vec<_> = (first..first + passes).map(|pass| self.draw(pass)).collect();
        self.passes += passes;
        let times = match &self.gpu {
            Some(gpu) => {
                let times = self.run_on_gpu(experts, gpu, &ids, first)?;
                self.y = gpu.buffers.y.read()?;
                times
            }
            None => {
                let gaps_us = self.between.gap.as_secs_f64() * 1e6 * self.layers.len() as f64;
                let time = |(ids, pass): (&Vec<_>, _)| {
                    let x = self.inputs(pass, ids);
                    micros(|| self.pass_on_cpu(experts, ids, &x)).map(|all| all - gaps_us)
                };
                ids.iter().zip(first..).map(time).collect::<Result<_>>()?
            }
        };
        self.ids = ids.into_iter().next_back().unwrap_or_default();
        Ok(times)
    }

    /// The relative error of the first token in the last layer of the last pass.
    pub fn error(&self) -> Result<f64> {
        let records = &self.layers[self.layers.len() - 1].1;
        let (hidden, ids) = (records.spec.hidden, &self.ids[self.ids.len() - self.batch * self.top_k..]);
        let step = HostStep {
            x: &self.sample.x[..hidden],
            ids: &ids[..self.top_k],
            weights: &self.sample.weights[..self.top_k],
        };
        Ok(Accuracy::of(&self.y[..hidden], &reference::forward(records, &step)?, hidden).worst())
    }

    fn draw(&self, pass: usize) -> Vec<i32> {
        let layer = |(layer, (_, records)): (usize, &(usize, Arc<Records>))| {
            let routing = LayerSpec { hidden: 1, top_k: self.top_k, ..records.spec.clone() };
            let uniform =
                |pass: usize| Sample::new(&routing, self.batch, (pass * self.layers.len() + layer) as u64).ids;
            match self.routes {
                Routes::Uniform => uniform(pass),
                Routes::Repeated => uniform(0),
                Routes::Traced(trace) => trace.routes(pass, layer, self.batch),
            }
        };
        self.layers.iter().enumerate().flat_map(layer).collect()
    }

    /// Each layer's `x` in a pass, which says what is guessed for the next layer.
    fn inputs(&self, pass: usize, ids: &[i32]) -> Vec<f32> {
        let mut inputs = self.sample.x.repeat(self.layers.len());
        let Some(kept) = self.between.kept_guesses else { return inputs };
        for (layer, x) in (1..self.layers.len()).zip(inputs.chunks_mut(self.sample.x.len())) {
            let spec = &self.layers[layer].1.spec;
            let routes = ids[layer * self.batch * self.top_k..].chunks(self.top_k).take(self.batch);
            for (token, (routes, x)) in routes.zip(x.chunks_mut(spec.hidden)).enumerate() {
                let mut own = match self.routes {
                    Routes::Traced(trace) if trace.has_guesses() => {
                        trace.guesses(pass, layer, self.batch).skip(token).step_by(self.batch).collect()
                    }
                    _ => routes.to_vec(),
                };
                let seed = ((pass * self.layers.len() + layer) * self.batch + token) as u64;
                guesses::degrade(&mut own, routes, kept, spec, !seed);
                guesses::write(x, spec.experts, &own);
            }
        }
        inputs
    }

    fn pass_on_cpu(&mut self, experts: &mut Experts, ids: &[i32], x: &[f32]) -> Result<()> {
        let inputs = x.chunks(self.sample.x.len()).zip(ids.chunks(self.batch * self.top_k));
        for ((number, records), (x, ids)) in self.layers.iter().zip(inputs) {
            let values = self.batch * records.spec.hidden;
            let step = HostStep { x: &x[..values], ids, weights: &self.sample.weights };
            linger(self.between.gap);
            experts.forward(*number, &step, &mut self.y[..values])?;
        }
        Ok(())
    }

    fn enqueue(&self, experts: &mut Experts, gpu: &OnGpu) -> Result<()> {
        let (first, stream) = (gpu.buffers.step(self.batch, self.top_k), gpu.stream.raw() as *mut c_void);
        for (index, (number, _)) in self.layers.iter().enumerate() {
            let (x, ids) = (first.x.skip(index * self.sample.x.len()), first.ids.skip(index * self.batch * self.top_k));
            let step = DeviceStep { x, ids, ..first };
            if !self.between.gap.is_zero() {
                experts.gpu()?.linger(&gpu.stream, self.between.gap)?;
            }
            // SAFETY: the buffers hold these steps, and every run waits for the stream.
            unsafe { experts.submit(*number, &step, stream).and_then(|()| experts.wait(stream)) }?;
        }
        Ok(())
    }

    /// Nothing waits between passes, so the host stays ahead and its launch latency stays out.
    fn run_on_gpu(&self, experts: &mut Experts, gpu: &OnGpu, ids: &[Vec<i32>], first: usize) -> Result<Vec<f64>> {
        let OnGpu { stream, gaps_us, graph, buffers } = gpu;
        let guessing = ids.iter().zip(first..).filter(|_| self.between.kept_guesses.is_some());
        let inputs = guessing.map(|(ids, pass)| stream.device().upload(&self.inputs(pass, ids)));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let (all, bytes) = (stream.device().upload(&ids.concat())?, buffers.ids.bytes());
        let marks = (0..2 * ids.len()).map(|_| stream.device().timed_event()).collect::<Result<Vec<_>, _>>()?;
        let queued = marks.chunks(2).enumerate().try_for_each(|(pass, marks)| {
            // SAFETY: both ranges hold a pass's ids, and outlive the wait below.
            unsafe { stream.copy(Transfer::OnDevice { to: buffers.ids.ptr(), from: all.at(pass * bytes) }, bytes) }?;
            if let Some(x) = inputs.get(pass) {
                // SAFETY: likewise for its inputs.
                unsafe { stream.copy(Transfer::OnDevice { to: buffers.x.ptr(), from: x.ptr() }, x.bytes()) }?;
            }
            stream.record(&marks[0])?;
            match graph {
                // SAFETY: the graph is of these buffers and this instance.
                Some(graph) => unsafe { stream.replay(graph) }?,
                None => self.enqueue(experts, gpu)?,
            }
            anyhow::Ok(stream.record(&marks[1])?)
        });
        stream.synchronize()?;
        queued?;
        experts.check()?;
        marks.chunks(2).map(|marks| Ok(marks[1].since(&marks[0])?.as_secs_f64() * 1e6 - gaps_us)).collect()
    }
}

pub fn linger(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        std::hint::spin_loop();
    }
}
