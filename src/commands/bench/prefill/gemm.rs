//! The strategies of a grouped GEMM.

use anyhow::Result;
use ftgen_codegen::Problem;
use ftgen_formats::{Activation, LayerSpec, MatrixSpec, Projection};
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::gpu::prefill::{PrefillKernels, Strategy};
use ftgen_runtime::reference::Accuracy;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, DeviceArray, Dtype, HostStep, Options, Precision};
use serde::Serialize;

use super::workload::{self, Batch, DISTINCT_EXPERTS, settled, time_graph};
use super::{Api, counts};
use crate::commands::bench::measure::micros;

#[derive(Serialize)]
pub struct Case {
    pub baseline_ms: f64,
    /// At `best_threshold`.
    pub pad_and_clip_ms: f64,
    pub ragged_ms: f64,
    /// Of the faster of those two over the baseline.
    pub speedup: f64,
    /// Useful operations only, at that time.
    pub tflops: f64,
    pub best_threshold: u32,
    pub thresholds: Vec<Threshold>,
    pub rel_error: f64,
}

#[derive(Serialize)]
pub struct Threshold {
    pub threshold: u32,
    pub ms: f64,
}

/// What every format is measured on.
pub struct Sweep<'a> {
    pub counts: &'a [usize],
    pub batch: Batch,
    pub api: Api,
}

/// A layer whose down product is `[n, k]` in this format. Nothing else of it runs, so the rest is small, and suits any operand.
pub fn product_layer(format: &str, [n, k]: [usize; 2], experts: usize) -> Result<LayerSpec> {
    let layer = LayerSpec::uniform(format, [n, k, experts, 1])?;
    Ok(LayerSpec { activation: Activation::Relu2, gate: None, up: MatrixSpec::named("int2_sym")?, ..layer })
}

impl Case {
    /// `run` gives a strategy's time in µs and its error.
    fn measure(flops: f64, thresholds: &[u32], mut run: impl FnMut(Strategy) -> Result<(f64, f64)>) -> Result<Self> {
        let mut errors = Vec::new();
        let mut ms = |strategy| {
            let (us, error) = run(strategy)?;
            errors.push(error);
            anyhow::Ok(us / 1e3)
        };
        let (ragged_ms, baseline_ms) = (ms(Strategy::Ragged)?, ms(Strategy::PerExpert)?);
        let padded = |&threshold| Ok(Threshold { threshold, ms: ms(Strategy::PadAndClip(threshold))? });
        let thresholds: Vec<_> = thresholds.iter().map(padded).collect::<Result<_>>()?;
        let best = thresholds.iter().min_by(|a, b| a.ms.total_cmp(&b.ms)).expect("a mode has thresholds");
        let fastest = best.ms.min(ragged_ms);
        Ok(Self {
            baseline_ms,
            pad_and_clip_ms: best.ms,
            ragged_ms,
            speedup: baseline_ms / fastest,
            tflops: flops / fastest / 1e9,
            best_threshold: best.threshold,
            thresholds,
            rel_error: errors.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(f64::NAN),
        })
    }
}

impl<'a> Sweep<'a> {
    pub fn new(counts: &'a [usize], width: usize, api: Api) -> Self {
        let ids = counts::ids(counts.iter().copied());
        let rows = ids.len();
        Self { counts, batch: Batch::new(rows, width, ids, vec![1.0; rows]), api }
    }

    pub fn on_gpu(&self, device: &Device, bundle: &Bundle, problem: &Problem, thresholds: &[u32]) -> Result<Case> {
        let (layer, batch, stream) = (&problem.layer, &self.batch, device.stream()?);
        let (models, mut kernels) = (workload::models(layer)?, PrefillKernels::new(device, bundle, problem)?);
        let (experts, inputs) = (workload::upload_experts(device, &models, layer.experts)?, batch.upload(device, 0)?);
        let (work, expected) = (inputs.work(experts.ptr(), layer.experts), self.expected_products(&models));
        let dtype = if problem.precision.basis() == Precision::Fast { Dtype::Bf16 } else { Dtype::F32 };
        let flops = 2.0 * (batch.tokens * layer.hidden * layer.intermediate) as f64;
        Case::measure(flops, thresholds, |strategy| {
            kernels.strategy = strategy;
            let whole_call = || {
                work.step.check()?;
                let workspace = device.allocate(kernels.workspace_bytes(batch.tokens, 1))?;
                // SAFETY: the buffers outlive the wait.
                let address = unsafe {
                    let arguments = kernels.arguments(&work, (&workspace).into())?;
                    kernels.launch_sort(&stream, &arguments)?;
                    kernels.launch_stage(&stream, kernels.down(), &arguments)?;
                    kernels.launch_narrow(&stream, kernels.down(), &arguments)?;
                    kernels.launch_gemm(&stream, kernels.down(), &arguments)?;
                    arguments.rows
                };
                stream.synchronize()?;
                anyhow::Ok((workspace, DeviceArray { address, dtype }))
            };
            let (workspace, products) = whole_call()?;
            // SAFETY: the workspace is prepared, and the buffers outlive the timing.
            let product = |_| unsafe {
                kernels.launch_gemm(&stream, kernels.down(), &kernels.arguments(&work, (&workspace).into())?)
            };
            let us = match self.api {
                Api::Raw => time_graph(&stream, 2, product)?,
                Api::Wrapper => settled(|| micros(|| whole_call().map(drop)))?,
            };
            Ok((us, batch.error(&stream, products, &expected)?))
        })
    }

