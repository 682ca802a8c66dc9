//! Finds the vendors' libraries, and those that are installed with ftgen.

use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::os::process::{mapped_files, own_file};
use crate::target::Vendor;

pub struct Wanted {
    /// The environment variable that names the file and overrides the search.
    pub variable: &'static str,
    /// The file's name before `.so`.
    pub stem: &'static str,
    pub vendor: Vendor,
    pub remedy: &'static str,
}

/// A file that came with ftgen: beside this code, where cargo builds it, or in the `lib` of a wheel or an archive.
pub fn installed(name: &str) -> Option<PathBuf> {
    let own = own_file()?;
    [".", "lib", "../lib"].iter().find_map(|folder| own.with_file_name(folder).join(name).canonicalize().ok())
}

pub fn find(wanted: &Wanted) -> Result<PathBuf, String> {
    find_best(wanted, |_| true)
}

/// Looks in this process (an engine's streams belong to its own copy), on the loader's path, in the vendor's folders
/// and in pip's wheels. Takes the first that `fits`, or else the first.
pub fn find_best(wanted: &Wanted, fits: impl Fn(&Library) -> bool) -> Result<PathBuf, String> {
    let Wanted { variable, stem, remedy, .. } = wanted;
    if let Some(path) = var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from) {
        return open(&path).map(|_| path).map_err(|reason| format!("{variable}: {reason}"));
    }
    let name = format!("{stem}.so");
    let (majors, roots, installed, wheels): (&[u32], _, _, [&str; 2]) = match wanted.vendor {
        Vendor::Cuda => {
            (&[13, 12], ["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda", ["nvidia/cu13", "nvidia/cuda_nvrtc"])
        }
        Vendor::Hip => (&[7, 6], ["ROCM_PATH", "HIP_PATH"], "/opt/rocm", ["_rocm_sdk_core", "torch"]),
    };
    let loaded = mapped_files().into_iter().filter(|path| is_named(path, &name));
    let on_path = majors.iter().map(|major| format!("{name}.{major}")).chain([name.clone()]).map(PathBuf::from);
    let roots = roots.into_iter().chain(["CONDA_PREFIX"]).filter_map(var_os).map(PathBuf::from);
    let roots = roots.chain([installed.into()]).chain(site_packages().flat_map(|site| wheels.map(|at| site.join(at))));
    let in_roots = roots.flat_map(|root| ["lib64", "lib"].map(|lib| root.join(lib))).flat_map(|lib| files(&lib, &name));
    let mut first = None;
    for path in loaded.chain(on_path).chain(in_roots) {
        match open(&path) {
            Ok(library) if fits(library) => return Ok(path),
            Ok(_) => first = first.or(Some(path)),
            Err(_) => {}
        }
    }
    first.ok_or_else(|| format!("{name} was not found; {remedy}, or set {variable} to the file"))
}

/// Opens a library for the life of the process.
pub fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the vendors' libraries run only their own initializers.
    let library = unsafe { Library::new(path) }.map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| format!("{}: {error}", path.display()), ToString::to_string)
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// The folder's entries whose names begin with `start`, highest version first.
pub fn files(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = entries.filter(|path| is_named(path, start)).collect();
    found.sort_by(|left, right| right.cmp(left));
    found
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Where pip installs: for the Python that runs this code, the active environment, each prefix on PATH, and the user.
fn site_packages() -> impl Iterator<Item = PathBuf> {
    let is_site = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let own = mapped_files().iter().find_map(|file| file.ancestors().find(is_site).map(Path::to_owned));
    let on_path: Vec<_> = split_paths(&var_os("PATH").unwrap_or_default()).map(|bin| bin.join("..")).collect();
    let prefixes = var_os("VIRTUAL_ENV").map(PathBuf::from).into_iter().chain(on_path);
    let prefixes = prefixes.chain(std::env::home_dir().map(|home| home.join(".local")));
    let pythons = prefixes.flat_map(|prefix| files(&prefix.join("lib"), "python3"));
    own.into_iter().chain(pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site))))
}
