//! Fetches from layers that could not be pinned: the CPU first copies the chosen records to a small pinned buffer.
//!
//! The request is an ordinary one, of a token with no values, whose ids are the words of ensure's list of fetches.

use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;

use crate::gpu::cache::{SlotCache, Source};
use crate::gpu::driver::{Buffer, Stream};
use crate::gpu::handshake::{Capacity, Handshake, Request};
use crate::gpu::step::abi::MOST_FETCHES;
use crate::gpu::step::{Parts, StepKernels};
use crate::store::Records;
use crate::{DeviceArray, DeviceStep, Dtype, Result, Wait};

/// The buffer's size, unless one record is larger.
const MOST_BYTES: usize = 64 << 20;
const COPY_BYTES: usize = 256 << 10;

pub struct Staging {
    pub handshake: Handshake,
    pub buffer: Arc<Buffer>,
    /// How many records the buffer holds.
    pub records: usize,
}

impl Staging {
    pub fn new(kernels: &StepKernels, layers: Vec<Arc<Records>>, wait: Wait, deadline: Duration) -> Result<Self> {
        let most = |size: fn(&Records) -> usize| layers.iter().map(|layer| size(layer)).fold(1, usize::max);
        let largest = most(|layer| layer.layout.bytes);
        let mut records = (MOST_BYTES / largest).clamp(1, most(|layer| layer.owned.len()).min(MOST_FETCHES as usize));
        // The quota that stopped the layers may be all but used up.
        let buffer = loop {
            match kernels.device.pinned(records * largest) {
                Err(_) if records > 1 => records /= 2,
                buffer => break Arc::new(buffer?),
            }
        };
        let (target, hidden) = (buffer.clone(), vec![0; layers.len()]);
        let stage = move |Request { layer, step, .. }: Request| {
            let (layer, count) = (&layers[layer], step.ids[0] as usize);
            // SAFETY: ensure lists no more than the buffer holds, and the GPU reads it only after the answer.
            let staged = unsafe { std::slice::from_raw_parts_mut(target.host(), count * layer.layout.bytes) };
            staged.par_chunks_mut(layer.layout.bytes).zip(step.ids[2..].par_chunks(2)).for_each(|(to, fetch)| {
                let from = layer.record(layer.owned.start + fetch[0] as usize).par_chunks(COPY_BYTES);
                to.par_chunks_mut(COPY_BYTES).zip(from).for_each(|(to, from)| to.copy_from_slice(from));
            });
            Ok(())
        };
        let capacity = Capacity { tokens: 1, routes: 2 * (1 + records), hidden: 0 };
        let handshake = Handshake::new(kernels, capacity, hidden, wait, deadline, Box::new(stage))?;
        Ok(Self { handshake, buffer, records })
    }

    /// Has the CPU copy what ensure has just listed, and returns where fetch will find it.
    ///
    /// # Safety
    ///
    /// Ensure's cap was at most `records`. This and the cache outlive the work.
    pub unsafe fn stage(&self, stream: &Stream, layer: usize, cache: &SlotCache) -> Result<Source> {
        let list = DeviceArray { address: cache.fetches.ptr(), dtype: Dtype::F32 };
        let step = DeviceStep { tokens: 1, top_k: 2 * (1 + self.records), x: list, ids: list, weights: list, y: list };
        let parts = Parts { hidden: 0, sources: 0, gpu_rows: 0, balance: 0 };
        // SAFETY: the list has that many words, and a step with no values writes nothing.
        unsafe {
            self.handshake.publish(stream, layer, &step, list.address)?;
            self.handshake.combine(stream, &step, &parts)?;
        }
        Ok(Source::Staged(self.buffer.ptr()))
    }
}
