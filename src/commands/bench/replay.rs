//! Steps whose routes are drawn once, and replayed on cold weights for every executor that is compared.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ftgen_formats::LayerSpec;
use ftgen_runtime::HostStep;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::store::Records;

use super::measure::{median, micros};

/// The routes that are drawn for a batch size, over all its steps.
const ROUTES: usize = 16_384;

pub struct Replay {
    pub tokens: usize,
    pub sample: Sample,
    /// Each step's ids.
    pub routes: Vec<Vec<i32>>,
    y: Vec<f32>,
    /// Counts steps, which take the layers in turn.
    turn: usize,
}

impl Replay {
    pub fn uniform(spec: &LayerSpec, tokens: usize) -> Self {
        Self::in_drafts(spec, tokens, 1)
    }

    /// Each `window` tokens share experts.
    pub fn in_drafts(spec: &LayerSpec, tokens: usize, window: usize) -> Self {
        let steps = (ROUTES / (tokens * spec.top_k)).max(4);
        // The inputs of so many tokens are not needed.
        let ids = Sample::new(&LayerSpec { hidden: 1, ..spec.clone() }, steps * tokens, 1).in_drafts(spec, window).ids;
        Self::new(spec, tokens, ids.chunks(tokens * spec.top_k).map(<[i32]>::to_vec).collect())
    }

    pub fn new(spec: &LayerSpec, tokens: usize, routes: Vec<Vec<i32>>) -> Self {
        let sample = Sample::new(spec, tokens, 0);
        Self { tokens, y: vec![0.0; sample.x.len()], sample, routes, turn: 0 }
    }

    /// The mean (routes, distinct experts) of the first `steps`.
    pub fn counts(&self, steps: usize) -> (f64, f64) {
        let routed = || self.routes.iter().cycle().take(steps).map(|ids| ids.iter().filter(|id| **id >= 0));
        let routes: usize = routed().map(Iterator::count).sum();
        let distinct: usize = routed().map(|ids| ids.collect::<HashSet<_>>().len()).sum();
        (routes as f64 / steps as f64, distinct as f64 / steps as f64)
    }

    /// The µs of one step.
    pub fn step(&mut self, executor: &mut CpuExecutor, layers: &[Arc<Records>], step: usize) -> Result<f64> {
        self.turn += 1;
        let step = HostStep { ids: &self.routes[step % self.routes.len()], ..self.sample.step() };
        Ok(micros(|| executor.run(&layers[self.turn % layers.len()], &step, Output::Tokens(&mut self.y)))?)
    }

    /// The median µs of the first `steps`.
    pub fn time(&mut self, executor: &mut CpuExecutor, layers: &[Arc<Records>], steps: usize) -> Result<f64> {
        Ok(median((0..steps).map(|step| self.step(executor, layers, step)).collect::<Result<Vec<_>>>()?))
    }

    /// How many steps fill `span`. This also wakes the executor's threads and faults in its scratch memory.
    pub fn steps_in(&mut self, span: Duration, executor: &mut CpuExecutor, layers: &[Arc<Records>]) -> Result<usize> {
        let fastest = self.step(executor, layers, 0)?.min(self.step(executor, layers, 1)?);
        Ok(((span.as_secs_f64() * 1e6 / fastest) as usize).max(1))
    }
}
