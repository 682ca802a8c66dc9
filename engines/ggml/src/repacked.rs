//! Weights that are left to ggml after all, in the layout that llama.cpp would have given them without us.
//!
//! Its CPU code multiplies some types a third faster once it has repacked them. Others may yet read the model's
//! tensor, so that keeps its layout: the product is computed by a copy of its node, which names a tensor of ours.

use std::sync::Mutex;

use ftgen_core::os::memory::discard;
use ftgen_runtime::memory;

use crate::buffers::{Memory, is_sealed, memory_of};
use crate::ggml::{Buffer, BufferType, Context, ContextParameters, Device, DeviceKind, Node, Tensor, api, first_gpu};
use crate::origin::Origin;
use crate::{lock, report};

pub struct Repacked {
    context: Context,
    buffer: Option<Buffer>,
    /// Its address. It lives in the context.
    tensor: usize,
    /// While an allocated copy of the weights is given up.
    origin: Mutex<Option<Origin>>,
}

/// With a GPU, llama.cpp keeps weights in a form that it can send there.
fn is_usual() -> bool {
    first_gpu().is_none()
}

/// llama.cpp's copy can be given up if it is mapped, or if whoever else wants it has to ask us.
pub fn may_suit(weights: Node) -> bool {
    is_usual() && (is_sealed(weights) || weights.buffer().is_some_and(|buffer| memory_of(buffer) == Memory::MappedFile))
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
    /// `None` if ggml has no layout for the product's weights, if the model is too large to leave its file, or if
    /// llama.cpp's copy could not be had again.
    pub fn new(product: Node, weights: Node) -> Option<Self> {
        let added =
            if is_sealed(weights) { weights.bytes() } else { (api().backend_buffer_get_size)(weights.buffer()?) };
        if memory::available().is_some_and(|available| available < added as u64) {
            return None;
        }
        let cpu = (api().backend_dev_by_type)(DeviceKind::Cpu)?;
        let own = layouts(cpu).into_iter().find_map(|layout| {
            let own = Self::allocate(weights, layout)?;
            (api().backend_dev_supports_op)(cpu, &own.instead_of(product)).then_some(own)
        })?;
        // SAFETY: the tensor has this many bytes, and nothing writes a declined layer's.
        let bytes = unsafe { std::slice::from_raw_parts(weights.data.get(), weights.bytes()) };
        if is_sealed(weights) {
            *lock(&own.origin) = Some(Origin::of(weights.buffer()?, weights.name(), bytes)?);
        }
        // SAFETY: our tensor is as large. The pages come again from their file, by themselves or through `restore`.
        unsafe {
            (api().backend_tensor_set)(own.tensor(), bytes.as_ptr(), 0, bytes.len());
            discard(bytes);
        }
        Some(own)
    }

    /// Brings llama.cpp's copy of the weights back, for good.
    pub fn restore(&self, weights: Node) {
        let Some(origin) = lock(&self.origin).take() else { return };
        // SAFETY: the memory is allocated and sealed, so its readers wait for this, and products read our copy.
        let bytes = unsafe { std::slice::from_raw_parts_mut(weights.data.get(), weights.bytes()) };
        if let Err(error) = origin.read(bytes) {
            report::note(format!("{} cannot be read from the model's file again: {error}", weights.name()));
        }
    }

    /// It touches no page.
    fn allocate(weights: Node, layout: BufferType) -> Option<Self> {
        let context = (api().init)(ContextParameters { bytes: 4 << 10, memory: std::ptr::null_mut(), no_alloc: true })?;
        let tensor = (api().dup_tensor)(context, weights).expose_provenance();
        let buffer = (api().backend_alloc_ctx_tensors_from_buft)(context, layout);
        let own = Self { context, buffer, tensor, origin: Mutex::default() };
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
