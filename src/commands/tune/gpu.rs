//! Runs variants of the GPU's decode and prefill kernels for a sweep, on a resident layer.

use anyhow::Result;
use ftgen_codegen::Key;
use ftgen_runtime::bundle::Family;
use ftgen_runtime::gpu::decode::DecodeKernels;
use ftgen_runtime::gpu::driver::{Buffer, Device};
use ftgen_runtime::gpu::prefill::{MOST_WORKSPACE_BYTES, PrefillKernels};
use rayon::prelude::*;

use super::sweep::{Rig, Variant};
use crate::commands::bench::resident::{ResidentLayer, Steps};
use crate::commands::precompile;

/// Replays of a graph in a turn. A card's times hardly vary.
const REPLAYS: usize = 3;

pub struct GpuRig<'a> {
    device: &'a Device,
    key: &'a Key,
    batches: &'a [usize],
    steps: Vec<Steps<'a>>,
}

pub enum GpuKernels {
    Decode(DecodeKernels),
    Prefill(PrefillKernels, Buffer),
}

impl<'a> GpuRig<'a> {
    pub fn new(device: &'a Device, key: &'a Key, layer: &'a ResidentLayer, batches: &'a [usize]) -> Result<Self> {
        let steps = batches
            .iter()
            .map(|&tokens| layer.steps_in_drafts(tokens, super::draft_window(tokens)))
            .collect::<Result<_>>()?;
        Ok(Self { device, key, batches, steps })
    }
}

impl Rig for GpuRig<'_> {
    type Kernels = GpuKernels;

    fn compile(&self, variants: &[Variant]) -> Vec<Result<GpuKernels>> {
        let Self { device, key, .. } = *self;
        let build = |Variant { schedule, .. }: &Variant| {
            precompile::in_child(key, schedule);
            ftgen_codegen::build_bundle(std::slice::from_ref(key), |_| schedule.clone())
        };
        let tokens = self.batches.iter().copied().max().unwrap_or(1);
        let load = |bundle: ftgen_runtime::Result<_>| {
            if key.family == Family::GpuDecode {
                return Ok(GpuKernels::Decode(DecodeKernels::new(device, &bundle?, &key.problem, tokens)?));
            }
            let kernels = PrefillKernels::new(device, &bundle?, &key.problem)?;
            let bytes = kernels.workspace_bytes(tokens, key.problem.layer.top_k).min(MOST_WORKSPACE_BYTES);
            Ok(GpuKernels::Prefill(kernels, device.allocate(bytes)?))
        };
        variants.par_iter().with_max_len(1).map(build).collect::<Vec<_>>().into_iter().map(load).collect()
    }

    fn time(&mut self, kernels: &mut GpuKernels, batch: usize) -> Result<f64> {
        // SAFETY: the kernels and their workspace outlive the call, which waits for the work.
        self.steps[batch].time_with(REPLAYS, |stream, work| unsafe {
            match &*kernels {
                GpuKernels::Decode(kernels) => kernels.enqueue(stream, work),
                GpuKernels::Prefill(kernels, workspace) => kernels.enqueue(stream, work, workspace.into()),
            }
        })
    }

    fn output(&mut self, kernels: &mut GpuKernels, batch: usize) -> Result<Vec<f32>> {
        self.time(kernels, batch)?;
        self.steps[batch].output()
    }

    fn expected(&self, batch: usize) -> Result<Vec<f64>> {
        self.steps[batch].expected()
    }

    fn reproducible_bits(&mut self, kernels: &mut GpuKernels) -> Result<Vec<u32>> {
        let batches = if matches!(kernels, GpuKernels::Decode(_)) { self.batches.len() } else { 0 };
        let outputs = (0..batches).map(|batch| self.output(kernels, batch)).collect::<Result<Vec<_>>>()?;
        Ok(outputs.concat().into_iter().map(f32::to_bits).collect())
    }
}
