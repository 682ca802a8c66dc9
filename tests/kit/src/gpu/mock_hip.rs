//! A stand-in for `libamdhip64`: a library whose functions all lead here, and from here to the emulator.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use ftgen_runtime::Bundle;
use ftgen_runtime::gpu::driver::{
    Allocation, Device, Driver, DriverError, DriverResult, Handle, Launch, Memory, Transfer, Until, hip,
};

use super::{Emulator, Faults, native};

/// What a stream memory operation does while its stream is captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rocm {
    /// It is recorded, as in ROCm 10.
    Records,
    /// It runs at once and is not recorded, as in ROCm 7.14. Explicit graph nodes work.
    Executes,
    /// The same, in a release without such nodes.
    ExecutesWithoutNodes,
    /// It is accepted either way, and replays skip the waits.
    ReplaysWithoutWaits,
    /// Every graph does its work in the first replay only.
    ReplaysStale,
    /// The card has no stream memory operations.
    Unsupported,
}

const INVALID_VALUE: i32 = 1;
const NOT_READY: i32 = 600;
const CAPTURE_RELAXED: u32 = 2;
const STALE_DEPENDENCIES: &str = "a node must follow the capture's current end, and then become its end";

thread_local! {
    static CURRENT: Cell<i32> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
struct State {
    last_error: i32,
    /// Counts the work in each capture; the one node that ends it is this number.
    ends: HashMap<usize, Box<usize>>,
    /// Nodes that are in a graph, but that nothing depends on yet.
    loose_nodes: Vec<(Handle, *const [u64; 6])>,
    spliced: usize,
}

pub struct MockHip {
    rocm: Rocm,
    pub emulator: Emulator,
    state: Mutex<State>,
    library: PathBuf,
}

// SAFETY: the pointers in the state are only read, under its lock.
unsafe impl Send for State {}

impl MockHip {
    /// The mock lives as long as its library: to the end of the process.
    pub fn new(architecture: &str, rocm: Rocm) -> &'static Self {
        static COPIES: AtomicUsize = AtomicUsize::new(0);
        let names = hip::SIGNATURES.iter().map(|(name, _)| *name).filter(|&name| name != "_");
        let names = names.filter(|&name| rocm != Rocm::ExecutesWithoutNodes || name != "hipGraphAddBatchMemOpNode");
        let source =
            names.fold(include_str!("shim/mock_hip.h").to_owned(), |text, name| text + &format!("MOCK({name})\n"));
        // The loader shares one path between its users, and each mock needs a copy of its own.
        let built = native::library(&source, &[]).unwrap();
        let library = built.with_extension(format!("{}.so", COPIES.fetch_add(1, Ordering::Relaxed)));
        ftgen_runtime::disk::write_atomically(&library, &std::fs::read(built).unwrap()).unwrap();
        let emulator = Emulator::new(architecture);
        emulator.inject(Faults { stale_replay: rocm == Rocm::ReplaysStale, ..Faults::default() });
        let mock = Box::leak(Box::new(Self { rocm, emulator, state: Mutex::default(), library }));
        // SAFETY: `mock_hip.h` gives the function this type.
        unsafe {
            type Attach =
                unsafe extern "C" fn(&'static MockHip, extern "C" fn(&MockHip, *const c_char, &[usize; 11]) -> i32);
            let opened = Box::leak(Box::new(libloading::Library::new(&mock.library).unwrap()));
            opened.get::<Attach>("attach").unwrap()(mock, dispatch);
        }
        mock
    }

    /// The product's HIP driver, on the second of this library's two cards.
    pub fn device(&self) -> Device {
        hip::open_library(&self.library, Some(1)).unwrap()
    }

    /// The mock's code objects are source text.
    pub fn image(source: &str) -> Vec<u8> {
        [source.as_bytes(), &[0]].concat()
    }

    pub fn with_images(mut bundle: Bundle) -> Bundle {
        for unit in bundle.units.iter_mut().filter(|unit| unit.key.is_amd()) {
            unit.binary = Some(Self::image(&unit.source));
        }
        bundle
    }

    /// How many explicit nodes were spliced into captures.
    pub fn spliced(&self) -> usize {
        self.state.lock().unwrap().spliced
    }

    /// The error that an engine's next `hipGetLastError` would find.
    pub fn last_error(&self) -> i32 {
        self.state.lock().unwrap().last_error
    }
}

extern "C" fn dispatch(mock: &MockHip, name: *const c_char, arguments: &[usize; 11]) -> i32 {
    // SAFETY: the name is a literal, and the caller follows HIP's contracts.
    let result = unsafe { mock.call(CStr::from_ptr(name).to_str().unwrap(), *arguments) };
    result.unwrap_or_else(|_| {
        mock.state.lock().unwrap().last_error = INVALID_VALUE;
        INVALID_VALUE
    })
}

unsafe fn put<T>(address: usize, value: T) {
    // SAFETY: the caller's promise.
    unsafe { (address as *mut T).write(value) }
}

unsafe fn text<'a>(address: usize) -> &'a str {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(address as *const c_char) }.to_str().unwrap()
}

