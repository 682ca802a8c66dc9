//! Compiles a model's kernels. llama.cpp holds the model by then, so the compilers' memory adds to the peak.

use ftgen::{Bundle, Result};
use ftgen_codegen::{Key, Schedule};

/// NVRTC needs up to 400 MiB for a unit, which is a twentieth of this.
const EXPERT_BYTES_PER_COMPILER: u64 = 8 << 30;

pub fn build(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync, expert_bytes: u64) -> Result<Bundle> {
    let mut bundle = Bundle::default();
    for at_once in keys.chunks((expert_bytes / EXPERT_BYTES_PER_COMPILER).max(1) as usize) {
        bundle.units.extend(ftgen_codegen::build_bundle(at_once, &schedule)?.units);
    }
    Ok(bundle)
}