    fn expected_products(&self, models: &Records) -> Vec<f64> {
        let unpack = |expert| models.layout.unpack(models.record(expert), Projection::Down).expect("a down matrix");
        let matrices: Vec<_> = (0..DISTINCT_EXPERTS).map(unpack).collect();
        let mut products = Vec::new();
        for token in self.batch.checked_tokens() {
            let x: Vec<_> = self.batch.row(token).collect();
            let rows = matrices[self.batch.ids[token] as usize % DISTINCT_EXPERTS].weights.chunks(x.len());
            products.extend(rows.map(|row| row.iter().zip(&x).map(|(&w, &x)| f64::from(w * x)).sum::<f64>()));
        }
        products
    }

    /// The CPU's kernels exist only as whole layers, so a strategy's launches are calls of the layer.
    pub fn on_cpu(&self, options: &Options, bundle: &Bundle, problem: &Problem, thresholds: &[u32]) -> Result<Case> {
        let (layer, batch, hidden) = (&problem.layer, &self.batch, problem.layer.hidden);
        let records = ftgen::measure::synthetic_records(layer, 1, DISTINCT_EXPERTS)?;
        let (x, expected) = (batch.x(), batch.expected(&workload::models(layer)?)?);
        let mut executor = CpuExecutor::new(bundle, options)?;
        Case::measure(super::layer_flops(layer, batch.tokens), thresholds, |strategy| {
            let mut calls: Vec<_> = self.calls(strategy).into_iter().map(|rows| Call::new(rows, &x, hidden)).collect();
            let mut run = |call: &mut Call| {
                if self.api == Api::Wrapper {
                    *call = Call::new(std::mem::take(&mut call.rows), &x, hidden);
                }
                let step = HostStep { x: &call.x, ids: &call.ids, weights: &call.weights };
                executor.run(&records, &step, Output::Tokens(&mut call.y))
            };
            let us = settled(|| Ok(micros(|| calls.iter_mut().try_for_each(&mut run))?))?;
            let output = |token| calls.iter().find_map(|call| call.output(token, hidden)).expect("every row is run");
            let y: Vec<_> = batch.checked_tokens().flat_map(output).copied().collect();
            Ok((us, Accuracy::of(&y, &expected, hidden).batch))
        })
    }

    /// The rows of each call.
    fn calls(&self, strategy: Strategy) -> Vec<Vec<Row>> {
        let (mut first, mut experts) = (0, Vec::new());
        for (&count, expert) in self.counts.iter().zip(0..).filter(|(count, _)| **count > 0) {
            experts.push((first..first + count).map(|token| Row { token, expert }).collect::<Vec<_>>());
            first += count;
        }
        let threshold = strategy.threshold() as usize;
        match strategy {
            Strategy::PerExpert => experts,
            Strategy::Ragged => vec![experts.concat()],
            Strategy::PadAndClip(_) => vec![
                experts.iter().flat_map(|rows| rows.iter().cycle().take(threshold)).copied().collect(),
                experts.iter().flat_map(|rows| rows.iter().skip(threshold)).copied().collect(),
            ],
        }
    }
}

#[derive(Clone, Copy)]
struct Row {
    token: usize,
    expert: i32,
}

/// The arrays of one call on the CPU.
struct Call {
    rows: Vec<Row>,
    x: Vec<f32>,
    ids: Vec<i32>,
    weights: Vec<f32>,
    y: Vec<f32>,
}

impl Call {
    fn new(rows: Vec<Row>, x: &[f32], hidden: usize) -> Self {
        let x = rows.iter().map(|row| &x[row.token * hidden..][..hidden]).collect::<Vec<_>>().concat();
        let (ids, weights) = (rows.iter().map(|row| row.expert).collect(), vec![1.0; rows.len()]);
        Self { y: vec![0.0; x.len()], rows, x, ids, weights }
    }

    fn output(&self, token: usize, hidden: usize) -> Option<&[f32]> {
        self.y.chunks(hidden).nth(self.rows.iter().position(|row| row.token == token)?)
    }
}
