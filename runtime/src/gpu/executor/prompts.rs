//! Steps with many tokens, which go to the grouped GEMM. They read the cache and never change it.

use std::sync::Arc;

use super::cached::Cached;
use crate::bundle::Problem;
use crate::cpu::Output;
use crate::gpu::driver::{Buffer, Device, Stream};
use crate::gpu::host::Host;
use crate::gpu::prefill::{CpuLayer, MOST_WORKSPACE_BYTES, NextLayer, PrefillKernels, StreamedLayer, Streamer};
use crate::step::ExpertWork;
use crate::store::Records;
use crate::{Backend, Bundle, DeviceStep, Error, HostStep, Options, Result, Threads};

/// The default workspace runs this many tokens as one chunk, within a bound and a share of the card's memory.
const USUAL_TOKENS: usize = 16_384;
const USUAL_BYTES: usize = 1 << 30;
const MEMORY_SHARE: usize = 16;

/// Room for the kernels' code and the decode kernels' scratch memory.
const SCRATCH_BYTES: usize = 128 << 20;

fn usual_bound(device: &Device) -> usize {
    USUAL_BYTES.min(device.info().memory_bytes / MEMORY_SHARE)
}

/// About the most device memory that an executor takes beside resident experts.
pub fn most_overhead_bytes(device: &Device, options: &Options) -> usize {
    let workspace = if options.uses_prefill() { options.workspace_bytes.unwrap_or(usual_bound(device)) } else { 0 };
    workspace.min(MOST_WORKSPACE_BYTES) + SCRATCH_BYTES
}

pub struct Prompts {
    kinds: Vec<PrefillKernels>,
    pub workspace: Buffer,
    streamer: Option<Streamer>,
}

impl Prompts {
    /// `None` if the options send every step through the decode kernels.
    pub fn new(
        device: &Device,
        bundle: &Bundle,
        problems: &[Problem],
        layers: &[Arc<Records>],
        options: &Options,
    ) -> Result<Option<Self>> {
        if !options.uses_prefill() {
            return Ok(None);
        }
        let load = |problem| PrefillKernels::new(device, bundle, problem);
        let (kinds, streams): (Vec<_>, _) =
            (problems.iter().map(load).collect::<Result<_>>()?, options.backend != Backend::Gpu);
        let wanted = |(kernels, Problem { layer, .. }): (&PrefillKernels, &Problem)| {
            // Streaming also keeps f32 sums of the tokens.
            kernels.workspace_bytes(USUAL_TOKENS, layer.top_k)
                + if streams { 8 * USUAL_TOKENS * layer.hidden } else { 0 }
        };
        let usual = kinds.iter().zip(problems).map(wanted).fold(0, usize::max);
        let bytes = options.workspace_bytes.unwrap_or(usual.min(usual_bound(device)));
        let workspace = device
            .allocate(bytes.min(MOST_WORKSPACE_BYTES))
            .map_err(|error| Error::Memory(format!("the workspace for long prompts does not fit: {error}")))?;
        let staging =
            |records: &Arc<Records>| options.staging_bytes.min(2 * records.bytes().len()).max(2 * records.layout.bytes);
        let streamer =
            streams.then(|| Streamer::new(device, layers.iter().map(staging).fold(0, usize::max))).transpose()?;
        Ok(Some(Self { kinds, workspace, streamer }))
    }

    pub fn fallbacks(&self) -> impl Iterator<Item = String> {
        self.kinds.iter().filter_map(PrefillKernels::fallback)
    }

    /// # Safety
    ///
    /// As for `GpuExecutor::submit`; the work names the layer's resident records.
    pub unsafe fn run_resident(&self, stream: &Stream, kind: usize, work: &ExpertWork) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.kinds[kind].enqueue(stream, work, (&self.workspace).into()) }
    }

    /// Runs a layer whose records are on the host, apart from those in the cache.
    ///
    /// # Safety
    ///
    /// As for `GpuExecutor::submit`; no earlier step is running.
    pub unsafe fn stream(
        &mut self,
        stream: &Stream,
        (kind, layer): (usize, usize),
        host: &Host,
        cached: &Cached,
        step: &DeviceStep,
        threads: Threads,
    ) -> Result<()> {
        let streamer = self.streamer.as_mut().expect("a cached backend has one");
        let next = |records: &Arc<Records>| {
            cached.slots.resident(layer + 1).map(|resident| NextLayer { records: records.clone(), resident })
        };
        // The disk is far slower than the link, so the CPU could take nothing off it, and a wrong guess would be dear.
        let disk = host.is_on_disk().then_some((host, layer));
        streamer.expect(host.layers.get(layer + 1).filter(|_| disk.is_none()).map(next).transpose()?);
        let mut on_cpu = |step: &HostStep, y: &mut [f32]| host.compute(threads, layer, step, Output::Tokens(y));
        let cpu = (cached.policy.sharing.is_some() && disk.is_none()).then_some(&mut on_cpu as CpuLayer);
        let (records, resident) = (&host.layers[layer], &cached.slots.resident(layer)?);
        let layer = StreamedLayer { kernels: &self.kinds[kind], records, resident, disk };
        // SAFETY: the caller vouches for the step, and the cache changes only in later ones; the workspace is ours.
        unsafe { streamer.run(stream, layer, step, (&self.workspace).into(), cpu) }.map(drop)
    }
}
