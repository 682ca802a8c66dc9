//! Runs variants of the CPU kernels for a sweep.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ftgen_codegen::{Family, Key, Problem};
use ftgen_runtime::cpu::placement::Placement;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::reference::{self, Sample};
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, HostStep, Options};
use rayon::prelude::*;

use super::sweep::{Rig, Variant};
use crate::commands::bench::measure::{cold_layers, median, sample_for};
use crate::commands::bench::replay::Replay;

const TURN: Duration = Duration::from_millis(12);

pub struct CpuRig {
    problem: Problem,
    layers: Vec<Arc<Records>>,
    replays: Vec<Replay>,
}

pub struct CpuKernels {
    bundle: Bundle,
    options: Options,
    executor: CpuExecutor,
}

impl CpuRig {
    pub fn new(problem: &Problem, batches: &[usize], options: &Options, cold_bytes: usize) -> Result<Self> {
        let layers = cold_layers(&problem.layer, cold_bytes, &Placement::from(options).resolve()?.nodes)?;
        let layers = layers.into_iter().map(Arc::new).collect();
        let replays = batches
            .iter()
            .map(|&tokens| Replay::in_drafts(&problem.layer, tokens, super::draft_window(tokens)))
            .collect();
        Ok(Self { problem: problem.clone(), layers, replays })
    }

    fn run(&self, executor: &mut CpuExecutor, sample: &Sample) -> Result<Vec<f32>> {
        let mut y = vec![f32::NAN; sample.x.len()];
        executor.run(&self.layers[0], &sample.step(), Output::Tokens(&mut y))?;
        Ok(y)
    }
}

impl Rig for CpuRig {
    type Kernels = CpuKernels;

    fn compile(&self, variants: &[Variant]) -> Vec<Result<CpuKernels>> {
        let problem = &self.problem;
        let compile = |Variant { schedule, options, .. }: &Variant| {
            let key =
                Key { family: Family::Cpu, problem: problem.clone(), target: options.isa.clone().unwrap_or_default() };
            let bundle = ftgen_codegen::build_bundle(&[key], |_| schedule.clone())?;
            Ok(CpuKernels { executor: CpuExecutor::new(&bundle, options)?, bundle, options: options.clone() })
        };
        variants.par_iter().map(compile).collect()
    }

    fn time(&mut self, kernels: &mut CpuKernels, batch: usize) -> Result<f64> {
        let (replay, mut steps) = (&mut self.replays[batch], 0..);
        let step = || replay.step(&mut kernels.executor, &self.layers, steps.next().unwrap_or(0));
        Ok(median(sample_for(TURN, 1, step)?))
    }

    fn output(&mut self, kernels: &mut CpuKernels, batch: usize) -> Result<Vec<f32>> {
        self.run(&mut kernels.executor, &self.replays[batch].sample)
    }

    fn expected(&self, batch: usize) -> Result<Vec<f64>> {
        let (Sample { x, ids, weights }, layer) = (&self.replays[batch].sample, &self.problem.layer);
        let first = HostStep { x: &x[..layer.hidden], ids: &ids[..layer.top_k], weights: &weights[..layer.top_k] };
        Ok(reference::forward(&self.layers[0], &first)?)
    }

    fn reproducible_bits(&mut self, kernels: &mut CpuKernels) -> Result<Vec<u32>> {
        let mut options = kernels.options.clone();
        options.reproducible = true;
        let (mut executor, layer) = (CpuExecutor::new(&kernels.bundle, &options)?, &self.problem.layer);
        // Few experts, so that each meets about a dozen tokens, some more and some fewer, and every path runs.
        let mut crowded = Sample::new(layer, 25, 0);
        crowded.ids.iter_mut().for_each(|id| *id %= 2 * layer.top_k as i32);
        let outputs = [self.run(&mut executor, &Sample::new(layer, 1, 0))?, self.run(&mut executor, &crowded)?];
        Ok(outputs.concat().into_iter().map(f32::to_bits).collect())
    }
}
