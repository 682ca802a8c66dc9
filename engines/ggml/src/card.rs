//! Our half of a card that ggml-cuda drives.
//!
//! ggml-cuda's stream is private, so steps run on one of ours, between two of ggml's events:
//!
//! ```text
//! ggml-cuda:  attention, router, record ready               wait done, the next layer
//! ours:                              wait ready, step, record done
//! ```
//!
//! Results lie in a copy of ggml-cuda's buffer type. It knows its types by their name function and device, so it reads
//! them in place; the scheduler tells types by their address, so it keeps the block in one split of ours.

use std::ffi::{CString, c_char};
use std::sync::{LazyLock, Mutex, OnceLock};

use ftgen::{Backend as Mode, Error, Result};
use ftgen_runtime::gpu::driver::{self, Stream};

use crate::buffers::{CopyTensor, GET_TENSOR, SET_TENSOR, drop_bulk_copies};
use crate::ggml::{Backend, Buffer, BufferType, Device, Event, Layout, Node, Table, api, layout, text};
use crate::hook::{Hook, NewBackend};
use crate::{devices, fit, lock, options};

pub struct Card {
    /// Its place among all.
    pub number: usize,
    pub name: CString,
    pub ggml_device: Device,
    pub results: BufferType,
    /// Opened by the first step, so that an idle card gets no context.
    lane: OnceLock<Result<Lane, String>>,
}

/// The stream of all contexts' steps on a card.
pub struct Lane {
    pub stream: Stream,
    /// ggml's events and the driver's own in them: ready, then done. A wait takes an event's latest recording, so
    /// every step can use the same two.
    events: Mutex<[(Event, driver::Event); 2]>,
}

pub fn all() -> &'static [Card] {
    static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
        let devices = (0..(api().backend_dev_count)()).map(|index| (api().backend_dev_get)(index));
        let is_cuda =
            |device: &Device| text((api().backend_reg_name)((api().backend_dev_backend_reg)(*device))) == "CUDA";
        devices.filter(is_cuda).filter(|_| options().backend != Mode::Cpu).enumerate().map(Card::new).collect()
    });
    &CARDS
}

/// Blocks the host until every step has ended.
pub fn synchronize_all() {
    for lane in all().iter().filter_map(|card| card.lane.get()?.as_ref().ok()) {
        // A card that has failed fails the next step too, which reports it.
        let _ = lane.stream.synchronize();
    }
}

impl Card {
    fn new((number, ggml_device): (usize, Device)) -> Self {
        let (original, mut table) = ((api().backend_dev_buffer_type)(ggml_device), Table::of(&[]));
        let words = layout().type_device + 2;
        // SAFETY: a buffer type is its table, its device and its context.
        table.0[..words].copy_from_slice(unsafe { std::slice::from_raw_parts(original.0.as_ptr(), words) });
        table.0[1] = allocate as *const () as usize;
        table.0[layout().tensor_size()] = bytes_needed as *const () as usize;
        // SAFETY: ggml-cuda allocates its devices, and all have the same function in this place.
        unsafe { NEW_PEER.install(ggml_device.0, Layout::NEW_BACKEND, new_peer) };
        let name = CString::new(format!("FTGEN_CUDA{number}")).expect("it has no NUL");
        Self { number, name, ggml_device, results: BufferType(table.leak()), lane: OnceLock::new() }
    }

    pub fn lane(&self) -> Result<&Lane> {
        let lane = self.lane.get_or_init(|| self.open().map_err(|error| error.to_string()));
        lane.as_ref().map_err(|reason| Error::Unavailable(reason.clone()))
    }

