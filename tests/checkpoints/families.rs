//! Each family, in each spelling, computes what transformers' own expert module does.

use std::collections::BTreeSet;

use ftgen::{Backend, Options, Precision};
use ftgen_checkpoint::{FAMILIES, Family, Model, ModelOptions, preset_names};
use ftgen_formats::LayerSpec;
use ftgen_runtime::reference::{self, Accuracy, Sample};
use serde_json::json;

use crate::support::{
    Case, FIXTURES, assert_fails, assert_same_experts, copy_of, edit_config, fixture, ftgen, open, records, report,
    try_pack,
};

/// The layer's batch, and transformers' output for it.
pub fn batch(case: &Case, layer: usize) -> (Sample, Vec<f32>) {
    let ids = case.truth(layer, "ids", |bytes| i64::from_le_bytes(bytes) as i32).unwrap();
    let [x, weights, y] = ["x", "weights", "y"].map(|what| case.floats(layer, what).unwrap());
    (Sample { x, ids, weights }, y)
}

#[test]
fn the_reference_gives_transformers_output() {
    for case in Case::all("families") {
        case.assert_formats();
        for layer in case.model.layers() {
            let (sample, y) = batch(&case, layer.number);
            let ours = reference::forward(&records(&case.model, layer.number), &sample.step()).unwrap();
            // Only transformers' f32 rounding differs.
            let accuracy = Accuracy::of(&y, &ours, layer.spec.hidden);
            assert!(accuracy.worst() < 1e-5, "{} layer {}: {accuracy:?}", case.name, layer.number);
            assert_eq!(
                layer.spec.top_k,
                if case.name.contains("zaya.") || case.name.ends_with("zaya") { 1 } else { 2 },
                "{}",
                case.name
            );
        }
    }
}

#[test]
fn the_cpu_gives_transformers_output() {
    for case in Case::all("families") {
        let layer = case.model.layers().last().unwrap().clone();
        let mut options = Options::default();
        (options.backend, options.threads, options.layers) = (Backend::Cpu, Some(1), Some(vec![layer.number]));
        let (sample, expected) = batch(&case, layer.number);
        let mut y = vec![0.0; expected.len()];
        let mut experts = ftgen::load(&ftgen::Model { checkpoint: case.model }, &options).unwrap();
        experts.forward(layer.number, &sample.step(), &mut y).unwrap();
        let accuracy = Accuracy::of(&y, &expected.into_iter().map(f64::from).collect::<Vec<_>>(), layer.spec.hidden);
        assert!(accuracy.meets(Precision::Fast), "{}: {accuracy:?}", case.name);
    }
}

#[test]
fn every_name_in_the_family_table_has_a_fixture() {
    let cases: BTreeSet<_> = Case::all("families").map(|case| case.name).collect();
    for family in FAMILIES.iter().filter(|family| family.math.is_ok()) {
        let ggufs = family.gguf_names.iter().map(|name| format!("families/{name}.gguf"));
        let names = family.model_types.iter().map(|name| format!("families/{name}")).chain(ggufs);
        names.for_each(|name| assert!(cases.contains(&name), "{name}"));
    }
}

#[test]
fn every_type_of_transformers_that_has_experts_has_a_row() {
    let listing = std::fs::read(FIXTURES.join("types_with_experts.json")).unwrap();
    let folders: Vec<Vec<String>> = serde_json::from_slice(&listing).unwrap();
    assert!(folders.len() > 70);
    let unknown: Vec<_> =
        folders.iter().filter(|types| types.iter().all(|name| Family::of_model_type(name).is_none())).collect();
    assert!(unknown.is_empty(), "{unknown:?}");
}

#[test]
fn a_bare_config_has_its_model_s_layers() {
    for case in Case::all("families").filter(|case| !case.name.ends_with(".gguf")) {
        let bare = open(&fixture(&case.name).join("config.json"));
        assert!(bare.is_synthetic() && !case.model.is_synthetic());
        assert_eq!(bare.layers(), case.model.layers(), "{}", case.name);
    }
}

