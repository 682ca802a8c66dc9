//! The little that ftgen asks of a GPU driver. [`Device`] and its companions own what a [`Driver`] hands out.

mod device;
mod memory;
#[cfg(any(feature = "cuda-linked", feature = "hip"))]
mod native;
mod stream;

pub use device::{Device, Function, Module};
pub use ftgen_core::abi::DevicePtr;
pub use ftgen_core::target::{Target, Vendor};
pub use memory::{Buffer, Plain, Registration};
#[cfg(feature = "hip")]
pub use native::hip;
pub use stream::{Event, Graph, Stream};

/// A driver's name for a module, function, stream, event or graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub usize);

/// A driver's refusal.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{action}: {reason}")]
pub struct DriverError {
    pub action: String,
    pub reason: String,
}

impl DriverError {
    pub fn new(action: impl ToString, reason: impl ToString) -> Self {
        Self { action: action.to_string(), reason: reason.to_string() }
    }
}

impl From<DriverError> for crate::Error {
    fn from(error: DriverError) -> Self {
        Self::Device(error.to_string())
    }
}

pub type DriverResult<T> = Result<T, DriverError>;

#[derive(Clone, Debug, serde::Serialize)]
pub struct DeviceInfo {
    pub name: String,
    pub target: Target,
    pub driver_version: u32,
    pub multiprocessors: u32,
    /// The most shared memory that one block may have.
    pub shared_bytes: u32,
    pub l2_bytes: usize,
    pub memory_bytes: usize,
    /// Its memory is the system's.
    pub integrated: bool,
    /// ftgen has not been tried on such hardware, so an executor checks its kernels before it serves.
    pub unproven: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Device,
    /// Host memory that kernels read and write coherently.
    Pinned,
    /// One pinned word of 8 bytes that a stream can wait on.
    Signal,
}

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub device: DevicePtr,
    /// 0 for device memory.
    pub host: usize,
}

/// The ends of a copy.
#[derive(Clone, Copy, Debug)]
pub enum Transfer {
    ToDevice { to: DevicePtr, from: *const u8 },
    ToHost { to: *mut u8, from: DevicePtr },
    OnDevice { to: DevicePtr, from: DevicePtr },
}

/// The shape of a launch. Blocks have one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The kernel may start before the previous one ends, and calls `wait_for_dependencies()` before it touches that
    /// one's data. Cards without programmatic dependent launch run it as usual.
    pub dependent: bool,
}

impl Launch {
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self::grid([blocks, 1, 1], threads)
    }

    pub fn grid(grid: [u32; 3], threads: u32) -> Self {
        Self { grid, threads, shared_bytes: 0, dependent: false }
    }

    pub fn shared(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn dependent(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }
}

/// What a stream waits for in a 32-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Equal(u32),
    /// Vendors differ once the word wraps or passes 2^31.
    AtLeast(u32),
}

/// One card. Any thread may call any method.
///
/// # Safety
///
/// The callers of the `unsafe` methods pass only live handles of this driver, and addresses that stay valid for the
/// access until the stream has carried it out, in every replay if it is captured.
#[allow(clippy::missing_safety_doc)]
pub trait Driver: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn free_bytes(&self) -> DriverResult<usize>;

    fn allocate(&self, kind: Memory, bytes: usize) -> DriverResult<Allocation>;
    unsafe fn free(&self, kind: Memory, allocation: Allocation) -> DriverResult<()>;
    /// Pins host memory that kernels will only read, and returns their address for it. A refusal leaves no trace.
    unsafe fn register(&self, host: *const u8, bytes: usize) -> DriverResult<DevicePtr>;
    unsafe fn unregister(&self, host: *const u8) -> DriverResult<()>;

    /// Loads `image`, or else what `source` compiles to for this card.
    fn load_module(&self, source: &str, image: Option<&[u8]>) -> DriverResult<Handle>;
    unsafe fn unload_module(&self, module: Handle) -> DriverResult<()>;
    /// Finds a kernel and lets it use all the card's shared memory.
    unsafe fn function(&self, module: Handle, name: &str) -> DriverResult<Handle>;
    /// How many blocks of this shape a multiprocessor holds at once.
    unsafe fn occupancy(&self, function: Handle, threads: u32, shared_bytes: u32) -> DriverResult<u32>;

    /// A stream that does not synchronize with the default one.
    fn create_stream(&self) -> DriverResult<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle) -> DriverResult<()>;
    unsafe fn synchronize(&self, stream: Handle) -> DriverResult<()>;
    unsafe fn is_idle(&self, stream: Handle) -> DriverResult<bool>;
    /// `arguments` is the kernel's one parameter, which is copied before the call returns.
    unsafe fn launch(
        &self,
        stream: Handle,
        function: Handle,
        shape: Launch,
        arguments: *const [u8],
    ) -> DriverResult<()>;
    unsafe fn copy(&self, stream: Handle, transfer: Transfer, bytes: usize) -> DriverResult<()>;
    unsafe fn fill(&self, stream: Handle, to: DevicePtr, byte: u8, bytes: usize) -> DriverResult<()>;
    unsafe fn wait_value(&self, stream: Handle, signal: DevicePtr, until: Until) -> DriverResult<()>;
    unsafe fn write_value(&self, stream: Handle, signal: DevicePtr, value: u32) -> DriverResult<()>;

    fn create_event(&self, timed: bool) -> DriverResult<Handle>;
    unsafe fn destroy_event(&self, event: Handle) -> DriverResult<()>;
    unsafe fn record(&self, stream: Handle, event: Handle) -> DriverResult<()>;
    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> DriverResult<()>;
    unsafe fn synchronize_event(&self, event: Handle) -> DriverResult<()>;
    unsafe fn elapsed_ms(&self, start: Handle, end: Handle) -> DriverResult<f32>;

    unsafe fn begin_capture(&self, stream: Handle) -> DriverResult<()>;
    /// Ends the capture, whatever else happens, and returns a graph that is ready to replay.
    unsafe fn end_capture(&self, stream: Handle) -> DriverResult<Handle>;
    unsafe fn is_capturing(&self, stream: Handle) -> DriverResult<bool>;
    unsafe fn replay(&self, stream: Handle, graph: Handle) -> DriverResult<()>;
    unsafe fn destroy_graph(&self, graph: Handle) -> DriverResult<()>;
}

/// A destructor has nobody to hand an error to, and a card that has failed fails every later call too.
fn note_release(result: DriverResult<()>) {
    if let Err(error) = result {
        tracing::debug!("{error}");
    }
}
