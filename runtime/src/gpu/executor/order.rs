//! Keeps an executor's steps in order when they come on different streams. They share scratch memory, the cache's
//! maps and the mailbox.

use crate::Result;
use crate::gpu::driver::{Device, Event, Stream};

pub struct StepOrder {
    /// The end of the last step that was not captured. It is recorded at once, since its stream may be gone by the time
    /// that the next step comes.
    ended: Event,
}

impl StepOrder {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { ended: device.event()? })
    }

    /// Equal handles need not be one stream: a handle may be reused, or stand for each thread's own. So every step
    /// waits, which costs a stream nothing where the event is its own.
    pub fn begin(&self, stream: &Stream) -> Result<()> {
        if !stream.is_capturing()? {
            stream.wait(&self.ended)?;
        }
        Ok(())
    }

    pub fn end(&self, stream: &Stream) -> Result<()> {
        if !stream.is_capturing()? {
            stream.record(&self.ended)?;
        }
        Ok(())
    }

    /// Blocks the host until the last step has ended.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.ended.synchronize()?)
    }
}
