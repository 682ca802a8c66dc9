//! Every format and feature against the f64 reference.

use ftgen_formats::LayerSpec;
use ftgen_runtime::Precision;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::{every_feature, every_format, every_format_mixed, mixed, uniform};
use rayon::prelude::*;

use crate::rig::{Rig, with_counts};

fn check(card: &Card, layers: &[LayerSpec], precision: Precision, schedule: &str) {
    // One height keeps the emulator's compiler quick; a real card gets rows for several.
    let (counts, height) = if card.is_emulated() { ([3, 0, 18, 1], "height=16") } else { ([3, 70, 333, 140], "") };
    layers.par_iter().for_each(|layer| {
        let rig = Rig::new(card, layer, precision, &format!("{height},{schedule}"));
        let sample = with_counts(layer, &counts);
        rig.check(&rig.run(&sample), &sample, schedule);
        let sample = sample.with_outliers(layer);
        rig.check(&rig.run(&sample), &sample, "outliers");
    });
}

on_cards! {
    [emulated = "sm_90"]
    fn every_format_is_accurate(card: &Card) {
        check(card, &if card.is_emulated() { every_format_mixed() } else { every_format() }, Precision::Fast, "");
    }
}

on_cards! {
    [hip_wave64 = "gfx942"]
    fn every_feature_is_accurate(card: &Card) {
        check(card, &every_feature(), Precision::Fast, "");
    }
}

on_cards! {
    [emulated = "sm_86"]
    fn precise_meets_its_bound(card: &Card) {
        let mut layers = vec![uniform("q4_k"), mixed(["nvfp4", "fp8_block", "q3_k"])];
        if !card.is_emulated() {
            layers.extend(every_feature().into_iter().chain(every_format_mixed()));
        }
        check(card, &layers, Precision::Precise, "");
    }
}

#[test]
fn cards_with_little_shared_memory_are_accurate() {
    for (architecture, formats) in [
        ("sm_75", ["f32", "f32", "q8_0"]),
        ("gfx942", ["q4_k"; 3]),
        ("gfx1030", ["q4_0"; 3]),
        ("gfx1100", ["mxfp8", "mxfp8", "f16"]),
        ("gfx1201", ["nvfp4"; 3]),
    ] {
        check(&Card::emulated(architecture), &[mixed(formats)], Precision::Fast, "height=32");
    }
}

/// The emulator has none of the matrix instructions, so a newer card runs the older ones.
#[test]
#[ignore = "needs a GPU"]
fn older_instruction_sets_are_accurate() {
    let (card, layers) = (Card::hardware(), [uniform("q4_k"), mixed(["bf16", "nvfp4", "fp8_block"])]);
    let schedules = ["generation=80,height=96", "generation=75,height=64", "generation=0,height=32"];
    schedules.par_iter().for_each(|schedule| check(&card, &layers, Precision::Fast, schedule));
}
