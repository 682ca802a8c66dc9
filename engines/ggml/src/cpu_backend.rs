//! Finds each context's CPU backend. It shows what ggml's threads do, and is the only way to them without OpenMP.
//!
//! llama.cpp makes it right after the accelerators' backends, on the same thread. So we wrap the function that makes it.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, OnceLock, Weak};

use crate::ggml::{Backend, Device, DeviceKind, Layout, api, layout};
use crate::hook::{Hook, NewBackend};
use crate::rivals;

/// Filled before the context's first graph. llama.cpp frees that backend together with ours, which hold this.
pub type CpuBackend = OnceLock<Backend>;

pub type Pool = *mut c_void;

/// How the CPU backend's own struct begins.
#[repr(C)]
pub struct CpuState {
    pub threads: c_int,
    /// Null if ggml is to start threads for each split.
    pub pool: Pool,
}

static NEW_BACKEND: Hook<NewBackend> = Hook::new();
thread_local!(static AWAITED: RefCell<Weak<CpuBackend>> = RefCell::default());

/// That of the context which this thread is making.
pub fn of_this_context() -> Option<Arc<CpuBackend>> {
    let cpu = (api().backend_dev_by_type)(DeviceKind::Cpu)?;
    // SAFETY: the CPU's device is a writable static, and this place of its table has such a function.
    unsafe { NEW_BACKEND.install(cpu.0, Layout::NEW_BACKEND, new_backend) };
    let own = AWAITED.with_borrow(Weak::upgrade).unwrap_or_default();
    AWAITED.set(Arc::downgrade(&own));
    Some(own)
}

extern "C" fn new_backend(device: Device, parameters: *const c_char) -> Option<Backend> {
    // SAFETY: these are the arguments that ggml meant for it.
    let backend = unsafe { NEW_BACKEND.original()(device, parameters) }?;
    if let Some(awaited) = AWAITED.take().upgrade() {
        awaited.get_or_init(|| backend);
        rivals::watch(backend);
    }
    Some(backend)
}

pub fn state_of(cpu: Backend) -> CpuState {
    // SAFETY: a backend's own struct follows its device, and the CPU's has begun like this in every known layout.
    unsafe { (cpu.0.add(layout().backend_device + 1).read() as *const CpuState).read() }
}

/// ggml pauses the pool that the backend had, until that is next given work.
///
/// # Safety
///
/// The backend is between two splits. The pool is null, or lasts for as long as the backend uses it.
pub unsafe fn attach(cpu: Backend, pool: Pool) {
    static ATTACH: OnceLock<Option<unsafe extern "C" fn(Backend, Pool)>> = OnceLock::new();
    let registry = || (api().backend_dev_backend_reg)((api().backend_get_device)(cpu));
    // SAFETY: this is the function's signature, and the caller vouches for its arguments.
    unsafe {
        if let Some(attach) = ATTACH.get_or_init(|| registry().function(c"ggml_backend_cpu_set_threadpool")) {
            attach(cpu, pool);
        }
    }
}

/// Pauses the backend's pool, and keeps it out of `work`.
pub fn without_pool<T>(cpu: Backend, work: impl FnOnce() -> T) -> T {
    let pool = state_of(cpu).pool;
    // SAFETY: splits run on the thread that calls us, and the pool is null.
    unsafe { attach(cpu, std::ptr::null_mut()) };
    let result = work();
    // SAFETY: as above, and it gets its own pool again.
    unsafe { attach(cpu, pool) };
    result
}
