//! Compiles a model's kernels. llama.cpp holds the model by then, so weights make room for the compilers meanwhile.

use std::sync::Arc;

use ftgen::{Bundle, Result};
use ftgen_codegen::{Family, Key, Schedule, build_bundle, build_unit};
use ftgen_core::disk::without_compiling;
use ftgen_core::os::memory::{discard_library_pages, trim_heap};
use ftgen_core::os::topology::System;
use ftgen_core::{compiler, workers};

use crate::layer::{Layer, record_bytes};
use crate::vacancy::vacate;

/// NVRTC needs up to 400 MiB for a unit, and LLVM 50.
const COMPILER_BYTES: usize = 512 << 20;
/// Each compiler after the first then adds a twentieth to the peak.
const EXPERT_BYTES_PER_COMPILER: u64 = 8 << 30;
/// What NVRTC's threads leave behind is then a fiftieth.
const EXPERT_BYTES_PER_THREAD: u64 = 1 << 30;
const COMPILER_LIBRARIES: [&str; 3] = ["libLLVM", "libftgen_llvm", "libnvrtc"];

/// # Safety
///
/// Whoever else wants the layers' weights waits until this returns.
pub unsafe fn build(
    keys: Vec<Key>,
    schedule: impl Fn(&Key) -> Schedule + Sync,
    layers: &[Arc<Layer>],
) -> Result<Bundle> {
    let mut vacancies = Vec::new();
    let cached = without_compiling(|| keys.iter().map(|key| build_unit(key, &schedule(key))).collect::<Result<_>>());
    let bundle = cached.map(|units| Bundle { units }).or_else(|_| {
        // SAFETY: the caller's promise, and the vacancies end with this call.
        vacancies = unsafe { vacate(layers, COMPILER_BYTES) };
        compile(keys, &schedule, record_bytes(layers))
    });
    // Before the weights return. Even a look into the cache has loaded NVRTC, for its version.
    trim_heap();
    discard_library_pages(&COMPILER_LIBRARIES);
    drop(vacancies);
    bundle
}

fn compile(mut keys: Vec<Key>, schedule: impl Fn(&Key) -> Schedule + Sync, expert_bytes: u64) -> Result<Bundle> {
    // LLVM is then loaded after NVRTC's peak.
    keys.sort_by_key(|key| key.family == Family::Cpu);
    let cpus = System::this().allowed;
    let one_for_each = |bytes: u64| ((expert_bytes / bytes) as usize).clamp(1, cpus.len());
    compiler::set_threads(one_for_each(EXPERT_BYTES_PER_THREAD));
    workers::run_on(one_for_each(EXPERT_BYTES_PER_COMPILER), &cpus, || build_bundle(&keys, &schedule))
}
