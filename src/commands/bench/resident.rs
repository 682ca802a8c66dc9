//! Times the GPU's decode kernels on a resident layer, for `ftgen bench layer` and `ftgen tune`.
//!
//! A figure is the median replay of one graph of many steps, per step. Routes are uniform, and the steps take turns
//! over copies of the layer, so that weights come from memory and not from L2.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ftgen_codegen::Problem;
use ftgen_core::Size;
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::decode::DecodeKernels;
use ftgen_runtime::gpu::driver::{Buffer, Device, Stream, Transfer};
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::step::ExpertWork;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, DeviceArray, DeviceStep, Dtype, HostStep};
use half::bf16;

use super::measure::median;

/// The different experts of a layer. The others are copies, at addresses of their own.
const DISTINCT_EXPERTS: usize = 2;
const LAYER_COPIES: usize = 4;
const WARM_UPS: usize = 3;
const REPLAYS: usize = 21;

/// The experts that a [`ResidentLayer`] repeats.
pub fn model_experts(spec: &LayerSpec) -> Result<Records> {
    let few = LayerSpec { experts: DISTINCT_EXPERTS.min(spec.experts), top_k: 1, ..spec.clone() };
    Ok(ftgen::measure::synthetic_records(&few, 1, few.experts)?)
}

pub struct ResidentLayer {
    stream: Stream,
    spec: LayerSpec,
    models: Records,
    copies: Vec<Buffer>,
}

/// The inputs and outputs of a graph's steps, one after the other.
pub struct Steps<'a> {
    layer: &'a ResidentLayer,
    tokens: usize,
    sample: Sample,
    x: Buffer,
    ids: Buffer,
    weights: Buffer,
    y: Buffer,
    fault: Buffer,
}

impl ResidentLayer {
    pub fn new(device: &Device, spec: &LayerSpec, models: Records) -> Result<Self> {
        let (bytes, free) = (spec.experts * models.layout.bytes, device.free_bytes()?);
        let copies = LAYER_COPIES.min(free / 10 * 9 / bytes);
        ensure!(copies > 0, "the layer needs {}, and the GPU has {} free", Size(bytes as u64), Size(free as u64));
        let stream = device.stream()?;
        let fill = |_| {
            let (buffer, mut filled) = (device.allocate(bytes)?, models.bytes().len());
            buffer.write(0, models.bytes())?;
            while filled < bytes {
                let doubling = Transfer::OnDevice { to: buffer.at(filled), from: buffer.ptr() };
                // SAFETY: both ranges lie in the buffer, which outlives the wait.
                unsafe { stream.copy(doubling, filled.min(bytes - filled)) }?;
                stream.synchronize()?;
                filled *= 2;
            }
            Ok(buffer)
        };
        let copies = (0..copies).map(fill).collect::<Result<_>>()?;
        Ok(Self { stream, spec: spec.clone(), models, copies })
    }

    /// Random steps of this many tokens, with `x` and `y` in bf16.
    pub fn steps(&self, tokens: usize) -> Result<Steps<'_>> {
        self.steps_in_drafts(tokens, 1)
    }

    /// Each `window` tokens share experts.
    pub fn steps_in_drafts(&self, tokens: usize, window: usize) -> Result<Steps<'_>> {
        let count = match tokens {
            1 => 32,
            ..=8 => 8,
            _ => LAYER_COPIES,
        };
        let (device, mut sample) =
            (self.stream.device(), Sample::new(&self.spec, count * tokens, 1).in_drafts(&self.spec, window));
        let x: Vec<_> = sample.x.iter().map(|&x| bf16::from_f32(x)).collect();
        sample.x = x.iter().map(|x| x.to_f32()).collect();
        Ok(Steps {
            layer: self,
            tokens,
            x: device.upload(&x)?,
            ids: device.upload(&sample.ids)?,
            weights: device.upload(&sample.weights)?,
            y: device.allocate(size_of_val(&x[..]))?,
            fault: device.zeroed(size_of::<u32>())?,
            sample,
        })
    }
}

