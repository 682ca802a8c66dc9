//! AMD's driver. It has met only a mock: `docs/amd.md` says what that covers.

use std::collections::HashMap;
use std::mem::offset_of;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

pub use super::api::SIGNATURES;
use super::api::{self, Api, Raw, constants, output};
use super::{Flavor, Native, WordOperation, attribute, start, text};
use crate::gpu::driver::{Device, DevicePtr, DriverError, DriverResult, Launch, Until, Vendor, note_release};
use ftgen_core::libraries::{self, Wanted};

constants! {
    HOST_COHERENT: u32 = 0x4000_0000, "hipHostMallocCoherent";
    SIGNAL_MEMORY: u32 = 2, "hipMallocSignalMemory";
    MULTIPROCESSORS: u32 = 63, "hipDeviceAttributeMultiprocessorCount";
    SHARED_PER_BLOCK: u32 = 74, "hipDeviceAttributeMaxSharedMemoryPerBlock";
    L2_BYTES: u32 = 19, "hipDeviceAttributeL2CacheSize";
    INTEGRATED: u32 = 16, "hipDeviceAttributeIntegrated";
    CAN_WAIT_VALUE: u32 = 10013, "hipDeviceAttributeCanUseStreamWaitValue";
    PROPERTIES_BYTES: usize = 1472, "sizeof(hipDeviceProp_tR0600)";
    ARCHITECTURE_AT: usize = 1160, "offsetof(hipDeviceProp_tR0600, gcnArchName)";
    OPERATION_WAIT: u32 = 1, "hipStreamMemOpWaitValue32";
    OPERATION_WRITE: u32 = 2, "hipStreamMemOpWriteValue32";
    REPLACE_ENDS: u32 = 1, "hipStreamSetCaptureDependencies";
}

/// `hipStreamBatchMemOpParams`, whose waits and writes are laid out alike.
#[repr(C)]
struct NodeOperation {
    kind: u32,
    word: DevicePtr,
    value: u64,
    flags: u32,
    unused: [u64; 2],
}

/// `hipBatchMemOpNodeParams`
#[repr(C)]
struct Node {
    context: Raw,
    count: u32,
    operations: *const NodeOperation,
    flags: u32,
}

/// Every constant and layout that this backend assumes, as an expression over HIP's headers and its value.
pub fn assumptions() -> Vec<(String, i64)> {
    let mut all: Vec<_> = api::CONSTANTS.iter().chain(CONSTANTS).map(|&(name, value)| (name.into(), value)).collect();
    let mut assume = |expression: String, value: usize| all.push((expression, value as i64));
    assume("sizeof(hipStreamBatchMemOpParams)".into(), size_of::<NodeOperation>());
    assume("sizeof(hipBatchMemOpNodeParams)".into(), size_of::<Node>());
    for (member, offset) in [
        ("operation", offset_of!(NodeOperation, kind)),
        ("address", offset_of!(NodeOperation, word)),
        ("value", offset_of!(NodeOperation, value)),
        ("flags", offset_of!(NodeOperation, flags)),
    ] {
        assume(format!("offsetof(hipStreamBatchMemOpParams, waitValue.{member})"), offset);
        assume(format!("offsetof(hipStreamBatchMemOpParams, writeValue.{member})"), offset);
    }
    for (member, offset) in [
        ("ctx", offset_of!(Node, context)),
        ("count", offset_of!(Node, count)),
        ("paramArray", offset_of!(Node, operations)),
        ("flags", offset_of!(Node, flags)),
    ] {
        assume(format!("offsetof(hipBatchMemOpNodeParams, {member})"), offset);
    }
    all
}

/// How a stream memory operation gets into a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Capturing {
    /// The driver records the ordinary call.
    Recorded,
    /// The driver would run the call at once and record nothing, so a node is spliced into the capture.
    Spliced,
    Impossible,
}

struct Hip {
    device: i32,
    can_wait: bool,
    capturing: Mutex<Capturing>,
}

const LIBRARY: Wanted =
    Wanted { variable: "FTGEN_HIP", stem: "libamdhip64", vendor: Vendor::Hip, remedy: "install ROCm 6 or later" };

/// Card `index`, or the calling thread's current one.
pub fn open(index: Option<usize>) -> DriverResult<Device> {
    open_library(&libraries::find(&LIBRARY).map_err(no_driver)?, index)
}

fn no_driver(reason: String) -> DriverError {
    DriverError::new("no driver", reason)
}

pub fn open_library(path: &Path, index: Option<usize>) -> DriverResult<Device> {
    let api = Api::new(libraries::open(path).map_err(no_driver)?, Vendor::Hip);
    start(&api, index)?;
    // SAFETY: the pointer is to a local.
    let device = index.map_or_else(|| output(|device| unsafe { api.current_device(device) }), |at| Ok(at as i32))?;
    #[repr(align(8))]
    struct Properties([u8; PROPERTIES_BYTES]);
    let mut properties = Properties([0; _]);
    // SAFETY: the buffer has the struct's size and alignment.
    unsafe { api.properties((&raw mut properties).cast(), device) }?;
    // Features follow the name, as in gfx942:sramecc+:xnack-.
    let architecture = text(&properties.0[ARCHITECTURE_AT..]);
    let can_wait = attribute(&api, CAN_WAIT_VALUE, device).is_ok_and(|can| can != 0);
    let flavor = Hip { device, can_wait, capturing: Mutex::new(Capturing::Impossible) };
    let native = Arc::new(Native::new(api, flavor, device, architecture.split(':').next().unwrap_or_default())?);
    let card = Device::new(native.clone());
    // Versions say nothing reliable about this, so each way is tried.
    for way in [Capturing::Recorded, Capturing::Spliced, Capturing::Impossible] {
        *native.flavor.capturing.lock().unwrap() = way;
        if way != Capturing::Impossible && replays_handshake(&card).unwrap_or(false) {
            break;
        }
    }
    tracing::debug!("HIP stream memory operations under capture: {:?}", native.flavor.capturing.lock().unwrap());
    Ok(card)
}

