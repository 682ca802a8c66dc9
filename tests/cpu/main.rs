//! The CPU's kernels and their executor.

mod arm;
mod executor;
mod machine_code;
mod numbers;
mod tiers;
mod twins;

use ftgen_codegen::{Family, Key, Problem, Schedule, build_unit};
use ftgen_formats::{Format, LayerSpec};
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, HostStep, Options, Precision};
use ftgen_testkit::layers::{assert_accurate, assert_same_bits, every_feature, mixed, records, uniform};
use rayon::prelude::*;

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

/// The best tier's kernels at the default precision.
fn best(layer: &LayerSpec) -> Bundle {
    bundle(&key(layer, Precision::Fast, Tier::best()))
}

/// Every format, three to a layer. Integers keep apart from floats, so that their layers' bits are promised.
fn format_layers() -> Vec<LayerSpec> {
    let (floats, integers): (Vec<_>, _) = Format::names().partition(|name| Format::named(name).unwrap().is_float());
    let layers = |names: Vec<&'static str>| {
        let layer = move |first: usize| mixed([0, 1, 2].map(|part| names[(first + part) % names.len()]));
        move |first| LayerSpec { hidden: 320, intermediate: 288, ..layer(first) }
    };
    [floats, integers].into_iter().flat_map(|names| (0..names.len()).step_by(3).map(layers(names))).collect()
}

/// Every format, and every feature on one tier for each set of paths: features are spelt alike on all tiers.
fn usual_layers(tier: Tier) -> Vec<LayerSpec> {
    let features = [Tier::Avx2, Tier::Amx].contains(&tier).then(every_feature);
    [format_layers(), features.unwrap_or_default()].concat()
}

/// Small, and fit for AMX's int8 tiles.
fn precise_layer() -> LayerSpec {
    uniform("q4_k")
}

fn has_floats(layer: &LayerSpec) -> bool {
    layer.matrices().any(|(_, matrix)| matrix.format.is_float())
}
