//! Fetches from layers that are on disk, or could not be pinned: the CPU first copies the chosen records to a small pinned buffer.

use std::sync::{Arc, Mutex};

use crate::cpu::pool::{Placement, Pool};
use crate::gpu::cache::{SlotCache, Source};
use crate::gpu::driver::{Buffer, Stream};
use crate::gpu::handshake::{Handshake, StagingRequest};
use crate::gpu::host::Host;
use crate::gpu::step::StepKernels;
use crate::gpu::step::abi::MOST_FETCHES;
use crate::store::Records;
use crate::{Backend, Options, Result, Wait};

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
    pub fn new(kernels: &StepKernels, host: &Arc<Host>, wait: Wait, options: &Options) -> Result<Self> {
        let most = |size: fn(&Records) -> usize| host.layers.iter().map(|layer| size(layer)).fold(1, usize::max);
        let largest = most(|layer| layer.layout.bytes);
        let mut records = (MOST_BYTES / largest).clamp(1, most(|layer| layer.owned.len()).min(MOST_FETCHES as usize));
        // The quota that stopped the layers may be all but used up.
        let buffer = loop {
            match kernels.device.pinned(records * largest) {
                Err(_) if records > 1 => records /= 2,
                buffer => break Arc::new(buffer?),
            }
        };
        let mut copiers =
            (options.backend != Backend::Hybrid).then(|| Pool::new(&Placement::from(options))).transpose()?;
        let (target, layers, host) = (buffer.clone(), host.layers.len(), host.clone());
        let stage = move |StagingRequest { layer, fetches }: StagingRequest| {
            let each = host.layers[layer].layout.bytes;
            // SAFETY: ensure lists no more than the buffer holds, and the GPU reads it only after the answer.
            let staged = unsafe { std::slice::from_raw_parts_mut(target.host(), fetches.len() * each) };
            let experts: Vec<_> = fetches.iter().map(|&[expert, _slot]| expert as usize).collect();
            if experts.is_empty() {
                return Ok(());
            }
            host.read(layer, &experts, 1, |arrived| {
                let record = |expert| arrived.iter().find(|(own, _)| own == expert).map(|&(_, record)| record);
                let moves =
                    staged.chunks_mut(each).zip(&experts).filter_map(|(to, expert)| Some((to, record(expert)?)));
                host.on_threads(copiers.as_mut(), |pool| copy_together(pool, moves))
            })
        };
        let handshake = Handshake::for_staging(kernels, records, layers, wait, options.deadline(), stage)?;
        Ok(Self { handshake, buffer, records })
    }

    /// Has the CPU copy what ensure has just listed, and returns where fetch will find it.
    ///
    /// # Safety
    ///
    /// Ensure's cap was at most `records`. This and the cache outlive the work.
    pub unsafe fn stage(&self, stream: &Stream, layer: usize, cache: &SlotCache) -> Result<Source> {
        // SAFETY: the cache's list has room for the most fetches, and outlives the work.
        unsafe { self.handshake.request_staging(stream, layer, cache.fetches.ptr(), self.records) }?;
        Ok(Source::Staged(self.buffer.ptr()))
    }
}

/// Copies each record to its place, in pieces that the threads take in turn.
fn copy_together<'a>(pool: &mut Pool, records: impl Iterator<Item = (&'a mut [u8], &'a [u8])> + Send) -> Result<()> {
    let pieces = Mutex::new(records.flat_map(|(to, from)| to.chunks_mut(COPY_BYTES).zip(from.chunks(COPY_BYTES))));
    let next = || pieces.lock().expect("nothing panics under it").next();
    pool.run(|_| std::iter::from_fn(next).for_each(|(to, from)| to.copy_from_slice(from)))
}
