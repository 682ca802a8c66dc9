//! Tensors that an engine hands over become the records that their files do.

use std::fs;

use ftgen::{Handover, LayerConfig, ModelOptions, Options};
use serde_json::Value;

use crate::support::{Case, OwnedTensor, assert_same_experts, fixture, read_tensors, try_pack};

type Tensors = Vec<(String, OwnedTensor)>;

fn shuffled(case: &str) -> Tensors {
    let mut tensors: Tensors = read_tensors(&fixture(case)).into_iter().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut tensors);
    tensors
}

fn hand_over(mut handover: Handover, tensors: Tensors) -> ftgen::Result<ftgen::Model> {
    for (name, OwnedTensor { dtype, shape, bytes }) in tensors {
        handover.push(&name, &dtype.to_string(), &shape, &bytes)?;
    }
    handover.finish()
}

/// An engine merges a quantization's side file into the configuration.
fn from_config(case: &str) -> Handover {
    let read =
        |name: &str| fs::read(fixture(case).join(name)).map(|text| serde_json::from_slice::<Value>(&text).unwrap());
    let mut config = read("config.json").unwrap();
    if let Some(side) =
        ["hf_quant_config.json", "quantize_config.json", "quant_config.json"].iter().find_map(|name| read(name).ok())
    {
        config.as_object_mut().unwrap().entry("quantization_config").or_insert(side);
    }
    Handover::from_config(&config.to_string(), &ModelOptions::default(), &Options::default()).unwrap()
}

#[test]
fn every_container_packs_like_its_file() {
    for case in Case::all("containers") {
        let model = hand_over(from_config(&case.name), shuffled(&case.name));
        let model = model.unwrap_or_else(|error| panic!("{}: {error}", case.name)).checkpoint;
        assert_same_experts(&model, &case.model);
        let again = try_pack(&model, model.layers()[0].number, 0).unwrap_err();
        assert!(again.to_string().contains("loaded once"), "{again}");
    }
}

#[test]
fn a_declared_layer_takes_its_own_quantization() {
    let case = Case::named("containers/awq");
    let config: Value = serde_json::from_slice(&fs::read(fixture(&case.name).join("config.json")).unwrap()).unwrap();
    let mut handover = Handover::new();
    for ftgen_checkpoint::Layer { number, spec } in case.model.layers() {
        let mut layer = LayerConfig::new(spec.hidden, spec.intermediate, spec.experts, spec.top_k);
        layer.quantization = Some(config["quantization_config"].clone());
        layer.supports(&spec.format_name()).unwrap();
        handover.declare(*number, &layer).unwrap();
        assert!(handover.declare(*number, &layer).is_err());
    }
    assert_same_experts(&hand_over(handover, shuffled(&case.name)).unwrap().checkpoint, &case.model);
}

#[test]
fn a_missing_matrix_is_named_and_so_is_a_repeated_tensor() {
    for case in ["containers/awq", "containers/qwen3_vl_moe_bf16"] {
        let (handover, tensors) = (from_config(case), || shuffled(case));
        let is_codes =
            |name: &String| handover.wants(name).unwrap() && (name.ends_with("weight") || name.ends_with("proj"));
        for name in tensors().into_iter().map(|(name, _)| name).filter(is_codes).take(6) {
            let matrix = name.trim_end_matches("qweight");
            let others = tensors().into_iter().filter(|(other, _)| !other.starts_with(matrix)).collect();
            let error = hand_over(from_config(case), others).err().unwrap().to_string();
            assert!(error.contains("missing") && error.contains(&name), "{name}: {error}");

            let twice =
                tensors().into_iter().chain(tensors().into_iter().filter(|(other, _)| *other == name)).collect();
            let error = hand_over(from_config(case), twice).err().unwrap().to_string();
            assert!(error.contains("repeated") && error.contains(&name), "{name}: {error}");
        }
    }
}

#[test]
fn the_query_says_why_a_layer_cannot_run() {
    let refusal = |layer: LayerConfig, format| layer.supports(format).unwrap_err().to_string();
    LayerConfig::new(2048, 768, 128, 8).supports("Q4_K+Q4_K+Q6_K").unwrap();
    assert!(refusal(LayerConfig::new(2048, 770, 128, 8), "q4_k").contains("multiple of 32"));
    assert!(refusal(LayerConfig::new(2048, 768, 128, 8), "q9_z").contains("q9_z"));
}
