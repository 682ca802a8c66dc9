//! The real drivers: what CUDA and HIP do alike. Each vendor's file has the rest.

#[cfg_attr(not(feature = "hip"), allow(dead_code, unused_imports))]
mod api;
#[cfg(feature = "cuda-linked")]
pub mod cuda;
#[cfg(feature = "hip")]
pub mod hip;

use std::ffi::{CStr, CString};
use std::ops::Deref;

use api::{Api, Failure, Raw, output};

use super::{
    Allocation, DeviceInfo, DevicePtr, Driver, DriverError, DriverResult, Handle, Launch, Memory, Target, Transfer,
    Until, Vendor,
};
use crate::gpu::compiler;

/// A stream memory operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum WordOperation {
    Wait { word: DevicePtr, value: u32, flags: u32 },
    Write { word: DevicePtr, value: u32 },
}

/// Where the vendors differ. The `unsafe` methods have the contracts of [`Driver`]'s, and are called with the card
/// current.
trait Flavor: Send + Sync {
    /// Added to the flags of pinned allocations.
    const COHERENT: u32;
    /// The numbers of the attributes for multiprocessors, shared memory per block, L2, and being integrated.
    const ATTRIBUTES: [u32; 4];

    /// Makes the card current on this thread. Returns what `leave` needs, if there is anything to undo.
    fn enter(&self, api: &Api) -> DriverResult<Option<i32>>;
    fn leave(&self, api: &Api, previous: i32);
    /// The flags that allocate signal memory, where that is not plain pinned memory.
    fn signal_flags(&self) -> Option<u32>;
    unsafe fn allow_shared(&self, api: &Api, function: Raw, bytes: u32) -> DriverResult<()>;
    unsafe fn launch(&self, api: &Api, stream: Raw, function: Raw, shape: Launch, arguments: Raw) -> DriverResult<()>;
    unsafe fn operate(&self, api: &Api, stream: Raw, operation: WordOperation) -> DriverResult<()>;
}

struct Native<F> {
    api: Api,
    flavor: F,
    info: DeviceInfo,
}

/// The driver's functions, with the card current until this is dropped: the caller's thread is left as it was.
struct Current<'a, F: Flavor> {
    native: &'a Native<F>,
    previous: Option<i32>,
}

impl<F: Flavor> Deref for Current<'_, F> {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.native.api
    }
}

impl<F: Flavor> Drop for Current<'_, F> {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            self.native.flavor.leave(&self.native.api, previous);
        }
    }
}

/// Starts the driver, and checks that it has this card.
fn start(api: &Api, index: Option<usize>) -> DriverResult<()> {
    // SAFETY: the one pointer is to a local.
    let count = unsafe {
        api.init(0)?;
        output(|count| api.device_count(count))? as usize
    };
    match index.unwrap_or(0) {
        index if index < count => Ok(()),
        index => Err(DriverError::new(format!("there is no GPU {index}"), format!("the driver sees {count}"))),
    }
}

fn attribute(api: &Api, attribute: u32, device: i32) -> DriverResult<u32> {
    // SAFETY: the one pointer is to a local.
    Ok(output(|value| unsafe { api.attribute(value, attribute, device) })? as u32)
}

/// The text before the first NUL.
fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

impl<F: Flavor> Native<F> {
    fn new(api: Api, flavor: F, device: i32, architecture: &str) -> DriverResult<Self> {
        let target = Target::parse(architecture).map_err(|error| DriverError::new("the card is unsupported", error))?;
        let [multiprocessors, shared_bytes, l2_bytes, integrated] =
            F::ATTRIBUTES.map(|number| attribute(&api, number, device));
        let mut name = [0u8; 256];
        // SAFETY: the pointers are to locals of the stated sizes.
        let (driver_version, memory_bytes) = unsafe {
            api.device_name(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)?;
            (output(|version| api.version(version))? as u32, output(|bytes| api.total_memory(bytes, device))?)
        };
        let info = DeviceInfo {
            name: text(&name),
            unproven: target.vendor == Vendor::Hip,
            target,
            driver_version,
            multiprocessors: multiprocessors?,
            shared_bytes: shared_bytes?,
            l2_bytes: l2_bytes? as usize,
            memory_bytes,
            integrated: integrated.is_ok_and(|integrated| integrated != 0),
        };
        Ok(Self { api, flavor, info })
    }

