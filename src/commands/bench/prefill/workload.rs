//! Synthetic weights and inputs, on the host and on the card.

use std::time::{Duration, Instant};

use anyhow::Result;
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::driver::{Buffer, Device, Stream, Transfer};
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::step::{ExpertWork, floats};
use ftgen_runtime::store::Records;
use ftgen_runtime::{DeviceArray, DeviceStep, Dtype, HostStep};
use half::bf16;

use crate::commands::bench::measure::{median, sample_for};

/// Different experts; the others repeat them at addresses of their own.
pub const DISTINCT_EXPERTS: usize = 2;
/// Different rows of `x`: a prime, so that no tile sees a pattern.
const DISTINCT_ROWS: usize = 251;
const CHECKED_TOKENS: usize = 4;

/// The experts that all others repeat.
pub fn models(spec: &LayerSpec) -> Result<Records> {
    Ok(ftgen::measure::synthetic_records(
        &LayerSpec { experts: DISTINCT_EXPERTS, top_k: 1, ..spec.clone() },
        1,
        DISTINCT_EXPERTS,
    )?)
}

/// This many records on the card.
pub fn upload_experts(device: &Device, models: &Records, experts: usize) -> Result<Buffer> {
    let bytes = experts.max(DISTINCT_EXPERTS) * models.layout.bytes;
    let (buffer, stream) = (device.allocate(bytes)?, device.stream()?);
    buffer.write(0, models.bytes())?;
    let mut filled = models.bytes().len();
    while filled < bytes {
        let transfer = Transfer::OnDevice { to: buffer.at(filled), from: buffer.ptr() };
        // SAFETY: both ranges are in the buffer, which outlives the wait.
        unsafe { stream.copy(transfer, filled.min(bytes - filled)) }?;
        filled *= 2;
    }
    stream.synchronize()?;
    Ok(buffer)
}

/// A batch whose rows of `x` repeat.
pub struct Batch {
    pub tokens: usize,
    pub width: usize,
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
    rows: Vec<bf16>,
}

impl Batch {
    pub fn new(tokens: usize, width: usize, ids: Vec<i32>, weights: Vec<f32>) -> Self {
        let mut rng = fastrand::Rng::with_seed(2);
        let bell = |_| bf16::from_f32(2.0 * (rng.f32() + rng.f32() + rng.f32() - 1.5));
        Self { tokens, width, ids, weights, rows: (0..DISTINCT_ROWS * width).map(bell).collect() }
    }

    /// Uniform routes.
    pub fn uniform(spec: &LayerSpec, tokens: usize) -> Self {
        let Sample { ids, weights, .. } = Sample::new(&LayerSpec { hidden: 0, ..spec.clone() }, tokens, 3);
        Self::new(tokens, spec.hidden, ids, weights)
    }

    pub fn top_k(&self) -> usize {
        self.ids.len() / self.tokens
    }

    pub fn row(&self, token: usize) -> impl Iterator<Item = f32> {
        self.rows[token % DISTINCT_ROWS * self.width..][..self.width].iter().map(|value| value.to_f32())
    }

    pub fn x(&self) -> Vec<f32> {
        let rows: Vec<_> = (0..DISTINCT_ROWS).flat_map(|token| self.row(token)).collect();
        repeated(&rows, self.tokens * self.width)
    }

    /// Tokens from all over the batch.
    pub fn checked_tokens(&self) -> impl Iterator<Item = usize> {
        (1..=CHECKED_TOKENS).map(|part| (self.tokens - 1) * part / CHECKED_TOKENS)
    }

    /// The layer's output for the checked tokens.
    pub fn expected(&self, models: &Records) -> Result<Vec<f64>> {
        let routes = || self.checked_tokens().flat_map(|token| token * self.top_k()..(token + 1) * self.top_k());
        let x: Vec<_> = self.checked_tokens().flat_map(|token| self.row(token)).collect();
        let ids: Vec<_> = routes().map(|route| self.ids[route] % DISTINCT_EXPERTS as i32).collect();
        let weights: Vec<_> = routes().map(|route| self.weights[route]).collect();
        Ok(reference::forward(models, &HostStep { x: &x, ids: &ids, weights: &weights })?)
    }

    /// The relative error of the checked tokens in an array on the card.
    pub fn error(&self, stream: &Stream, y: DeviceArray, expected: &[f64]) -> Result<f64> {
        let (width, mut found) = (expected.len() / CHECKED_TOKENS, Vec::new());
        let mut row = vec![0u8; width * y.dtype.bytes()];
        for token in self.checked_tokens() {
            let transfer = Transfer::ToHost { to: row.as_mut_ptr(), from: y.skip(token * width).address };
            // SAFETY: `y` has a row for each token, and `row` outlives the wait.
            unsafe { stream.copy(transfer, row.len()) }?;
            stream.synchronize()?;
            found.extend_from_slice(&floats(&row, y.dtype));
        }
        Ok(Accuracy::of(&found, expected, width).batch)
    }

    /// The batch on the card, in bf16, with room for an output of this width.
    pub fn upload(&self, device: &Device, y_width: usize) -> Result<DeviceBatch> {
        let (x, y) = (device.upload(&repeated(&self.rows, self.tokens * self.width))?, 2 * self.tokens * y_width);
        let buffers = [x, device.upload(&self.ids)?, device.upload(&self.weights)?, device.allocate(y)?];
        let array = |index: usize, dtype| DeviceArray { address: buffers[index].ptr(), dtype };
        let (x, y) = (array(0, Dtype::Bf16), array(3, Dtype::Bf16));
        let (ids, weights) = (array(1, Dtype::I32), array(2, Dtype::F32));
        let step = DeviceStep { tokens: self.tokens, top_k: self.top_k(), x, ids, weights, y };
        Ok(DeviceBatch { step, fault: device.zeroed(4)?, _buffers: buffers })
    }
}

fn repeated<T: Copy>(values: &[T], length: usize) -> Vec<T> {
    let mut all = values.repeat(length.div_ceil(values.len()));
    all.truncate(length);
    all
}

pub struct DeviceBatch {
    pub step: DeviceStep,
    fault: Buffer,
    _buffers: [Buffer; 4],
}

impl DeviceBatch {
    pub fn work(&self, records: u64, experts: usize) -> ExpertWork {
        let (step, fault) = (self.step, self.fault.ptr());
        ExpertWork { step, records, present: 0..experts, id_limit: experts, fault, per_route: false }
    }
}

/// The median of what `sample` returns, after a first call that warms up. A call of seconds, as on a few cores, counts
/// by itself.
pub fn settled(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let (start, first) = (Instant::now(), sample()?);
    if start.elapsed() > Duration::from_secs(2) {
        return Ok(first);
    }
    Ok(median(sample_for(Duration::from_millis(30), 5, sample)?))
}

/// The card's time in µs for one of the `calls` that `enqueue` makes, replayed as a graph.
pub fn time_graph(stream: &Stream, calls: usize, enqueue: impl Fn(usize) -> ftgen_runtime::Result<()>) -> Result<f64> {
    let graph = stream.capture(|| (0..calls).try_for_each(enqueue))?;
    // SAFETY: what `enqueue` borrows outlives this function, which waits for each replay.
    let replay = || unsafe { stream.replay(&graph) };
    // The untimed replay keeps the host ahead, so that launch latency stays out.
    settled(|| Ok(replay().and_then(|()| stream.time(replay))?.as_secs_f64() * 1e6 / calls as f64))
}
