//! What an engine can tell an executor of the routes to come. Without a cache, or with look-ahead off, it is ignored.

use ftgen_checkpoint::Router;
use ftgen_core::abi::ahead::MOST_GUESSES;

use super::{GpuExecutor, Weights};
use crate::gpu::driver::{Stream, Transfer};
use crate::{DeviceArray, Dtype, Error, Result};

impl GpuExecutor {
    /// It allocates, so no stream may be being captured.
    pub fn set_router(&mut self, layer: usize, router: &Router) -> Result<()> {
        let Weights::Cached(cached) = &mut self.weights else { return Ok(()) };
        cached.look_ahead.as_mut().map_or(Ok(()), |own| own.set_router(&self.kernels, layer, router))
    }

    /// Says which experts the next step, which is of this layer, is likely to route to.
    ///
    /// # Safety
    ///
    /// `ids` has `count` elements in device memory, and outlives the work. No replay overlaps a step of this executor.
    pub unsafe fn prefetch(&mut self, layer: usize, ids: DeviceArray, count: usize, stream: &Stream) -> Result<()> {
        let is_aligned = ids.address != 0 && ids.address.is_multiple_of(ids.dtype.bytes() as u64);
        if !matches!(ids.dtype, Dtype::I32 | Dtype::I64) || (count > 0 && !is_aligned) {
            return Err(Error::Input("the guesses must be an aligned array of i32 or i64".into()));
        }
        self.records(layer)?;
        let Weights::Cached(cached) = &mut self.weights else { return Ok(()) };
        let Some(look_ahead) = &mut cached.look_ahead else { return Ok(()) };
        // The running step may still be reading the spare slots.
        if self.submitted.as_ref().is_some_and(|step| step.stream != stream.raw()) {
            return Err(Error::Input("between a step's start and its wait, guesses must come on its stream".into()));
        }
        self.proved.admit(stream)?;
        self.order.begin(stream)?;
        // SAFETY: the caller's promise.
        unsafe { look_ahead.prefetch(stream, &cached.slots.cache, layer, (ids, count)) }.and(self.order.end(stream))
    }

    /// The same for ids in host memory. It waits for the steps before it.
    pub fn prefetch_host(&mut self, layer: usize, ids: &[i32]) -> Result<()> {
        let (ids, stream) = (&ids[..ids.len().min(MOST_GUESSES as usize)], self.own_stream.clone());
        let on_device = DeviceArray { address: self.guesses.ptr(), dtype: Dtype::I32 };
        // SAFETY: the buffer holds the most guesses, and both outlive the wait.
        let enqueued = unsafe {
            let sent =
                stream.copy(Transfer::ToDevice { to: on_device.address, from: ids.as_ptr().cast() }, size_of_val(ids));
            sent.map_err(Error::from).and_then(|()| self.prefetch(layer, on_device, ids.len(), &stream))
        };
        enqueued.and(stream.synchronize().map_err(Error::from))
    }

    /// Keeps a stream busy, as an engine's attention would.
    pub fn linger(&self, stream: &Stream, time: std::time::Duration) -> Result<()> {
        let too_old = || Error::Bundle("this bundle cannot look ahead; run `ftgen build` again".into());
        self.kernels.ahead.as_ref().ok_or_else(too_old)?.linger(stream, time)
    }
}
