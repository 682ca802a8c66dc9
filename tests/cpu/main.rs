//! The CPU's kernels and their executor.

mod tiers;
mod twins;

use ftgen_codegen::{Family, Key, Problem, Schedule, build_unit};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, HostStep, Options, Precision};

fn key(layer: &LayerSpec, precision: Precision, tier: Tier) -> Key {
    Key { family: Family::Cpu, problem: Problem { layer: layer.clone(), precision }, target: tier.name().into() }
}

fn bundle(key: &Key) -> Bundle {
    Bundle { units: vec![build_unit(key, &Schedule::default()).unwrap()] }
}

/// One thread, unless `change` says otherwise.
fn executor(bundle: &Bundle, change: impl FnOnce(&mut Options)) -> CpuExecutor {
    let mut options = Options::default();
    (options.precision, options.threads) = (bundle.units[0].key.problem.precision, Some(1));
    change(&mut options);
    CpuExecutor::new(bundle, &options).unwrap()
}

fn forward(executor: &mut CpuExecutor, records: &Records, step: &HostStep) -> Vec<f32> {
    let mut y = vec![f32::NAN; step.x.len()];
    executor.run(records, step, Output::Tokens(&mut y)).unwrap();
    y
}
