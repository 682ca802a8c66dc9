//! GPU source to machine code, with a compiler that is found at run time.

#[cfg(feature = "hip")]
pub mod amd;
#[cfg(feature = "cuda-linked")]
mod nvrtc;

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::target::{Target, Vendor};
use crate::{Error, Result, disk};

/// Turns source and options into an image, or into the compiler's complaint.
type Run = Box<dyn Fn(&str, &[String]) -> Result<Vec<u8>, String> + Send + Sync>;

pub struct Compiler {
    /// Such as `NVRTC 13.0`.
    pub version: String,
    pub path: PathBuf,
    /// The newest NVIDIA architecture that it knows.
    newest: u32,
    options: fn(&Target) -> Vec<String>,
    run: Run,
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

/// A cubin or a code object for an architecture, from the kernel cache where it can.
pub fn compile(source: &str, target: &Target) -> Result<Vec<u8>> {
    find(target.vendor)?.compile(source, target)
}

/// Like [`compile`], but a card that is newer than the compiler gets PTX, which its driver finishes.
pub fn compile_for_card(source: &str, target: &Target) -> Result<Vec<u8>> {
    let compiler = find(target.vendor)?;
    if target.sm <= compiler.newest {
        return compiler.compile(source, target);
    }
    let mut options = (compiler.options)(target);
    options[0] = format!("--gpu-architecture=compute_{}", compiler.newest);
    compiler.run_cached(source, &options)
}

impl Compiler {
    pub fn compile(&self, source: &str, target: &Target) -> Result<Vec<u8>> {
        self.run_cached(source, &(self.options)(target))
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
