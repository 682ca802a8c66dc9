//! Finds and opens libLLVM at run time, so that building ftgen needs no LLVM and a toolchain update cannot break it.
//!
//! inkwell links against LLVM's C functions. Each is defined here as a jump through a slot that [`open`] fills.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use inkwell::targets::{InitializationConfig, Target};
use libloading::Library;

use crate::{Error, Result};

pub const MAJOR: u32 = 22;
/// The part of LLVM that `scripts/dist` ships. Under LLVM's own name it would hide the whole from other programs.
const SHIPPED_NAME: &str = "libftgen_llvm.so";
const SYSTEM_NAMES: [&str; 2] = ["libLLVM.so.22.1", "libLLVM-22.so"];

#[derive(Debug)]
pub struct Llvm {
    pub path: PathBuf,
    pub version: String,
}

/// The stubs are hidden, so that a process which embeds ftgen may hold another LLVM.
macro_rules! stubs {
    ($($name:ident)*) => {
        const NAMES: &[&str] = &[$(stringify!($name)),*];
        static SLOTS: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; _];
        #[allow(clippy::enum_variant_names)]
        enum Slot { $($name),* }
        $(std::arch::global_asm!(
            concat!(".pushsection .text.", stringify!($name), ",\"ax\"\n.p2align 2"),
            concat!(".globl ", stringify!($name), "\n.hidden ", stringify!($name), "\n", stringify!($name), ":"),
            #[cfg(target_arch = "x86_64")]
            "jmp qword ptr [rip + {slots} + {offset}]",
            #[cfg(target_arch = "aarch64")]
            "adrp x16, {slots} + {offset}\nldr x16, [x16, :lo12:{slots} + {offset}]\nbr x16",
            ".popsection",
            slots = sym SLOTS,
            offset = const Slot::$name as usize * size_of::<usize>(),
        );)*
    };
}

// One that is missing here is a link error that names it.
stubs! {
    LLVMContextCreate LLVMContextDispose LLVMCreateMemoryBufferWithMemoryRangeCopy LLVMDisposeMemoryBuffer
    LLVMGetBufferStart LLVMGetBufferSize LLVMParseIRInContext2 LLVMDisposeModule LLVMVerifyModule LLVMSetTarget
    LLVMSetDataLayout LLVMGetDataLayoutStr LLVMCreateMessage LLVMDisposeMessage LLVMGetErrorMessage
    LLVMGetTargetFromTriple LLVMCreateTargetMachine LLVMDisposeTargetMachine LLVMCreateTargetDataLayout
    LLVMCopyStringRepOfTargetData LLVMDisposeTargetData LLVMTargetMachineEmitToMemoryBuffer
    LLVMCreatePassBuilderOptions LLVMDisposePassBuilderOptions LLVMRunPasses LLVMDisposeExecutionEngine
    LLVMInitializeX86Target LLVMInitializeX86TargetInfo LLVMInitializeX86TargetMC LLVMInitializeX86AsmPrinter
    LLVMInitializeX86AsmParser LLVMInitializeX86Disassembler
    LLVMInitializeAArch64Target LLVMInitializeAArch64TargetInfo LLVMInitializeAArch64TargetMC
    LLVMInitializeAArch64AsmPrinter LLVMInitializeAArch64AsmParser LLVMInitializeAArch64Disassembler
}

/// Opens `$FTGEN_LLVM` (a library or its folder) if that is set; else the one that came with ftgen, a Rust toolchain's,
/// or the system's.
pub fn open() -> Result<&'static Llvm> {
    static LLVM: OnceLock<Result<Llvm, String>> = OnceLock::new();
    LLVM.get_or_init(search).as_ref().map_err(|place| {
        Error::Unavailable(format!(
            "LLVM {MAJOR} was not found {place}. ftgen's wheel and release archive bring their own. Or install it \
             with `rustup toolchain install 1.95.0` or `apt install libllvm{MAJOR}`, or set FTGEN_LLVM to the path of its libLLVM"
        ))
    })
}

fn search() -> Result<Llvm, String> {
    if let Some(path) = std::env::var_os("FTGEN_LLVM").filter(|path| !path.is_empty()).map(PathBuf::from) {
        let file = libraries_in(&path).next().unwrap_or(path);
        return load(&file).map_err(|cause| format!("at FTGEN_LLVM={} ({cause})", file.display()));
    }
    let toolchains = rustup_toolchains().into_iter().chain(std::iter::once_with(sysroot).flatten());
    let others = toolchains.flat_map(|root| libraries_in(&root.join("lib"))).chain(SYSTEM_NAMES.map(PathBuf::from));
    let mut candidates = ftgen_core::libraries::installed(SHIPPED_NAME).into_iter().chain(others);
    let found = candidates.find_map(|path| load(&path).inspect_err(|cause| tracing::debug!("{cause}")).ok());
    found.ok_or_else(|| "in a Rust toolchain or on the system".into())
}

/// Sorted, so that the choice is repeatable and a numbered toolchain comes before `nightly` and `stable`.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// By name, since opening another version would cost a tenth of a second.
fn libraries_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let prefix = format!("libLLVM.so.{MAJOR}.");
    let fits = move |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix));
    entries(folder).into_iter().filter(fits)
}

fn rustup_toolchains() -> Vec<PathBuf> {
    let home =
        std::env::var_os("RUSTUP_HOME").map(PathBuf::from).or(std::env::home_dir().map(|home| home.join(".rustup")));
    home.map(|home| entries(&home.join("toolchains"))).unwrap_or_default()
}

/// For a compiler that rustup does not manage.
fn sysroot() -> Option<PathBuf> {
    let output = Command::new("rustc").args(["--print", "sysroot"]).env("RUSTUP_AUTO_INSTALL", "0").output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

fn load(path: &Path) -> Result<Llvm, String> {
    let explain = |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
    // SAFETY: LLVM's initializers only register its options.
    let library = unsafe { Library::new(path) }.map_err(explain)?;
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: this is the function's signature since LLVM 16, which introduced it.
    unsafe {
        let version = library.get::<unsafe extern "C" fn(*mut u32, *mut u32, *mut u32)>("LLVMGetVersion");
        version.map_err(explain)?(&mut major, &mut minor, &mut patch);
    }
    if major != MAJOR {
        return Err(format!("it is LLVM {major}"));
    }
    for (name, slot) in NAMES.iter().zip(&SLOTS) {
        // SAFETY: only the address is taken. inkwell declares the signatures, for this version.
        slot.store(*unsafe { library.get::<usize>(*name) }.map_err(explain)?, Ordering::Relaxed);
    }
    std::mem::forget(library);
    Target::initialize_x86(&InitializationConfig::default());
    Target::initialize_aarch64(&InitializationConfig::default());
    Ok(Llvm { path: path.to_owned(), version: format!("{major}.{minor}.{patch}") })
}
