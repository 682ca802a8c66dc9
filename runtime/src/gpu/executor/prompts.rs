//! Steps with many tokens, which go to the grouped GEMM. They read the cache and never change it.

use super::Layer;
use super::cached::{Cached, Helper, lock};
use crate::bundle::Problem;
use crate::cpu::Output;
use crate::gpu::driver::{Buffer, Device, Stream};
use crate::gpu::prefill::{CpuLayer, MOST_WORKSPACE_BYTES, PrefillKernels, StreamedLayer, Streamer};
use crate::step::ExpertWork;
use crate::{Backend, Bundle, DeviceStep, Error, HostStep, Options, Result};

/// The default workspace runs this many tokens as one chunk, within a bound and a share of the card's memory.
const USUAL_TOKENS: usize = 16_384;
const USUAL_BYTES: usize = 1 << 30;
const MEMORY_SHARE: usize = 16;

pub struct Prompts {
    /// Longer steps come here.
    pub decode_tokens: usize,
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
        layers: &[Layer],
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
        let bytes =
            options.workspace_bytes.unwrap_or(usual.min(USUAL_BYTES).min(device.info().memory_bytes / MEMORY_SHARE));
        let workspace = device
            .allocate(bytes.min(MOST_WORKSPACE_BYTES))
            .map_err(|error| Error::Memory(format!("the workspace for long prompts does not fit: {error}")))?;
        let staging = |Layer { records, .. }: &Layer| {
            Streamer::STAGING_BYTES.min(2 * records.bytes().len()).max(2 * records.layout.bytes)
        };
        let streamer =
            streams.then(|| Streamer::new(device, layers.iter().map(staging).fold(0, usize::max))).transpose()?;
        Ok(Some(Self { decode_tokens: options.max_decode_tokens, kinds, workspace, streamer }))
    }

    /// # Safety
    ///
    /// As for `GpuExecutor::submit`; the work names the layer's resident records.
    pub unsafe fn run_resident(&self, stream: &Stream, layer: &Layer, work: &ExpertWork) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.kinds[layer.kind].enqueue(stream, work, (&self.workspace).into()) }
    }

    /// Waits for the stream, since the host plans the copies from the routes and from what the cache holds.
    ///
    /// # Safety
    ///
    /// As for `GpuExecutor::submit`.
    pub unsafe fn stream(
        &mut self,
        stream: &Stream,
        cached: &Cached,
        number: usize,
        layer: &Layer,
        step: &DeviceStep,
    ) -> Result<()> {
        stream.synchronize()?;
        // A failed step may have left rubbish in a slot, or a worker holding the CPU.
        cached.check()?;
        let pool = cached.cache.pool_of(number);
        let address = |slot: i32| usize::try_from(slot).map_or(0, |slot| pool.records.at(slot * pool.record_bytes));
        let resident: Vec<_> = cached.cache.entries(number)?.iter().map(|entry| address(entry.slot)).collect();
        let records = &*layer.records;
        let mut on_cpu = match &cached.helper {
            Helper::Cpu { side, .. } => {
                Some(|step: &HostStep, y: &mut [f32]| lock(side).executor.run(records, step, Output::Tokens(y)))
            }
            _ => None,
        };
        let streamed = StreamedLayer { kernels: &self.kinds[layer.kind], records, resident: &resident };
        let (streamer, cpu) =
            (self.streamer.as_mut().expect("a cached backend has one"), on_cpu.as_mut().map(|cpu| cpu as CpuLayer));
        // SAFETY: the caller's promise; slots change only in later steps on this stream.
        unsafe { streamer.run(stream, streamed, step, (&self.workspace).into(), cpu) }.map(drop)
    }
}
