//! The `gpu` backend's weights: every expert, where the kernels read it without a cache.

use std::sync::Arc;

use crate::gpu::driver::{Buffer, DevicePtr};
use crate::gpu::host::Host;
use crate::gpu::pinning::{self, Pinned};
use crate::gpu::step::StepKernels;
use crate::{Options, Result};

/// One layer's owned records.
pub enum Resident {
    Copied(Buffer),
    /// The host's own, on a GPU that shares its memory.
    InPlace(Arc<Pinned>),
}

impl Resident {
    /// Also returns why, if a layer is copied that should not be.
    pub fn load(kernels: &StepKernels, host: &Host, options: &Options) -> Result<(Vec<Self>, Option<String>)> {
        let mut note = None;
        let load = |layer: usize| {
            if options.reads_in_place(&kernels.device) {
                match host.pin(layer, kernels) {
                    Ok(pinned) => return Ok(Self::InPlace(pinned)),
                    Err(error) => {
                        note = Some(format!("the GPU cannot read some experts in place, and has a copy: {error}"))
                    }
                }
            }
            pinning::upload(&kernels.device, &host.layers[layer]).map(Self::Copied)
        };
        Ok(((0..host.layers.len()).map(load).collect::<Result<_>>()?, note))
    }

    pub fn address(&self) -> DevicePtr {
        match self {
            Self::Copied(buffer) => buffer.ptr(),
            Self::InPlace(pinned) => pinned.address(),
        }
    }

    /// Its bytes in device memory, and in pinned memory.
    pub fn bytes(&self) -> (usize, usize) {
        match self {
            Self::Copied(buffer) => (buffer.bytes(), 0),
            Self::InPlace(pinned) => (0, pinned.records.bytes().len()),
        }
    }
}
