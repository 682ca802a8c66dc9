//! NVIDIA's driver.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};

use super::api::{Api, Raw, output};
use super::{Flavor, Native, WordOperation, attribute, start};
use crate::gpu::driver::{Device, DriverError, DriverResult, Launch, Target, Vendor, note_release};

struct Cuda {
    context: usize,
    dependent_launch: bool,
}

/// Card `index` in its primary context, which is the one PyTorch uses; or the calling thread's context.
pub fn open(index: Option<usize>) -> DriverResult<Device> {
    // By name rather than through cudarc, which has no loader if the application links the driver.
    let library = ftgen_core::libraries::open("libcuda.so.1".as_ref())
        .map_err(|_| DriverError::new("libcuda.so.1 was not found", "install NVIDIA's driver"))?;
    let api = Api::new(library, Vendor::Cuda);
    start(&api, index)?;
    // SAFETY: the pointers are to locals. The primary context is never released: starting it again takes long.
    let (context, device) = unsafe {
        let current = output(|context| api.current_context(context))?;
        if index.is_none() && !current.is_null() {
            (current, output(|device| api.current_device(device))?)
        } else {
            let device = index.unwrap_or(0) as i32;
            (output(|context| api.retain_primary(context, device))?, device)
        }
    };
    let major = attribute(&api, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as u32, device)?;
    let minor = attribute(&api, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as u32, device)?;
    let architecture = format!("sm_{major}{minor}");
    let dependent_launch = Target::parse(&architecture).is_ok_and(|target| target.row().overlaps_launches);
    let flavor = Cuda { context: context as usize, dependent_launch };
    Ok(Device::new(Arc::new(Native::new(api, flavor, device, &architecture)?)))
}

impl Flavor for Cuda {
    const COHERENT: u32 = 0;
    const ATTRIBUTES: [u32; 4] = [
        Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as u32,
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as u32,
        Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE as u32,
        Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED as u32,
    ];

    fn enter(&self, api: &Api) -> DriverResult<Option<i32>> {
        // SAFETY: the context is alive.
        unsafe {
            if output(|context| api.current_context(context))? as usize == self.context {
                return Ok(None);
            }
            api.push_context(self.context as Raw)?;
        }
        Ok(Some(0))
    }

    fn leave(&self, api: &Api, _: i32) {
        // SAFETY: `enter` pushed the context.
        note_release(output(|context| unsafe { api.pop_context(context) }).map(drop));
    }

    fn signal_flags(&self) -> Option<u32> {
        None
    }

    unsafe fn allow_shared(&self, api: &Api, function: Raw, bytes: u32) -> DriverResult<()> {
        let fixed = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES as u32;
        let dynamic = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as u32;
        // SAFETY: the function is live.
        unsafe {
            let taken = output(|value| api.function_attribute(value, fixed, function))?;
            Ok(api.set_function_attribute(function, dynamic, bytes as i32 - taken)?)
        }
    }

    unsafe fn launch(&self, api: &Api, stream: Raw, function: Raw, shape: Launch, arguments: Raw) -> DriverResult<()> {
        let mut dependent = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let mut config = sys::CUlaunchConfig {
            gridDimX: shape.grid[0],
            gridDimY: shape.grid[1],
            gridDimZ: shape.grid[2],
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes,
            hStream: stream.cast(),
            attrs: &mut dependent,
            numAttrs: u32::from(shape.dependent && self.dependent_launch),
        };
        // SAFETY: the configuration and the list of one parameter outlive the call.
        Ok(unsafe { api.launch_configured((&raw mut config).cast(), function, [arguments].as_mut_ptr(), null_mut()) }?)
    }

    unsafe fn operate(&self, api: &Api, stream: Raw, operation: WordOperation) -> DriverResult<()> {
        // SAFETY: the caller vouches for the stream and the word.
        Ok(unsafe {
            match operation {
                WordOperation::Wait { word, value, flags } => api.wait_value(stream, word, value, flags),
                WordOperation::Write { word, value } => api.write_value(stream, word, value, 0),
            }
        }?)
    }
}
