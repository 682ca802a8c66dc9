//! The host's end of looking ahead: it copies a forecast's records to the spare slots, and has the CPU warm the others.
//!
//! A graph cannot leave work running for the engine's next kernels to overlap, so the copies go on a stream that only the
//! host feeds. No step waits for them.

use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ftgen_core::abi::ahead::{Forecast, LAST_PARTS, MOST_GUESSES, MOST_SPARES, RECEIPT_BITS, RECORD_PARTS};

use crate::cpu::pool::{Errand, spin_until};
use crate::gpu::driver::{Buffer, Device, DevicePtr, Stream, Transfer};
use crate::gpu::handshake::Sideline;
use crate::gpu::host::Host;
use crate::gpu::pinning::Pinned;
use crate::{Result, Threads};

/// A forecast's spare slots take this much, unless two records are more.
const SPARE_BYTES: usize = 32 << 20;

const PATIENCE: Duration = Duration::from_micros(30);

/// Offsets in the pinned memory, which begins with the doorbell.
const FORECASTS: usize = 128;
const RECEIPTS: usize = FORECASTS + 2 * size_of::<Forecast>();
const MOST_COPIES: usize = MOST_SPARES as usize + 1;

pub struct Courier {
    host: Arc<Host>,
    pub mail: Buffer,
    pub spare_slots: Buffer,
    /// For each of two forecasts.
    pub spares: usize,
    pub receipts: Buffer,
    link: Mutex<Link>,
    /// The last forecast that has been taken for warming.
    taken: AtomicU32,
}

struct Link {
    stream: Stream,
    /// The last forecast that has been seen to.
    sequence: u32,
    /// Keeps the records readable while they are copied.
    _pinned: Vec<Arc<Pinned>>,
}

/// A forecast, as far as it names experts that exist.
struct Order {
    layer: usize,
    for_link: Vec<usize>,
    link_parts: usize,
    for_cpu: Vec<usize>,
}

impl Courier {
    pub fn new(device: &Device, host: &Arc<Host>, pinned: Vec<Arc<Pinned>>) -> Result<Self> {
        let largest = pinned.iter().map(|layer| layer.records.layout.bytes).fold(1, usize::max);
        let spares = (SPARE_BYTES / largest).clamp(2, MOST_SPARES as usize);
        Ok(Self {
            host: host.clone(),
            mail: device.pinned(RECEIPTS + 4 * MOST_COPIES)?,
            spare_slots: device.allocate(2 * spares * largest)?,
            spares,
            receipts: device.zeroed(2 * size_of::<u32>())?,
            link: Mutex::new(Link { stream: device.stream()?, sequence: 0, _pinned: pinned }),
            taken: AtomicU32::new(0),
        })
    }

    pub fn spare_bytes(&self) -> usize {
        self.spare_slots.bytes() / (2 * self.spares)
    }

    pub fn forecasts(&self) -> DevicePtr {
        self.mail.at(FORECASTS)
    }

    fn doorbell(&self) -> u32 {
        self.mail.word(0).load(Acquire)
    }

    fn has_news(&self) -> bool {
        self.doorbell() != self.taken.load(Relaxed)
    }

    /// A forecast, unless it has been taken before.
    fn take_order(&self, sequence: u32) -> Option<Order> {
        (self.taken.swap(sequence, Relaxed) != sequence).then(|| self.order(sequence))?
    }

    /// For a host that waits for the GPU to come to a step of `layer`: sees to the forecast for that step, once. The step's
    /// own forecast is for the next layer, and stays.
    pub fn prepare_for(self: &Arc<Self>, layer: usize, threads: Threads, is_called: &(dyn Fn() -> bool + Sync)) {
        let sequence = self.doorbell();
        if self.member(sequence, offset_of!(Forecast, layer)) == layer
            && let Some(order) = self.take_order(sequence)
        {
            self.run();
            self.warm(&order, threads, is_called);
        }
    }

    fn member(&self, sequence: u32, offset: usize) -> usize {
        self.mail.word(FORECASTS + sequence as usize % 2 * size_of::<Forecast>() + offset).load(Acquire) as usize
    }

