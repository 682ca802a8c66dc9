//! Puts a function of ours in the place of one in ggml's tables.

use std::mem::transmute_copy;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::ggml::{Backend, Device};

pub type NewBackend = unsafe extern "C" fn(Device, *const std::ffi::c_char) -> Option<Backend>;

/// Keeps ggml's own function, which ours goes on to call.
pub struct Hook<F>(OnceLock<F>);

impl<F: Copy> Hook<F> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// # Safety
    ///
    /// `F` is a pointer to a function. This place of the writable table holds `ours`, or ggml's own function of that
    /// signature, which is the same in every table that the hook is given.
    pub unsafe fn install(&self, table: NonNull<usize>, place: usize, ours: F) {
        // SAFETY: the caller's promise. A thread that calls through the table meanwhile finds either function.
        unsafe {
            let word = AtomicUsize::from_ptr(table.add(place).as_ptr());
            self.0.get_or_init(|| transmute_copy(&word.load(Ordering::Relaxed)));
            word.store(transmute_copy(&ours), Ordering::Release);
        }
    }

    pub fn original(&self) -> F {
        *self.0.wait()
    }
}
