//! ggml's threads, which spin after each of its splits on the very cores that a pool of ours would need.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use ftgen::{OpenMp, Team};
use ftgen_core::os::process::file_of;

use crate::ggml::{Backend, Context, ContextParameters, Device, DeviceKind, Graph, Node, Registry, api, text};

type Job<'a> = &'a (dyn Fn() + Sync);

/// The runtime of ggml's CPU backend, if it is built with one.
pub fn openmp() -> Option<&'static OpenMp> {
    static FOUND: OnceLock<Option<OpenMp>> = OnceLock::new();
    let find = || {
        let cpu = (api().backend_dev_by_type)(DeviceKind::Cpu).filter(|&cpu| has_feature(cpu, "OPENMP"))?;
        // SAFETY: a device begins with one of its library's functions.
        OpenMp::of_library(file_of(unsafe { cpu.0.read() })?)
    };
    FOUND.get_or_init(find).as_ref()
}

/// A runtime among the backend's libraries proves nothing: BLAS brings one too, and its team would fight ggml's pool.
fn has_feature(device: Device, name: &str) -> bool {
    type Features = extern "C" fn(Registry) -> *const [*const c_char; 2];
    let registry = (api().backend_dev_backend_reg)(device);
    // SAFETY: this is the function's signature. It returns (name, value) pairs, up to one with no name.
    unsafe {
        let Some(features) = registry.function::<Features>(c"ggml_backend_get_features") else { return false };
        let pairs = features(registry);
        (0..).map(|index| pairs.add(index).read()[0]).take_while(|own| !own.is_null()).any(|own| text(own) == name)
    }
}

/// ggml's own pool of threads. A graph of one custom node reaches it, through the CPU backend of llama.cpp's context.
pub struct GgmlPool {
    pub backend: Backend,
    context: Context,
    graph: Graph,
    /// Points to a [`Job`] while the graph runs.
    job: Box<AtomicPtr<c_void>>,
}

impl GgmlPool {
    pub fn new(backend: Backend) -> Option<Self> {
        const F32: c_int = 0;
        const ALL_THREADS: c_int = -1;
        extern "C" fn enter(_: Node, _thread: c_int, _threads: c_int, job: *mut c_void) {
            // SAFETY: it is the pool's `job`, which `run` has set for as long as the graph runs.
            unsafe { (*(*job.cast::<AtomicPtr<c_void>>()).load(Ordering::Acquire).cast::<Job>())() }
        }
        let context =
            (api().init)(ContextParameters { bytes: 16 << 10, memory: std::ptr::null_mut(), no_alloc: true })?;
        let (graph, job) = ((api().new_graph_custom)(context, 4, false), Box::<AtomicPtr<c_void>>::default());
        let argument = std::ptr::from_ref(&*job).cast_mut().cast();
        // SAFETY: the node has no sources, and its argument lives as long as its context.
        let node =
            unsafe { (api().custom_4d)(context, F32, 1, 1, 1, 1, std::ptr::null(), 0, enter, ALL_THREADS, argument) };
        (api().build_forward_expand)(graph, node);
        Some(Self { backend, context, graph, job })
    }
}

/// llama.cpp has given the backend the number of threads that it gave us.
impl Team for GgmlPool {
    fn run(&self, _threads: usize, mut job: Job) {
        self.job.store((&raw mut job).cast(), Ordering::Release);
        (api().backend_graph_compute_async)(self.backend, self.graph);
    }
}

impl Drop for GgmlPool {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and its graph is not running.
        unsafe { (api().free)(self.context) }
    }
}
