//! What ggml sees of the plug-in: a registry with a device for each CUDA card, then one on the host.
//!
//! They are accelerators, which llama.cpp adds to every context, and asks first about each weight that stays on the host.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use crate::card::{self, Card};
use crate::ggml::{Backend, BufferType, Device, DeviceKind, Layout, Node, Registry, Table, api, layout};
use crate::{backend, buffers, claims, guard, layers};

/// `struct ggml_backend_dev_props`. Older versions have padding in the place of the last member.
#[repr(C)]
struct Properties {
    name: *const c_char,
    description: *const c_char,
    memory: [usize; 2],
    kind: DeviceKind,
    id: *const c_char,
    asynchronous: bool,
    host_buffer: bool,
    buffer_from_host_ptr: bool,
    events: bool,
    mmap: bool,
}

/// The cards' in their order, then the host's.
static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

fn devices() -> &'static [Device] {
    DEVICES.get().expect("the registry has been made")
}

pub fn card_of(device: Device) -> Option<&'static Card> {
    card::all().get(devices().iter().position(|own| *own == device)?)
}

pub fn registry() -> Registry {
    let members = [
        (0, layout().api_version),
        (1, registry_name as *const () as usize),
        (2, device_count as *const () as usize),
        (3, device_at as *const () as usize),
        (4, function_named as *const () as usize),
    ];
    let registry = Registry(Table::of(&members).leak());
    let members = [
        (0, name as *const () as usize),
        (1, description as *const () as usize),
        (2, memory as *const () as usize),
        (3, kind as *const () as usize),
        (4, properties as *const () as usize),
        (Layout::NEW_BACKEND, new_backend as *const () as usize),
        (6, buffer_type as *const () as usize),
        (8, buffers::wrap as *const () as usize),
        (9, supports_node as *const () as usize),
        (10, supports_buffer_type as *const () as usize),
        (Layout::DEVICE_REGISTRY, registry.0.as_ptr() as usize),
    ];
    let devices = DEVICES.get_or_init(|| (0..=card::all().len()).map(|_| Device(Table::of(&members).leak())).collect());
    buffers::start(devices[devices.len() - 1]);
    registry
}

extern "C" fn registry_name(_: Registry) -> *const c_char {
    c"FTGEN".as_ptr()
}

/// Older versions register a library again each time that it is loaded.
extern "C" fn device_count(registry: Registry) -> usize {
    let entries = (0..(api().backend_reg_count)()).filter(|&index| (api().backend_reg_get)(index) == registry);
    if entries.count() > 1 { 0 } else { devices().len() }
}

extern "C" fn device_at(_: Registry, index: usize) -> Option<Device> {
    devices().get(index).copied()
}

extern "C" fn function_named(_: Registry, name: *const c_char) -> Option<extern "C" fn(Backend, c_int)> {
    // SAFETY: the name ends in NUL.
    (unsafe { CStr::from_ptr(name) } == c"ggml_backend_set_n_threads").then_some(backend::set_threads)
}

pub extern "C" fn name(device: Device) -> *const c_char {
    card_of(device).map_or(c"FTGEN", |card| &card.name).as_ptr()
}

extern "C" fn description(_: Device) -> *const c_char {
    c"ftgen's expert layers".as_ptr()
}

extern "C" fn memory(_: Device, free: &mut usize, total: &mut usize) {
    (*free, *total) = (0, 0);
}

extern "C" fn kind(_: Device) -> DeviceKind {
    DeviceKind::Accelerator
}

extern "C" fn properties(device: Device, properties: &mut Properties) {
    *properties = Properties {
        name: name(device),
        description: description(device),
        memory: [0; 2],
        kind: kind(device),
        id: std::ptr::null(),
        // Without these two, llama.cpp stops pipelining over several GPUs. It copes with an event that it does not get.
        asynchronous: true,
        events: true,
        host_buffer: false,
        buffer_from_host_ptr: card_of(device).is_none(),
        mmap: true,
    };
}

extern "C" fn new_backend(device: Device, _parameters: *const c_char) -> Option<Backend> {
    guard(None, || {
        buffers::end_loading(None);
        layers::make_room_on_cards();
        Some(backend::new(device))
    })
}

extern "C" fn buffer_type(device: Device) -> BufferType {
    card_of(device).map_or_else(buffers::host_kind, |card| card.results)
}

extern "C" fn supports_node(device: Device, node: Node) -> bool {
    guard(false, || {
        buffers::end_loading(node.sources[0].and_then(|source| source.buffer()));
        claims::supports(card_of(device), node)
    })
}

/// An input in a type that is not supported comes to `backend::copy_input`, with the backend that made it. That is how
/// we get at CUDA's stream.
extern "C" fn supports_buffer_type(device: Device, kind: BufferType) -> bool {
    match card_of(device) {
        _ if buffers::is_ours(kind) => true,
        Some(card) => kind == card.results,
        None => (api().backend_buft_is_host)(kind),
    }
}
