//! Contiguous copies of ids and weights whose rows lie apart.

use crate::gpu::driver::{Buffer, Device, Stream};
use crate::gpu::step::StepKernels;
use crate::gpu::step::abi::PackArguments;
use crate::{DeviceArray, DeviceStep, Dtype, Result, Step};

/// A captured step cannot allocate, so the arrays are there from the start. Longer steps run in chunks.
pub const MOST_ROUTES: usize = 1 << 18;

pub struct PackedRoutes {
    ids: Buffer,
    weights: Buffer,
}

impl PackedRoutes {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { ids: device.allocate(4 * MOST_ROUTES)?, weights: device.allocate(4 * MOST_ROUTES)? })
    }

    /// The same step, with its routes in these arrays.
    ///
    /// # Safety
    ///
    /// The step has at most [`MOST_ROUTES`] routes, and its arrays outlive the work.
    pub unsafe fn pack(&self, kernels: &StepKernels, stream: &Stream, step: &Step) -> Result<DeviceStep> {
        let arguments = PackArguments {
            ids: step.ids.address,
            weights: step.weights.address,
            packed_ids: self.ids.ptr(),
            packed_weights: self.weights.ptr(),
            ids_stride: step.ids_stride as u64,
            weights_stride: step.weights_stride as u64,
            ids_dtype: step.ids.dtype as u32,
            weights_dtype: step.weights.dtype as u32,
            routes: (step.tokens * step.top_k) as u32,
            top_k: step.top_k as u32,
        };
        // SAFETY: the routes fit these arrays, and the caller vouches for the others.
        unsafe { kernels.pack_routes(stream, &arguments) }?;
        let ids = DeviceArray { address: self.ids.ptr(), dtype: Dtype::I32 };
        let weights = DeviceArray { address: self.weights.ptr(), dtype: Dtype::F32 };
        Ok(DeviceStep { ids, weights, ..step.arrays() })
    }
}
