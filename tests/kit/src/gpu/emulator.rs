//! A driver whose card is this CPU.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use ftgen_runtime::gpu::driver::{
    Allocation, DeviceInfo, DevicePtr, Driver, DriverError, DriverResult, Handle, Launch, Memory, Target, Transfer,
    Until, Vendor,
};
use libloading::Library;

use super::kernel::{self, Kernel};
use super::memory::Pages;
use super::queue::{Mark, Queue, Work};

/// The ways in which real drivers have let their users down.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Registration fails past this many bytes in all.
    pub pin_limit: Option<usize>,
    /// Allocation of device memory fails past this many bytes in all.
    pub memory_limit: Option<usize>,
    /// Copies from memory that is registered now succeed and move nothing, and kernels read it as zeros.
    pub dropped_copies: bool,
    /// Launches of kernels whose name contains this fail.
    pub failing_launch: Option<String>,
    pub no_stream_memory_operations: bool,
    /// Stream memory operations run while they are captured, and the graph lacks them.
    pub uncaptured_memory_operations: bool,
    /// Only a graph's first replay does anything.
    pub stale_replay: bool,
}

/// How often the driver was asked for something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub allocations: usize,
    pub synchronizations: usize,
    pub launches: usize,
    pub copied_bytes: usize,
    pub replays: usize,
}

struct Region {
    bytes: usize,
    /// None for registered memory.
    kind: Option<Memory>,
    /// Registered memory has pages only if they stand in for it.
    pages: Option<Pages>,
}

#[derive(Clone)]
enum Recording {
    Never,
    At(Mark),
    /// During the capture that began on this stream.
    Captured(Handle),
}

/// Work on the streams that join a capture is replayed in the order of its enqueueing.
struct Capture {
    thread: ThreadId,
    streams: Vec<Handle>,
    work: Vec<Work>,
}

#[derive(Default)]
struct State {
    faults: Faults,
    counts: Counts,
    handles: usize,
    regions: BTreeMap<usize, Region>,
    modules: HashMap<Handle, &'static Library>,
    kernels: HashMap<Handle, Kernel>,
    queues: HashMap<Handle, Queue>,
    events: HashMap<Handle, Recording>,
    captures: HashMap<Handle, Capture>,
    graphs: HashMap<Handle, Vec<Work>>,
}

fn refuse<T>(reason: impl ToString) -> DriverResult<T> {
    Err(DriverError::new("the emulated driver", reason))
}

impl State {
    fn handle(&mut self) -> Handle {
        self.handles += 1;
        Handle(self.handles)
    }

    fn held(&self, kind: Option<Memory>) -> usize {
        self.regions.values().filter(|region| region.kind == kind).map(|region| region.bytes).sum()
    }

    fn capture_of(&self, stream: Handle) -> Option<Handle> {
        self.captures.iter().find(|(_, capture)| capture.streams.contains(&stream)).map(|(origin, _)| *origin)
    }

    fn queue(&mut self, stream: Handle) -> &mut Queue {
        self.queues.get_mut(&stream).expect("a live stream")
    }

    fn enqueue(&mut self, stream: Handle, work: Work) {
        match self.capture_of(stream) {
            Some(origin) => self.captures.get_mut(&origin).unwrap().work.push(work),
            None => drop(self.queue(stream).push(work)),
        }
    }

    fn region(&self, address: usize) -> Option<(usize, &Region)> {
        let (start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.bytes).then_some((address - start, region))
    }

    fn check_range(&self, address: DevicePtr, bytes: usize) -> DriverResult<()> {
        match self.region(address as usize) {
            Some((offset, region)) if offset + bytes <= region.bytes => Ok(()),
            _ => refuse(format!("{bytes} bytes at {address:#x} lie in no one allocation")),
        }
    }

    fn check_not_capturing(&self) -> DriverResult<()> {
        let capturing = self.captures.values().any(|capture| capture.thread == std::thread::current().id());
        if capturing { refuse("not permitted while this thread captures") } else { Ok(()) }
    }

    fn memory_operation(&mut self, stream: Handle, signal: DevicePtr, work: Work) -> DriverResult<()> {
        self.check_range(signal, 4)?;
        if self.faults.no_stream_memory_operations {
            return refuse("stream memory operations are not supported");
        } else if self.faults.uncaptured_memory_operations {
            self.queue(stream).push(work);
        } else {
            self.enqueue(stream, work);
        }
        Ok(())
    }
}

