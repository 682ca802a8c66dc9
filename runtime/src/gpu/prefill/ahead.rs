//! Keeps the link busy between two layers of a prompt, while the engine computes its attention.
//!
//! A long batch routes to nearly every expert, so some of the next layer's can be sent before its routes are known.

use std::sync::Arc;

use crate::Result;
use crate::gpu::driver::{Buffer, Device, DevicePtr, Stream, Transfer};
use crate::store::Records;

/// The layer that will be streamed next.
pub struct NextLayer {
    pub records: Arc<Records>,
    /// For each owned expert, its record's address in the cache, or 0.
    pub resident: Vec<DevicePtr>,
}

struct Shelf {
    memory: Buffer,
    /// The layer, and which of its experts lie here, in order.
    holds: Option<(Arc<Records>, Vec<usize>)>,
}

pub struct Lookahead {
    /// One is read by the running layer while the other is filled.
    shelves: [Shelf; 2],
    pub next: Option<NextLayer>,
}

impl Lookahead {
    pub fn new(device: &Device, shelf_bytes: usize) -> Result<Self> {
        let shelf = || Ok::<_, crate::Error>(Shelf { memory: device.allocate(shelf_bytes)?, holds: None });
        Ok(Self { shelves: [shelf()?, shelf()?], next: None })
    }

    /// `resident`, with the layer's experts that have been sent ahead.
    pub fn addresses(&self, records: &Records, resident: &[DevicePtr]) -> Vec<DevicePtr> {
        let mut addresses = resident.to_vec();
        for shelf in &self.shelves {
            for (place, &expert) in shelf.experts_of(records).iter().enumerate() {
                addresses[expert] = shelf.memory.at(place * records.layout.bytes);
            }
        }
        addresses
    }

    /// Sends some of the next layer's misses, once.
    ///
    /// # Safety
    ///
    /// Only the `running` layer's kernels have yet to end, and later ones wait for what `copies` has been given.
    pub unsafe fn send(&mut self, copies: &Stream, running: &Records) -> Result<()> {
        let Some(NextLayer { records, resident }) = self.next.take() else { return Ok(()) };
        let Some(shelf) = self.shelves.iter_mut().find(|shelf| shelf.experts_of(running).is_empty()) else {
            return Ok(());
        };
        let record_bytes = records.layout.bytes;
        let mut experts: Vec<_> = (0..resident.len()).filter(|&expert| resident[expert] == 0).collect();
        // The others are left for the link and the CPU to share by their routes.
        experts.truncate((shelf.memory.bytes() / record_bytes).min(experts.len() / 4));
        shelf.holds = None;
        let mut to = shelf.memory.ptr();
        for run in experts.chunk_by(|a, b| a + 1 == *b) {
            let (from, bytes) = (records.bytes()[run[0] * record_bytes..].as_ptr(), run.len() * record_bytes);
            // SAFETY: the shelf has room, nothing reads it, and its owner waits for the copies before it is dropped.
            unsafe { copies.copy(Transfer::ToDevice { to, from }, bytes) }?;
            to += bytes as u64;
        }
        shelf.holds = Some((records, experts));
        Ok(())
    }
}

impl Shelf {
    fn experts_of(&self, records: &Records) -> &[usize] {
        self.holds.as_ref().filter(|(own, _)| std::ptr::eq(&**own, records)).map_or(&[], |(_, experts)| experts)
    }
}