fn require(holds: bool, rule: &str) -> DriverResult<()> {
    if holds { Ok(()) } else { Err(DriverError::new("the mock", rule)) }
}

// Every pointer and handle below is the caller's, under HIP's contracts. The upper half of a 32-bit argument is noise.
#[allow(unsafe_op_in_unsafe_fn)]
impl MockHip {
    unsafe fn call(&self, name: &str, arguments: [usize; 11]) -> DriverResult<i32> {
        let [a, b, c, d, e, f, ..] = arguments;
        let (card, info) = (&self.emulator, self.emulator.info());
        let allocation = Allocation { device: a as u64, host: a };
        match name {
            "hipInit" | "hipGraphDestroy" => {}
            "hipGetLastError" => return Ok(std::mem::take(&mut self.state.lock().unwrap().last_error)),
            "hipDrvGetErrorString" => put(b, c"the mock refuses".as_ptr()),
            "hipDriverGetVersion" => put(a, 70_000_000),
            "hipGetDeviceCount" => put(a, 2),
            "hipGetDevice" => put(a, CURRENT.get()),
            "hipSetDevice" => CURRENT.set(a as i32),
            "hipCtxGetCurrent" => put(a, 1usize),
            "hipDeviceGetName" => put(a, *b"mock\0"),
            "hipDeviceTotalMem" => put(a, info.memory_bytes),
            "hipMemGetInfo" => put(a, card.free_bytes()?),
            "hipGetDevicePropertiesR0600" => {
                let architecture = format!("{}:sramecc+:xnack-\0", info.target.name);
                (a as *mut u8).write_bytes(0xff, 1472);
                ((a + 1160) as *mut u8).copy_from(architecture.as_ptr(), architecture.len());
            }
            "hipDeviceGetAttribute" => put(
                a,
                match b as u32 {
                    16 => info.integrated.into(),
                    19 => info.l2_bytes as u32,
                    63 => info.multiprocessors,
                    74 => info.shared_bytes,
                    10013 => u32::from(self.rocm != Rocm::Unsupported),
                    _ => return Ok(INVALID_VALUE),
                },
            ),

            "hipMalloc" => put(a, card.allocate(Memory::Device, b)?.device),
            "hipHostMalloc" => {
                require(c & 0x4000_0000 != 0, "kernels would cache this memory")?;
                put(a, card.allocate(Memory::Pinned, b)?.host);
            }
            "hipExtMallocWithFlags" => {
                require(b == 8 && c as u32 == 2 && self.rocm != Rocm::Unsupported, "signal memory is one word")?;
                put(a, card.allocate(Memory::Signal, b)?.host);
            }
            "hipFree" | "hipHostFree" => {
                let pinned = card.memory_at(a as u64) == Some(Memory::Pinned);
                require(pinned == (name == "hipHostFree"), "the wrong way to free this")?;
                card.free(Memory::Device, allocation)?;
            }
            "hipHostRegister" => card.register(a as *const u8, b).map(drop)?,
            "hipHostUnregister" => card.unregister(a as *const u8)?,
            "hipHostGetDevicePointer" => put(a, b),
            "hipMemcpyHtoDAsync" => card.copy(self.work(d), Transfer::ToDevice { to: a as u64, from: b as _ }, c)?,
            "hipMemcpyDtoHAsync" => card.copy(self.work(d), Transfer::ToHost { to: a as _, from: b as u64 }, c)?,
            "hipMemcpyDtoDAsync" => card.copy(self.work(d), Transfer::OnDevice { to: a as u64, from: b as u64 }, c)?,
            "hipMemsetD8Async" => card.fill(self.work(d), a as u64, b as u8, c)?,

            "hipModuleLoadData" => put(a, card.load_module(text(b), None)?),
            "hipModuleUnload" => card.unload_module(Handle(a))?,
            "hipModuleGetFunction" => put(a, card.function(Handle(b), text(c))?),
            "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor" => {
                put(a, card.occupancy(Handle(b), c as u32, d as u32)?)
            }
            "hipModuleLaunchKernel" => {
                let [_, x, y, z, threads, _, _, shared, ..] = arguments.map(|argument| argument as u32);
                let parameter = *(arguments[9] as *const *const u8);
                let bytes = std::ptr::slice_from_raw_parts(parameter, card.argument_bytes(Handle(a)));
                card.launch(
                    self.work(arguments[8]),
                    Handle(a),
                    Launch::grid([x, y, z], threads).shared(shared),
                    bytes,
                )?;
            }

            "hipStreamCreateWithFlags" => put(a, card.create_stream()?),
            "hipStreamDestroy" => card.destroy_stream(Handle(a))?,
            "hipStreamSynchronize" => card.synchronize(Handle(a))?,
            "hipThreadExchangeStreamCaptureMode" => put(a, CAPTURE_MODE.replace((a as *const u32).read())),
            "hipStreamQuery" => {
                require(CAPTURE_MODE.get() == CAPTURE_RELAXED, "a query would spoil another thread's global capture")?;
                return Ok(if card.is_idle(Handle(a))? { 0 } else { NOT_READY });
            }
            "hipEventCreateWithFlags" => put(a, card.create_event(b as u32 == 0)?),
            "hipEventDestroy" => card.destroy_event(Handle(a))?,
            "hipEventRecord" => card.record(Handle(b), Handle(a))?,
            "hipStreamWaitEvent" => card.wait_event(Handle(a), Handle(b))?,
            "hipEventSynchronize" => card.synchronize_event(Handle(a))?,
            "hipEventElapsedTime" => put(a, card.elapsed_ms(Handle(b), Handle(c))?),

            "hipStreamBeginCapture" => {
                require(CAPTURE_MODE.get() == 0, "the thread's capture mode has not been put back")?;
                card.begin_capture(Handle(a))?
            }
            "hipStreamEndCapture" => put(b, card.end_capture(Handle(a))?),
            "hipStreamIsCapturing" => put(b, u32::from(card.is_capturing(Handle(a))?)),
            "hipGraphInstantiateWithFlags" => put(a, b),
            "hipGraphLaunch" => card.replay(Handle(b), Handle(a))?,
            "hipGraphExecDestroy" => card.destroy_graph(Handle(a))?,
            "hipStreamWaitValue32" | "hipStreamWriteValue32" => {
                let waits = name == "hipStreamWaitValue32";
                require(!waits || e as u32 == u32::MAX, "the mask hides bits")?;
                let executes = matches!(self.rocm, Rocm::Executes | Rocm::ExecutesWithoutNodes);
                // Any other stream will do for running it now.
                let stream = if executes && card.is_capturing(Handle(a))? { Handle(0) } else { self.work(a) };
                self.operate(stream, waits, b as u64, c as u32, d as u32)?;
                if stream.0 != a {
                    card.synchronize(stream)?;
                }
            }
            "hipStreamGetCaptureInfo_v2" => {
                require(card.is_capturing(Handle(a))?, "the stream is not being captured")?;
                put(d, a);
                put(e, &raw const **self.state.lock().unwrap().ends.entry(a).or_default());
                put(f, 1usize);
            }
            "hipGraphAddBatchMemOpNode" => {
                let mut state = self.state.lock().unwrap();
                let [context, count, operations, _] = *(e as *const [usize; 4]);
                require(d == 1 && *(c as *const usize) == *state.ends[&b], STALE_DEPENDENCIES)?;
                require(context != 0 && count as u32 == 1, "the node's parameters")?;
                state.loose_nodes.push((Handle(b), operations as *const [u64; 6]));
                put(a, state.loose_nodes.len());
            }
            "hipStreamUpdateCaptureDependencies" => {
                let (stream, operation) = self.state.lock().unwrap().loose_nodes[*(b as *const usize) - 1];
                require(stream.0 == a && c == 1 && d as u32 == 1, STALE_DEPENDENCIES)?;
                let [kind, word, value, flags, ..] = *operation;
                self.operate(self.work(a), kind as u32 == 1, word, value as u32, flags as u32)?;
                self.state.lock().unwrap().spliced += 1;
            }
            _ => panic!("the mock lacks {name}"),
        }
        let names_its_card =
            name.starts_with("hipGet") || name.starts_with("hipD") || matches!(name, "hipInit" | "hipSetDevice");
        assert!(names_its_card || CURRENT.get() == 1, "{name} went to the wrong card");
        Ok(0)
    }

    /// Notes that the stream gets more work.
    fn work(&self, stream: usize) -> Handle {
        **self.state.lock().unwrap().ends.entry(stream).or_default() += 1;
        Handle(stream)
    }

    unsafe fn operate(&self, stream: Handle, waits: bool, word: u64, value: u32, flags: u32) -> DriverResult<()> {
        let card = &self.emulator;
        require(card.memory_at(word) == Some(Memory::Signal), "the word is not signal memory")?;
        match (waits, flags) {
            (false, _) => card.write_value(stream, word, value),
            _ if self.rocm == Rocm::ReplaysWithoutWaits && card.is_capturing(stream)? => Ok(()),
            (_, 0) => card.wait_value(stream, word, Until::AtLeast(value)),
            _ => card.wait_value(stream, word, Until::Equal(value)),
        }
    }
}
