//! AMD's compilers: hiprtc, or else clang.

use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::{null, null_mut};

use super::Compiler;
use crate::libraries::{self, Wanted};
use crate::target::{Target, Vendor};

const LIBRARY: Wanted = Wanted {
    variable: "FTGEN_HIPRTC",
    stem: "libhiprtc",
    vendor: Vendor::Hip,
    remedy: "install ROCm 6 or later, or clang 19 or later with its lld",
};
const OLDEST_CLANG: u32 = 19;

/// `FTGEN_CLANG` and `FTGEN_HIPRTC` each insist on their compiler.
pub fn open() -> Result<Compiler, String> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    if let Some(program) = variable("FTGEN_CLANG") {
        return clang(program.as_ref()).map_err(|reason| format!("FTGEN_CLANG: {reason}"));
    }
    hiprtc().or_else(|reason| if variable(LIBRARY.variable).is_some() { None } else { any_clang() }.ok_or(reason))
}

fn options(target: &Target) -> Vec<String> {
    let architecture = format!("--offload-arch={}", target.name);
    // Without a fixed unit id, the image would depend on the name of a temporary file.
    [&architecture, "-O3", "-std=c++17", "-ffp-contract=off", "-w", "-cuid=ftgen"].map(String::from).into()
}

type Program = *mut c_void;
type Strings = *const *const c_char;
/// A size and the bytes that it counts: a program's code, or its log.
type Output = (unsafe extern "C" fn(Program, *mut usize) -> i32, unsafe extern "C" fn(Program, *mut c_char) -> i32);

struct Hiprtc {
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, i32, Strings, Strings) -> i32,
    compile: unsafe extern "C" fn(Program, i32, Strings) -> i32,
    destroy: unsafe extern "C" fn(*mut Program) -> i32,
    code: Output,
    log: Output,
}

pub fn hiprtc() -> Result<Compiler, String> {
    let path = libraries::find(&LIBRARY)?;
    let library = libraries::open(&path)?;
    macro_rules! symbol {
        ($name:literal) => {
            *library.get($name).map_err(|_| format!("{} lacks {}; {}", path.display(), $name, LIBRARY.remedy))?
        };
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the types are those of hiprtc.h, and the pointers are to locals.
    let functions = unsafe {
        let version: unsafe extern "C" fn(*mut i32, *mut i32) -> i32 = symbol!("hiprtcVersion");
        version(&mut major, &mut minor);
        Hiprtc {
            create: symbol!("hiprtcCreateProgram"),
            compile: symbol!("hiprtcCompileProgram"),
            destroy: symbol!("hiprtcDestroyProgram"),
            code: (symbol!("hiprtcGetCodeSize"), symbol!("hiprtcGetCode")),
            log: (symbol!("hiprtcGetProgramLogSize"), symbol!("hiprtcGetProgramLog")),
        }
    };
    // hiprtc's own version number does not follow ROCm's, but its file's name does.
    let path = path.canonicalize().unwrap_or_else(|_| {
        let is_hiprtc = |file: &PathBuf| file.to_string_lossy().contains("libhiprtc.so");
        crate::os::process::mapped_files().into_iter().find(is_hiprtc).unwrap_or(path)
    });
    let release = path.to_string_lossy().rsplit_once(".so.").map(|(_, release)| release.to_owned());
    let version = format!("hiprtc {}", release.unwrap_or_else(|| format!("{major}.{minor}")));
    Ok(Compiler {
        version,
        path,
        misfit: None,
        architectures: Vec::new(),
        options,
        run: Box::new(move |source, flags| functions.run(source, flags)),
    })
}

impl Hiprtc {
    fn run(&self, source: &str, options: &[String]) -> Result<Vec<u8>, String> {
        let c_string = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let (source, options) = (c_string(source)?, options.iter().map(|option| c_string(option)));
        let options = options.collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, and each output has the size that hiprtc gave.
        unsafe {
            let created = (self.create)(&mut program, source.as_ptr(), c"unit.hip".as_ptr(), 0, null(), null());
            if created != 0 {
                return Err(format!("hiprtcCreateProgram gave error {created}"));
            }
            let status = (self.compile)(program, pointers.len() as i32, pointers.as_ptr());
            let ((measure, fetch), mut size) = (if status == 0 { self.code } else { self.log }, 0);
            measure(program, &mut size);
            // The log's size may leave out its NUL.
            let mut bytes = vec![0u8; size + 1];
            let fetched = fetch(program, bytes.as_mut_ptr().cast());
            bytes.truncate(size);
            (self.destroy)(&mut program);
            match (status, fetched) {
                (0, 0) => Ok(bytes),
                _ => {
                    Err(format!("error {}\n{}", status.max(fetched), String::from_utf8_lossy(&bytes).replace('\0', "")))
                }
            }
        }
    }
}

/// ROCm's clang, or the newest on PATH.
pub fn any_clang() -> Option<Compiler> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_numbered =
        |file: &PathBuf| file.to_string_lossy().rsplit_once("clang-").is_some_and(|(_, n)| n.parse::<u32>().is_ok());
    let numbered = std::env::split_paths(&path).flat_map(|bin| libraries::files(&bin, "clang-")).filter(is_numbered);
    let mut programs = ["/opt/rocm/llvm/bin/clang".into()].into_iter().chain(numbered).chain(["clang".into()]);
    programs.find_map(|program: PathBuf| clang(&program).ok())
}

fn clang(program: &Path) -> Result<Compiler, String> {
    let version = String::from_utf8_lossy(&run(Command::new(program).arg("-dumpversion"))?).trim().to_owned();
    if version.split('.').next().and_then(|major| major.parse().ok()) < Some(OLDEST_CLANG) {
        return Err(format!("{} is not clang {OLDEST_CLANG} or later", program.display()));
    }
    let path = program.to_owned();
    let compile = move |source: &str, options: &[String]| {
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
        std::fs::write(folder.path().join("unit.hip"), source).map_err(|error| error.to_string())?;
        // Version 5 loads on ROCm 6 and later.
        let flags = "-x hip --offload-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -mcode-object-version=5";
        let [source, image] = ["unit.hip", "unit.hsaco"].map(|name| folder.path().join(name));
        run(Command::new(&path).args(flags.split(' ')).args(options).arg(source).arg("-o").arg(&image))?;
        std::fs::read(image).map_err(|error| error.to_string())
    };
    Ok(Compiler {
        version: format!("clang {version}"),
        path: program.into(),
        misfit: None,
        architectures: Vec::new(),
        options,
        run: Box::new(compile),
    })
}

fn run(command: &mut Command) -> Result<Vec<u8>, String> {
    let output = command.output().map_err(|error| format!("{}: {error}", command.get_program().display()))?;
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}
