//! `struct ggml_tensor`, which every accepted version shares.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};

use super::{Buffer, api, layout};

const FLAG_OUTPUT: i32 = 2;
const FLAG_COMPUTE: i32 = 16;

/// A tensor of a graph. It is valid during the call that brought it, and must not be kept.
pub type Node = &'static Tensor;

#[derive(Clone)]
#[repr(C)]
pub struct Tensor {
    kind: c_int,
    buffer: Cell<Option<Buffer>>,
    /// Innermost dimension first.
    pub shape: [usize; 4],
    /// In bytes.
    pub strides: [usize; 4],
    operator: c_int,
    pub parameters: [u32; 16],
    flags: i32,
    pub sources: [Option<Node>; 10],
    /// The tensor that owns a view's memory.
    pub viewed: Option<Node>,
    pub view_offset: usize,
    pub data: Cell<*mut u8>,
    name: [c_char; 64],
    extra: *mut c_void,
    padding: [u8; 8],
}

/// One of ggml's own strings.
pub fn text(pointer: *const c_char) -> &'static str {
    // SAFETY: ggml's names end in NUL, and live as long as what they name. A removed type has none.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str().ok()).flatten().unwrap_or("")
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Tensor {
    /// Tells tensors apart after the call that brought them.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn buffer(&self) -> Option<Buffer> {
        self.buffer.get()
    }

    /// # Safety
    ///
    /// Its bytes are at `data`, which lies in the buffer, and stay there for as long as it is used.
    pub unsafe fn move_to(&self, buffer: Buffer, data: *mut u8) {
        self.data.set(data);
        self.buffer.set(Some(buffer));
    }

    pub fn name(&self) -> &str {
        text(self.name.as_ptr())
    }

    /// Such as `f32` or `q4_K`.
    pub fn kind(&self) -> &'static str {
        text((api().type_name)(self.kind))
    }

    /// Such as `MUL_MAT_ID`. A unary or gated operator goes by its own name, such as `SILU` or `SWIGLU`.
    pub fn operator(&'static self) -> &'static str {
        text((api().op_desc)(self))
    }

    /// Its source of this number, if it has this operator.
    pub fn operand(&'static self, operator: &str, number: usize) -> Option<Node> {
        self.sources[number].filter(|_| self.operator() == operator)
    }

    pub fn float_parameter(&self, number: usize) -> f32 {
        f32::from_bits(self.parameters[number])
    }

    /// Whether it computes nothing.
    pub fn is_view(&'static self) -> bool {
        matches!(self.operator(), "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
    }

    pub fn owner(&'static self) -> Node {
        self.viewed.unwrap_or(self)
    }

    pub fn bytes(&'static self) -> usize {
        (api().nbytes)(self)
    }

    pub fn is_contiguous(&'static self) -> bool {
        (api().is_contiguous)(self)
    }

    pub fn is_output(&self) -> bool {
        self.flags & FLAG_OUTPUT != 0
    }

    /// Whether running its graph does nothing for it.
    pub fn is_idle(&'static self) -> bool {
        self.is_view() || self.is_skipped() || self.shape.contains(&0)
    }

    fn is_skipped(&self) -> bool {
        layout().selects_nodes && self.flags & FLAG_COMPUTE == 0
    }
}

/// Of a weight that is named like `blk.3.ffn_up_exps.weight`.
pub fn layer_number(name: &str) -> Option<usize> {
    name.split('.').nth(1)?.parse().ok()
}
