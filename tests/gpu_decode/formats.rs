//! Every format and every feature of a layer, against the reference and the CPU's bits.

use ftgen_formats::{Format, LayerSpec};
use ftgen_runtime::Precision;
use ftgen_runtime::reference::Sample;
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers;
use rayon::prelude::*;

use crate::rig::{Rig, every_width};

/// Three formats to a layer. Float ones stay apart, so that all others are held to the CPU's bits.
fn three_to_a_layer() -> Vec<LayerSpec> {
    let (floats, exact): (Vec<_>, Vec<_>) = Format::names().partition(|name| Format::named(name).unwrap().is_float());
    let layer = |names: &[&str]| {
        let formats = [0, 1, 2].map(|index| names[index % names.len()]);
        LayerSpec { hidden: 288, intermediate: 288, ..layers::mixed(formats) }
    };
    floats.chunks(3).chain(exact.chunks(3)).map(layer).collect()
}

fn check_all(card: &Card, layers: &[LayerSpec], precision: impl Fn(usize) -> Precision + Sync) {
    layers.par_iter().enumerate().for_each(|(index, layer)| {
        Rig::new(card, layer, precision(index)).check_with_cpu(&every_width(layer));
    });
}

on_cards! {
    [cuda_emulated = "sm_90"]
    fn every_format(card: &Card) {
        check_all(card, &three_to_a_layer(), |_| Precision::Fast);
    }
}

on_cards! {
    [hip_wave64 = "gfx942"]
    fn every_feature(card: &Card) {
        check_all(card, &layers::every_feature(), |index| Precision::USUAL[index % 2]);
    }
}

on_cards! {
    [cuda_emulated = "sm_90", cuda_without_tensor_cores = "sm_75", hip_wave32 = "gfx1100"]
    fn outliers_stay_precise(card: &Card) {
        let layer = layers::mixed(["iq4_xs", "bf16", "fp8_block"]);
        Rig::new(card, &layer, Precision::Precise).check(&every_width(&layer).with_outliers(&layer));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_alone_at_both_precisions() {
    let (card, layers) = (Card::hardware(), [layers::every_format(), layers::every_feature()].concat());
    Precision::USUAL.par_iter().for_each(|&precision| check_all(&card, &layers, |_| precision));
}

#[test]
#[ignore = "needs a GPU"]
fn real_geometries() {
    let card = Card::hardware();
    [("q4_k", [2048, 512, 16, 8]), ("mxfp4", [2880, 2880, 4, 4])].par_iter().for_each(|&(format, geometry)| {
        let layer = LayerSpec::uniform(format, geometry).unwrap();
        Rig::new(&card, &layer, Precision::Fast).check_with_cpu(&Sample::new(&layer, 5, 3).with_outliers(&layer));
    });
}
