//! The ggml that has loaded us. Its library's name, its tables and its operators' numbers change between versions, so
//! nothing is linked and no header is used.

mod layout;
mod tensor;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use ftgen_core::os::process::{Library, file_of, loaded_library, mapped_files, program};
pub use layout::{Layout, Table};
pub use tensor::{Node, Tensor, layer_number, text};

/// Defines a pointer to one of ggml's objects. ggml keeps each alive for as long as it calls us with it.
macro_rules! handles {
    ($($name:ident)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub NonNull<usize>);

        // SAFETY: it is only an address, and ggml's objects belong to no thread.
        unsafe impl Send for $name {}
        // SAFETY: as for `Send`.
        unsafe impl Sync for $name {}
    )*};
}
handles!(Registry Device Backend BufferType Buffer Event Graph Context);

#[derive(Clone, Copy)]
#[repr(C)]
pub enum DeviceKind {
    Cpu = 0,
    Gpu = 1,
    IntegratedGpu = 2,
    Accelerator = 3,
}

/// `enum ggml_status`
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const FAILED: Status = -1;
pub const USAGE_WEIGHTS: c_int = 1;

#[repr(C)]
pub struct ContextParameters {
    pub bytes: usize,
    pub memory: *mut c_void,
    pub no_alloc: bool,
}

pub type CustomOperator = extern "C" fn(Node, c_int, c_int, *mut c_void);

/// Defines [`Api`]. Each function's symbol is its name behind `ggml_`.
macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        /// The functions that free something, or follow an address that is not a handle, are `unsafe`.
        pub struct Api {
            $(pub $name: $type,)*
        }

        impl Api {
            fn of(library: &Library) -> Result<Self, String> {
                Ok(Self { $($name: {
                    let name = concat!("ggml_", stringify!($name));
                    // SAFETY: the signature is the same in every version that `Layout` accepts.
                    *unsafe { library.get(name) }.map_err(|_| format!("this ggml does not export {name}"))?
                },)* })
            }
        }
    };
}

functions! {
    version: extern "C" fn() -> *const c_char,
    op_desc: extern "C" fn(Node) -> *const c_char,
    type_name: extern "C" fn(c_int) -> *const c_char,
    tensor_overhead: extern "C" fn() -> usize,
    nbytes: extern "C" fn(Node) -> usize,
    is_contiguous: extern "C" fn(Node) -> bool,
    init: extern "C" fn(ContextParameters) -> Option<Context>,
    free: unsafe extern "C" fn(Context),
    dup_tensor: extern "C" fn(Context, Node) -> *mut Tensor,
    custom_4d: unsafe extern "C" fn(Context, c_int, i64, i64, i64, i64, *const Node, c_int, CustomOperator, c_int, *mut c_void) -> Node,
    new_graph_custom: extern "C" fn(Context, usize, bool) -> Graph,
    build_forward_expand: extern "C" fn(Graph, Node),
    graph_n_nodes: extern "C" fn(Graph) -> c_int,
    graph_nodes: extern "C" fn(Graph) -> *mut Node,
    threadpool_params_init: unsafe extern "C" fn(*mut c_void, c_int),
    backend_register: extern "C" fn(Registry),
    backend_reg_count: extern "C" fn() -> usize,
    backend_reg_get: extern "C" fn(usize) -> Registry,
    backend_reg_name: extern "C" fn(Registry) -> *const c_char,
    backend_reg_get_proc_address: unsafe extern "C" fn(Registry, *const c_char) -> usize,
    backend_dev_count: extern "C" fn() -> usize,
    backend_dev_get: extern "C" fn(usize) -> Device,
    backend_dev_by_type: extern "C" fn(DeviceKind) -> Option<Device>,
    backend_dev_backend_reg: extern "C" fn(Device) -> Registry,
    backend_dev_buffer_type: extern "C" fn(Device) -> BufferType,
    backend_dev_host_buffer_type: extern "C" fn(Device) -> Option<BufferType>,
    backend_dev_supports_op: extern "C" fn(Device, &Tensor) -> bool,
    backend_dev_init: extern "C" fn(Device, Option<&c_char>) -> Option<Backend>,
    backend_cpu_buffer_type: extern "C" fn() -> BufferType,
    backend_cpu_buffer_from_ptr: unsafe extern "C" fn(*mut c_void, usize) -> Option<Buffer>,
    backend_buft_alloc_buffer: extern "C" fn(BufferType, usize) -> Option<Buffer>,
    backend_buft_get_alignment: extern "C" fn(BufferType) -> usize,
    backend_buft_get_alloc_size: extern "C" fn(BufferType, Node) -> usize,
    backend_buft_is_host: extern "C" fn(BufferType) -> bool,
    backend_buft_get_device: extern "C" fn(BufferType) -> Option<Device>,
    backend_alloc_ctx_tensors_from_buft: extern "C" fn(Context, BufferType) -> Option<Buffer>,
    backend_buffer_free: unsafe extern "C" fn(Option<Buffer>),
    backend_buffer_get_type: extern "C" fn(Buffer) -> BufferType,
    backend_buffer_get_base: extern "C" fn(Buffer) -> *mut u8,
    backend_buffer_get_size: extern "C" fn(Buffer) -> usize,
    backend_buffer_get_usage: extern "C" fn(Buffer) -> c_int,
    backend_buffer_set_usage: extern "C" fn(Buffer, c_int),
    backend_get_device: extern "C" fn(Backend) -> Device,
    backend_synchronize: extern "C" fn(Backend),
    backend_graph_compute_async: extern "C" fn(Backend, Graph) -> Status,
    backend_free: unsafe extern "C" fn(Backend),
    backend_tensor_copy: extern "C" fn(Node, Node),
    backend_tensor_get: unsafe extern "C" fn(Node, *mut u8, usize, usize),
    backend_tensor_set: unsafe extern "C" fn(Node, *const u8, usize, usize),
    backend_event_new: extern "C" fn(Device) -> Option<Event>,
    backend_event_record: extern "C" fn(Event, Backend),
    backend_event_wait: extern "C" fn(Backend, Event),
}