/// Whether a captured wait and write do nothing until they are replayed, and then run in order.
fn replays_handshake(device: &Device) -> DriverResult<bool> {
    let (gate, answer, stream) = (device.signal()?, device.signal()?, device.stream()?);
    let answers_within = |limit: Duration| {
        let start = Instant::now();
        while answer.word(0).load(SeqCst) == 0 && start.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(100));
        }
        answer.word(0).swap(0, SeqCst) == 1
    };
    // The gate is open, in case the driver waits at once.
    gate.word(0).store(1, SeqCst);
    // SAFETY: the words outlive the stream's work, or are leaked below.
    let graph = stream.capture(|| unsafe {
        stream.wait_value(gate.ptr(), Until::Equal(1))?;
        stream.write_value(answer.ptr(), 1)
    })?;
    stream.synchronize()?;
    let mut right = !answers_within(Duration::ZERO);
    for _ in 0..2 {
        gate.word(0).store(0, SeqCst);
        // SAFETY: as above.
        unsafe { stream.replay(&graph) }?;
        right = right && !answers_within(Duration::from_millis(5));
        gate.word(0).store(1, SeqCst);
        let start = Instant::now();
        while !stream.is_idle()? {
            if start.elapsed() > Duration::from_secs(5) {
                // Freeing would wait for the stream, which never saw the host's store.
                std::mem::forget((gate, answer, stream, graph));
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        right = right && answers_within(Duration::ZERO);
    }
    Ok(right)
}

/// Adds the operation to the graph being captured, after everything so far and before everything to come.
unsafe fn splice(api: &Api, stream: Raw, operation: WordOperation) -> DriverResult<()> {
    // ROCm may keep the pointer rather than the operation, in graphs that belong to the engine.
    static KEPT: LazyLock<Mutex<HashMap<WordOperation, Box<NodeOperation>>>> = LazyLock::new(Mutex::default);
    let (kind, word, value, flags) = match operation {
        WordOperation::Wait { word, value, flags } => (OPERATION_WAIT, word, value, flags),
        WordOperation::Write { word, value } => (OPERATION_WRITE, word, value, 0),
    };
    let fresh = Box::new(NodeOperation { kind, word, value: value.into(), flags, unused: [0; 2] });
    let operations = &raw const **KEPT.lock().unwrap().entry(operation).or_insert(fresh);
    let (mut graph, mut ends, mut count) = (null_mut(), null_mut(), 0);
    // SAFETY: the stream is being captured, and the other pointers are to locals or were just returned by the driver.
    unsafe {
        api.capture_info(stream, &mut 0, &mut 0, &mut graph, &mut ends, &mut count)?;
        let mut node =
            Node { context: output(|context| api.current_context(context))?, count: 1, operations, flags: 0 };
        let mut added = output(|added| api.add_memory_node(added, graph, ends, count, (&raw mut node).cast()))?;
        Ok(api.set_capture_ends(stream, &mut added, 1, REPLACE_ENDS)?)
    }
}

impl Flavor for Hip {
    const COHERENT: u32 = HOST_COHERENT;
    const ATTRIBUTES: [u32; 4] = [MULTIPROCESSORS, SHARED_PER_BLOCK, L2_BYTES, INTEGRATED];

    fn enter(&self, api: &Api) -> DriverResult<Option<i32>> {
        // SAFETY: the one pointer is to a local.
        unsafe {
            let previous = output(|device| api.current_device(device))?;
            if previous == self.device {
                return Ok(None);
            }
            api.set_device(self.device)?;
            Ok(Some(previous))
        }
    }

    fn leave(&self, api: &Api, previous: i32) {
        // SAFETY: the call takes no pointer.
        note_release(unsafe { api.set_device(previous) }.map_err(DriverError::from));
    }

    fn signal_flags(&self) -> Option<u32> {
        self.can_wait.then_some(SIGNAL_MEMORY)
    }

    unsafe fn allow_shared(&self, _: &Api, _: Raw, _: u32) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn launch(&self, api: &Api, stream: Raw, function: Raw, shape: Launch, arguments: Raw) -> DriverResult<()> {
        let Launch { grid: [x, y, z], threads, shared_bytes, .. } = shape;
        let mut parameters = [arguments];
        // SAFETY: the list of one parameter outlives the call.
        Ok(unsafe {
            api.launch(function, x, y, z, threads, 1, 1, shared_bytes, stream, parameters.as_mut_ptr(), null_mut())
        }?)
    }

    unsafe fn operate(&self, api: &Api, stream: Raw, operation: WordOperation) -> DriverResult<()> {
        let refuse = |reason| Err(DriverError::new("stream memory operations", reason));
        if !self.can_wait {
            return refuse("the card has none");
        }
        let way = *self.capturing.lock().unwrap();
        // SAFETY: the caller vouches for the stream and the word.
        unsafe {
            let captured = output(|status| api.capture_status(stream, status))? != api::NOT_CAPTURING;
            match (way, operation) {
                (Capturing::Impossible, _) if captured => refuse("this driver does not replay them in a graph"),
                (Capturing::Spliced, _) if captured => splice(api, stream, operation),
                (_, WordOperation::Wait { word, value, flags }) => Ok(api.wait_masked(stream, word, value, flags, !0)?),
                (_, WordOperation::Write { word, value }) => Ok(api.write_value(stream, word, value, 0)?),
            }
        }
    }
}