    fn current(&self) -> DriverResult<Current<'_, F>> {
        Ok(Current { native: self, previous: self.flavor.enter(&self.api)? })
    }

    fn call(&self, call: impl FnOnce(&Api) -> Result<(), Failure>) -> DriverResult<()> {
        Ok(call(&*self.current()?)?)
    }

    fn get<T: Default>(&self, call: impl FnOnce(&Api, *mut T) -> Result<(), Failure>) -> DriverResult<T> {
        let api = self.current()?;
        output(|value| call(&api, value))
    }

    fn create(&self, call: impl FnOnce(&Api, *mut Raw) -> Result<(), Failure>) -> DriverResult<Handle> {
        Ok(Handle(self.get(call)? as usize))
    }
}

impl Handle {
    fn raw(self) -> Raw {
        self.0 as Raw
    }
}

// SAFETY, for every block below: the caller vouches for the handles and addresses, as the trait demands, and every
// other pointer is to a local that outlives the call.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<F: Flavor> Driver for Native<F> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> DriverResult<usize> {
        self.get(|api, free| unsafe { api.memory_info(free, &mut 0) })
    }

    fn allocate(&self, kind: Memory, bytes: usize) -> DriverResult<Allocation> {
        let api = self.current()?;
        if kind == Memory::Device {
            return Ok(Allocation { device: output(|address| unsafe { api.allocate(address, bytes) })?, host: 0 });
        } else if kind == Memory::Signal
            && let Some(flags) = self.flavor.signal_flags()
        {
            let device = output(|address| unsafe { api.allocate_special(address, bytes, flags) })?;
            return Ok(Allocation { device, host: device as usize });
        }
        let host = output(|host| unsafe { api.allocate_host(host, bytes, api::HOST_MAPPED | F::COHERENT) })?;
        let device = output(|address| unsafe { api.mapped(address, host, 0) })
            .inspect_err(|_| drop(unsafe { api.free_host(host) }))?;
        Ok(Allocation { device, host: host as usize })
    }

    unsafe fn free(&self, kind: Memory, allocation: Allocation) -> DriverResult<()> {
        if kind == Memory::Device || (kind == Memory::Signal && self.flavor.signal_flags().is_some()) {
            self.call(|api| unsafe { api.free(allocation.device) })
        } else {
            self.call(|api| unsafe { api.free_host(allocation.host as Raw) })
        }
    }

    unsafe fn register(&self, host: *const u8, bytes: usize) -> DriverResult<DevicePtr> {
        let (api, host) = (self.current()?, host as Raw);
        // A read-only mapping needs the flag, which not every card takes.
        unsafe { api.register(host, bytes, api::REGISTER_MAPPED | api::REGISTER_READ_ONLY) }
            .or_else(|_| unsafe { api.register(host, bytes, api::REGISTER_MAPPED) })?;
        output(|address| unsafe { api.mapped(address, host, 0) }).inspect_err(|_| drop(unsafe { api.unregister(host) }))
    }

    unsafe fn unregister(&self, host: *const u8) -> DriverResult<()> {
        self.call(|api| unsafe { api.unregister(host as Raw) })
    }

    fn load_module(&self, source: &str, image: Option<&[u8]>) -> DriverResult<Handle> {
        let load = |image: &[u8]| {
            self.create(|api, module| unsafe { api.load_module(module, image.as_ptr() as Raw) }).map_err(|refusal| {
                let version = self.info.driver_version;
                DriverError::new(refusal, format!("the compiler may be newer than the driver (version {version})"))
            })
        };
        let compile = || {
            let action = format!("compiling for {}", self.info.target.name);
            load(&compiler::compile_for_card(source, &self.info.target).map_err(|why| DriverError::new(action, why))?)
        };
        // An image from a newer toolkit than the driver is refused, and this machine's compiler may do better.
        match image {
            Some(image) => load(image).or_else(|refusal| compile().map_err(|_| refusal)),
            None => compile(),
        }
    }

    unsafe fn unload_module(&self, module: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.unload_module(module.raw()) })
    }

    unsafe fn function(&self, module: Handle, name: &str) -> DriverResult<Handle> {
        let name = CString::new(name).map_err(|error| DriverError::new("the name", error))?;
        let function = self.create(|api, function| unsafe { api.function(function, module.raw(), name.as_ptr()) })?;
        unsafe { self.flavor.allow_shared(&*self.current()?, function.raw(), self.info.shared_bytes) }?;
        Ok(function)
    }

    unsafe fn occupancy(&self, function: Handle, threads: u32, shared_bytes: u32) -> DriverResult<u32> {
        let (threads, shared) = (threads as i32, shared_bytes as usize);
        Ok(self.get(|api, blocks| unsafe { api.occupancy(blocks, function.raw(), threads, shared) })? as u32)
    }

    fn create_stream(&self) -> DriverResult<Handle> {
        self.create(|api, stream| unsafe { api.create_stream(stream, api::STREAM_NON_BLOCKING) })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.destroy_stream(stream.raw()) })
    }

    unsafe fn synchronize(&self, stream: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.synchronize(stream.raw()) })
    }

    unsafe fn is_idle(&self, stream: Handle) -> DriverResult<bool> {
        // By default, a query from any thread spoils a graph that another is capturing in the global mode, as torch does.
        let (api, mut mode) = (self.current()?, api::CAPTURE_RELAXED);
        unsafe { api.exchange_capture_mode(&mut mode) }?;
        let queried = unsafe { api.query(stream.raw()) };
        unsafe { api.exchange_capture_mode(&mut mode) }?;
        match queried {
            Ok(()) => Ok(true),
            Err(failure) if failure.code == Some(api::NOT_READY) => Ok(false),
            Err(failure) => Err(failure.into()),
        }
    }

    unsafe fn launch(&self, stream: Handle, function: Handle, shape: Launch, bytes: *const [u8]) -> DriverResult<()> {
        unsafe { self.flavor.launch(&*self.current()?, stream.raw(), function.raw(), shape, bytes as Raw) }
    }

    unsafe fn copy(&self, stream: Handle, transfer: Transfer, bytes: usize) -> DriverResult<()> {
        self.call(|api| match transfer {
            Transfer::ToDevice { to, from } => unsafe { api.copy_in(to, from as Raw, bytes, stream.raw()) },
            Transfer::ToHost { to, from } => unsafe { api.copy_out(to.cast(), from, bytes, stream.raw()) },
            Transfer::OnDevice { to, from } => unsafe { api.copy_within(to, from, bytes, stream.raw()) },
        })
    }

    unsafe fn fill(&self, stream: Handle, to: DevicePtr, byte: u8, bytes: usize) -> DriverResult<()> {
        self.call(|api| unsafe { api.fill(to, byte, bytes, stream.raw()) })
    }

    unsafe fn wait_value(&self, stream: Handle, word: DevicePtr, until: Until) -> DriverResult<()> {
        let operation = match until {
            Until::Equal(value) => WordOperation::Wait { word, value, flags: api::WAIT_EQUAL },
            Until::AtLeast(value) => WordOperation::Wait { word, value, flags: api::WAIT_AT_LEAST },
        };
        unsafe { self.flavor.operate(&*self.current()?, stream.raw(), operation) }
    }

    unsafe fn write_value(&self, stream: Handle, word: DevicePtr, value: u32) -> DriverResult<()> {
        unsafe { self.flavor.operate(&*self.current()?, stream.raw(), WordOperation::Write { word, value }) }
    }

    fn create_event(&self, timed: bool) -> DriverResult<Handle> {
        self.create(|api, event| unsafe { api.create_event(event, if timed { 0 } else { api::EVENT_UNTIMED }) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.destroy_event(event.raw()) })
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.record(event.raw(), stream.raw()) })
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.wait_event(stream.raw(), event.raw(), 0) })
    }

    unsafe fn synchronize_event(&self, event: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.synchronize_event(event.raw()) })
    }

    unsafe fn elapsed_ms(&self, start: Handle, end: Handle) -> DriverResult<f32> {
        self.get(|api, milliseconds| unsafe { api.elapsed(milliseconds, start.raw(), end.raw()) })
    }

    unsafe fn begin_capture(&self, stream: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.begin_capture(stream.raw(), api::CAPTURE_THREAD_LOCAL) })
    }

    unsafe fn end_capture(&self, stream: Handle) -> DriverResult<Handle> {
        let graph = self.create(|api, graph| unsafe { api.end_capture(stream.raw(), graph) })?;
        let ready = self.create(|api, ready| unsafe { api.instantiate(ready, graph.raw(), 0) });
        super::note_release(self.call(|api| unsafe { api.destroy_graph(graph.raw()) }));
        ready
    }

    unsafe fn is_capturing(&self, stream: Handle) -> DriverResult<bool> {
        Ok(self.get(|api, status| unsafe { api.capture_status(stream.raw(), status) })? != api::NOT_CAPTURING)
    }

    unsafe fn replay(&self, stream: Handle, graph: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.replay(graph.raw(), stream.raw()) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> DriverResult<()> {
        self.call(|api| unsafe { api.destroy_ready(graph.raw()) })
    }
}