pub struct Emulator {
    info: DeviceInfo,
    state: Mutex<State>,
    failure: Arc<OnceLock<String>>,
}

impl Emulator {
    /// A small card of this architecture.
    pub fn new(architecture: &str) -> Self {
        let target = Target::parse(architecture).unwrap();
        let shared_kib = match (target.vendor, target.sm) {
            (Vendor::Hip, _) | (_, 75) => 64,
            (_, 90 | 100) => 227,
            (_, 80) => 163,
            _ => 99,
        };
        let info = DeviceInfo {
            name: format!("emulated {architecture}"),
            target,
            driver_version: 0,
            multiprocessors: 4,
            shared_bytes: shared_kib << 10,
            l2_bytes: 1 << 20,
            memory_bytes: 16 << 30,
            // Strix Halo and DGX Spark.
            integrated: matches!(architecture, "gfx1151" | "sm_121"),
            unproven: false,
        };
        let emulator = Self { info, state: Mutex::default(), failure: Arc::default() };
        emulator.state().queues.insert(Handle(0), Queue::new(emulator.failure.clone()));
        emulator
    }

    /// Replaces the faults, from the next call on.
    pub fn inject(&self, faults: Faults) {
        self.state().faults = faults;
    }

    pub fn counts(&self) -> Counts {
        self.state().counts
    }

    /// The allocations and registrations that are still held.
    pub fn live_regions(&self) -> usize {
        self.state().regions.len()
    }

    pub(super) fn memory_at(&self, address: DevicePtr) -> Option<Memory> {
        self.state().region(address as usize)?.1.kind
    }

    pub(super) fn argument_bytes(&self, function: Handle) -> usize {
        self.state().kernels[&function].argument_bytes
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn wait(&self, mark: Mark) -> DriverResult<()> {
        self.state().counts.synchronizations += 1;
        mark.wait().or_else(refuse)?;
        self.failure.get().map_or(Ok(()), refuse)
    }

    fn end_of(&self, stream: Handle) -> DriverResult<Mark> {
        let mut state = self.state();
        if state.capture_of(stream).is_some() {
            return refuse("the stream is being captured");
        }
        Ok(state.queue(stream).last.clone())
    }

    /// Like a real driver, lets every stream finish before memory goes away.
    fn release(&self, address: usize) -> DriverResult<()> {
        let ends: Vec<_> = self.state().queues.values().map(|queue| queue.last.clone()).collect();
        ends.iter().try_for_each(Mark::wait).or_else(refuse)?;
        let Region { bytes, pages, .. } = self.state().regions.remove(&address).expect("a live allocation");
        let overran = pages.is_some_and(|mut pages| pages.overran());
        assert!(!overran || std::thread::panicking(), "a kernel wrote past the end of a buffer of {bytes} bytes");
        Ok(())
    }
}

impl Driver for Emulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> DriverResult<usize> {
        let state = self.state();
        Ok(state.faults.memory_limit.unwrap_or(self.info.memory_bytes).saturating_sub(state.held(Some(Memory::Device))))
    }

    fn allocate(&self, kind: Memory, bytes: usize) -> DriverResult<Allocation> {
        if kind == Memory::Device && bytes > self.free_bytes()? {
            return refuse("out of memory");
        }
        let mut state = self.state();
        state.check_not_capturing()?;
        state.counts.allocations += 1;
        let pages = Pages::new(bytes).poisoned();
        let address = pages.start() as usize;
        state.regions.insert(address, Region { bytes, kind: Some(kind), pages: Some(pages) });
        Ok(Allocation { device: address as u64, host: if kind == Memory::Device { 0 } else { address } })
    }

    unsafe fn free(&self, _: Memory, allocation: Allocation) -> DriverResult<()> {
        self.release(allocation.device as usize)
    }

    unsafe fn register(&self, host: *const u8, bytes: usize) -> DriverResult<DevicePtr> {
        let mut state = self.state();
        if state.faults.pin_limit.is_some_and(|limit| state.held(None) + bytes > limit) {
            return refuse("out of memory that can be pinned");
        } else if state.region(host as usize).is_some() {
            return refuse("the memory is already registered");
        }
        let pages = state.faults.dropped_copies.then(|| Pages::new(bytes));
        let device = pages.as_ref().map_or(host as u64, |pages| pages.start() as u64);
        state.regions.insert(host as usize, Region { bytes, kind: None, pages });
        Ok(device)
    }

    unsafe fn unregister(&self, host: *const u8) -> DriverResult<()> {
        self.release(host as usize)
    }

