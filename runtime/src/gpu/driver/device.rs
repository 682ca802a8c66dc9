//! A card, and the code loaded on it.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::{DeviceInfo, Driver, DriverError, DriverResult, Handle, note_release};
use crate::bundle::{Family, Problem};
use crate::{Bundle, Error, Result};

/// A shared reference to one card.
#[derive(Clone)]
pub struct Device {
    pub(super) driver: Arc<dyn Driver>,
}

impl std::fmt::Debug for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.info().fmt(formatter)
    }
}

impl Device {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver }
    }

    /// Card `index` of NVIDIA's driver, in its primary context, or else of AMD's.
    pub fn open(index: usize) -> Result<Self> {
        Self::find(Some(index))
    }

    /// The calling thread's current context or device, or else card 0.
    pub fn current() -> Result<Self> {
        Self::find(None)
    }

    fn find(index: Option<usize>) -> Result<Self> {
        type Open = fn(Option<usize>) -> DriverResult<Device>;
        let vendors: &[(&str, Open)] = &[
            #[cfg(feature = "cuda-linked")]
            ("CUDA", super::native::cuda::open),
            #[cfg(feature = "hip")]
            ("HIP", super::native::hip::open),
        ];
        let mut reasons = Vec::new();
        for (vendor, open) in vendors {
            match open(index) {
                Ok(device) => return Ok(device),
                Err(error) => reasons.push(format!("{vendor}: {error}")),
            }
        }
        if vendors.is_empty() {
            reasons.push("the runtime was built without its `cuda` and `hip` features".into());
        }
        Err(Error::Unavailable(format!("no usable GPU. {}", reasons.join(". "))))
    }

    /// Loads a family's unit for this card: the one built for its architecture, or else the generic one.
    pub fn load<Plan: DeserializeOwned>(
        &self,
        bundle: &Bundle,
        family: Family,
        problem: &Problem,
    ) -> Result<(Module, Plan)> {
        let target = &self.info().target;
        let unit = bundle.require(family, problem, &[&target.name, target.vendor.generic()])?;
        let plan = unit.plan()?;
        let module = self.module(&unit.source, unit.binary.as_deref());
        Ok((module.map_err(|error| DriverError::new(format!("loading {}", unit.key.name()), error))?, plan))
    }

    pub fn info(&self) -> &DeviceInfo {
        self.driver.info()
    }

    pub fn free_bytes(&self) -> DriverResult<usize> {
        self.driver.free_bytes()
    }

    /// Loads `image`, or else what `source` compiles to for this card.
    pub fn module(&self, source: &str, image: Option<&[u8]>) -> DriverResult<Module> {
        let handle = self.driver.load_module(source, image)?;
        Ok(Module(Arc::new(Loaded { device: self.clone(), handle })))
    }
}

struct Loaded {
    device: Device,
    handle: Handle,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: every function of the module has been dropped.
        note_release(unsafe { self.device.driver.unload_module(self.handle) });
    }
}

#[derive(Clone)]
pub struct Module(Arc<Loaded>);

impl Module {
    pub fn function(&self, name: &str) -> DriverResult<Function> {
        // SAFETY: the module is loaded.
        let handle = unsafe { self.0.device.driver.function(self.0.handle, name) }
            .map_err(|error| DriverError::new(format!("finding the kernel {name}"), error))?;
        Ok(Function { module: self.clone(), handle, name: name.into() })
    }
}

/// A kernel, which keeps its module loaded.
#[derive(Clone)]
pub struct Function {
    module: Module,
    pub(super) handle: Handle,
    pub(super) name: Arc<str>,
}

impl Function {
    /// How many blocks of this shape a multiprocessor holds at once.
    pub fn occupancy(&self, threads: u32, shared_bytes: u32) -> DriverResult<u32> {
        // SAFETY: the function's module is loaded.
        unsafe { self.module.0.device.driver.occupancy(self.handle, threads, shared_bytes) }
    }
}
