//! Shared libraries compiled from C++, and kept beside the test binaries.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use sha2::{Digest, Sha256};

/// The path of the library that `source` compiles to, or the compiler's complaint.
pub fn library(source: &str, flags: &[String]) -> Result<PathBuf, String> {
    type Build = Arc<OnceLock<Result<PathBuf, String>>>;
    static BUILDS: LazyLock<Mutex<HashMap<String, Build>>> = LazyLock::new(Mutex::default);
    let digest = Sha256::new().chain_update(source).chain_update(flags.join(" ")).finalize();
    let name: String = digest[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    let build = BUILDS.lock().unwrap().entry(name.clone()).or_default().clone();
    build.get_or_init(|| compile(&name, source, flags)).clone()
}

fn compile(name: &str, source: &str, flags: &[String]) -> Result<PathBuf, String> {
    let folder = std::env::current_exe().unwrap().with_file_name("emulated");
    let library = folder.join(format!("{name}.so"));
    if library.exists() {
        return Ok(library);
    }
    std::fs::create_dir_all(&folder).unwrap();
    let text = library.with_extension("cpp");
    let [draft, partial] = [(); 2].map(|()| tempfile::NamedTempFile::new_in(&folder).unwrap());
    std::fs::write(&draft, source).unwrap();
    draft.persist(&text).unwrap();
    let output = Command::new("g++")
        .args(["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fmax-errors=12", "-Wl,-z,defs"])
        .args(flags)
        .arg(&text)
        .arg("-o")
        .arg(partial.path())
        .output()
        .map_err(|error| format!("the emulator needs g++: {error}"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    partial.persist(&library).unwrap();
    Ok(library)
}