    /// The GPU may be writing over it. What is then read is of no use, but no step believes its receipts any more.
    fn order(&self, sequence: u32) -> Option<Order> {
        let member = |offset| self.member(sequence, offset);
        if member(offset_of!(Forecast, sequence)) != sequence as usize {
            return None;
        }
        let (layer, link_parts) = (member(offset_of!(Forecast, layer)), member(offset_of!(Forecast, link_parts)));
        let (owned, links) = (&self.host.layers.get(layer)?.owned, link_parts.div_ceil(RECORD_PARTS as usize));
        let count = (links + member(offset_of!(Forecast, warmed))).min(MOST_GUESSES as usize);
        let expert = |place| Some(owned.start + member(offset_of!(Forecast, experts) + 4 * place));
        let experts = (0..count).map(|place| expert(place).filter(|expert| owned.contains(expert)));
        let mut for_link = experts.collect::<Option<Vec<_>>>().filter(|_| links <= self.spares)?;
        Some(Order { layer, link_parts, for_cpu: for_link.split_off(links), for_link })
    }

    /// Has `threads` read the CPU's part of a forecast, until a request or the next forecast comes. If they are our own,
    /// one of them starts the link's part first.
    fn warm(self: &Arc<Self>, order: &Order, threads: Threads, is_called: &(dyn Fn() -> bool + Sync)) {
        let errand = (threads.team.is_none() && order.link_parts > 0).then(|| Arc::downgrade(self) as _);
        self.host.prepare(threads, errand, order.layer, &order.for_cpu, &|| is_called() || self.has_news());
    }

    /// Starts the copies of the latest forecast, each followed by its receipt.
    fn send(&self) -> Result<()> {
        let Ok(mut link) = self.link.try_lock() else { return Ok(()) };
        let sequence = self.doorbell();
        let is_new = std::mem::replace(&mut link.sequence, sequence) != sequence;
        let Some(order) = self.order(sequence).filter(|order| is_new && order.link_parts > 0) else { return Ok(()) };
        let (records, whole) = (&self.host.layers[order.layer], RECORD_PARTS as usize);
        if records.layout.bytes > self.spare_bytes() {
            return Ok(());
        }
        // Copies that are still under way have yet to read their receipts. The last of them is usually about to end.
        if !spin_until(PATIENCE, || link.stream.is_idle().unwrap_or(false)) {
            return Ok(());
        }
        let (part_bytes, last) = (records.layout.bytes / whole, order.link_parts.saturating_sub(LAST_PARTS as usize));
        let is_end = |&parts: &usize| parts % whole == 0 || parts == last || parts == order.link_parts;
        let (mut sent, turn) = (0, sequence as usize % 2);
        for (copy, end) in (1..=order.link_parts).filter(is_end).enumerate() {
            let (spare, offset) = (sent / whole, sent % whole * part_bytes);
            let from = records.record(order.for_link[spare])[offset..].as_ptr();
            let to = self.spare_slots.at((2 * spare + turn) * self.spare_bytes() + offset);
            let receipt = self.mail.word(RECEIPTS + 4 * copy);
            receipt.store(sequence << RECEIPT_BITS | end as u32, Relaxed);
            // SAFETY: the parts lie within one record and one spare slot, and this waits for its stream before it frees
            // either. No kernel reads the slot before the receipt, which stays as it is until the stream is idle.
            unsafe {
                link.stream.copy(Transfer::ToDevice { to, from }, (end - sent) * part_bytes)?;
                link.stream
                    .copy(Transfer::ToDevice { to: self.receipts.at(4 * turn), from: receipt.as_ptr().cast() }, 4)?;
            }
            sent = end;
        }
        Ok(())
    }
}

impl Errand for Courier {
    /// After a failed copy, no receipt follows, and the step fetches the record itself.
    fn run(&self) {
        if let Err(error) = self.send() {
            tracing::debug!("an early fetch failed: {error}");
        }
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        // A card that fails here has stopped copying too.
        let _ = self.link.get_mut().map(|link| link.stream.synchronize());
    }
}

/// What the polling thread does when it sees a new forecast.
pub struct Rounds {
    courier: Arc<Courier>,
    /// The thread also answers for the CPU. It must then not call the driver, where it could wait for an engine's
    /// thread, which waits for the GPU, which waits for that answer.
    serves_rows: bool,
}

impl Rounds {
    pub fn new(courier: &Arc<Courier>, serves_rows: bool) -> Box<Self> {
        Box::new(Self { courier: courier.clone(), serves_rows })
    }
}

impl Sideline for Rounds {
    fn is_due(&self) -> bool {
        self.courier.has_news()
    }

    fn run(&mut self, is_called: &(dyn Fn() -> bool + Sync)) {
        let order = self.courier.take_order(self.courier.doorbell());
        if !self.serves_rows {
            self.courier.run();
        }
        if let Some(order) = order {
            self.courier.warm(&order, Threads::default(), is_called);
        }
    }
}
