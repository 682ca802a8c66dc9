//! GPU source to machine code, with a compiler that is found at run time.

#[cfg(feature = "hip")]
pub mod amd;
#[cfg(feature = "cuda-linked")]
mod nvrtc;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::target::{Target, Vendor};
use crate::{Error, Result, disk};

/// Turns source and options into an image, or into the compiler's complaint.
type Run = Box<dyn Fn(&str, &[String]) -> Result<Vec<u8>, String> + Send + Sync>;

pub struct Compiler {
    /// Such as `NVRTC 13.0`.
    pub version: String,
    pub path: PathBuf,
    /// Why this machine's driver would refuse its code. It can still compile for other machines.
    misfit: Option<String>,
    /// The NVIDIA architectures that it knows, which have gaps.
    architectures: Vec<u32>,
    options: fn(&Target) -> Vec<String>,
    run: Run,
}

/// Zero stands for one on each core.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Sets how many threads NVRTC starts for a unit. glibc keeps about 22 MiB of each one's heap for good.
pub fn set_threads(threads: usize) {
    THREADS.store(threads, Ordering::Relaxed);
}

/// The vendor's compiler, or an [`Error::Unavailable`] that says how to get one.
pub fn find(vendor: Vendor) -> Result<&'static Compiler> {
    static FOUND: [OnceLock<Result<Compiler, String>>; 2] = [const { OnceLock::new() }; 2];
    let found = FOUND[vendor as usize].get_or_init(|| match vendor {
        #[cfg(feature = "cuda-linked")]
        Vendor::Cuda => nvrtc::open(),
        #[cfg(feature = "hip")]
        Vendor::Hip => amd::open(),
        #[allow(unreachable_patterns)]
        _ => Err(format!("the runtime was built without its `{}` feature", vendor.generic())),
    });
    found.as_ref().map_err(|reason| Error::Unavailable(reason.clone()))
}

/// [`find`], for code that is to run on this machine.
pub fn find_for_driver(vendor: Vendor) -> Result<&'static Compiler> {
    let compiler = find(vendor)?;
    compiler.misfit.clone().map_or(Ok(compiler), |reason| Err(Error::Unavailable(reason)))
}

/// A cubin or a code object for an architecture, from the kernel cache where it can.
pub fn compile(source: &str, target: &Target) -> Result<Vec<u8>> {
    find(target.vendor)?.compile(source, target)
}

/// [`compile`], for a card of this machine.
pub fn compile_for_card(source: &str, target: &Target) -> Result<Vec<u8>> {
    find_for_driver(target.vendor)?.compile(source, target)
}

impl Compiler {
    /// An architecture that it does not list gets PTX for the nearest below, which the driver finishes.
    pub fn compile(&self, source: &str, target: &Target) -> Result<Vec<u8>> {
        let mut options = (self.options)(target);
        let nearest = self.architectures.iter().filter(|&&sm| sm <= target.sm).max();
        if let Some(older) = nearest.filter(|&&sm| sm != target.sm) {
            options[0] = format!("--gpu-architecture=compute_{older}");
        }
        self.run_cached(source, &options)
    }

    fn run_cached(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        // A patch release keeps the version, but hardly the size.
        let bytes = self.path.metadata().map_or(0, |file| file.len()).to_string();
        disk::compile_cached(&[source, &options.join(" "), &self.version, &bytes], || {
            (self.run)(source, options)
                .map_err(|log| Error::Compile(format!("{} {}: {}", self.version, options[0], log.trim())))
        })
    }
}
