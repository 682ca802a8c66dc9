//! Finds each context's CPU backend, which is the only way to ggml's own pool of threads in a build without OpenMP.
//!
//! llama.cpp makes it right after the accelerators' backends, on the same thread. So we wrap the function that makes it.

use std::cell::RefCell;
use std::ffi::c_char;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use crate::ggml::{Backend, Device, DeviceKind, Layout, api};

type NewBackend = unsafe extern "C" fn(Device, *const c_char) -> Option<Backend>;

/// Filled before the context's first graph. llama.cpp frees that backend together with ours, which hold this.
pub type CpuBackend = OnceLock<Backend>;

static ORIGINAL: OnceLock<NewBackend> = OnceLock::new();
thread_local!(static AWAITED: RefCell<Weak<CpuBackend>> = RefCell::default());

/// That of the context which this thread is making.
pub fn of_this_context() -> Option<Arc<CpuBackend>> {
    let cpu = (api().backend_dev_by_type)(DeviceKind::Cpu)?;
    // SAFETY: the CPU's device is a writable static that lasts, and this place of its table has such a function.
    ORIGINAL.get_or_init(|| unsafe {
        let place = AtomicUsize::from_ptr(cpu.0.add(Layout::NEW_BACKEND).as_ptr());
        std::mem::transmute::<usize, NewBackend>(place.swap(new_backend as *const () as usize, Ordering::Relaxed))
    });
    let own = AWAITED.with_borrow(Weak::upgrade).unwrap_or_default();
    AWAITED.set(Arc::downgrade(&own));
    Some(own)
}

extern "C" fn new_backend(device: Device, parameters: *const c_char) -> Option<Backend> {
    // SAFETY: these are the arguments that ggml meant for it.
    let backend = unsafe { ORIGINAL.wait()(device, parameters) }?;
    if let Some(awaited) = AWAITED.take().upgrade() {
        awaited.get_or_init(|| backend);
    }
    Some(backend)
}
