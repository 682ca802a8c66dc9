//! Where llama.cpp keeps the experts that we have claimed, and our splits' results: ggml's own CPU buffers, relabelled.
//!
//! Packing gives the pages of llama.cpp's copy back. A mapped file's come again by themselves. Allocated ones do not, so
//! such a buffer is *sealed*: it no longer says that it is host memory, and whoever else wants a tensor of it must ask
//! through `get_tensor`, which restores it first. Only the thread that loads it is told that it is host memory, since
//! llama.cpp would else read each tensor into a second copy first.

use std::collections::HashMap;
use std::ffi::{c_char, c_void};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use ftgen_core::os::memory::is_shared_mapping;

use crate::ggml::{Buffer, BufferType, Device, Node, SUCCESS, Status, Table, api, layout};
use crate::{guard, layers, lock, origin};

/// Places in a buffer's table.
const FREE: usize = 0;
const INIT_TENSOR: usize = 2;
pub const SET_TENSOR: usize = 4;
pub const GET_TENSOR: usize = 5;

pub type CopyTensor = unsafe extern "C" fn(Buffer, Node, *mut u8, usize, usize);

struct Kinds {
    open: BufferType,
    sealed: BufferType,
}

/// What ggml would have done with a buffer.
#[derive(Clone, Copy)]
struct Original {
    free: Option<unsafe extern "C" fn(Buffer)>,
    get_tensor: CopyTensor,
    memory: Memory,
    /// The thread that fills it, if it is sealed, until [`end_loading`].
    loader: Option<ThreadId>,
}

impl Original {
    fn is_loaded_by_this_thread(&self) -> bool {
        self.loader.is_some_and(|loader| loader == thread::current().id())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    MappedFile,
    Allocated,
    /// The program's own, which is left alone.
    Lent,
}

static KINDS: OnceLock<Kinds> = OnceLock::new();
static ORIGINALS: LazyLock<Mutex<HashMap<Buffer, Original>>> = LazyLock::new(Mutex::default);

/// Makes the buffer types of the device that owns the weights.
pub fn start(device: Device) {
    extern "C" fn name(_: BufferType) -> *const c_char {
        c"FTGEN".as_ptr()
    }
    extern "C" fn alignment(_: BufferType) -> usize {
        (api().backend_buft_get_alignment)((api().backend_cpu_buffer_type)())
    }
    extern "C" fn is_host(kind: BufferType) -> bool {
        kind == host_kind() || lock(&ORIGINALS).values().any(Original::is_loaded_by_this_thread)
    }
    let members = [
        (0, name as *const () as usize),
        (1, allocate as *const () as usize),
        (layout().alignment, alignment as *const () as usize),
        (layout().is_host, is_host as *const () as usize),
        (layout().type_device, device.0.as_ptr() as usize),
    ];
    let kind = || BufferType(Table::of(&members).leak());
    KINDS.get_or_init(|| Kinds { open: kind(), sealed: kind() });
}

fn kinds() -> &'static Kinds {
    KINDS.get().expect("the devices have been made")
}

pub fn host_kind() -> BufferType {
    kinds().open
}

pub fn is_ours(kind: BufferType) -> bool {
    kind == kinds().open || kind == kinds().sealed
}

pub fn is_sealed(tensor: Node) -> bool {
    tensor.buffer().is_some_and(|buffer| buffer.kind() == kinds().sealed)
}

/// ggml does not tell us when a loading ends. A thread that makes a context or plans a graph has ended its own, and
/// whoever loaded the buffer that is `in_graph` has too.
pub fn end_loading(in_graph: Option<Buffer>) {
    for (&buffer, original) in lock(&ORIGINALS).iter_mut() {
        if original.is_loaded_by_this_thread() || Some(buffer) == in_graph {
            original.loader = None;
        }
    }
}

pub fn memory_of(buffer: Buffer) -> Memory {
    lock(&ORIGINALS).get(&buffer).map_or(Memory::Lent, |original| original.memory)
}

