//! Queues of work, and the events and graphs that go with them.

use std::time::Duration;

use super::{Device, DevicePtr, DriverError, DriverResult, Function, Handle, Launch, Transfer, Until, note_release};

/// The `unsafe` methods share one rule: what their addresses name stays valid until the stream has done the work, and
/// through every replay if it is captured.
pub struct Stream {
    device: Device,
    handle: Handle,
    owned: bool,
}

impl Device {
    pub fn stream(&self) -> DriverResult<Stream> {
        Ok(Stream { device: self.clone(), handle: self.driver.create_stream()?, owned: true })
    }

    /// A caller's `CUstream` or `hipStream_t`; 0 is the default stream.
    ///
    /// # Safety
    ///
    /// The stream belongs to this device's context and outlives the result.
    pub unsafe fn adopt_stream(&self, raw: usize) -> Stream {
        Stream { device: self.clone(), handle: Handle(raw), owned: false }
    }

    /// A caller's `CUevent` or `hipEvent_t`.
    ///
    /// # Safety
    ///
    /// The event belongs to this device's context and outlives the result.
    pub unsafe fn adopt_event(&self, raw: usize) -> Event {
        Event { device: self.clone(), handle: Handle(raw), owned: false }
    }

    /// An event that orders streams.
    pub fn event(&self) -> DriverResult<Event> {
        Ok(Event { device: self.clone(), handle: self.driver.create_event(false)?, owned: true })
    }

    /// An event that also keeps its time.
    pub fn timed_event(&self) -> DriverResult<Event> {
        Ok(Event { device: self.clone(), handle: self.driver.create_event(true)?, owned: true })
    }
}

#[allow(clippy::missing_safety_doc)]
impl Stream {
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn raw(&self) -> usize {
        self.handle.0
    }

    /// Launches a kernel whose one parameter has the layout of `A`. An empty grid does nothing.
    pub unsafe fn launch<A>(&self, function: &Function, shape: Launch, arguments: &A) -> DriverResult<()> {
        if shape.grid.contains(&0) {
            return Ok(());
        }
        let arguments = std::ptr::slice_from_raw_parts(std::ptr::from_ref(arguments).cast(), size_of::<A>());
        // SAFETY: the handles are live, and the caller vouches for the arguments.
        unsafe { self.device.driver.launch(self.handle, function.handle, shape, arguments) }
            .map_err(|error| DriverError::new(format!("launching {}", function.name), error))
    }

    pub unsafe fn copy(&self, transfer: Transfer, bytes: usize) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        if bytes == 0 { Ok(()) } else { unsafe { self.device.driver.copy(self.handle, transfer, bytes) } }
    }

    pub unsafe fn fill(&self, to: DevicePtr, byte: u8, bytes: usize) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        if bytes == 0 { Ok(()) } else { unsafe { self.device.driver.fill(self.handle, to, byte, bytes) } }
    }

    /// Holds later work back, with no kernel spinning. Fails where the driver has no stream memory operations.
    pub unsafe fn wait_value(&self, signal: DevicePtr, until: Until) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.driver.wait_value(self.handle, signal, until) }
    }

    /// Stores a word once earlier work is visible to the host.
    pub unsafe fn write_value(&self, signal: DevicePtr, value: u32) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.driver.write_value(self.handle, signal, value) }
    }

    pub unsafe fn replay(&self, graph: &Graph) -> DriverResult<()> {
        // SAFETY: the handles are live, and the caller vouches for what the graph uses.
        unsafe { self.device.driver.replay(self.handle, graph.handle) }
    }

    pub fn record(&self, event: &Event) -> DriverResult<()> {
        // SAFETY: the handles are live.
        unsafe { self.device.driver.record(self.handle, event.handle) }
    }

    /// Holds later work back until the event's latest recording is reached.
    pub fn wait(&self, event: &Event) -> DriverResult<()> {
        // SAFETY: the handles are live.
        unsafe { self.device.driver.wait_event(self.handle, event.handle) }
    }

    pub fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: the handle is live.
        unsafe { self.device.driver.synchronize(self.handle) }
    }

    pub fn is_idle(&self) -> DriverResult<bool> {
        // SAFETY: the handle is live.
        unsafe { self.device.driver.is_idle(self.handle) }
    }

    pub fn is_capturing(&self) -> DriverResult<bool> {
        // SAFETY: the handle is live.
        unsafe { self.device.driver.is_capturing(self.handle) }
    }

    /// Records what `enqueue` puts on this stream, without running it.
    pub fn capture<E: From<DriverError>>(&self, enqueue: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        // SAFETY: the handle is live.
        unsafe { self.device.driver.begin_capture(self.handle) }?;
        let enqueued = enqueue();
        // SAFETY: the handle is live.
        let ended = unsafe { self.device.driver.end_capture(self.handle) };
        let graph = ended.map(|handle| Graph { device: self.device.clone(), handle });
        enqueued?;
        Ok(graph?)
    }

    /// The card's time for what `enqueue` puts on this stream.
    pub fn time<E: From<DriverError>>(&self, enqueue: impl FnOnce() -> Result<(), E>) -> Result<Duration, E> {
        let (start, end) = (self.device.timed_event()?, self.device.timed_event()?);
        self.record(&start)?;
        enqueue()?;
        self.record(&end)?;
        end.synchronize()?;
        Ok(end.since(&start)?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is this value's own.
            note_release(unsafe { self.device.driver.destroy_stream(self.handle) });
        }
    }
}

pub struct Event {
    device: Device,
    handle: Handle,
    owned: bool,
}

impl Event {
    pub fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: the handle is live.
        unsafe { self.device.driver.synchronize_event(self.handle) }
    }

    /// The time between two timed events that have both been reached.
    pub fn since(&self, start: &Event) -> DriverResult<Duration> {
        // SAFETY: the handles are live.
        let milliseconds = unsafe { self.device.driver.elapsed_ms(start.handle, self.handle) }?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the event is this value's own.
            note_release(unsafe { self.device.driver.destroy_event(self.handle) });
        }
    }
}

/// Captured work, ready to replay.
pub struct Graph {
    device: Device,
    handle: Handle,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is this value's own.
        note_release(unsafe { self.device.driver.destroy_graph(self.handle) });
    }
}
