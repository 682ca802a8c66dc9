//! Passes through all of a model's layers, each with new routes. On a GPU a pass is one graph replay.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::Result;
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::driver::{Device, Graph, Stream, Transfer};
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::store::Records;
use ftgen_runtime::{DeviceStep, Experts, HostStep};

use super::measure::micros;
use super::trace::Trace;

#[derive(Clone, Copy)]
pub enum Routes<'a> {
    Uniform,
    /// The same uniform routes in every pass.
    Repeated,
    Traced(&'a Trace),
}

pub struct Tokens<'a> {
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
    ) -> Result<Self> {
        let first = &layers[0].1.spec;
        let top_k = if let Routes::Traced(trace) = routes { trace.top_k } else { first.top_k };
        let hidden = layers.iter().map(|(_, records)| records.spec.hidden).fold(0, usize::max);
        let sample = Sample::new(&LayerSpec { hidden, top_k, experts: top_k, ..first.clone() }, batch, 0);
        let y = vec![f32::NAN; sample.x.len()];
        let mut tokens = Self { layers, routes, batch, top_k, sample, passes: 0, ids: Vec::new(), y, gpu: None };
        if let Some(device) = device {
            let buffers = StepBuffers::new(device, batch * hidden, layers.len() * batch * top_k)?;
            buffers.x.write(0, &tokens.sample.x)?;
            buffers.weights.write(0, &tokens.sample.weights)?;
            buffers.y.write(0, &tokens.y)?;
            let mut gpu = OnGpu { stream: device.stream()?, graph: None, buffers };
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
        let ids: Vec<_> = (self.passes..self.passes + passes).map(|pass| self.draw(pass)).collect();
        self.passes += passes;
        let times = match &self.gpu {
            Some(gpu) => {
                let times = self.run_on_gpu(experts, gpu, &ids)?;
                self.y = gpu.buffers.y.read()?;
                times
            }
            None => ids.iter().map(|ids| micros(|| self.pass_on_cpu(experts, ids))).collect::<Result<_>>()?,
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

    fn pass_on_cpu(&mut self, experts: &mut Experts, ids: &[i32]) -> Result<()> {
        for ((number, records), ids) in self.layers.iter().zip(ids.chunks(self.batch * self.top_k)) {
            let values = self.batch * records.spec.hidden;
            let step = HostStep { x: &self.sample.x[..values], ids, weights: &self.sample.weights };
            experts.forward(*number, &step, &mut self.y[..values])?;
        }
        Ok(())
    }

    fn enqueue(&self, experts: &mut Experts, gpu: &OnGpu) -> Result<()> {
        let (first, stream) = (gpu.buffers.step(self.batch, self.top_k), gpu.stream.raw() as *mut c_void);
        for (index, (number, _)) in self.layers.iter().enumerate() {
            let step = DeviceStep { ids: first.ids.skip(index * self.batch * self.top_k), ..first };
            // SAFETY: the buffers hold these steps, and every run waits for the stream.
            unsafe { experts.submit(*number, &step, stream).and_then(|()| experts.wait(stream)) }?;
        }
        Ok(())
    }

    /// Nothing waits between passes, so the host stays ahead and its launch latency stays out.
    fn run_on_gpu(&self, experts: &mut Experts, gpu: &OnGpu, ids: &[Vec<i32>]) -> Result<Vec<f64>> {
        let OnGpu { stream, graph, buffers } = gpu;
        let (all, bytes) = (stream.device().upload(&ids.concat())?, buffers.ids.bytes());
        let marks = (0..2 * ids.len()).map(|_| stream.device().timed_event()).collect::<Result<Vec<_>, _>>()?;
        let queued = marks.chunks(2).enumerate().try_for_each(|(pass, marks)| {
            // SAFETY: both ranges hold a pass's ids, and outlive the wait below.
            unsafe { stream.copy(Transfer::OnDevice { to: buffers.ids.ptr(), from: all.at(pass * bytes) }, bytes) }?;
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
        marks.chunks(2).map(|marks| Ok(marks[1].since(&marks[0])?.as_secs_f64() * 1e6)).collect()
    }
}
