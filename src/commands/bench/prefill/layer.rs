//! A whole layer on a long batch: resident on the card, streamed to it, or on the CPU.

use anyhow::Result;
use ftgen_codegen::Problem;
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::gpu::driver::{Buffer, Device, Stream, Transfer};
use ftgen_runtime::gpu::prefill::{MOST_WORKSPACE_BYTES, PrefillKernels, StreamedLayer, Streamer};
use ftgen_runtime::reference::Accuracy;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, HostStep, Options};
use serde::Serialize;

use super::layer_flops;
use super::workload::{self, Batch, DISTINCT_EXPERTS, DeviceBatch, settled, time_graph};
use crate::commands::bench::measure::micros;

/// Layers in a timed pass of the streaming case, so that the gaps between them count.
const STREAMED_LAYERS: usize = 4;

#[derive(Default, Serialize)]
pub struct Case {
    pub tokens: usize,
    pub ms: f64,
    pub tflops: f64,
    /// The routed experts' records over the time.
    pub gbps: f64,
    /// One pinned copy of a layer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_gbps: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace_bytes: Option<usize>,
    pub rel_error: f64,
}

impl Case {
    fn new(spec: &LayerSpec, record_bytes: usize, batch: &Batch, us: f64, rel_error: f64) -> Self {
        let mut routed = vec![0; spec.experts];
        batch.ids.iter().for_each(|&id| routed[id as usize] = record_bytes);
        let (tflops, gbps) =
            (layer_flops(spec, batch.ids.len()) / us / 1e6, routed.iter().sum::<usize>() as f64 / us / 1e3);
        Self { tokens: batch.tokens, ms: us / 1e3, tflops, gbps, rel_error, ..Self::default() }
    }
}

/// Enough copies of a layer on the card that no call finds its weights in the cache.
pub struct Resident {
    stream: Stream,
    models: Records,
    spec: LayerSpec,
    copies: Vec<Buffer>,
}

impl Resident {
    pub fn new(device: &Device, spec: &LayerSpec) -> Result<Self> {
        let models = workload::models(spec)?;
        let count = (4 * device.info().l2_bytes).div_ceil(spec.experts * models.layout.bytes).clamp(1, 64);
        let copies =
            (0..count).map(|_| workload::upload_experts(device, &models, spec.experts)).collect::<Result<_>>()?;
        Ok(Self { stream: device.stream()?, models, spec: spec.clone(), copies })
    }

    /// Times the layer with uniform routes, sorting and combining included.
    pub fn measure(&self, bundle: &Bundle, problem: &Problem, tokens: usize) -> Result<Case> {
        let (stream, batch) = (&self.stream, Batch::uniform(&self.spec, tokens));
        let (kernels, inputs, workspace) = load(stream.device(), bundle, problem, &batch, 0)?;
        let us = time_graph(stream, self.copies.len().max(2), |call| {
            let work = inputs.work(self.copies[call % self.copies.len()].ptr(), self.spec.experts);
            // SAFETY: the buffers outlive the timing.
            unsafe { kernels.enqueue(stream, &work, (&workspace).into()) }
        })?;
        let error = batch.error(stream, inputs.step.y, &batch.expected(&self.models)?)?;
        let case = Case::new(&self.spec, self.models.layout.bytes, &batch, us, error);
        Ok(Case { workspace_bytes: Some(workspace.bytes()), ..case })
    }
}

/// The kernels, the inputs, and a workspace with `spare` bytes beyond what one chunk needs.
fn load(
    device: &Device,
    bundle: &Bundle,
    problem: &Problem,
    batch: &Batch,
    spare: usize,
) -> Result<(PrefillKernels, DeviceBatch, Buffer)> {
    let kernels = PrefillKernels::new(device, bundle, problem)?;
    let bytes = (kernels.workspace_bytes(batch.tokens, batch.top_k()) + spare).min(MOST_WORKSPACE_BYTES);
    Ok((kernels, batch.upload(device, batch.width)?, device.allocate(bytes)?))
}

/// Layer after layer from pinned host memory, with nothing cached.
pub fn streamed(device: &Device, bundle: &Bundle, problem: &Problem, tokens: usize) -> Result<Case> {
    let (spec, stream) = (&problem.layer, device.stream()?);
    let (batch, records) =
        (Batch::uniform(spec, tokens), ftgen::measure::synthetic_records(spec, 1, DISTINCT_EXPERTS)?);
    // SAFETY: the records are dropped after it.
    let _pinned = unsafe { device.register(records.bytes()) }?;
    let (kernels, inputs, workspace) = load(device, bundle, problem, &batch, 8 * tokens * spec.hidden + (1 << 20))?;
    let mut streamer = Streamer::new(device, Streamer::STAGING_BYTES.max(2 * records.layout.bytes))?;
    let layer = StreamedLayer { kernels: &kernels, records: &records, resident: &vec![0; spec.experts], disk: None };
    let mut pass = || {
        for _ in 0..STREAMED_LAYERS {
            // SAFETY: everything outlives the wait below.
            unsafe { streamer.run(&stream, layer, &inputs.step, (&workspace).into(), None) }?;
        }
        anyhow::Ok(stream.synchronize()?)
    };
    let us = settled(|| micros(&mut pass))? / STREAMED_LAYERS as f64;
    let error = batch.error(&stream, inputs.step.y, &batch.expected(&workload::models(spec)?)?)?;

    let target = device.allocate(records.bytes().len().min(1 << 30))?;
    let transfer = Transfer::ToDevice { to: target.ptr(), from: records.bytes().as_ptr() };
    // SAFETY: both ends hold these bytes, and `time` waits.
    let copy_seconds = settled(|| Ok(stream.time(|| unsafe { stream.copy(transfer, target.bytes()) })?.as_secs_f64()))?;
    let link_gbps = Some(target.bytes() as f64 / copy_seconds / 1e9);
    Ok(Case {
        link_gbps,
        workspace_bytes: Some(workspace.bytes()),
        ..Case::new(spec, records.layout.bytes, &batch, us, error)
    })
}

pub fn on_cpu(options: &Options, bundle: &Bundle, problem: &Problem, tokens: usize) -> Result<Case> {
    let spec = &problem.layer;
    let (batch, records) =
        (Batch::uniform(spec, tokens), ftgen::measure::synthetic_records(spec, 1, DISTINCT_EXPERTS)?);
    let (mut executor, x, mut y) = (CpuExecutor::new(bundle, options)?, batch.x(), vec![0.0; tokens * spec.hidden]);
    let step = HostStep { x: &x, ids: &batch.ids, weights: &batch.weights };
    let us = settled(|| Ok(micros(|| executor.run(&records, &step, Output::Tokens(&mut y)))?))?;
    let checked: Vec<_> =
        batch.checked_tokens().flat_map(|token| &y[token * spec.hidden..][..spec.hidden]).copied().collect();
    let error = Accuracy::of(&checked, &batch.expected(&workload::models(spec)?)?, spec.hidden).batch;
    Ok(Case::new(spec, records.layout.bytes, &batch, us, error))
}
