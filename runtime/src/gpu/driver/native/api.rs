//! The C functions of the two drivers. HIP mirrors most of CUDA's driver API, so one table serves both.
//!
//! Symbols are looked up here rather than by cudarc, which panics when a driver lacks one.

use std::ffi::{CStr, c_char, c_void};

use libloading::Library;

use crate::gpu::driver::{DevicePtr, DriverError, DriverResult, Vendor};

/// Any handle or host address.
pub type Raw = *mut c_void;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal, $hip:literal;)*) => {
        $(pub const $name: $type = $value;)*
        /// Each constant as an expression over HIP's headers, and its value here.
        pub const CONSTANTS: &[(&str, i64)] = &[$(($hip, $value)),*];
    };
}
pub(super) use constants;

// These have the same values in CUDA.
constants! {
    NOT_READY: i32 = 600, "hipErrorNotReady";
    HOST_MAPPED: u32 = 3, "hipHostMallocPortable | hipHostMallocMapped";
    REGISTER_MAPPED: u32 = 3, "hipHostRegisterPortable | hipHostRegisterMapped";
    REGISTER_READ_ONLY: u32 = 8, "hipHostRegisterReadOnly";
    STREAM_NON_BLOCKING: u32 = 1, "hipStreamNonBlocking";
    EVENT_UNTIMED: u32 = 2, "hipEventDisableTiming";
    CAPTURE_THREAD_LOCAL: u32 = 1, "hipStreamCaptureModeThreadLocal";
    CAPTURE_RELAXED: u32 = 2, "hipStreamCaptureModeRelaxed";
    NOT_CAPTURING: u32 = 0, "hipStreamCaptureStatusNone";
    WAIT_AT_LEAST: u32 = 0, "hipStreamWaitValueGte";
    WAIT_EQUAL: u32 = 1, "hipStreamWaitValueEq";
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*) = $cuda:tt | $hip:tt;)*) => {
        pub struct Api {
            vendor: Vendor,
            $($name: Option<unsafe extern "C" fn($($type),*) -> i32>,)*
        }

        /// The HIP name, or `_`, and the parameter types of each function.
        pub const SIGNATURES: &[(&str, &[&str])] = &[$((stringify!($hip), &[$(stringify!($type)),*])),*];

        // A build with one vendor leaves the other's functions unused.
        #[allow(dead_code, clippy::too_many_arguments)]
        impl Api {
            pub fn new(library: &'static Library, vendor: Vendor) -> Self {
                // SAFETY: the table gives each symbol's type.
                unsafe { Self { vendor, $($name: library.get(pick(vendor, stringify!($cuda), stringify!($hip))).ok().map(|f| *f),)* } }
            }

            $(pub unsafe fn $name(&self, $($parameter: $type),*) -> Result<(), Failure> {
                // SAFETY: the caller meets the C function's contract.
                let code = self.$name.map(|function| unsafe { function($($parameter),*) });
                self.check(pick(self.vendor, stringify!($cuda), stringify!($hip)), code)
            })*
        }
    };
}

