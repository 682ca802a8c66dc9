//! NVIDIA's run-time compiler.
//!
//! Its functions come from the very file that was found. cudarc's loader would take the newest on the loader's path.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::Ordering;

use cudarc::nvrtc::sys::nvrtcProgram as Program;
use libloading::Library;

use super::{Compiler, THREADS};
use crate::libraries::{self, Wanted};
use crate::os::memory::trim_heap;
use crate::os::process::file_of;
use crate::target::{Target, Vendor};

const LIBRARY: Wanted = Wanted {
    variable: "FTGEN_NVRTC",
    stem: "libnvrtc",
    vendor: Vendor::Cuda,
    remedy: "run `pip install \"ftgen[cuda13]\"` (or cuda12, for an older driver) or install the CUDA toolkit",
};

/// `nvrtcResult`. Zero is success.
type Status = c_int;
type Texts = *const *const c_char;
/// The functions that give the size of a program's result, and its bytes.
type Getter = (unsafe extern "C" fn(Program, &mut usize) -> Status, unsafe extern "C" fn(Program, *mut u8) -> Status);

struct Api {
    version: extern "C" fn(&mut c_int, &mut c_int) -> Status,
    architecture_count: extern "C" fn(&mut c_int) -> Status,
    architectures: unsafe extern "C" fn(*mut c_int) -> Status,
    create: unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> Status,
    destroy: unsafe extern "C" fn(&mut Program) -> Status,
    describe: extern "C" fn(Status) -> *const c_char,
    /// Since NVRTC 12.8.
    set_flow_callback: Option<unsafe extern "C" fn(Program, extern "C" fn(usize, usize) -> c_int, usize) -> Status>,
    cubin: Getter,
    ptx: Getter,
    log: Getter,
}

impl Api {
    fn of(library: &Library) -> Option<Self> {
        // SAFETY: these are the signatures in NVRTC 11.2 and later, and the library is never closed.
        unsafe {
            Some(Self {
                version: *library.get("nvrtcVersion").ok()?,
                architecture_count: *library.get("nvrtcGetNumSupportedArchs").ok()?,
                architectures: *library.get("nvrtcGetSupportedArchs").ok()?,
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                describe: *library.get("nvrtcGetErrorString").ok()?,
                set_flow_callback: library.get("nvrtcSetFlowCallback").ok().map(|function| *function),
                cubin: (*library.get("nvrtcGetCUBINSize").ok()?, *library.get("nvrtcGetCUBIN").ok()?),
                ptx: (*library.get("nvrtcGetPTXSize").ok()?, *library.get("nvrtcGetPTX").ok()?),
                log: (*library.get("nvrtcGetProgramLogSize").ok()?, *library.get("nvrtcGetProgramLog").ok()?),
            })
        }
    }

    fn version(&self) -> (c_int, c_int) {
        let (mut major, mut minor) = (0, 0);
        (self.version)(&mut major, &mut minor);
        (major, minor)
    }

    fn architectures(&self) -> Vec<u32> {
        let mut count = 0;
        (self.architecture_count)(&mut count);
        let mut listed = vec![0; count as usize];
        // SAFETY: the list has room for them all.
        unsafe { (self.architectures)(listed.as_mut_ptr()) };
        listed.into_iter().map(|sm| sm as u32).collect()
    }

    fn run(&self, source: &str, options: &[String]) -> Result<Vec<u8>, String> {
        let c_string = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>, _>>()?;
        let (source, options) = (c_string(source)?, Vec::from_iter(options.iter().map(|option| option.as_ptr())));
        let (mut program, no_headers) = (std::ptr::null_mut(), std::ptr::null());
        // SAFETY: the strings outlive the calls, the program lives until it is destroyed, and each result has the size
        // that NVRTC gave. Descriptions are static strings.
        unsafe {
            let describe = |status| CStr::from_ptr((self.describe)(status)).to_string_lossy();
            let status = (self.create)(&mut program, source.as_ptr(), c"unit.cu".as_ptr(), 0, no_headers, no_headers);
            if status != 0 {
                return Err(describe(status).into());
            }
            self.set_flow_callback.inspect(|set| _ = set(program, is_interrupted, 0));
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let get = |(size_of, copy): Getter| {
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0; size];
                (size > 0 && copy(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
            };
            let image = if status == 0 { get(self.cubin).or_else(|| get(self.ptx)) } else { None };
            let log = String::from_utf8_lossy(&get(self.log).unwrap_or_default()).replace('\0', "");
            (self.destroy)(&mut program);
            trim_heap();
            if image.is_some() && !log.is_empty() {
                tracing::debug!("NVRTC: {log}");
            }
            image.ok_or_else(|| format!("{}\n{log}", describe(status)))
        }
    }
}

extern "C" fn is_interrupted(_: usize, _: usize) -> c_int {
    crate::interrupt::check().is_err().into()
}

/// The major version of CUDA that the driver has. It loads no code from a later one.
fn driver_major() -> Option<c_int> {
    let driver = libraries::open("libcuda.so.1".as_ref()).ok()?;
    // SAFETY: this is the function's signature, and it works before `cuInit`.
    let query = unsafe { driver.get::<extern "C" fn(&mut c_int) -> Status>("cuDriverGetVersion") }.ok()?;
    let mut version = 0;
    (query(&mut version) == 0 && version > 0).then_some(version / 1000)
}

pub fn open() -> Result<Compiler, String> {
    let driver = driver_major();
    let fits = |api: &Api| driver.is_none_or(|driver| api.version().0 <= driver);
    let found = libraries::find_best(&LIBRARY, |library| Api::of(library).as_ref().is_some_and(fits))?;
    let foreign = || format!("{} is not NVRTC 12 or 13; {}", found.display(), LIBRARY.remedy);
    let api = Api::of(libraries::open(&found)?).ok_or_else(foreign)?;
    let path = file_of(api.version as usize).unwrap_or(found);
    // NVRTC opens its built-ins by bare name, so they must be loaded already.
    for builtins in libraries::files(crate::disk::folder_of(&path), "libnvrtc-builtins.so") {
        let _ = libraries::open(&builtins);
    }
    let (major, minor) = api.version();
    let misfit = driver.filter(|_| !fits(&api)).map(|driver| {
        format!(
            "NVRTC {major}.{minor} at {} is newer than the driver, which has CUDA {driver}; run `pip install \
             \"ftgen[cuda{driver}]\"`, point FTGEN_NVRTC to such a version, or update the driver",
            path.display()
        )
    });
    Ok(Compiler {
        version: format!("NVRTC {major}.{minor}"),
        path,
        misfit,
        architectures: api.architectures(),
        options,
        run: Box::new(move |source, options| api.run(source, &[options, thread_option(major).as_slice()].concat())),
    })
}

fn options(target: &Target) -> Vec<String> {
    let architecture = format!("--gpu-architecture={}{}", target.name, target.row().variant);
    // 177 and 550 warn of the prelude's unused primitives.
    [&architecture, "--std=c++17", "--fmad=false", "--diag-suppress=177,550"].map(String::from).into()
}

/// NVRTC assembles one unit at a time in a process, but can spread that one's kernels over the cores. The instructions
/// are the same, so the kernel cache is not told.
fn thread_option(major: c_int) -> Option<String> {
    (major >= 13).then(|| format!("-Xptxas=--split-compile={}", THREADS.load(Ordering::Relaxed)))
}
