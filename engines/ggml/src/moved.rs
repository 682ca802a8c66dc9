//! Sealed tensors that are left to ggml after all, moved to where llama.cpp would have put them for a GPU's sake.
//!
//! It sends a long batch's weights to the GPU only from host memory, and quickly only if that is pinned.

use ftgen_core::os::memory::discard;

use crate::ggml::{Buffer, Node, USAGE_WEIGHTS, api, first_gpu};

/// The tensor's new memory. It must last as long as the buffer that the tensor has left.
pub struct Moved(Buffer);

impl Moved {
    /// `None` without a GPU, or without the memory.
    ///
    /// # Safety
    ///
    /// The tensor is sealed and its bytes are whole. No layer will be packed from it, or restored into it.
    pub unsafe fn new(tensor: Node) -> Option<Self> {
        let kind = (api().backend_dev_host_buffer_type)(first_gpu()?).unwrap_or((api().backend_cpu_buffer_type)());
        let buffer = (api().backend_buft_alloc_buffer)(kind, tensor.bytes())?;
        (api().backend_buffer_set_usage)(buffer, USAGE_WEIGHTS);
        let start = (api().backend_buffer_get_base)(buffer);
        // SAFETY: both places have the tensor's bytes, and the new one is host memory that nobody else knows yet.
        unsafe {
            let old = std::slice::from_raw_parts(tensor.data.get(), tensor.bytes());
            start.copy_from_nonoverlapping(old.as_ptr(), old.len());
            tensor.move_to(buffer, start);
            // Graphs that exist have views of the scales, which keep the old address.
            if tensor.name().ends_with(".weight") {
                discard(old);
            }
        }
        Some(Self(buffer))
    }
}

impl Drop for Moved {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the model that has the tensor is being freed.
        unsafe { (api().backend_buffer_free)(Some(self.0)) }
    }
}
