//! Machine code as text, for people and for the tests that read it.

use std::process::Command;

use ftgen_core::compiler;
use ftgen_core::target::{Target, Vendor};

use crate::{Error, Family, Key, Result};

/// LLVM prints the CPU's. A GPU's comes from the vendor's disassembler, which must be on the `PATH`.
pub fn assembly(key: &Key, source: &str) -> Result<String> {
    if key.family == Family::Cpu {
        return crate::llvm::assembly(source, key.target.parse()?);
    }
    let target = Target::parse(&key.target)?;
    if target.is_generic() {
        return Err(Error::Input(format!(
            "{} is source alone; name an architecture such as sm_86 or gfx1100",
            key.target
        )));
    }
    let image = tempfile::NamedTempFile::new().map_err(Error::io(&std::env::temp_dir()))?;
    std::fs::write(&image, compiler::compile(source, &target)?).map_err(Error::io(image.path()))?;
    let (programs, flag, remedy): (&[&str], _, _) = match target.vendor {
        Vendor::Cuda => (&["nvdisasm"], "--print-code", "the CUDA toolkit, or pip's nvidia-cuda-nvdisasm"),
        Vendor::Hip => (&["llvm-objdump-22", "/opt/rocm/llvm/bin/llvm-objdump", "llvm-objdump"], "-d", "LLVM or ROCm"),
    };
    let output = programs.iter().find_map(|program| Command::new(program).arg(flag).arg(image.path()).output().ok());
    let missing =
        || Error::Unavailable(format!("{} is not on the PATH; it comes with {remedy}", programs[programs.len() - 1]));
    let output = output.ok_or_else(missing)?;
    if !output.status.success() {
        return Err(Error::Compile(format!("disassembling: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
