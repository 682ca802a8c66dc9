//! NVIDIA's run-time compiler.

use std::ffi::{CString, c_void};
use std::path::Path;

use cudarc::nvrtc::{result, sys};
use libloading::Library;

use super::Compiler;
use crate::libraries::{self, Wanted};
use crate::target::{Target, Vendor};

const LIBRARY: Wanted = Wanted {
    variable: "FTGEN_NVRTC",
    stem: "libnvrtc",
    vendor: Vendor::Cuda,
    remedy: "run `pip install nvidia-cuda-nvrtc` or install the CUDA toolkit",
};

/// cudarc panics on a missing symbol, so each one that is called below is checked first.
const SYMBOLS: &str = "Version GetNumSupportedArchs GetSupportedArchs CreateProgram CompileProgram DestroyProgram \
                       GetProgramLogSize GetProgramLog GetCUBINSize GetCUBIN GetPTXSize GetPTX";

pub fn open() -> Result<Compiler, String> {
    let found = libraries::find(&LIBRARY)?;
    // NVRTC opens its built-ins by bare name, and so does cudarc NVRTC: both must be loaded already.
    for builtins in found.parent().map(|folder| libraries::files(folder, "libnvrtc-builtins.so")).unwrap_or_default() {
        let _ = libraries::open(&builtins);
    }
    // SAFETY: the library is loaded, its symbols are checked before use, and the pointers are to locals that fit.
    let (major, minor, newest, address) = unsafe {
        let library = library_in_use(&found);
        let has = |name| library.is_some_and(|library| library.get::<*const u8>(format!("nvrtc{name}")).is_ok());
        let Some(library) = library.filter(|_| SYMBOLS.split(' ').all(has)) else {
            return Err(format!("{} is not NVRTC 12 or 13; {}", found.display(), LIBRARY.remedy));
        };
        let (mut major, mut minor, mut count) = (0, 0, 0);
        sys::nvrtcVersion(&mut major, &mut minor);
        sys::nvrtcGetNumSupportedArchs(&mut count);
        let mut architectures = vec![0; count as usize];
        sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr());
        let address = *library.get::<*const c_void>("nvrtcVersion").map_err(|error| error.to_string())?;
        (major, minor, architectures.into_iter().max().unwrap_or(0) as u32, address)
    };
    // The file in use may differ from the one found: cudarc prefers a `libnvrtc.so` on the loader's path.
    let path = crate::os::process::file_of(address.addr()).unwrap_or(found);
    let options = if major >= 13 { threaded_options } else { options };
    Ok(Compiler { version: format!("NVRTC {major}.{minor}"), path, newest, options, run: Box::new(run) })
}

/// The library that cudarc calls.
#[cfg(feature = "cuda")]
fn library_in_use(_found: &Path) -> Option<&'static Library> {
    // SAFETY: loading NVRTC runs only its own initializers.
    unsafe { sys::is_culib_present().then(|| sys::culib()) }
}

/// The application decides how cudarc reaches NVRTC. If it is linked, it is the one in this process, which was found.
#[cfg(not(feature = "cuda"))]
fn library_in_use(found: &Path) -> Option<&'static Library> {
    libraries::open(found).ok()
}

fn options(target: &Target) -> Vec<String> {
    let architecture = format!("--gpu-architecture={}{}", target.name, target.row().variant);
    // 177 and 550 warn of the prelude's unused primitives.
    [&architecture, "--std=c++17", "--fmad=false", "--diag-suppress=177,550"].map(String::from).into()
}

/// NVRTC assembles one unit at a time in a process, but can spread that one's kernels over the cores.
fn threaded_options(target: &Target) -> Vec<String> {
    [options(target), vec!["-Xptxas=--split-compile=0".into()]].concat()
}

fn run(source: &str, options: &[String]) -> Result<Vec<u8>, String> {
    let source = CString::new(source).map_err(|error| error.to_string())?;
    let program = result::create_program(&source, Some(c"unit.cu")).map_err(|error| error.to_string())?;
    let bytes = |text: Vec<std::ffi::c_char>| text.into_iter().map(|character| character.to_ne_bytes()[0]).collect();
    // SAFETY: the program lives until the last line, and the image has the size that NVRTC gave.
    unsafe {
        let mut size = 0;
        let image = result::compile_program(program, options).and_then(|()| {
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            if size == 0 {
                return result::get_ptx(program).map(bytes);
            }
            let mut image = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result().map(|()| image)
        });
        let log: Vec<u8> = result::get_program_log(program).map(bytes).unwrap_or_default();
        let log = String::from_utf8_lossy(&log).replace('\0', "");
        let _ = result::destroy_program(program);
        if image.is_ok() && !log.is_empty() {
            tracing::debug!("NVRTC: {log}");
        }
        image.map_err(|error| format!("{:?}\n{log}", error.0))
    }
}