#[test]
fn released_spellings_of_the_keys_resolve() {
    let respelt = |case, removed: &[&str], added: serde_json::Value| {
        let copy = copy_of(case);
        edit_config(copy.path(), |config| {
            let keys = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
            let keys = keys.as_object_mut().unwrap();
            removed.iter().for_each(|key| _ = keys.remove(*key).expect(key));
            keys.extend(added.as_object().unwrap().clone());
        });
        let original = open(&fixture(case));
        assert_same_experts(&open(copy.path()), &original);
        assert_eq!(open(&copy.path().join("config.json")).layers(), original.layers(), "{case}");
    };
    respelt("families/qwen3_moe", &["num_local_experts"], json!({"num_experts": 4}));
    respelt("families/nemotron_h", &["layers_block_type"], json!({"hybrid_override_pattern": "ME*-"}));
    respelt(
        "families/minimax_m3_vl",
        &["mlp_layer_types"],
        json!({"moe_layer_freq": [0, 1, 1, 1], "hidden_act": "swigluoai"}),
    );
    respelt("families/llama4", &["moe_layers"], json!({}));
    respelt("families/glm_moe_dsa", &["mlp_layer_types", "first_k_dense_replace"], json!({"moe_layer_freq": 1}));
    respelt("families/gpt_oss", &["swiglu_limit", "swiglu_alpha"], json!({}));
}

#[test]
fn options_override_the_activation() {
    let activation = |model: &str, flags: &str| {
        report(ftgen("inspect", model).args(flags.split_terminator(' ')))["layers"][0]["activation"].clone()
    };
    assert_eq!(activation("gpt-oss-20b", "--alpha 2"), json!({"kind": "gpt_oss", "alpha": 2.0, "limit": 7.0}));
    assert_eq!(activation("deepseek-v4-flash", "--limit 3"), json!({"kind": "silu_clamped", "limit": 3.0}));
    let after = activation("mixtral-8x7b", "--activation silu_clamped_after --limit 5");
    assert_eq!(after, json!({"kind": "silu_clamped_after", "limit": 5.0}));
    for (flags, words) in [
        ("--activation silu_clamped", "needs --limit"),
        ("--limit 5", "--limit belongs to a clamped activation"),
        ("--alpha 1", "--alpha belongs to"),
        ("--activation silu_clamped --limit NaN", "finite and above zero"),
        ("--format q4_k+q6_k", "gate+up+down"),
        ("--format q9_z", "the formats are f32, "),
    ] {
        assert_fails(ftgen("inspect", "mixtral-8x7b").args(flags.split(' ')), &[words]);
    }
}

#[test]
fn every_preset_opens_in_any_format() {
    let mut options = ModelOptions::default();
    options.format = Some("IQ2_xxs".into());
    for name in preset_names() {
        assert!(Model::open(name, &ModelOptions::default()).unwrap().is_synthetic());
        assert_eq!(Model::open(&name.to_uppercase(), &options).unwrap().layers()[0].spec.format_name(), "iq2_xxs");
    }
    let qwen = report(ftgen("inspect", "qwen3.6-35b-a3b").args(["--format", "q4_k+q4_k+q6_k"]));
    let last = &qwen["layers"][39];
    assert_eq!([&last["hidden"], &last["intermediate"], &last["experts"], &last["top_k"]], [2048, 512, 256, 8]);
    assert_eq!([&last["gate"]["format"], &last["down"]["format"]], ["q4_k", "q6_k"]);
    assert_eq!(last["source_bytes"], 2048 * 512 / 256 * (144 + 144 + 210));
}

#[test]
fn synthetic_experts_depend_on_the_seed_the_layer_and_the_expert_alone() {
    let spec = LayerSpec::uniform("nvfp4", [544, 256, 2, 1]).unwrap();
    let record =
        |seed, layer, expert| try_pack(&Model::synthetic(vec![spec.clone(); 2], seed).unwrap(), layer, expert).unwrap();
    let records = [record(0, 0, 0), record(1, 0, 0), record(0, 1, 0), record(0, 0, 1)];
    assert_eq!(records.iter().collect::<BTreeSet<_>>().len(), 4);
    let mut zeroed = vec![0; records[0].len()];
    Model::synthetic(vec![spec], 0).unwrap().pack_expert(0, 0, &mut zeroed).unwrap();
    assert!(zeroed == records[0]);
}
