//! Launches the kernels that look ahead.

use ftgen_core::abi::ahead::{CombineAheadArguments, EnsureAheadArguments, FetchAheadArguments, PrefetchArguments};

use super::abi::StepPlan;
use super::ensure_shape;
use crate::Result;
use crate::gpu::driver::{Device, Function, Launch, Module, Stream};

/// The launches are safe if the arguments' addresses stay valid until the stream has done the work.
#[derive(Clone)]
pub struct AheadKernels {
    pub plan: StepPlan,
    helping_blocks: u32,
    ensure: Function,
    fetch: Function,
    combine: Function,
    prefetch: Function,
    linger: Function,
}

#[allow(clippy::missing_safety_doc)]
impl AheadKernels {
    /// The first bundles lack them.
    pub(super) fn find(device: &Device, module: &Module, plan: &StepPlan) -> Option<Self> {
        let (function, multiprocessors) = (|name| module.function(name).ok(), device.info().multiprocessors);
        Some(Self {
            plan: plan.clone(),
            // Each one takes a multiprocessor on which the expert kernels could have started early.
            helping_blocks: multiprocessors.div_ceil(4).max(2),
            ensure: function("ensure_ahead")?,
            fetch: function("fetch_ahead")?,
            combine: function("combine_ahead")?,
            prefetch: function("prefetch")?,
            linger: function("linger")?,
        })
    }

    pub unsafe fn ensure(&self, stream: &Stream, arguments: &EnsureAheadArguments, slots: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&self.ensure, ensure_shape(&self.plan, &arguments.ensure, slots), arguments) }?)
    }

    pub unsafe fn fetch(&self, stream: &Stream, arguments: &FetchAheadArguments) -> Result<()> {
        let blocks = self.plan.fetch_blocks + self.helping_blocks;
        // SAFETY: the caller's promise.
        Ok(unsafe {
            stream.launch(&self.fetch, Launch::new(blocks, self.plan.fetch_threads).dependent(true), arguments)
        }?)
    }

    pub(super) unsafe fn combine(
        &self,
        stream: &Stream,
        shape: Launch,
        arguments: &CombineAheadArguments,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&self.combine, shape, arguments) }?)
    }

    pub unsafe fn prefetch(&self, stream: &Stream, arguments: &PrefetchArguments) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&self.prefetch, Launch::new(1, 32).dependent(true), arguments) }?)
    }

    /// Keeps the stream busy, as an engine's attention would.
    pub fn linger(&self, stream: &Stream, time: std::time::Duration) -> Result<()> {
        // SAFETY: the kernel touches no memory.
        Ok(unsafe { stream.launch(&self.linger, Launch::new(1, 32), &(time.as_nanos() as u64)) }?)
    }
}