static OPENED: OnceLock<(Api, Layout)> = OnceLock::new();

pub fn api() -> &'static Api {
    &OPENED.get().expect("ggml has been opened").0
}

pub fn layout() -> &'static Layout {
    &OPENED.get().expect("ggml has been opened").1
}

/// The file that holds ggml's registry. Its own symbols come before ours, also where we are preloaded.
fn library() -> Option<&'static Library> {
    static FOUND: OnceLock<Library> = OnceLock::new();
    let holder = |library: &Library| {
        // SAFETY: only the address is taken.
        file_of(*unsafe { library.get::<usize>("ggml_backend_reg_get") }.ok()?)
    };
    if FOUND.get().is_none() {
        let mut files = mapped_files();
        files.dedup();
        let libraries =
            files.iter().filter(|file| file.to_string_lossy().contains(".so")).filter_map(|file| loaded_library(file));
        let file = [program()].into_iter().chain(libraries).find_map(|library| holder(&library))?;
        FOUND.get_or_init(|| loaded_library(&file).unwrap_or_else(program));
    }
    FOUND.get()
}

pub fn open() -> Result<(), String> {
    let library = library().ok_or("this program does not export ggml's functions; build it with shared libraries")?;
    let api = Api::of(library)?;
    // SAFETY: only the address is taken.
    let selects_nodes = unsafe { library.get::<usize>("ggml_build_forward_select") }.is_ok();
    let layout =
        Layout::learn(&api, selects_nodes).map_err(|what| format!("ggml {} has {what}", text((api.version)())))?;
    OPENED.get_or_init(|| (api, layout));
    Ok(())
}

/// ggml's `ggml_backend_reg_count`, in any version.
pub fn own_registry_count() -> Option<extern "C" fn() -> usize> {
    // SAFETY: this has always been its signature.
    unsafe { library()?.get("ggml_backend_reg_count") }.ok().map(|function| *function)
}

/// The CPU's backend is loaded last.
pub fn has_cpu() -> bool {
    type ByType = extern "C" fn(DeviceKind) -> Option<Device>;
    // SAFETY: this has always been its signature.
    let by_type = library().and_then(|library| unsafe { library.get::<ByType>("ggml_backend_dev_by_type") }.ok());
    by_type.is_some_and(|by_type| by_type(DeviceKind::Cpu).is_some())
}

pub fn first_gpu() -> Option<Device> {
    [DeviceKind::Gpu, DeviceKind::IntegratedGpu].into_iter().find_map(|kind| (api().backend_dev_by_type)(kind))
}

impl Registry {
    /// One of the functions that a backend offers by name.
    ///
    /// # Safety
    ///
    /// `F` is a pointer to a function of that one's signature.
    pub unsafe fn function<F>(self, name: &CStr) -> Option<F> {
        // SAFETY: the name ends in NUL, and the caller vouches for the type.
        unsafe {
            let address = (api().backend_reg_get_proc_address)(self, name.as_ptr());
            (address != 0).then(|| std::mem::transmute_copy(&address))
        }
    }
}

impl Buffer {
    pub fn kind(self) -> BufferType {
        (api().backend_buffer_get_type)(self)
    }

    pub fn is_host(self) -> bool {
        (api().backend_buft_is_host)(self.kind())
    }

    /// The loader gives a weight an empty buffer while it asks who wants it.
    pub fn is_stand_in(self) -> bool {
        (api().backend_buffer_get_size)(self) == 0 && !self.holds_weights()
    }

    pub fn holds_weights(self) -> bool {
        (api().backend_buffer_get_usage)(self) == USAGE_WEIGHTS
    }
}

impl Graph {
    /// Valid during the call that brought the graph.
    pub fn nodes(self) -> &'static [Node] {
        match (api().graph_n_nodes)(self) {
            ..=0 => &[],
            // SAFETY: the graph has so many.
            count => unsafe { std::slice::from_raw_parts((api().graph_nodes)(self), count as usize) },
        }
    }

    /// Runs `compute` with other nodes at some places of the graph. No slice from [`Self::nodes`] may be held.
    pub fn with_nodes<T>(self, others: &[(usize, Tensor)], compute: impl FnOnce() -> T) -> T {
        let count = self.nodes().len();
        let put = |place: usize, node: *const Tensor| {
            assert!(place < count);
            // SAFETY: the place is in the list, which belongs to the context whose thread this is.
            unsafe { (api().graph_nodes)(self).cast::<*const Tensor>().add(place).replace(node) }
        };
        let originals: Vec<_> = others.iter().map(|(place, node)| (*place, put(*place, node))).collect();
        let result = compute();
        for (place, node) in originals {
            put(place, node);
        }
        result
    }
}
