//! Small layers that between them use everything a layer can have, and the check against the reference.

use ftgen_formats::{Activation, Factor, Field, Float, Format, Integer, LayerSpec, MatrixSpec, Role};
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::store::Records;
use ftgen_runtime::{HostStep, Precision};

/// Two blocks and a short one for gate and up; a short block alone for down.
pub const GEOMETRY: [usize; 4] = [576, 96, 6, 2];

pub fn uniform(format: &str) -> LayerSpec {
    LayerSpec::uniform(format, GEOMETRY).unwrap()
}

/// A layer with these formats for gate, up and down.
pub fn mixed(formats: [&str; 3]) -> LayerSpec {
    let [gate, up, down] = formats.map(|name| MatrixSpec::named(name).unwrap());
    LayerSpec { gate: Some(gate), up, down, ..uniform(formats[0]) }
}

/// One layer per named format.
pub fn every_format() -> Vec<LayerSpec> {
    Format::names().map(uniform).collect()
}

/// Every named format at a third of the cost: three to a layer.
pub fn every_format_mixed() -> Vec<LayerSpec> {
    let names: Vec<_> = Format::names().collect();
    let third = names.len().div_ceil(3);
    let layer = |first: usize| mixed([0, 1, 2].map(|part| names[(first + part * third) % names.len()]));
    (0..third).map(|first| LayerSpec { hidden: 320, intermediate: 288, ..layer(first) }).collect()
}

/// The layer with one change made to each of its matrices.
pub fn each_matrix(mut layer: LayerSpec, change: fn(&mut MatrixSpec)) -> LayerSpec {
    layer.gate.iter_mut().chain([&mut layer.up, &mut layer.down]).for_each(change);
    layer
}

/// Every activation, the weight on the input, biases, factors, act-order and formats that checkpoints vary.
pub fn every_feature() -> Vec<LayerSpec> {
    let with = |activation, layer| LayerSpec { activation, ..layer };
    vec![
        each_matrix(with(Activation::GptOss { alpha: 1.702, limit: 7.0 }, uniform("mxfp4")), |matrix| {
            matrix.bias = true
        }),
        each_matrix(with(Activation::SiluClamped { limit: 10.0 }, uniform("nvfp4")), |matrix| {
            matrix.factor = Factor::Divisor
        }),
        with(Activation::SiluClampedAfter { limit: 2.0 }, mixed(["bf16", "q4_k", "fp8_block"])),
        each_matrix(with(Activation::GeluTanh, uniform("int4_asym")), |matrix| matrix.permuted = true),
        each_matrix(with(Activation::Relu, uniform("int3_asym")), |matrix| {
            let zero = Field::integer(Role::Zero, Integer::new(3, 1), 16);
            matrix.format.fields = vec![Field::float(Role::Scale, Float::Bf16, 16), zero];
        }),
        each_matrix(LayerSpec { gate: None, ..with(Activation::Relu2, uniform("int8_sym")) }, |matrix| {
            (matrix.format.fields, matrix.factor) = (vec![], Factor::PerRow);
        }),
        each_matrix(with(Activation::SoftCapped { gate_cap: 4.0, up_cap: Some(25.0) }, uniform("q4_1")), |matrix| {
            matrix.format.fields = [Role::Scale, Role::Min].map(|role| Field::float(role, Float::Bf16, 64)).into();
        }),
        LayerSpec { weight_on_input: true, ..mixed(["q4_1", "f16", "q6_k"]) },
    ]
}

/// These layers, with seeded random weights.
pub fn model(layers: &[LayerSpec]) -> ftgen::Model {
    ftgen::Model { checkpoint: ftgen_checkpoint::Model::synthetic(layers.to_vec(), 1).unwrap() }
}

/// Distinct random experts.
pub fn records(layer: &LayerSpec) -> Records {
    ftgen::measure::synthetic_records(layer, 1, layer.experts).unwrap()
}

/// Gives two tokens in three a coarse granule, so that kernels meet inputs with and without a rest side by side.
pub fn with_some_rests(mut sample: Sample, hidden: usize) -> Sample {
    for (token, x) in sample.x.chunks_mut(hidden).enumerate().filter(|(token, _)| token % 3 != 1) {
        x[(token * 131 + 7) % hidden] = 30.0;
    }
    sample
}

/// Panics unless `y` is the step's output within the precision's bound.
#[track_caller]
pub fn assert_accurate(y: &[f32], records: &Records, step: &HostStep, precision: Precision, label: &str) {
    let accuracy = Accuracy::of(y, &reference::forward(records, step).unwrap(), records.spec.hidden);
    assert!(
        accuracy.meets_for_each_token(precision, &records.spec),
        "{label}, {} at {precision}: {accuracy:?}",
        records.spec.format_name()
    );
}

/// Panics unless the outputs have the same bits.
#[track_caller]
pub fn assert_same_bits(left: &[f32], right: &[f32], label: &str) {
    assert_eq!(left.len(), right.len(), "{label}");
    if let Some(index) = left.iter().zip(right).position(|(left, right)| left.to_bits() != right.to_bits()) {
        panic!("{label}: value {index} is {:e} and {:e}", left[index], right[index]);
    }
}
