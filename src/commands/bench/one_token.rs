//! A quick time for one token's step, as `build` and `plan` give it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ftgen::{Bundle, Experts};
use ftgen_formats::RecordLayout;
use ftgen_runtime::setup::Setup;
use ftgen_runtime::store::Records;

use super::measure::{cold_bytes, median, micros, sample_for};
use super::resident::{ResidentLayer, model_experts};
use crate::commands::check::sample;

/// Several times the CPU's cache, yet quick to fill.
const TIMED_BYTES: usize = 1 << 30;

/// The median step of one token, over as much of the model as is needed to keep its weights out of the caches.
pub fn time_cpu(models: &Records, count: usize, setup: Setup, bundle: &Bundle) -> Result<f64> {
    let spec = &models.spec;
    let affordable = TIMED_BYTES.min(cold_bytes(None)) / RecordLayout::new(spec).bytes;
    let owned = affordable.clamp(spec.top_k, spec.experts);
    let layers = (0..affordable.div_ceil(owned).clamp(1, count))
        .map(|number| Ok((number, Arc::new(ftgen::measure::repeated_records(models, owned)?))));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let samples: Vec<_> = (0..509).map(|seed| sample(&layers[0].1, 1, seed)).collect();
    let mut steps = samples.iter().cycle().zip((0..layers.len()).cycle());
    let (mut experts, mut y) = (Experts::assemble(setup, layers, bundle)?, vec![0.0; spec.hidden]);
    let times = sample_for(Duration::from_millis(200), 7, || {
        let (sample, layer) = steps.next().expect("both cycle");
        Ok(micros(|| experts.forward(layer, &sample.step(), &mut y))?)
    });
    Ok(median(times?))
}

/// It fails where the card has no room for a whole layer.
pub fn time_gpu(setup: &Setup, bundle: &Bundle) -> Result<f64> {
    let (device, problem) = (setup.device().context("no GPU")?, &setup.problems[0]);
    ResidentLayer::new(device, &problem.layer, model_experts(&problem.layer)?)?.steps(1)?.time(bundle, problem)
}
