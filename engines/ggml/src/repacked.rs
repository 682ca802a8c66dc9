//! Weights that are left to ggml after all, in the layout that llama.cpp would have given them without us.
//!
//! Its CPU code multiplies some types a third faster once it has repacked them. Other contexts may be reading the model's
//! tensor, so that stays as it is: the product is computed by a copy of its node, which names a tensor of ours.

use ftgen_core::os::memory::discard;
use ftgen_runtime::memory;

use crate::buffers::{Memory, memory_of};
use crate::ggml::{Buffer, BufferType, Context, ContextParameters, Device, DeviceKind, Node, Tensor, api};

pub struct Repacked {
    context: Context,
    buffer: Option<Buffer>,
    /// Its address. It lives in the context.
    tensor: usize,
}

/// With a GPU, llama.cpp keeps weights in a form that it can send there. Only a mapped copy can be given up.
pub fn may_suit(weights: Node) -> bool {
    let has_gpu =
        [DeviceKind::Gpu, DeviceKind::IntegratedGpu].iter().any(|&kind| (api().backend_dev_by_type)(kind).is_some());
    !has_gpu && weights.buffer.is_some_and(|buffer| memory_of(buffer) == Memory::MappedFile)
}

/// The CPU's buffer types that have layouts of their own.
fn layouts(cpu: Device) -> Vec<BufferType> {
    type List = extern "C" fn(Device) -> *const Option<BufferType>;
    // SAFETY: this is the function's signature. Its list, if it has one, ends with a null.
    unsafe {
        let function = (api().backend_dev_backend_reg)(cpu).function::<List>(c"ggml_backend_dev_get_extra_bufts");
        let Some(list) = function.map(|function| function(cpu)).filter(|list| !list.is_null()) else { return vec![] };
        (0..).map_while(|index| list.add(index).read()).collect()
    }
}

impl Repacked {
    /// `None` if ggml has no layout for the product's weights, or if the model is too large to leave its file.
    pub fn new(product: Node, weights: Node) -> Option<Self> {
        let model_bytes = (api().backend_buffer_get_size)(weights.buffer?) as u64;
        if memory::available().is_some_and(|available| available < model_bytes) {
            return None;
        }
        let cpu = (api().backend_dev_by_type)(DeviceKind::Cpu)?;
        let own = layouts(cpu).into_iter().find_map(|layout| {
            let own = Self::allocate(weights, layout)?;
            (api().backend_dev_supports_op)(cpu, &own.instead_of(product)).then_some(own)
        })?;
        // SAFETY: both tensors have this many bytes, and the mapped pages come again from their file.
        unsafe {
            (api().backend_tensor_set)(own.tensor(), weights.data.get(), 0, weights.bytes());
            discard(std::slice::from_raw_parts(weights.data.get(), weights.bytes()));
        }
        Some(own)
    }

    /// It touches no page.
    fn allocate(weights: Node, layout: BufferType) -> Option<Self> {
        let context = (api().init)(ContextParameters { bytes: 4 << 10, memory: std::ptr::null_mut(), no_alloc: true })?;
        let tensor = (api().dup_tensor)(context, weights).expose_provenance();
        let own = Self { context, buffer: (api().backend_alloc_ctx_tensors_from_buft)(context, layout), tensor };
        own.buffer.is_some().then_some(own)
    }

    /// Valid while `self` is.
    fn tensor(&self) -> Node {
        // SAFETY: the context holds it, and ggml has finished writing its members.
        unsafe { &*std::ptr::with_exposed_provenance(self.tensor) }
    }

    /// A node that writes what the product does, from these weights. Valid while `self` is.
    pub fn instead_of(&self, product: Node) -> Tensor {
        let mut copy = product.clone();
        copy.sources[0] = Some(self.tensor());
        copy
    }
}

impl Drop for Repacked {
    fn drop(&mut self) {
        // SAFETY: both are ours, and no product is running, since each holds on to us.
        unsafe {
            (api().backend_buffer_free)(self.buffer);
            (api().free)(self.context);
        }
    }
}