/// Whether it is the routed experts' weights, biases or scales, in one of our buffers. A LoRA's tensors follow the
/// model's into these buffers, under longer names.
pub fn is_expert_tensor(tensor: Node) -> bool {
    tensor.viewed.is_none()
        && tensor.buffer().is_some_and(|buffer| is_ours(buffer.kind()))
        && tensor.name().rsplit_once("_exps.").is_some_and(|(_, suffix)| ["weight", "bias", "scale"].contains(&suffix))
}

/// Puts a word into a buffer's struct, and returns the one that was there.
///
/// # Safety
///
/// The word suits its place, and no other thread uses the buffer yet.
pub unsafe fn replace(buffer: Buffer, place: usize, word: usize) -> usize {
    // SAFETY: the place is within the struct, whose layout has been checked.
    unsafe { buffer.0.add(place).replace(word) }
}

/// Sends every copy through `set_tensor` and `get_tensor`.
///
/// # Safety
///
/// No other thread uses the buffer yet.
pub unsafe fn drop_bulk_copies(buffer: Buffer) {
    for &place in layout().bulk_copies {
        // SAFETY: these functions are optional.
        unsafe { replace(buffer, place, 0) };
    }
}

fn adopt(buffer: Buffer, memory: Memory) -> Buffer {
    // SAFETY: the buffer is new, and each word is a function of its place's signature, or a buffer type.
    let original = unsafe {
        drop_bulk_copies(buffer);
        replace(buffer, layout().buffer_type, host_kind().0.as_ptr() as usize);
        replace(buffer, INIT_TENSOR, init_tensor as *const () as usize);
        let free = replace(buffer, FREE, free as *const () as usize);
        let get_tensor = replace(buffer, GET_TENSOR, get_tensor as *const () as usize);
        let free = std::mem::transmute::<usize, Option<unsafe extern "C" fn(Buffer)>>(free);
        Original { free, get_tensor: std::mem::transmute::<usize, CopyTensor>(get_tensor), memory, loader: None }
    };
    lock(&ORIGINALS).insert(buffer, original);
    buffer
}

extern "C" fn allocate(_: BufferType, bytes: usize) -> Option<Buffer> {
    let buffer = (api().backend_buft_alloc_buffer)((api().backend_cpu_buffer_type)(), bytes)?;
    Some(adopt(buffer, Memory::Allocated))
}

pub extern "C" fn wrap(_: Device, start: *mut c_void, bytes: usize, _largest_tensor: usize) -> Option<Buffer> {
    // SAFETY: the caller keeps the memory for as long as the buffer.
    let buffer = unsafe { (api().backend_cpu_buffer_from_ptr)(start, bytes) }?;
    Some(adopt(buffer, if is_shared_mapping(start.addr()) { Memory::MappedFile } else { Memory::Lent }))
}

/// Only its tensors tell a buffer of weights from one of results, and they come before anybody takes its address.
extern "C" fn init_tensor(buffer: Buffer, tensor: Node) -> Status {
    if is_expert_tensor(tensor)
        && !buffer.holds_weights()
        && tensor.sources[0].is_none()
        && memory_of(buffer) == Memory::Allocated
        && !is_sealed(tensor)
    {
        guard((), || origin::keep_open_files(buffer));
        // SAFETY: the loader alone has the buffer, and the word is a buffer type.
        unsafe { replace(buffer, layout().buffer_type, kinds().sealed.0.as_ptr() as usize) };
        lock(&ORIGINALS).entry(buffer).and_modify(|original| original.loader = Some(thread::current().id()));
    }
    SUCCESS
}

extern "C" fn get_tensor(buffer: Buffer, tensor: Node, to: *mut u8, offset: usize, bytes: usize) {
    let original = lock(&ORIGINALS)[&buffer];
    if is_expert_tensor(tensor.owner()) {
        guard((), || layers::restore(tensor.owner()));
    }
    // SAFETY: these are the arguments that ggml meant for it.
    unsafe { (original.get_tensor)(buffer, tensor, to, offset, bytes) }
}

extern "C" fn free(buffer: Buffer) {
    guard((), || layers::forget(buffer));
    origin::forget(buffer);
    let original = lock(&ORIGINALS).remove(&buffer);
    if let Some(free) = original.and_then(|original| original.free) {
        // SAFETY: it is this buffer's own, and nothing of ours points into the memory any more.
        unsafe { free(buffer) }
    }
}
