//! From keys to compiled units.

use ftgen_core::Bundle;
use ftgen_core::compiler;
use ftgen_core::target::Target;
use rayon::prelude::*;

use crate::{Error, Family, Generated, Key, Knob, Result, Schedule, Unit};

/// The choices that `ftgen tune` sweeps for this key.
pub fn knobs(key: &Key) -> Vec<Knob> {
    match key.family {
        Family::Cpu => crate::cpu::knobs(key),
        Family::GpuDecode => crate::gpu::decode::knobs(key),
        Family::GpuPrefill => crate::gpu::prefill::knobs(key),
        Family::GpuStep => crate::gpu::step::knobs(key),
    }
}

pub fn generate(key: &Key, schedule: &Schedule) -> Result<Generated> {
    key.problem.layer.validate()?;
    match key.family {
        Family::Cpu => crate::cpu::generate(key, schedule),
        Family::GpuDecode => crate::gpu::decode::generate(key, schedule),
        Family::GpuPrefill => crate::gpu::prefill::generate(key, schedule),
        Family::GpuStep => crate::gpu::step::generate(key, schedule),
    }
}

/// Machine code, from the kernel cache where it can. The generic GPU targets have none.
fn compile(key: &Key, source: &str) -> Result<Option<Vec<u8>>> {
    match key.family {
        Family::Cpu => crate::llvm::compile_cached(source, key.target.parse()?).map(Some),
        _ => match Target::parse(&key.target)? {
            target if target.is_generic() => Ok(None),
            target => compiler::compile(source, &target).map(Some),
        },
    }
}

pub fn build_unit(key: &Key, schedule: &Schedule) -> Result<Unit> {
    let Generated { source, plan } = generate(key, schedule)?;
    Ok(Unit { key: key.clone(), plan, binary: compile(key, &source)?, source })
}

/// Builds the keys in parallel, each with its schedule.
pub fn build_bundle(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync) -> Result<Bundle> {
    let units = keys.par_iter().with_max_len(1).map(|key| build_unit(key, &schedule(key))).collect::<Result<_>>()?;
    Ok(Bundle { units })
}

/// Like [`build_bundle`], but a GPU unit whose compiler is missing keeps its source alone, to be compiled at load.
pub fn build_or_keep_source(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync) -> Result<Bundle> {
    let missing = std::sync::Mutex::new(std::collections::BTreeSet::new());
    let build = |key: &Key| {
        let Generated { source, plan } = generate(key, &schedule(key))?;
        let binary = match compile(key, &source) {
            Err(Error::Unavailable(reason)) if key.family != Family::Cpu => {
                if missing.lock().expect("no panic while it is held").insert(key.target.clone()) {
                    tracing::warn!("{} is written as source alone: {reason}", key.target);
                }
                None
            }
            compiled => compiled?,
        };
        Ok(Unit { key: key.clone(), plan, source, binary })
    };
    Ok(Bundle { units: keys.par_iter().with_max_len(1).map(build).collect::<Result<_>>()? })
}
