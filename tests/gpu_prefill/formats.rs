//! Every format and feature against the f64 reference.

use ftgen_formats::Role::{Min, Scale, Zero};
use ftgen_formats::{Codes, Field, Float, Integer, LayerSpec};
use ftgen_runtime::Precision;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::{assert_same_bits, every_feature, every_format_mixed, mixed, uniform};
use rayon::prelude::*;

use crate::rig::{Rig, with_counts};

/// Each height is a copy of the main loop, and compiling takes most of these tests' time.
const ONE_HEIGHT: &str = "height=16";
const FEW_ROWS: &[usize] = &[3, 0, 18, 1];

fn check(card: &Card, layers: &[LayerSpec], precision: Precision, schedule: &str, counts: &[usize]) {
    layers.par_iter().for_each(|layer| {
        let (rig, sample) = (Rig::new(card, layer, precision, schedule), with_counts(layer, counts));
        rig.check(&rig.run(&sample), &sample, schedule);
        let sample = sample.with_outliers(layer);
        rig.check(&rig.run(&sample), &sample, "outliers");
    });
}

/// Descriptors that checkpoints make and the catalog lacks.
fn varied() -> Vec<LayerSpec> {
    let integers = |bits| Codes::Integer(Integer::new(bits, 0));
    let (scale, zero) =
        (|float, period| Field::float(Scale, float, period), |bits| Field::integer(Zero, Integer::new(bits, 1), 64));
    let layer = |descriptors: [(Codes, Vec<Field>); 3]| {
        let mut layer = mixed(["f16", "bf16", "f32"]);
        for (matrix, descriptor) in layer.gate.iter_mut().chain([&mut layer.up, &mut layer.down]).zip(descriptors) {
            (matrix.format.codes, matrix.format.fields) = descriptor;
        }
        layer
    };
    vec![
        layer([
            (integers(7), vec![scale(Float::F32, 16), zero(7)]),
            (integers(8), vec![scale(Float::E8m0, 256), zero(8)]),
            (Codes::Float(Float::E4m3), vec![scale(Float::Bf16, 16)]),
        ]),
        layer([
            (Codes::Float(Float::Bf16), vec![scale(Float::F16, 16)]),
            (Codes::Float(Float::E5m2), vec![scale(Float::F32, 64)]),
            (integers(1), vec![scale(Float::F16, 32), Field::float(Min, Float::F16, 16)]),
        ]),
    ]
}

on_cards! {
    [emulated = "sm_90"]
    fn every_format_is_accurate(card: &Card) {
        check(card, &[every_format_mixed(), varied()].concat(), Precision::Fast, ONE_HEIGHT, FEW_ROWS);
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn every_feature_is_accurate(card: &Card) {
        check(card, &every_feature(), Precision::Fast, ONE_HEIGHT, FEW_ROWS);
    }
}

on_cards! {
    [emulated = "sm_86"]
    fn precise_meets_its_bound(card: &Card) {
        let layers = [uniform("q4_k"), mixed(["nvfp4", "fp8_block", "q3_k"])];
        let features = every_feature().into_iter().filter(|_| !card.is_emulated());
        check(card, &features.chain(layers).collect::<Vec<_>>(), Precision::Precise, ONE_HEIGHT, FEW_ROWS);
    }
}

#[test]
fn cards_with_little_shared_memory_are_accurate() {
    let cases = [("sm_75", ["f32", "f32", "q8_0"]), ("gfx942", ["q4_k"; 3]), ("gfx1100", ["mxfp8", "mxfp8", "f16"])];
    for (architecture, formats) in cases {
        check(&Card::emulated(architecture), &[mixed(formats)], Precision::Fast, "height=32", FEW_ROWS);
    }
}

// Hopper multiplies the lowest tiles with another instruction than the others.
on_cards! {
    [emulated = "sm_90"]
    fn a_route_has_the_same_bits_in_low_tiles_and_in_tall_ones(card: &Card) {
        let cases = [("q4_0", Precision::Fast), ("mxfp4", Precision::Fp8), ("q4_k", Precision::Fast), ("nvfp4", Precision::Precise)];
        cases[..if card.is_emulated() { 1 } else { 4 }].par_iter().for_each(|&(format, precision)| {
            let layer = LayerSpec { experts: 16, ..uniform(format) };
            let sample = with_counts(&layer, &[3, 12, 0, 20, 30, 37, 60]);
            let [low, tall] = ["height=64", "height=64,low_rows=0"].map(|schedule| Rig::new(card, &layer, precision, schedule));
            let y = low.run(&sample);
            low.check(&y, &sample, format);
            assert_same_bits(&y, &tall.run(&sample), format);
        });
    }
}

/// The emulator has none of NVIDIA's matrix instructions, so a new card also runs those of the older ones.
#[test]
#[ignore = "needs a GPU"]
fn every_height_of_every_instruction_set_is_accurate() {
    let (card, counts) = (Card::hardware(), [3, 50, 90, 120, 140, 333]);
    let schedules = ["", "generation=80,height=96", "generation=75,height=32", "generation=0,height=16"];
    schedules.par_iter().for_each(|schedule| check(&card, &[uniform("q4_k")], Precision::Fast, schedule, &counts));
    let schedules = ["", "generation=89,height=96"];
    schedules.par_iter().for_each(|schedule| check(&card, &[uniform("mxfp4")], Precision::Fp8, schedule, &counts));
}

// The sanitizers run this one, since racecheck cannot follow a stage that one lane hands back for its warp.
on_cards! {
    [emulated = "sm_90"]
    fn every_lane_can_hand_a_stage_back(card: &Card) {
        let schedule = "height=32,arrivals=32";
        check(card, &[uniform("q4_k")], Precision::Fast, schedule, &[3, 40]);
        check(card, &[uniform("mxfp4")], Precision::Fp8, schedule, &[3, 40]);
    }
}
