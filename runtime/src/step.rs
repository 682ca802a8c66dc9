//! One step's inputs, on the host and on the GPU.

use std::borrow::Cow;
use std::ops::Range;

pub use ftgen_core::abi::FAULT_BAD_ID;
use ftgen_formats::{LayerSpec, limits};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Error, Result};

/// A batch in host memory. The numbers of tokens and of routes follow from the slices' lengths.
#[derive(Clone, Copy, Debug)]
pub struct HostStep<'a> {
    /// `[tokens, hidden]`
    pub x: &'a [f32],
    /// `[tokens, top_k]`: each route's expert. -1 skips a route, and an id may repeat.
    pub ids: &'a [i32],
    /// `[tokens, top_k]`: each route's weight.
    pub weights: &'a [f32],
}

impl HostStep<'_> {
    /// Checks the lengths and every id against the layer, and returns (tokens, top_k).
    #[doc(hidden)]
    pub fn shape(&self, layer: &LayerSpec) -> Result<(usize, usize)> {
        let refuse = |message| Err(Error::Input(message));
        let (values, routes, hidden) = (self.x.len(), self.ids.len(), layer.hidden);
        let tokens = values / hidden;
        let top_k = routes.checked_div(tokens).unwrap_or(0);
        if tokens * hidden != values {
            return refuse(format!("x has {values} values, which is no multiple of the hidden size {hidden}"));
        }
        if tokens * top_k != routes || self.weights.len() != routes {
            let weights = self.weights.len();
            return refuse(format!("{routes} ids and {weights} weights do not give {tokens} tokens equal routes"));
        }
        check_top_k(top_k)?;
        match self.ids.iter().position(|&id| id < -1 || id >= layer.experts as i32) {
            Some(route) => Err(bad_id(self.ids[route].into(), route, top_k, layer.experts)),
            None => Ok((tokens, top_k)),
        }
    }
}

pub fn check_top_k(top_k: usize) -> Result<()> {
    if top_k > limits::TOP_K {
        return Err(Error::Input(format!("{top_k} routes per token; the limit is {}", limits::TOP_K)));
    }
    Ok(())
}

/// The error for an expert id out of range.
pub fn bad_id(id: i64, route: usize, top_k: usize, experts: usize) -> Error {
    let (token, place) = (route / top_k, route % top_k);
    Error::Input(format!(
        "expert id {id} (token {token}, route {place}) is out of range: the layer has {experts} experts, and -1 skips"
    ))
}

/// The element type of an array. Kernels and the C interface use these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32 = 0,
    /// IEEE half precision.
    F16 = 1,
    /// bfloat16.
    Bf16 = 2,
    /// Signed 32-bit integers.
    I32 = 3,
    /// Signed 64-bit integers.
    I64 = 4,
}

impl Dtype {
    /// Bytes per element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether it suits `x`, `weights` and `y` rather than `ids`.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I32 | Self::I64)
    }
}

/// In place where the bytes are aligned.
fn elements<T: bytemuck::Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
}

pub fn floats(bytes: &[u8], dtype: Dtype) -> Cow<'_, [f32]> {
    match dtype {
        Dtype::F16 => elements::<f16>(bytes).to_f32_vec().into(),
        Dtype::Bf16 => elements::<bf16>(bytes).to_f32_vec().into(),
        _ => elements(bytes),
    }
}

/// Refuses a 64-bit id that narrowing would bring into range.
pub fn ids(bytes: &[u8], dtype: Dtype, top_k: usize, experts: usize) -> Result<Cow<'_, [i32]>> {
    if dtype == Dtype::I32 {
        return Ok(elements(bytes));
    }
    let narrow = |(route, &id): (usize, &i64)| i32::try_from(id).map_err(|_| bad_id(id, route, top_k, experts));
    elements(bytes).iter().enumerate().map(narrow).collect()
}

/// An array by its address: in GPU memory, or for [`Experts::run`](crate::Experts::run) in host memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceArray {
    /// The pointer to its first element.
    pub address: u64,
    /// The element type.
    pub dtype: Dtype,
}

impl DeviceArray {
    /// The array from this element on.
    #[doc(hidden)]
    pub const fn skip(self, elements: usize) -> Self {
        Self { address: self.address + (elements * self.dtype.bytes()) as u64, dtype: self.dtype }
    }
}

/// A batch in GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceStep {
    /// Rows of each array.
    pub tokens: usize,
    /// Routes per token.
    pub top_k: usize,
    /// `[tokens, hidden]` floats, aligned to 16 bytes.
    pub x: DeviceArray,
    /// `[tokens, top_k]` integers. -1 skips a route, and an id may repeat.
    pub ids: DeviceArray,
    /// `[tokens, top_k]` floats.
    pub weights: DeviceArray,
    /// `[tokens, hidden]` floats, aligned to 16 bytes: the output.
    pub y: DeviceArray,
}

impl DeviceStep {
    /// Checks what can be checked without reading the arrays.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.check_aligned(16)
    }

    /// The same, where `x` and `y` need another alignment.
    #[doc(hidden)]
    pub fn check_aligned(&self, bytes: usize) -> Result<()> {
        let arrays = [("x", self.x, bytes), ("ids", self.ids, 0), ("weights", self.weights, 0), ("y", self.y, bytes)];
        for (name, DeviceArray { address, dtype }, alignment) in arrays {
            if dtype.is_float() == (name == "ids") {
                return Err(Error::Input(format!("{name} cannot be of type {dtype:?}")));
            }
            let (used, alignment) =
                (self.tokens > 0 && (alignment > 0 || self.top_k > 0), dtype.bytes().max(alignment));
            if used && (address == 0 || !address.is_multiple_of(alignment as u64)) {
                return Err(Error::Input(format!("{name} is null or not aligned to {alignment} bytes")));
            }
        }
        check_top_k(self.top_k)
    }

    /// The step of a range of these tokens.
    #[doc(hidden)]
    pub fn chunk(&self, tokens: Range<usize>, hidden: usize) -> Self {
        let (values, routes) = (tokens.start * hidden, tokens.start * self.top_k);
        let (x, y) = (self.x.skip(values), self.y.skip(values));
        Self { tokens: tokens.len(), x, y, ids: self.ids.skip(routes), weights: self.weights.skip(routes), ..*self }
    }
}

/// What the GPU's expert kernels are given. The step's ids count records.
#[derive(Clone, Debug)]
pub struct ExpertWork {
    pub step: DeviceStep,
    /// The device address of record `present.start`; the others follow at the layout's size.
    pub records: u64,
    /// Routes to other ids are skipped.
    pub present: Range<usize>,
    /// An id below -1, or this or more, also sets the fault word.
    pub id_limit: usize,
    /// The device address of a u32 that is set to [`FAULT_BAD_ID`] by a plain store.
    pub fault: u64,
    /// `y` is then f32 `[tokens * top_k, hidden]`: each route's weighted row, untouched where skipped.
    pub per_route: bool,
}
