//! Kernels run the descriptors that checkpoints make and the catalog lacks: other widths, groups, scale types, factors.

use ftgen::{Backend, Experts, Options};
use ftgen_checkpoint::Model;
use ftgen_formats::Float::{Bf16, E8m0, F16, F32};
use ftgen_formats::{BLOCK, Codes, Factor, Field, Float, Integer, LayerSpec, MatrixSpec, Role};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::setup::Setup;
use ftgen_testkit::gpu::Card;
use ftgen_testkit::layers::assert_accurate;
use rayon::prelude::*;

use crate::support::{matrices, records};

/// A batch for the vector kernels, and one that the matrix kernels take.
const BATCHES: [usize; 2] = [3, 70];

fn three_to_a_layer(matrices: &[MatrixSpec]) -> Vec<LayerSpec> {
    let layer = |three: &[MatrixSpec]| {
        let [gate, up, down] = [0, 1, 2].map(|index| three[index % three.len()].clone());
        LayerSpec { gate: Some(gate), up, down, ..LayerSpec::uniform("bf16", [384, 192, 2, 2]).unwrap() }
    };
    matrices.chunks(3).map(layer).collect()
}

/// With synthetic weights, because the fixtures' scales are far wider than a model's. Inputs have this size.
fn assert_run(layers: &[LayerSpec], card: Option<&Card>, batches: &[usize], size: f32) {
    layers.par_iter().for_each(|layer| {
        let model = ftgen::Model { checkpoint: Model::synthetic(vec![layer.clone()], 3).unwrap() };
        let mut options = Options::default();
        (options.backend, options.threads) = (card.map_or(Backend::Cpu, |_| Backend::Gpu), Some(1));
        let mut experts = match card {
            None => ftgen::load(&model, &options).unwrap(),
            Some(card) => {
                let setup = Setup::choose_on(|_| Ok(card.device().clone()), &model, &options, None).unwrap();
                let bundle = card.bundle(&setup.keys());
                Experts::load_for(setup, &model, &bundle, &|_| {}).unwrap()
            }
        };
        for &tokens in batches {
            let mut sample = Sample::new(layer, tokens, 1);
            sample.x.iter_mut().for_each(|x| *x *= size);
            let (mut y, label) = (vec![0.0; sample.x.len()], format!("{tokens} tokens of {layer:?}"));
            experts.forward(0, &sample.step(), &mut y).unwrap();
            assert_accurate(&y, &records(&model.checkpoint, 0), &sample.step(), options.precision, &label);
        }
    });
}

#[test]
fn the_cpu_runs_every_descriptor_of_the_fixtures() {
    let mut varied = Vec::new();
    for matrix in matrices("containers") {
        let is_named = MatrixSpec::named(&matrix.format.name).is_ok_and(|named| named == matrix);
        if !is_named && !varied.contains(&matrix) {
            varied.push(matrix);
        }
    }
    assert_run(&three_to_a_layer(&varied), None, &BATCHES, 1.0);
}

/// A granule of the activations sums to more than the largest f16, the type of these formats' scales and mins.
#[test]
fn activations_in_the_thousands_overflow_nothing() {
    let layers = ["q4_1", "q4_k", "f16"].map(|format| LayerSpec::uniform(format, [256, 256, 2, 2]).unwrap());
    assert_run(&layers, None, &BATCHES, 150.0);
}

/// Like the fixtures' descriptors, for hosts without their libraries.
fn varieties() -> Vec<LayerSpec> {
    let scaled = |name, scale: Option<(Float, usize)>| {
        let mut matrix = MatrixSpec::named(name).unwrap();
        matrix.format.fields = scale.iter().map(|&(float, period)| Field::float(Role::Scale, float, period)).collect();
        MatrixSpec { factor: scale.map_or(Factor::PerRow, |_| Factor::None), ..matrix }
    };
    // A zero point's field adds `zero_offset` to what it stores.
    let integers = |bits, scale: Option<(Float, usize)>, zero_offset: Option<i32>| {
        let (mut matrix, period) = (scaled("int4_sym", scale), scale.map_or(BLOCK, |(_, period)| period));
        matrix.format.codes = Codes::Integer(Integer::new(bits, zero_offset.map_or(-(1 << (bits - 1)), |_| 0)));
        matrix
            .format
            .fields
            .extend(zero_offset.map(|offset| Field::integer(Role::Zero, Integer::new(bits, offset), period)));
        matrix
    };
    let affine = |bits, float, period| {
        let mut matrix = integers(bits, Some((float, period)), Some(0));
        matrix.format.fields[1] = Field::float(Role::Min, float, period);
        matrix
    };
    let per_matrix = |matrix| MatrixSpec { factor: Factor::PerMatrix, ..matrix };
    let permuted = |matrix| MatrixSpec { permuted: true, ..matrix };
    three_to_a_layer(&[
        integers(4, Some((Bf16, 32)), None),
        integers(8, Some((F16, 128)), Some(1)),
        integers(7, None, Some(0)),
        permuted(integers(2, Some((Bf16, 16)), Some(0))),
        per_matrix(integers(8, None, Some(0))),
        permuted(integers(5, Some((F32, 16)), Some(1))),
        integers(1, Some((Bf16, 32)), None),
        integers(6, Some((F16, 64)), None),
        integers(4, None, Some(1)),
        scaled("fp8_e4m3", Some((Bf16, 64))),
        scaled("fp8_e5m2", Some((F32, 32))),
        per_matrix(scaled("fp8_e4m3", None)),
        scaled("fp8_e4m3", Some((E8m0, 128))),
        per_matrix(MatrixSpec::named("q4_k").unwrap()),
        per_matrix(MatrixSpec::named("bf16").unwrap()),
        affine(3, F16, 32),
        affine(8, Bf16, 128),
        affine(6, Bf16, 64),
    ])
}

#[test]
#[ignore = "takes minutes"]
fn an_emulated_card_runs_them() {
    assert_run(&varieties(), Some(&Card::emulated("sm_90")), &BATCHES, 1.0);
}

#[test]
#[ignore = "needs a GPU"]
fn hardware() {
    assert_run(&varieties(), Some(&Card::hardware()), &BATCHES, 1.0);
    assert_run(&varieties(), None, &BATCHES, 1.0);
}
