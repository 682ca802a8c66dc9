//! A step's arrays, as C describes them.

use std::ffi::c_void;

use ftgen::{DeviceArray, DeviceStep};

/// The element types.
#[repr(C)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
    I32,
    I64,
}

/// A contiguous array.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array {
    pub data: *const c_void,
    /// An ftgen_dtype.
    pub dtype: u32,
}

/// One batch for one layer.
#[repr(C)]
pub struct Step {
    pub tokens: usize,
    /// Routes per token.
    pub top_k: usize,
    /// [tokens, hidden] floats. On a GPU, aligned to 16 bytes.
    pub x: Array,
    /// [tokens, top_k] integers. -1 skips a route, and an id may repeat.
    pub ids: Array,
    /// [tokens, top_k] floats.
    pub weights: Array,
    /// [tokens, hidden] floats, which the call writes. On a GPU, aligned to 16 bytes.
    pub y: Array,
}

impl Array {
    pub(crate) fn checked(self) -> ftgen::Result<DeviceArray> {
        ftgen::embed::dtype(self.dtype).map(|dtype| DeviceArray { address: self.data as u64, dtype })
    }
}

impl Step {
    pub(crate) fn arrays(&self) -> ftgen::Result<DeviceStep> {
        let Self { tokens, top_k, x, ids, weights, y } = *self;
        Ok(DeviceStep {
            tokens,
            top_k,
            x: x.checked()?,
            ids: ids.checked()?,
            weights: weights.checked()?,
            y: y.checked()?,
        })
    }
}