    fn open(&self) -> Result<Lane> {
        let event = || {
            let no_events = || Error::Unavailable("this ggml-cuda is built without events".into());
            (api().backend_event_new)(self.ggml_device).ok_or_else(no_events)
        };
        // Making an event also makes the card's context this thread's current one.
        let (events, device) = ([event()?, event()?], driver::Device::current()?);
        // SAFETY: ggml-cuda's event is its device, then a CUDA event of this context. They are never freed.
        let events = events.map(|event| (event, unsafe { device.adopt_event(event.0.add(1).read()) }));
        Ok(Lane { stream: device.stream()?, events: Mutex::new(events) })
    }
}

impl Lane {
    /// Puts work on our stream, after what `peer` has been given so far, and before what it is given next. Without a
    /// peer, the inputs have been copied in by the host, which then waits for the results too.
    pub fn between(&self, peer: Option<Backend>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let [ready, done] = &*lock(&self.events);
        if let Some(peer) = peer {
            (api().backend_event_record)(ready.0, peer);
            self.stream.wait(&ready.1)?;
        }
        enqueue()?;
        match peer {
            Some(peer) => {
                self.stream.record(&done.1)?;
                (api().backend_event_wait)(peer, done.0);
            }
            None => self.stream.synchronize()?,
        }
        Ok(())
    }
}

/// ggml-cuda's own `set_tensor` and `get_tensor`.
static COPIES: [Hook<CopyTensor>; 2] = [Hook::new(), Hook::new()];

/// Our backend never blocks in `synchronize`, so the host's copies to and from our results wait for themselves.
extern "C" fn copy_when_idle<const WHICH: usize>(
    buffer: Buffer,
    tensor: Node,
    host: *mut u8,
    offset: usize,
    bytes: usize,
) {
    synchronize_all();
    // SAFETY: these are the arguments that ggml meant for it.
    unsafe { COPIES[WHICH].original()(buffer, tensor, host, offset, bytes) }
}

static NEW_PEER: Hook<NewBackend> = Hook::new();
static COPY_TO_PEER: Hook<extern "C" fn(Backend, Backend, Node, Node) -> bool> = Hook::new();

extern "C" fn new_peer(device: Device, parameters: *const c_char) -> Option<Backend> {
    // SAFETY: these are the arguments that ggml meant for it.
    let peer = unsafe { NEW_PEER.original()(device, parameters) }?;
    // SAFETY: a backend begins with its table, and all of ggml-cuda's have the same function in this place.
    unsafe { COPY_TO_PEER.install(peer.0, layout().copy_async(), copy_to_peer) };
    Some(peer)
}

/// Another card copies our results without `get_tensor`. The scheduler offers that card's backend the copy first, and
/// blocks the host when it declines, as ggml-cuda does for any backend but its own.
extern "C" fn copy_to_peer(from: Backend, peer: Backend, original: Node, copy: Node) -> bool {
    if devices::card_of((api().backend_get_device)(from)).is_some() {
        synchronize_all();
    }
    COPY_TO_PEER.original()(from, peer, original, copy)
}

/// ggml-cuda's own buffer type, of which a card's type for results is a copy.
fn original_of(results: BufferType) -> Option<BufferType> {
    (api().backend_buft_get_device)(results).map(|device| (api().backend_dev_buffer_type)(device))
}

extern "C" fn bytes_needed(kind: BufferType, tensor: Node) -> usize {
    let usual = original_of(kind).map_or(tensor.bytes(), |kind| (api().backend_buft_get_alloc_size)(kind, tensor));
    fit::pretended_bytes(tensor).unwrap_or(usual)
}

extern "C" fn allocate(kind: BufferType, bytes: usize) -> Option<Buffer> {
    let buffer = (api().backend_buft_alloc_buffer)(original_of(kind)?, bytes)?;
    // SAFETY: the buffer is new, and all of ggml-cuda's have the same functions in these places.
    unsafe {
        COPIES[0].install(buffer.0, SET_TENSOR, copy_when_idle::<0>);
        COPIES[1].install(buffer.0, GET_TENSOR, copy_when_idle::<1>);
        drop_bulk_copies(buffer);
    }
    Some(buffer)
}
