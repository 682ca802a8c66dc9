//! From keys to compiled units.

use std::collections::BTreeSet;
use std::sync::Mutex;

use ftgen_core::target::Target;
use ftgen_core::{Bundle, compiler, workers};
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
    build_each(keys, |key| build_unit(key, &schedule(key)))
}

fn build_each(keys: &[Key], build: impl Fn(&Key) -> Result<Unit> + Sync) -> Result<Bundle> {
    Ok(Bundle { units: workers::run(|| keys.par_iter().with_max_len(1).map(&build).collect::<Result<_>>())? })
}

/// Like [`build_unit`], but a GPU unit whose compiler is missing keeps its source alone, to be compiled at load.
pub fn build_unit_or_source(key: &Key, schedule: &Schedule) -> Result<Unit> {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let Generated { source, plan } = generate(key, schedule)?;
    let binary = match compile(key, &source) {
        Err(Error::Unavailable(reason)) if key.family != Family::Cpu => {
            if WARNED.lock().expect("no panic while it is held").insert(key.target.clone()) {
                tracing::warn!("{} is written as source alone: {reason}", key.target);
            }
            None
        }
        compiled => compiled?,
    };
    Ok(Unit { key: key.clone(), plan, source, binary })
}

/// [`build_bundle`] with [`build_unit_or_source`].
pub fn build_or_keep_source(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync) -> Result<Bundle> {
    build_each(keys, |key| build_unit_or_source(key, &schedule(key)))
}