functions! {
    init(flags: u32) = cuInit | hipInit;
    version(version: *mut i32) = cuDriverGetVersion | hipDriverGetVersion;
    describe(code: i32, text: *mut *const c_char) = cuGetErrorString | hipDrvGetErrorString;
    device_count(count: *mut i32) = cuDeviceGetCount | hipGetDeviceCount;
    current_device(device: *mut i32) = cuCtxGetDevice | hipGetDevice;
    current_context(context: *mut Raw) = cuCtxGetCurrent | hipCtxGetCurrent;
    device_name(name: *mut c_char, bytes: i32, device: i32) = cuDeviceGetName | hipDeviceGetName;
    attribute(value: *mut i32, attribute: u32, device: i32) = cuDeviceGetAttribute | hipDeviceGetAttribute;
    total_memory(bytes: *mut usize, device: i32) = cuDeviceTotalMem_v2 | hipDeviceTotalMem;
    memory_info(free: *mut usize, total: *mut usize) = cuMemGetInfo_v2 | hipMemGetInfo;

    allocate(address: *mut DevicePtr, bytes: usize) = cuMemAlloc_v2 | hipMalloc;
    free(address: DevicePtr) = cuMemFree_v2 | hipFree;
    allocate_host(host: *mut Raw, bytes: usize, flags: u32) = cuMemHostAlloc | hipHostMalloc;
    free_host(host: Raw) = cuMemFreeHost | hipHostFree;
    register(host: Raw, bytes: usize, flags: u32) = cuMemHostRegister_v2 | hipHostRegister;
    unregister(host: Raw) = cuMemHostUnregister | hipHostUnregister;
    mapped(address: *mut DevicePtr, host: Raw, flags: u32) = cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer;
    copy_in(to: DevicePtr, from: Raw, bytes: usize, stream: Raw) = cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync;
    copy_out(to: Raw, from: DevicePtr, bytes: usize, stream: Raw) = cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync;
    copy_within(to: DevicePtr, from: DevicePtr, bytes: usize, stream: Raw) = cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync;
    fill(to: DevicePtr, byte: u8, bytes: usize, stream: Raw) = cuMemsetD8Async | hipMemsetD8Async;

    load_module(module: *mut Raw, image: Raw) = cuModuleLoadData | hipModuleLoadData;
    unload_module(module: Raw) = cuModuleUnload | hipModuleUnload;
    function(function: *mut Raw, module: Raw, name: *const c_char) = cuModuleGetFunction | hipModuleGetFunction;
    occupancy(blocks: *mut i32, function: Raw, threads: i32, shared: usize) =
        cuOccupancyMaxActiveBlocksPerMultiprocessor | hipModuleOccupancyMaxActiveBlocksPerMultiprocessor;

    create_stream(stream: *mut Raw, flags: u32) = cuStreamCreate | hipStreamCreateWithFlags;
    destroy_stream(stream: Raw) = cuStreamDestroy_v2 | hipStreamDestroy;
    synchronize(stream: Raw) = cuStreamSynchronize | hipStreamSynchronize;
    query(stream: Raw) = cuStreamQuery | hipStreamQuery;
    exchange_capture_mode(mode: *mut u32) = cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode;
    write_value(stream: Raw, word: DevicePtr, value: u32, flags: u32) = cuStreamWriteValue32_v2 | hipStreamWriteValue32;

    create_event(event: *mut Raw, flags: u32) = cuEventCreate | hipEventCreateWithFlags;
    destroy_event(event: Raw) = cuEventDestroy_v2 | hipEventDestroy;
    record(event: Raw, stream: Raw) = cuEventRecord | hipEventRecord;
    wait_event(stream: Raw, event: Raw, flags: u32) = cuStreamWaitEvent | hipStreamWaitEvent;
    synchronize_event(event: Raw) = cuEventSynchronize | hipEventSynchronize;
    elapsed(milliseconds: *mut f32, start: Raw, end: Raw) = cuEventElapsedTime | hipEventElapsedTime;

    begin_capture(stream: Raw, mode: u32) = cuStreamBeginCapture_v2 | hipStreamBeginCapture;
    end_capture(stream: Raw, graph: *mut Raw) = cuStreamEndCapture | hipStreamEndCapture;
    capture_status(stream: Raw, status: *mut u32) = cuStreamIsCapturing | hipStreamIsCapturing;
    instantiate(ready: *mut Raw, graph: Raw, flags: u64) = cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags;
    destroy_graph(graph: Raw) = cuGraphDestroy | hipGraphDestroy;
    replay(ready: Raw, stream: Raw) = cuGraphLaunch | hipGraphLaunch;
    destroy_ready(ready: Raw) = cuGraphExecDestroy | hipGraphExecDestroy;

    retain_primary(context: *mut Raw, device: i32) = cuDevicePrimaryCtxRetain | _;
    push_context(context: Raw) = cuCtxPushCurrent_v2 | _;
    pop_context(context: *mut Raw) = cuCtxPopCurrent_v2 | _;
    function_attribute(value: *mut i32, attribute: u32, function: Raw) = cuFuncGetAttribute | _;
    set_function_attribute(function: Raw, attribute: u32, value: i32) = cuFuncSetAttribute | _;
    launch_configured(config: Raw, function: Raw, parameters: *mut Raw, extra: *mut Raw) = cuLaunchKernelEx | _;
    wait_value(stream: Raw, word: DevicePtr, value: u32, flags: u32) = cuStreamWaitValue32_v2 | _;

    set_device(device: i32) = _ | hipSetDevice;
    take_error() = _ | hipGetLastError;
    properties(properties: Raw, device: i32) = _ | hipGetDevicePropertiesR0600;
    allocate_special(address: *mut DevicePtr, bytes: usize, flags: u32) = _ | hipExtMallocWithFlags;
    launch(function: Raw, x: u32, y: u32, z: u32, threads_x: u32, threads_y: u32, threads_z: u32, shared: u32,
        stream: Raw, parameters: *mut Raw, extra: *mut Raw) = _ | hipModuleLaunchKernel;
    wait_masked(stream: Raw, word: DevicePtr, value: u32, flags: u32, mask: u32) = _ | hipStreamWaitValue32;
    capture_info(stream: Raw, status: *mut u32, id: *mut u64, graph: *mut Raw, ends: *mut Raw, count: *mut usize) =
        _ | hipStreamGetCaptureInfo_v2;
    add_memory_node(node: *mut Raw, graph: Raw, after: Raw, count: usize, parameters: Raw) =
        _ | hipGraphAddBatchMemOpNode;
    set_capture_ends(stream: Raw, nodes: *mut Raw, count: usize, flags: u32) = _ | hipStreamUpdateCaptureDependencies;
}

fn pick(vendor: Vendor, cuda: &'static str, hip: &'static str) -> &'static str {
    if vendor == Vendor::Cuda { cuda } else { hip }
}

/// A call's result other than success.
pub struct Failure {
    function: &'static str,
    /// None where the driver lacks the function.
    pub code: Option<i32>,
    text: &'static CStr,
}

impl From<Failure> for DriverError {
    fn from(Failure { function, code, text }: Failure) -> Self {
        match code {
            Some(code) => Self::new(function, format!("{} (error {code})", text.to_string_lossy())),
            None => Self::new(function, "the driver lacks this function; install a newer one"),
        }
    }
}

impl Api {
    fn check(&self, function: &'static str, code: Option<i32>) -> Result<(), Failure> {
        if code == Some(0) {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: both take no pointer but `text`, which receives a static string or nothing.
        let text = unsafe {
            // HIP keeps the error for the engine's next check, unless it is taken.
            self.take_error.map(|take| take());
            self.describe.zip(code).map(|(describe, code)| describe(code, &mut text));
            if text.is_null() { c"failed" } else { CStr::from_ptr(text) }
        };
        Err(Failure { function, code, text })
    }
}

/// Calls a function that returns its result through a pointer. `T` is a number or a pointer.
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<(), Failure>) -> DriverResult<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}