impl Steps<'_> {
    fn routes(&self) -> impl ExactSizeIterator<Item = &[i32]> {
        self.sample.ids.chunks(self.tokens * self.layer.spec.top_k)
    }

    /// The mean number of distinct experts in a step.
    pub fn unique(&self) -> f64 {
        self.routes().map(|ids| BTreeSet::from_iter(ids).len()).sum::<usize>() as f64 / self.routes().len() as f64
    }

    fn work(&self, index: usize) -> ExpertWork {
        let ResidentLayer { spec, copies, .. } = self.layer;
        let array = |buffer: &Buffer, dtype| DeviceArray { address: buffer.ptr(), dtype };
        let (x, y) = (array(&self.x, Dtype::Bf16), array(&self.y, Dtype::Bf16));
        let (ids, weights) = (array(&self.ids, Dtype::I32), array(&self.weights, Dtype::F32));
        let all = DeviceStep { tokens: self.routes().len() * self.tokens, top_k: spec.top_k, x, ids, weights, y };
        ExpertWork {
            step: all.chunk(index * self.tokens..(index + 1) * self.tokens, spec.hidden),
            records: copies[index % copies.len()].ptr(),
            present: 0..spec.experts,
            id_limit: spec.experts,
            fault: self.fault.ptr(),
            per_route: false,
        }
    }

    /// The µs that a step takes with the bundle's decode kernels.
    pub fn time(&self, bundle: &Bundle, problem: &Problem) -> Result<f64> {
        let kernels = DecodeKernels::new(self.layer.stream.device(), bundle, problem, self.tokens)?;
        // SAFETY: the buffers hold these steps, and they and the kernels outlive the call, which waits for the work.
        self.time_with(REPLAYS, |stream, work| unsafe { kernels.enqueue(stream, work) })
    }

    /// The µs that a step takes as `enqueue` runs it.
    pub fn time_with(
        &self,
        replays: usize,
        enqueue: impl Fn(&Stream, &ExpertWork) -> ftgen_runtime::Result<()>,
    ) -> Result<f64> {
        let (stream, count) = (&self.layer.stream, self.routes().len());
        let marks = (0..=WARM_UPS + replays).map(|_| stream.device().timed_event()).collect::<Result<Vec<_>, _>>()?;
        let graph = stream.capture(|| (0..count).try_for_each(|i| enqueue(stream, &self.work(i))))?;
        // Bytes of 0xFF are NaNs, which an output that was never written would keep.
        // SAFETY: the buffers outlive the wait below.
        let poisoned = unsafe { stream.fill(self.y.ptr(), 0xff, self.y.bytes()) };
        // Nothing waits between replays, so the host stays ahead and launch latency stays out.
        // SAFETY: as above.
        let replay = |mark| unsafe { stream.replay(&graph) }.and_then(|()| stream.record(mark));
        let queued = poisoned.and_then(|()| marks.iter().try_for_each(replay));
        stream.synchronize().and(queued)?;
        let spans = marks[WARM_UPS..].windows(2).map(|pair| pair[1].since(&pair[0])).collect::<Result<Vec<_>, _>>()?;
        Ok(median(spans.iter().map(|span| span.as_secs_f64() * 1e6 / count as f64)))
    }

    /// The reference's output for the first token.
    pub fn expected(&self) -> Result<Vec<f64>> {
        let (ResidentLayer { spec, models, .. }, Sample { x, ids, weights }) = (self.layer, &self.sample);
        let ids: Vec<_> = ids[..spec.top_k].iter().map(|id| id % models.spec.experts as i32).collect();
        Ok(reference::forward(models, &HostStep { x: &x[..spec.hidden], ids: &ids, weights: &weights[..spec.top_k] })?)
    }

    /// The first token's relative error, after [`Self::time`].
    pub fn error(&self, expected: &[f64]) -> Result<f64> {
        Ok(Accuracy::of(&self.output()?[..expected.len()], expected, expected.len()).worst())
    }

    /// The first step's result, after it has been timed.
    pub fn output(&self) -> Result<Vec<f32>> {
        let mut y = vec![bf16::ZERO; self.tokens * self.layer.spec.hidden];
        self.y.read_into(0, &mut y)?;
        Ok(y.into_iter().map(bf16::to_f32).collect())
    }
}