    fn load_module(&self, source: &str, _: Option<&[u8]>) -> DriverResult<Handle> {
        // A panic shows the compiler's lines as they are.
        let library = kernel::compile(source, &self.info.target).unwrap_or_else(|complaint| panic!("{complaint}"));
        let mut state = self.state();
        let handle = state.handle();
        state.modules.insert(handle, library);
        Ok(handle)
    }

    unsafe fn unload_module(&self, module: Handle) -> DriverResult<()> {
        self.state().modules.remove(&module);
        Ok(())
    }

    unsafe fn function(&self, module: Handle, name: &str) -> DriverResult<Handle> {
        let mut state = self.state();
        let Some(kernel) = Kernel::find(state.modules[&module], name) else { return refuse("no such kernel") };
        let handle = state.handle();
        state.kernels.insert(handle, kernel);
        Ok(handle)
    }

    unsafe fn occupancy(&self, _: Handle, threads: u32, shared_bytes: u32) -> DriverResult<u32> {
        Ok((1024 / threads).min(self.info.shared_bytes / shared_bytes.max(1)).min(2))
    }

    fn create_stream(&self) -> DriverResult<Handle> {
        let mut state = self.state();
        let handle = state.handle();
        state.queues.insert(handle, Queue::new(self.failure.clone()));
        Ok(handle)
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> DriverResult<()> {
        // Its work goes on, and memory must still wait for it.
        let mut state = self.state();
        if state.queue(stream).last.reached().is_some() {
            state.queues.remove(&stream);
        }
        Ok(())
    }

    unsafe fn synchronize(&self, stream: Handle) -> DriverResult<()> {
        self.wait(self.end_of(stream)?)
    }

    unsafe fn is_idle(&self, stream: Handle) -> DriverResult<bool> {
        let idle = self.end_of(stream)?.reached().is_some();
        self.failure.get().map_or(Ok(idle), refuse)
    }

    unsafe fn launch(&self, stream: Handle, function: Handle, shape: Launch, bytes: *const [u8]) -> DriverResult<()> {
        let mut state = self.state();
        let kernel = state.kernels[&function].clone();
        let fits = shape.threads <= 1024 && shape.shared_bytes <= self.info.shared_bytes;
        if state.faults.failing_launch.as_ref().is_some_and(|part| kernel.name.contains(part)) {
            return refuse("an injected failure");
        } else if !fits || shape.threads == 0 || shape.grid[1].max(shape.grid[2]) > 65535 {
            return refuse(format!("{shape:?} is beyond the card's limits"));
        } else if bytes.len() != kernel.argument_bytes {
            return refuse(format!("{} bytes of arguments for a parameter of {}", bytes.len(), kernel.argument_bytes));
        }
        let mut arguments = vec![0u128; bytes.len().div_ceil(16)];
        // SAFETY: both hold this many bytes.
        unsafe { arguments.as_mut_ptr().cast::<u8>().copy_from(bytes.cast(), bytes.len()) };
        state.counts.launches += 1;
        state.enqueue(stream, Arc::new(move || kernel.run(shape, &arguments)));
        Ok(())
    }

    unsafe fn copy(&self, stream: Handle, transfer: Transfer, bytes: usize) -> DriverResult<()> {
        let (to, from, on_device) = match transfer {
            Transfer::ToDevice { to, from } => (to, from as u64, vec![to]),
            Transfer::ToHost { to, from } => (to as u64, from, vec![from]),
            Transfer::OnDevice { to, from } => (to, from, vec![to, from]),
        };
        let mut state = self.state();
        on_device.into_iter().try_for_each(|address| state.check_range(address, bytes))?;
        state.counts.copied_bytes += bytes;
        if !state.region(from as usize).is_some_and(|(_, region)| region.kind.is_none() && region.pages.is_some()) {
            // SAFETY: the caller keeps both ranges valid.
            state.enqueue(stream, infallible(move || unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) }));
        }
        Ok(())
    }

    unsafe fn fill(&self, stream: Handle, to: DevicePtr, byte: u8, bytes: usize) -> DriverResult<()> {
        let mut state = self.state();
        state.check_range(to, bytes)?;
        // SAFETY: the caller keeps the range valid.
        state.enqueue(stream, infallible(move || unsafe { (to as *mut u8).write_bytes(byte, bytes) }));
        Ok(())
    }

    unsafe fn wait_value(&self, stream: Handle, signal: DevicePtr, until: Until) -> DriverResult<()> {
        // SAFETY: the caller keeps the word valid.
        let word = unsafe { AtomicU32::from_ptr(signal as *mut u32) };
        let holds = move || match until {
            Until::Equal(value) => word.load(Ordering::Acquire) == value,
            Until::AtLeast(value) => word.load(Ordering::Acquire).wrapping_sub(value) as i32 >= 0,
        };
        let wait = move || {
            let start = Instant::now();
            while !holds() {
                if start.elapsed() > Duration::from_secs(120) {
                    return Err(format!("a stream waits for {until:?} for ever"));
                }
                std::thread::sleep(Duration::from_micros(20));
            }
            Ok(())
        };
        self.state().memory_operation(stream, signal, Arc::new(wait))
    }

    unsafe fn write_value(&self, stream: Handle, signal: DevicePtr, value: u32) -> DriverResult<()> {
        // SAFETY: the caller keeps the word valid.
        let word = unsafe { AtomicU32::from_ptr(signal as *mut u32) };
        self.state().memory_operation(stream, signal, infallible(move || word.store(value, Ordering::Release)))
    }

    fn create_event(&self, _: bool) -> DriverResult<Handle> {
        let mut state = self.state();
        let handle = state.handle();
        state.events.insert(handle, Recording::Never);
        Ok(handle)
    }

    unsafe fn destroy_event(&self, event: Handle) -> DriverResult<()> {
        self.state().events.remove(&event);
        Ok(())
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> DriverResult<()> {
        let mut state = self.state();
        let recording = match state.capture_of(stream) {
            Some(origin) => Recording::Captured(origin),
            None => Recording::At(state.queue(stream).push(infallible(|| ()))),
        };
        state.events.insert(event, recording);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> DriverResult<()> {
        let mut state = self.state();
        match state.events[&event].clone() {
            Recording::Never => {}
            Recording::At(_) if state.capture_of(stream).is_some() => {
                return refuse("the event is outside the capture");
            }
            Recording::At(mark) => state.enqueue(stream, Arc::new(move || mark.wait())),
            Recording::Captured(origin) => match state.captures.get_mut(&origin) {
                Some(capture) => capture.streams.push(stream),
                None => return refuse("the event was recorded in a capture that has ended"),
            },
        }
        Ok(())
    }

    unsafe fn synchronize_event(&self, event: Handle) -> DriverResult<()> {
        let recording = self.state().events[&event].clone();
        match recording {
            Recording::Never => Ok(()),
            Recording::At(mark) => self.wait(mark),
            Recording::Captured(_) => refuse("the event was recorded in a capture"),
        }
    }

    unsafe fn elapsed_ms(&self, start: Handle, end: Handle) -> DriverResult<f32> {
        let state = self.state();
        match [start, end]
            .map(|event| if let Recording::At(mark) = &state.events[&event] { mark.reached() } else { None })
        {
            [Some(start), Some(end)] => Ok((end - start).as_secs_f32() * 1e3),
            _ => refuse("an event has not been reached"),
        }
    }

    unsafe fn begin_capture(&self, stream: Handle) -> DriverResult<()> {
        self.end_of(stream)?;
        let capture = Capture { thread: std::thread::current().id(), streams: vec![stream], work: Vec::new() };
        self.state().captures.insert(stream, capture);
        Ok(())
    }

    unsafe fn end_capture(&self, stream: Handle) -> DriverResult<Handle> {
        let mut state = self.state();
        let Some(capture) = state.captures.remove(&stream) else { return refuse("no capture began on this stream") };
        let handle = state.handle();
        state.graphs.insert(handle, capture.work);
        Ok(handle)
    }

    unsafe fn is_capturing(&self, stream: Handle) -> DriverResult<bool> {
        Ok(self.state().capture_of(stream).is_some())
    }

    unsafe fn replay(&self, stream: Handle, graph: Handle) -> DriverResult<()> {
        let mut state = self.state();
        state.counts.replays += 1;
        let stale = state.faults.stale_replay;
        let graph = state.graphs.get_mut(&graph).expect("a live graph");
        let work = if stale { std::mem::take(graph) } else { graph.clone() };
        state.enqueue(stream, Arc::new(move || work.iter().try_for_each(|work| work())));
        Ok(())
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> DriverResult<()> {
        self.state().graphs.remove(&graph);
        Ok(())
    }
}

fn infallible(work: impl Fn() + Send + Sync + 'static) -> Work {
    Arc::new(move || {
        work();
        Ok(())
    })
}
