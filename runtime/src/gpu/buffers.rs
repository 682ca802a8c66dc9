//! Device memory for a step that comes from the host.

use crate::gpu::driver::{Buffer, Device, Stream, Transfer};
use crate::{DeviceArray, DeviceStep, Dtype, HostStep, Result};

pub struct StepBuffers {
    pub x: Buffer,
    pub ids: Buffer,
    pub weights: Buffer,
    pub y: Buffer,
}

impl StepBuffers {
    /// For so many values of `x`, and so many routes.
    pub fn new(device: &Device, values: usize, routes: usize) -> Result<Self> {
        let [x, ids, weights, y] = [values, routes, routes, values].map(|words| device.allocate(4 * words));
        Ok(Self { x: x?, ids: ids?, weights: weights?, y: y? })
    }

    pub fn holds(&self, step: &HostStep) -> bool {
        size_of_val(step.x) <= self.x.bytes() && size_of_val(step.ids) <= self.ids.bytes()
    }

    pub fn step(&self, tokens: usize, top_k: usize) -> DeviceStep {
        let floats = |buffer: &Buffer| DeviceArray { address: buffer.ptr(), dtype: Dtype::F32 };
        let ids = DeviceArray { address: self.ids.ptr(), dtype: Dtype::I32 };
        DeviceStep { tokens, top_k, x: floats(&self.x), ids, weights: floats(&self.weights), y: floats(&self.y) }
    }

    /// # Safety
    ///
    /// The buffers hold the step, whose slices outlive the copies.
    pub unsafe fn send(&self, stream: &Stream, step: &HostStep) -> Result<()> {
        let copy = |to: &Buffer, from: *const u8, words: usize| {
            // SAFETY: the caller's promise.
            unsafe { stream.copy(Transfer::ToDevice { to: to.ptr(), from }, 4 * words) }
        };
        copy(&self.x, step.x.as_ptr().cast(), step.x.len())?;
        copy(&self.ids, step.ids.as_ptr().cast(), step.ids.len())?;
        Ok(copy(&self.weights, step.weights.as_ptr().cast(), step.weights.len())?)
    }

    /// # Safety
    ///
    /// `y` is no longer than its buffer, and outlives the copy.
    pub unsafe fn receive(&self, stream: &Stream, y: &mut [f32]) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.copy(Transfer::ToHost { to: y.as_mut_ptr().cast(), from: self.y.ptr() }, size_of_val(y)) }?)
    }
}
